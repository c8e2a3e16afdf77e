"""The shapes in which callers give prompts. Padding is dropped here."""

import numbers
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ..errors import ArgumentError
from ..inputs import Prompt, SamplingParams
from ..text.chat import checked_messages
from ..text.reply_format import ReplyFormat
from ..text.tokenizer import Tokenizer
from ..utils import checks


class TokenizedPrompt(NamedTuple):
    token_ids: list[int]
    positions: list[int] | None = None
    reply_format: ReplyFormat | None = None  # set for a chat
    reply_prefix: str | None = None  # what a chat's last message already holds of the reply, if it is continued


def as_batch(name: str, prompts: Any) -> list[Any]:
    """A lone string, `Prompt`, id list or message list is a batch of one."""
    if isinstance(prompts, str | Prompt | TokenizedPrompt):
        return [prompts]
    batch = checks.items(name, prompts)
    return [batch] if batch and isinstance(batch[0], numbers.Number | Mapping) else batch


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def params_for_each(params: Any, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, list | tuple) or not all(isinstance(each, SamplingParams) for each in params):
        raise ArgumentError(f"params must be a SamplingParams or a list of them, not {checks.describe(params)}")
    if len(params) != count:
        raise ArgumentError(f"there are {count} prompts but {len(params)} params")
    return params


def encode(prompt: Any, tokenizer: Tokenizer) -> TokenizedPrompt:
    if isinstance(prompt, TokenizedPrompt):
        return prompt
    if is_conversation(prompt):
        raise ArgumentError("it is a list of messages, which only `chat` and `stream` take")
    if isinstance(prompt, str):
        prompt = tokenizer.encode(prompt) if prompt else []
    if not isinstance(prompt, Prompt):
        prompt = Prompt(checks.items("a prompt that is not a string", prompt))
    return unpad(prompt)


def unpad(prompt: Prompt) -> TokenizedPrompt:
    token_ids = checks.integers("token_ids", prompt.token_ids)
    if not token_ids:
        raise ArgumentError("it is empty")
    positions = None if prompt.position_ids is None else checks.integers("position_ids", prompt.position_ids)
    mask = None if prompt.attention_mask is None else checks.items("attention_mask", prompt.attention_mask)
    for name, values in (("position_ids", positions), ("attention_mask", mask)):
        if values is not None and len(values) != len(token_ids):
            raise ArgumentError(f"{name} has {len(values)} entries for {len(token_ids)} tokens")
    if mask is None:
        return TokenizedPrompt(token_ids, positions)
    if not all(isinstance(entry, numbers.Real | np.bool_) and entry in (0, 1) for entry in mask):
        raise ArgumentError("attention_mask must hold only 0 and 1")
    if not any(mask):
        raise ArgumentError("attention_mask hides every token")
    return TokenizedPrompt(list(compress(token_ids, mask)), positions and list(compress(positions, mask)))


def continuations_for_each(continuations: Any, count: int) -> list[list[Any]]:
    """A prompt has several if it is the only one, or if it is given a list of texts or of id lists."""
    if continuations is None:
        return [[None]] * count
    given = as_batch("continuations", continuations)
    if count != len(given) and (count != 1 or not given):
        raise ArgumentError(f"there are {count} prompts but {len(given)} continuations")
    if count != len(given):
        return [given]
    return [list(each) if _is_several(each) else [each] for each in given]


def _is_several(continuation: Any) -> bool:
    first = continuation[0] if isinstance(continuation, list | tuple) and continuation else None
    return isinstance(first, str | list | tuple) or getattr(first, "ndim", 0) > 0


def split_reply(prompt: Any, continuations: list[Any], *, verbatim: bool) -> tuple[Any, list[Any]]:
    """Where a conversation has no continuation, its last message is one."""
    if not is_conversation(prompt) or continuations[0] is not None:
        return prompt, continuations
    *earlier, last = checked_messages(prompt, verbatim=verbatim)
    if not earlier or last["role"] != "assistant" or last.get("tool_calls"):
        raise ArgumentError("a conversation needs a continuation, or must end with the assistant's text")
    return earlier, [last["content"]]


def continuation_ids(
    prompt: Any, context: TokenizedPrompt | None, continuation: Any, tokenizer: Tokenizer
) -> list[int]:
    """Text is tokenised together with its prompt, as the model saw text in training, unless a token spans the seam.

    With no `context`, it is an encoder-decoder's output.
    """
    if not isinstance(continuation, str):
        return checks.integers("a continuation that is not a string", continuation)
    if context is None:
        return tokenizer.encode(continuation, add_special_tokens=False, is_output=True)
    if isinstance(prompt, str):
        joined = tokenizer.encode(prompt + continuation)
        if joined[: len(context.token_ids)] == context.token_ids:
            return joined[len(context.token_ids) :]
    return tokenizer.encode_continuation(continuation)

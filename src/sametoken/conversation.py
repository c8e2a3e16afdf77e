"""A conversation that keeps its exact tokens."""

import contextlib
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from . import checks
from .assembly.language import Language
from .errors import ArgumentError
from .request import SamplingParams
from .results import Completion, Delta
from .text.chat import Message

_Stream = Generator[Delta, None, None]
_REPLY_MARK = "\ue000the reply\ue000"


class Conversation:
    """Made by `LLM.conversation`. Use it from one thread at a time.

    Text that was generated may tokenise differently when it is sent back. Here it is never sent back: each turn is
    appended to the tokens so far, so only what is new is computed. A turn that fails leaves the history as it was.
    """

    def __init__(
        self,
        language: Language,
        stream: Callable[[list[int], SamplingParams | None], _Stream],
        system: str | None,
        variables: Mapping[str, Any] | None,
    ) -> None:
        self._language, self._start_stream, self._variables = language, stream, variables
        self._token_ids: list[int] = []
        self._messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]

    @property
    def token_ids(self) -> list[int]:
        """A copy of the history: all that was given and all that was generated."""
        return list(self._token_ids)

    def generate(self, prompt: str | Sequence[int] = "", params: SamplingParams | None = None) -> Completion:
        """Append text or token ids, which may be none after the first turn, and continue from there."""
        if not isinstance(prompt, str):
            new = checks.integers("a prompt that is not a string", prompt)
        elif self._token_ids or not prompt:
            new = self._language.tokenizer.encode_continuation(prompt)
        else:
            new = self._language.tokenizer.encode(prompt)
        return _last(self._turn(new, params, None))

    def chat(self, text: str, params: SamplingParams | None = None) -> Completion:
        """Append a user's message, in the model's chat template, and answer it."""
        return _last(self._stream_chat(text, params))

    def _stream_chat(self, text: str, params: SamplingParams | None, *, keep_partial: bool = False) -> _Stream:
        message = {"role": "user", "content": text}
        return self._turn(self._encode_turn(message), params, message, keep_partial)

    def _turn(
        self, new: list[int], params: SamplingParams | None, message: Message | None, keep_partial: bool = False
    ) -> _Stream:
        if isinstance(params, SamplingParams) and params.n != 1:
            raise ArgumentError("a conversation has one history, so n must be 1")
        seen: list[Delta] = []
        try:
            with contextlib.closing(self._start_stream(self._token_ids + new, params)) as deltas:
                for delta in deltas:
                    seen.append(delta)
                    yield delta
        finally:
            completion = seen[-1].completion if seen else None
            if not completion.error if completion else keep_partial and seen:
                self._token_ids += new + [token for delta in seen for token in delta.token_ids]
                if message:
                    self._messages += [message, {"role": "assistant", "content": "".join(d.text for d in seen)}]

    def _encode_turn(self, message: Message) -> list[int]:
        """What the template puts after the last reply. Earlier turns stay, even if it would rewrite them."""
        language, history = self._language, self._token_ids
        if not self._messages or self._messages[-1]["role"] != "assistant":
            new = language.encode_chat([*self._messages, message], variables=self._variables)
            bos = language.tokenizer.id_of(language.tokenizer.named_tokens.get("bos_token", ""))
            return new[1:] if history and new[:1] == history[:1] == [bos] else new
        marked = [*self._messages[:-1], {"role": "assistant", "content": _REPLY_MARK}, message]
        _, mark, rest = language.templates.render(marked, variables=self._variables).partition(_REPLY_MARK)
        if not mark:
            raise ArgumentError("the chat template leaves out the last reply, so the conversation cannot go on")
        new = language.tokenizer.encode_continuation(rest)
        if history[-1] in language.end_ids and history[-1] in new:  # the model has closed its turn already
            closing = new.index(history[-1])
            if not language.tokenizer.decode(new[:closing], skip_special_tokens=False).strip():
                return new[closing + 1 :]
        return new


def _last(deltas: _Stream) -> Completion:
    *_, last = deltas
    assert last.completion
    return last.completion

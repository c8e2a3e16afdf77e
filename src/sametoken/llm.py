"""The public entry point."""

import functools
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from . import checks
from .assembly import prompts as shapes
from .assembly.host import Host
from .assembly.loading import Location, load
from .assembly.options import MAX_NUM_BATCHED_TOKENS, MAX_NUM_SEQS, Options
from .checkpoints.tensors import in_memory
from .conversation import Conversation
from .engine import waiting
from .engine.engine import Engine
from .engine.request import Request
from .errors import ArgumentError
from .progress import progress_bar
from .request import Prompt, SamplingParams
from .results import Completion, Delta, Score
from .text.chat import Message

_Prompt: TypeAlias = str | Sequence[int] | Prompt
_Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


class LLM(Host):
    """A language model whose answer to a request depends on that request alone, bit for bit.

    Any number of threads may call one `LLM` at once, and their requests share its batches. Every method checks all
    its prompts before it starts on any.

    Args:
        model: A Hugging Face hub id or a folder.
        draft: What guesses tokens ahead: None, "lookup" (copies from the sequence and earlier outputs), "self" (a
            4-bit copy of the model), a hub id or folder of a smaller model with the same tokenizer, or a list of
            these. "auto" is lookup, which needs no download and next to no memory.
        draft_tokens: The most tokens to guess for a sequence in one step. None lets the engine choose
            the drafter and the number, down to none, from what it measures.
        max_num_seqs: The most sequences in a batch.
        max_num_batched_tokens: The most tokens that a step computes. Longer prompts are read in chunks.
        max_model_len: A limit on prompt and output together, if lower than the model's.
        cache_tokens: The KV cache's capacity. None allows up to half of the free memory, taken as it is needed.
        prefix_cache: Whether requests reuse what was computed for others that start alike.
        threads: None uses one for each physical core.
        quantize: "int8" or "int4" rounds the weights on load. Outputs then differ from the unquantised model's,
            and the guarantee holds among themselves.
        kv_dtype: "float16" halves the KV cache. It too is a numeric setting that changes outputs.
        device: "cpu", or "cuda" or "cuda:N" for an NVIDIA GPU, which needs the `cuda` extra.
        revision: A branch, tag or commit of `model` on the hub.

    Raises:
        SametokenError: For an invalid option, a model that cannot be loaded, or too little memory.
    """

    def __init__(
        self,
        model: Location,
        *,
        draft: Location | Sequence[Location] | None = "auto",
        draft_tokens: int | None = None,
        max_num_seqs: int = MAX_NUM_SEQS,
        max_num_batched_tokens: int = MAX_NUM_BATCHED_TOKENS,
        max_model_len: int | None = None,
        cache_tokens: int | None = None,
        prefix_cache: bool = True,
        threads: int | None = None,
        quantize: str | None = None,
        kv_dtype: str = "float32",
        device: str = "cpu",
        revision: str | None = None,
    ) -> None:
        self._start(*load(model, draft, revision, Options.among(locals())))

    def generate(self, prompts: _Prompt | Sequence[_Prompt], params: _Params = None) -> list[Completion]:
        """Continue each prompt: a string, a list of token ids or a `Prompt`.

        `params` is one for all prompts or one for each. The result is a list, also for a lone prompt, in the order
        of the prompts; with `n` above 1, a prompt's completions are adjacent.
        """
        return self._complete("prompt", shapes.as_batch("prompts", prompts), params, self._unpad)

    def chat(
        self,
        conversations: Sequence[Message] | Sequence[Sequence[Message]],
        params: _Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[Completion]:
        """Answer each conversation, a list of messages like `{"role": "user", "content": "Hello"}`.

        Args:
            conversations: One conversation or a list of them.
            params: As in `generate`.
            tools: JSON schemas of tools, for the template to show the model.
            chat_template: Jinja source, or the name of another of the model's templates.
            chat_template_kwargs: More variables for the template. A template that asks for the date gets a fixed one
                unless `today` here gives another, such as "2026-01-31".
            continue_final_message: Continue the last message instead of answering it.
        """

        def encode(messages: Any) -> shapes.Unpadded:
            return self._encode_chat(
                messages,
                tools=tools,
                template=chat_template,
                variables=chat_template_kwargs,
                continue_final_message=continue_final_message,
            )

        return self._complete("conversation", shapes.as_batch("conversations", conversations), params, encode)

    def stream(
        self, prompt: _Prompt | Sequence[Message], params: SamplingParams | None = None
    ) -> Generator[Delta, None, None]:
        """Yield the answer to one prompt or conversation as it grows. Closing or dropping the stream cancels it."""
        return self._stream("the prompt", prompt, params)

    def conversation(
        self, *, system: str | None = None, chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> Conversation:
        """Start a conversation that keeps its exact tokens. The arguments apply to its `chat` turns."""
        return Conversation(
            self._language, functools.partial(self._stream, "the conversation"), system, chat_template_kwargs
        )

    def score(
        self,
        prompts: _Prompt | Sequence[_Prompt],
        continuations: str | Sequence[int] | Sequence[str | Sequence[int]] | None = None,
        *,
        top_logprobs: int = 0,
    ) -> list[Score]:
        """The log-probability of each token of a continuation, as generation would report it.

        There is one continuation, text or token ids, for each prompt. With none, the prompt is scored from its
        second token on.
        """
        batch, params = shapes.as_batch("prompts", prompts), SamplingParams(top_logprobs=top_logprobs)
        endings = [None] * len(batch) if continuations is None else shapes.as_batch("continuations", continuations)
        if len(endings) != len(batch):
            raise ArgumentError(f"there are {len(batch)} prompts but {len(endings)} continuations")
        tokenizer, requests = self._language.tokenizer, []
        for index, (prompt, ending) in enumerate(zip(batch, endings, strict=True)):
            with checks.naming(f"prompt {index}"):
                context = self._unpad(prompt)
                ids = None if ending is None else shapes.continuation_ids(prompt, context, ending, tokenizer)
                requests.append(self._intake.scoring(context, ids, params))
        self._run(requests, "Scoring")
        return [request.score() for request in requests]

    def tokenize(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The ids that `generate` would use for this text."""
        if not isinstance(text, str):
            raise ArgumentError(f"text must be a string, not {checks.describe(text)}")
        add_special_tokens = checks.flag("add_special_tokens", add_special_tokens)
        return self._language.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of these ids."""
        ids = checks.integers("token_ids", token_ids)
        self._intake.check_ids(ids)
        skip_special_tokens = checks.flag("skip_special_tokens", skip_special_tokens)
        return self._language.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def load_weights(self, named_tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replace some or all of the model's weights in place, for instance with `model.state_dict()` after training.

        The names are transformers', and the values are torch tensors or NumPy arrays. Requests under way finish on the
        old weights first. The caches are cleared, and the fingerprint follows the new values. If a name, shape or type
        is wrong, nothing is replaced.
        """
        try:
            pairs = dict(named_tensors)
        except (TypeError, ValueError):
            raise ArgumentError("named_tensors must be a dict, or pairs of a name and a tensor") from None
        setup, tensors = self._setup, {str(name): in_memory(name, value) for name, value in pairs.items()}

        def replace(engine: Engine) -> None:
            setup.target.update(tensors, engine.runner.backend)
            if setup.own_copy:
                setup.own_copy.update(tensors, engine.runner.backend, is_draft=True)
            engine.weights_changed()
            self._fingerprint = None

        self._engine.call(replace, when_idle=True)

    def _unpad(self, prompt: Any) -> shapes.Unpadded:
        return shapes.encode(prompt, self._language.tokenizer)

    def _encode_chat(self, messages: Any, **options: Any) -> shapes.Unpadded:
        return self._unpad(self._language.encode_chat(messages, **options))

    def _requests(
        self, noun: str, batch: list[Any], params: _Params, encode: Callable[[Any], shapes.Unpadded]
    ) -> list[Request]:
        requests = []
        for index, each in enumerate(shapes.params_for_each(params, len(batch))):
            with checks.naming(f"{noun} {index}"):
                requests += self._intake.generation(encode(batch[index]), each, self._language)
        return requests

    def _stream(self, subject: str, prompt: Any, params: SamplingParams | None) -> Generator[Delta, None, None]:
        (params,) = shapes.params_for_each(params, 1)
        with checks.naming(subject):
            encoded = self._encode_chat(prompt) if shapes.is_conversation(prompt) else self._unpad(prompt)
            requests = self._intake.generation(encoded, params, self._language)

        def deltas() -> Generator[Delta, None, None]:  # it holds `self`, which must outlive the stream
            yield from waiting.stream(self._engine, requests)

        return deltas()

    def _complete(
        self, noun: str, batch: list[Any], params: _Params, encode: Callable[[Any], shapes.Unpadded]
    ) -> list[Completion]:
        requests = self._requests(noun, batch, params, encode)
        self._run(requests, "Generating")
        return [request.completion() for request in requests]

    def _run(self, requests: list[Request], description: str) -> None:
        with progress_bar(len(requests), description) as advance:
            waiting.run_to_end(self._engine, requests, advance)

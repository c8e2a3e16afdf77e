"""What both text endpoints share. A whole response is made of the same pieces as a stream."""

import abc
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...engine.input_processor import Constraint, draw_seed
from ...engine.prompts import TokenizedPrompt
from ...engine.request import EngineRequest, RequestOutput, Scoring
from ...errors import ContextError
from ...inputs import SHAPES, SamplingParams
from ...runtime.text import TextEngine
from ...sampling.constraints import Shape
from ...sampling.grammar import SCHEMA
from .errors import ApiError, raise_if_failed
from .markup import ReplyFormat
from .parsing import reply_misfit
from .protocol import SAMPLING_FIELDS, Body

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
MAX_PROMPT_TOKENS = 1 << 23  # on a server, over all of a request's sequences
_SEARCHES_AT_ONCE = 4  # a beam search runs whole or not at all, so a wide one would shut other clients out


class RequestHandler(abc.ABC):
    """Making one checks the body and builds `requests`. The caller runs them, and hands back their outputs."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(
        self, engine: TextEngine, body: Body, *, may_shorten: bool = False, max_reply_values: int | None = None
    ) -> None:
        """With `may_shorten`, the end of the context may come before `max_tokens`.

        A server gives `max_reply_values`, and with it the other limits apply that keep one client from stalling all.
        """
        self.repeats_prompt = body.return_token_ids
        self._max_reply_values, self._num_prompt_tokens, self._num_sure_values = max_reply_values, 0, 0
        self.body, self.requests = body, list[EngineRequest]()
        self.seed: int = draw_seed() if body.seed is None else body.seed
        self._engine, self._tokenizer, self._may_shorten = engine, engine.text.tokenizer, may_shorten
        self._choice_indices: dict[EngineRequest, int] = {}
        self._spellings: dict[int, tuple[str, list[int]]] = {}
        self._num_generated = self._num_cached = 0
        max_tokens = None if body.max_tokens == "auto" else body.max_tokens
        self._limit = max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        if max_tokens not in (None, self._limit):
            raise ApiError("max_tokens and max_completion_tokens differ", param="max_tokens")
        if body.prompt_logprobs is not None and body.stream:
            raise ApiError("prompt_logprobs does not work with streaming", param="prompt_logprobs")
        self._prepare()

    def check_reply_size(self, num_values: int) -> None:
        if self._max_reply_values and num_values > self._max_reply_values:
            raise ApiError(
                f"the reply would hold more than {self._max_reply_values} tokens and top log-probabilities."
                " Ask for fewer, or stream it",
                code="reply_too_large",
            )

    def chunk(self, output: RequestOutput) -> dict[str, Any]:
        """The next element of a stream's `choices`."""
        raise_if_failed(output)
        index = self._choice_indices[output.request]
        self._num_generated += len(output.tokens)
        if output.stats and index % self.body.n == 0:  # a prompt counts once, however many samples it has
            self._num_cached += output.stats.cached_tokens
        choice = {"index": index, "finish_reason": output.finish_reason, **self._describe(index, output)}
        if self.body.return_token_ids:
            choice["token_ids"] = output.token_ids
            choice |= {} if output.first_index else {"prompt_token_ids": output.request.prompt_token_ids}
        return choice

    def choices(self, outputs: Sequence[RequestOutput]) -> list[dict[str, Any]]:
        """In place of chunks, from each request's whole output."""
        return [self._as_whole(self.chunk(output)) for output in outputs]

    def whole_fields(self, outputs: list[RequestOutput]) -> dict[str, Any]:
        """Those that a whole response has besides its choices and usage."""
        return {}

    def usage(self, *, with_cache: bool) -> dict[str, Any]:
        """Of the outputs so far."""
        prompt, generated = (
            sum(len(each.prompt_token_ids) for each in self.requests[:: self.body.n]),
            self._num_generated,
        )
        usage: dict[str, Any] = {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
        }
        return usage | {"prompt_tokens_details": {"cached_tokens": self._num_cached}} if with_cache else usage

    @abc.abstractmethod
    def _prepare(self) -> None:
        """Add the requests."""

    @abc.abstractmethod
    def _describe(self, index: int, output: RequestOutput) -> dict[str, Any]:
        """The endpoint's own fields of a choice."""

    def _as_whole(self, choice: dict[str, Any]) -> dict[str, Any]:
        return choice

    def _shape(self) -> Shape | None:
        wanted, shapes = self.body.response_format, self.body.shapes
        has_format = wanted is not None and wanted.type != "text"
        if wanted and has_format and (len(shapes) > 1 or (wanted.type == "json_schema") != bool(wanted.json_schema)):
            raise ApiError("give one schema, as response_format.json_schema with that type", param="response_format")
        if len(shapes) > 1:
            raise ApiError(f"give one constraint, not {shapes[0][0]} and {shapes[1][0]}", param="structured_outputs")
        return Shape.of(SamplingParams(**dict(shapes))) if shapes else None

    def _prompt_logprobs(self, output: RequestOutput) -> dict[str, Any]:
        """In vLLM's shape, if they were asked for: by token id, each prompt token and then the likeliest."""
        if (count := self.body.prompt_logprobs) is None:
            return {}

        def entry(token_id: int, logprob: float, rank: int) -> tuple[str, Any]:
            token = self._token(token_id, logprob)
            return str(token_id), {"logprob": token["logprob"], "rank": rank, "decoded_token": token["token"]}

        entries: list[Any] = [None]  # nothing predicts the first token
        for token_id, score in zip(output.request.token_ids[1:], output.prompt_scores, strict=True):
            likeliest = enumerate(itertools.islice(score.top_logprobs.items(), count), 1)
            entries.append(dict([entry(token_id, score.logprob, score.rank), *(entry(*t, r) for r, t in likeliest)]))
        return {"prompt_logprobs": entries}

    def _params(self, top_logprobs: int, *, needs_one_sequence: bool) -> SamplingParams:
        body, defaults = self.body, self._engine.inputs.defaults
        values: dict[str, Any] = {name: getattr(body, name) for name in SAMPLING_FIELDS} | {
            "max_tokens": self._limit or "auto",
            "temperature": body.temperature or 0,
            "seed": self.seed,
            "stop": body.stop and list(filter(None, body.stop)),
            "top_k": 1 if body.top_p == 0 else body.top_k and max(body.top_k, 0),
            "top_p": 1 if body.top_p == 0 else body.top_p,
            "logit_bias": {int(token): amount for token, amount in body.logit_bias.items()} or None,
            "top_logprobs": top_logprobs,
            **dict.fromkeys(SHAPES),
        }
        params = SamplingParams(**values)
        if body.temperature is None:
            params = replace(params, temperature=defaults.temperature(params, needs_one_sequence=needs_one_sequence))
        return params

    def _add(
        self, prompt: TokenizedPrompt, reply_format: ReplyFormat, top_logprobs: int, limit: int | None, is_scored: bool
    ) -> None:
        """`limit` is the endpoint's `max_tokens`, for when neither the body nor the checkpoint has one."""
        body, inputs, context = self.body, self._engine.inputs, self._engine.inputs.context_length
        ids, num_before = prompt.token_ids, inputs.context_used(prompt)
        if (body.num_beams or 1) > 1 and body.stream:
            raise ApiError("num_beams does not work with streaming", param="num_beams")
        if self._limit and not self._may_shorten and num_before + self._limit > context:
            raise ContextError(
                f"the prompt's {num_before} tokens and up to {self._limit} more exceed the context of {context}"
            )
        num_prompt_tops = max(top_logprobs * is_scored, body.prompt_logprobs or 0)
        is_scored |= body.prompt_logprobs is not None
        needs_one_sequence = is_scored or self._limit == 0 or body.has_grammar
        params = self._params(top_logprobs, needs_one_sequence=needs_one_sequence)
        self._count(len(ids), top_logprobs, is_scored * (1 + num_prompt_tops))
        if self._limit == 0:
            requests = [inputs.scoring_request(prompt, None if is_scored else [], params) for _ in range(body.n)]
        else:
            grammar, check = reply_format.grammar(self._engine.text), functools.partial(reply_misfit, reply_format)
            noun = reply_format.shape.noun if reply_format.shape else SCHEMA
            requests = inputs.text_requests(
                prompt,
                params,
                constraint=Constraint(grammar, check, noun) if grammar else None,
                thinking=reply_format.thinking,
                shown_tokens=reply_format.marks,
                scores_prompt=is_scored,
                default_limit="auto" if body.max_tokens == "auto" else limit,
            )
        if body.prompt_logprobs is not None:
            requests = [replace(each, scoring=Scoring(num_prompt_tops, has_ranks=True)) for each in requests]
        if salt := body.cache_partition:
            requests = [replace(each, cache_salt=salt) for each in requests]
        self._choice_indices |= {request: index for index, request in enumerate(requests, len(self.requests))}
        self.requests += requests

    def _count(self, num_prompt_tokens: int, top_logprobs: int, values_per_prompt_token: int) -> None:
        """Refuse at once what is sure to be too large."""
        body = self.body
        most_beams = max(1, self._engine.config.max_num_seqs // _SEARCHES_AT_ONCE)
        if self._max_reply_values and (body.num_beams or 1) > most_beams:
            raise ApiError(f"num_beams may be {most_beams} at most, a quarter of --max-num-seqs", param="num_beams")
        self._num_prompt_tokens += body.n * num_prompt_tokens
        if self._max_reply_values and self._num_prompt_tokens > MAX_PROMPT_TOKENS:
            raise ApiError(f"n times the prompts' tokens is more than {MAX_PROMPT_TOKENS}", param="n")
        num_generated = (self._limit or 0) if body.ignore_eos else body.min_tokens or 0
        self._num_sure_values += body.n * (
            num_generated * (1 + top_logprobs) + num_prompt_tokens * values_per_prompt_token
        )
        if not body.stream:
            self.check_reply_size(self._num_sure_values)

    def _token(self, token_id: int, logprob: float) -> dict[str, Any]:
        if token_id not in self._spellings:
            data = self._tokenizer.bytes_of(token_id)
            try:
                self._spellings[token_id] = data.decode(), list(data)
            except UnicodeDecodeError:
                self._spellings[token_id] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), list(data)
        text, values = self._spellings[token_id]
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": values}

"""What both text endpoints share. A whole response is made of the same pieces as a stream."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..assembly.intake import Extras, draw_seed
from ..engine.request import Request
from ..errors import ContextError
from ..llm import LLM
from ..request import SamplingParams
from .bodies import Body
from .errors import ApiError, raise_if_failed
from .markup import MARKS, Shape

_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_SHARED_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} & Body.model_fields.keys()


class Progress(NamedTuple):
    """A snapshot of one request, which any thread may read."""

    number: int
    new_text: str
    num_tokens: int
    has_ended: bool


class Exchange(abc.ABC):
    """Making one checks the body and builds `requests`, for the caller to run."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, llm: LLM, body: Body, *, may_shorten: bool) -> None:
        """With `may_shorten`, the end of the context may come before `max_tokens`."""
        self.body, self.requests = body, list[Request]()
        self.seed = draw_seed() if body.seed is None else body.seed
        self._llm, self._tokenizer, self._may_shorten = llm, llm._language.tokenizer, may_shorten
        self._num_sent: list[int] = []
        self._limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        if body.max_tokens not in (None, self._limit):
            raise ApiError("max_tokens and max_completion_tokens differ", param="max_tokens")

    def snapshot(self, number: int) -> Progress:
        """On the engine's thread, or once the request has ended."""
        request = self.requests[number]
        return Progress(
            number, request.text.take() if request.text else "", len(request.picks), bool(request.finish_reason)
        )

    def chunk(self, progress: Progress) -> dict[str, Any] | None:
        """The next element of a stream's `choices`, if there is anything to say."""
        request, number = self.requests[progress.number], progress.number
        if progress.has_ended:
            raise_if_failed(request)
        first, self._num_sent[number] = self._num_sent[number], progress.num_tokens
        if first == progress.num_tokens and not progress.has_ended:
            return None
        choice: dict[str, Any] = {
            "index": number,
            "finish_reason": request.finish_reason if progress.has_ended else None,
        }
        choice |= self._describe(progress, first)
        if self.body.return_token_ids:
            choice["token_ids"] = [pick.token_id for pick in request.picks[first : progress.num_tokens]]
            choice |= {} if first else {"prompt_token_ids": request.order.token_ids}
        return choice

    def choices(self) -> list[dict[str, Any]]:
        """In place of chunks, once all requests have ended."""
        return [self._as_whole(self.chunk(self.snapshot(number)) or {}) for number in range(len(self.requests))]

    def usage(self, *, with_cache: bool) -> dict[str, Any]:
        firsts = self.requests[:: self.body.n]
        prompt, output = sum(len(r.order.token_ids) for r in firsts), sum(len(r.picks) for r in self.requests)
        usage: dict[str, Any] = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        cached = {"prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)}}
        return usage | cached if with_cache else usage

    @abc.abstractmethod
    def _describe(self, progress: Progress, first: int) -> dict[str, Any]:
        """The endpoint's own fields, for the tokens from `first` on."""

    def _as_whole(self, choice: dict[str, Any]) -> dict[str, Any]:
        return choice

    def _schema(self) -> Mapping[str, Any] | None:
        wanted = self.body.response_format
        if wanted is None or wanted.type == "text":
            return self.body.json_schema
        if self.body.json_schema is not None or (wanted.type == "json_schema") != bool(wanted.json_schema):
            raise ApiError("give one schema, as response_format.json_schema with that type", param="response_format")
        return wanted.json_schema.definition if wanted.json_schema else {"type": "object"}

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        context = self._llm._setup.context_length
        if len(text) > context * self._tokenizer.longest_token:  # tokenising it would hold everyone up
            raise ContextError(f"the prompt has {len(text)} characters, and the context holds {context} tokens")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens) if text else []

    def _add(self, ids: Sequence[int], shape: Shape, top_logprobs: int, limit: int | None, is_scored: bool) -> None:
        body, llm, context = self.body, self._llm, self._llm._setup.context_length
        if self._limit and not self._may_shorten and len(ids) + self._limit > context:
            raise ContextError(
                f"the prompt's {len(ids)} tokens and up to {self._limit} more exceed the context of {context}"
            )
        values: dict[str, Any] = {name: getattr(body, name) for name in _SHARED_FIELDS} | {
            "max_tokens": limit or None,
            "seed": self.seed,
            "stop": list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)),
            "top_k": max(body.top_k, 0) if body.top_p else 1,
            "top_p": body.top_p or 1,
            "logit_bias": {int(token): amount for token, amount in body.logit_bias.items()} or None,
            "top_logprobs": top_logprobs,
            "json_schema": None,
        }
        params, prompt = SamplingParams(**values), llm._unpad(list(ids))
        if limit == 0:
            self.requests += [llm._intake.scoring(prompt, None if is_scored else [], params) for _ in range(body.n)]
        else:
            extras = Extras(shape.grammar(llm._language), MARKS, is_scored, may_outgrow=limit is None)
            self.requests += llm._intake.generation(prompt, params, llm._language, extras)
        self._num_sent += [0] * body.n

    def _token(self, token_id: int, logprob: float) -> dict[str, Any]:
        data = self._tokenizer.bytes_of(token_id)
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(data)}

"""`/v1/completions`."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from .. import checks
from ..backends.choice import Pick
from ..llm import LLM
from ..text.output import Detokenizer
from .bodies import MAX_LIST, CompletionBody
from .errors import ApiError
from .exchange import Exchange, Progress
from .markup import MARKS, Shape

_DEFAULT_MAX_TOKENS = 16


class Completions(Exchange):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, llm: LLM, body: CompletionBody, *, may_shorten: bool = False) -> None:
        super().__init__(llm, body, may_shorten=may_shorten)
        is_lone = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        given: Any = body.prompt
        self._prompts: Sequence[Any] = [given] if is_lone else given
        if len(self._prompts) * body.n > MAX_LIST:
            raise ApiError(f"one request may ask for {MAX_LIST} completions, over all its prompts", param="prompt")
        if body.best_of not in (None, 1, body.n):
            raise ApiError("best_of is not supported", param="best_of", code="unsupported_parameter")
        limit = max(_DEFAULT_MAX_TOKENS, body.min_tokens) if self._limit is None else self._limit
        shape, is_scored = Shape(schema=self._schema()), body.echo and body.logprobs is not None
        for index, prompt in enumerate(self._prompts):
            with checks.naming(f"prompt {index}"):
                ids = self._encode(prompt, add_special_tokens=True) if isinstance(prompt, str) else prompt
                self._add(ids, shape, body.logprobs or 0, limit, is_scored)
        self._detokenizers: dict[int, Detokenizer] = {}
        self._offsets = [0] * len(self.requests)

    def _describe(self, progress: Progress, first: int) -> dict[str, Any]:
        number, request = progress.number, self.requests[progress.number]
        text, offsets, picks = "", list[int](), list[Pick]()
        if self.body.echo and not first:
            text, offsets = self._echo(number)
            self._offsets[number] = len(text)
            scores = [Pick(0, 0.0, {}), *request.scores]
            picks = [
                pick._replace(token_id=token) for token, pick in zip(request.order.token_ids, scores, strict=False)
            ]
        if self.body.logprobs is None:
            return {"text": text + progress.new_text, "logprobs": None}
        if not first:
            self._detokenizers[number] = Detokenizer(self._tokenizer.decoder_showing(MARKS), request.order.token_ids)
        for pick in request.picks[first : progress.num_tokens]:
            picks.append(pick)
            offsets.append(self._offsets[number])
            self._offsets[number] += len(self._detokenizers[number].add(pick.token_id))
        logprobs: dict[str, Any] = self._logprobs(picks) | {"text_offset": offsets}
        if self.body.echo and not first:  # nothing predicts the first token
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return {"text": text + progress.new_text, "logprobs": logprobs}

    def _echo(self, number: int) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens starts."""
        prompt, ids = self._prompts[number // self.body.n], self.requests[number].order.token_ids
        detokenizer = Detokenizer(functools.partial(self._tokenizer.decode, skip_special_tokens=False), [])
        num_added = isinstance(prompt, str) and len(ids) - len(self._tokenizer.encode(prompt, add_special_tokens=False))
        pieces = [""] * num_added + [detokenizer.add(token) for token in ids[num_added:]]
        text = prompt if isinstance(prompt, str) else "".join(pieces) + detokenizer.flush()
        return text, [min(offset, len(text)) for offset in accumulate(map(len, pieces[:-1]), initial=0)]

    def _logprobs(self, picks: list[Pick]) -> dict[str, list[Any]]:
        chosen, tops = [self._token(pick.token_id, pick.logprob) for pick in picks], []
        for pick, own in zip(picks, chosen, strict=True):
            tops.append(dict[str, float]())
            for each in (*(self._token(*pair) for pair in pick.top_logprobs.items()), own):
                tops[-1].setdefault(each["token"], each["logprob"])
        tokens, logprobs = ([each[key] for each in chosen] for key in ("token", "logprob"))
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops}

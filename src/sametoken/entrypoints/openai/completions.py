"""`/v1/completions`."""

import functools
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import Any

from ...backends.sampling import SampledToken
from ...engine.request import RequestOutput
from ...text.detokenizer import Detokenizer
from ...text.thinking import MARKS
from ...utils import checks
from .errors import ApiError
from .handler import RequestHandler
from .markup import ReplyFormat
from .protocol import MAX_LIST, CompletionBody

_DEFAULT_MAX_TOKENS = 16


class CompletionHandler(RequestHandler):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"
    body: CompletionBody

    def _prepare(self) -> None:
        body = self.body
        self.repeats_prompt |= body.echo
        is_lone = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
        given: Any = body.prompt
        self._prompts: Sequence[Any] = [given] if is_lone else given
        if len(self._prompts) * body.n > MAX_LIST:
            raise ApiError(f"one request may ask for {MAX_LIST} completions, over all its prompts", param="prompt")
        if body.best_of not in (None, 1, body.n):
            raise ApiError("best_of is not supported", param="best_of", code="unsupported_parameter")
        reply_format, is_scored = ReplyFormat(shape=self._shape()), body.echo and body.logprobs is not None
        for index, prompt in enumerate(self._prompts):
            with checks.naming(f"prompt {index}"):
                self._add(self._engine.encode(prompt), reply_format, body.logprobs or 0, _DEFAULT_MAX_TOKENS, is_scored)
        self._detokenizers: dict[int, Detokenizer] = {}
        self._offsets = [0] * len(self.requests)

    def _describe(self, index: int, output: RequestOutput) -> dict[str, Any]:
        is_first = not output.first_index
        text, offsets, sampled = "", list[int](), list[SampledToken]()
        if self.body.echo and is_first:
            text, offsets = self._echo(index)
            self._offsets[index] = len(text)
            scores, num_tops = [SampledToken(0, 0.0, {}), *output.prompt_scores], self.body.logprobs
            sampled = [
                score._replace(token_id=token_id, top_logprobs=dict(islice(score.top_logprobs.items(), num_tops)))
                for token_id, score in zip(output.request.token_ids, scores, strict=False)
            ]
        if self.body.logprobs is None:
            return {"text": text + output.text, "logprobs": None, **self._prompt_logprobs(output)}
        if is_first:
            self._detokenizers[index] = Detokenizer(self._tokenizer.decoder_showing(MARKS), output.request.token_ids)
        for token in output.tokens:
            sampled.append(token)
            offsets.append(self._offsets[index])
            self._offsets[index] += len(self._detokenizers[index].add(token.token_id))
        logprobs: dict[str, Any] = self._logprobs(sampled) | {"text_offset": offsets}
        if self.body.echo and is_first:  # nothing predicts the first token
            logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        return {"text": text + output.text, "logprobs": logprobs, **self._prompt_logprobs(output)}

    def _echo(self, index: int) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens starts."""
        prompt, ids = self._prompts[index // self.body.n], self.requests[index].prompt_token_ids
        detokenizer = Detokenizer(functools.partial(self._tokenizer.decode, skip_special_tokens=False), [])
        num_added = isinstance(prompt, str) and len(ids) - len(self._tokenizer.encode(prompt, add_special_tokens=False))
        pieces = [""] * num_added + [detokenizer.add(token) for token in ids[num_added:]]
        text = prompt if isinstance(prompt, str) else "".join(pieces) + detokenizer.flush()
        return text, [min(offset, len(text)) for offset in accumulate(map(len, pieces[:-1]), initial=0)]

    def _logprobs(self, sampled: list[SampledToken]) -> dict[str, list[Any]]:
        chosen, tops = [self._token(token.token_id, token.logprob) for token in sampled], []
        for token, own in zip(sampled, chosen, strict=True):
            tops.append(dict[str, float]())
            for each in (*(self._token(*pair) for pair in token.top_logprobs.items()), own):
                tops[-1].setdefault(each["token"], each["logprob"])
        tokens, logprobs = ([each[key] for each in chosen] for key in ("token", "logprob"))
        return {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops}

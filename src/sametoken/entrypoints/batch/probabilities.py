"""The probability of each choice: the chance that the constrained draw ends in it, at temperature 1.

The draw takes one token at a time from those that the constraint allows, so a choice can be spelt in several ways, and
its probability is their sum. The model is needed only while the text so far could still become several choices.
"""

import copy
import math
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...backends.sampling import SamplingMetadata, SamplingSettings
from ...engine.prompts import TokenizedPrompt
from ...engine.request import EngineRequest
from ...errors import ContextError
from ...inputs import SamplingParams
from ...runtime.text import TextEngine
from ...sampling.logits_processor import LogitsProcessor, LogitsRow
from ...utils.exact import exact_exp

_NEGLIGIBLE = 1e-5  # a less likely start is not followed, and the choices that have it share it evenly
_MIN_WIDTH = 64  # how many starts of one length are followed, or as many as there are choices
_MAX_RECORDED_TOKENS = 1024  # more are allowed within a thought, whose logits are not needed

Logits = NDArray[np.float32]


class _Start(NamedTuple):
    """Tokens that several choices can start with."""

    token_ids: tuple[int, ...]
    rests: dict[str, bytes]  # what each of those choices still lacks
    probability: float


class _Recorder(LogitsProcessor):
    """A request's constraint, which also keeps the logits of the allowed tokens for the last few steps."""

    reads_logits = True

    def __init__(self, constraint: LogitsProcessor, num_steps: int) -> None:
        self.steps, self._constraint = deque[Logits | None](maxlen=num_steps), constraint

    def process(self, metadata: SamplingMetadata, logits: LogitsRow) -> SamplingMetadata:
        metadata, self.error = self._constraint.process(metadata, logits), self._constraint.error
        assert metadata.allowed is not None
        is_needed = 1 < np.count_nonzero(metadata.allowed) <= _MAX_RECORDED_TOKENS
        self.steps.append(logits.read()[metadata.allowed] if is_needed else None)
        return metadata

    def commit(self, token_id: int) -> bool:
        return self._constraint.commit(token_id)


class _Probe(LogitsProcessor):
    """Reads the logits of some tokens, for a request whose own token is of no use."""

    reads_logits = True

    def __init__(self, token_ids: NDArray[np.intp]) -> None:
        self._token_ids, self.logits = token_ids, np.zeros(0, np.float32)

    def process(self, metadata: SamplingMetadata, logits: LogitsRow) -> SamplingMetadata:
        self.logits = logits.read()[self._token_ids]
        return metadata

    def commit(self, token_id: int) -> bool:
        return True


class ChoiceProbabilities:
    def __init__(self, engine: TextEngine, request: EngineRequest) -> None:
        assert request.params.choice
        assert request.logits_processor
        self._engine, self._constraint = engine, copy.copy(request.logits_processor)
        self._spellings = {choice: choice.encode() for choice in request.params.choice}
        self._recorder = _Recorder(request.logits_processor, max(map(len, self._spellings.values())) + 1)
        self.request = replace(request, logits_processor=self._recorder)
        """To run in place of the one that was given. Its output is the same."""
        self.result: dict[str, float] = {}
        """It stays empty if the reply does not end in a choice, as when it is a call."""
        if not engine.config.prefix_cache:  # its probes, and no other row, may use the pages of its prompt
            self.request = replace(self.request, cache_salt=secrets.token_bytes(16), shares_prefix=True)

    def probes(self, drawn: Sequence[int]) -> Iterator[list[EngineRequest]]:
        """Compute `result` from the request's tokens. Yields requests that must have run before it goes on."""
        if not (root := self._root(drawn)):
            return
        steps = enumerate(self._recorder.steps, len(drawn) - len(self._recorder.steps))
        recorded = {tuple(drawn[:index]): logits for index, logits in steps if index >= len(root.token_ids)}
        shares: dict[str, list[float]] = {choice: [] for choice in self._spellings}
        starts, width = [root], max(_MIN_WIDTH, len(self._spellings))
        while starts:
            followed, requests = list[tuple[_Start, NDArray[np.intp], _Probe]](), []
            for start in sorted(starts, key=lambda each: -each.probability):
                if len(start.rests) > 1 and start.probability >= _NEGLIGIBLE and len(followed) < width:
                    probe = _Probe(allowed := self._allowed_after(start.token_ids))
                    known = np.zeros(1, np.float32) if len(allowed) == 1 else recorded.get(start.token_ids)
                    if known is not None:
                        probe.logits = known
                    elif request := self._request_for(start, probe):
                        requests.append(request)
                    followed.append((start, allowed, probe))
                else:
                    for choice in start.rests:
                        shares[choice].append(start.probability / len(start.rests))
            if requests:
                yield requests
            starts = [each for start, allowed, probe in followed for each in self._after(start, allowed, probe.logits)]
        if total := math.fsum(share for each in shares.values() for share in each):
            self.result = {choice: math.fsum(each) / total for choice, each in shares.items()}

    def _root(self, drawn: Sequence[int]) -> _Start | None:
        """The tokens before the answer, such as a thought. A message that the reply continues may hold its start."""
        pieces = [self._bytes_of(token_id) for token_id in drawn]
        text = self.request.reply_prefix.encode() + b"".join(pieces)
        if not (answer := max(filter(text.endswith, self._spellings.values()), key=len, default=b"")):
            return None
        count, num_bytes = len(drawn), 0
        while count and num_bytes < len(answer):
            count -= 1
            num_bytes += len(pieces[count])
        before, written = text[: -len(answer)], text[: len(text) - num_bytes]
        wholes = {choice: before + spelling for choice, spelling in self._spellings.items()}
        rests = {choice: whole[len(written) :] for choice, whole in wholes.items() if whole.startswith(written)}
        return _Start(tuple(drawn[:count]), rests, 1.0)

    def _allowed_after(self, token_ids: Sequence[int]) -> NDArray[np.intp]:
        constraint = copy.copy(self._constraint)
        for token_id in token_ids:
            constraint.commit(token_id)
        no_logits = LogitsRow(self._engine.inputs.vocab_size, lambda: np.zeros(0, np.float32))
        allowed = constraint.process(SamplingMetadata(0, SamplingSettings()), no_logits).allowed
        assert allowed is not None
        return np.flatnonzero(allowed)

    def _request_for(self, start: _Start, probe: _Probe) -> EngineRequest | None:
        """None if the context ends here, so that no draw could go on."""
        row, prompt = self.request, TokenizedPrompt([*self.request.token_ids, *start.token_ids])
        try:
            request = self._engine.inputs.token_request(
                prompt, SamplingParams(max_tokens=1, seed=0), encoder_input=row.encoder_input, logits_processor=probe
            )
        except ContextError:
            return None
        return replace(request, cache_salt=row.cache_salt, shares_prefix=row.shares_prefix)

    def _after(self, start: _Start, allowed: NDArray[np.intp], logits: Logits) -> list[_Start]:
        """The starts that are one token longer. An end token leaves only the choice that is complete."""
        if not len(logits) or not math.isfinite(largest := float(logits.max())):
            return []
        weights = exact_exp(logits.astype(np.float64) - largest).tolist()
        scale, longer = start.probability / math.fsum(weights), []
        for token_id, weight in zip(allowed.tolist(), weights, strict=True):
            if piece := self._bytes_of(token_id):
                rests = {choice: rest[len(piece) :] for choice, rest in start.rests.items() if rest.startswith(piece)}
            else:
                rests = {choice: rest for choice, rest in start.rests.items() if not rest}
            if rests:
                longer.append(_Start((*start.token_ids, token_id), rests, scale * weight))
        return longer

    def _bytes_of(self, token_id: int) -> bytes:
        text = self._engine.text
        return b"" if token_id in text.eos_token_ids else text.tokenizer.bytes_of(token_id)

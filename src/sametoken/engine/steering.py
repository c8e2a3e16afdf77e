"""Requests whose caller reads their logits and chooses their tokens, as the drop-in does for a caller's callbacks.

One that has its `logits` has nothing to compute, and is *paused* until `steer` gives it the next token. It keeps
its pages meanwhile, unless a request that is not paused needs them. It ends when it is aborted.
"""

from collections import deque
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..backends.sampling import SampledToken
from ..sampling.beam_search import Hypothesis
from .beams import BeamLogits, BeamState
from .kv_cache import KVCacheManager
from .request import EngineRequest
from .request_state import RequestState, Schedulable


class SteeredSequence(RequestState):
    """The logits that follow a draft wait here, and save a pass each time that the caller chooses the draft's token."""

    def __init__(self, request: EngineRequest, cache: KVCacheManager, caller: Hashable) -> None:
        super().__init__(request, cache, caller, is_streamed=False)
        self.logits: deque[NDArray[np.float32]] = deque()  # for the next token, then after each draft token
        self.may_draft = True
        self._cache, self._draft = cache, deque[int]()

    @property
    def pending(self) -> Sequence[Schedulable]:
        return () if self.logits else (self,)

    @property
    def num_tokens_left(self) -> int:
        """One while drafting is off, so that the core proposes no draft."""
        return super().num_tokens_left if self.may_draft else 1

    def pause(self, logits: Sequence[NDArray[np.float32]], draft: Sequence[int]) -> None:
        self.logits, self._draft = deque(logits), deque(draft)

    def steer(self, token_id: int) -> None:
        self.tokens.append(SampledToken(token_id, 0.0, {}))
        self.sequence.token_ids.append(token_id)
        self.logits.popleft()
        if self._draft and self._draft.popleft() == token_id:
            self.accepted += 1
            self.table.num_computed += self.is_running  # one that was preempted has no pages
        else:
            self.pause((), ())
        if self.is_running and not self.logits:
            self._cache.trim(self.table, len(self.sequence))
            self._cache.slide_windows(self.table)


class SteeredBeams(BeamState):
    """It starts with one beam, the prompt."""

    def __init__(self, request: EngineRequest, cache: KVCacheManager, caller: Hashable) -> None:
        super().__init__(request, cache, caller)
        self.logits: list[BeamLogits] = []

    @property
    def pending(self) -> Sequence[Schedulable]:
        return () if self.logits else super().pending

    def add_logits(self, item: Schedulable, logits: NDArray[np.float32], likeliest: SampledToken) -> None:
        self.logits = self._collect(item, logits, likeliest)

    def steer(self, parents: list[int], token_ids: Sequence[int]) -> None:
        """Each new beam is its parent and one more token."""
        running, self.logits = self._search.running, []
        self._search.running = [
            Hypothesis((*running[parent].tokens, SampledToken(token_id, 0.0, {})))
            for parent, token_id in zip(parents, token_ids, strict=True)
        ]
        if self.is_running:
            self._branch(parents)

"""The engine as the source of a whole batch's logits."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from ..engine.core import EngineCore
from ..engine.request import EngineRequest
from ..engine.steering import SteeredBeams, SteeredSequence
from ..errors import SametokenError
from .batch_model import BatchModel


class _Steered(BatchModel):
    def __init__(self, core: EngineCore, requests: Sequence[EngineRequest], kind: type) -> None:
        self._core, self._count = core, len(requests)
        self._states = {index: kind(request, core.runner.cache, self) for index, request in enumerate(requests)}
        for state in self._states.values():
            core.add_state(state)

    def close(self) -> None:
        self._end(list(self._states))

    def _compute(self) -> None:
        for state in self._states.values():
            while not state.logits:
                self._core.step()

    def _end(self, indices: Collection[int]) -> None:
        ended = [self._states.pop(index).request for index in indices if index in self._states]
        self._core.abort(ended, "its caller has ended it")


class SteeredRows(_Steered):
    def __init__(self, core: EngineCore, requests: Sequence[EngineRequest], *, always_drafts: bool) -> None:
        """A draft saves a pass only if every row's is accepted, so by default only a lone row has one."""
        super().__init__(core, requests, SteeredSequence)
        self._always_drafts = always_drafts

    def logits(self) -> Any:
        for state in self._states.values():
            state.may_draft = self._always_drafts or len(self._states) == 1
        self._compute()
        logits = np.zeros((self._count, self._core.runner.model.vocab_size), np.float32)
        for index, state in self._states.items():
            logits[index] = state.logits[0]
        return torch.from_numpy(logits)

    def append(self, token_ids: list[int], ended: Collection[int]) -> None:
        self._end(ended)
        for index, state in self._states.items():
            state.steer(token_ids[index])


class SteeredSearches(_Steered):
    def __init__(self, core: EngineCore, requests: Sequence[EngineRequest]) -> None:
        super().__init__(core, requests, SteeredBeams)
        self._width = requests[0].params.num_beams
        self._parents: list[int] = []

    def logits(self) -> Any:
        self._compute()
        logits = np.zeros((self._count, self._width, self._core.runner.model.vocab_size), np.float32)
        for index, state in self._states.items():
            if errors := [likeliest.error for _, likeliest in state.logits if likeliest.error]:
                raise SametokenError(f"row {index}: {errors[0]}")
            logits[index] = [row for row, _ in state.logits]  # at first, one row stands for all the beams
        return torch.from_numpy(logits).flatten(0, 1)

    def logprobs(self, rounded: Any) -> Any:
        exact = np.zeros((self._count, self._width, rounded.shape[1]), np.float32)
        for index, state in self._states.items():
            exact[index] = [row - row[top.token_id] + np.float32(top.logprob) for row, top in state.logits]
        return torch.from_numpy(exact).flatten(0, 1).to(rounded.device)

    def reorder(self, parents: list[int]) -> None:
        self._parents = parents

    def append(self, token_ids: list[int], ended: Collection[int]) -> None:
        self._end(ended)
        for index, state in self._states.items():
            own = slice(index * self._width, (index + 1) * self._width)
            state.steer([(parent - own.start) % len(state.logits) for parent in self._parents[own]], token_ids[own])

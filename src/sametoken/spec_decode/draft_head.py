"""Drafts with a head that reads the target's hidden states, such as a multi-token-prediction layer.

The head's row i joins the target's state for token i to token i + 1, and predicts token i + 2. Within a draft, the
head's own output stands in for the state that the target has not computed yet. Those rows are computed again once
their tokens are accepted, from the target's states.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..backends.interface import PassResult, Span
from ..engine.hidden_states import HiddenStates
from ..engine.model_runner import ModelRunner
from ..engine.sequence import ShiftedSequence, TokenSequence
from .draft_model import ModelDrafter
from .drafter import Draft


class HeadDrafter(ModelDrafter):
    _reuses_draft_rows = False

    def __init__(self, runner: ModelRunner, target: ModelRunner, hidden_states: HiddenStates) -> None:
        super().__init__(runner, target)
        self._hidden_states = hidden_states
        self._shifted: dict[TokenSequence, ShiftedSequence] = {}
        self._last_outputs: dict[TokenSequence, NDArray[np.float32]] = {}

    def extend(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            if self._hidden_states.count(draft.sequence) < len(draft.sequence) - 1:  # it was preempted
                draft.limit = 0
        super().extend([draft for draft in drafts if draft.is_open])

    def release(self, sequence: TokenSequence) -> None:
        super().release(sequence)
        self._hidden_states.release(sequence)
        self._shifted.pop(sequence, None)
        self._last_outputs.pop(sequence, None)

    def _as_read(self, sequence: TokenSequence) -> TokenSequence:
        if sequence not in self._shifted:
            self._shifted[sequence] = ShiftedSequence(sequence)
        return self._shifted[sequence].updated()

    def _forward(self, spans: dict[Draft, Span]) -> PassResult:
        result = self.runner.run([span._replace(inputs=self._inputs(draft, span)) for draft, span in spans.items()])
        for row, draft in enumerate(draft for draft, span in spans.items() if span.num_logits):
            self._last_outputs[draft.sequence] = result.read("hidden_states", slice(row, row + 1))
        return result

    def _inputs(self, draft: Draft, span: Span) -> NDArray[np.float32]:
        if draft.tokens:
            return self._last_outputs[draft.sequence]
        return self._hidden_states.read(draft.sequence, span.start, span.start + len(span.token_ids))

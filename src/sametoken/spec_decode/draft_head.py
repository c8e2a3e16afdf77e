"""Drafts with a head that reads the target's hidden states, such as a multi-token-prediction layer.

The head's row i joins the target's state for token i to token i + 1, and predicts token i + 2. Within a draft, the
head's own output stands in for the state that the target has not computed yet. Those rows are computed again once
their tokens are accepted, from the target's states.
"""

from collections.abc import Sequence

from ..backends.interface import PassResult, Rows, Span
from ..engine.cost_model import CostModel
from ..engine.hidden_states import HiddenStates
from ..engine.model_runner import ModelRunner
from ..engine.sequence import ShiftedSequence, TokenSequence
from ..models.loaded_head import LoadedHead
from .draft_model import ModelDrafter
from .drafter import Draft
from .vocabulary_cut import VocabularyCut


class HeadDrafter(ModelDrafter):
    _reuses_draft_rows = False

    def __init__(self, head: LoadedHead, runner: ModelRunner, target: ModelRunner, hidden_states: HiddenStates) -> None:
        super().__init__(runner, target)
        self._head, self._hidden_states = head, hidden_states
        self._cut = VocabularyCut(head.cuts, head.output_share)
        self._shifted: dict[TokenSequence, ShiftedSequence] = {}
        num_sequences = runner.capacity.num_sequences
        self._last_outputs = runner.backend.allocate_rows(num_sequences, target.model.hidden_size)
        self._output_rows: dict[TokenSequence, int] = {}  # in that table
        self._free_rows = list(range(num_sequences))

    def extend(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            if self._hidden_states.count(draft.sequence) < len(draft.sequence) - 1:  # it was preempted
                draft.limit = 0
        if self._cut.update(draft.sequence for draft in drafts if not draft.tokens):
            self._use_cut()
        super().extend([draft for draft in drafts if draft.is_open])

    def release(self, sequence: TokenSequence) -> None:
        self._hidden_states.release(sequence)
        self._shifted.pop(sequence, None)
        if sequence in self._output_rows:
            self._free_rows.append(self._output_rows.pop(sequence))
        self._cut.release(sequence)
        super().release(sequence)

    def clear(self) -> None:
        super().clear()
        self._cut = VocabularyCut(self._head.cuts, self._head.output_share)
        self._use_cut()

    def _use_cut(self) -> None:
        runner, head = self.runner, self._head
        if (model := head.cut_to(self._cut.num_ids)).lm_head != runner.model.lm_head:
            runner.model, runner.costs = model, CostModel(model, head.num_bytes / head.num_values)
            runner.compile()
            self._num_passes = 0

    def _as_read(self, sequence: TokenSequence) -> TokenSequence:
        if sequence not in self._shifted:
            self._shifted[sequence] = ShiftedSequence(sequence)
        return self._shifted[sequence].updated()

    def _forward(self, spans: dict[Draft, Span]) -> PassResult:
        result = self.runner.run([span._replace(inputs=self._inputs(draft, span)) for draft, span in spans.items()])
        rows = [self._output_row(draft.sequence) for draft, span in spans.items() if span.num_logits]
        result.keep("hidden_states", Rows(self._last_outputs, rows))
        return result

    def _output_row(self, sequence: TokenSequence) -> int:
        if sequence not in self._output_rows:
            self._output_rows[sequence] = self._free_rows.pop()
        return self._output_rows[sequence]

    def _inputs(self, draft: Draft, span: Span) -> Rows:
        if draft.tokens:
            return Rows(self._last_outputs, [self._output_rows[draft.sequence]])
        return self._hidden_states.rows(draft.sequence, span.start, span.start + len(span.token_ids))

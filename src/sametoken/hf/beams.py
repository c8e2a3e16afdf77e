"""Beam search in the drop-in: transformers' processors and criteria as a search's rules, and its output classes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..engine.request_output import RequestOutput
from ..sampling.beam_search import BeamRules, Hypothesis, Rows
from .processors import apply_steps


@dataclass
class RowBeamRules(BeamRules):
    """For one row. Processors always get `num_beams` rows, as they do in transformers: the best beam fills up."""

    token_ids: Any  # [1, length], on the caller's device
    num_beams: int
    steps: list[Any]
    criteria: Sequence[Any]
    eos_token_ids: Sequence[int]
    keeps_scores: bool
    keeps_logits: bool
    kept_scores: list[Any] = field(default_factory=list)
    kept_logits: list[Any] = field(default_factory=list)

    def scores(self, beams: Sequence[Hypothesis], logprobs: Rows, logits: Sequence[NDArray[np.float32]]) -> Rows:
        rows, device = [*range(len(beams)), *[0] * (self.num_beams - len(beams))], self.token_ids.device
        scores = torch.from_numpy(logprobs if len(beams) == self.num_beams else logprobs[rows]).to(device)
        scores = apply_steps(self.steps, self._with_prompt([beams[row] for row in rows]), scores)
        if self.keeps_logits:
            self.kept_logits.append(torch.from_numpy(np.stack([logits[row] for row in rows])).to(device))
        if self.keeps_scores:
            self.kept_scores.append(scores)
        return np.asarray(scores[: len(beams)].float().cpu().numpy())

    def ends(self, candidates: Sequence[Hypothesis]) -> list[bool]:
        verdicts = torch.tensor([each.tokens[-1].token_id in self.eos_token_ids for each in candidates])
        for criterion in self.criteria if candidates else ():
            scores = tuple(self.kept_scores) if self.keeps_scores else None
            verdicts |= torch.as_tensor(criterion(self._with_prompt(candidates), scores)).cpu()
        return list(verdicts.tolist())

    def _with_prompt(self, beams: Sequence[Hypothesis]) -> Any:
        outputs = self.token_ids.new_tensor([beam.token_ids for beam in beams])
        return torch.cat([self.token_ids.expand(len(beams), -1), outputs], dim=1)


def beam_fields(config: Any, results: Sequence[RequestOutput], device: Any) -> dict[str, Any]:
    """An index counts the beams of all rows, and is -1 past a sequence's end."""
    length, per_row = max(len(each.tokens) for each in results), config.num_return_sequences or 1
    indices = [
        [number // per_row * config.num_beams + parent for parent in each.beam_parents]
        + [-1] * (length - len(each.tokens))
        for number, each in enumerate(results)
    ]
    scores = torch.tensor([each.beam_score for each in results], device=device) if config.output_scores else None
    return {"sequences_scores": scores, "beam_indices": torch.tensor(indices, dtype=torch.int32, device=device)}

"""Hands choices to the sampling kernel and reads its answers."""

from collections.abc import Sequence

import numpy as np

from ..choice import ERRORS, Choice, Pick
from .buffers import Rows
from .kernels import sampling
from .memory import address_of
from .program import Count, Program, Step
from .restriction import restricted
from .team import Team


class Chooser:
    """Chooses from one tensor of logits. Its arrays and program last from call to call, and grow when they must."""

    def __init__(self, team: Team, logits: Rows) -> None:
        self.logits, self._team, self._count = logits, team, Count()
        self.pass_seconds = 0.0
        self._grow(0, 0)

    def choose(self, choices: Sequence[Choice]) -> list[Pick]:
        logits, num_rows = self.logits, self.logits.count.value
        tokens: list[int] = []
        biases: list[tuple[int, list[float]]] = []
        records, padded_rows = [], []
        for choice in choices:
            row, policy, output_index, history, bias, scored_token, adjusted, allowed, tail = choice
            if not 0 <= row < num_rows or not 0 <= (scored_token or 0) < logits.width:
                raise IndexError("a row of logits or a scored token is out of range")
            offset = adjusted_offset = row * logits.stride
            if adjusted is not None or allowed is not None or tail:
                padded_rows.append(np.zeros(logits.stride, np.float32))
                padded_rows[-1][: logits.width] = restricted(choice, logits.as_array()[row])
                adjusted_offset = (address_of(padded_rows[-1]) - address_of(logits.data)) // 4
            history_start = len(tokens)
            tokens += history if policy.has_penalties else ()
            bias_start = len(tokens)
            if bias:
                tokens += bias
                biases.append((bias_start, list(bias.values())))
            top_start = len(tokens)
            tokens += [0] * min(policy.num_top_logprobs, logits.width)
            records.append(
                (
                    *(offset, adjusted_offset, output_index, -1 if scored_token is None else scored_token),
                    *(policy.noise_key, min(policy.top_k, logits.width), policy.processed_logprobs),
                    *(history_start, bias_start, bias_start, top_start),
                    *(policy.repetition_penalty, policy.presence_penalty, policy.frequency_penalty),
                    *(policy.temperature, policy.top_p, policy.min_p, top_start, len(tokens), 0, 0.0),
                )
            )
        if len(records) > len(self._tasks) or len(tokens) > len(self._ids):
            self._grow(max(2 * len(records), len(self._tasks)), max(2 * len(tokens), len(self._ids)))
        if tokens:
            if min(tokens) < 0:
                raise IndexError("a token id is out of range")
            self._ids[: len(tokens)] = tokens
        for start, amounts in biases:
            self._values[start : start + len(amounts)] = amounts
        self._tasks[: len(records)] = records
        self._count.set(len(records))
        self._team.run(self._program)
        return [self._pick(*record[-4:]) for record in self._tasks[: len(records)].tolist()]

    def _pick(self, start: int, stop: int, token: int, logprob: float) -> Pick:
        if start == stop:
            return Pick(token, logprob, {}, ERRORS.get(token))
        top = zip(self._ids[start:stop].tolist(), self._values[start:stop].tolist(), strict=True)
        return Pick(token, logprob, dict(sorted(top, key=lambda pair: -pair[1])), ERRORS.get(token))

    def _grow(self, num_tasks: int, num_tokens: int) -> None:
        self._tasks = np.zeros(num_tasks, sampling.TASK)
        self._ids, self._values = np.zeros(num_tokens, np.int32), np.zeros(num_tokens)
        arguments = (self._tasks, self.logits.data, self.logits.width, self._ids, self._values)
        scratch = sampling.scratch_floats(self.logits.width)
        self._program = Program([Step(sampling.choose.address(), arguments, self._count, scratch_floats=scratch)])

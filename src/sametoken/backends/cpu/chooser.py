"""Hands choices to the sampling kernel and reads its answers."""

from collections.abc import Sequence

import numpy as np

from ..choice import Choice, Pick
from .buffers import Rows
from .kernels import sampling
from .memory import address_of
from .program import Count, Program, Step
from .team import Team

_ERRORS = {
    sampling.BAD_LOGITS: "the model's logits are NaN or infinite",
    sampling.NO_TOKEN_LEFT: "no token can be chosen: the bias, penalties and masks leave no finite score",
}


def choose(team: Team, logits: Rows, choices: Sequence[Choice]) -> list[Pick]:
    tokens: list[int] = []
    biases: list[tuple[int, list[float]]] = []
    records, padded_rows = [], []
    for row, policy, output_index, history, bias, scored_token, adjusted in choices:
        if not 0 <= row < logits.count.cell[0] or not 0 <= (scored_token or 0) < logits.width:
            raise IndexError("a row of logits or a scored token is out of range")
        offset = adjusted_offset = row * logits.stride
        if adjusted is not None:
            padded_rows.append(np.zeros(logits.stride, np.float32))
            padded_rows[-1][: logits.width] = adjusted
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
                *(history_start, bias_start, bias_start, top_start, top_start, len(tokens)),
                *(policy.repetition_penalty, policy.presence_penalty, policy.frequency_penalty),
                *(policy.temperature, policy.top_p, policy.min_p, 0, 0.0),
            )
        )
    if min(tokens, default=0) < 0:
        raise IndexError("a token id is out of range")
    tasks, ids, values = np.array(records, sampling.TASK), np.array(tokens, np.int32), np.empty(len(tokens))
    for start, amounts in biases:
        values[start : start + len(amounts)] = amounts
    arguments, scratch = (tasks, logits.data, logits.width, ids, values), sampling.scratch_floats(logits.width)
    team.run(Program([Step(sampling.choose.address(), arguments, Count(len(tasks)), scratch_floats=scratch)]))

    picks = []
    for start, stop, token, logprob in tasks[["top_start", "top_stop", "token", "logprob"]].tolist():
        top = zip(ids[start:stop].tolist(), values[start:stop].tolist(), strict=True)
        picks.append(Pick(token, logprob, dict(sorted(top, key=lambda pair: -pair[1])), _ERRORS.get(token)))
    return picks

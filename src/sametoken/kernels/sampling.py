"""Sampling: bias, penalties, temperature, top-k, top-p and min-p, then the argmax with Gumbel noise.

Order: every sum of probabilities is taken as in `reductions`. Ties go to the lowest id.

A row goes through five phases. Three treat each column by itself, so threads can share a row in *parts*. The other two
take the sums, whose order is fixed, and have one task for each row.
"""

import math
from typing import Annotated, Any, TypeAlias

import numpy as np

from .constants import BAD_LOGITS, NO_TOKEN_LEFT
from .cuts import keep_mass, keep_top
from .functions import exp, log, maximum
from .language.compiler import Kernel
from .language.pointers import Doubles, Floats, Ints, Longs, PointerType
from .language.primitive import inline, subroutine
from .language.vectors import LANES, any_lane, lane, lane_max, lane_numbers, load, select, splat, store
from .noise import gumbel
from .reductions import load_or, row_exp_sum, row_max, row_sum

TASK = np.dtype(
    [
        *(
            (name, np.int64)
            for name in ("logits", "adjusted", "output_index", "scored_token", "noise_key", "top_k", "processed")
        ),
        *((name, np.int64) for name in ("history_start", "history_stop", "bias_start", "bias_stop")),
        *((name, np.float64) for name in ("repetition", "presence", "frequency", "temperature", "top_p", "min_p")),
        *((name, np.int64) for name in ("top_start", "top_stop", "token")),
        ("logprob", np.float64),
    ],
    align=True,
)
"""One row to sample from. `logits` and `adjusted` are offsets; starts and stops index the kernel's lists.
The last four fields hold the answer."""

Tasks = Annotated[Any, PointerType(TASK)]
Task: TypeAlias = Any

PENALIZE, SCALE, CUT, DRAW, FINISH = PHASES = range(5)
MAX_PARTS = 256

# A row's workspace: these, each with a value for each part, and then its scores, masses and raw masses.
_MAXIMA, _RAW_MAXIMA, _DRAWN_SCORES, _DRAWN_COLUMNS, _SCORES = range(0, 5 * MAX_PARTS, MAX_PARTS)
_SMALLEST_TEMPERATURE = 1e-30  # a float32 that can still be divided by


def workspace_floats(width: int) -> int:
    return _SCORES + 3 * (width + -width % LANES)


def scratch_floats(width: int) -> int:
    """Two spare rows, and the workspace of a row that is not shared."""
    return 2 * (width + LANES) + workspace_floats(width)


@inline
def _padded(width: int) -> int:
    return (width + LANES - 1) // LANES * LANES


@inline
def _rows(work: Floats, width: int) -> tuple[Floats, Floats, Floats]:
    scores = work + _SCORES
    return scores, scores + _padded(width), scores + 2 * _padded(width)


@inline
def _part_start(part: int, num_parts: int, width: int) -> int:
    return min(_padded(part * width // num_parts), width)


@inline
def _has_top_k(task: Task, width: int) -> bool:
    return bool(0 < task.top_k < width)


@subroutine
def _penalize(task: Task, scores: Floats, counts: Floats, tokens: Ints, values: Doubles, start: int, stop: int) -> None:
    """Repetition counts the prompt and the output; presence and frequency count the output.

    A token may be in no part, since a draft's vocabulary may be the smaller.
    """
    for index in range(task.bias_start, task.bias_stop):
        if start <= tokens[index] < stop:
            scores[tokens[index]] += values[index]
    history = range(task.history_start, task.history_stop)
    for index in history:
        if start <= tokens[index] < stop:
            counts[tokens[index]] = 0
    for index in range(max(task.history_start, task.history_stop - task.output_index), task.history_stop):
        if start <= tokens[index] < stop:
            counts[tokens[index]] += 1
    for index in history:
        token = tokens[index]
        if start <= token < stop and counts[token] >= 0:
            score = scores[token] / task.repetition if scores[token] > 0 else scores[token] * task.repetition
            scores[token] = score - task.frequency * counts[token] - task.presence * min(counts[token], 1)
            counts[token] = -1


@inline
def _copy(source: Floats, target: Floats, width: int) -> float:
    """Returns the largest value."""
    largest = splat(-math.inf)
    for first in range(0, width, LANES):
        values = load_or(source, first, width, -math.inf)
        store(target + first, values)
        largest = maximum(values, largest)
    return lane_max(largest)


@subroutine
def _exponentiate(source: Floats, target: Floats, width: int, largest: float) -> None:
    for first in range(0, width, LANES):
        values = load_or(source, first, width, -math.inf)
        is_all_cut = not any_lane(select(values == -math.inf, 0, splat(1)) > 0)
        store(target + first, splat(0.0) if is_all_cut else exp(values - largest))


@inline
def _scale(task: Task, scores: Floats, width: int, largest: float) -> None:
    """Afterwards the row's largest score is 0."""
    for first in range(0, width, LANES):
        store(scores + first, (load(scores + first) - largest) / max(task.temperature, _SMALLEST_TEMPERATURE))


@inline
def _cut(task: Task, scores: Floats, masses: Floats, room: Floats, width: int) -> None:
    """Without top-k, the masses that top-p needs are already there."""
    if _has_top_k(task, width):
        keep_top(scores, masses, room, width, task.top_k)
    if task.top_p < 1:
        if _has_top_k(task, width):
            _exponentiate(scores, masses, width, 0.0)
        keep_mass(scores, masses, room, width, task.top_p * row_sum(masses, width))


@inline
def _first_equal(values: Floats, width: int, value: float) -> int:
    for first in range(0, width, LANES):
        if any_lane(load(values + first) == value):
            for index in range(first, first + LANES):
                if values[index] == value:
                    return index
    return 0


@subroutine
def _draw(task: Task, scores: Floats, noisy: Floats, start: int, stop: int) -> tuple[float, int]:
    """Applies min-p. Returns the highest score with its noise, and its column within the part."""
    largest = splat(-math.inf)
    for first in range(start, stop, LANES):
        values = load(scores + first)
        if task.min_p > 0 and any_lane(values > -math.inf):
            values = select(exp(values) < task.min_p, -math.inf, values)
            store(scores + first, values)
        if any_lane(values > -math.inf):
            values += gumbel(task.noise_key, task.output_index, lane_numbers() + first)
        store(noisy + (first - start), values)
        largest = maximum(values, largest)
    return lane_max(largest), _first_equal(noisy, stop - start, lane_max(largest))


@inline
def _winner(task: Task, work: Floats, width: int, num_parts: int) -> int:
    best_of_parts = work + (_DRAWN_SCORES if task.temperature > 0 else _MAXIMA)
    best = row_max(best_of_parts, num_parts)
    part = _first_equal(best_of_parts, num_parts, best)
    start = _part_start(part, num_parts, width)
    if task.temperature > 0:
        return start + int(work[_DRAWN_COLUMNS + part])
    return start + _first_equal(work + (_SCORES + start), width - start, best)


@inline
def _list_likeliest(task: Task, logprobs: Floats, width: int, tokens: Ints, values: Doubles) -> None:
    index = task.top_start
    for first in range(0, width, LANES):
        if any_lane(load(logprobs + first) > -math.inf):
            for token in range(first, first + LANES):
                if logprobs[token] > -math.inf and index < task.top_stop:
                    tokens[index], values[index] = token, logprobs[token]
                    index += 1
    task.top_stop = index


@subroutine
def _finish(
    task: Task, raw: Floats, work: Floats, room: Floats, width: int, num_parts: int, tokens: Ints, values: Doubles
) -> int:
    scores, spare, raw_masses = _rows(work, width)
    largest = row_max(work + _RAW_MAXIMA, num_parts)
    total = row_sum(raw_masses, width) if num_parts > 1 else row_exp_sum(raw, width, largest)
    if not total >= 1:  # the row holds a NaN or has no finite maximum
        return BAD_LOGITS
    if not math.isfinite(row_max(work + _MAXIMA, num_parts)):
        return NO_TOKEN_LEFT
    token, source = _winner(task, work, width, num_parts), raw
    if task.processed:
        source, largest = scores, row_max(scores, width)
        total = row_exp_sum(scores, width, largest)
        if not total >= 1:
            return BAD_LOGITS
    log_total = log(splat(total))
    task.logprob = lane(splat(source[token if task.scored_token < 0 else task.scored_token]) - largest - log_total, 0)
    if task.top_stop > task.top_start:
        for first in range(0, width, LANES):
            store(scores + first, load_or(source, first, width, -math.inf) - largest - log_total)
        keep_top(scores, spare, room, width, task.top_stop - task.top_start)
        _list_likeliest(task, scores, width, tokens, values)
    return token


@inline
def _run_phase(
    phase: int,
    task: Task,
    logits: Floats,
    work: Floats,
    room: Floats,
    width: int,
    part: int,
    num_parts: int,
    tokens: Ints,
    values: Doubles,
) -> None:
    raw, (scores, masses, raw_masses) = logits + task.logits, _rows(work, width)
    start, stop = _part_start(part, num_parts, width), _part_start(part + 1, num_parts, width)
    count = stop - start
    if phase == PENALIZE:
        largest = _copy(logits + (task.adjusted + start), scores + start, count)
        work[_RAW_MAXIMA + part] = largest if task.adjusted == task.logits else row_max(raw + start, count)
        if task.bias_stop > task.history_start:
            _penalize(task, scores, room, tokens, values, start, stop)
            largest = row_max(scores + start, count)
        work[_MAXIMA + part] = largest
        return
    if phase == FINISH:
        task.token = _finish(task, raw, work, room, width, num_parts, tokens, values)
        return
    if phase == SCALE and num_parts > 1:
        _exponentiate(raw + start, raw_masses + start, count, row_max(work + _RAW_MAXIMA, num_parts))
    largest = row_max(work + _MAXIMA, num_parts)
    if not (task.temperature > 0 and math.isfinite(largest)):
        return
    if phase == SCALE:
        _scale(task, scores + start, count, largest)
        if task.top_p < 1 and not _has_top_k(task, width):
            _exponentiate(scores + start, masses + start, count, 0.0)
    elif phase == CUT:
        _cut(task, scores, masses, room, width)
    else:
        work[_DRAWN_SCORES + part], work[_DRAWN_COLUMNS + part] = _draw(task, scores, room, start, stop)


@Kernel
def sample(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    tasks: Tasks,
    logits: Floats,
    width: int,
    tokens: Ints,
    values: Doubles,
    workspaces: Floats,
    workspace_stride: int,
    parts_per_row: Longs,
    phase: int,
) -> None:
    """An item is a part of a row, or a row in the phases that take sums. A row of one part has all its phases at once.

    `tokens` and `values` are parallel lists that hold histories, biases and room for the likeliest tokens.
    """
    num_parts = parts_per_row[0]
    items_per_row = 1 if (phase == CUT) | (phase == FINISH) else num_parts
    for item in range(start, stop):
        row, row_part = item // items_per_row, item % items_per_row
        work = workspaces + row * workspace_stride if num_parts > 1 else scratch + 2 * _padded(width)
        for each in range(phase, phase + 1 if num_parts > 1 else FINISH + 1):
            _run_phase(each, tasks[row], logits, work, scratch, width, row_part, num_parts, tokens, values)

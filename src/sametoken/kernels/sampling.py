"""Sampling: bias, penalties, temperature, top-k, top-p and min-p, then the argmax with Gumbel noise.

Order: every sum of probabilities is taken as in `reductions`. Ties go to the lowest id.

A row goes through up to eight phases. Five treat each column by itself, so threads can share a row in *parts*. The
other three take the sums, whose order is fixed, and have one task for each row.
"""

import math

from .constants import BAD_LOGITS, NO_TOKEN_LEFT
from .cuts import BLOCK, find_peaks, keep_mass, keep_top, next_block, total_mass
from .functions import exp, log, maximum
from .language.across_lanes import any_lane, lane, lane_max, lane_sum
from .language.compiler import Kernel
from .language.pointers import Floats, Longs
from .language.primitive import inline, subroutine
from .language.sharing import lane_share
from .language.vectors import LANES, lane_numbers, load, select, splat, store_private, to_floats
from .noise import gumbel
from .penalties import TAIL_MARGIN, best_allowed, copy_allowed, penalize, tail_weight
from .reductions import load_or, row_exp_sum, row_max, row_sum
from .sampling_tasks import (
    CUT,
    DRAW,
    FINISH,
    INPUT,
    LIST,
    NORMALIZE,
    NUM_PARTS,
    OUTPUT,
    PENALIZE,
    SCALE,
    TOO_CLOSE,
    WEIGH,
    WORKSPACES,
    Answer,
    Task,
    answers_at,
    floats_at,
    ints_at,
    tasks_at,
)

MAX_PARTS = 256

# A row's workspace: these, each with a value for each part; a few scalars; and then four rows and the blocks' peaks.
_MAXIMA, _RAW_MAXIMA, _RIVALS, _DRAWN_SCORES, _DRAWN_COLUMNS, _RANKS, _SCALARS = range(0, 7 * MAX_PARTS, MAX_PARTS)
_IS_TOO_CLOSE, _FLOOR, _LARGEST, _LOG_TOTAL = range(_SCALARS, _SCALARS + 4)
_ROWS = _SCALARS + BLOCK
_SCORES, _MASSES, _RAW_MASSES, _ROOM, _PEAKS = range(5)
_SMALLEST_TEMPERATURE = 1e-30  # a float32 that can still be divided by


def workspace_floats(width: int) -> int:
    padded = width + -width % BLOCK
    return _ROWS + _PEAKS * padded + (padded // BLOCK // BLOCK + 2) * BLOCK


@subroutine
def _max_of(values: Floats, count: int) -> float:
    """Its many callers share one copy of `row_max`, which compiles quicker."""
    return row_max(values, count)


@inline
def _padded(width: int) -> int:
    return (width + BLOCK - 1) // BLOCK * BLOCK


@inline
def _row(work: Floats, width: int, number: int) -> Floats:
    return work + (_ROWS + number * _padded(width))


@inline
def _part_start(part: int, num_parts: int, width: int) -> int:
    return min(_padded(part * width // num_parts), width)


@inline
def _has_top_k(task: Task, width: int) -> bool:
    return bool(0 < task.top_k < width)


@inline
def _copy(source: Floats, target: Floats, width: int) -> float:
    """Returns the largest value."""
    largest = splat(-math.inf)
    for first in range(0, width, LANES):
        values = load_or(source, first, width, -math.inf)
        store_private(target + first, values)
        largest = maximum(values, largest)
    return lane_max(largest)


@subroutine
def _start_scores(task: Task, lists: int, raw: Floats, work: Floats, width: int, part: int, num_parts: int) -> None:
    scores, lowest_id = _row(work, width, _SCORES), 0
    start, stop = _part_start(part, num_parts, width), _part_start(part + 1, num_parts, width)
    rival = _max_of(work + _RIVALS, num_parts) if task.tail else -math.inf
    weight = tail_weight(task, lists, raw, width, rival) if rival > -math.inf else 0.0
    if weight > 1:
        lowest_id = task.tail
    if part == 0:
        work[_IS_TOO_CLOSE] = 1.0 if 1 - TAIL_MARGIN < weight < 1 + TAIL_MARGIN else 0.0
    if task.mask | lowest_id:
        largest = copy_allowed(task, lists, raw, scores, start, stop, lowest_id)
    else:
        largest = _copy(
            (floats_at(lists + task.adjusted) if task.adjusted else raw) + start, scores + start, stop - start
        )
    work[_RAW_MAXIMA + part] = _max_of(raw + start, stop - start) if task.mask | lowest_id | task.adjusted else largest
    if task.tokens:
        penalize(task, lists, scores, _row(work, width, _ROOM), start, stop)
        largest = _max_of(scores + start, stop - start)
    work[_MAXIMA + part] = largest


@subroutine
def _exponentiate(source: Floats, target: Floats, width: int, largest: float) -> None:
    for first in range(0, width, LANES):
        values = load_or(source, first, width, -math.inf)
        is_skipped = lane_share()[1] == 1 and not any_lane(select(values == -math.inf, 0, splat(1)) > 0)
        store_private(target + first, splat(0.0) if is_skipped else exp(values - largest))


@inline
def _scale(task: Task, work: Floats, width: int, start: int, stop: int, largest: float) -> None:
    """Afterwards the row's largest score is 0."""
    scores, temperature = _row(work, width, _SCORES), max(task.temperature, _SMALLEST_TEMPERATURE)
    for first in range(start, stop, LANES):
        store_private(scores + first, (load(scores + first) - largest) / temperature)
    if _has_top_k(task, width) or task.top_p < 1:
        find_peaks(scores, _row(work, width, _PEAKS), start, stop)
    if task.top_p < 1 and not _has_top_k(task, width):
        _exponentiate(scores + start, _row(work, width, _MASSES) + start, stop - start, 0.0)


@inline
def _cut(task: Task, work: Floats, width: int) -> None:
    scores, peaks = _row(work, width, _SCORES), _row(work, width, _PEAKS)
    room, masses, floor = _row(work, width, _ROOM), _row(work, width, _MASSES), -math.inf
    if _has_top_k(task, width):
        floor = keep_top(scores, peaks, room, masses, width, task.top_k)
    # Adjusted scores may hold a NaN. The row then has no total mass, so top-p cuts nothing.
    if task.top_p < 1 and (task.adjusted == 0 or total_mass(scores, width) <= 0):
        floor = keep_mass(scores, peaks, room, masses, width, task.top_p, floor, _has_top_k(task, width))
    work[_FLOOR] = floor


@inline
def _first_equal(values: Floats, width: int, value: float) -> int:
    for first in range(0, width, LANES):
        if any_lane(load(values + first) == value):
            for index in range(first, first + LANES):
                if values[index] == value:
                    return index
    return 0


@subroutine
def _draw(task: Task, scores: Floats, start: int, stop: int, floor: float) -> tuple[float, float]:
    """Applies the cuts' floor and min-p. Returns the highest score with its noise, and its column within the part."""
    best, columns, floors = splat(-math.inf), splat(0), splat(floor)
    key, output_index, min_p, is_kept = task.noise_key, task.output_index, task.min_p, task.processed
    for first in range(start, stop, LANES):
        values = load(scores + first)
        values = select(values < floors, -math.inf, values)
        if min_p > 0 and any_lane(values > -math.inf):
            values = select(exp(values) < min_p, -math.inf, values)
        if is_kept:
            store_private(scores + first, values)
        if any_lane(values > -math.inf):
            values += gumbel(key, output_index, lane_numbers() + first)
            best, columns = maximum(values, best), select(values > best, lane_numbers() + (first - start), columns)
    largest = lane_max(best)
    return largest, -lane_max(select(best == largest, 0.0 - to_floats(columns), -math.inf))


@inline
def _winner(task: Task, work: Floats, width: int, num_parts: int) -> int:
    best_of_parts = work + (_DRAWN_SCORES if task.temperature > 0 else _MAXIMA)
    best = _max_of(best_of_parts, num_parts)
    part = _first_equal(best_of_parts, num_parts, best)
    start = _part_start(part, num_parts, width)
    if task.temperature > 0:
        return start + int(work[_DRAWN_COLUMNS + part])
    return start + _first_equal(_row(work, width, _SCORES) + start, width - start, best)


@inline
def _largest_processed(task: Task, work: Floats, num_parts: int) -> float:
    return lane(splat(0.0), 0) if task.temperature > 0 else _max_of(work + _MAXIMA, num_parts)


@subroutine
def _finish(task: Task, answer: Answer, raw: Floats, work: Floats, width: int, num_parts: int) -> int:
    largest = _max_of(work + _RAW_MAXIMA, num_parts)
    total = total_mass(_row(work, width, _RAW_MASSES), width) if num_parts > 1 else row_exp_sum(raw, width, largest)
    if not total >= 1:  # the row holds a NaN or has no finite maximum
        return BAD_LOGITS
    if work[_IS_TOO_CLOSE]:
        return TOO_CLOSE
    if not math.isfinite(_max_of(work + _MAXIMA, num_parts)):
        return NO_TOKEN_LEFT
    token, source = _winner(task, work, width, num_parts), raw
    if task.processed:
        source, largest = _row(work, width, _SCORES), _largest_processed(task, work, num_parts)
        total = total_mass(_row(work, width, _MASSES), width) if num_parts > 1 else row_exp_sum(source, width, largest)
        if not total >= 1:
            return BAD_LOGITS
    log_total = lane(log(splat(total)), 0)
    answer.logprob = lane(splat(source[token if task.scored_token < 0 else task.scored_token]) - largest - log_total, 0)
    work[_LARGEST], work[_LOG_TOTAL] = largest, log_total
    return token


@subroutine
def _normalize(task: Task, raw: Floats, work: Floats, width: int, start: int, stop: int) -> float:
    """Turns the scores into log-probabilities, if any are listed. Returns how many logits beat the scored token's."""
    scores, higher = _row(work, width, _SCORES), splat(0.0)
    if task.num_top:
        source, largest, log_total = scores if task.processed else raw, work[_LARGEST], work[_LOG_TOTAL]
        for first in range(start, stop, LANES):
            store_private(scores + first, load_or(source, first, stop, -math.inf) - largest - log_total)
        find_peaks(scores, _row(work, width, _PEAKS), start, stop)
    for first in range(start, stop if task.is_ranked else start, LANES):
        higher += select(load_or(raw, first, stop, -math.inf) > raw[task.scored_token], splat(1.0), 0.0)
    return lane_sum(higher)


@subroutine
def _list_likeliest(task: Task, output: int, work: Floats, width: int) -> int:
    """Returns their number."""
    logprobs, peaks, count = _row(work, width, _SCORES), _row(work, width, _PEAKS), 0
    tokens, values = ints_at(output + task.top), floats_at(output + task.top) + task.num_top
    floor = keep_top(logprobs, peaks, _row(work, width, _ROOM), _row(work, width, _MASSES), width, task.num_top)
    start = next_block(peaks, 0, width, floor)
    while start < width:
        for first in range(start, start + BLOCK, LANES):
            if any_lane((load(logprobs + first) >= floor) & (load(logprobs + first) > -math.inf)):
                for token in range(first, first + LANES):
                    if logprobs[token] >= floor and logprobs[token] > -math.inf and count < task.num_top:
                        tokens[count], values[count] = token, logprobs[token]
                        count += 1
        start = next_block(peaks, start + BLOCK, width, floor)
    return count


@inline
def _run_phase(phase: int, header: Longs, row: int, part: int, logits: Floats, work: Floats, width: int) -> None:
    task, answer, num_parts = tasks_at(header[INPUT])[row], answers_at(header[OUTPUT])[row], header[NUM_PARTS]
    raw, scores = logits + task.logits, _row(work, width, _SCORES)
    start, stop = _part_start(part, num_parts, width), _part_start(part + 1, num_parts, width)
    if phase == WEIGH:
        work[_RIVALS + part] = best_allowed(task, header[INPUT], raw, start, min(stop, task.tail))
    elif phase == PENALIZE:
        _start_scores(task, header[INPUT], raw, work, width, part, num_parts)
    elif phase == FINISH:
        answer.token, answer.rank, answer.num_top = _finish(task, answer, raw, work, width, num_parts), 0, 0
    elif phase == NORMALIZE:
        work[_RANKS + part] = _normalize(task, raw, work, width, start, stop) if answer.token >= 0 else 0.0
    elif phase == LIST:
        if task.is_ranked:
            answer.rank = 1 + int(row_sum(work + _RANKS, num_parts))
        if task.num_top and answer.token >= 0:
            answer.num_top = _list_likeliest(task, header[OUTPUT], work, width)
    else:
        if phase == SCALE and num_parts > 1:
            largest = _max_of(work + _RAW_MAXIMA, num_parts)
            _exponentiate(raw + start, _row(work, width, _RAW_MASSES) + start, stop - start, largest)
        largest = _max_of(work + _MAXIMA, num_parts)
        if task.temperature > 0 and math.isfinite(largest):
            if phase == SCALE:
                _scale(task, work, width, start, stop, largest)
            elif phase == CUT:
                _cut(task, work, width)
            else:
                floor = work[_FLOOR] if _has_top_k(task, width) or task.top_p < 1 else -math.inf
                work[_DRAWN_SCORES + part], work[_DRAWN_COLUMNS + part] = _draw(task, scores, start, stop, floor)
        if phase == DRAW and task.processed and num_parts > 1:
            largest = _largest_processed(task, work, num_parts)
            _exponentiate(scores + start, _row(work, width, _MASSES) + start, stop - start, largest)


@Kernel
def sample(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    header: Longs,
    logits: Floats,
    width: int,
    workspace_stride: int,
    phase: int,
) -> None:
    """An item is a part of a row, or a row in the phases that take sums. `sampling_tasks` describes the header."""
    items_per_row = 1 if (phase == CUT) | (phase == FINISH) | (phase == LIST) else header[NUM_PARTS]
    for item in range(start, stop):
        row, workspaces = item // items_per_row, header[WORKSPACES]
        work = floats_at(workspaces) + row * workspace_stride if workspaces else scratch
        for each in range(phase, phase + 1 if workspaces else LIST + 1):
            _run_phase(each, header, row, item % items_per_row, logits, work, width)

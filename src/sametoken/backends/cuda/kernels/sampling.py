"""Sampling, as `backends.sampling` describes it. One program samples one token, in a row of scratch of its own.

Order: a sum gives token i to lane i mod LANES, and folds the lanes in the tree that was compiled. Ties go to the
lowest id. Barriers stand wherever a thread may read what another has written.
"""

import triton
import triton.language as tl

from ...sampling import BAD_LOGITS, NO_TOKEN_LEFT
from .noise import gumbel

# A task is a row of 64-bit words. Those from REPETITION on are floats. An offset of -1 stands for none.
LOGITS, ADJUSTED, ALLOWED, TAIL, FIRST_EDIT, EDITS_STOP, OUTPUT_INDEX, NOISE_KEY, TOP_K = map(tl.constexpr, range(9))
SCORED, PROCESSED, NUM_TOP, ANSWER, REPETITION, PRESENCE, FREQUENCY, TEMPERATURE = map(tl.constexpr, range(9, 17))
TOP_P, MIN_P, TASK_WORDS = map(tl.constexpr, range(17, 20))

_BAD_LOGITS, _NO_TOKEN_LEFT = tl.constexpr(BAD_LOGITS), tl.constexpr(NO_TOKEN_LEFT)
_INFINITY, _INFINITY_BITS = tl.constexpr(float("inf")), tl.constexpr(0x7F800000)


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def _read(row: tl.tensor, ids: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(row + ids, ids < WIDTH, -_INFINITY)


@triton.jit
def _best(
    row: tl.tensor, task: tl.tensor, NOISY: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The largest value and its id. NaN never wins."""
    best, best_ids = tl.full((LANES,), -_INFINITY, tl.float32), tl.zeros((LANES,), tl.int32)
    for first in range(0, WIDTH, LANES):
        ids = first + tl.arange(0, LANES)
        values = _read(row, ids, WIDTH)
        if NOISY:
            values += gumbel(tl.load(task + NOISE_KEY), tl.load(task + OUTPUT_INDEX), ids)
        best, best_ids = tl.where(values > best, values, best), tl.where(values > best, ids, best_ids)
    largest = tl.max(best)
    return largest, tl.min(tl.where(best == largest, best_ids, WIDTH))


@triton.jit
def _mass(
    row: tl.tensor, shift: tl.tensor, floor: tl.tensor, COUNTING: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """The sum of exp(value - shift), or the count, over the values that are not below `floor`."""
    sums = tl.zeros((LANES,), tl.float32)
    for first in range(0, WIDTH, LANES):
        values = _read(row, first + tl.arange(0, LANES), WIDTH)
        if COUNTING:
            sums += tl.where(values < floor, 0.0, 1.0)
        else:
            sums += tl.where(values < floor, 0.0, tl.exp(values - shift))
    return tl.sum(sums)


@triton.jit
def _float_of_rank(rank: tl.tensor) -> tl.tensor:
    """The float32 values in ascending order."""
    return tl.where(rank < 0, (-rank) | (1 << 31), rank).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _keep(
    scores: tl.tensor, wanted: tl.tensor, COUNTING: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    """Keep the fewest highest scores whose masses reach `wanted`. The cut is found by bisection, with no sort."""
    low, high = tl.full((), -_INFINITY_BITS, tl.int64), tl.full((), _INFINITY_BITS, tl.int64)
    above = tl.full((), 0, tl.float64)
    while high - low > 1:
        middle = (low + high) >> 1
        mass = _mass(scores, 0.0, _float_of_rank(middle), COUNTING, WIDTH, LANES).to(tl.float64)
        is_enough = mass >= wanted
        low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle)
        above = tl.where(is_enough, above, mass)
    cut, num_ties = _float_of_rank(low), 0
    each = 1.0 if COUNTING else tl.exp(cut).to(tl.float64)
    tl.debug_barrier()
    for first in range(0, WIDTH, LANES):
        ids = first + tl.arange(0, LANES)
        values = _read(scores, ids, WIDTH)
        is_tie = (values == cut).to(tl.int32)
        is_needed = above + (num_ties + tl.cumsum(is_tie) - 1).to(tl.float64) * each < wanted
        tl.store(scores + ids, -_INFINITY, (ids < WIDTH) & (values <= cut) & ~((values == cut) & is_needed))
        num_ties += tl.sum(is_tie)
    tl.debug_barrier()


@triton.jit
def _rescale(
    source: tl.tensor,
    scores: tl.tensor,
    shift: tl.tensor,
    divisor: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    tl.debug_barrier()
    for first in range(0, WIDTH, LANES):
        ids = first + tl.arange(0, LANES)
        tl.store(scores + ids, tl.div_rn(_read(source, ids, WIDTH) - shift, divisor), ids < WIDTH)
    tl.debug_barrier()


@triton.jit
def _restrict(
    task: tl.tensor, source: tl.tensor, masks: tl.tensor, scores: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    """Fill the scores, and apply what the sequence's rules asked for."""
    mask, tail = tl.load(task + ALLOWED), tl.load(task + TAIL).to(tl.int32)
    rivals = tl.full((LANES,), -_INFINITY, tl.float32)
    for first in range(0, WIDTH, LANES):
        ids = first + tl.arange(0, LANES)
        is_allowed = tl.load(masks + mask + ids, (mask >= 0) & (ids < WIDTH), 1) != 0
        values = tl.where(is_allowed, _read(source, ids, WIDTH), -_INFINITY)
        tl.store(scores + ids, values, ids < WIDTH)
        rivals = tl.where((ids < tail) & (values > rivals), values, rivals)
    tl.debug_barrier()
    if tail > 0:
        rival, odds = tl.max(rivals), tl.zeros((LANES,), tl.float32)
        for first in range(tail, WIDTH, LANES):
            odds += tl.exp(_read(scores, first + tl.arange(0, LANES), WIDTH) - rival)
        if tl.sum(odds) > 1:
            for first in range(0, tail, LANES):
                tl.store(scores + first + tl.arange(0, LANES), -_INFINITY, first + tl.arange(0, LANES) < tail)
        tl.debug_barrier()


@triton.jit
def _edit(task: tl.tensor, edits: tl.tensor, scores: tl.tensor, LANES: tl.constexpr) -> None:
    """Each edit is a token, its bias, and its count in the output or -1 if it is not in the history."""
    stop, repetition = tl.load(task + EDITS_STOP), _float(task + REPETITION)
    for first in range(tl.load(task + FIRST_EDIT), stop, LANES):
        numbers = first + tl.arange(0, LANES)
        exists, edit = numbers < stop, edits + 3 * numbers
        target, count = scores + tl.load(edit, exists, 0).to(tl.int32), tl.load(edit + 2, exists, 0)
        score = tl.load(target, exists, 0).to(tl.float64) + tl.load(edit + 1, exists, 0)
        lowered = tl.where(score > 0, score / repetition, score * repetition)
        lowered -= _float(task + FREQUENCY) * count + _float(task + PRESENCE) * tl.minimum(count, 1)
        tl.store(target, tl.where(count < 0, score, lowered), exists)
    tl.debug_barrier()


@triton.jit
def _sample(
    task: tl.tensor, scores: tl.tensor, largest: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Apply the temperature and the three cuts, after which the largest score is 0."""
    _rescale(scores, scores, largest, tl.maximum(_float(task + TEMPERATURE).to(tl.float32), 1e-30), WIDTH, LANES)
    top_k, top_p, min_p = tl.load(task + TOP_K), _float(task + TOP_P), _float(task + MIN_P).to(tl.float32)
    if (top_k > 0) & (top_k < WIDTH):
        _keep(scores, top_k.to(tl.float64), True, WIDTH, LANES)
    if top_p < 1:
        _keep(scores, top_p * _mass(scores, 0.0, -_INFINITY, False, WIDTH, LANES), False, WIDTH, LANES)
    if min_p > 0:
        for first in range(0, WIDTH, LANES):
            ids = first + tl.arange(0, LANES)
            tl.store(scores + ids, -_INFINITY, (ids < WIDTH) & (tl.exp(_read(scores, ids, WIDTH)) < min_p))
        tl.debug_barrier()
    return _best(scores, task, True, WIDTH, LANES)[1]


@triton.jit
def _list_top(
    scores: tl.tensor, wanted: tl.tensor, log_total: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, LANES: tl.constexpr
) -> None:
    """Pairs of an id and a log-probability, in the order of the ids. Room that is left over keeps its -1."""
    _rescale(scores, scores, log_total, 1.0, WIDTH, LANES)
    _keep(scores, wanted.to(tl.float64), True, WIDTH, LANES)
    num_listed = 0
    for first in range(0, WIDTH, LANES):
        ids = first + tl.arange(0, LANES)
        values = _read(scores, ids, WIDTH)
        is_kept = (values > -_INFINITY).to(tl.int32)
        places = num_listed + tl.cumsum(is_kept) - 1
        tl.store(out + 2 * places, ids, (is_kept > 0) & (places < wanted))
        tl.store(out + 2 * places + 1, values.to(tl.int32, bitcast=True), (is_kept > 0) & (places < wanted))
        num_listed += tl.sum(is_kept)


@triton.jit
def sample(
    tasks: tl.tensor,
    logits: tl.tensor,
    adjusted: tl.tensor,
    masks: tl.tensor,
    edits: tl.tensor,
    scratch: tl.tensor,
    answers: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """An answer is a token, its log-probability's bits, and then the likeliest tokens."""
    task, scores = tasks + tl.program_id(0) * TASK_WORDS, scratch + tl.program_id(0).to(tl.int64) * WIDTH
    row, answer = logits + tl.load(task + LOGITS), answers + tl.load(task + ANSWER)
    source = row
    if tl.load(task + ADJUSTED) >= 0:
        source = adjusted + tl.load(task + ADJUSTED)
    _restrict(task, source, masks, scores, WIDTH, LANES)
    _edit(task, edits, scores, LANES)
    largest, token = _best(scores, task, False, WIDTH, LANES)
    shift = _best(row, task, False, WIDTH, LANES)[0]
    total = _mass(row, shift, -_INFINITY, False, WIDTH, LANES)
    if (tl.abs(largest) == _INFINITY) | (total != total):
        tl.store(answer, tl.where(total != total, _BAD_LOGITS, _NO_TOKEN_LEFT))
        return
    if _float(task + TEMPERATURE) > 0:
        token = _sample(task, scores, largest, WIDTH, LANES)
        largest = tl.zeros_like(largest)
    if tl.load(task + PROCESSED) != 0:
        row, shift, total = scores, largest, _mass(scores, largest, -_INFINITY, False, WIDTH, LANES)
    scored, log_total = tl.load(task + SCORED), tl.log(total)
    logprob = tl.load(row + tl.where(scored < 0, token, scored)) - shift - log_total
    tl.store(answer, tl.where(total != total, _BAD_LOGITS, token))
    tl.store(answer + 1, logprob.to(tl.int32, bitcast=True))
    if tl.load(task + NUM_TOP) > 0:
        _rescale(row, scores, shift, 1.0, WIDTH, LANES)
        _list_top(scores, tl.load(task + NUM_TOP), log_total, answer + 2, WIDTH, LANES)

"""Learns how long a model's forward pass takes on this machine."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends.cache_spec import PAGE_SIZE
from ..backends.interface import Span
from ..models.model import Model

# The cost is linear between these row counts. The last piece has no end.
_KNOTS = np.array([1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 384, 1 << 30], float)
_KNOT_LIST: list[float] = _KNOTS.tolist()
_WIDTHS = np.diff(_KNOTS)
_FEATURES_AT_KNOTS = np.pad(np.tri(len(_KNOTS), len(_WIDTHS), -1) * _WIDTHS, ((0, 0), (1, 2)))
_ASSUMED_KNEE = 8
_CACHE_VALUE_BYTES = 4
_ATTENTION_DOUBT = (0.5, 1.0)  # relative: in reading the cache, and in the arithmetic, which no quantisation speeds up
_STEPPINESS = 0.5  # tiles make steps in the curve: the variance of one, in rows squared
_OPTIMISM = 0.5  # in standard deviations
_TRUSTED_TIMINGS = 4  # the first ones, before there is anything to call them outliers from
_MAX_SURPRISE = 2.5  # in standard deviations, of a later timing that is slower than expected
_TIMINGS_TO_BELIEVE = 2
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1e-9, 1e6  # that a pass can take
_NOISE = 0.08  # of one timing, relative
_DRIFT = 0.03  # of the whole machine's speed, from one pass to the next
_RESHAPING = 0.005  # of the curve, likewise
_MAX_DOUBT = 4  # about a cost that no timing checks, relative to the doubt at the start


def _nearest_knot(num_rows: float) -> int:
    return int(np.abs(_KNOTS - num_rows).argmin())


def _bounded(state: NDArray[np.float64], spread: NDArray[np.float64], least_first: float) -> NDArray[np.float64]:
    """The nearest state with no negative cost: those are held at their bound, and the others follow by covariance.

    Merely raising them would undo a part of each correction. The filter would then repeat that correction for ever,
    and the costs that no timing checks would grow exponentially.
    """
    lowest, is_held, bounded = np.zeros(len(state)), np.zeros(len(state), bool), state
    lowest[0] = least_first
    while (is_low := bounded < lowest).any():
        is_held |= is_low
        columns = spread[:, is_held]
        bounded = state + columns @ np.linalg.solve(columns[is_held], (lowest - state)[is_held])
        bounded[is_held] = lowest[is_held]
    return bounded


class Workload(NamedTuple):
    rows: float
    logit_rows: float
    context: float  # tokens whose keys and values are read
    pairs: float  # of a query and a key

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Workload":
        rows = logit_rows = context = pairs = 0.0
        for span in spans:
            count, before = len(span.token_ids), span.start + PAGE_SIZE * len(span.encoder_pages)
            rows, logit_rows = rows + count, logit_rows + span.num_logits
            context, pairs = context + before + count, pairs + count * (before + (count + 1) / 2)
        return cls(rows, logit_rows, context, pairs)


class CostModel:
    """A Kalman filter over a curve: the cost of one row, the slope of each piece after it, and two costs of attention.

    A sequence's keys and values are read once however many rows it has, and each row pays for its own arithmetic.
    Neighbouring slopes are believed to be alike, so a timing at one row count informs those around it. The
    machine's speed may drift quickly, and the curve's shape only slowly.
    """

    def __init__(self, model: Model, bytes_per_weight: float) -> None:
        cost = model.cost()
        self._head_share = model.lm_head.cost().weights / cost.weights
        weight_bytes, token_bytes = bytes_per_weight * cost.weights, _CACHE_VALUE_BYTES * cost.cached_values
        self.part_sizes = (weight_bytes, cost.weights, token_bytes, cost.per_key)
        attention = np.array([token_bytes / weight_bytes, cost.per_key / cost.weights / _ASSUMED_KNEE])
        slopes = np.where(_KNOTS[:-1] < _ASSUMED_KNEE, 0.25, 1.0) / _ASSUMED_KNEE
        slopes += np.diff(cost.weights_read(_KNOTS)) / _WIDTHS / cost.weights  # more rows choose more experts
        # In units of an assumed time for one row. That unit is set by the first timing.
        self._assumed = np.array([1.0, *slopes, *attention])
        distances = np.subtract.outer(np.log(_KNOTS[:-1]), np.log(_KNOTS[:-1]))
        self._shape_spread = np.diag([0.25, *np.zeros(len(slopes)), *(attention * _ATTENTION_DOUBT) ** 2])
        self._shape_spread[1:-2, 1:-2] = np.exp(-np.abs(distances) / 1.5) / _ASSUMED_KNEE**2
        self._shape_spread[1:-2, 1:-2] += np.diag(_STEPPINESS / _WIDTHS**2) / _ASSUMED_KNEE**2
        self._start()

    def seconds(self, workload: Workload) -> float:
        """0 until a pass has been timed."""
        return sum(self.parts(workload))

    def parts(self, workload: Workload) -> list[float]:
        """In seconds: reading the weights, multiplying further rows, reading the cache, and attention's products."""
        rows, state = max(self._effective_rows(workload), 1), self._plain_state
        piece = min(bisect.bisect(_KNOT_LIST, rows), len(_WIDTHS)) - 1
        curve = self._at_knots[piece] + (rows - _KNOT_LIST[piece]) * state[1 + piece]
        units = (state[0], curve - state[0], workload.context * state[-2], workload.pairs * state[-1])
        return [each * self._unit_seconds for each in units]

    def seconds_by_analogy(self, workload: Workload, timed: "CostModel") -> float:
        """Before this model has run: each part of another model's time, in proportion to what that part goes by."""
        parts = zip(timed.parts(workload), self.part_sizes, timed.part_sizes, strict=True)
        return sum(part * ours / theirs for part, ours, theirs in parts if theirs)

    def has_timed(self, num_rows: float) -> bool:
        """Whether passes of about this size have been seen often enough to be believed."""
        return bool(self._timings_near[_nearest_knot(num_rows)] >= _TIMINGS_TO_BELIEVE)

    def extra_seconds(self, workload: Workload, max_rows: int, context: float) -> NDArray[np.float64]:
        """The cost of adding 0, 1, ..., `max_rows` rows that need logits and see `context` tokens each.

        Each total is lowered by what is uncertain about it, so that a row count which may be cheap gets tried, be it
        higher or lower than the usual one.
        """
        start = self._effective_rows(workload)
        features = np.maximum(
            _FEATURES_AT_KNOTS, self._features(workload)
        )  # of this workload, then at each knot above it
        doubt = np.sqrt(np.maximum((features @ self._spread * features).sum(axis=1), 0))
        totals = np.maximum.accumulate(features @ self._state - _OPTIMISM * doubt)
        added = np.arange(max_rows + 1)
        extra = np.interp(start + added, np.maximum(_KNOTS, start), totals) - totals[0]
        extra += added * context * self._plain_state[-1]
        return np.asarray(extra * self._unit_seconds, np.float64)

    def record(self, workload: Workload, seconds: float) -> None:
        """Timings so far apart that the arithmetic fails make it start again."""
        if not _SHORTEST_SECONDS < seconds < _LONGEST_SECONDS:  # a coarse clock does not see every pass
            return
        try:
            with np.errstate(all="raise", under="ignore"):
                self._update(workload, seconds)
        except (ArithmeticError, np.linalg.LinAlgError):
            self._start()

    def _start(self) -> None:
        self._state = self._assumed
        self._spread = self._shape_spread + np.outer(self._state, self._state)
        self._unit_seconds = 0.0
        self._timings_near = np.zeros(len(_KNOTS), int)
        self._tabulate()

    def _update(self, workload: Workload, seconds: float) -> None:
        features, state = self._features(workload), self._state
        expected = features @ state
        if not self._unit_seconds:
            self._unit_seconds = float(seconds / expected)
            self._spread[0, 0] += expected**2  # with a late knee, one row costs nearly as much as this pass did
        self._timings_near[_nearest_knot(workload.rows)] += 1
        is_settled = self._timings_near.sum() > _TRUSTED_TIMINGS
        if is_settled:
            self._limit_doubt()
        self._spread += _DRIFT**2 * np.outer(state, state) + (_RESHAPING * state[0]) ** 2 * self._shape_spread
        gain, measured = self._spread @ features, np.float64(seconds) / self._unit_seconds
        deviation = np.sqrt(features @ gain + (_NOISE * min(expected, measured)) ** 2)
        gain, surprise = gain / deviation, (measured - expected) / deviation
        if is_settled:  # a pass can be held up by anything
            surprise = min(surprise, _MAX_SURPRISE)
        self._spread -= np.outer(gain, gain)
        self._state = _bounded(state + gain * surprise, self._spread, state[0] / 4)
        self._tabulate()

    def _limit_doubt(self) -> None:
        """The variance of a cost that no timing checks would grow without end, until rounding swamped the others."""
        most = (_MAX_DOUBT * self._state[0]) ** 2 * self._shape_spread.diagonal() + self._state**2
        shrinkage = np.sqrt(np.minimum(most / self._spread.diagonal(), 1))
        self._spread *= np.outer(shrinkage, shrinkage)

    def _tabulate(self) -> None:
        """`seconds` is called many times a step, and lists are quicker than arrays."""
        self._plain_state: list[float] = self._state.tolist()
        self._at_knots: list[float] = (self._state[0] + _FEATURES_AT_KNOTS @ self._state).tolist()

    def _effective_rows(self, workload: Workload) -> float:
        return workload.rows + (workload.logit_rows - workload.rows) * self._head_share

    def _features(self, workload: Workload) -> NDArray[np.float64]:
        pieces = np.minimum(np.maximum(self._effective_rows(workload) - _KNOTS[:-1], 0), _WIDTHS)
        return np.concatenate(((1.0,), pieces, (workload.context, workload.pairs)))

"""Which language each window is in, and where within a window the language changes.

Given two languages at once, Whisper translates or drops one of them. It does give both a share of the probability,
so only a window with such a runner-up is searched, by listening to its halves.
"""

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .log_mel import SAMPLE_RATE
from .passages import Passage
from .window import Steps, Window

_SHORTEST = 3 * SAMPLE_RATE // 2  # less speech does not show its language
_CHANGE_LOG_ODDS = math.log(20)  # so that an accent, or a close relative of the language, does not end it
_RIVAL_LOG_ODDS = math.log(0.01)  # clear speech in one language gives the runner-up a tenth of this
_NOISE_LOG_ODDS = math.log(3)  # noise spreads the probability too, and gives more of it to "no speech"
_STRONGER_LOG_ODDS = math.log(3)
_SURE_LOGPROB = math.log(0.8)
_MOST_HALVINGS = 4


class _Part(NamedTuple):
    start: int  # in samples of the window
    window: Window  # which has listened to it


@dataclass
class LanguageState:
    """What is known up to the end of a passage. The next passage starts from a copy."""

    language: str | None = None
    false_alarms: dict[frozenset[str], float] = field(default_factory=dict)
    """For each pair of languages that was searched for in vain, the runner-up's log-odds that it takes to try again."""
    is_final: bool = False

    def continue_from(self, earlier: "LanguageState") -> None:
        self.language, self.false_alarms = earlier.language, dict(earlier.false_alarms)

    def language_of(self, window: Window) -> str:
        """The language stays the same until the model is sure of another."""
        if self.language and (window.num_samples < _SHORTEST or window.log_odds_over(self.language) < _CHANGE_LOG_ODDS):
            return self.language
        return window.language


class LanguageSearch:
    def __init__(
        self, passage: Passage, samples: NDArray[np.float32], open_window: Callable[[NDArray[np.float32]], Window]
    ) -> None:
        """`samples` start at the passage's position."""
        self._passage, self._first, self._samples = passage, passage.clip.position, samples
        self._open_window = open_window

    def changes(self, window: Window, state: LanguageState) -> Steps[list[int]]:
        """The places in the passage at which another language starts. The window has listened to all the samples."""
        if not _may_be_mixed(window) or window.logprob_of(window.runner_up) < window.no_speech - _NOISE_LOG_ODDS:
            return []
        pair, log_odds = _likeliest_two(window), -window.log_odds_over(window.runner_up)
        if log_odds <= state.false_alarms.get(pair, -math.inf):
            return []
        parts = yield from self._halves(0, len(self._samples), pair, _MOST_HALVINGS)
        found, spoken = [], LanguageState()
        # Speech of which the model knows no part's language for sure is unclear, not mixed.
        is_clear = any(each.window.logprob_of(each.window.language) > _SURE_LOGPROB for each in parts)
        for part in (each for each in parts if is_clear and each.window.has_speech):
            earlier, spoken.language = spoken.language, spoken.language_of(part.window)
            if earlier not in (None, spoken.language):
                found.append(self._first + part.start)
        if not found:
            state.false_alarms[pair] = log_odds + _STRONGER_LOG_ODDS
        return found

    def _halves(self, start: int, end: int, pair: frozenset[str], num_halvings: int) -> Steps[list[_Part]]:
        margin, parts = max(_SHORTEST, (end - start) // 5), []
        cut = self._passage.pause_in(self._first + start + margin, self._samples[start + margin : end - margin])
        for first, last in itertools.pairwise((start, cut - self._first, end)):
            with contextlib.closing(self._open_window(self._samples[first:last])) as window:
                yield from window.listen()
            if num_halvings > 1 and _may_be_mixed(window) and _likeliest_two(window) == pair:
                parts += yield from self._halves(first, last, pair, num_halvings - 1)
            else:
                parts.append(_Part(first, window))
        return parts


def _may_be_mixed(window: Window) -> bool:
    has_rival = window.runner_up and -window.log_odds_over(window.runner_up) > _RIVAL_LOG_ODDS
    return bool(has_rival) and window.num_samples > 2 * _SHORTEST and window.has_speech


def _likeliest_two(window: Window) -> frozenset[str]:
    return frozenset((window.language, window.runner_up))

"""One passage's way through the engine, window by window, and the segments that come of it."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends.sampling import SampledToken
from ..errors import SametokenError
from ..outputs import Notice, NoticeReason, Segment, Word
from .language_changes import LanguageSearch, LanguageState
from .languages import NAMES
from .levelling import levelled, with_speech_levelled
from .log_mel import SAMPLE_RATE, SAMPLES_PER_ROW
from .loudness import num_silent
from .notices import notice
from .passages import LEAST_UNHEARD, Passage
from .segments import Attempt, Piece
from .settings import Settings
from .voice import LONG_GAP
from .window import SpeechModel, Steps, Window
from .words import probability, word_ranges

_SHORTEST_TAIL = SAMPLE_RATE // 4  # less than this after a window holds no word, and the model would invent one
_REHEARD_PART = 10  # a few words at the end of a window do not stop the model from calling it empty
_HOTTEST_HISTORY = 0.5
_SHORTEST_FOR_LANGUAGE, _OTHER_LANGUAGE_LOG_ODDS = 3 * SAMPLE_RATE, math.log(4)  # for a notice
_LEAST_WEAK_LOGPROB = -1.5  # below it, text for sound that the detector doubted is mostly invented


class Heard(NamedTuple):
    segment: Segment
    tokens: Sequence[SampledToken]


class _TimedWord(NamedTuple):
    tokens: range  # of its piece
    start: int  # in samples of the recording
    end: int


@dataclass
class Context:
    """What a recording's passages share."""

    model: SpeechModel
    settings: Settings
    on_progress: Callable[[], None]
    history: list[int] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    knows_silence: bool | None = None  # None until the model has been asked

    def text_of(self, tokens: Sequence[SampledToken]) -> str:
        return self.model.tokenizer.decode([t.token_id for t in tokens if t.token_id < self.model.vocabulary.end])


class Listening:
    def __init__(self, context: Context, passage: Passage, earlier: LanguageState) -> None:
        """`earlier` belongs to the passage before this one, which may still be under way."""
        self._context, self._settings, self.passage, self._clip = context, context.settings, passage, passage.clip
        self._earlier: LanguageState | None = earlier
        self._state = LanguageState()
        self.final_state = LanguageState()
        """For the next passage. It does not change once it is final."""
        self._cuts: list[int] = []  # where windows must end: at a change of language, or in speech that was missed
        self._searched_end = 0
        self.segments: list[Heard] = []
        self.notices: list[Notice] = []
        self.error: str | None = None

    def run(self) -> Steps[None]:
        clip = self._clip
        try:
            is_worth_hearing = yield from self._is_worth_hearing()
            while is_worth_hearing and len(samples := self._next_samples()):
                if clip.position > 0 and len(samples) < _SHORTEST_TAIL:
                    num_done = len(samples)
                elif not (num_done := num_silent(samples)):
                    num_done = yield from self._window(samples)
                clip.advance(num_done)
                self._context.on_progress()
        except SametokenError as error:
            self.error = f"{clip.name}: {error}"
        yield from self._inherit_state()
        self._pass_on_state()

    def _is_worth_hearing(self) -> Steps[bool]:
        """A glimpse of a voice is too little for a notice, so a model that cannot judge it passes over it."""
        for excerpt in self.passage.excerpts:
            samples = self._clip.peek(excerpt.stop)[excerpt]
            with contextlib.closing(
                self._open_window(levelled(samples) if self._settings.amplifies else samples)
            ) as window:
                yield from window.listen()
            if self.passage.is_drowned:
                return window.has_speech and (yield from self._model_knows_silence())
            if window.may_have_speech:
                return True
        return not self.passage.excerpts

    def _next_samples(self) -> NDArray[np.float32]:
        """A window of them, or those up to the next cut."""
        first, count = self._clip.position, self._context.model.window_rows * SAMPLES_PER_ROW
        self._cuts = [each for each in self._cuts if each > first]
        samples = self._clip.peek(self._cuts[0] - first if self._cuts else count)

        def find_speech(start: int, stretch: NDArray[np.float32]) -> tuple[int, int] | None:
            found = self.passage.speech_in(first + start, stretch)
            return found and (found[0] - first, found[1] - first)

        return with_speech_levelled(samples, find_speech) if self._settings.amplifies and len(samples) else samples

    def _inherit_state(self) -> Steps[None]:
        if earlier := self._earlier:
            while not earlier.is_final:
                yield ()
            self._state.continue_from(earlier)
            self._earlier = None

    def _pass_on_state(self) -> None:
        if not self.final_state.is_final:
            self.final_state.continue_from(self._state)
            self.final_state.is_final = True

    def _open_window(self, samples: NDArray[np.float32]) -> Window:
        return Window(self._context.model, self._settings, samples, self._context.counts)

    def _finds_change(self, window: Window, samples: NDArray[np.float32]) -> Steps[bool]:
        """Whether the window holds more than one language. No sound is searched twice."""
        end = self._clip.position + len(samples)
        if self._settings.language_mode == "fixed" or end <= self._searched_end:
            return False
        self._cuts = yield from LanguageSearch(self.passage, samples, self._open_window).changes(window, self._state)
        self._searched_end = end
        return bool(self._cuts)

    def _language_of(self, window: Window) -> str:
        if self._settings.language_mode == "fixed":
            return self._settings.language or self._state.language or window.language
        return self._state.language_of(window) if self._settings.language_mode == "followed" else window.language

    def _model_knows_silence(self) -> Steps[bool]:
        """Some fine-tunes take every sound for speech, and so cannot judge what the detector doubted."""
        if self._context.knows_silence is None:
            with contextlib.closing(self._open_window(np.zeros(SAMPLES_PER_ROW, np.float32))) as window:
                yield from window.listen()
            self._context.knows_silence = not window.has_speech
        return self._context.knows_silence

    def _decode(self, window: Window, language: str) -> Steps[Attempt | None]:
        """None if the window has no speech."""
        context, passage, first = self._context, self.passage, self._clip.position
        if window.is_empty or (passage.is_brief and not window.has_speech):
            return None
        if passage.is_doubtful and not (yield from self._model_knows_silence()):
            return None
        if self._settings.vad and not passage.is_weak:
            self._state.language = language
            if not self._cuts:
                self._pass_on_state()  # now the next passage can be decoded beside this one
        whole_end = min([passage.last_segment_start, *(each - SAMPLE_RATE for each in self._cuts)])
        attempt = yield from window.decode(
            language, lambda room: context.history[-room:] if room else [], max(whole_end - first, 0)
        )
        if attempt and passage.is_weak and (attempt.mean_logprob < _LEAST_WEAK_LOGPROB or attempt.repeats_itself):
            return None
        return attempt

    def _window(self, samples: NDArray[np.float32]) -> Steps[int]:
        """Returns how many samples are done with."""
        context, settings, first = self._context, self._settings, self._clip.position
        with contextlib.closing(self._open_window(samples)) as window:
            yield from window.listen()
            yield from self._inherit_state()
            if (yield from self._finds_change(window, samples)):
                return 0
            attempt = yield from self._decode(window, language := self._language_of(window))
        if attempt is None:
            has_more = not self._cuts and len(self._clip.peek(len(samples) + 1)) > len(samples)
            num_done = len(samples) - has_more * context.model.window_rows // _REHEARD_PART * SAMPLES_PER_ROW
            if self.passage.is_doubtful and window.has_speech:
                self._report("no_text", first, first + num_done)
            elif not self.passage.is_weak and (window.has_speech or not self.passage.is_brief):
                self._check_covered(samples, [], num_done)
            return num_done
        pieces, num_done = attempt.split(len(samples))
        # Others lie in the silence that fills the window up.
        pieces = [each for each in pieces if each.start < len(samples) and context.text_of(each.tokens).strip()]
        pieces, num_done = self._check_covered(samples, pieces, num_done)
        attempt = replace(attempt, token_ends=[min(each, num_done) for each in attempt.token_ends])
        for start, end in itertools.pairwise(attempt.token_ends):  # a token that lasts for seconds hides other words
            if end - start >= LEAST_UNHEARD and (found := self.passage.speech_in(first + start, samples[start:end])):
                if settings.vad and found[1] - found[0] >= LEAST_UNHEARD:
                    third = (found[1] - found[0]) // 3
                    middle = samples[found[0] + third - first : found[1] - third - first]
                    self._cuts.insert(0, self.passage.pause_in(found[0] + third, middle))
                    return 0
                self._report("no_text", *found)
        for piece in pieces:
            self.segments += self._segments(piece, attempt, window, language)
            context.history += [token.token_id for token in piece.tokens] if settings.keeps_history else []
        if pieces and not self.passage.is_weak:
            self._state.language = language
        if attempt.temperature > _HOTTEST_HISTORY:
            context.history.clear()
        if attempt.is_cut_short:
            self._report("context", first, first + num_done)
        seems_other = (
            len(samples) >= _SHORTEST_FOR_LANGUAGE and window.log_odds_over(language) > _OTHER_LANGUAGE_LOG_ODDS
        )
        if pieces and seems_other:
            names = (NAMES.get(each, each).title() for each in (window.language, language))
            self._report("language", first, first + num_done, *names)
        return num_done

    def _check_covered(
        self, samples: NDArray[np.float32], pieces: list[Piece], num_done: int
    ) -> tuple[list[Piece], int]:
        """Speech that the model passed over is reported, or else the next window starts there."""
        first, tries_again = self._clip.position, self._settings.vad or self._settings.language_mode != "fixed"
        ends, starts = [0, *(each.end for each in pieces)], [*(each.start for each in pieces), num_done]
        for count, (start, end) in enumerate(zip(ends, starts, strict=True)):
            is_gap = start < end and (start or not pieces)
            if is_gap and (found := self.passage.speech_in(first + start, samples[start:end])):
                if start and tries_again:
                    return pieces[:count], start
                self._report("no_text", *found)
        return pieces, num_done

    def _segments(self, piece: Piece, attempt: Attempt, window: Window, language: str) -> Iterator[Heard]:
        """One, or with the voice detector one for each stretch between long gaps."""
        settings, first = self._settings, self._clip.position
        words = self._words(piece, attempt, "en" if settings.task == "translate" else language)
        gaps = [self.passage.gap_between(a.start, b.start) for a, b in itertools.pairwise(words)]
        cuts = [index for index, gap in enumerate(gaps, 1) if gap >= LONG_GAP]
        token_cuts = itertools.pairwise([0, *(words[index].tokens.start for index in cuts), None])
        for word_cut, token_cut in zip(itertools.pairwise([0, *cuts, None]), token_cuts, strict=True):
            own, tokens = words[slice(*word_cut)], piece.tokens[slice(*token_cut)]
            start, end = (own[0].start, own[-1].end) if settings.vad else (first + piece.start, first + piece.end)
            segment = Segment(
                start=start / SAMPLE_RATE,
                end=end / SAMPLE_RATE,
                text=self._context.text_of(tokens).strip(),
                token_ids=[token.token_id for token in tokens],
                temperature=attempt.temperature,
                avg_logprob=attempt.mean_logprob,
                no_speech_logprob=window.no_speech,
                words=[self._word(piece, each) for each in own] if settings.word_timestamps else None,
                language=language,
                window_start=self.passage.in_recording(first, first)[0] / SAMPLE_RATE,
            )
            yield Heard(segment, tokens)

    def _words(self, piece: Piece, attempt: Attempt, language: str) -> list[_TimedWord]:
        if not attempt.token_ends:
            return []
        model, ids = self._context.model, [token.token_id for token in piece.tokens]
        times = [self._clip.position + each for each in (0, *attempt.token_ends)][piece.first_index :]
        has_letters = [any(map(str.isalnum, self._context.text_of([token]))) for token in piece.tokens]
        words = []
        for tokens in word_ranges(ids, model.vocabulary.end, model.tokenizer, language):
            last_spoken = max((at for at in tokens if has_letters[at]), default=tokens[-1])
            starts_phrase = not tokens.start or not has_letters[tokens.start - 1]
            places = (times[tokens.start], times[tokens.stop], times[last_spoken + 1])
            words.append(_TimedWord(tokens, *self.passage.word_in_recording(*places, starts_phrase)))
        return words

    def _word(self, piece: Piece, word: _TimedWord) -> Word:
        tokens = piece.tokens[word.tokens.start : word.tokens.stop]
        text, start, end = self._context.text_of(tokens), word.start / SAMPLE_RATE, word.end / SAMPLE_RATE
        return Word(word=text, start=start, end=end, probability=probability(tokens))

    def _report(self, reason: NoticeReason, start: int, end: int, *details: str) -> None:
        self.notices.append(notice(reason, *self.passage.in_recording(start, end), *details))

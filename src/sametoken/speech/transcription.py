"""One recording's way through the engine, window by window."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..assembly.intake import Intake
from ..assembly.prompts import Unpadded
from ..audio.clip import Clip
from ..backends.choice import Pick
from ..engine.request import Request
from ..errors import SametokenError
from ..models.mel import SAMPLE_RATE, SAMPLES_PER_ROW
from ..request import SamplingParams
from ..results import Segment, Stats, Transcript
from ..runtime.source import TOKENS_PER_SECOND, Source
from ..sampling.rules import Rules
from ..text.tokenizer import Tokenizer
from .rules import OneOf, TranscriptRules
from .segments import Attempt, Piece
from .settings import Settings
from .vocabulary import Vocabulary

T = TypeVar("T")
_Steps: TypeAlias = Generator[Sequence[Request], None, T]

_SILENT_PEAK = 2e-4  # -74 dB: a few steps of 16-bit dither
_SHORTEST_TAIL = SAMPLE_RATE // 4  # less than this after a window holds no word, and the model would invent one
_LIKELY_NO_SPEECH, _SURELY_NO_SPEECH = math.log(0.6), math.log(0.85)
_LONG_SILENCE, _LEAD_IN = SAMPLE_RATE, SAMPLE_RATE // 5
_REHEARD_PART = 10  # a few words at the end of a window do not stop the model from calling it empty
_HOTTEST_HISTORY = 0.5
_COUNTS = ("cached_tokens", "drafted", "accepted", "preemptions")


@dataclasses.dataclass(frozen=True)
class SpeechModel:
    vocabulary: Vocabulary
    tokenizer: Tokenizer
    intake: Intake
    window_rows: int


class Transcription:
    """`run` yields requests, and is resumed when they have ended."""

    def __init__(
        self, model: SpeechModel, settings: Settings, clip: Clip, on_progress: Callable[[float], None]
    ) -> None:
        self._model, self._vocabulary, self._settings = model, model.vocabulary, settings
        self._clip, self._on_progress = clip, on_progress
        self._language = settings.language
        self._segments: list[Segment] = []
        self._picks: list[Pick] = []
        self._history_start = 0
        self._counts: Counter[str] = Counter()
        self._start_time, self._first_seconds = time.perf_counter(), 0.0

    def run(self) -> _Steps[Transcript]:
        clip, window = self._clip, self._model.window_rows * SAMPLES_PER_ROW
        try:
            while len(samples := clip.peek(window)):
                is_tail = clip.position > 0 and len(samples) < _SHORTEST_TAIL
                num_done = len(samples) if is_tail else _num_silent(samples) or (yield from self._window(samples))
                clip.advance(num_done)
                self._on_progress(num_done / SAMPLE_RATE)
            if clip.error:
                raise clip.error
        except SametokenError as error:
            return self._transcript(f"{error}, after {clip.position / SAMPLE_RATE:.0f} s")
        finally:
            clip.close()
        return self._transcript(None)

    def _window(self, samples: NDArray[np.float32]) -> _Steps[int]:
        """Returns how many samples are done with."""
        vocabulary, language = self._vocabulary, self._language
        expected_tokens = round(TOKENS_PER_SECOND * len(samples) / SAMPLE_RATE)
        source = Source(samples, self._model.window_rows, expected_tokens)
        try:
            start = Unpadded([vocabulary.start])
            listening = self._model.intake.scoring(start, [vocabulary.no_speech], SamplingParams(), source)
            if language:
                yield from self._wait(listening)
            else:
                codes = {token: code for code, token in vocabulary.languages.items()}
                detection = self._request(source, start.token_ids, SamplingParams(max_tokens=1), OneOf(codes))
                yield from self._wait(listening, detection)
                language = codes[detection.picks[0].token_id]
            no_speech = listening.scores[0].logprob
            attempt = yield from self._decode(source, language, no_speech)
        finally:
            source.close()
        if attempt is None:
            has_more = len(self._clip.peek(len(samples) + 1)) > len(samples)
            return len(samples) - has_more * self._model.window_rows // _REHEARD_PART * SAMPLES_PER_ROW
        pieces, num_done = attempt.split(len(samples))
        for piece in pieces:
            if piece.start < len(samples):  # others lie in the silence that fills the window up
                self._add(piece, attempt, no_speech)
        self._language = language if self._segments else self._language
        if attempt.temperature > _HOTTEST_HISTORY:
            self._history_start = len(self._picks)
        return num_done

    def _decode(self, source: Source, language: str, no_speech: float) -> _Steps[Attempt | None]:
        """The first sound attempt, or else the best. None if there is no speech."""
        if no_speech > _SURELY_NO_SPEECH:
            return None
        attempts, prompt = [], self._prompt(language)
        for number, params in enumerate(self._settings.attempts):
            rules = TranscriptRules(self._vocabulary, timestamps=self._settings.timestamps)
            request = self._request(source, prompt, params, rules, number)
            yield from self._wait(request)
            attempt = Attempt(request.picks, params.temperature, self._vocabulary)
            if attempt.is_confident and not attempt.repeats_itself:
                return attempt
            if not attempt.is_confident and no_speech > _LIKELY_NO_SPEECH:
                return None
            attempts.append(attempt)
        return max(attempts, key=lambda attempt: (not attempt.repeats_itself, attempt.mean_logprob))

    def _prompt(self, language: str) -> list[int]:
        tokens, settings = self._vocabulary, self._settings
        room = (settings.max_earlier_tokens - len(settings.prompt)) * settings.keeps_history
        history = self._picks[max(self._history_start, len(self._picks) - room) :]
        earlier = [*settings.prompt, *(pick.token_id for pick in history)]
        return [
            *([tokens.previous, *earlier] if earlier else ()),
            tokens.start,
            *((tokens.languages[language], tokens.tasks[settings.task]) if tokens.is_multilingual else ()),
            *(() if settings.timestamps else (tokens.no_timestamps,)),
        ]

    def _request(
        self, source: Source, prompt: list[int], params: SamplingParams, rules: Rules, number: int = 0
    ) -> Request:
        order = self._model.intake.order(Unpadded(prompt), params, [self._vocabulary.end])
        return Request(dataclasses.replace(order, source=source, choice_number=number), rules=rules)

    def _wait(self, *requests: Request) -> _Steps[None]:
        yield requests
        for request in requests:
            self._counts.update({name: getattr(request, name) for name in _COUNTS})
            if request.error:
                raise SametokenError(f"{self._clip.name}: {request.error}")

    def _add(self, piece: Piece, attempt: Attempt, no_speech: float) -> None:
        if not (text := self._text(piece.picks)):
            return
        self._first_seconds = self._first_seconds or time.perf_counter() - self._start_time
        self._picks += piece.picks
        segment = Segment(
            start=(self._clip.position + piece.start) / SAMPLE_RATE,
            end=(self._clip.position + piece.end) / SAMPLE_RATE,
            text=text,
            token_ids=[pick.token_id for pick in piece.picks],
            temperature=attempt.temperature,
            avg_logprob=attempt.mean_logprob,
            no_speech_logprob=no_speech,
        )
        self._segments.append(segment)

    def _text(self, picks: Sequence[Pick]) -> str:
        return self._model.tokenizer.decode([p.token_id for p in picks if p.token_id < self._vocabulary.end]).strip()

    def _transcript(self, error: str | None) -> Transcript:
        seconds, counts = time.perf_counter() - self._start_time, {name: self._counts[name] for name in _COUNTS}
        return Transcript(
            text=self._text(self._picks),
            language=self._language,
            duration=self._clip.position / SAMPLE_RATE,
            segments=self._segments,
            token_ids=[pick.token_id for pick in self._picks],
            logprobs=[pick.logprob for pick in self._picks],
            error=error,
            stats=Stats(**counts, first_token_seconds=self._first_seconds or seconds, total_seconds=seconds),
        )


def _num_silent(samples: NDArray[np.float32]) -> int:
    """How many to skip at the start. The model fills a long silence with words of its own."""
    is_heard = np.abs(samples) >= _SILENT_PEAK
    if not is_heard[first := int(is_heard.argmax())]:
        return len(samples)
    return (first - _LEAD_IN) // SAMPLES_PER_ROW * SAMPLES_PER_ROW if first >= _LONG_SILENCE else 0

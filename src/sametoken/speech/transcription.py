"""One recording's way through the engine, window by window."""

import dataclasses
import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..backends.sampling import SampledToken
from ..engine.input_processor import InputProcessor
from ..engine.prompts import TokenizedPrompt
from ..engine.request import EncoderInput, EngineRequest, RequestOutput
from ..errors import SametokenError
from ..inputs import SamplingParams
from ..outputs import Segment, Stats, Transcript
from ..sampling.logits_processor import AllowedTokens, LogitsProcessor
from ..text.tokenizer import Tokenizer
from .clip import Clip
from .log_mel import SAMPLE_RATE, SAMPLES_PER_ROW, TOKENS_PER_SECOND, LogMel
from .logits_processors import TimestampLogitsProcessor
from .segments import Attempt, Piece
from .settings import Settings
from .vocabulary import Vocabulary

T = TypeVar("T")
Steps: TypeAlias = Generator[Sequence[EngineRequest], Sequence[RequestOutput], T]
"""It yields requests, and is sent their outputs."""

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
    inputs: InputProcessor
    log_mel: LogMel
    window_rows: int


class Transcription:
    """`run` leaves the waiting to its caller, so it serves blocking and async callers alike."""

    def __init__(
        self, model: SpeechModel, settings: Settings, clip: Clip, on_progress: Callable[[float], None]
    ) -> None:
        self._model, self._vocabulary, self._settings = model, model.vocabulary, settings
        self._clip, self._on_progress = clip, on_progress
        self._language = settings.language
        self._segments: list[Segment] = []
        self._tokens: list[SampledToken] = []
        self._history_start = 0
        self._counts: Counter[str] = Counter()
        self._start_time, self._first_seconds = time.perf_counter(), 0.0

    def run(self) -> Steps[Transcript]:
        clip, window_samples = self._clip, self._model.window_rows * SAMPLES_PER_ROW
        try:
            while len(samples := clip.peek(window_samples)):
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

    def _window(self, samples: NDArray[np.float32]) -> Steps[int]:
        """Returns how many samples are done with."""
        vocabulary, language = self._vocabulary, self._language
        expected_tokens = round(TOKENS_PER_SECOND * len(samples) / SAMPLE_RATE)
        window = EncoderInput(samples, expected_tokens, self._model.log_mel)
        try:
            start = TokenizedPrompt([vocabulary.start])
            no_speech_check = self._model.inputs.scoring_request(
                start, [vocabulary.no_speech], SamplingParams(), window
            )
            if language:
                (checked,) = yield from self._wait(no_speech_check)
            else:
                codes = {token: code for code, token in vocabulary.languages.items()}
                detection = self._request(window, start.token_ids, SamplingParams(max_tokens=1), AllowedTokens(codes))
                checked, detected = yield from self._wait(no_speech_check, detection)
                language = codes[detected.token_ids[0]]
            no_speech = checked.prompt_scores[0].logprob
            attempt = yield from self._decode(window, language, no_speech)
        finally:
            window.close()
        if attempt is None:
            has_more = len(self._clip.peek(len(samples) + 1)) > len(samples)
            return len(samples) - has_more * self._model.window_rows // _REHEARD_PART * SAMPLES_PER_ROW
        pieces, num_done = attempt.split(len(samples))
        for piece in pieces:
            if piece.start < len(samples):  # others lie in the silence that fills the window up
                self._add(piece, attempt, no_speech)
        self._language = language if self._segments else self._language
        if attempt.temperature > _HOTTEST_HISTORY:
            self._history_start = len(self._tokens)
        return num_done

    def _decode(self, window: EncoderInput, language: str, no_speech: float) -> Steps[Attempt | None]:
        """The first sound attempt, or else the best. None if there is no speech."""
        if no_speech > _SURELY_NO_SPEECH:
            return None
        attempts, prompt = [], self._prompt(language)
        for number, params in enumerate(self._settings.attempts):
            processor = TimestampLogitsProcessor(self._vocabulary, timestamps=self._settings.timestamps)
            (output,) = yield from self._wait(self._request(window, prompt, params, processor, number))
            attempt = Attempt(output.tokens, params.temperature, self._vocabulary)
            if attempt.is_confident and not attempt.repeats_itself:
                return attempt
            if not attempt.is_confident and no_speech > _LIKELY_NO_SPEECH:
                return None
            attempts.append(attempt)
        return max(attempts, key=lambda attempt: (not attempt.repeats_itself, attempt.mean_logprob))

    def _prompt(self, language: str) -> list[int]:
        vocabulary, settings = self._vocabulary, self._settings
        room = (settings.max_earlier_tokens - len(settings.prompt)) * settings.keeps_history
        history = self._tokens[max(self._history_start, len(self._tokens) - room) :]
        earlier = [*settings.prompt, *(token.token_id for token in history)]
        return [
            *([vocabulary.previous, *earlier] if earlier else ()),
            vocabulary.start,
            *((vocabulary.languages[language], vocabulary.tasks[settings.task]) if vocabulary.is_multilingual else ()),
            *(() if settings.timestamps else (vocabulary.no_timestamps,)),
        ]

    def _request(
        self,
        window: EncoderInput,
        prompt: list[int],
        params: SamplingParams,
        processor: LogitsProcessor,
        number: int = 0,
    ) -> EngineRequest:
        return self._model.inputs.token_request(
            TokenizedPrompt(prompt),
            params,
            stop_token_ids=[self._vocabulary.end],
            sample_index=number if params.num_beams == 1 else 0,  # among beams it is a rank
            encoder_input=window,
            logits_processor=processor,
        )

    def _wait(self, *requests: EngineRequest) -> Steps[Sequence[RequestOutput]]:
        outputs = yield requests
        for output in outputs:
            self._counts.update({name: getattr(output.stats, name) for name in _COUNTS})
            if output.error:
                raise SametokenError(f"{self._clip.name}: {output.error}")
        return outputs

    def _add(self, piece: Piece, attempt: Attempt, no_speech: float) -> None:
        if not (text := self._text(piece.tokens)):
            return
        self._first_seconds = self._first_seconds or time.perf_counter() - self._start_time
        self._tokens += piece.tokens
        segment = Segment(
            start=(self._clip.position + piece.start) / SAMPLE_RATE,
            end=(self._clip.position + piece.end) / SAMPLE_RATE,
            text=text,
            token_ids=[token.token_id for token in piece.tokens],
            temperature=attempt.temperature,
            avg_logprob=attempt.mean_logprob,
            no_speech_logprob=no_speech,
        )
        self._segments.append(segment)

    def _text(self, tokens: Sequence[SampledToken]) -> str:
        return self._model.tokenizer.decode([p.token_id for p in tokens if p.token_id < self._vocabulary.end]).strip()

    def _transcript(self, error: str | None) -> Transcript:
        seconds, counts = time.perf_counter() - self._start_time, {name: self._counts[name] for name in _COUNTS}
        return Transcript(
            text=self._text(self._tokens),
            language=self._language,
            duration=self._clip.position / SAMPLE_RATE,
            segments=self._segments,
            token_ids=[token.token_id for token in self._tokens],
            logprobs=[token.logprob for token in self._tokens],
            error=error,
            stats=Stats(**counts, first_token_seconds=self._first_seconds or seconds, total_seconds=seconds),
        )


def _num_silent(samples: NDArray[np.float32]) -> int:
    """How many to skip at the start. The model fills a long silence with words of its own."""
    is_heard = np.abs(samples) >= _SILENT_PEAK
    if not is_heard[first := int(is_heard.argmax())]:
        return len(samples)
    return (first - _LEAD_IN) // SAMPLES_PER_ROW * SAMPLES_PER_ROW if first >= _LONG_SILENCE else 0

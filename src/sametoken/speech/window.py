"""One window's requests to the engine: its language, attempts at its text, and the times of its tokens."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..engine.encoder_input import EncoderInput
from ..engine.input_processor import InputProcessor
from ..engine.prompts import TokenizedPrompt
from ..engine.request import EngineRequest
from ..engine.request_output import RequestOutput
from ..errors import SametokenError
from ..inputs import SamplingParams
from ..sampling.logits_processor import AllowedTokens, LogitsProcessor
from ..text.tokenizer import Tokenizer
from .log_mel import SAMPLE_RATE, SAMPLES_PER_ROW, TOKENS_PER_SECOND, LogMel
from .logits_processors import TimestampLogitsProcessor
from .segments import Attempt
from .settings import Settings
from .vocabulary import Vocabulary

T = TypeVar("T")
Steps: TypeAlias = Generator[Sequence[EngineRequest], Sequence[RequestOutput], T]
"""It yields requests, and is sent their outputs. Within a transcription, it yields none to wait for others."""

COUNTS = ("cached_tokens", "drafted", "accepted", "preemptions")
_SURELY_NO_SPEECH = math.log(0.85)
_UNLIKELY_NO_SPEECH = math.log(0.5)
_MUSIC_NO_SPEECH = math.log(0.7)  # five seconds of music get more, though thirty may get next to nothing
_NUM_LIKELIEST = 8


def resume(steps: Steps[T], outputs: Sequence[RequestOutput]) -> Sequence[EngineRequest] | T:
    """Give the steps the outputs of their last requests, or none at first. Returns their next ones, or their result."""
    try:
        return steps.send(outputs) if outputs else next(steps)
    except StopIteration as stop:
        result: T = stop.value
        return result


@dataclasses.dataclass(frozen=True)
class SpeechModel:
    vocabulary: Vocabulary
    tokenizer: Tokenizer
    inputs: InputProcessor
    log_mel: LogMel
    window_rows: int


class Window:
    """Its keys and values are computed once, and kept until it is closed."""

    def __init__(
        self, model: SpeechModel, settings: Settings, samples: NDArray[np.float32], counts: Counter[str]
    ) -> None:
        self._model, self._vocabulary, self._settings, self._counts = model, model.vocabulary, settings, counts
        self._input = EncoderInput(samples, round(TOKENS_PER_SECOND * len(samples) / SAMPLE_RATE), model.log_mel)
        self._input.alignment_heads = settings.aligner.heads if settings.aligner else None
        self.num_samples = len(samples)
        self._num_rows, self.close = max(len(samples) // SAMPLES_PER_ROW, 1), self._input.close
        self.no_speech, self.language, self._logprobs = 0.0, "en", dict[str, float]()
        self._least_logprob = 0.0

    @property
    def is_empty(self) -> bool:
        return self.no_speech > max(_SURELY_NO_SPEECH, self._settings.likely_no_speech)

    @property
    def has_speech(self) -> bool:
        """Between this and `is_empty`, the model is not sure."""
        return self.no_speech < _UNLIKELY_NO_SPEECH

    @property
    def may_have_speech(self) -> bool:
        """For an excerpt of a few seconds, in which the model is less sure of a voice than in a whole window."""
        return self.no_speech < _MUSIC_NO_SPEECH

    @property
    def runner_up(self) -> str:
        """The second likeliest language. If no other is among the likeliest tokens, it is empty."""
        return next((code for code in self._logprobs if code != self.language), "")

    def logprob_of(self, language: str) -> float:
        """For a language that is not among the likeliest tokens, an upper bound."""
        return self._logprobs.get(language, self._least_logprob)

    def log_odds_over(self, language: str) -> float:
        """How much likelier the detected language is."""
        return self.logprob_of(self.language) - self.logprob_of(language)

    def listen(self) -> Steps[None]:
        """For speech, and for its language."""
        vocabulary, start = self._vocabulary, TokenizedPrompt([self._vocabulary.start])
        codes = {token: code for code, token in vocabulary.languages.items() if vocabulary.is_multilingual}
        requests = [self._model.inputs.scoring_request(start, [vocabulary.no_speech], SamplingParams(), self._input)]
        if codes:
            params = SamplingParams(max_tokens=1, top_logprobs=_NUM_LIKELIEST)
            requests.append(self._request(start.token_ids, params, AllowedTokens(codes)))
        checked, *detections = yield from self._wait(*requests)
        self.no_speech = checked.prompt_scores[0].logprob
        for token in (each.tokens[0] for each in detections):
            self.language, self._least_logprob = codes[token.token_id], min(token.top_logprobs.values())
            self._logprobs = {codes[each]: logprob for each, logprob in token.top_logprobs.items() if each in codes}

    def decode(self, language: str, earlier: Callable[[int], list[int]], num_whole: int) -> Steps[Attempt | None]:
        """The first sound attempt, or else the best. None if there is no speech.

        `earlier` gives the latest tokens of the transcript, up to some number. A segment that starts within `num_whole`
        samples is known to end in this window.
        """
        tried, prompt = dict[Attempt, RequestOutput](), self._prompt(language, earlier)
        for number, params in enumerate(self._settings.attempts):
            processor = TimestampLogitsProcessor(
                self._vocabulary, timestamps=self._settings.timestamps, whole_rows=num_whole // SAMPLES_PER_ROW
            )
            (output,) = yield from self._wait(self._request(prompt, params, processor, number))
            tried[attempt := Attempt(output.tokens, params.temperature, self._vocabulary)] = output
            is_confident = attempt.mean_logprob >= self._settings.least_logprob
            if is_confident and not attempt.repeats_itself:
                break
            if not is_confident and self.no_speech > self._settings.likely_no_speech:
                return None
        else:
            attempt = max(tried, key=lambda attempt: (not attempt.repeats_itself, attempt.mean_logprob))
        return (yield from self._aligned(attempt, tried[attempt]))

    def _aligned(self, attempt: Attempt, output: RequestOutput) -> Steps[Attempt]:
        settings = self._settings
        is_wanted = settings.vad or settings.word_timestamps or attempt.is_sparse(self._num_rows * SAMPLES_PER_ROW)
        if not (aligner := settings.aligner) or not is_wanted:
            return attempt
        if output.request.beams:  # they keep no queries
            prompt = TokenizedPrompt(output.request.token_ids)
            again = self._model.inputs.scoring_request(prompt, output.token_ids, SamplingParams(), self._input)
            (output,) = yield from self._wait(again)
        ends = aligner.token_ends(output.queries, self._input.keys, self._num_rows)
        return dataclasses.replace(attempt, token_ends=[row * SAMPLES_PER_ROW for row in ends])

    def _prompt(self, language: str, earlier: Callable[[int], list[int]]) -> list[int]:
        vocabulary, settings = self._vocabulary, self._settings
        room = settings.max_earlier_tokens - len(settings.prompt)
        text = [*settings.prompt, *(earlier(room) if settings.keeps_history else ())]
        return [
            *([vocabulary.previous, *text] if text else ()),
            vocabulary.start,
            *((vocabulary.languages[language], vocabulary.tasks[settings.task]) if vocabulary.is_multilingual else ()),
            *(() if settings.timestamps else (vocabulary.no_timestamps,)),
        ]

    def _request(
        self, prompt: list[int], params: SamplingParams, processor: LogitsProcessor, number: int = 0
    ) -> EngineRequest:
        return self._model.inputs.token_request(
            TokenizedPrompt(prompt),
            params,
            stop_token_ids=[self._vocabulary.end],
            sample_index=number if params.num_beams in (None, 1) else 0,  # among beams it is a rank
            encoder_input=self._input,
            logits_processor=processor,
        )

    def _wait(self, *requests: EngineRequest) -> Steps[Sequence[RequestOutput]]:
        outputs = yield [dataclasses.replace(each, cache_salt=self._settings.cache_salt) for each in requests]
        for output in outputs:
            self._counts.update({name: getattr(output.stats, name) for name in COUNTS})
            if output.error:
                raise SametokenError(output.error)
        return outputs

"""The public entry point for speech."""

import contextlib
import logging
import os
from collections.abc import Generator, Sequence
from typing import Any, BinaryIO, TypeAlias

from numpy.typing import NDArray

from .assembly.host import Host
from .assembly.language import Language
from .assembly.loading import Location, load
from .assembly.options import MAX_NUM_BATCHED_TOKENS, Options
from .assembly.setup import Setup
from .audio.clip import Clip, as_clips
from .backends.interface import PAGE_SIZE, pages_for
from .engine import waiting
from .errors import ArgumentError
from .progress import progress_bar
from .results import Transcript
from .speech.settings import TEMPERATURES, Settings, check_settings
from .speech.transcription import SpeechModel, Transcription
from .speech.vocabulary import Vocabulary

_Audio: TypeAlias = str | os.PathLike[str] | BinaryIO | NDArray[Any]

_log = logging.getLogger("sametoken")
_MAX_NUM_SEQS = 16  # each reads its own window's keys and values, so a larger batch only takes more memory
_LEAST_CONTEXT = 16


class Transcriber(Host):
    """A Whisper model whose transcript of a recording depends on that recording alone, bit for bit.

    Any number of threads may call one at once, and their windows share its batches. The options are `LLM`'s, and
    `draft` may be a smaller Whisper with the same vocabulary. A window takes 1,504 of `cache_tokens` besides its text.
    """

    def __init__(
        self,
        model: Location,
        *,
        draft: Location | Sequence[Location] | None = "auto",
        draft_tokens: int | None = None,
        max_num_seqs: int = _MAX_NUM_SEQS,
        max_num_batched_tokens: int = MAX_NUM_BATCHED_TOKENS,
        max_model_len: int | None = None,
        cache_tokens: int | None = None,
        prefix_cache: bool = True,
        threads: int | None = None,
        quantize: str | None = None,
        kv_dtype: str = "float32",
        device: str = "cpu",
        revision: str | None = None,
    ) -> None:
        self._start(*load(model, draft, revision, Options.among(locals()), for_speech=True))

    def transcribe(
        self,
        audios: _Audio | Sequence[_Audio],
        *,
        language: str | None = None,
        task: str = "transcribe",
        timestamps: bool = True,
        prompt: str | None = None,
        condition_on_previous_text: bool = False,
        temperatures: float | Sequence[float] = TEMPERATURES,
        seed: int = 0,
    ) -> list[Transcript]:
        """Transcribe recordings of any length. The result is a list, also for a lone recording.

        Args:
            audios: Paths, binary file objects, or arrays of one channel at 16 kHz. Files need the `audio` extra.
            language: A code or an English name. None detects it for each recording, from its first window of speech.
            task: "translate" gives English.
            timestamps: Without them, long audio is cut every 30 seconds, perhaps within a word, and each window is
                one segment.
            prompt: Text that every window is taken to follow, which steers spelling and style.
            condition_on_previous_text: Whether the transcript so far is added to that.
            temperatures: Tried in turn on a window whose output repeats itself or has low confidence.
            seed: Decides the samples at temperatures above 0.

        Raises:
            SametokenError: Before any work, for a bad argument or a recording whose start cannot be read. Damage
                further on is reported in that transcript's `error`.
        """
        settings = self._settings(
            language=language,
            task=task,
            timestamps=timestamps,
            prompt=prompt,
            condition_on_previous_text=condition_on_previous_text,
            temperatures=temperatures,
            seed=seed,
        )
        transcripts = dict(self._as_they_end(as_clips(audios), settings))
        for error in filter(None, (transcript.error for transcript in transcripts.values())):
            _log.warning("sametoken: %s", error)
        return [transcripts[index] for index in range(len(transcripts))]

    def _start(self, setup: Setup, language: Language) -> None:
        model, vocabulary = setup.target.architecture, Vocabulary(language, setup.target.architecture.vocab_size)
        if setup.context_length < _LEAST_CONTEXT:
            raise ArgumentError(f"max_model_len must be at least {_LEAST_CONTEXT} for a transcript")
        super()._start(setup, language)
        self._model = SpeechModel(vocabulary, language.tokenizer, self._intake, model.source_length)
        window_pages = pages_for(model.source_length) + pages_for(setup.context_length)
        num_pages = self._engine.call(lambda engine: engine.runner.pool.num_pages)
        if num_pages < window_pages:
            self.close()
            raise ArgumentError(
                f"one window needs a cache of {window_pages * PAGE_SIZE} tokens, and this one has"
                f" {num_pages * PAGE_SIZE}. Raise cache_tokens, or free some memory"
            )
        self._max_open = min(setup.options.max_num_seqs, num_pages // window_pages)

    def _digest(self) -> bytes:
        return super()._digest() + self._model.vocabulary.digest()

    def _settings(self, **arguments: Any) -> Settings:
        return check_settings(self._model.vocabulary, self._model.tokenizer, self._setup.context_length, **arguments)

    def _as_they_end(self, clips: list[Clip], settings: Settings) -> Generator[tuple[int, Transcript], None, None]:
        with progress_bar(round(sum(clip.expected_seconds for clip in clips)), "Seconds of audio") as advance:
            scripts = (Transcription(self._model, settings, clip, advance).run() for clip in clips)
            with contextlib.closing(waiting.run_scripts(self._engine, scripts, self._max_open)) as results:
                yield from results

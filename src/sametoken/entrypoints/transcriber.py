"""The public entry point for speech."""

import logging
import os
from collections.abc import Sequence
from typing import Any, BinaryIO, TypeAlias

from numpy.typing import NDArray

from ..config import EngineConfig
from ..outputs import Transcript
from ..runtime.base import PublicModel
from ..runtime.speech import DEFAULT_MAX_NUM_SEQS, SpeechEngine
from ..speech.clip import as_clips
from ..speech.notices import describe
from ..speech.settings import TEMPERATURES
from ..utils.fields import takes_fields_of

_Audio: TypeAlias = str | os.PathLike[str] | BinaryIO | NDArray[Any]

_log = logging.getLogger("sametoken")


class Transcriber(PublicModel[SpeechEngine]):
    """A Whisper model whose transcript of a recording depends on that recording alone, bit for bit.

    Any number of threads may call one at once, and their windows share its batches. The options are `LLM`'s, and
    `draft` may be a smaller Whisper with the same vocabulary. A window takes 1,504 of `cache_tokens` besides its text.
    """

    @takes_fields_of(EngineConfig, max_num_seqs=DEFAULT_MAX_NUM_SEQS)
    def __init__(self, config: EngineConfig) -> None:
        self._engine = SpeechEngine.load(config)

    def transcribe(
        self,
        audios: _Audio | Sequence[_Audio],
        *,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool = True,
        prompt: str | None = None,
        condition_on_previous_text: bool | None = None,
        temperatures: float | Sequence[float] = TEMPERATURES,
        seed: int = 0,
        num_beams: int | None = None,
        length_penalty: float | None = None,
        vad: bool = True,
        word_timestamps: bool = False,
        multilingual: bool | None = None,
        amplify: bool = True,
        channel: int | None = None,
    ) -> list[Transcript]:
        """Transcribe recordings of any length. The result is a list, also for a lone recording.

        `language`, `task`, `condition_on_previous_text`, `num_beams` and `length_penalty` take the values in the
        checkpoint's generation config unless they are given.

        Args:
            audios: Paths, binary file objects, or arrays of one channel at 16 kHz.
            language: A code or an English name. If nobody sets it, it is detected, and followed where it changes.
            task: "transcribe", or "translate" for English.
            timestamps: Without them, the model does not cut its text into segments.
            prompt: Text that every window is taken to follow, which steers spelling and style. Its end counts.
            condition_on_previous_text: Whether the transcript so far is added to that.
            temperatures: Tried in turn on a window whose output repeats itself or has low confidence.
            seed: Decides the samples at temperatures above 0.
            num_beams: Above 1, a beam search takes the place of greedy decoding at temperature 0.
            length_penalty: A finished beam's score is divided by its length to this power.
            vad: Transcribe only what a voice detector takes for speech, in windows that are cut at pauses and share a
                batch. False gives the model all the sound, for which it may invent words.
            word_timestamps: Give each segment its `words`.
            multilingual: False keeps to the first language that is detected. True detects it afresh after every long
                pause, however short or unclear the speech, at the cost of a window each time.
            amplify: Raise faint speech to a level that the detector and the model can hear.
            channel: One of a file's channels, from 0. By default their mean, or the loudest where they cancel.

        Raises:
            SametokenError: Before any work, for a bad argument or a recording whose start cannot be read. Damage
                further on is reported in that transcript's `error`.
        """
        settings = self._engine.settings(
            language=language,
            task=task,
            timestamps=timestamps,
            prompt=prompt,
            condition_on_previous_text=condition_on_previous_text,
            temperatures=temperatures,
            seed=seed,
            num_beams=num_beams,
            length_penalty=length_penalty,
            vad=vad,
            word_timestamps=word_timestamps,
            multilingual=multilingual,
            amplify=amplify,
        )
        clips = as_clips(audios, channel)
        transcripts = dict(self._engine.transcribe_each(clips, settings))
        for index, transcript in transcripts.items():
            for notice in transcript.notices:
                _log.warning("sametoken: %s: %s", clips[index].name, describe(notice))
            if transcript.error:
                _log.warning("sametoken: %s", transcript.error)
        return [transcripts[index] for index in range(len(transcripts))]

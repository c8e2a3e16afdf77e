"""The form and the replies of `/v1/audio/transcriptions` and `/v1/audio/translations`."""

import dataclasses
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

import pydantic

from ....outputs import Segment, Transcript
from ....speech.languages import NAMES
from ....speech.settings import TEMPERATURES
from ....speech.subtitles import Layout
from ....text.tokenizer import Tokenizer
from ..errors import ApiError
from ..request import cache_salt
from ..validation import validate

_GRANULARITIES = "timestamp_granularities[]"


class AudioForm(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    file: Annotated[Any, pydantic.Field(json_schema_extra={"type": "string", "format": "binary"})]
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0.0
    granularities: Annotated[list[Literal["segment", "word"]], pydantic.Field(alias=_GRANULARITIES)] = []
    chunking_strategy: Literal["auto"] | None = None
    stream: bool = False
    # These partition the caches.
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None
    # sametoken's own
    seed: int = 0
    vad: bool = True
    multilingual: bool | None = None
    amplify: bool = True
    channel: int | None = None
    max_line_width: int | None = None
    max_line_count: int | None = None

    @classmethod
    def read(cls, fields: Iterable[tuple[str, Any]]) -> "AudioForm":
        given = [(name, value) for name, value in fields if value != ""]
        granularities = [value for name, value in given if name == _GRANULARITIES]
        form = validate(cls, dict(given) | {_GRANULARITIES: granularities})
        if form.has_words and form.response_format != "verbose_json" and not form.stream:
            raise ApiError("timestamp_granularities for words need verbose_json, or a stream", param=_GRANULARITIES)
        if form.stream and form.response_format in ("srt", "vtt"):
            raise ApiError(f"the response_format {form.response_format} cannot be streamed", param="stream")
        form.layout.checked(form.response_format)
        return form

    @property
    def has_words(self) -> bool:
        return "word" in self.granularities

    @property
    def cache_partition(self) -> bytes:
        return cache_salt(self.user, self.safety_identifier, self.cache_salt)

    @property
    def layout(self) -> Layout:
        return Layout(self.max_line_width, self.max_line_count)

    def arguments(self) -> dict[str, Any]:
        """Those of `Transcriber.transcribe`."""
        return self.model_dump(include={"language", "prompt", "seed", "multilingual", "amplify"}) | {
            "temperatures": self.temperature or TEMPERATURES,
            "vad": self.vad or bool(self.chunking_strategy),
            "word_timestamps": self.has_words or any(self.layout),
        }


class AudioReply:
    def __init__(self, form: AudioForm, task: str, tokenizer: Tokenizer) -> None:
        self._form, self._task, self._tokenizer, self._num_sent = form, task, tokenizer, 0

    def whole(self, transcript: Transcript) -> dict[str, Any]:
        reply: dict[str, Any] = {"text": transcript.text}
        if self._form.response_format == "verbose_json":
            code = "en" if self._task == "translate" else transcript.language or ""
            reply = {"task": self._task, "language": NAMES.get(code, code), "duration": transcript.duration} | reply
            reply["segments"] = [self._segment(*each) for each in enumerate(transcript.segments)]
        notices = {"notices": list(map(dataclasses.asdict, transcript.notices))} if transcript.notices else {}
        return reply | self._words(transcript.segments) | notices

    def deltas(self, segments: Sequence[Segment]) -> Iterator[dict[str, Any]]:
        """For those that are new."""
        for segment in segments[self._num_sent :]:
            text = self._spaced(segment) if self._num_sent else self._spaced(segment).lstrip()
            self._num_sent += 1
            times = {"start": segment.start, "end": segment.end}
            yield {"type": "transcript.text.delta", "delta": text, **times, **self._words([segment])}

    def done(self, transcript: Transcript) -> dict[str, Any]:
        return {"type": "transcript.text.done", **self.whole(transcript)}

    def _words(self, segments: Sequence[Segment]) -> dict[str, Any]:
        words = (word for segment in segments for word in segment.words or ())
        listed = [dataclasses.asdict(each) | {"word": each.word.strip()} for each in words]
        return {"words": listed} if self._form.has_words else {}

    def _spaced(self, segment: Segment) -> str:
        """Its text, with the space that the model wrote before it."""
        end = self._tokenizer.id_of("<|endoftext|>") or 0
        return self._tokenizer.decode([each for each in segment.token_ids if each < end])

    def _segment(self, index: int, segment: Segment) -> dict[str, Any]:
        data = segment.text.encode()
        return {
            "id": index,
            "seek": round(100 * segment.window_start),
            **{name: getattr(segment, name) for name in ("start", "end", "temperature", "avg_logprob", "language")},
            "text": self._spaced(segment),
            "tokens": segment.token_ids,
            "compression_ratio": len(data) / len(zlib.compress(data)),
            "no_speech_prob": math.exp(segment.no_speech_logprob),
        }

"""The routes for a Whisper model."""

import asyncio
import math
import zlib
from typing import Annotated, Any, Literal

import fastapi
import pydantic
from starlette.datastructures import UploadFile

from ...engine.request import RequestOutput
from ...outputs import Segment, Transcript
from ...speech.clip import Clip
from ...speech.languages import NAMES
from ...speech.settings import TEMPERATURES
from ...speech.subtitles import WRITERS
from ..engines.speech import SpeechEngine, resume
from ..openai.errors import ApiError, raise_if_failed
from ..openai.protocol import validate
from .guards import while_connected
from .service import Service, json_response

TASKS = {"/v1/audio/transcriptions": "transcribe", "/v1/audio/translations": "translate"}


class AudioForm(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    file: Annotated[Any, pydantic.Field(json_schema_extra={"type": "string", "format": "binary"})]
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0.0
    seed: int = 0
    granularity: Annotated[Literal["segment"], pydantic.Field(alias="timestamp_granularities[]")] = "segment"
    stream: Literal["false", "False"] = "false"
    user: str | None = None


class AudioRoutes:
    def __init__(self, service: Service, engine: SpeechEngine) -> None:
        self._service, self._engine = service, engine
        self._turns = asyncio.Semaphore(engine.max_open)

    async def transcribe(self, request: fastapi.Request) -> fastapi.Response:
        with self._service.admit():
            async with request.form(max_files=1, max_fields=32) as fields:
                # Of a field that is repeated, the value that is refused must not hide behind the other.
                given = sorted(fields.multi_items(), key=lambda item: item[1] != "segment")
                form = validate(AudioForm, {name: value for name, value in given if value != ""})
                self._service.check_model(form.model)
                transcript = await while_connected(request, self._run(form, TASKS[request.url.path]))
        if transcript.error:
            raise ApiError(transcript.error, param="file")
        if form.response_format == "json":
            return json_response({"text": transcript.text})
        if form.response_format == "verbose_json":
            return json_response(_verbose(transcript, TASKS[request.url.path]))
        text = f"{transcript.text}\n" if form.response_format == "text" else WRITERS[form.response_format](transcript)
        return fastapi.Response(text, media_type="text/plain")

    async def _run(self, form: AudioForm, task: str) -> Transcript:
        if not isinstance(form.file, UploadFile):
            raise ApiError("file must be an uploaded file", param="file")
        options = {"language": form.language, "prompt": form.prompt, "seed": form.seed, "task": task}
        settings = self._engine.settings(**options, temperatures=form.temperature or TEMPERATURES)
        async with self._turns:
            clip = await asyncio.to_thread(Clip, form.file.file, form.file.filename or "the file")
            steps, outputs = self._engine.start(clip, settings), list[RequestOutput]()
            while not isinstance(step := await asyncio.to_thread(resume, steps, outputs), Transcript):
                outputs = await self._engine.client.run_async(step)
                for output in outputs:
                    raise_if_failed(output)
        return step


def _verbose(transcript: Transcript, task: str) -> dict[str, Any]:
    language = "english" if task == "translate" else NAMES.get(transcript.language or "", transcript.language or "")
    segments = [{"id": index, **_segment(segment)} for index, segment in enumerate(transcript.segments)]
    return {
        "task": task,
        "language": language,
        "duration": transcript.duration,
        "text": transcript.text,
        "segments": segments,
    }


def _segment(segment: Segment) -> dict[str, Any]:
    data = segment.text.encode()
    return {
        "seek": round(100 * segment.start),
        **{name: getattr(segment, name) for name in ("start", "end", "text", "temperature", "avg_logprob")},
        "tokens": segment.token_ids,
        "compression_ratio": len(data) / len(zlib.compress(data)),
        "no_speech_prob": math.exp(segment.no_speech_logprob),
    }

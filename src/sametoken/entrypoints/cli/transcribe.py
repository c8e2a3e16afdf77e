"""`sametoken transcribe`."""

import dataclasses
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ...errors import ArgumentError
from ...outputs import Transcript
from ...speech.clip import Clip
from ...speech.notices import describe
from ...speech.settings import TEMPERATURES
from ...speech.subtitles import WRITERS, Layout
from ...utils import checks
from .flags import EngineFlags, ModelArgument, with_flag_groups


@with_flag_groups
def transcribe(
    model: ModelArgument,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Audio or video. '-' is standard input.")],
    *,
    form: Annotated[str, typer.Option("--format", help="'txt', 'srt', 'vtt' or 'json'.")] = "txt",
    output_dir: Annotated[
        Path | None, typer.Option("--output-dir", "-o", help="Write a file for each here, and print nothing.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files that are in that folder.")] = False,
    language: Annotated[
        str | None, typer.Option(help="A code or an English name. By default the checkpoint's, or else detected.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="'transcribe', or 'translate' for English.")] = None,
    timestamps: Annotated[
        bool, typer.Option(help="Without them, the model does not cut its text into segments.")
    ] = True,
    prompt: Annotated[str | None, typer.Option(help="Text that steers spelling and style.")] = None,
    condition_on_previous_text: Annotated[
        bool | None, typer.Option(help="Show the model the transcript so far.")
    ] = None,
    temperature: Annotated[
        list[float] | None, typer.Option(help="May be repeated, for fallbacks. By default 0, 0.2, ..., 1.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Decides the samples.")] = 0,
    num_beams: Annotated[int | None, typer.Option(help="Above 1, a beam search at temperature 0.")] = None,
    vad: Annotated[bool, typer.Option(help="Transcribe only what a voice detector takes for speech.")] = True,
    word_timestamps: Annotated[bool, typer.Option(help="Time each word, for the format 'json'.")] = False,
    multilingual: Annotated[
        bool | None,
        typer.Option(help="Detect the language after every long pause, or only once. By default, sure changes count."),
    ] = None,
    amplify: Annotated[bool, typer.Option(help="Raise faint speech.")] = True,
    channel: Annotated[int | None, typer.Option(min=0, help="One channel, from 0, in place of their mix.")] = None,
    max_line_width: Annotated[int | None, typer.Option(help="The most characters in a line of a subtitle.")] = None,
    max_line_count: Annotated[int | None, typer.Option(help="The most lines in a cue.")] = None,
    engine_flags: EngineFlags,
) -> None:
    """Transcribe recordings with a Whisper model. A file that cannot be read does not stop the others."""
    checks.one_of("--format", form, (*WRITERS, "json"))
    layout = Layout(max_line_width, max_line_count).checked(form, ("--max-line-width", "--max-line-count"))
    files = list(dict.fromkeys(files))
    if not output_dir and len(files) > 1 and form in ("srt", "vtt"):
        raise ArgumentError("subtitles for several files need --output-dir")
    targets = _targets(files, output_dir, form, overwrite) if output_dir else {}
    clips = {file: clip for file in files if (clip := _open(file, channel))}
    if not clips:
        raise typer.Exit(1)
    arguments = {
        "language": language,
        "task": task,
        "timestamps": timestamps,
        "prompt": prompt,
        "condition_on_previous_text": condition_on_previous_text,
        "temperatures": temperature or TEMPERATURES,
        "seed": seed,
        "num_beams": num_beams,
        "vad": vad,
        "word_timestamps": word_timestamps or any(layout),
        "multilingual": multilingual,
        "amplify": amplify,
    }
    with engine_flags.load_speech(model, arguments) as transcriber:
        settings = transcriber.settings(**arguments)
        start, names, num_done, seconds = time.perf_counter(), list(clips), 0, 0.0
        unprinted, num_printed = dict[int, str](), 0
        for index, transcript in transcriber.transcribe_each(list(clips.values()), settings):
            file, text = names[index], _render(names[index], transcript, form, layout)
            if not output_dir:
                unprinted[index] = f">>> {file}\n{text}\n" if form == "txt" and len(files) > 1 else text
            while num_printed in unprinted:
                print(unprinted.pop(num_printed), end="", flush=True)
                num_printed += 1
            is_written = not output_dir or _write(targets[file], text, overwrite)
            for notice in transcript.notices:
                print(f"warning: {clips[file].name}: {describe(notice)}", file=sys.stderr, flush=True)
            if transcript.error:
                _report(transcript.error)
            num_done, seconds = num_done + (is_written and not transcript.error), seconds + transcript.duration
    summary = f"{num_done} of {len(files)} files, {seconds:.0f} s of audio in {time.perf_counter() - start:.1f} s"
    print(summary, file=sys.stderr)
    raise typer.Exit(num_done < len(files))


def _targets(files: list[str], folder: Path, form: str, overwrite: bool) -> dict[str, Path]:
    """`talk.wav` gives `talk.txt`, or `talk.wav.txt` if there is a `talk.mp3` too."""
    paths = {file: Path("stdin" if file == "-" else file) for file in files}
    stems, owners, targets = Counter(path.stem.casefold() for path in paths.values()), dict[str, str](), {}
    for file, path in paths.items():
        targets[file] = folder / f"{path.stem if stems[path.stem.casefold()] == 1 else path.name}.{form}"
        if (owner := owners.setdefault(targets[file].name.casefold(), file)) != file:
            raise ArgumentError(f"{owner} and {file} would both be written to {targets[file]}. Run them apart")
    if not overwrite and (existing := [str(path) for path in targets.values() if os.path.lexists(path)]):
        others = f", and so would {len(existing) - 1} more" if existing[1:] else ""
        raise ArgumentError(f"{existing[0]} would be replaced{others}. Pass --overwrite, or another --output-dir")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"--output-dir {folder} cannot be made a folder ({error.strerror})") from None
    return targets


def _open(file: str, channel: int | None) -> Clip | None:
    try:
        return Clip(sys.stdin.buffer if file == "-" else file, "standard input", channel)
    except ArgumentError as error:
        _report(str(error))
        return None


def _render(file: str, transcript: Transcript, form: str, layout: Layout) -> str:
    if form == "json":
        return json.dumps({"file": file, **dataclasses.asdict(transcript)}) + "\n"
    return WRITERS[form](transcript, layout)


def _write(path: Path, text: str, overwrite: bool) -> bool:
    """A file that has appeared since the start is not replaced either."""
    try:
        with open(path, "w" if overwrite else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        _report(f"{path} cannot be written ({error.strerror})")
        return False
    return True


def _report(message: str) -> None:
    print(f"error: {message}", file=sys.stderr, flush=True)

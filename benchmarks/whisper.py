"""Transcription beside transformers and faster-whisper, the decoder's gain from drafts, and memory on long audio.

    python benchmarks/whisper.py race subtitles --clips DIR --text long.jsonl --results whisper.json
    python benchmarks/whisper.py drafting memory identity --clips DIR --text long.jsonl --results whisper.json

DIR holds recordings and `transcripts.tsv`, with a file name and its words on each line after the first. espeak-ng
reads five minutes of the text. The race needs faster-whisper; its finished runs are kept, so the same command resumes.
"""

import argparse
import functools
import multiprocessing
import re
import statistics
import subprocess
import tempfile
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import kept, source_digest, vary, verdict

from sametoken import Transcriber
from sametoken.entrypoints.measuring.workloads import load_conversations
from sametoken.speech.clip import Clip
from sametoken.utils import machine

MODEL, DRAFT = "openai/whisper-small", "openai/whisper-tiny"
RATE, SPEECH_SECONDS = 16000, 300
Engine = Callable[[list[Any]], list[str]]


def samples_of(path: Path) -> Any:
    return Clip(path, "").peek(1 << 40)


def read_clips(folder: Path) -> tuple[list[Any], list[str]]:
    """And their words."""
    truths = dict(line.split("\t") for line in (folder / "transcripts.tsv").read_text().splitlines()[1:])
    return [samples_of(folder / file) for file in truths], list(truths.values())


def speech(source: str) -> Any:
    text = " ".join(each[-1]["content"] for each in load_conversations(source)[:6])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "speech.wav"
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "160", "-w", path], input=text.encode(), check=True)
        samples = samples_of(path)[: SPEECH_SECONDS * RATE]
    if len(samples) < SPEECH_SECONDS * RATE:
        raise ValueError(f"the first six prompts of {source} take less than five minutes to read")
    return samples


def word_error_rate(texts: list[str], truths: list[str]) -> float:
    def words(text: str) -> list[str]:
        return re.findall(r"[a-z0-9']+", text.lower().replace("mr.", "mister"))

    num_errors = 0
    for heard, said in zip(map(words, texts), map(words, truths), strict=True):
        row = list(range(len(said) + 1))
        for word in heard:
            above, row = row, [row[0] + 1]
            for index, other in enumerate(said):
                row.append(min(above[index] + (word != other), above[index + 1] + 1, row[-1] + 1))
        num_errors += row[-1]
    return num_errors / sum(len(words(truth)) for truth in truths)


def ours(quantize: str | None, **options: bool) -> Engine:
    loaded = Transcriber(MODEL, draft=DRAFT, quantize=quantize)

    def run(audios: list[Any]) -> list[str]:
        with vary(loaded) as fresh:
            return [each.text for each in fresh.transcribe(audios, language="en", temperatures=0, **options)]

    return run


@functools.cache
def oracle() -> tuple[Any, Any]:
    import transformers

    processor = transformers.WhisperProcessor.from_pretrained(MODEL)
    return transformers.WhisperForConditionalGeneration.from_pretrained(MODEL, dtype="float32"), processor


def with_transformers(is_chunked: bool) -> Engine:
    import transformers

    model, processor = oracle()
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor}
    pipeline = transformers.pipeline("automatic-speech-recognition", model, chunk_length_s=30, batch_size=16, **parts)

    def run(audios: list[Any]) -> list[str]:
        if is_chunked:
            return [each["text"] for each in pipeline(audios, generate_kwargs={"language": "en", "num_beams": 1})]
        is_long = max(map(len, audios)) > 30 * RATE
        options = {"truncation": False, "padding": "longest"} if is_long else {}
        inputs = processor(audios, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **options)
        output = model.generate(**inputs, language="en", return_timestamps=is_long)
        return processor.batch_decode(output, skip_special_tokens=True)

    return run


def with_faster_whisper(folder: Path, compute_type: str, is_batched: bool, **more: bool) -> Engine:
    import ctranslate2
    import faster_whisper

    if not folder.exists():
        ctranslate2.converters.TransformersConverter(MODEL, copy_files=["tokenizer.json"]).convert(str(folder))
    model = faster_whisper.WhisperModel(str(folder), compute_type=compute_type, cpu_threads=len(machine.team()))
    engine = faster_whisper.BatchedInferencePipeline(model) if is_batched else model
    options = {"language": "en", "beam_size": 1, "temperature": 0, "condition_on_previous_text": False} | more
    return lambda audios: ["".join(part.text for part in engine.transcribe(each, **options)[0]) for each in audios]


def race(arguments: argparse.Namespace, clips: list[Any], truths: list[str]) -> None:
    folder, starters = arguments.results.with_suffix(".ctranslate2"), dict[str, Callable[[], Engine]]()
    for kind, quantize in (("float32", None), ("int8", "int8")):
        starters[f"sametoken {kind}"] = functools.partial(ours, quantize, vad=False)
        starters[f"faster-whisper {kind}"] = functools.partial(with_faster_whisper, folder, kind, False)
        starters[f"faster-whisper {kind} batched"] = functools.partial(with_faster_whisper, folder, kind, True)
    starters["transformers float32"] = functools.partial(with_transformers, False)
    starters["transformers float32 chunked"] = functools.partial(with_transformers, True)
    take_turns(arguments, starters, {"clips": clips, "five minutes": [speech(arguments.text)]}, clips, truths, 1.3)


def subtitles(arguments: argparse.Namespace, clips: list[Any], truths: list[str]) -> None:
    """The race with voice detection and word times on both sides."""
    folder, starters = arguments.results.with_suffix(".ctranslate2"), dict[str, Callable[[], Engine]]()
    for kind, quantize in (("float32", None), ("int8", "int8")):
        starters[f"sametoken {kind} with words"] = functools.partial(ours, quantize, word_timestamps=True)
        peer = functools.partial(with_faster_whisper, folder, kind, vad_filter=True, word_timestamps=True)
        starters[f"faster-whisper {kind} with words"] = functools.partial(peer, False)
        starters[f"faster-whisper {kind} batched with words"] = functools.partial(peer, True)
    take_turns(arguments, starters, {"five minutes": [speech(arguments.text)]}, clips, truths, 1.5)


def take_turns(
    arguments: argparse.Namespace, starters: Any, cases: Any, clips: list[Any], truths: list[str], bar: float
) -> None:
    """Every peer runs once. Then sametoken and the fastest of them take turns."""

    @functools.cache
    def warm(name: str) -> Engine:
        engine = starters[name]()
        engine(clips[:1])
        return engine

    def timed(name: str, audios: list[Any], repeat: int) -> tuple[float, list[str]]:
        def measure() -> tuple[float, list[str]]:
            engine, start = warm(name), time.perf_counter()
            texts = engine(audios)
            return time.perf_counter() - start, texts

        key = (
            name,
            [(len(each), float(each.sum())) for each in audios],
            repeat,
            "sametoken" in name and source_digest(),
        )
        return kept(arguments.results, key, measure)

    for case, audios in cases.items():
        for kind in ("float32", "int8"):
            # Cutting into chunks is for long audio.
            names = [name for name in starters if kind in name and (case != "clips" or len(name.split()) == 2)]
            runs = {name: [timed(name, audios, 0)] for name in names}
            best = min(names[1:], key=lambda name: runs[name][0][0])
            for repeat in range(1, arguments.repeats):
                for name in (names[0], best):
                    runs[name].append(timed(name, audios, repeat))
            medians = {name: statistics.median(seconds for seconds, _ in each) for name, each in runs.items()}
            for name, each in runs.items():
                texts, times = each[0][1], ", ".join(f"{seconds:.1f}" for seconds, _ in each)
                quality = (
                    f"WER {word_error_rate(texts, truths):.1%}" if case == "clips" else f"{len(texts[0].split())} words"
                )
                print(f"{case}, {name}: {medians[name]:.1f} s ({times}), {quality}")
            ratio = medians[best] / medians[names[0]]
            print(f"    {ratio:.2f}x  {verdict(f'{bar}x', ratio >= bar)}", flush=True)


def drafting(arguments: argparse.Namespace, clips: list[Any], truths: list[str]) -> None:
    """All but the target's encoder, so a draft's encoder counts. The target's outputs are kept to save waiting."""
    loaded, encoded = Transcriber(MODEL, draft=DRAFT), {}
    settings = {"no draft": {"drafts": ()}, "controller": {}, "always 4": {"draft_tokens": 4}}

    def decoder_seconds(audios: list[Any], options: dict[str, Any]) -> float:
        with vary(loaded, **options) as fresh:
            encoder, spent = fresh._engine.client.call(lambda core: core.runner.encoder), []
            encode, run = encoder._encode, encoder.run

            def timed_run(window: Any, pages: Any) -> None:
                start, known = time.perf_counter(), encoded.get(window.key)
                encoder._encode = lambda values: {"hidden_states": known[0]} if known else encode(values)
                encoder.keeps_outputs = True
                run(window, pages)
                encoder._seconds = encoded.setdefault(window.key, (window.encoder_output, encoder.seconds))[1]
                spent.append(time.perf_counter() - start)

            encoder.run, start = timed_run, time.perf_counter()
            fresh.transcribe(audios, language="en", temperatures=0, vad=False)
            return time.perf_counter() - start - sum(spent)

    for case, audios in (("clips", clips), ("five minutes", [speech(arguments.text)])):
        runs = [[decoder_seconds(audios, each) for each in settings.values()] for _ in range(arguments.repeats)]
        medians = np.median(runs, axis=0)
        shown = (
            f"{name} {each:.2f} s ({medians[0] / each:.2f}x)" for name, each in zip(settings, medians, strict=True)
        )
        print(f"{case}, decoder:", ", ".join(shown), flush=True)


def peak_bytes(path: Path) -> int:
    with Transcriber(DRAFT) as transcriber:
        transcriber.transcribe(path, language="en", temperatures=0, word_timestamps=True)
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def memory(arguments: argparse.Namespace, clips: list[Any], truths: list[str]) -> None:
    samples, peaks = (speech(arguments.text).clip(-1, 1) * 32767).astype("<i2"), []
    with (
        tempfile.TemporaryDirectory() as name,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        for minutes in (6, 60):
            with wave.open(f"{name}/long.wav", "wb") as file:
                file.setparams((1, 2, RATE, 0, "NONE", ""))
                file.writeframes(np.resize(samples, 60 * minutes * RATE).tobytes())
            peaks.append(pool.apply(peak_bytes, (Path(name) / "long.wav",)))
    ratio = peaks[1] / peaks[0]
    print(
        f"peak memory: {peaks[0] / 1e6:.0f} MB for 6 minutes, {peaks[1] / 1e6:.0f} MB for 60",
        verdict("1.1x", ratio <= 1.1),
    )


def identity(arguments: argparse.Namespace, clips: list[Any], truths: list[str]) -> None:
    with Transcriber(MODEL, draft=DRAFT, draft_tokens=4) as batched:
        together = batched.transcribe(clips)
        with vary(batched, drafts=(), prefix_cache=False) as alone:
            num_same = sum([each] == alone.transcribe(clip) for clip, each in zip(clips, together, strict=True))
    accepted, drafted = (sum(getattr(each.stats, name) for each in together) for name in ("accepted", "drafted"))
    print(
        f"{num_same} of {len(clips)} as alone, {accepted} of {drafted} accepted", verdict("all", num_same == len(clips))
    )


def main() -> None:
    parts = {part.__name__: part for part in (race, subtitles, drafting, memory, identity)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--clips", type=Path, required=True)
    parser.add_argument("--text", required=True, help="a file of prompts, for espeak-ng to read")
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments, *read_clips(arguments.clips))


if __name__ == "__main__":
    main()

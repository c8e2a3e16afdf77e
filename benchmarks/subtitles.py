"""Whether transcripts can be trusted as subtitles: real clips among noise, word times, and transformers' tokens.

    python benchmarks/subtitles.py spliced words --clips DIR
    python benchmarks/subtitles.py tokens --clips DIR --model openai/whisper-large-v3-turbo

DIR is as in whisper.py. A clip's speech starts where its level first comes within 20 dB of its loudest.
"""

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import transformers
from common import verdict
from whisper import MODEL, RATE, read_clips, word_error_rate

from sametoken import Transcriber
from tests.support.whisper import hiss, music


def hum(seconds: int) -> Any:
    times = np.arange(seconds * RATE) / RATE
    return sum(0.03 / n * np.sin(2 * np.pi * 50 * n * times) for n in (1, 2, 3, 5)).astype(np.float32)


def onset(clip: Any) -> float:
    energies = np.square(clip[: len(clip) // 320 * 320]).reshape(-1, 320).sum(axis=1)
    return float((energies > energies.max() / 100).argmax() * 320 / RATE)


def spliced(model: str, clips: list[Any], truths: list[str]) -> None:
    """Each clip follows each kind of noise once, in three recordings."""
    noises = [hiss(22, -50), hum(6), music(20), hiss(8, -40), hum(35), music(4)]
    recordings = [
        [part for index, clip in enumerate(clips) for part in (noises[(index + shift) % len(noises)], clip)]
        for shift in range(3)
    ]
    with Transcriber(model) as transcriber:
        clean = word_error_rate([each.text for each in transcriber.transcribe(clips, vad=False)], truths)
        heard = transcriber.transcribe([np.concatenate([*each, music(8)]) for each in recordings])
    texts, errors, num_invented = [], [], 0
    for parts, transcript in zip(recordings, heard, strict=True):
        edges = np.cumsum([len(each) for each in parts]) / RATE
        unclaimed = list(transcript.segments)
        for clip, start, end in zip(clips, edges[::2], edges[1::2], strict=True):
            own = [each for each in unclaimed if start <= (each.start + each.end) / 2 <= end]
            unclaimed = [each for each in unclaimed if each not in own]
            texts.append(" ".join(each.text for each in own))
            errors.append(abs(own[0].start - start - onset(clip)) if own else np.inf)
        num_invented += sum(len(each.text.split()) for each in unclaimed)
    rate = word_error_rate(texts, truths * len(recordings))
    print(f"{num_invented} words in the noise", verdict("none", not num_invented))
    print(f"word error rate: {rate:.1%}, and {clean:.1%} on the clean clips", verdict("no worse", rate <= clean))
    print(f"a clip's first cue is at most {max(errors):.2f} s off", verdict("0.5 s", max(errors) <= 0.5))
    print(f"{sum(len(each.notices) for each in heard)} notices", flush=True)


def words(model: str, clips: list[Any], truths: list[str]) -> None:
    """transformers' pipeline also starts a word at a hyphen, so words are matched by their places in the text."""

    def places(texts: list[str]) -> list[int]:
        return list(itertools.accumulate((len("".join(each.split())) for each in texts), initial=0))

    pipeline, distances = transformers.pipeline("automatic-speech-recognition", model, dtype="float32"), []
    with Transcriber(model) as transcriber:
        heard = transcriber.transcribe(clips, language="en", temperatures=0, word_timestamps=True, vad=False)
    for clip, transcript in zip(clips, heard, strict=True):
        chunks = pipeline(clip, return_timestamps="word", generate_kwargs={"language": "en", "num_beams": 1})["chunks"]
        edges, own = places([each["text"] for each in chunks]), [w for each in transcript.segments for w in each.words]
        starts, ends = (
            {at: c["timestamp"][side] for at, c in zip(edges[side:], chunks, strict=False)} for side in (0, 1)
        )
        for word, (first, last) in zip(own, itertools.pairwise(places([each.word for each in own])), strict=True):
            distances.append(max(abs(word.start - starts.get(first, np.inf)), abs(word.end - ends.get(last, np.inf))))
    share = np.mean(np.array(distances) < 0.0401)
    print(
        f"{share:.1%} of {len(distances)} words start and end within 40 ms", verdict("95%", share >= 0.95), flush=True
    )


def tokens(model: str, clips: list[Any], truths: list[str]) -> None:
    with Transcriber(model) as transcriber:
        heard = transcriber.transcribe(clips, language="en", timestamps=False, temperatures=0, vad=False)
    processor = transformers.WhisperProcessor.from_pretrained(model)
    oracle = transformers.WhisperForConditionalGeneration.from_pretrained(model, dtype="float32")
    output = oracle.generate(processor(clips, sampling_rate=RATE, return_tensors="pt").input_features, language="en")
    rows = [[token for token in row if token != processor.tokenizer.eos_token_id] for row in output.tolist()]
    num_same = sum(row == each.token_ids for row, each in zip(rows, heard, strict=True))
    print(f"{num_same} of {len(clips)} with transformers' tokens", verdict("all", num_same == len(clips)))
    own, theirs = (word_error_rate(each, truths) for each in ([t.text for t in heard], processor.batch_decode(rows)))
    print(f"word error rate: {own:.1%}, and {theirs:.1%} with transformers", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (spliced, words, tokens)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--clips", type=Path, required=True)
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.model, *read_clips(arguments.clips))


if __name__ == "__main__":
    main()

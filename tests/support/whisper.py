"""Tiny random Whisper checkpoints with windows of 1.2 seconds, and sound to give them."""

import functools
import io
import json
import subprocess

import numpy as np
import tokenizers
import transformers

from sametoken import Transcriber
from sametoken.speech.clip import Clip
from tests.support.checkpoints import randomize

TINY, RATE = "openai/whisper-tiny", 16000
ROWS, END = 60, 256
CONTROLS = ("endoftext", "startoftranscript", "en", "de", "fr", "translate", "transcribe", "startoflm", "startofprev")
IDS = {name: END + index for index, name in enumerate((*CONTROLS, "nospeech", "notimestamps"))}
FIRST_TIMESTAMP = IDS["notimestamps"] + 1


class TranscriberWithoutVad(Transcriber):
    """For the random models, which are given noise that the voice detector would remove."""

    transcribe = functools.partialmethod(Transcriber.transcribe, vad=False)


def build_whisper(*, english=False, noise=0.0, seed=0, **overrides):
    """The English one has 128 bands and a tied head."""
    ids = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END, "decoder_start_token_id": END + 1}
    sizes = {"d_model": 40, "encoder_ffn_dim": 90, "decoder_ffn_dim": 70, "encoder_layers": 2, "decoder_layers": 2}
    sizes |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "num_mel_bins": 128 if english else 80}
    sizes |= {"max_source_positions": ROWS, "max_target_positions": 64, "vocab_size": FIRST_TIMESTAMP + ROWS + 1}
    config = transformers.WhisperConfig(**ids, **sizes | overrides, tie_word_embeddings=english)
    config.begin_suppress_tokens = None
    model = randomize(transformers.WhisperForConditionalGeneration(config), "float32", seed, noise)
    model.proj_out.weight.data *= 4  # or the timestamps together would outweigh every word
    settings = {"no_timestamps_token_id": IDS["notimestamps"], "prev_sot_token_id": IDS["startofprev"]}
    settings |= {"suppress_tokens": [3, 5, *range(END + 1, FIRST_TIMESTAMP)], "begin_suppress_tokens": [7, END]}
    if not english:
        settings["lang_to_id"] = {f"<|{code}|>": IDS[code] for code in ("en", "de", "fr")}
        settings["task_to_id"] = {task: IDS[task] for task in ("translate", "transcribe")}
    model.generation_config = transformers.GenerationConfig(
        **ids, **settings, is_multilingual=not english, max_initial_timestamp_index=5, max_length=64
    )
    return model


def write_whisper(folder, *, distilled=False, more_languages=(), **options):
    model = build_whisper(**options)
    if distilled:
        model.model.encoder = build_whisper().model.encoder
    model.save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    names = list(IDS)
    tokenizer.add_special_tokens([f"<|{name}|>" for name in (*names[:5], *more_languages, *names[5:])])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    return folder


def noise(seconds, seed=0):
    """Hiss and a chirp, which differ enough from seed to seed that a random model hears it."""
    random, times = np.random.default_rng(seed), np.arange(int(seconds * RATE)) / RATE
    chirp = np.sin(random.uniform(500, 9000) * times * (1 + np.sin(random.uniform(1, 9) * times)))
    return (0.3 * chirp + 10 ** random.uniform(-4, -1) * random.standard_normal(len(times))).astype(np.float32)


def hiss(seconds, decibels):
    return (10 ** (decibels / 20) * np.random.default_rng(0).standard_normal(int(seconds * RATE))).astype(np.float32)


def music(seconds):
    """Plucked chords, two a second."""
    times = np.arange(RATE // 2) / RATE
    pitches = 220 * 2 ** (np.random.default_rng(0).choice([0, 3, 5, 7, 10, 12], (2 * seconds, 3, 1)) / 12)
    notes = sum(np.sin(2 * np.pi * overtone * pitches * times) / overtone**2 for overtone in (1, 2, 3))
    return (0.07 * notes.sum(axis=1) * np.exp(-3 * times)).ravel().astype(np.float32)


def melody(seconds):
    """Four notes a second, whose start the detector takes for a word."""
    times = np.arange(RATE // 4) / RATE
    pitches = 220 * 2 ** (np.random.default_rng(1).choice([0, 2, 3, 5, 7, 10, 12], (4 * seconds, 1)) / 12)
    notes = sum(np.sin(2 * np.pi * overtone * pitches * times) / overtone for overtone in range(1, 6))
    return at_peak((notes * np.exp(-4 * times) * np.minimum(100 * times, 1)).ravel(), -10)


def drums(seconds):
    """A kick and a snare, twice a second."""
    times = np.arange(RATE // 4) / RATE
    beats = np.stack([np.sin(2 * np.pi * (50 * times - 3 * np.exp(-30 * times))), hiss(0.25, -6)])
    return at_peak(np.tile((beats * np.exp(-20 * times)).ravel(), 2 * seconds), -10)


def at_peak(samples, decibels):
    return (samples / np.abs(samples).max() * 10 ** (decibels / 20)).astype(np.float32)


def features(clips, num_bands=80):
    extractor = transformers.WhisperFeatureExtractor(feature_size=num_bands)
    return extractor(clips, sampling_rate=RATE, max_length=320 * ROWS, return_tensors="pt").input_features


def read_all(audio):
    return Clip(audio, "audio").peek(1 << 40)


@functools.cache
def speak(text, voice="en-us"):
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    return read_all(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))


def write_audio(path, samples, codec="pcm_s16le", rate=RATE, layout="mono", with_picture=False):
    import av  # `make gpu` runs without it

    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", rate=1, width=32, height=32) if with_picture else None
        if samples is not None:
            stream = container.add_stream(codec, rate=rate, layout=layout)
            channels = np.broadcast_to(samples, (len(av.AudioLayout(layout).channels), samples.shape[-1])).copy()
            frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
            frame.sample_rate, frame.pts = RATE, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
        if picture:
            frame = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))
            container.mux([*picture.encode(frame), *picture.encode(None)])
    return path

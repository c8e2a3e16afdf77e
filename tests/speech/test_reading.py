import io
import os
import threading

import av
import numpy as np
import pytest
import torch

from sametoken import SametokenError
from sametoken.speech.clip import Clip, as_clips
from tests.support.whisper import RATE, read_all, write_audio

TONE = (0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * RATE) / RATE)).astype(np.float32)
FORMATS = {
    "plain.wav": ("pcm_s16le", 16000, "mono"),
    "phone.wav": ("pcm_u8", 8000, "mono"),
    "surround.wav": ("pcm_s24le", 96000, "7.1"),
    "float.wav": ("pcm_f64le", 22050, "stereo"),
    "a.flac": ("flac", 44100, "stereo"),
    "a.mp3": ("mp3", 44100, "stereo"),
    "a.ogg": ("libopus", 48000, "mono"),
    "a.m4a": ("aac", 32000, "stereo"),
    "a.webm": ("libopus", 48000, "stereo"),
    "video.mp4": ("aac", 44100, "mono", True),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_tone_at_the_same_level(tmp_path, name):
    path = write_audio(tmp_path / name, TONE, *FORMATS[name])
    samples = read_all(path)
    assert abs(len(samples) - len(TONE)) < 0.1 * RATE
    spectrum = np.abs(np.fft.rfft(samples[RATE // 2 :][:RATE])) * 2 / RATE
    assert spectrum.argmax() == 440
    assert spectrum.max() == pytest.approx(0.5, rel=0.08)
    assert np.array_equal(read_all(io.BytesIO(path.read_bytes())), samples)


def test_a_wav_file_at_16_khz_gives_exactly_its_samples(tmp_path):
    whole = (TONE * 32768).round().astype(np.int16)
    assert np.array_equal(read_all(write_audio(tmp_path / "a.wav", whole / np.float32(32768))), read_all(whole))


def test_a_tag_that_is_not_utf8_is_no_obstacle(tmp_path):
    path = write_audio(tmp_path / "tagged.wav", TONE)
    expected, data = read_all(path), path.read_bytes()
    assert b"Lavf" in data  # the encoder's name, in a tag
    path.write_bytes(data.replace(b"Lavf", "Größ".encode("cp1252")))
    assert np.array_equal(read_all(path), expected)


def test_streams_joined_end_to_end_may_differ_in_rate(tmp_path):
    parts = [write_audio(tmp_path / f"{rate}.aac", TONE, "aac", rate).read_bytes() for rate in (44100, 22050)]
    assert len(read_all(io.BytesIO(b"".join(parts)))) == pytest.approx(2 * len(TONE), rel=0.08)


def test_tags_and_padding_within_an_mp3_lose_nothing(tmp_path):
    data = write_audio(tmp_path / "a.mp3", TONE, "mp3", 44100).read_bytes()
    clip = Clip(io.BytesIO(data + data + bytes(2000)), "audio")
    assert (len(clip.peek(9 * RATE)), clip.error) == (pytest.approx(2 * len(TONE), rel=0.05), None)


def test_a_file_that_is_cut_short_gives_what_is_there_and_an_error(tmp_path):
    data = write_audio(tmp_path / "a.flac", np.tile(TONE, 5), "flac").read_bytes()
    clip = Clip(io.BytesIO(data[: len(data) * 3 // 4]), "audio")
    assert 5 * RATE < len(clip.peek(30 * RATE)) < 8 * RATE
    assert "promises 10 s" in str(clip.error)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((name, "pcm_s16le") for name in ("a.wav", "a.w64", "a.caf", "a.avi")),
        *((name, "pcm_s16be") for name in ("a.aiff", "a.au")),
        *[("a.wav", "adpcm_ms"), ("a.mp3", "mp3"), ("a.webm", "libopus"), ("a.mka", "flac"), ("a.flv", "aac")],
    ],
)
def test_a_file_shorter_than_its_header_says_gives_an_error(tmp_path, name, codec):
    data = write_audio(tmp_path / name, np.tile(TONE, 5), codec).read_bytes()
    whole, half = (Clip(io.BytesIO(each), "audio") for each in (data, data[: len(data) // 2]))
    assert [len(each.peek(30 * RATE)) / RATE for each in (whole, half)] == pytest.approx([10, 5], abs=1.2)
    assert (whole.error, "cut short" in str(half.error)) == (None, True)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF, 2 * len(TONE) + 44], ids=hex)
def test_a_wav_file_whose_writer_did_not_know_its_length_is_whole(tmp_path, size):
    head, _, rest = write_audio(tmp_path / "a.wav", TONE).read_bytes().partition(b"data")
    clip = Clip(io.BytesIO(head + b"data" + size.to_bytes(4, "little") + rest[4:]), "audio")
    assert (len(clip.peek(9 * RATE)), clip.error) == (len(TONE), None)


def test_a_picture_may_outlast_the_sound(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        picture = container.add_stream("mpeg4", rate=1, width=32, height=32)
        sound = container.add_stream("pcm_f32le", rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(TONE[None], "flt", "mono")
        frame.sample_rate = RATE
        container.mux(sound.encode(frame))
        for _ in range(9):
            container.mux(picture.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
    clip = Clip(tmp_path / "a.mkv", "audio")
    assert (len(clip.peek(9 * RATE)), clip.error) == (len(TONE), None)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ((1, -1), 1),
        ((-0.6, 1), 1),
        ((0, 0, 0, 0, 1, -1), 1),
        ((1, 0), 0.5),
        ((1, 0.5), 0.75),
        ((0, 0, 1, 0, 0, 0), 1 / 6),
    ],
    ids=str,
)
def test_channels_are_averaged_unless_they_cancel(tmp_path, gains, expected):
    channels, layout = np.float32(gains)[:, None] * TONE, "stereo" if len(gains) == 2 else "5.1"
    samples = read_all(write_audio(tmp_path / "a.wav", channels, "pcm_f32le", layout=layout))
    assert np.abs(samples - expected * TONE).max() < 1e-6


def test_a_channel_is_chosen_only_where_they_cancel(tmp_path):
    channels = np.stack([np.tile(TONE, 3), np.concatenate([0 * TONE, -TONE, 0 * TONE])])
    samples = read_all(write_audio(tmp_path / "a.wav", channels, "pcm_f32le", layout="stereo"))
    assert np.array_equal(samples[: 4 * RATE], np.append(TONE / 2, TONE))
    assert np.array_equal(samples[5 * RATE :], TONE[RATE:] / 2)


def test_a_gap_in_the_timestamps_is_silence(tmp_path):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("pcm_f32le", rate=RATE, layout="mono")
        for start in (0, 5):
            frame = av.AudioFrame.from_ndarray(TONE[None], "flt", "mono")
            frame.sample_rate, frame.pts = RATE, start * RATE
            container.mux(stream.encode(frame))
    assert np.array_equal(read_all(tmp_path / "a.mkv"), np.concatenate([TONE, np.zeros(3 * RATE), TONE]))


def test_a_file_object_that_cannot_be_read_again_is_refused(tmp_path):
    file = io.BytesIO(write_audio(tmp_path / "a.wav", TONE).read_bytes())
    with pytest.raises(SametokenError, match="given twice"):
        as_clips([file, file])
    file.read()
    with pytest.raises(SametokenError, match="Rewind"):
        as_clips(file)


def test_a_pipe_is_read_once_although_its_index_comes_last(tmp_path):
    data = write_audio(tmp_path / "a.m4a", np.tile(TONE, 20), "aac").read_bytes()
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(data,)).start()
    assert np.array_equal(read_all(tmp_path / "pipe"), read_all(tmp_path / "a.m4a"))


def test_only_a_little_is_read_ahead(tmp_path):
    file = io.BytesIO(write_audio(tmp_path / "a.wav", np.tile(TONE, 300)).read_bytes())
    clip = Clip(file, "audio")
    assert len(clip.peek(30 * RATE)) == 30 * RATE
    assert file.tell() < len(file.getvalue()) / 5


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "directory"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("a letter, by mistake"), "not audio"),
        (lambda path: path.write_bytes(write_audio(path, TONE, "aac").read_bytes()[:2000]), "damaged"),
        (lambda path: write_audio(path, None, with_picture=True), "no audio track"),
        (lambda path: path.write_bytes(write_audio(path.with_suffix(".wav"), TONE).read_bytes()[:78]), "cut short"),
        (
            lambda path: path.write_bytes(write_audio(path.with_suffix(".wav"), TONE).read_bytes()[:74] + bytes(4)),
            "no sound",
        ),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, make, cause):
    make(tmp_path / "bad.mp4")
    with pytest.raises(SametokenError, match=rf"bad\.mp4: .*{cause}"):
        as_clips([TONE, tmp_path / "bad.mp4"])


def test_a_channel_that_a_file_or_an_array_lacks_is_refused(tmp_path):
    write_audio(tmp_path / "mono.wav", TONE)
    for audio in (tmp_path / "mono.wav", TONE):
        with pytest.raises(SametokenError, match=r"has 1 channel, .* no channel 1"):
            Clip(audio, "audio", channel=1)


def test_a_playlist_cannot_make_it_read_another_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "private.wav", TONE)
    with pytest.raises(SametokenError):
        read_all(io.BytesIO(b"ffconcat version 1.0\nfile private.wav\n"))


@pytest.mark.parametrize(
    ("audio", "cause"),
    [
        (np.zeros((2, 100)), "one channel"),
        (np.zeros(0), "no sound"),
        (np.full(100, np.nan), "NaN"),
        (32768 * TONE, "Full scale is 1"),
        (np.zeros(100, np.int32), "int16"),
        (b"RIFF", "must be a path"),
        (None, "must be a path"),
        (io.StringIO(), "as text"),
    ],
)
def test_a_bad_array_is_refused_by_its_number(audio, cause):
    with pytest.raises(SametokenError, match=f"audio 1: .*{cause}"):
        as_clips([TONE, audio])


@pytest.mark.parametrize("audio", [TONE, TONE.astype(np.float64), TONE.tolist(), torch.from_numpy(TONE)], ids=type)
def test_a_lone_array_is_a_batch_of_one(audio):
    (clip,) = as_clips(audio)
    assert np.array_equal(clip.peek(10 * RATE), TONE)

import json

import av
import pytest

from sametoken.models.loaded_model import LoadedModel
from tests.support.whisper import TranscriberWithoutVad, noise, write_audio


@pytest.fixture
def files(tmp_path):
    return [write_audio(tmp_path / f"{name}.wav", noise(3, seed)) for seed, name in enumerate("ab")]


def test_json_is_the_librarys_result_in_the_order_of_the_files(run, whisper, files):
    result = run(
        "transcribe",
        whisper(),
        *files,
        "--format",
        "json",
        "--draft",
        whisper(noise=0.05),
        "--language",
        "fr",
        "--no-vad",
    )
    with TranscriberWithoutVad(whisper()) as transcriber:
        expected = transcriber.transcribe(files, language="fr")
    records = [json.loads(line) for line in result.out.splitlines()]
    assert [(r["file"], r["language"], r["logprobs"]) for r in records] == [
        (str(file), "fr", each.logprobs) for file, each in zip(files, expected, strict=True)
    ]
    assert result.code == 0


@pytest.mark.parametrize("form", ["srt", "vtt"])
def test_a_player_reads_the_subtitles(run, whisper, files, tmp_path, form):
    assert run("transcribe", whisper(), files[0], "--no-vad", "--format", form, "-o", tmp_path / "out").code == 0
    with TranscriberWithoutVad(whisper()) as transcriber:
        segments = transcriber.transcribe(files[0])[0].segments
    with av.open(str(tmp_path / "out" / f"a.{form}")) as container:
        cues = [(packet.pts, packet.pts + packet.duration) for packet in container.demux() if packet.size]
    assert cues == [(round(1000 * each.start), round(1000 * each.end)) for each in segments] != []


def test_bad_files_are_named_and_the_others_are_written(run, whisper, files, tmp_path):
    (tmp_path / "a.mp3").write_text("not sound")
    result = run("transcribe", whisper(), tmp_path / "gone.wav", *files, tmp_path / "a.mp3", "-o", tmp_path / "out")
    assert result.code == 1
    assert all(text in result.err for text in ("gone.wav: it cannot be read", "a.mp3: it is not audio", "2 of 4 files"))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.wav.txt", "b.txt"]


def test_a_file_in_the_output_folder_is_replaced_only_with_overwrite(run, whisper, files, tmp_path, monkeypatch):
    corrected, command = (
        tmp_path / "b.srt",
        ("transcribe", whisper(), *files, "--no-vad", "--format", "srt", "-o", tmp_path),
    )
    corrected.write_text("corrected")
    with monkeypatch.context() as patch:
        patch.setattr(LoadedModel, "load", lambda *_: pytest.fail("the weights were read"))
        refused = run(*command)
    assert (refused.code, corrected.read_text(), (tmp_path / "a.srt").exists()) == (2, "corrected", False)
    assert "b.srt would be replaced. Pass --overwrite" in refused.err
    assert run(*command, "--overwrite").code == 0
    assert "-->" in corrected.read_text()


def test_a_file_that_appears_during_the_run_is_kept(run, whisper, files, tmp_path, monkeypatch):
    load, target = LoadedModel.load, tmp_path / "a.txt"
    monkeypatch.setattr(LoadedModel, "load", lambda *given: target.write_text("theirs") and load(*given))
    result = run("transcribe", whisper(), files[0], "-o", tmp_path)
    assert (result.code, target.read_text()) == (1, "theirs")


def test_standard_input_is_a_file_too(run, whisper, files):
    piped = run("transcribe", whisper(), "-", "--no-vad", stdin=files[0].read_bytes())
    assert piped.out == run("transcribe", whisper(), files[0], "--no-vad").out != ""


def test_what_cannot_work_is_refused_at_the_start(run, whisper, files, tmp_path):
    for flags, message in [
        (["--language", "xx"], "'xx' is unknown"),
        (["--format", "doc"], "--format must be"),
        (["--format", "srt"], "need --output-dir"),
        ([tmp_path / "other" / "a.wav", "-o", tmp_path], "would both be written"),
    ]:
        result = run("transcribe", whisper(), *files, *flags)
        assert (result.code, result.out) == (2, "")
        assert message in result.err

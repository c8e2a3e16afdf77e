"""Prompts, contexts and options that a model cannot take whole, and text that subtitles cannot."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from sametoken import SametokenError
from sametoken.models.loaded_model import LoadedModel
from sametoken.speech.subtitles import as_srt
from sametoken.speech.words import word_ranges
from tests.support.checkpoints import edit_json
from tests.support.whisper import TranscriberWithoutVad, noise, write_audio, write_whisper


def test_a_long_prompt_keeps_its_end(whisper):
    with TranscriberWithoutVad(whisper()) as transcriber:
        heard = [transcriber.transcribe(noise(1), prompt=each + "x" * 40) for each in ("a", "b")]
        assert heard[0] == heard[1] != transcriber.transcribe(noise(1), prompt="x" * 40 + "b")


def test_text_that_outgrows_the_context_is_reported(whisper):
    with TranscriberWithoutVad(whisper(), max_model_len=16) as transcriber:
        (heard,) = transcriber.transcribe(noise(1), timestamps=False, temperatures=0)
    assert len(heard.token_ids) == 12
    assert [(each.reason, each.start, each.end) for each in heard.notices if each.reason == "context"] == [
        ("context", 0, 1)
    ]


def test_turbo_refuses_to_translate_unless_a_fine_tune_says_so(tmp_path):
    write_whisper(tmp_path, encoder_layers=32, decoder_layers=4)
    with (
        TranscriberWithoutVad(tmp_path) as transcriber,
        pytest.raises(SametokenError, match="not trained to translate"),
    ):
        transcriber.transcribe(noise(1), task="translate")
    edit_json(tmp_path / "generation_config.json", task="translate", alignment_heads=[[4, 0]])
    with TranscriberWithoutVad(tmp_path) as transcriber:
        assert not transcriber.transcribe(noise(1), task="translate", temperatures=0)[0].error
        with pytest.raises(SametokenError, match=r"alignment_heads has \[4, 0\]"):
            transcriber.transcribe(noise(1), word_timestamps=True)


def test_an_unknown_language_is_refused_before_the_weights_load(whisper, run, tmp_path, monkeypatch):
    monkeypatch.setattr(LoadedModel, "load", lambda *_: pytest.fail("the weights were read"))
    result = run("transcribe", whisper(), write_audio(tmp_path / "a.wav", noise(1)), "--language", "xx")
    assert "'xx' is unknown" in result.err


def test_no_arrow_in_a_cue_reads_as_its_times(whisper):
    with TranscriberWithoutVad(whisper()) as transcriber:
        (heard,) = transcriber.transcribe(noise(1), timestamps=False, temperatures=0)
    assert as_srt(replace(heard, segments=[replace(heard.segments[0], text="a ---> b")])).count("-->") == 1


@pytest.mark.parametrize(
    ("language", "pieces", "words"),
    [
        ("en", [b" cold", b"-", b"hearted", b",", b" ", b"\xc3", b"\xa9", b" "], [" cold-hearted,", " é "]),
        ("zh", ["「".encode(), b"\xe4\xbd", b"\xa0", "好".encode(), "。".encode(), b"A", b"I"], ["「你", "好。", "AI"]),
    ],
)
def test_words_hold_whole_characters_and_their_punctuation(language, pieces, words):
    ranges = word_ranges([99, *range(len(pieces)), 99], 99, SimpleNamespace(bytes_of=pieces.__getitem__), language)
    assert [b"".join(pieces[each.start - 1 : each.stop - 1]).decode() for each in ranges] == words

"""Recordings as people have them, with hiss, music, two languages or odd channels, on the real whisper-tiny."""

import importlib.metadata
import itertools

import numpy as np
import pytest
import torch
import transformers

import sametoken.hf
from sametoken import SametokenError, Transcriber
from sametoken.speech import silero, window
from tests.support.engines import Script, record_spans, vary
from tests.support.whisper import RATE, TINY, at_peak, drums, hiss, melody, music, speak, write_audio

FOX = "The quick brown fox jumps over the lazy dog."
WEATHER = "Tomorrow the weather will be cold and it will rain in the north of the country."
ITALIAN = "Buongiorno, signore e signori. Oggi il tempo in Italia è molto bello."


@pytest.fixture(scope="module")
def tiny():
    with Transcriber(TINY) as transcriber:
        yield transcriber


@pytest.fixture(scope="module")
def oracle():
    return transformers.WhisperForConditionalGeneration.from_pretrained(TINY, dtype="float32")


def inputs(*clips):
    extractor = transformers.WhisperFeatureExtractor()
    return extractor(list(clips), sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)


def test_the_detector_gives_its_makers_probabilities():
    samples = np.concatenate([hiss(5, -40), speak(WEATHER)])[: 300 * silero.FRAME]
    detector, block = silero.VoiceDetector(), silero.BLOCK_FRAMES * silero.FRAME
    ours = detector.probabilities(samples[:block]) + detector.probabilities(samples[block:])
    model = torch.jit.load(importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit"))
    theirs = [model(frame, RATE).item() for frame in torch.tensor(samples).reshape(-1, silero.FRAME)]
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert max(ours[:150]) < 0.5 < np.median(ours[160:])


def test_hiss_and_music_get_no_words_and_cues_start_with_their_speech(tiny):
    parts = [hiss(22, -50), speak(WEATHER), music(20), speak(FOX), hiss(8, -40)]
    starts = np.cumsum([len(each) for each in parts]) / RATE
    spliced, *empty = tiny.transcribe([np.concatenate(parts), hiss(8, -40), music(20)])
    assert [(each.text, each.notices) for each in empty] == [("", ())] * 2
    assert [each.start for each in spliced.segments] == pytest.approx([starts[0], starts[2]], abs=0.5)
    assert [each.end for each in spliced.segments] == pytest.approx([starts[1], starts[3]], abs=0.7)
    assert [each.text.split()[:2] for each in spliced.segments] == [each.split()[:2] for each in (WEATHER, FOX)]
    assert (spliced.duration, spliced.notices) == (starts[-1], ())


def test_music_tones_and_noise_get_no_words(tiny):
    tone = np.sin(2 * np.pi * 440 * np.arange(9 * RATE) / RATE)
    sounds = [melody(9), music(9), drums(9), at_peak(tone, -10), hiss(9, -20), at_peak(melody(9), -70), hiss(9, -90)]
    assert [(each.text, each.notices) for each in tiny.transcribe(sounds)] == [("", ())] * len(sounds)


def test_speech_after_quiet_music_starts_on_time(tiny):
    for heard in tiny.transcribe([np.append(at_peak(each(9), -30), speak(WEATHER)) for each in (music, melody)]):
        assert (heard.text.split()[0], heard.segments[0].start) == ("Tomorrow", pytest.approx(9, abs=0.4))


def test_speech_under_music_is_kept(tiny):
    samples = music(20)
    samples[12 * RATE :][: len(speak(WEATHER))] += at_peak(speak(WEATHER), -10)
    (heard,) = tiny.transcribe(samples)
    assert ("weather" in heard.text, heard.segments[0].start) == (True, pytest.approx(12, abs=0.6))


def test_the_model_judges_what_the_detector_is_unsure_of(tiny, monkeypatch):
    monkeypatch.setattr(silero.VoiceDetector, "probabilities", lambda _, block: [0.2] * len(block[:: silero.FRAME]))
    spoken, played = tiny.transcribe([speak(WEATHER), melody(5)], vad=True)
    assert ("weather" in spoken.text, spoken.notices, played.text, played.notices) == (True, (), "", ())
    monkeypatch.setattr(tiny._engine._model.vocabulary, "no_speech", 0)  # as in a model that never predicts it
    (unjudged,) = tiny.transcribe(speak(WEATHER))
    assert (unjudged.text, [each.reason for each in unjudged.notices]) == ("", ["no_text"])


def test_a_long_stretch_of_music_gets_no_words_though_the_detector_is_unsure_of_it(tiny, monkeypatch):
    monkeypatch.setattr(silero.VoiceDetector, "probabilities", lambda _, block: [0.2] * len(block[:: silero.FRAME]))
    (heard,) = tiny.transcribe(music(20))
    assert (heard.text, heard.notices) == ("", ())


def test_speech_of_which_the_detector_gets_only_a_glimpse_is_kept(tiny, monkeypatch):
    def probabilities(_, block):
        return [0.4 if next(numbers) - 4 * RATE // silero.FRAME in range(4) else 0 for _ in block[:: silero.FRAME]]

    monkeypatch.setattr(silero.VoiceDetector, "probabilities", probabilities)
    samples, numbers = hiss(12, -25), itertools.count()
    samples[4 * RATE :][: len(speak(WEATHER))] += at_peak(speak(WEATHER), -4)
    (heard,) = tiny.transcribe(samples)
    assert ("weather" in heard.text, heard.notices) == (True, ())
    assert heard.segments[0].start == pytest.approx(4, abs=0.6)
    numbers = itertools.count()
    (played,) = tiny.transcribe(music(20))
    assert (played.text, played.notices) == ("", ())


def test_one_long_recording_fills_a_batch_and_its_transcript_stays_the_same(whisper):
    samples, options = np.tile(speak(WEATHER), 2), {"vad": True, "word_timestamps": True, "temperatures": 0}
    with Transcriber(whisper(), draft=None) as batched, vary(batched, max_num_seqs=1) as single:
        passes = record_spans(batched)
        assert batched.transcribe(samples, **options) == single.transcribe(samples, **options)
    assert max(len({tuple(span.encoder_pages) for span in spans}) for spans in passes) == 8


@pytest.mark.parametrize("num_beams", [1, 2])
def test_word_times_are_transformers(tiny, oracle, num_beams):
    samples = np.concatenate([speak(FOX), speak(WEATHER)])
    (heard,) = tiny.transcribe(
        samples, language="en", word_timestamps=True, timestamps=False, num_beams=num_beams, vad=False
    )
    (segment,) = heard.segments
    options = {"language": "en", "return_token_timestamps": True, "num_beams": num_beams}
    output = oracle.generate(**inputs(samples), **options, force_unique_generate_call=True)
    ids, times = output["sequences"][0, 4:-1].tolist(), output["token_timestamps"][0, 3:-1].tolist()
    assert heard.token_ids == ids
    firsts = [at for at, token in enumerate(ids) if tiny._engine.text.tokenizer.decode([token]).startswith(" ")]
    assert [word.start for word in segment.words] == pytest.approx([times[at] for at in firsts], abs=0.021)
    assert [word.end for word in segment.words] == pytest.approx([times[at] for at in (*firsts[1:], -1)], abs=0.021)
    assert "".join(word.word for word in segment.words) == f" {segment.text}"
    assert segment.words[0].probability == pytest.approx(np.exp(heard.logprobs[: firsts[1]]).mean())


def test_the_drop_in_gives_a_row_the_same_times_beside_a_longer_one(oracle):
    options = {"language": "en", "return_token_timestamps": True}
    together = sametoken.hf.generate(oracle, **inputs(speak(FOX), speak(WEATHER)), **options)["token_timestamps"][0]
    (alone,) = sametoken.hf.generate(oracle, **inputs(speak(FOX)), **options)["token_timestamps"]
    assert together[: len(alone)].tolist() == alone.tolist()
    assert alone.tolist() == pytest.approx(oracle.generate(**inputs(speak(FOX)), **options)["token_timestamps"][0])


@pytest.mark.parametrize("vad", [True, False])
def test_a_change_of_language_between_windows_is_followed_unless_the_language_is_fixed(tiny, vad):
    samples = np.concatenate([speak(WEATHER), np.zeros(30 * RATE - len(speak(WEATHER))), speak(ITALIAN, "it")])
    for options in ({}, {"multilingual": True}):
        (heard,) = tiny.transcribe(samples, vad=vad, temperatures=0, **options)
        assert (heard.language, heard.segments[-1].language, heard.notices) == ("en", "it", ())
    (fixed,) = tiny.transcribe(samples, vad=False, temperatures=0, multilingual=False)
    assert any("seems to be Italian" in each.message and each.end > 35 for each in fixed.notices)


@pytest.mark.parametrize("vad", [True, False])
def test_a_change_of_language_within_a_window_is_found(tiny, vad):
    (heard,) = tiny.transcribe(np.append(speak(WEATHER), speak(ITALIAN, "it")), vad=vad, temperatures=0)
    italian = [each for each in heard.segments if each.language == "it"]
    assert (heard.language, "weather" in heard.segments[0].text) == ("en", True)
    assert italian[0].start == pytest.approx(len(speak(WEATHER)) / RATE, abs=0.5)
    assert heard.segments[-len(italian) :] == italian


def test_a_search_for_a_change_gives_the_same_transcript_at_any_batch_size(tiny):
    samples = np.concatenate([speak(WEATHER), speak(ITALIAN, "it"), hiss(3, -80), melody(4), hiss(3, -80), speak(FOX)])
    with vary(tiny, max_num_seqs=1) as single:
        (batched,), (alone,) = (each.transcribe(samples, temperatures=0) for each in (tiny, single))
    assert (batched, batched.notices) == (alone, alone.notices)
    assert [each.language for each in batched.segments] == [each.language for each in alone.segments]
    assert {each.language for each in alone.segments} == {"en", "it"}


def test_pauses_in_one_language_cost_no_further_window(tiny):
    with vary(tiny) as fresh:
        passes = record_spans(fresh)
        fresh.transcribe(np.concatenate([speak(WEATHER), hiss(3, -60), speak(FOX)]), temperatures=0)
    assert len({tuple(span.encoder_pages) for spans in passes for span in spans}) == 1


@pytest.mark.parametrize("vad", [True, False])
def test_channels_that_cancel_and_faint_speech_get_their_words(tiny, tmp_path, vad):
    path = write_audio(tmp_path / "a.wav", np.stack([speak(WEATHER), -speak(WEATHER)]), layout="stereo")
    faint = at_peak(speak(WEATHER), -76)
    opposed, fine, coarse = tiny.transcribe([path, faint, np.rint(faint * 32768).astype(np.int16)], vad=vad)
    assert [opposed] == tiny.transcribe(path, channel=0, vad=vad)
    assert [("weather" in each.text, each.notices) for each in (opposed, fine)] == [(True, ())] * 2
    assert len(coarse.text.split()) > 8  # five steps of 16 bits leave too little for this model to get them right
    with pytest.raises(SametokenError, match="2 channels"):
        tiny.transcribe(path, channel=2)


def test_faint_speech_stays_as_it_is_without_amplify(tiny):
    assert tiny.transcribe(at_peak(speak(WEATHER), -76), amplify=False)[0].text == ""


@pytest.mark.parametrize("vad", [True, False])
def test_a_faint_voice_between_loud_ones_gets_its_words(tiny, vad):
    samples = np.concatenate([speak(FOX), hiss(1, -90), at_peak(speak(WEATHER), -66), hiss(1, -90), speak(FOX)])
    assert "north of the country" in tiny.transcribe(samples, vad=vad)[0].text


@pytest.mark.parametrize("passes_over", ["within a segment", "after a segment"])
def test_speech_that_the_model_passes_over_is_reported_or_heard_again(tiny, monkeypatch, passes_over):
    def scripted(vocabulary, **rules):
        said = tiny._engine.text.tokenizer.encode(f" {FOX}", add_special_tokens=False)
        end = 150 if passes_over == "after a segment" else 700
        script = Script([vocabulary.first_timestamp, *said, vocabulary.first_timestamp + end, vocabulary.end])
        seen.append(script)
        return script if len(seen) == 1 else processor(vocabulary, **rules)

    samples, processor = np.concatenate([speak(FOX), speak(WEATHER), speak(WEATHER)]), window.TimestampLogitsProcessor
    monkeypatch.setattr(window, "TimestampLogitsProcessor", scripted)
    seen = []
    (heard,) = tiny.transcribe(samples, language="en", temperatures=0, vad=False)
    assert any(each.reason == "no_text" and each.start < 7 < each.end for each in heard.notices)
    seen.clear()
    (heard,) = tiny.transcribe(samples, vad=True, temperatures=0)
    assert ("weather" in heard.text, heard.notices) == (True, ())


def test_the_command_splits_cues_at_word_times(tiny, run, tmp_path):
    path = write_audio(tmp_path / "a.wav", speak(WEATHER))
    (heard,) = tiny.transcribe(path, vad=True, word_timestamps=True)
    flags = ("--format", "srt", "--max-line-width", 20, "--max-line-count", 2)
    cues = [each.splitlines()[1:] for each in run("transcribe", TINY, path, *flags).out.strip().split("\n\n")]
    assert len(cues) > 1
    assert all(len(lines) <= 2 and max(map(len, lines)) <= 20 for _, *lines in cues)
    assert " ".join(line for _, *lines in cues for line in lines) == heard.text
    word = heard.segments[0].words[len(" ".join(cues[0][1:]).split())]
    assert cues[1][0].startswith(f"00:00:{word.start:06.3f}".replace(".", ","))

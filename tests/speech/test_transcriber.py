import collections
import itertools
import re
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from sametoken import LLM, SametokenError, Transcriber
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.engine.encoder_runner import AudioEncoderRunner
from sametoken.models.families.whisper import WhisperEncoder
from sametoken.speech.languages import NAMES
from sametoken.speech.log_mel import LogMel
from tests.support.engines import assert_idle, record_spans, vary
from tests.support.whisper import END, IDS, RATE, TINY, TranscriberWithoutVad, build_whisper, features, noise, speak

FOX = "The quick brown fox jumps over the lazy dog."
WEATHER = "Tomorrow the weather will be cold and it will rain in the north of the country."
GERMAN = "Guten Morgen, meine Damen und Herren. Heute ist das Wetter in Deutschland sehr schön."


def words(text):
    return re.findall(r"\w+", text.lower())


@pytest.fixture
def reads(monkeypatch):
    """How often each encoder runner has run on each input."""
    counts, read = collections.Counter(), AudioEncoderRunner.run

    def counting(runner, inputs):
        counts.update((runner, window) for window, _ in inputs)
        read(runner, inputs)

    monkeypatch.setattr(AudioEncoderRunner, "run", counting)
    return counts


@pytest.mark.parametrize("num_bands", [80, 128])
def test_features_are_transformers(num_bands):
    backend, extractor = CpuBackend(1), transformers.WhisperFeatureExtractor(feature_size=num_bands)
    log_mel = LogMel(3000, num_bands).compile(backend)
    for samples in (speak(FOX), noise(30), noise(0.005)):
        assert np.abs(log_mel(samples).T - extractor(samples, sampling_rate=RATE).input_features[0]).max() < 5e-4


@pytest.mark.parametrize("english", [False, True])
def test_a_random_model_agrees_with_transformers(whisper, english):
    oracle, clips = build_whisper(english=english), [noise(1.2, 1), noise(0.5, 2)]
    with TranscriberWithoutVad(whisper(english=english)) as transcriber:
        transcripts = transcriber.transcribe(clips, timestamps=False, temperatures=0, task="transcribe")
    for each, row in zip(transcripts, features(clips, 128 if english else 80), strict=True):
        start = [IDS["startoftranscript"], *(() if english else (IDS[each.language], IDS["transcribe"]))]
        with torch.no_grad():
            ids = torch.tensor([[*start, IDS["notimestamps"], *each.token_ids]])
            logits = oracle(row[None], decoder_input_ids=ids).logits[0]
        assert english or logits[0, IDS["en"] : IDS["fr"] + 1].argmax() + IDS["en"] == start[1]
        rows = logits[len(start) : -1].log_softmax(-1)
        assert (rows[range(len(rows)), each.token_ids] - torch.tensor(each.logprobs)).abs().max() < 2e-3
        rows[:, [3, 5]] = rows[0, 7] = -torch.inf
        assert rows[:, :END].argmax(-1).tolist() == each.token_ids


@pytest.mark.parametrize("timestamps", [False, True])
def test_a_real_model_gives_transformers_tokens(tiny, timestamps):
    clips, processor = [speak(FOX), speak(WEATHER)], transformers.WhisperProcessor.from_pretrained(TINY)
    oracle = transformers.WhisperForConditionalGeneration.from_pretrained(TINY)
    inputs = processor(clips, sampling_rate=RATE, return_tensors="pt")
    expected = oracle.generate(**inputs, language="en", return_timestamps=timestamps).tolist()
    transcripts = tiny.transcribe(clips, language="English", timestamps=timestamps, temperatures=0, vad=False)
    assert [each.token_ids for each in transcripts] == [[token for token in row if token != 50257] for row in expected]
    assert {"weather", "cold", "country"} <= set(words(transcripts[1].text))


def test_rows_that_accept_different_numbers_of_drafts_equal_their_runs_alone_under_one_long_prompt(whisper):
    clips = [noise(1.2, seed) for seed in range(4)]
    options = {"prompt": "a prompt of over one page", "language": "de", "timestamps": False, "temperatures": 0}
    with TranscriberWithoutVad(whisper(), draft=whisper(noise=0.05), draft_tokens=4) as drafted:
        passes, together = record_spans(drafted), drafted.transcribe(clips, **options)
        with vary(drafted, drafts=(), prefix_cache=False) as plain:
            assert together == [plain.transcribe(clip, **options)[0] for clip in clips]
    assert max(map(len, passes)) >= 3
    assert len({each.stats.accepted for each in together}) > 1
    assert len({tuple(each.logprobs) for each in together}) == 4


def test_two_languages_in_one_batch_are_detected_for_each_clip(tiny):
    english, german = tiny.transcribe([speak(WEATHER), speak(GERMAN, "de")], temperatures=0)
    assert (english.language, german.language) == ("en", "de")
    assert {"und", "ist"} & set(words(german.text))
    (translated,) = tiny.transcribe(speak(GERMAN, "de"), task="translate", temperatures=0)
    assert translated.language == "de"
    assert {"and", "is", "the"} & set(words(translated.text))


@pytest.mark.parametrize("vad", [False, True])
def test_timestamps_in_a_minute_of_audio_are_absolute_and_never_go_back(tiny, vad):
    things = ("window", "garden", "teacher", "river", "kitchen", "morning", "doctor", "picture", "letter", "station")
    sentences = [speak(f"This is sentence number {n}, and it is about the {x}.") for n, x in enumerate(things, 1)]
    audio = np.concatenate([np.pad(each, (0, 6 * RATE - len(each))) for each in sentences])
    (transcript,) = tiny.transcribe(audio, language="en", vad=vad)
    times = [time for segment in transcript.segments for time in (segment.start, segment.end)]
    assert times == sorted(times)
    assert 54 < times[-1] <= transcript.duration == 60
    found = [(n, s) for n, thing in enumerate(things) for s in transcript.segments if thing in words(s.text)]
    assert len(found) >= 7
    assert all(segment.start < 6 * n + 5 and segment.end > 6 * n for n, segment in found)
    assert transcript.token_ids == [token for segment in transcript.segments for token in segment.token_ids]


@pytest.mark.parametrize("vad", [False, True])
def test_silence_gives_no_text_and_is_skipped(tiny, reads, vad):
    (silence,) = tiny.transcribe(np.zeros(70 * RATE), vad=vad)
    assert (silence.text, silence.segments, silence.language, silence.duration, reads) == ("", [], None, 70, {})
    hiss, late = tiny.transcribe(
        [np.random.default_rng(0).normal(0, 1e-3, 5 * RATE), np.pad(speak(FOX), (59 * RATE, 0))], vad=vad
    )
    assert hiss.text == ""
    assert (late.language, late.segments[0].start) == ("en", pytest.approx(59, abs=1))


def test_words_at_the_end_of_a_window_of_noise_are_kept(tiny):
    hiss = np.random.default_rng(0).normal(0, 3e-3, 57 * RATE // 2)
    assert "tomorrow" in words(tiny.transcribe(np.append(hiss, speak(WEATHER)), language="en", vad=False)[0].text)


def test_a_window_is_encoded_once_for_its_language_and_all_its_fallbacks(whisper, reads):
    with TranscriberWithoutVad(whisper(), draft=whisper(noise=0.05), draft_tokens=2, prefix_cache=False) as transcriber:
        first, again, other = (transcriber.transcribe([noise(3), noise(2, 1)], seed=seed) for seed in (0, 0, 1))
        assert_idle(transcriber)
    assert set(reads.values()) == {1}
    assert any(segment.temperature for segment in first[0].segments)
    assert first == again != other


def test_the_cache_does_not_grow_with_the_length_of_the_audio(whisper):
    def pages_used(seconds):
        with TranscriberWithoutVad(whisper()) as transcriber:
            transcriber.transcribe(noise(seconds), temperatures=0, timestamps=False)
            return transcriber._engine.client.call(lambda core: core.runner.cache.pools[0]._num_touched)

    assert pages_used(60) <= pages_used(6) + 2


@pytest.mark.parametrize(("draft", "num_encoders"), [({"distilled": True}, 1), ("self", 1), ({}, 2)], ids=str)
def test_an_encoder_that_a_draft_shares_runs_once(whisper, draft, num_encoders, monkeypatch):
    monkeypatch.setattr("sametoken.runtime.loading.rehearse", lambda *_: None)  # it traces an encoder that never runs
    draft = draft if draft == "self" else whisper(noise=0.05, decoder_layers=1, **draft)
    with mock.patch.object(WhisperEncoder, "forward", autospec=True, side_effect=WhisperEncoder.forward) as recorded:
        transcriber = TranscriberWithoutVad(whisper(), draft=draft, draft_tokens=3)
    with transcriber:
        assert transcriber.transcribe(noise(3), timestamps=False)[0].stats.accepted
    assert recorded.call_count == num_encoders


def test_the_controller_counts_a_drafts_encoder(whisper, monkeypatch, reads):
    monkeypatch.setattr(AudioEncoderRunner, "seconds_per_row", 60.0)
    with TranscriberWithoutVad(whisper(), draft=whisper(noise=0.05)) as transcriber:
        transcriber.transcribe(noise(1.2), temperatures=0, timestamps=False)
        drafter = transcriber._engine.client.call(lambda core: core.proposer.drafters[0])
        costs, catch_up = [], drafter.catch_up_seconds
        monkeypatch.setattr(drafter, "catch_up_seconds", lambda each: costs.append(catch_up(each)) or costs[-1])
        transcriber.transcribe(noise(1.2, 1), temperatures=0, timestamps=False)
    assert min(costs) >= 60
    assert drafter.runner.encoder not in {reader for reader, _ in reads}


def test_earlier_text_follows_the_prompt_when_asked_for(whisper):
    def prompts(**options):
        with TranscriberWithoutVad(whisper(), draft=None, prefix_cache=False) as transcriber:
            passes = record_spans(transcriber)
            (heard,) = transcriber.transcribe(noise(2.4), prompt="ab", temperatures=0, timestamps=False, **options)
        starts = [list(span.token_ids) for span in itertools.chain(*passes) if len(span.token_ids) > 1]
        return heard, [each[1:-4] for each in starts]

    _, (first, second) = prompts()
    assert first == second == [220, 64, 65]
    heard, (first, second) = prompts(condition_on_previous_text=True)
    assert second == first + heard.segments[0].token_ids[-28:]


def test_damage_further_on_ends_that_transcript_alone(whisper):
    with TranscriberWithoutVad(whisper()) as transcriber:
        broken, whole = transcriber.transcribe([np.append(noise(11), np.nan), noise(1)], temperatures=0)
        assert [whole] == transcriber.transcribe(noise(1), temperatures=0)
        assert_idle(transcriber)
    assert re.fullmatch(r"audio 0: .*NaN.*after 10 s", broken.error)
    assert broken.segments


def test_an_interrupted_call_frees_its_pages(whisper):
    with TranscriberWithoutVad(whisper()) as transcriber:
        with (
            mock.patch("sametoken.speech.clip.Clip.advance", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            transcriber.transcribe([noise(3, seed) for seed in range(4)])
        assert_idle(transcriber)


def test_threads_share_one_transcriber(whisper):
    results = {}
    with TranscriberWithoutVad(whisper()) as transcriber:
        threads = [
            threading.Thread(target=lambda n=n: results.update({n: transcriber.transcribe(noise(2, n))[0]}))
            for n in range(4)
        ]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        assert [results[n] for n in range(4)] == transcriber.transcribe([noise(2, n) for n in range(4)])


@pytest.mark.parametrize(
    ("english", "options", "message"),
    [
        (False, {"language": "klingon"}, "'klingon' is unknown.*de, en, fr"),
        (True, {"language": "de"}, "unknown.*has: en$"),
        (True, {"task": "translate"}, "only English"),
        (False, {"task": "sing"}, "task must be"),
        (False, {"multilingual": True, "language": "de"}, "give no language"),
        (True, {"multilingual": True}, "more than English"),
        (False, {"channel": -1}, "channel must be"),
        (False, {"prompt": "<|de|>"}, "control tokens"),
        (False, {"temperatures": []}, "empty"),
        (False, {"temperatures": [0, -1]}, "temperature"),
    ],
)
def test_a_bad_argument_is_refused_before_any_file_is_read(whisper, english, options, message):
    with TranscriberWithoutVad(whisper(english=english)) as transcriber, pytest.raises(SametokenError, match=message):
        transcriber.transcribe("missing.wav", **options)


def test_a_model_or_draft_of_the_wrong_kind_is_refused(whisper, checkpoint):
    for load, message in [
        (lambda: LLM(whisper()), "Use Transcriber"),
        (lambda: Transcriber(checkpoint()), "text model"),
        (lambda: LLM(checkpoint(), draft=whisper()), "target reads text alone"),
        (lambda: Transcriber(whisper(), draft=checkpoint()), "it reads text alone"),
        (lambda: Transcriber(whisper(), draft=whisper(english=True)), "128 mel bands"),
        (lambda: Transcriber(whisper(), draft=whisper(more_languages=("yue",))), "vocabularies differ"),
        (lambda: Transcriber(whisper(), cache_tokens=100), "one window needs a cache of 128"),
    ]:
        with pytest.raises(SametokenError, match=message):
            load()


def test_languages_have_the_names_that_transformers_gives_them():
    assert NAMES == LANGUAGES

"""A Whisper checkpoint's own settings."""

import shutil

import pytest
import transformers

from sametoken import SametokenError
from tests.support.checkpoints import edit_json
from tests.support.whisper import END, IDS, TranscriberWithoutVad, features, noise

STOCK = [[1, IDS["en"]], [2, IDS["transcribe"]], [3, IDS["notimestamps"]]]


@pytest.fixture
def tuned(whisper, tmp_path):
    """A copy of the tiny model, with these settings."""

    def make(file="generation_config.json", **settings):
        folder = shutil.copytree(whisper(), tmp_path / str(len(list(tmp_path.iterdir()))))
        edit_json(folder / file, **settings)
        return folder

    return make


def heard(folder, generation_config=True, **arguments):
    """The fingerprint and a transcript."""
    with TranscriberWithoutVad(folder, threads=1, generation_config=generation_config) as transcriber:
        return transcriber.fingerprint, transcriber.transcribe(noise(2.4), **{"temperatures": (0, 0.3)} | arguments)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3, "length_penalty": 0.5},
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2},
        {"max_new_tokens": 9},
        {"max_length": 21},
        {"language": "french", "task": "translate"},
        {"forced_decoder_ids": [[1, IDS["de"]], [2, IDS["translate"]]]},
    ],
    ids=str,
)
def test_the_tokens_are_transformers(whisper, tuned, settings):
    def tokens(folder):
        with TranscriberWithoutVad(folder, threads=1) as transcriber:
            return transcriber.transcribe(noise(1.2), timestamps=False, temperatures=0)[0].token_ids

    folder = tuned(**{"task": None if "forced_decoder_ids" in settings else "transcribe"} | settings)
    oracle = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    oracle.generation_config.suppress_tokens += list(range(IDS["notimestamps"], oracle.config.vocab_size))
    (expected,) = oracle.generate(features([noise(1.2)])).tolist()
    assert tokens(folder) == [token for token in expected if token != END] != tokens(whisper())


@pytest.mark.parametrize(
    ("settings", "arguments", "neutral"),
    [
        (
            {"language": "<|fr|>", "task": "translate"},
            {"language": "fr", "task": "translate"},
            {"language": "en", "task": "transcribe"},
        ),
        ({"num_beams": 2}, {"num_beams": 2}, {"num_beams": 1}),
        (
            {"condition_on_prev_tokens": True},
            {"condition_on_previous_text": True},
            {"condition_on_previous_text": False},
        ),
    ],
    ids=str,
)
def test_a_setting_acts_as_its_argument_unless_that_is_given_or_settings_are_off(
    whisper, tuned, settings, arguments, neutral
):
    folder, plain = tuned(**settings), heard(whisper())
    fingerprint, transcripts = heard(folder)
    assert (fingerprint != plain[0], transcripts != plain[1]) == (True, True)
    assert transcripts == heard(whisper(), **arguments)[1]
    assert heard(folder, **neutral)[1] == heard(whisper(), **neutral)[1]
    assert heard(folder, generation_config=False) == plain


def test_the_thresholds_decide_fallbacks_and_silence(tuned):
    def temperatures(**settings):
        return {
            each.temperature for each in heard(tuned(**settings), temperatures=(3, 0), timestamps=False)[1][0].segments
        }

    assert 0 in temperatures(logprob_threshold=0)
    assert temperatures(logprob_threshold=-100) == {3}
    assert temperatures(no_speech_threshold=0) == set()


def test_what_openais_checkpoints_have_changes_nothing(whisper, tuned):
    folder = tuned("config.json", forced_decoder_ids=STOCK, median_filter_width=7)
    assert heard(folder) == heard(whisper())
    edit_json(folder / "generation_config.json", forced_decoder_ids=[[1, None], STOCK[1]], return_timestamps=False)
    assert heard(folder) == heard(whisper())


def test_a_language_that_only_the_models_config_forces_counts(whisper, tuned):
    folder = tuned("config.json", forced_decoder_ids=[[1, IDS["de"]], [2, IDS["translate"]]])
    assert heard(folder)[1] == heard(whisper(), language="de", task="translate")[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"language": "klingon"},
        {"task": "sing"},
        {"forced_decoder_ids": [[1, IDS["de"]], [2, 65]]},
        {"compression_ratio_threshold": 1.1},
        {"logprob_threshold": "low"},
        {"stop_strings": ["."]},
        {"sequence_bias": [[[65], 2.0]]},
        {"typical_p": 0.5},
    ],
    ids=str,
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(whisper, tuned, settings):
    with pytest.raises(SametokenError, match=f"{next(iter(settings))}=.*generation_config=False"):
        heard(tuned(**settings))
    assert heard(tuned(**settings), generation_config=False) == heard(whisper())


def test_all_that_decides_word_times_is_in_the_fingerprint(whisper, tuned):
    folders = [whisper(), *(tuned(alignment_heads=[[1, head]]) for head in (0, 1)), tuned(median_filter_width=3)]
    assert len({heard(folder, generation_config=False)[0] for folder in folders}) == len(folders)

"""The same model, settings and token ids give the bits that they gave in each release."""

import shutil

import pytest

from sametoken import LLM
from tests.released import observations as first
from tests.released import observations_e380c1d as second

FIRST, SECOND = first.recorded("outputs.json"), second.recorded("outputs.json")


def digests(observed):
    """Each observation is a fingerprint and a digest of outputs. Fingerprints have had another form since."""
    return {setting: digest for setting, (_, digest) in observed.items()}


@pytest.mark.parametrize("name", FIRST)
def test_a_tiny_model_gives_the_bits_of_d9a106c_under_each_numeric_setting(checkpoint, whisper, name):
    is_speech = name in first.WHISPERS
    model = whisper(**first.WHISPERS[name]) if is_speech else checkpoint(name)
    observe = first.speech_outputs if is_speech else first.text_outputs
    observed = {setting: observe(model, **first.SETTINGS[setting]) for setting in FIRST[name]}
    assert digests(observed) == digests(FIRST[name])


@pytest.mark.parametrize("case", [case for case in SECOND if case != "whisper"])
def test_a_tiny_model_or_file_gives_the_bits_of_e380c1d(checkpoint, tmp_path, case):
    model = second.model_of(case, tmp_path, checkpoint)
    observed = {each: second.text_outputs(model, **second.SETTINGS[each]) for each in SECOND[case]}
    assert digests(observed) == digests(SECOND[case])


def test_word_times_and_beams_for_speech_give_the_bits_of_e380c1d(whisper):
    for setting, expected in SECOND["whisper"].items():
        assert second.speech_outputs(whisper(), first.SPEECH_DEFAULTS, **second.SETTINGS[setting])[1] == expected[1]


@pytest.mark.parametrize("name", second.MANIFEST_OPTIONS)
def test_a_manifest_of_e380c1d_rebuilds_an_engine_that_gives_its_outputs(checkpoint, tmp_path, monkeypatch, name):
    stored = second.recorded("manifests.json")[name]
    shutil.copytree(checkpoint("llama"), tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    with LLM.from_manifest(stored["manifest"]) as llm:
        assert second.chat_outputs(llm) == stored["outputs"]
    with pytest.raises(ValueError, match="differs in: weights"):
        LLM.from_manifest(stored["manifest"], model=checkpoint("llama", seed=1))

"""A GGUF file's sampling settings, under transformers' names."""

import gguf
import pytest

from sametoken.loader.gguf.checkpoint import GgufCheckpoint
from sametoken.loader.gguf.container import GgufFile

DEFAULT_SEQUENCE = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"


@pytest.fixture
def settings(tmp_path):
    def write_and_read(suppress_tokens=None, **keys):
        writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
        writer.add_context_length(512)
        writer.add_tokenizer_model("gpt2")
        writer.add_token_list(list("abcd"))
        if suppress_tokens:
            writer.add_array("tokenizer.ggml.suppress_tokens", suppress_tokens)
        for key, value in keys.items():
            writer.add_key_value(f"general.sampling.{key}", value, gguf.GGUFValueType.get_type(value))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        checkpoint = GgufCheckpoint.__new__(GgufCheckpoint)  # the file has no tensors
        checkpoint._file = GgufFile(path)
        values = checkpoint.read_json("generation_config.json").values
        return {key: value for key, value in values.items() if key != "eos_token_id"}

    return write_and_read


def test_settings_get_transformers_names_and_the_decimals_that_were_meant(settings):
    assert settings(temp=0.6, top_k=20, top_p=0.95, min_p=0.05, penalty_repeat=1.1, suppress_tokens=[3, -1, 9, 1]) == {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 0.95,
        "min_p": 0.05,
        "repetition_penalty": 1.1,
        "suppress_tokens": [3, 1],
    }
    assert settings(temp=-1.0, top_k=-1) == {"temperature": 0, "top_k": 0}
    assert settings() == {}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1}, {}),
        ({"xtc_probability": 0.0, "xtc_threshold": 0.1}, {}),
        ({"xtc_probability": 0.5, "xtc_threshold": 0.6}, {}),
        ({"xtc_probability": 0.5, "sequence": "temperature"}, {}),
        ({"penalty_last_n": 64}, {}),
        ({"penalty_last_n": 0, "penalty_repeat": 1.1}, {}),
        ({"penalty_last_n": -1, "penalty_repeat": 1.1}, {"repetition_penalty": 1.1}),
        ({"penalty_last_n": 512, "penalty_repeat": 1.1}, {"repetition_penalty": 1.1}),
        ({"sequence": DEFAULT_SEQUENCE, "top_k": 5, "top_p": 0.9}, {"top_k": 5, "top_p": 0.9}),
        ({"sequence": "top_p;top_k", "top_k": 5, "top_p": 1.0}, {"top_k": 5, "top_p": 1.0}),
        ({"sequence": "min-p;temp", "top_k": 5, "min_p": 0.1, "temp": 0.7}, {"min_p": 0.1, "temperature": 0.7}),
    ],
)
def test_a_setting_without_effect_is_left_out(settings, keys, expected):
    assert settings(**keys) == expected


@pytest.mark.parametrize(
    ("key", "value", "others"),
    [
        ("mirostat", 2, {"mirostat_tau": 5.0}),
        ("xtc_probability", 0.5, {"xtc_threshold": 0.1}),
        ("xtc_probability", "high", {}),
        ("penalty_last_n", 64, {"penalty_repeat": 1.1}),
        ("sequence", "top_p;top_k", {"top_k": 5, "top_p": 0.9}),
        ("new_sampler", 3, {}),
    ],
)
def test_a_setting_that_transformers_lacks_keeps_its_key(settings, key, value, others):
    read = settings(**{key: value}, **others)
    assert {name: each for name, each in read.items() if "." in name} == {f"general.sampling.{key}": value}

"""Which of an adapter's files count, and which of its base's."""

import json

import pytest

from sametoken.loader.locate import open_checkpoint
from tests.support.checkpoints import edit_json


@pytest.fixture
def adapter(folder, tmp_path):
    """The folder of an adapter of `folder`, without weights."""
    (path := tmp_path / "adapter").mkdir()
    (path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))
    return path


def test_an_adapters_generation_config_replaces_the_bases_and_keeps_its_end_tokens(folder, adapter):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8], top_k=5)
    assert open_checkpoint(adapter).read_json("generation_config.json").get("top_k") == 5
    (adapter / "generation_config.json").write_text('{"repetition_penalty": 1.2}')
    config = open_checkpoint(adapter).read_json("generation_config.json")
    assert [config.get(key) for key in ("repetition_penalty", "top_k", "eos_token_id")] == [1.2, None, [7, 8]]

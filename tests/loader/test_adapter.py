"""Which of an adapter's files count, and which of its base's."""

import json
import shutil

import pytest
import tokenizers

from sametoken.loader.locate import open_checkpoint
from sametoken.text.processor import TextProcessor
from tests.support.checkpoints import edit_json, write_tokenizer


@pytest.fixture
def adapter(folder, tmp_path):
    """The folder of an adapter of `folder`, without weights."""
    (path := tmp_path / "adapter").mkdir()
    (path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))
    return path


def text_of(model, **options):
    return TextProcessor(open_checkpoint(model, **options), 301)


def write_older_vocabulary(source, target):
    tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).model.save(str(target))


def test_an_adapters_generation_config_lies_over_the_bases(folder, adapter):
    edit_json(folder / "generation_config.json", eos_token_id=[7, 8], top_k=5, top_p=0.5)
    assert open_checkpoint(adapter).read_json("generation_config.json").get("top_k") == 5
    (adapter / "generation_config.json").write_text('{"repetition_penalty": 1.2, "top_k": null, "top_p": 0.9}')
    config = open_checkpoint(adapter).read_json("generation_config.json")
    assert [config.get(key) for key in ("repetition_penalty", "top_k", "top_p")] == [1.2, None, 0.9]
    assert config.get("eos_token_id") == [7, 8]


TEMPLATE_FILES = {
    "chat_template.jinja": "own",
    "tokenizer_config.json": '{"chat_template": "own"}',
    "chat_template.json": '{"chat_template": "own"}',
}


@pytest.mark.parametrize("vocabulary", [None, "vocab.json", "tokenizer.json"])
@pytest.mark.parametrize("name", TEMPLATE_FILES)
def test_an_adapters_template_counts_in_any_layout(folder, adapter, name, vocabulary):
    (folder / "chat_template.jinja").write_text("base")
    if vocabulary == "vocab.json":
        write_older_vocabulary(folder, adapter)
    elif vocabulary:
        shutil.copy(folder / vocabulary, adapter)
    assert text_of(adapter).templates.sources == {"default": "base"}
    (adapter / name).write_text(TEMPLATE_FILES[name])
    text = text_of(adapter)
    assert text.templates.sources == {"default": "own"}
    assert text.tokenizer.encode("the other") == text_of(folder).tokenizer.encode("the other")


def test_a_slow_tokenizers_new_tokens_count_over_the_bases_vocabulary(folder, adapter):
    write_older_vocabulary(folder, adapter)
    edit_json(adapter / "vocab.json", without=["</s>"])  # an added token, which only one of the files lists
    size = text_of(folder).tokenizer.vocab_size
    (adapter / "added_tokens.json").write_text(json.dumps({"<end>": size}))
    (adapter / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    (adapter / "special_tokens_map.json").write_text('{"eos_token": "<end>", "pad_token": "<pad>"}')
    text = text_of(adapter)
    assert text.tokenizer.encode("<end><pad>") == [0, size, size + 1]
    assert size in text.eos_token_ids


def test_another_vocabulary_in_the_older_files_is_used(folder, adapter, tmp_path):
    write_tokenizer(tmp_path, reverse=True)
    write_older_vocabulary(tmp_path, adapter)
    (adapter / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("xyz").ids[1:]
    assert text_of(adapter).tokenizer.encode("xyz") == expected != text_of(folder).tokenizer.encode("xyz")[1:]


def test_verbatim_takes_nothing_from_an_adapter_without_a_tokenizer_file(folder, adapter):
    write_older_vocabulary(folder, adapter)
    (adapter / "chat_template.jinja").write_text("own")
    (adapter / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert text_of(adapter, verbatim=True).digest() == text_of(folder).digest() != text_of(adapter).digest()

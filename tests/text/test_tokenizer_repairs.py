"""Known faults of tokenizer files are repaired in the mode "auto", and in no other."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_PATTERN

from sametoken import LLM
from sametoken.loader.locate import open_checkpoint
from sametoken.text.tokenizer import Tokenizer
from tests.support.checkpoints import BOS, edit_json

CONVERTERS_PATTERN = TikTokenConverter().pattern
TEXTS = ["'The'", "eBay's 12345 NaOH", "a./\n/b", "हिन्दी ที่", "  x \n\n"]
EOS = 1


def in_modes(folder):
    return (Tokenizer(open_checkpoint(folder), mode) for mode in ("auto", "verbatim"))


def write_byte_level(folder, model_type, pattern, special=("<s>", "</s>"), merges=(), size=0):
    merges = [("T", "h"), ("Th", "e"), ("e", "B"), ("¹", "à"), *merges]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), *(a + b for a, b in merges)]
    tokens += [f"unused{index}" for index in range(size)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(tokens)}, merges))
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))


def set_post_processor(folder, processor):
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.post_processor = processor
    core.enable_truncation(2)
    core.enable_padding(length=9, pad_id=5)
    core.save(str(folder / "tokenizer.json"))


def template(single):
    return processors.TemplateProcessing(single, special_tokens=[("<s>", BOS), ("</s>", EOS), ("!", 2)])


def test_mistrals_pattern_is_repaired_as_transformers_repairs_it(tmp_path):
    write_byte_level(tmp_path, "mistral", CONVERTERS_PATTERN, size=100_000)  # transformers looks at no smaller one
    theirs = transformers.TokenizersBackend.from_pretrained(tmp_path, fix_mistral_regex=True)
    auto, verbatim = in_modes(tmp_path)
    assert (len(auto.encode("'The'")), len(verbatim.encode("'The'"))) == (3, 5)
    assert [auto.encode(text) for text in TEXTS] == theirs(TEXTS).input_ids
    assert json.loads(auto.definition())["pre_tokenizer"] == json.loads(theirs._tokenizer.to_str())["pre_tokenizer"]
    assert auto.with_aliases([]).encode("'The'") == auto.encode("'The'")


@pytest.mark.parametrize(
    ("model_type", "options", "is_repaired"),
    [
        ("mistral3", {}, True),
        ("llama", {"special": ("<unk>", "<s>", "</s>", "[INST]", "[/INST]")}, True),
        ("llama", {}, False),
        ("mistral", {"merges": [("1", "2")]}, False),  # such as Llama 3's vocabulary, whose pattern it is
    ],
)
def test_only_a_tekken_vocabulary_gets_its_pattern(tmp_path, model_type, options, is_repaired):
    write_byte_level(tmp_path, model_type, CONVERTERS_PATTERN, **options)
    auto, verbatim = in_modes(tmp_path)
    assert (len(auto.encode("'The'")) == 3) == (auto.digest != verbatim.digest) == is_repaired


def test_a_qwen35_tokenizer_that_was_saved_as_qwen2s_keeps_combining_marks_in_their_words(tmp_path):
    write_byte_level(tmp_path, "qwen3_5", QWEN2_PATTERN)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    auto, verbatim = in_modes(tmp_path)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS).input_ids
    assert list(map(auto.encode, TEXTS)) == expected != list(map(verbatim.encode, TEXTS))


@pytest.mark.parametrize(
    ("processor", "before", "after"),
    [
        (template("<s> $A </s>"), [BOS], []),
        (template("$A </s>"), [], []),
        (template("<s> $A ! </s>"), [BOS], [2]),
        (processors.Sequence([processors.ByteLevel(), template("<s> $A </s>")]), [BOS], []),
        (processors.RobertaProcessing(("</s>", EOS), ("<s>", BOS)), [BOS], []),
    ],
)
def test_a_causal_prompt_does_not_end_with_the_end_token(folder, processor, before, after):
    set_post_processor(folder, processor)
    auto, verbatim = in_modes(folder)
    for text in ("xyz", "", "xyz</s>", "x" * 9000):
        plain = auto.encode(text, add_special_tokens=False)
        assert auto.encode(text) == [*before, *plain, *after]
        assert verbatim.encode(text) == [*before, *plain, *after, EOS]
    assert auto.digest != verbatim.digest


def test_a_continuation_is_scored_as_if_the_tokenizer_added_no_end_token(folder, llm):
    set_post_processor(folder, template("<s> $A </s>"))
    edit_json(folder / "tokenizer_config.json", add_eos_token=True, eos_token="<end>")
    with LLM(folder, threads=1) as repaired:
        assert repaired.score("the", " other") == llm.score("the", " other")


@pytest.mark.parametrize(
    ("model_type", "single"), [("llama", "<s> $A !"), *((each, "$A </s>") for each in ("t5", "bart", "whisper"))]
)
def test_other_tokens_and_an_encoder_decoders_end_token_stay(folder, model_type, single):
    set_post_processor(folder, template(single))
    edit_json(folder / "config.json", model_type=model_type)
    auto, verbatim = in_modes(folder)
    assert auto.encode("a")[-1] == (2 if model_type == "llama" else EOS)
    assert auto.digest == verbatim.digest

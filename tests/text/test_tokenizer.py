"""Text is split as in training. The reference is tokenizer.json itself."""

import json

import pyarrow
import pytest
import tokenizers

from sametoken import LLM, SametokenError, SamplingParams
from sametoken.loader.locate import open_checkpoint
from sametoken.text.tokenizer import Tokenizer
from tests.support.calls import count_calls
from tests.support.checkpoints import BOS, edit_json, write_sentencepiece_tokenizer
from tests.support.engines import SMOL, exactly

TEXTS = [
    "Steps:\n\n1.",
    "What is  12345 + 6.78?\n\n  1. a\n  2. b",
    " naïve 안녕 😀\t",
    "<s>the</s> word",
    "x  7" * 3000,
]


def assert_tokenises_as_its_file(llm, folder):
    file = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert [llm.tokenize(text) for text in TEXTS] == [file.encode(text).ids for text in TEXTS]


def test_a_real_model_tokenises_as_its_file_says(smol):
    assert_tokenises_as_its_file(smol, open_checkpoint(SMOL).location)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_model_does_too_and_its_continuations_get_no_space(folder, legacy):
    write_sentencepiece_tokenizer(folder, legacy=legacy)
    with LLM(folder) as llm:
        assert_tokenises_as_its_file(llm, folder)
        assert llm.detokenize([*llm.tokenize("a"), *llm.score([[BOS]], ["or"])[0].token_ids]) == "<s> aor"


@pytest.mark.parametrize("is_wanted", [False, True])
def test_add_bos_token_counts_beside_a_tokenizer_file(folder, is_wanted):
    edit_json(folder / "tokenizer_config.json", add_bos_token=is_wanted)
    if is_wanted:
        edit_json(folder / "tokenizer.json", post_processor=None)
    with LLM(folder) as llm:
        assert llm.tokenize("a").count(BOS) == is_wanted
        assert BOS not in llm.tokenize("a", add_special_tokens=False)
    with LLM(folder, tokenizer_mode="transformers") as earlier, LLM(folder) as llm:
        assert earlier.tokenize("a").count(BOS) != is_wanted
        assert earlier.fingerprint != llm.fingerprint


def test_the_fingerprint_differs_between_modes_only_if_the_tokens_can(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", add_bos_token=True)
    with LLM(folder) as llm, LLM(folder, tokenizer_mode="transformers") as earlier:
        assert llm.fingerprint == earlier.fingerprint


def test_a_sentencepiece_reply_has_no_leading_space_and_a_continuation_keeps_its(folder):
    write_sentencepiece_tokenizer(folder, legacy=False)
    with LLM(folder) as llm:
        params = SamplingParams(max_tokens=2, logit_bias={llm.tokenize("the")[-1]: 100})
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}]
        assert llm.chat(messages[:1], params)[0].text == llm.conversation().chat("a", params).text == "the the"
        assert llm.chat(messages, params, continue_final_message=True)[0].text == " the the"
        assert llm.generate("a", params)[0].text == " the the"


def test_a_table_is_refused_and_its_column_answered(llm):

    frame = pyarrow.table({"prompt": ["a", "b"]}).to_pandas()
    with pytest.raises(SametokenError, match=r"not a table \(DataFrame\). Pass one of its columns"):
        llm.generate(frame, exactly(1))
    assert llm.generate(frame["prompt"], exactly(1)) == llm.generate(["a", "b"], exactly(1))


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_many_added_tokens_rebuild_the_matcher_only_a_few_times(folder, monkeypatch, file):
    first = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    ids = {f"<unused{number}>": first + number for number in range(200)}
    described = {"added_tokens_decoder": {token_id: {"content": token} for token, token_id in ids.items()}}
    (folder / file).write_text(json.dumps(ids if file == "added_tokens.json" else described))
    calls = count_calls(monkeypatch, tokenizers.Tokenizer, "add_tokens")
    assert Tokenizer(open_checkpoint(folder)).encode("".join(ids), add_special_tokens=False) == list(ids.values())
    assert len(calls) <= 2

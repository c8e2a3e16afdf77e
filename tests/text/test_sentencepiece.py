"""Tokenizers that ship only SentencePiece files, beside transformers' own."""

import io
import json
import random
import shutil

import pytest
import sentencepiece
import transformers

from sametoken import LLM, SametokenError

TEXTS = [
    "the rain in the north",
    "  Two  spaces,\n\uff41 line ",
    "unknown: 雨 ☃",
    "a </s> b",
    "é" * 3,
    ">>fr<< on the road",
]


def train(seed, **ids):
    draw, model = random.Random(seed), io.BytesIO()
    words = ["the", "rain", "in", "north", "Two", "spaces,", "a", "line", "on", "road", "é", "unknown:", "b"][seed:]
    lines = [" ".join(draw.choices(words, k=9)) for _ in range(200)]
    options = {"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2, "character_coverage": 1.0}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=model, **options, **ids)
    return model.getvalue()


@pytest.fixture
def bare(checkpoint, tmp_path):
    def make(variant, files, **settings):
        folder = shutil.copytree(checkpoint(variant), tmp_path / variant, ignore=shutil.ignore_patterns("tokenizer*"))
        for name, data in {**files, "tokenizer_config.json": json.dumps(settings).encode()}.items():
            (folder / name).write_bytes(data)
        return folder

    return make


def test_t5s_file_gives_the_ids_of_its_tokenizer_json(checkpoint, bare):
    from huggingface_hub import hf_hub_download

    with open(hf_hub_download("google-t5/t5-small", "spiece.model"), "rb") as file:
        folder = bare("t5", {"spiece.model": file.read()})
    theirs = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    with LLM(folder) as llm:
        for text in (*TEXTS, "Fill <extra_id_0> and <extra_id_99>."):
            assert (ids := llm.tokenize(text)) == theirs(text).input_ids
            assert llm._engine.text.tokenizer.decode(ids) == theirs.backend_tokenizer.decode(ids)


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_splits_prompts_and_outputs_with_two_models_and_one_vocabulary(bare):
    files = {"source.spm": train(0), "target.spm": train(3)}
    models = [sentencepiece.SentencePieceProcessor(model_proto=each) for each in files.values()]
    pieces = sorted({each.id_to_piece(i) for each in models for i in range(3, len(each))})
    vocab = {piece: i for i, piece in enumerate(["<unk>", "</s>", *pieces, ">>fr<<", "<pad>"])}
    folder = bare("marian", files | {"vocab.json": json.dumps(vocab).encode()})
    theirs = transformers.MarianTokenizer.from_pretrained(folder)
    with LLM(folder) as llm:
        assert list(map(llm.tokenize, TEXTS)) == theirs(TEXTS).input_ids
        assert llm.score("a", TEXTS[0])[0].token_ids == theirs(text_target=TEXTS[0]).input_ids[:-1]
        assert llm.detokenize(llm.tokenize(TEXTS[0]), skip_special_tokens=True) == TEXTS[0]
    (folder / "target.spm").write_bytes(b"damaged")
    with pytest.raises(SametokenError, match=r"the tokenizer in .* cannot be read"):
        LLM(folder)
    (folder / "target.spm").unlink()
    with pytest.raises(SametokenError, match=r"neither tokenizer.json nor target.spm"):
        LLM(folder)


@pytest.mark.parametrize(("name", "order"), [("MBartTokenizer", [0, 1, 2]), ("MBart50Tokenizer", [2, 0, 1])])
def test_mbart_has_fairseqs_ids_and_a_code_for_the_language(bare, name, order):
    model = sentencepiece.SentencePieceProcessor(model_proto=(data := train(0)))
    settings = {"tokenizer_class": name, "src_lang": "de_DE", "additional_special_tokens": ["en_XX", "de_DE"]}
    parts = [[each + 1 for each in model.encode(TEXTS[0])], [2], [len(model) + 2]]
    with LLM(bare("mbart", {"sentencepiece.bpe.model": data}, **settings)) as llm:
        assert llm.tokenize(TEXTS[0]) == [token for index in order for token in parts[index]]

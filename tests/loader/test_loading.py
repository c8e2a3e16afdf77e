import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from sametoken import LLM, SametokenError, SamplingParams
from sametoken.loader.locate import open_checkpoint
from sametoken.utils import machine
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.engines import SMOL, exactly, random_prompt
from tests.support.oracle import assert_agrees, load_oracle

EMBEDDING = "model.embed_tokens.weight"


def identity(folder):
    with LLM(folder) as llm:
        return llm.fingerprint, llm.generate(random_prompt(9), exactly(8))


def test_a_sharded_checkpoint_equals_a_whole_one(checkpoint):
    sharded = checkpoint("llama", shard_size="40KB")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert identity(sharded) == identity(checkpoint("llama"))


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: {**tensors, "lm_head.weight": tensors[EMBEDDING].clone()},
        lambda tensors: {name.replace(EMBEDDING, "lm_head.weight"): tensor for name, tensor in tensors.items()},
        lambda tensors: {name.removeprefix("model."): tensor for name, tensor in tensors.items()},
    ],
    ids=["head stored too", "head stored alone", "no prefix"],
)
def test_a_tied_checkpoint_loads_however_it_is_stored(checkpoint, tmp_path, edit):
    original = checkpoint("llama-tied-biased")
    edit_tensors(shutil.copytree(original, tmp_path / "model"), edit)
    assert identity(tmp_path / "model") == identity(original)


def test_a_stored_head_that_differs_is_used_although_the_config_ties_it(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_agrees(load_oracle(folder), identity(folder)[1][0], 1e-4)


def test_float32_weights_that_fit_in_16_bits_are_narrowed(checkpoint, folder):
    edit_tensors(folder, lambda tensors: {name: tensor.float() for name, tensor in tensors.items()})
    assert identity(folder) == identity(checkpoint("llama"))


def test_every_end_token_of_the_generation_config_stops_a_row(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[1, 50, 60])
    with LLM(folder) as llm:
        completions = llm.generate(
            [[5]] * 4, [SamplingParams(max_tokens=3, logit_bias={i: 99}) for i in (1, 50, 60, 70)]
        )
    assert [(c.token_ids, c.finish_reason) for c in completions] == [
        ([1], "stop"),
        ([50], "stop"),
        ([60], "stop"),
        ([70] * 3, "length"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_saved_by_a_windows_editor_load(checkpoint, folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert identity(folder) == identity(checkpoint("llama"))


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.9999])
def test_a_truncated_weight_file_is_named(folder, share):
    path = folder / "model.safetensors"
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(SametokenError, match=r"model\.safetensors is missing, truncated or damaged"):
        LLM(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(SametokenError, match=name):
        LLM(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"])
def test_broken_json_is_reported(folder, name):
    (folder / name).write_text('{"cut": ')
    with pytest.raises(SametokenError, match="cannot be read"):
        LLM(folder)


def test_a_shard_that_is_missing_or_outside_the_folder_is_named(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("llama", shard_size="40KB"), tmp_path / "model")
    shard = next(folder.glob("model-00002*"))
    shard.unlink()
    with pytest.raises(SametokenError, match=shard.name):
        LLM(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(SametokenError, match="not a file in the model's folder"):
        LLM(folder)


def test_integer_weights_are_refused(folder):
    edit_tensors(folder, lambda tensors: {**tensors, EMBEDDING: tensors[EMBEDDING].char()})
    with pytest.raises(SametokenError, match=r"embed_tokens\.weight has the type I8"):
        LLM(folder)


def test_too_little_memory_is_reported_before_loading(folder, monkeypatch):
    with pytest.raises(SametokenError, match="Lower cache_tokens"):
        LLM(folder, cache_tokens=10**12)
    monkeypatch.setattr(machine, "available_bytes", lambda: 100_000)
    with pytest.raises(SametokenError, match=r"weights of .* need 0\.3 MB of memory, and 0\.1 MB is available"):
        LLM(folder)


def test_an_unknown_model_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(SametokenError, match="no such folder"):
        LLM(tmp_path / "absent")
    with pytest.raises(SametokenError, match="cannot load 'nobody/nothing'"):
        LLM("nobody/nothing")


def test_a_cached_model_works_offline(smol):
    command = [sys.executable, "-m", "sametoken", "generate", SMOL, "Hello", "--raw", "--max-tokens", "5"]
    result = subprocess.run(command, env={**os.environ, "HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert result.stdout == smol.generate("Hello", SamplingParams(max_tokens=5))[0].text + "\n"


def to_bin(folder, **options):
    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()
    return tensors


@pytest.mark.parametrize("stray", ["adapter_model.safetensors", "model.safetensors.index.json", "model.safetensors"])
@pytest.mark.parametrize("zipped", [True, False])
def test_bin_weights_load_beside_a_stray_file_named_like_safetensors(checkpoint, folder, stray, zipped):
    to_bin(folder, _use_new_zipfile_serialization=zipped)
    (folder / stray).write_text("left over")
    assert identity(folder) == identity(checkpoint("llama"))


def test_sharded_bin_weights_load(checkpoint, folder):
    tensors = to_bin(folder)
    (folder / "pytorch_model.bin").unlink()
    shards = {name: f"part-{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        torch.save({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert identity(folder) == identity(checkpoint("llama"))


def test_code_in_a_bin_file_is_never_run(folder, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({**to_bin(folder), "extra": MakesAFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(SametokenError, match="holds code"):
        LLM(folder)
    assert not (tmp_path / "ran").exists()


def test_a_bin_file_that_is_cut_or_has_no_torch_to_read_it_is_named(folder, monkeypatch):
    to_bin(folder)
    os.truncate(folder / "pytorch_model.bin", 5000)
    with pytest.raises(SametokenError, match=r"pytorch_model\.bin is"):
        LLM(folder)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SametokenError, match="`hf` extra"):
        LLM(folder)


def test_a_tokenizer_of_vocab_and_merges_alone_tokenises_as_in_transformers(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("opt"), tmp_path / "model")
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    end = {"__type": "AddedToken", "content": "</s>", "normalized": True}
    settings = {"add_bos_token": True, "bos_token": end, "eos_token": end, "unk_token": end}  # as OPT's are
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "additional_special_tokens": None}))
    (folder / "added_tokens.json").write_text(json.dumps({"<bot>": 286, "<user>": 285}))
    text = "<user>the other 안녕</s> one<bot>"
    with LLM(folder) as llm:
        assert llm.tokenize(text) == AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
        assert llm.detokenize(llm.tokenize(text)) == "</s>" + text


def test_a_model_that_another_program_cached_in_part_is_completed(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for name in ("config.json", "tokenizer.json"):
        hf_hub_download(SMOL, name)
    folder = open_checkpoint(SMOL).location
    assert folder.is_relative_to(tmp_path.resolve())
    assert {"generation_config.json", "tokenizer_config.json"} <= set(os.listdir(folder))


def test_tensors_that_the_config_leaves_unused_are_reported(folder, caplog):
    edit_json(folder / "config.json", num_hidden_layers=1)
    LLM(folder).close()
    assert "9 tensors that its config has no use for" in caplog.text


@pytest.mark.parametrize("home", ["a", "b"])
@pytest.mark.parametrize("index", ["model.safetensors.index.json", "pytorch_model.bin.index.json"])
def test_of_two_shards_that_hold_a_tensor_the_index_decides(folder, llm, index, home):
    tensors, name = load_file(folder / "model.safetensors"), "model.norm.weight"
    save = save_file if "safetensors" in index else torch.save
    save(tensors, folder / home)
    save({name: -tensors[name], "unused": torch.zeros(1)}, folder / (other := "b" if home == "a" else "a"))
    (folder / "model.safetensors").unlink()
    (folder / index).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, home) | {"unused": other}}))
    with LLM(folder) as sharded:
        assert sharded.fingerprint == llm.fingerprint

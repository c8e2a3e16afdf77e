"""`inspect` must say what a load does, without reading weights or compiling."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from sametoken import LLM, Transcriber
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.config import EngineConfig
from sametoken.errors import ResourceError, SametokenError
from sametoken.kernels.language.compiler import Kernel
from sametoken.loader.tensors import WeightFile
from sametoken.runtime import loading
from sametoken.runtime.inspection import inspect_model
from sametoken.runtime.loading import load_models
from tests.support.adapters import adapted
from tests.support.checkpoints import VARIANTS, edit_json, edit_tensors, make_agent
from tests.support.gguf_blocks import write_quantized
from tests.support.ollama import write_model

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def inspect(monkeypatch):
    def forbid(*_):
        pytest.fail("it read a weight, or asked for a kernel")

    def inspect(model, **options):
        with monkeypatch.context() as patch:
            tensor = WeightFile.tensor
            patch.setattr(WeightFile, "tensor", lambda file, shape, kind, read: tensor(file, shape, kind, forbid))
            patch.setattr(Kernel, "address", forbid)
            return inspect_model(EngineConfig(model, **options))

    return inspect


def without_weights(source, folder, *, index):
    """The config, and perhaps an index of the real tensors' names."""
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    if index:
        with (source / "model.safetensors").open("rb") as file:
            names = json.loads(file.read(int.from_bytes(file.read(8), "little"))).keys() - {"__metadata__"}
        listing = {"weight_map": dict.fromkeys(names, "model-1.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_takes_the_memory_that_was_foretold(inspect, checkpoint, variant, tmp_path):
    found = inspect(checkpoint(variant))
    models, _ = load_models(EngineConfig(checkpoint(variant), threads=1), lambda name, model: None)
    assert (found.verdict, found.warnings) == ("loads", [])
    assert (found.memory.weights, found.context_length) == (models.target.num_bytes, models.context_length)
    listed = inspect(without_weights(checkpoint(variant), tmp_path / "index", index=True))
    assert (listed.verdict, listed.warnings, listed.memory.cache_per_token) == (
        "incomplete",
        [],
        found.memory.cache_per_token,
    )


def cut_short(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])


def only_sentencepiece(folder):
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")


def lose_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    listing = {"weight_map": {DOWN: "a.safetensors", "model.norm.weight": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))


FAULTS = {
    "family": (lambda folder: edit_json(folder / "config.json", model_type="rwkv"), {}),
    "shape": (lambda folder: edit_json(folder / "config.json", vocab_size=7), {}),
    "tensor": (lambda folder: edit_tensors(folder, lambda all: {k: v for k, v in all.items() if k != DOWN}), {}),
    "file": (cut_short, {}),
    "shard": (lose_a_shard, {}),
    "tokenizer": (lambda folder: (folder / "tokenizer.json").write_text("{"), {}),
    "sentencepiece": (only_sentencepiece, {}),
    "defaults": (lambda folder: edit_json(folder / "generation_config.json", do_sample=True, top_p="high"), {}),
    "context": (lambda folder: None, {"max_model_len": 10**6}),
    "mtp": (lambda folder: None, {"draft": "mtp"}),
    "cache": (lambda folder: None, {"cache_tokens": 2**45}),
}


@pytest.mark.parametrize(("damage", "options"), FAULTS.values(), ids=FAULTS)
def test_a_model_is_refused_in_the_words_of_a_load(inspect, folder, damage, options, monkeypatch):
    damage(folder)
    monkeypatch.setattr(CpuBackend, "available_bytes", lambda backend: 10**10)
    with pytest.raises(SametokenError) as refusal:
        LLM(folder, **options)
    found = inspect(folder, **options)
    assert found.verdict == ("too large" if "cache_tokens" in options else "refused")
    assert found.reason == str(refusal.value)


def test_little_memory_refuses_a_model_or_shortens_its_sequences(inspect, folder, monkeypatch):
    peak = inspect(folder).memory.loading_peak
    monkeypatch.setattr(CpuBackend, "available_bytes", lambda backend: peak - 1)
    with pytest.raises(SametokenError) as refusal:
        LLM(folder)
    found = inspect(folder)
    assert (found.verdict, found.reason, found.memory.available) == ("too large", str(refusal.value), peak - 1)
    monkeypatch.setattr(CpuBackend, "available_bytes", lambda backend: peak + found.memory.cache_per_context)
    assert inspect(folder).verdict == "loads"
    assert 0 < inspect(folder).longest_sequence < found.context_length


def test_a_missing_device_is_no_lack_of_memory(inspect, folder, monkeypatch):
    def no_device(config):
        raise ResourceError("there is no GPU")

    monkeypatch.setattr(loading, "backend_for", no_device)
    assert (inspect(folder).verdict, inspect(folder).reason) == ("refused", "there is no GPU")


@pytest.mark.parametrize(("zipped", "verdict"), [(True, "loads"), (False, "incomplete")])
def test_a_bin_file_is_mapped_or_left_unread(inspect, checkpoint, folder, zipped, verdict, monkeypatch):
    def load(path, *, mmap, real=torch.load, **options):
        assert mmap
        return real(path, mmap=mmap, **options)

    weights = folder / "model.safetensors"
    torch.save(load_file(weights), path := folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    weights.unlink()
    (folder / "model.safetensors.index.json").write_text("left over")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", load)
        found = inspect(folder)
    assert (found.verdict, found.memory.weights) == (verdict, inspect(checkpoint()).memory.weights)
    path.write_text("not weights")
    assert inspect(folder).verdict == "refused"


def test_options_change_the_memory(inspect, checkpoint):
    plain = inspect(checkpoint()).memory
    assert plain.cache_per_context == plain.cache_per_token * 256
    assert inspect(checkpoint(), max_model_len=64).memory.cache_per_context == plain.cache_per_token * 64
    wide = [inspect(checkpoint(head_dim=64), kv_dtype=kind).memory.cache_per_token for kind in ("float16", "float32")]
    assert wide[0] < wide[1]
    assert inspect(checkpoint(), quantize="int4").memory.weights < plain.weights
    assert inspect(checkpoint(), draft="self").memory.weights > plain.weights
    assert inspect(checkpoint(), cache_tokens=32).longest_sequence == 32


def test_drafters_are_those_that_the_files_allow(inspect, checkpoint, tmp_path):
    def drafters(model, **options):
        found = inspect(model, **options)
        return found.drafters, found.other_drafters

    with_mtp, other = checkpoint("qwen3.5", mtp=True), str(checkpoint("gpt2"))
    assert drafters(with_mtp) == (["lookup", "mtp"], ["self"])
    assert drafters(with_mtp, draft=None) == ([], ["lookup", "mtp", "self"])
    assert drafters(checkpoint("qwen3.5")) == (["lookup"], ["self"])
    assert drafters(checkpoint(), draft=other) == ([other, "lookup"], ["self"])
    assert drafters(write_quantized(tmp_path / "a.gguf", kinds=["Q8_0"])) == (["lookup"], [])


def test_the_tool_format_is_the_templates(inspect, folder):
    assert inspect(folder).tool_format == "generic"
    make_agent(folder)
    assert inspect(folder).tool_format == "Hermes"


def test_an_index_is_checked_for_names_and_a_config_gives_the_size(inspect, checkpoint, tmp_path):
    whole, alone = inspect(checkpoint()), inspect(without_weights(checkpoint(), tmp_path / "alone", index=False))
    assert (alone.verdict, alone.memory.weights) == ("incomplete", whole.memory.weights)
    assert "tokenizer" in alone.not_checked[0]
    assert "names, shapes and types" in alone.not_checked[1]
    index = without_weights(checkpoint(), tmp_path / "listed", index=True) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(DOWN, "model.extra.weight"))
    assert "has no tensor layers.0.mlp.down_proj.weight" in inspect(index.parent).reason


def test_an_adapter_is_checked_against_its_base(inspect, checkpoint, tmp_path):
    adapted(checkpoint(), target_modules="all-linear").save_pretrained(tmp_path)
    assert (inspect(tmp_path).verdict, inspect(tmp_path).has_adapter) == ("loads", True)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(checkpoint("gpt2")))
    with pytest.raises(SametokenError) as refusal:
        LLM(tmp_path)
    assert inspect(tmp_path).reason == str(refusal.value)


def test_a_speech_model_is_checked_as_a_transcriber_checks_it(inspect, whisper):
    assert (inspect(whisper()).verdict, inspect(whisper()).modality) == ("loads", "audio")
    with pytest.raises(SametokenError) as refusal:
        Transcriber(whisper(), max_model_len=8)
    assert inspect(whisper(), max_model_len=8).reason == str(refusal.value)
    assert "one window needs a cache" in inspect(whisper(), cache_tokens=16).reason


def test_a_model_of_ollamas_is_inspected_in_its_store(inspect, tmp_path, monkeypatch):
    write_model(tmp_path / "store", "tiny/latest", file := write_quantized(tmp_path / "a.gguf", kinds=["Q8_0"]))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    assert inspect("ollama:tiny").memory.weights == inspect(file).memory.weights
    assert inspect("ollama:other").verdict == "refused"

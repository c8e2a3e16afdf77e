import numpy as np
import pytest
import torch

from sametoken import LLM, Transcriber
from sametoken.backends.devices import guessing_kernels
from sametoken.config import EngineConfig
from sametoken.kernels.language.compiler import Kernel
from sametoken.loader import hub
from sametoken.loader.folder import FolderCheckpoint
from sametoken.runtime import loading, rehearsal
from tests.support.gguf_blocks import write_quantized


@pytest.fixture
def named(monkeypatch):
    """The kernels that are named, in order, with "loading" where the real weights start to load. None is compiled."""
    names, load_weights = [], loading.load_weights
    monkeypatch.setattr(Kernel, "address", lambda kernel, weights=None: names.append(kernel.name(weights)) or 1)
    monkeypatch.setattr(loading, "load_weights", lambda *both: names.append("loading") or load_weights(*both))
    monkeypatch.setattr(loading, "is_code_cache_cold", lambda: True)
    return names


def guessed_and_needed(names, kind, model, **options):
    with guessing_kernels():
        kind(model, draft=None, threads=2, **options).close()
    split = names.index("loading")
    return set(names[:split]), set(names[split + 1 :])


@pytest.mark.parametrize(
    ("variant", "dtype", "options"),
    [
        ("llama", torch.float16, {}),
        ("llama", torch.bfloat16, {"quantize": "int4", "kv_dtype": "int8"}),
        ("mixtral", torch.bfloat16, {}),
        ("lfm2", torch.float32, {}),
        ("t5", torch.float32, {}),
    ],
)
def test_a_models_kernels_are_named_before_its_weights_load(named, checkpoint, variant, dtype, options):
    guessed, needed = guessed_and_needed(named, LLM, checkpoint(variant, dtype=dtype), **options)
    assert "sample" in needed
    assert guessed >= needed
    assert len(guessed - needed) <= 2  # the tiny models' odd widths keep some ops from being fused


def test_whispers_kernels_are_named_before_its_weights_load(named, whisper):
    guessed, needed = guessed_and_needed(named, Transcriber, whisper())
    assert "im2col" in needed
    assert guessed >= needed


def test_a_gguf_files_kernels_are_named_from_its_name_alone(named, tmp_path, monkeypatch):
    rehearsal.rehearse_gguf(["model-q8_0.gguf"], EngineConfig(model="owner/repo", threads=2))
    monkeypatch.setattr(loading, "is_code_cache_cold", lambda: False)
    path = write_quantized(tmp_path / "model.gguf", kinds=["Q8_0"], hidden_size=64, intermediate_size=128, head_dim=32)
    guessed, needed = guessed_and_needed(named, LLM, path)
    assert any("Q8_0" in name for name in needed)
    assert guessed >= needed


@pytest.mark.parametrize("downloads", [False, True])
def test_with_a_warm_code_cache_only_a_download_is_worth_a_rehearsal(named, checkpoint, monkeypatch, downloads):
    def open_tensors(self):
        if downloads:
            hub.download("owner/repo", None, ["model.safetensors"])
        return real(self)

    real, folder = FolderCheckpoint.open_tensors, checkpoint()
    monkeypatch.setattr(FolderCheckpoint, "open_tensors", open_tensors)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder)
    monkeypatch.setattr(hub, "_stored_listing", lambda *_: [])
    monkeypatch.setattr(loading, "is_code_cache_cold", lambda: False)
    guessed, _ = guessed_and_needed(named, LLM, folder)
    assert ("sample" in guessed) == downloads


def test_a_rehearsal_that_fails_does_not_fail_the_load(checkpoint, llm, monkeypatch):
    failures = []
    monkeypatch.setattr(loading, "is_code_cache_cold", lambda: True)
    monkeypatch.setattr(rehearsal, "_stand_ins", lambda *_: failures.append(True) or np.zeros(-1))
    with LLM(checkpoint(), draft=None) as other:
        assert other.score("Hello there") == llm.score("Hello there")
    assert failures

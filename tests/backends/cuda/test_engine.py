"""Tiny checkpoints through the whole engine and its front ends, beside the CPU."""

import gc
import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import sametoken.hf
from sametoken import LLM, SametokenError, SamplingParams, Transcriber
from sametoken.backends.cuda import driver
from sametoken.entrypoints.server.health import Health
from sametoken.hf import converted
from sametoken.hf.modules import fold
from tests.emulator.driver_objects import Gpu
from tests.released.observations_e380c1d import RECORDS
from tests.support.batches import padded
from tests.support.checkpoints import SCHEMA, build_model
from tests.support.engines import assert_idle, exactly, random_prompt
from tests.support.gguf_blocks import write_quantized
from tests.support.gpu import has_real_gpu, on_gpu
from tests.support.whisper import noise

PROMPTS = [random_prompt(21), random_prompt(3, 1), random_prompt(21)[:18]]
PARAMS = [
    exactly(7, top_logprobs=2),
    exactly(6, temperature=0.9, top_p=0.9, seed=1, repetition_penalty=1.2),
    SamplingParams(max_tokens=5, json_schema=SCHEMA),
]


def outputs(model, **options):
    with LLM(model, **options) as llm:
        completions = llm.generate(PROMPTS, PARAMS)
        assert_idle(llm)
        return completions, llm.manifest


def where():
    """For torch's own tensors."""
    return "cuda" if has_real_gpu() and torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("llama", {}),
        on_gpu("llama", {"quantize": "int4", "kv_dtype": "int8", "threads": 2}),
        on_gpu("llama", {"draft": "self", "draft_tokens": 3}),
        on_gpu("qwen3.5-moe", {"quantize": "int8"}),
        on_gpu("flan-t5", {}),
        on_gpu("gguf", {}),
    ],
)
def test_outputs_and_manifest_are_the_cpus(unchecked_gpu, checkpoint, tmp_path, variant, options):
    model = write_quantized(tmp_path / "a.gguf") if variant == "gguf" else checkpoint(variant)
    assert outputs(model, device=unchecked_gpu, **options) == outputs(model, **options)


@pytest.mark.slow_cuda
def test_drafted_transcripts_are_the_cpus(gpu, whisper):
    clips, settings = [noise(0.7, 1), noise(1.0, 2)], {"temperatures": 0, "vad": False}
    with Transcriber(whisper(), draft=whisper(noise=0.02), draft_tokens=3, device=gpu, max_model_len=16) as loaded:
        transcripts, manifest = loaded.transcribe(clips, **settings), loaded.manifest
    assert sum(each.stats.accepted for each in transcripts)
    with Transcriber.from_manifest(manifest) as cpu:
        assert transcripts == cpu.transcribe(clips, **settings)


def test_new_weights_equal_a_new_load(unchecked_gpu, checkpoint):
    with LLM(checkpoint("llama", seed=1)) as llm:
        expected, fingerprint = llm.generate([[5, 6]], exactly(2)), llm.fingerprint
    with LLM(checkpoint("llama"), device=unchecked_gpu) as llm:
        assert llm.generate([[5, 6]], exactly(2)) != expected
        tensors = list(build_model("llama", seed=1).state_dict().items())
        for part in (tensors[::2], tensors[1::2]):  # which cuts through the stacks of matrices
            llm.load_weights(part)
        assert (llm.generate([[5, 6]], exactly(2)), llm.fingerprint) == (expected, fingerprint)


def test_new_weights_need_no_room_for_a_second_set_of_activations(unchecked_gpu, emulator, checkpoint):
    with emulator.machine() as gpu, LLM(checkpoint("llama"), device="cuda", draft=None) as llm:
        before = llm.generate([[5, 6]], exactly(2))
        gpu.total_bytes = gpu.used_bytes + 10**6  # they take three times as much
        llm.load_weights(build_model("llama", seed=1).state_dict())
        assert llm.generate([[5, 6]], exactly(2)) != before


def test_after_an_update_that_found_no_memory_nothing_runs_until_it_is_repeated(
    unchecked_gpu, emulator, checkpoint, caplog
):
    with LLM(folder := checkpoint("llama", seed=1)) as llm:
        expected, tensors = llm.generate(PROMPTS[:1], exactly(2)), load_file(folder / "model.safetensors")
    with emulator.machine() as gpu, LLM(checkpoint("llama"), device="cuda", draft=None) as llm:
        llm.generate(PROMPTS[:1], exactly(2))
        total_bytes, gpu.total_bytes = gpu.total_bytes, gpu.used_bytes - 10**6
        with pytest.raises(SametokenError, match="no room"):
            llm.load_weights(tensors)
        gpu.total_bytes = total_bytes
        assert "the last update of the weights failed" in llm.generate(PROMPTS[:1], exactly(2))[0].error
        caplog.clear()
        llm.load_weights(tensors)
        assert llm.generate(PROMPTS[:1], exactly(2)) == expected


def test_a_lost_gpu_stops_the_engine_for_good_and_health_says_so(unchecked_gpu, emulator, checkpoint, caplog):
    with emulator.machine(), LLM(checkpoint("llama"), device="cuda") as llm:
        emulator.lose_device()
        for _ in range(2):
            assert "the GPU was lost" in llm.generate([[5, 6]], exactly(2))[0].error
        assert Health(llm._engine.client).problem() == "the engine has stopped"
    caplog.clear()


def test_closing_frees_the_memory_without_the_garbage_collector(emulator, checkpoint):
    with emulator.machine() as gpu:
        gc.disable()
        try:
            llm = LLM(
                checkpoint("llama"), draft=checkpoint("llama", noise=0.03), device="cuda", max_num_batched_tokens=16
            )
            llm.generate(PROMPTS, PARAMS)
            assert gpu.used_bytes
            llm.close()
            assert not gpu.used_bytes
        finally:
            gc.enable()


def test_the_default_cache_takes_half_of_what_the_activations_leave(unchecked_gpu, emulator, checkpoint):
    folder, logits_bytes = checkpoint("llama", vocab_size=100_000, max_position_embeddings=1 << 20), 4 * 512 * 100_000
    with emulator.machine(Gpu(total_bytes=7 * 10**8)) as gpu, LLM(folder, device="cuda") as llm:
        llm.generate([[5]], exactly(1, temperature=1, top_p=0.5))
        runner = llm._engine.client.call(lambda core: core.runner)
        (num_pages,), (group,) = runner.cache.limits.num_pages, runner.cache.layout.groups
        assert (
            gpu.total_bytes / 20 < num_pages * runner.backend.page_bytes(group) < (gpu.total_bytes - logits_bytes) / 2
        )


def test_too_little_memory_is_named_before_the_weights_are_read(unchecked_gpu, emulator, checkpoint, run):
    with emulator.machine(Gpu(total_bytes=10**6)):
        with pytest.raises(
            SametokenError, match=r"the weights and activations of .* of GPU memory, and .* is available"
        ):
            LLM(checkpoint("llama"), device="cuda")
        assert "does not fit in memory" in run("inspect", checkpoint("llama"), "--device", "cuda").out
    assert not emulator.counts["uploads"]
    with pytest.raises(SametokenError, match=r"GB of GPU memory, and .* is available. Lower cache_tokens"):
        LLM(checkpoint("llama"), device="cuda", cache_tokens=2**40)


def test_a_missing_gpu_is_named_before_the_model_is_sought(gpu):
    with pytest.raises(SametokenError, match="needs 100 GPUs"):
        LLM("/no/such/model", device="cuda:99")


def test_the_disk_cache_spares_the_packing_and_holds_one_copy(unchecked_gpu, checkpoint, tmp_path):
    options = {"device": "cuda", "disk_cache": tmp_path, "draft": None, "prefix_cache": False}
    expected = outputs(checkpoint("llama"), draft=None)
    with mock.patch("sametoken.backends.cuda.backend.CudaBackend.import_weights", None):
        assert outputs(checkpoint("llama"), **options) == expected
    with mock.patch("sametoken.backends.cuda.backend.pack_stack", None):
        assert outputs(checkpoint("llama"), **options) == expected


def test_a_prompt_is_found_in_the_disk_cache(unchecked_gpu, checkpoint, tmp_path):
    first, second = (outputs(checkpoint("llama"), device=unchecked_gpu, disk_cache=tmp_path)[0] for _ in range(2))
    assert (first, first[0].stats.cached_tokens, second[0].stats.cached_tokens) == (second, 0, 16)


@pytest.mark.slow_cuda
def test_manifests_of_the_last_release_are_checked_on_a_gpu(unchecked_gpu, checkpoint):
    for stored in json.loads((RECORDS / "manifests.json").read_text()).values():
        manifest = stored["manifest"]
        LLM.from_manifest(manifest, model=checkpoint("llama"), device=unchecked_gpu).close()
        with pytest.raises(SametokenError, match=r"differs in: weights$"):
            LLM.from_manifest(manifest, model=checkpoint("llama", seed=1), device=unchecked_gpu)


def test_a_job_moves_between_devices_and_replays_on_either(unchecked_gpu, checkpoint, run, tmp_path):
    (tmp_path / "in.txt").write_text("One\nTwo\nThree\n")
    command = ("batch", checkpoint("llama"), tmp_path / "in.txt", "--max-tokens", 3, "--temperature", 1, "-o")
    run(*command, whole := tmp_path / "whole.jsonl")
    run(*command, moved := tmp_path / "moved.jsonl", "--device", unchecked_gpu, "--limit", 1)
    assert "1 already there" in run(*command, moved, "--limit", 2).err
    assert "2 already there" in run(*command, moved, "--device", unchecked_gpu).err
    assert moved.read_bytes() == whole.read_bytes()
    assert "3 of 3 rows" in run("verify", "--replay", moved, "--device", unchecked_gpu).out


def test_verify_compares_a_gpu_with_the_cpu(unchecked_gpu, checkpoint, run, caplog):
    flags = ("--device", unchecked_gpu, "--max-tokens", 1, "--temperature", 0.8, "--raw")
    result = run("verify", checkpoint("llama"), "a", *flags)
    assert (result.code, "on the CPU   2 of 2" in result.out, "one thread" in result.out) == (0, True, False)
    assert "is repeated" not in caplog.text + result.err


@pytest.mark.slow_cuda
def test_bench_measures_the_gpus_limits_and_has_nothing_to_tune(unchecked_gpu, checkpoint, run):
    command = ("bench", checkpoint("llama"), "--device", unchecked_gpu, "--batch-size", 1, "--repeats", 1)
    measured = json.loads(run(*command, "--max-tokens", 2, "--json").out)
    assert all(measured[name] > 0 for name in ("bytes_per_second", "flops", "integer_ops", "peak_bytes"))
    assert "a GPU has nothing to tune" in run(*command, "--tune").err


def test_the_drop_in_follows_its_model_and_that_models_weights(unchecked_gpu, monkeypatch):
    model, rows = build_model("llama").to(where()), [random_prompt(9), random_prompt(4, 1)]

    def generate(device, **options):
        monkeypatch.setattr("sametoken.hf.generation.device_of", lambda _: device)
        inputs = {name: tensor.to(where()) for name, tensor in padded(rows, "middle").items()}
        return sametoken.hf.generate(model, **inputs, max_new_tokens=3, min_new_tokens=3, **options)

    expected = generate("cpu")
    assert torch.equal(generate(unchecked_gpu, assistant_model=build_model("llama", noise=0.03)), expected)
    model.lm_head.weight.data.neg_()
    changed = generate(unchecked_gpu)
    assert (torch.equal(changed, expected), torch.equal(changed, generate("cpu"))) == (False, True)


def test_the_drop_in_takes_its_models_gpu_or_else_warns_and_takes_the_cpu(gpu, monkeypatch):
    model = mock.Mock(device=torch.device("cuda", 0))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(converted, "_refusal_of", converted._refusal_of.__wrapped__)
    assert converted.device_of(model) == "cuda:0"
    monkeypatch.setattr(driver, "cu", None)
    with pytest.warns(UserWarning, match="computes on the CPU, with the same results.*`cuda` extra"):
        assert converted.device_of(model) == "cpu"


def test_a_fold_sees_every_bit_and_the_order():
    data = torch.zeros(67, dtype=torch.uint8, device=where())
    variants = [data, *(data.index_fill(0, data.new_tensor(at).long(), 128) for at in ([7], [15], [7, 15], [66]))]
    variants += [data.index_fill(0, data.new_tensor([at]).long(), 1 << bit) for at in range(16) for bit in range(7)]
    assert len({tuple(fold(each).tolist()) for each in variants}) == len(variants)
    assert torch.equal(fold(variants[1][3:]), fold(variants[1][3:].clone()))
    assert torch.equal(fold(data[:64]), fold(data[:64]))
    assert not data.any()


def test_lm_evals_default_device_is_the_gpu_only_where_there_is_one(emulator):
    usable = pytest.importorskip("sametoken.lm_eval")._usable
    assert usable("cuda:0") == "cuda:0"
    with emulator.machine(Gpu(capability=(7, 5))):
        assert usable("cuda:0") == "cpu"


def test_a_model_on_the_cpu_imports_neither_torch_nor_the_bindings(checkpoint):
    program = (
        "import sys, sametoken.entrypoints.cli; from sametoken import LLM; LLM(sys.argv[1]).generate([[5] * 250]);"
        "print(sorted({'torch', 'cuda', 'sametoken.backends.cuda'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", program, checkpoint("llama")], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr

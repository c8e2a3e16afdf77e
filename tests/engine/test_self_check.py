"""The check at load. Where a test is about the check's own logic, a second CPU backend stands for the GPU."""

import re

import pytest

from sametoken import LLM, SametokenError, SamplingParams, Transcriber
from sametoken.backends import ops
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.cuda.device import Device
from sametoken.backends.excerpt import Excerpt
from tests.support.checkpoints import SEQ2SEQ_VARIANTS, VARIANTS, edit_tensors, write_checkpoint
from tests.support.gguf_blocks import write_quantized
from tests.support.gpu import on_gpu
from tests.support.quantized import WIDTHS, gptq, quantize_folder, write_every_type

QUICK_VARIANTS = ("smollm3", "gemma4-moe", "deepseek-v3", "qwen3.5-moe", "nemotron-h", "gpt-oss", "opt-350m", "flan-t5")
FMA = re.compile(r"fma\.rn\.f32\s+(%\w+), (\S+), (\S+), (?!\1;)(\S+);")


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    monkeypatch.setattr(
        "sametoken.runtime.loaded_models.create_backend", lambda _, kv_dtype, threads: CpuBackend(1, kv_dtype)
    )
    return "cuda"


def unfuse(monkeypatch, kernel, only_one=False):
    """The driver gets PTX in which these kernels' multiply-adds round twice, or only the middle one does."""
    load = Device.load

    def load_unfused(self, ptx, name):
        if re.search(kernel, name) and (found := list(FMA.finditer(ptx))):
            start = found[len(found) // 2].start() if only_one else 0
            ptx = ptx[:start] + FMA.sub(r"mul.rn.f32 \1, \2, \3;\n\tadd.rn.f32 \1, \1, \4;", ptx[start:], int(only_one))
        return load(self, ptx, name)

    monkeypatch.setattr(Device, "load", load_unfused)


@pytest.mark.parametrize(
    "variant",
    [
        each if each in QUICK_VARIANTS else pytest.param(each, marks=pytest.mark.slow_cuda)
        for each in (*VARIANTS, *SEQ2SEQ_VARIANTS)
    ],
)
def test_a_right_device_passes_with_every_family(cpu_as_gpu, checkpoint, variant):
    LLM(checkpoint(variant), draft=None, device=cpu_as_gpu, max_num_batched_tokens=64).close()


def test_a_right_device_passes_with_speech_mixed_gguf_types_and_an_int8_cache(cpu_as_gpu, whisper, tmp_path):
    Transcriber(whisper(), device=cpu_as_gpu).close()
    LLM(write_quantized(tmp_path / "a.gguf"), device=cpu_as_gpu, kv_dtype="int8").close()


def test_a_right_device_passes_with_a_matrix_for_each_expert(cpu_as_gpu, tmp_path):
    LLM(write_every_type(tmp_path), draft=None, device=cpu_as_gpu, max_num_batched_tokens=16).close()


@pytest.mark.slow_cuda
def test_it_reaches_a_type_that_only_the_last_expert_has(emulator, tmp_path):
    def with_floats_in_the_last_expert(tensors):
        tensors |= {name: (each.float() * 1.01).half() for name, each in tensors.items() if "experts.4.up" in name}

    write_checkpoint(tmp_path, "qwen3-moe", **WIDTHS, moe_intermediate_size=128)
    edit_tensors(tmp_path, with_floats_in_the_last_expert)
    quantize_folder(tmp_path, {r"experts\.\d\.gate_proj": gptq(4, 32)})
    with LLM(tmp_path, draft=None, device="cuda", max_num_batched_tokens=16) as llm:
        checked = set(emulator.launches)
        llm.generate([[5, 6]], SamplingParams(max_tokens=2))
        assert set(emulator.launches) == checked
        assert any("_float16" in name for name in checked)


def excerpt_of(folder):
    with LLM(folder, draft=None) as llm:
        target = llm._engine.models.target
    excerpt = Excerpt(target.weights)
    graph = excerpt.of(target.model.graph)
    return graph, sum(
        each.data.nbytes for weight in excerpt.weights.values() for each in getattr(weight, "matrices", ())
    )


def test_more_layers_experts_or_tokens_add_no_weights_to_it(cpu_as_gpu, checkpoint):
    small, small_bytes = excerpt_of(checkpoint("qwen3-moe", vocab_size=4200))
    large_folder = checkpoint("qwen3-moe", vocab_size=9000, num_hidden_layers=5, num_experts=30)
    large, large_bytes = excerpt_of(large_folder)
    assert (len(large.ops), large_bytes) == (len(small.ops), small_bytes)
    assert max(op.logits.width for op in large.ops if isinstance(op, ops.Route)) == 30
    LLM(large_folder, draft=None, device=cpu_as_gpu).close()


def test_a_vocabulary_is_cut_under_a_bias_and_a_soft_cap_too(cpu_as_gpu, checkpoint):
    for variant in ("gptj", "gemma2", "bart"):
        LLM(checkpoint(variant, vocab_size=4200), draft=None, device=cpu_as_gpu).close()


@pytest.mark.parametrize(
    "variant", ["llama", *map(on_gpu, ["qwen3.5-moe", "gemma4", "deepseek-v3", "gpt-oss", "flan-t5"])]
)
def test_it_launches_every_kernel_that_the_model_does(emulator, checkpoint, variant):
    with LLM(checkpoint(variant), draft=None, device="cuda", max_num_batched_tokens=128) as llm:
        checked = set(emulator.launches)
        emulator.reset_counts()
        for length in (1, 2, 3, 7, 14, 30, 60, 120):
            llm.generate([[length] * length], SamplingParams(max_tokens=2, temperature=0.8, top_p=0.9, top_logprobs=2))
        assert set() < set(emulator.launches) <= checked


@pytest.mark.parametrize(
    ("kernel", "only_one", "message"),
    [
        ("matmul_bfloat16_64x", True, r"in a batch of \d\d, \d+ of \d+ results of Linear with .* differ, such as"),
        on_gpu("matmul_bfloat16_1x", False, "in a batch of 1, "),
        on_gpu("stage_floats", False, "results of Linear"),
        on_gpu("attend|attention", False, r"results of PagedAttention"),
        on_gpu("sampl", False, r"in sampling, it gives SampledToken"),
    ],
)
def test_a_gpu_that_rounds_a_multiply_add_twice_is_refused(gpu, checkpoint, monkeypatch, kernel, only_one, message):
    unfuse(monkeypatch, kernel, only_one)
    with pytest.raises(SametokenError, match=f"does not give the CPU's results .*{message}.* Use device='cpu'"):
        LLM(checkpoint("llama"), device=gpu)


@pytest.mark.slow_cuda
def test_a_wrong_encoder_is_refused(gpu, whisper, monkeypatch):
    unfuse(monkeypatch, "attend|attention")
    with pytest.raises(SametokenError, match=r"in the encoder, .* BidirectionalAttention"):
        Transcriber(whisper(), device=gpu)


def test_the_cpu_is_not_tuned_for_it(gpu, checkpoint, monkeypatch):
    monkeypatch.setattr("sametoken.backends.cpu.backend.tuner.tune_for", None)
    monkeypatch.setattr("sametoken.backends.cpu.backend.tuner.bfloat16_packing", None)
    monkeypatch.setattr("sametoken.backends.cpu.backend.tuner.MIN_BYTES", 0)
    LLM(checkpoint("llama"), device=gpu, max_num_batched_tokens=16).close()

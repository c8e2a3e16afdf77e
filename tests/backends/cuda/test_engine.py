"""Tiny checkpoints through the whole engine."""

import contextlib
import copy
import importlib.util
import re
from unittest import mock

import numpy as np
import pytest
import torch

import sametoken.hf
from sametoken import LLM, SametokenError, SamplingParams, Transcriber
from sametoken.backends.cuda import device
from sametoken.hf.modules import fold
from tests.support.batches import padded
from tests.support.checkpoints import GPU_VARIANTS, SCHEMA, VARIANTS, VOCAB_SIZE, build_model
from tests.support.engines import alone, assert_idle, exactly, random_prompt, vary
from tests.support.gpu import HAS_GPU, HostDevice, on_gpu
from tests.support.oracle import load_oracle, oracle_logprobs
from tests.support.whisper import build_whisper, features, noise

pytestmark = pytest.mark.gpu
WHERE = "cuda" if HAS_GPU else "cpu"  # for torch's own tensors


@contextlib.contextmanager
def counting_waits():
    with mock.patch.object(device.Device, "fetch", autospec=True, side_effect=device.Device.fetch) as fetch:
        yield fetch


@pytest.mark.parametrize("variant", ["llama", "gpt2"])
def test_a_drafted_batch_equals_its_runs_alone_and_is_near_the_cpus(unchecked_gpu, checkpoint, variant):
    prompts = [random_prompt(21), random_prompt(3, 1), random_prompt(21)[:18]]
    params = [
        exactly(7, top_logprobs=2),
        exactly(6, temperature=0.9, top_p=0.9, seed=1, repetition_penalty=1.2),
        SamplingParams(max_tokens=5, json_schema=SCHEMA),
    ]
    draft = checkpoint(variant, noise=0.03)
    with LLM(checkpoint(variant), draft=draft, draft_tokens=3, max_num_batched_tokens=16, device=unchecked_gpu) as llm:
        completions = llm.generate(prompts, params)
        assert completions == alone(llm, prompts, params)
        assert_idle(llm)
        fingerprint = llm.fingerprint
    assert 0 < sum(each.stats.accepted for each in completions) < sum(each.stats.drafted for each in completions)
    with LLM(checkpoint(variant)) as cpu:
        assert cpu.fingerprint != fingerprint
        for completion, score in zip(completions, cpu.score(prompts, [c.token_ids for c in completions]), strict=True):
            np.testing.assert_allclose(completion.logprobs, score.logprobs, atol=0.1)


def test_drafted_transcripts_equal_their_runs_alone_and_the_cpus_text(unchecked_gpu, whisper):
    clips, options = [noise(0.7, 1), noise(1.0, 2)], {"max_model_len": 16}
    settings = {"temperatures": 0, "vad": False}
    with Transcriber(whisper(), draft=whisper(noise=0.02), draft_tokens=3, device=unchecked_gpu, **options) as loaded:
        transcripts = loaded.transcribe(clips, **settings)
        with vary(loaded, drafts=(), prefix_cache=False) as reference:
            assert transcripts == [reference.transcribe(clip, **settings)[0] for clip in clips]
    assert sum(each.stats.accepted for each in transcripts)
    with Transcriber(whisper(), **options) as cpu:
        for ours, theirs in zip(transcripts, cpu.transcribe(clips, **settings), strict=True):
            assert (ours.language, ours.token_ids) == (theirs.language, theirs.token_ids)
            np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=0.1)


@pytest.mark.parametrize(
    "variant", [each if each in ("llama", "gpt2", "gemma3") else on_gpu(each) for each in GPU_VARIANTS]
)
def test_the_error_is_no_larger_than_transformers_at_the_same_type(unchecked_gpu, checkpoint, variant):
    prompt, oracle = random_prompt(150 if HAS_GPU else 24), load_oracle(checkpoint(variant))
    with LLM(checkpoint(variant), device=unchecked_gpu) as llm:
        (score,) = llm.score(prompt, top_logprobs=VOCAB_SIZE)
    ours = torch.tensor([[row[token] for token in range(VOCAB_SIZE)] for row in score.top_logprobs])
    half = type(oracle).from_pretrained(checkpoint(variant), dtype=VARIANTS[variant][1].replace("32", "16")).to(WHERE)
    theirs = half(torch.tensor([prompt], device=WHERE)).logits[0, :-1].detach().float().log_softmax(-1).cpu()
    exact = oracle_logprobs(oracle, prompt)[:-1]
    assert 0 < (ours - exact).norm() <= (theirs - exact).norm()


def test_whispers_error_is_no_larger_than_transformers_in_float16(following):
    exact, inputs = build_whisper(), features([noise(1.0, 3)])
    half, start = copy.deepcopy(exact).half().to(WHERE), torch.tensor([[257, 258, 262, 266]])
    options = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True, "language": "en"}
    ours = sametoken.hf.generate(half, input_features=inputs.to(WHERE), **options)
    ids = ours.sequences[:, :-1]
    assert torch.equal(ids[:, :4].cpu(), start)
    with torch.no_grad():
        expected = exact(inputs, decoder_input_ids=ids.cpu()).logits[0, 3:]
        theirs = half(inputs.half().to(WHERE), decoder_input_ids=ids).logits[0, 3:].float().cpu()
    assert 0 < (torch.cat(ours.logits).cpu() - expected).norm() <= (theirs - expected).norm()


def test_a_step_waits_for_the_gpu_once_and_reads_no_logits(unchecked_gpu, checkpoint):
    params = [
        exactly(4, temperature=1, top_k=9, seed=0, top_logprobs=2),
        SamplingParams(max_tokens=4, json_schema=SCHEMA),
    ]
    with LLM(checkpoint("llama"), draft=None, device=unchecked_gpu) as llm, counting_waits() as fetch:
        llm.generate([random_prompt(3), random_prompt(4)], params)
        assert llm._engine.client.call(lambda core: core.runner.costs.has_timed(2))
    assert [call.args[1].numel() for call in fetch.call_args_list] == [8] * 4


@pytest.mark.parametrize(
    ("variant", "mechanism"),
    [
        ("granitemoe", "routed experts"),
        ("qwen3.5", "gated DeltaNet"),
        ("granite-hybrid", "Mamba-2"),
        ("lfm2", "short convolutions"),
        ("gpt-oss", "attention sinks"),
        ("gemma2", "soft-capping"),
        ("gemma4", "gains"),
        ("ministral3", "scaled by their position"),
    ],
)
def test_a_mechanism_without_a_kernel_is_refused_before_its_weights_are_opened(gpu, checkpoint, variant, mechanism):
    with mock.patch("sametoken.loader.folder.FolderCheckpoint.open_tensors", None):
        for model, draft in ((variant, "llama"), ("llama", variant)):
            with pytest.raises(SametokenError, match=f"{mechanism}.* for which device='cuda' has no kernel"):
                LLM(checkpoint(model), draft=checkpoint(draft), device=gpu)


def test_new_weights_equal_a_new_load(unchecked_gpu, checkpoint):
    with LLM(checkpoint("llama", seed=1), device=unchecked_gpu) as llm:
        expected, fingerprint = llm.generate([[5, 6]], exactly(2)), llm.fingerprint
    with LLM(checkpoint("llama"), device=unchecked_gpu) as llm:
        assert llm.generate([[5, 6]], exactly(2)) != expected
        tensors = list(build_model("llama", seed=1).state_dict().items())
        for part in (tensors[::2], tensors[1::2]):  # which cuts through the stacks of matrices
            llm.load_weights(part)
        assert (llm.generate([[5, 6]], exactly(2)), llm.fingerprint) == (expected, fingerprint)


@pytest.fixture
def following(unchecked_gpu):
    """Without a GPU, the drop-in is told that a model on the CPU is on one."""
    with contextlib.nullcontext() if HAS_GPU else mock.patch("sametoken.hf.generation.device_of", return_value="cuda"):
        yield


def test_the_drop_in_follows_its_model_and_that_models_weights(following):
    model, rows = build_model("llama").to(WHERE), [random_prompt(9), random_prompt(4, 1)]

    def generate(rows, **options):
        inputs = {name: tensor.to(WHERE) for name, tensor in padded(rows, "middle").items()}
        return sametoken.hf.generate(model, **inputs, max_new_tokens=3, min_new_tokens=3, **options)[:, -3:]

    with counting_waits() as fetch, torch.inference_mode():
        batch = generate(rows, assistant_model=build_model("llama", noise=0.03))
    assert fetch.called
    assert batch.device.type == WHERE
    assert torch.equal(batch, torch.cat([generate([row]) for row in rows]))
    model.lm_head.weight.data.neg_()
    assert not torch.equal(generate(rows), batch)


def test_a_fold_sees_every_bit_and_the_order():
    data = torch.zeros(67, dtype=torch.uint8, device=WHERE)
    variants = [data, *(data.index_fill(0, data.new_tensor(at).long(), 128) for at in ([7], [15], [7, 15], [66]))]
    variants += [data.index_fill(0, data.new_tensor([at]).long(), 1 << bit) for at in range(16) for bit in range(7)]
    assert len({tuple(fold(each).tolist()) for each in variants}) == len(variants)
    assert torch.equal(fold(variants[1][3:]), fold(variants[1][3:].clone()))
    assert torch.equal(fold(data[:64]), fold(data[:64]))
    assert not data.any()


def test_the_self_check_passes(gpu, checkpoint, whisper):
    LLM(checkpoint("mistral"), device=gpu).close()
    Transcriber(whisper(), device=gpu).close()


@pytest.mark.skipif(HAS_GPU, reason="it breaks the interpreter")
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (
            lambda product: 1e-3 * (np.arange(len(product))[:, None] == 9),
            r"in chunks .* \d+ of 2408 logits differ, by up",
        ),
        (lambda product: 0.2 * product, r"the logits differ from the CPU's by \d+"),
        (lambda product: 1 / 0, "kernels do not run on the stand-in with Triton .*division by zero"),
    ],
)
def test_the_self_check_says_what_differed(gpu, checkpoint, error, message):
    from triton.runtime.interpreter import InterpreterBuilder

    def dot(self, a, b, total, *rest, exact=InterpreterBuilder.create_dot):
        result = exact(self, a, b, total, *rest)
        result.data += error(result.data - total.data)
        return result

    with mock.patch.object(InterpreterBuilder, "create_dot", dot), pytest.raises(SametokenError, match=message):
        LLM(checkpoint("llama", num_hidden_layers=1), device=gpu)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "quantize is for device='cpu'"),
        ({"threads": 2}, "threads is for device='cpu'"),
        ({"draft": "self"}, "draft='self' is a quantised copy"),
        ({"cache_tokens": 2**40}, "GB of GPU memory, and .* is available. Lower cache_tokens"),
    ],
)
def test_what_the_gpu_cannot_do_is_refused_by_name(unchecked_gpu, checkpoint, options, message):
    with pytest.raises(SametokenError, match=message):
        LLM(checkpoint("llama"), device=unchecked_gpu, **options)


def test_too_little_memory_is_an_error(unchecked_gpu, checkpoint):
    kind = device.Device if HAS_GPU else HostDevice
    with mock.patch.object(kind, "free_bytes", return_value=100), pytest.raises(SametokenError, match="of GPU memory"):
        LLM(checkpoint("llama"), device=unchecked_gpu)
    with mock.patch("torch.empty", side_effect=torch.OutOfMemoryError), pytest.raises(SametokenError, match="no room"):
        LLM(checkpoint("llama"), device=unchecked_gpu)


@pytest.mark.parametrize(
    ("name", "version", "count", "message"),
    [
        ("cuda", None, 0, "needs a CUDA build of torch"),
        ("cuda", "13.0", 0, "needs a GPU, and torch finds none"),
        ("cuda:2", "13.0", 2, "needs 3 GPUs, and torch finds only 2"),
        ("cuda", "13.0", 1, "the T4 has compute capability 7.5"),
    ],
)
def test_a_missing_gpu_is_named_before_the_model_is_sought(name, version, count, message):
    answers = {
        "is_available": count > 0,
        "device_count": count,
        "get_device_name": "T4",
        "get_device_capability": (7, 5),
    }
    with (
        mock.patch("torch.version.cuda", version),
        mock.patch.multiple(torch.cuda, **{key: mock.Mock(return_value=value) for key, value in answers.items()}),
        pytest.raises(SametokenError, match=re.escape(message)),
    ):
        LLM("/no/such/model", device=name)


def test_a_missing_extra_is_named():
    def find_spec(name):
        return None if name == "triton" else importlib.util.find_spec(name)

    with (
        mock.patch("sametoken.utils.extras.find_spec", find_spec),
        pytest.raises(ImportError, match=r"triton.*`cuda` extra"),
    ):
        LLM("/no/such/model", device="cuda")


def test_verify_runs_on_a_gpu(unchecked_gpu, checkpoint, run):
    flags = ("--device", unchecked_gpu, "--max-tokens", 1, "--temperature", 0, "--raw")
    result = run("verify", checkpoint("llama"), "a", *flags)
    assert (result.code, "all at once" in result.out, "one thread" in result.out) == (0, True, False)


@pytest.mark.parametrize("variant", ["llama", "gpt2"])  # in bfloat16, and in float32, which a GPU rounds
def test_the_digest_of_the_weights_is_the_cpus(unchecked_gpu, checkpoint, variant):
    with LLM(checkpoint(variant), draft=None, device=unchecked_gpu) as llm, LLM(checkpoint(variant)) as cpu:
        assert llm.manifest["parts"]["weights"] == cpu.manifest["parts"]["weights"]

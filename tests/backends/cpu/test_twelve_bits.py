"""bfloat16 in twelve bits loses nothing. `test_candidates` has its products."""

import numpy as np
import pytest
import safetensors.torch

from sametoken import LLM, SamplingParams
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.cpu.memory import Arena
from sametoken.backends.cpu.program import Program
from sametoken.backends.cpu.thread_pool import ThreadPool
from sametoken.backends.matrices.matrix import Stack
from sametoken.backends.matrices.twelve_bits import TwelveBitMatrix
from sametoken.backends.matrices.weights import FloatMatrix
from sametoken.backends.steps import Count
from sametoken.errors import ModelError
from sametoken.migrations import manifests
from sametoken.models.loaded_model import LoadedModel
from sametoken.utils.floats import BFLOAT16
from tests.support.candidates import use_twelve_bits


@pytest.fixture(scope="module")
def pool():
    yield (pool := ThreadPool(2))
    pool.close()


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(BFLOAT16)


def assert_holds(pool, values, *cuts):
    matrix = TwelveBitMatrix.pack(np.split(values, cuts), None, pool, Arena(), None)
    assert type(matrix) is TwelveBitMatrix
    bits, ids = values.astype(BFLOAT16).view(np.uint16), np.arange(len(values), dtype=np.int32)[::-1].copy()
    assert np.array_equal(matrix.unpack(slice(None), pool)[: len(values)].view(np.uint16), bits)
    rows = np.zeros((len(ids), matrix.depth), np.float32)
    pool.run(Program([matrix.lookup_step(ids, Count(len(ids)), rows, matrix.depth)]))
    assert np.array_equal(rows[:, : values.shape[1]].view(np.uint32), bits[ids].astype(np.uint32) << 16)
    return matrix


def test_every_value_survives_among_others_of_any_size(pool, monkeypatch):
    monkeypatch.setattr("sametoken.backends.matrices.twelve_bits._MAX_EXCEPTIONS", 1)
    every = np.arange(2**16, dtype=np.uint16)
    by_size = every[np.argsort(every & 0x7FFF, kind="stable")]  # so that few are exceptions
    for order in (every, by_size, np.random.default_rng(0).permutation(every)):
        for depth in (2, 128, 512):
            assert_holds(pool, order.view(BFLOAT16).reshape(-1, depth))


@pytest.mark.parametrize(("shape", "cuts"), [((256, 128), ()), ((300, 667), (32, 64)), ((333, 40), (7,))])
def test_parts_of_any_shape_and_type_are_packed(pool, shape, cuts):
    assert_holds(pool, normal(*shape), *cuts)
    assert_holds(pool, np.asfortranarray(normal(*shape), np.float32), *cuts)


def test_normal_weights_take_little_more_than_twelve_bits(pool):
    matrix = assert_holds(pool, normal(512, 2048))
    assert matrix.side.nbytes > 0
    assert 8 * (matrix.data.nbytes + matrix.side.nbytes) / (512 * 2048) < 12.2


def test_pruned_weights_stay_in_sixteen_bits_and_take_no_more_memory(pool):
    values, arena = normal(64, 256) * (np.arange(256) % 2).astype(BFLOAT16), Arena()
    start = arena.take((0,), np.uint8).base
    matrix = TwelveBitMatrix.pack([values], None, pool, arena, None)
    assert (type(matrix), matrix.data.ctypes.data) == (FloatMatrix, start.ctypes.data)
    assert np.array_equal(matrix.unpack(slice(None), pool), values)


def test_other_floats_stay_as_they_are(pool):
    values = normal(64, 64).astype(np.float32)
    values[-1, -1] = 1 + 2**-20
    assert np.array_equal(TwelveBitMatrix.pack([values], None, pool, Arena(), None).unpack(slice(None), pool), values)


def test_another_backend_updates_a_small_matrix_in_place(pool):
    """As in the drop-in, which makes a backend for each update."""
    backend = CpuBackend(1)
    old = Stack((TwelveBitMatrix.pack([normal(256, 128)], None, pool, Arena(), None),), (range(256),))
    new = backend.load_matrix([-normal(256, 128)], old)
    assert new.matrices[0].data is old.matrices[0].data
    assert np.array_equal(backend.read_weight(new), -normal(256, 128))


def test_an_update_that_fails_midway_leaves_a_model_that_computes_with_its_weights(checkpoint, monkeypatch):
    use_twelve_bits(monkeypatch.setattr)
    name, read = "model.embed_tokens.weight", LoadedModel._read
    trained = safetensors.torch.load_file(checkpoint("llama", seed=1) / "model.safetensors")
    trained[name][::40, 0] = 0  # a few exceptions

    def read_only_the_embedding(model, weight, *rest):
        if not name.endswith(weight.name):
            raise ModelError("the file is damaged")
        return read(model, weight, *rest)

    def logprobs(llm):
        return llm.generate([list(range(5, 45))], SamplingParams(max_tokens=6, top_logprobs=2))[0].logprobs

    with LLM(checkpoint("llama"), draft=None) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(LoadedModel, "_read", read_only_the_embedding)
            with pytest.raises(ModelError, match="damaged"):
                llm.load_weights({each: trained[each] for each in (name, "model.norm.weight")})
        after_failure = logprobs(llm)
        llm.load_weights({name: trained[name]})
        assert after_failure == logprobs(llm)


@pytest.mark.parametrize("variant", ["llama", "qwen3.5-moe"])
def test_outputs_fingerprints_and_old_manifests_do_not_depend_on_the_packing(checkpoint, monkeypatch, variant):
    trained = safetensors.torch.load_file(checkpoint(variant, seed=1) / "model.safetensors")
    pruned = {name: values * (values > 0) for name, values in trained.items()}

    def observe():
        with LLM(checkpoint(variant), draft=None) as llm:
            target, found, kinds = llm._engine.models.target, [], []
            for tensors in (None, trained, pruned, trained):
                if tensors:
                    llm.load_weights(tensors)
                (result,) = llm.generate([list(range(5, 45))], SamplingParams(max_tokens=6, top_logprobs=2))
                weights, backend = target.weights.values(), llm._engine.client.call(lambda core: core.runner.backend)
                old_digests = [manifests._weight_digest(weight, backend) for weight in weights]
                found.append((result.token_ids, result.logprobs, result.top_logprobs, llm.fingerprint, old_digests))
                kinds.append({type(matrix) for weight in weights for matrix in getattr(weight, "matrices", ())})
            return found, kinds

    expected, _ = observe()
    use_twelve_bits(monkeypatch.setattr)
    actual, kinds = observe()
    assert actual == expected
    assert all(TwelveBitMatrix in each for each in kinds)

"""Checks at load that a GPU keeps the guarantee, which rests on its compiler and its tensor cores."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..backends.cache_spec import pages_for
from ..backends.interface import Backend, Capacity, KVCache, Span, Weights
from ..backends.sampling import SampledToken, SamplingMetadata, SamplingSettings
from ..errors import SametokenError
from ..models.layers.module import Weight
from ..models.loaded_model import LoadedModel
from ..models.model import Model

_NUM_TOKENS = 72  # past a tile of rows and a block of keys
_NUM_COMPARED = 8  # the last tokens, whose logits depend on all the others
_PROBE_TOKENS, _PROBE_VOCAB_SIZE = 24, 512
_TOLERANCE = 0.04  # of the values' size. Rounding to bfloat16 accounts for about a tenth of it
_SETTINGS = SamplingSettings(temperature=0.9, top_p=0.9, noise_key=1, num_top_logprobs=2, processed_logprobs=True)

_Plan: TypeAlias = Sequence[tuple[int, int]]  # for each pass, the rows of another sequence and then ours


def check(loaded: LoadedModel, backend: Backend, reference: Backend) -> None:
    try:
        _check_bits(loaded, backend)
        _check_values(loaded, backend, reference)
    except SametokenError:
        raise
    except Exception as error:  # Triton and CUDA raise many kinds, for a missing C compiler or an old driver
        raise SametokenError(f"the kernels do not run on the {backend.name}: {error}") from error


def _check_bits(loaded: LoadedModel, backend: Backend) -> None:
    """The model itself reads one sequence in several batches."""
    length = min(_NUM_TOKENS, loaded.model.num_positions)
    trial, first = _Trial(loaded.model, loaded.weights, backend, length), max(0, length - _NUM_COMPARED)
    plans = {
        "in chunks and single tokens": [(0, first // 3), (0, first - first // 3 + 1), (0, 1), (0, 1), (0, length)],
        "beside another sequence": [(3, first + 2), (length - 4, 1), (1, length)],
    }
    logits, tokens = trial.run([(0, length)])
    for name, plan in plans.items():
        other_logits, other_tokens = trial.run(plan)
        if num_differing := int((logits.view(np.uint32) != other_logits.view(np.uint32)).sum()):
            what = f"{num_differing} of {logits.size} logits differ, by up to {np.abs(logits - other_logits).max():.2g}"
        elif repr(tokens) != repr(other_tokens):
            what = "the same logits give other tokens or log-probabilities"
        else:
            continue
        raise SametokenError(
            f"the self-check failed on the {backend.name}: when {loaded.name} reads a prompt {name} and not all at"
            f" once, {what}. Outputs would depend on the batch. Try another Triton version, or device='cpu'"
        )


def _check_values(loaded: LoadedModel, backend: Backend, reference: Backend) -> None:
    """One layer of the model's shape. Its weights are random, so that rounding errors have a known size."""
    model = loaded.model
    first_matrix = next(weight for weight in model.layers[0].weights() if not weight.is_vector)
    dtype = backend.read_weight(loaded.weights[first_matrix]).dtype
    probe = replace(
        model,
        embed_tokens=replace(model.embed_tokens, num_embeddings=_PROBE_VOCAB_SIZE),
        lm_head=replace(model.lm_head, out_features={"lm_head": _PROBE_VOCAB_SIZE}),
        embed_positions=model.embed_positions and replace(model.embed_positions, num_embeddings=_PROBE_TOKENS),
        layers=model.layers[:1],
        encoder=model.encoder.with_one_layer() if model.encoder and loaded.has_encoder else None,
    )

    def results(backend: Backend) -> dict[str, NDArray[Any]]:
        weights: Weights = {weight: _random_weight(backend, dtype, weight) for weight in probe.weights()}
        found = {"logits": _Trial(probe, weights, backend, _PROBE_TOKENS).run([(0, _PROBE_TOKENS)])[0]}
        if probe.encoder:
            encode = backend.compile_fixed(probe.encoder.graph, weights)
            found["encoder's outputs"] = encode(_random(probe.encoder.input_shape))["hidden_states"]
        return found

    for (name, ours), expected in zip(results(backend).items(), results(reference).values(), strict=True):
        if not (error := float(np.linalg.norm(ours - expected) / np.linalg.norm(expected))) <= _TOLERANCE:
            raise SametokenError(
                f"the self-check failed on the {backend.name}: in a layer of {loaded.name}'s shape, the {name} differ"
                f" from the CPU's by {error:.1%}, and {_TOLERANCE:.0%} is allowed. Try another Triton version"
            )


class _Trial:
    """Two sequences with fixed pages, and no scheduler."""

    def __init__(self, model: Model, weights: Weights, backend: Backend, length: int) -> None:
        layout, own = model.cache_layout, pages_for(length)
        self._length, self._vocab_size, self._num_groups = length, model.vocab_size, len(layout.groups)
        self._tables = (range(own), range(own, 2 * own))
        self._encoder_pages = range(2 * own, 2 * own + pages_for(layout.encoder_length))
        cache = KVCache.allocate(backend, layout, [self._encoder_pages.stop] * self._num_groups)
        self._forward = backend.compile(model.graph.select("logits"), weights, cache, Capacity(2 * length, 2, length))
        if layout.encoder_length:
            write_cache = backend.compile_fixed(model.cross_attention_graph, weights, cache)
            write_cache(_random((layout.encoder_length, model.hidden_size)), self._encoder_pages)

    def run(self, plan: _Plan) -> tuple[NDArray[Any], list[SampledToken]]:
        self._tables = self._tables[::-1]  # so that no run can lean on what the last one left in the cache
        logits, tokens = [], []
        starts = zip(*(accumulate(counts, initial=0) for counts in zip(*plan, strict=True)), strict=True)
        for (other_start, start), (num_others, count) in zip(starts, plan, strict=False):
            ours, other = self._span(0, start, count), self._span(1, other_start, num_others)
            if ours.token_ids:
                result = self._forward([other, ours] if other.token_ids else [ours])
                rows = range(other.num_logits, other.num_logits + ours.num_logits)
                logits += [result.read("logits", row) for row in rows]
                tokens += result.sample([SamplingMetadata(row, _SETTINGS) for row in rows])
        return np.array(logits), tokens

    def _span(self, sequence: int, start: int, count: int) -> Span:
        indices = range(self._length)[start : start + count]
        token_ids = [(37 * index + 11 * sequence + 5) % self._vocab_size for index in indices]
        num_logits = sum(index >= self._length - _NUM_COMPARED for index in indices)
        tables = [self._tables[sequence]] * self._num_groups
        return Span(token_ids, indices, start, tables, num_logits, self._encoder_pages)


def _random_weight(backend: Backend, dtype: np.dtype[Any], weight: Weight) -> Any:
    if weight.is_vector:
        is_gain = weight.name.endswith("weight")
        return backend.load_vector(is_gain + _random(weight.shape, 0.1))
    return backend.load_matrix([_random(weight.shape, weight.shape[1] ** -0.5, dtype)])


def _random(shape: tuple[int, ...], scale: float = 1.0, dtype: Any = np.float32) -> NDArray[Any]:
    """They repeat after a prime number of values, which is much quicker than drawing them all."""
    values = np.random.default_rng(shape).standard_normal(min(1_000_003, math.prod(shape)), np.float32)
    return np.resize((values * np.float32(scale)).astype(dtype), shape)

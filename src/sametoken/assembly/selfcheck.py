"""Checks at load that a GPU keeps the guarantee, which rests on its compiler and its tensor cores."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..backends.choice import Choice, Pick, Policy
from ..backends.interface import Backend, Capacity, Span, pages_for
from ..errors import SametokenError
from ..models.architecture import Architecture
from ..models.decoder import Decoder
from ..models.layout import Layout, Weight
from ..models.network import Network

_NUM_TOKENS = 72  # past a tile of rows and a block of keys
_NUM_COMPARED = 8  # the last tokens, whose logits depend on all the others
_PROBE_TOKENS, _PROBE_VOCABULARY = 24, 512
_TOLERANCE = 0.04  # of the values' size. Rounding to bfloat16 accounts for about a tenth of it
_POLICY = Policy(temperature=0.9, top_p=0.9, noise_key=1, num_top_logprobs=2, processed_logprobs=True)

_Plan: TypeAlias = Sequence[tuple[int, int]]  # for each pass, the rows of another sequence and then ours
_Outcome: TypeAlias = tuple[NDArray[Any], list[Pick]]


def check(network: Network, backend: Backend, reference: Backend) -> None:
    try:
        _check_bits(network, backend)
        _check_values(network, backend, reference)
    except SametokenError:
        raise
    except Exception as error:  # Triton and CUDA raise many kinds, for a missing C compiler or an old driver
        raise SametokenError(f"the kernels do not run on the {backend.name}: {error}") from error


def _check_bits(network: Network, backend: Backend) -> None:
    """The model itself reads one sequence in several batches."""
    length = min(_NUM_TOKENS, network.architecture.num_positions)
    trial, first = _Trial(network.decoder, backend, length), max(0, length - _NUM_COMPARED)
    plans = {
        "in chunks and single tokens": [(0, first // 3), (0, first - first // 3 + 1), (0, 1), (0, 1), (0, length)],
        "beside another sequence": [(3, first + 2), (length - 4, 1), (1, length)],
    }
    logits, picks = trial.run([(0, length)])
    for name, plan in plans.items():
        other_logits, other_picks = trial.run(plan)
        if num_differing := int((logits.view(np.uint32) != other_logits.view(np.uint32)).sum()):
            what = f"{num_differing} of {logits.size} logits differ, by up to {np.abs(logits - other_logits).max():.2g}"
        elif repr(picks) != repr(other_picks):
            what = "the same logits give other tokens or log-probabilities"
        else:
            continue
        raise SametokenError(
            f"the self-check failed on the {backend.name}: when {network.name} reads a prompt {name} and not all at"
            f" once, {what}. Outputs would depend on the batch. Try another Triton version, or device='cpu'"
        )


def _check_values(network: Network, backend: Backend, reference: Backend) -> None:
    """One layer of the model's shape. Its weights are random, so that rounding errors have a known size."""
    model, dtype = network.architecture, backend.read_weight(network.decoder.layers[0].attention_out.matrix).dtype
    encoder = dataclasses.replace(model.encoder, num_layers=1) if network.encoder and model.encoder else None
    probe = dataclasses.replace(
        model, layers=model.layers[:1], vocab_size=_PROBE_VOCABULARY, num_positions=_PROBE_TOKENS
    )

    def results(backend: Backend) -> dict[str, NDArray[Any]]:
        layout = Layout(probe, functools.partial(_random_weight, backend, dtype))
        found = {
            "logits": _Trial(layout.decoder(shares_head=False), backend, _PROBE_TOKENS).run([(0, _PROBE_TOKENS)])[0]
        }
        if encoder:
            shape = (2 * encoder.length, encoder.num_bands)
            found["encoder's outputs"] = backend.prepare_block(layout.encoder(encoder).forward, shape)(_random(shape))
        return found

    for (name, ours), expected in zip(results(backend).items(), results(reference).values(), strict=True):
        if not (error := float(np.linalg.norm(ours - expected) / np.linalg.norm(expected))) <= _TOLERANCE:
            raise SametokenError(
                f"the self-check failed on the {backend.name}: in a layer of {network.name}'s shape, the {name} differ"
                f" from the CPU's by {error:.1%}, and {_TOLERANCE:.0%} is allowed. Try another Triton version"
            )


class _Trial:
    def __init__(self, decoder: Decoder, backend: Backend, length: int) -> None:
        model: Architecture = decoder.architecture
        own, source = pages_for(length), pages_for(model.source_length)
        self._backend, self._length, self._vocab_size = backend, length, model.vocab_size
        self._tables, self._source = (range(own), range(own, 2 * own)), range(2 * own, 2 * own + source)
        cache = backend.new_cache(len(model.layers), model.heads, self._source.stop)
        capacity = Capacity(2 * length, 2, self._source.stop, length, model.source_length)
        self._forward = backend.prepare(decoder.forward, cache, capacity)
        if model.encoder:
            shape = (model.source_length, model.width)
            backend.prepare_block(decoder.store_source, shape, cache)(_random(shape), self._source)

    def run(self, plan: _Plan) -> _Outcome:
        self._tables = self._tables[::-1]  # so that no run can lean on what the last one left in the cache
        logits, picks = [], []
        ends = zip(*(accumulate(counts, initial=0) for counts in zip(*plan, strict=True)), strict=True)
        for (other_start, start), (num_others, count) in zip(ends, plan, strict=False):
            ours, other = self._span(0, start, count), self._span(1, other_start, num_others)
            if ours.token_ids:
                result = self._forward([other, ours] if other.token_ids else [ours])
                rows = range(other.num_logits, other.num_logits + ours.num_logits)
                logits += [self._backend.read_logits(result, row) for row in rows]
                picks += self._backend.choose(result, [Choice(row, _POLICY) for row in rows])
        return np.array(logits), picks

    def _span(self, sequence: int, start: int, count: int) -> Span:
        indices = range(self._length)[start : start + count]
        token_ids = [(37 * index + 11 * sequence + 5) % self._vocab_size for index in indices]
        num_logits = sum(index >= self._length - _NUM_COMPARED for index in indices)
        return Span(token_ids, indices, start, self._tables[sequence], num_logits, self._source)


def _random_weight(backend: Backend, dtype: np.dtype[Any], weight: Weight) -> Any:
    shape = (sum(shape[0] for shape in weight.shapes), math.prod(weight.shapes[0][1:]))
    if weight.is_vector:
        is_gain = weight.names[0].endswith("weight")
        return backend.load_vector(is_gain + _random(shape[:1], 0.1))
    return backend.load_matrix([_random(shape, shape[1] ** -0.5, dtype)])


def _random(shape: tuple[int, ...], scale: float = 1.0, dtype: Any = np.float32) -> NDArray[Any]:
    """They repeat after a prime number of values, which is much quicker than drawing them all."""
    values = np.random.default_rng(shape).standard_normal(min(1_000_003, math.prod(shape)), np.float32)
    return np.resize((values * np.float32(scale)).astype(dtype), shape)

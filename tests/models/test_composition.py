"""What follows from composing a model of modules."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from sametoken.backends.cache_spec import Heads
from sametoken.backends.devices import create_backend
from sametoken.backends.interface import Capacity, KVCache, Span
from sametoken.backends.ops import Rope
from sametoken.loader.locate import open_checkpoint
from sametoken.models.families import build_model, llama
from sametoken.models.fingerprint import serialize
from sametoken.models.layers import ParallelLayer, RMSNorm
from sametoken.models.loaded_model import LoadedModel
from tests.support.engines import random_prompt
from tests.support.oracle import load_oracle


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    with contextlib.closing(
        create_backend("cpu" if request.param == "cpu" else request.getfixturevalue("gpu"))
    ) as each:
        yield each


def compile_pass(model, weights, backend):
    """A function from tokens, and where a chunk of them starts and stops, to the result for its last row."""
    num_groups = len(model.cache_layout.groups)
    cache = KVCache.allocate(backend, model.cache_layout, [4] * num_groups)
    run = backend.compile(model.graph, weights, cache, Capacity(32, 1, 64))
    return lambda ids, start, stop: run([Span(ids[start:stop], range(start, stop), start, [range(4)] * num_groups, 1)])


def test_the_graph_has_hidden_states_beside_its_logits(checkpoint, backend):
    opened, prompt = open_checkpoint(checkpoint("llama")), random_prompt(7)
    loaded = LoadedModel("llama", build_model(opened.config), opened.open_tensors())
    loaded.load(backend)
    result = compile_pass(loaded.model, loaded.weights, backend)(prompt, 0, 7)
    with torch.no_grad():
        expected = load_oracle(checkpoint("llama"))(torch.tensor([prompt]), output_hidden_states=True)
    for name, values in (("hidden_states", expected.hidden_states[-1]), ("logits", expected.logits)):
        np.testing.assert_allclose(result.read(name, 0), values[0, -1], atol=1e-4 if backend.name == "cpu" else 0.1)


def test_layers_may_differ_in_their_heads_and_windows(checkpoint, backend):
    cfg, random = llama.read_config(open_checkpoint(checkpoint("llama")).config), np.random.default_rng(0)
    wide = replace(llama.attention(replace(cfg, heads=Heads(2, 2, 20)), 1), sliding_window=5)
    model = llama.model(cfg, [llama.layer(cfg, 0, llama.attention(cfg, 0)), llama.layer(cfg, 1, wide)])
    values = {
        weight: random.normal(weight.is_vector, 0.2, weight.shape).astype(np.float16) for weight in model.weights()
    }
    prompt, rows = random_prompt(20), []
    for each in (backend, create_backend("cpu", threads=1)):
        weights = {w: each.load_vector(v) if w.is_vector else each.load_matrix([v]) for w, v in values.items()}
        run = compile_pass(model, weights, each)
        rows.append(run(prompt, 0, 20).read("logits", 0))
        assert np.array_equal([run(prompt, *chunk).read("logits", 0) for chunk in ((0, 17), (17, 20))][-1], rows[-1])
    assert len(model.cache_layout.groups) == 2
    np.testing.assert_allclose(*rows, atol=0.05)


def test_the_fingerprint_covers_every_setting_of_its_modules(checkpoint):
    model = build_model(open_checkpoint(checkpoint("llama")).config)
    first, layer = model.layers

    def with_layer(**changes):
        return replace(model, layers=(first, replace(layer, **changes)))

    models = [
        model,
        replace(model, embedding_scale=2.0),
        replace(model, max_position_embeddings=99),
        replace(model, layers=(first, ParallelLayer(**{k: v for k, v in vars(layer).items() if v not in (None, 1)}))),
        with_layer(residual_multiplier=0.5),
        with_layer(ffn=replace(layer.ffn, activation="relu")),
        with_layer(ffn_norm=replace(layer.ffn_norm, eps=0.1)),
        with_layer(ffn_output_norm=RMSNorm("more", 72, 0.1)),
        with_layer(mixer_output_norm=RMSNorm("more", 72, 0.1)),
    ]
    changes = {"scale": 0.5, "rope": None, "sliding_window": 9, "heads": Heads(3, 1, 24)}
    models += [with_layer(mixer=replace(layer.mixer, **{name: value})) for name, value in changes.items()]
    models.append(with_layer(mixer=replace(layer.mixer, rope=Rope(layer.mixer.rope.frequencies, 2.0))))
    assert len(set(map(serialize, models))) == len(models)

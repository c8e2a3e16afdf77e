"""The choice of experts beside a plain NumPy twin."""

import numpy as np
import pytest
from scipy import special

from sametoken.backends import ops
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.graph import Tracer
from sametoken.backends.ops import ExpertGroups, Routing
from tests.support.graphs import Weights


def route(logits, routing, bias=None):
    """Each row's experts, and their weights."""
    backend, graph = CpuBackend(1), Tracer()
    weights, x = Weights(backend), graph.input(*logits.shape)
    out, choice_bias = ops.Tensor.new(x.rows, 2 * routing.top_k), None if bias is None else weights.vector(bias)
    routed = graph.finish(routes=graph.record(ops.Route(out, x, routing, choice_bias, None)))
    routes = backend.compile_fixed(routed, weights)(np.float32(logits))["routes"].copy()
    backend.close()
    return routes[:, : routing.top_k].astype(int), routes[:, routing.top_k :]


def first_best(values, count):
    return np.sort(np.argsort(-values, kind="stable")[:count])


def twin(logits, routing, bias):
    scores = special.expit(logits) if routing.scoring == "sigmoid" else special.softmax(logits)
    groups = routing.groups or ExpertGroups(1, 1, 1)
    ranks = (scores if bias is None else scores + bias).reshape(groups.count, -1)
    kept = first_best(np.sort(ranks)[:, -groups.scored_by :].sum(1), groups.top_k)
    ids = first_best(np.where(np.isin(range(groups.count), kept)[:, None], ranks, -np.inf).ravel(), routing.top_k)
    return ids, routing.scale * scores[ids] / (scores[ids].sum() if routing.renormalize else 1)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("num_experts", "top_k", "groups", "renormalize"),
    [
        (256, 8, ExpertGroups(8, 4, 2), True),
        (160, 6, ExpertGroups(8, 3, 1), False),
        (38, 6, ExpertGroups(19, 3, 2), False),
        (21, 2, ExpertGroups(21, 17, 1), True),
        (512, 22, None, True),
    ],
)
def test_routing_agrees_with_its_twin(num_experts, top_k, groups, renormalize, scoring, has_bias):
    random = np.random.default_rng(0)
    logits = random.standard_normal((40, num_experts), np.float32)
    bias = random.standard_normal(num_experts, np.float32) / 50 if has_bias else None
    routing = Routing(top_k, scoring, renormalize, 2.5, 1e-20, groups)
    ids, weights = route(logits, routing, bias)
    expected_ids, expected_weights = zip(*(twin(np.float64(row), routing, bias) for row in logits), strict=True)
    np.testing.assert_array_equal(ids, expected_ids)
    np.testing.assert_allclose(weights, expected_weights, 1e-5)


@pytest.mark.parametrize(("scored_by", "expected"), [(1, [[0, 1, 2], [3, 4, 6]]), (2, [[0, 1, 2], [6, 9, 10]])])
def test_of_equal_groups_and_equal_experts_the_first_are_chosen(scored_by, expected):
    logits = np.array([[0] * 12, [0, 0, 0, 2, 0, 0, 2, 0, 0, 2, 2, 0]])
    logits[1, 3] -= scored_by - 1
    assert route(logits, Routing(3, "sigmoid", groups=ExpertGroups(4, 2, scored_by)))[0].tolist() == expected


def test_a_negative_bias_does_not_let_in_the_experts_of_a_dropped_group():
    routing = Routing(2, "sigmoid", groups=ExpertGroups(2, 1, 2))
    assert route(np.zeros((1, 4)), routing, np.float32([-9, -9, -5, -6]))[0].tolist() == [[2, 3]]


def test_tiny_scores_are_still_normalised():
    assert route(np.full((1, 4), -30), Routing(2, "sigmoid", eps=1e-20))[1] == pytest.approx(0.5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ids_are_valid_whatever_the_logits_and_the_bias_are(scoring):
    values = np.random.default_rng(0).choice(np.float32([np.nan, np.inf, -np.inf, 1]), (200, 12))
    ids, _ = route(values, Routing(4, scoring, groups=ExpertGroups(6, 2, 2)), values[0])
    assert (np.diff(ids, prepend=-1, append=12) > 0).all()

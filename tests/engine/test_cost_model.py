"""The cost model on timings that are made up, so no model runs."""

import math
import random

import numpy as np
import pytest

from sametoken.engine.cost_model import CostModel, Workload
from sametoken.loader.config import Config
from sametoken.models.families import build_model

SHAPE = {"hidden_size": 72, "intermediate_size": 151, "num_attention_heads": 6, "num_key_value_heads": 1}
MODEL = build_model(Config({"model_type": "mistral", "vocab_size": 301, "num_hidden_layers": 1, **SHAPE}, "simulated"))
PROMPT = Workload(400, 1, 400, 80_000)


def tiny_seconds(workload):
    """Nearly all is overhead, and a sliding window makes the context free."""
    return 3.5e-5 + 6e-7 * workload.rows


def test_a_long_conversation_leaves_every_estimate_near_the_truth():
    costs, draw = CostModel(MODEL, 2), random.Random(0)
    costs.record(Workload(12, 1, 12, 78), 2e-4)  # the first pass is cold
    for context in range(18, 750 * 18, 18):
        for workload in [Workload(13, 1, context, 13 * context), *[Workload(1, 1, context, context)] * 5]:
            costs.record(workload, tiny_seconds(workload) * draw.uniform(0.9, 1.1))
    assert costs.seconds(workload) == pytest.approx(tiny_seconds(workload), rel=0.2)
    assert 0.1 < costs.seconds(PROMPT) / tiny_seconds(PROMPT) < 10  # no such pass has been timed
    for _ in range(3):
        costs.record(PROMPT, tiny_seconds(PROMPT))
    assert costs.seconds(PROMPT) == pytest.approx(tiny_seconds(PROMPT), rel=0.2)


@pytest.mark.parametrize("powers", [3, 9, 300])
def test_any_timings_give_estimates_that_are_finite_and_not_negative(powers):
    costs, draw = CostModel(MODEL, 2), random.Random(0)
    for _ in range(2000):
        rows, context = draw.choice([1, 2, 13, 100, 512]), 10 ** draw.uniform(0, 6)
        workload = Workload(rows, draw.randint(0, rows), context, context * rows)
        costs.record(workload, draw.choice([10 ** draw.uniform(-powers, 0)] * 20 + [math.nan, math.inf, -1.0, 0.0]))
        assert 0 <= costs.seconds(workload) < math.inf
        assert np.isfinite(costs.extra_seconds(workload, 4, context)).all()

"""No estimate, controller or drafter can fail a request or change its output."""

import math

import numpy as np
import pytest

from sametoken import LLM
from sametoken.engine.cost_model import CostModel
from sametoken.spec_decode.acceptance import AcceptanceEstimator
from sametoken.spec_decode.controller import Controller
from sametoken.spec_decode.draft_model import ModelDrafter
from sametoken.spec_decode.lookup import LookupDrafter
from tests.support.engines import alone, assert_idle, exactly, random_prompt, vary

PROMPTS, PARAMS = [random_prompt(6, seed) * 3 for seed in range(3)], exactly(24)
PARTS = {
    CostModel: ("record", "seconds", "extra_seconds", "seconds_by_analogy"),
    AcceptanceEstimator: ("rate", "accept_probs", "update", "release"),
    Controller: ("propose", "clear"),
    LookupDrafter: ("extend", "extend_seconds", "release", "clear"),
    ModelDrafter: ("extend_seconds", "catch_up_seconds", "clear"),
}


@pytest.fixture(scope="module")
def drafting(checkpoint):
    with LLM(checkpoint(), draft=checkpoint(noise=0.08), threads=1) as llm:
        yield llm, alone(llm, PROMPTS, PARAMS)


def assert_unharmed(llm, expected, **options):
    with vary(llm, **options) as engine:
        assert engine.generate(PROMPTS, PARAMS) == expected
        engine._engine.client.call(lambda core: core.clear_caches())
        assert_idle(engine)


@pytest.mark.parametrize(("owner", "name"), [(owner, name) for owner, names in PARTS.items() for name in names])
def test_a_part_that_raises_or_returns_nonsense_changes_nothing(drafting, monkeypatch, caplog, owner, name):
    for answer in (lambda: 1 / 0, lambda: math.nan, lambda: math.inf, lambda: -1.0, lambda: 0.0, lambda: None):
        calls = []
        monkeypatch.setattr(owner, name, lambda *_, answer=answer, calls=calls, **__: calls.append(1) or answer())
        caplog.clear()
        with np.errstate(all="ignore"):
            assert_unharmed(*drafting)
        assert calls
        assert len(caplog.records) <= 2  # one for each model or drafter, however often it recurs
    caplog.clear()


@pytest.mark.parametrize("draft", [[5] * 1000, [5, -1], [301], [1.5], None])
def test_a_proposal_is_cut_to_its_room_and_the_vocabulary(drafting, monkeypatch, caplog, draft):
    monkeypatch.setattr(Controller, "propose", lambda self, room, *_, **__: dict.fromkeys(room, draft))
    assert_unharmed(*drafting, max_num_batched_tokens=32)
    caplog.clear()


def test_a_draft_model_that_fails_in_a_pass_gives_back_its_pages(drafting, monkeypatch, caplog):
    monkeypatch.setattr(ModelDrafter, "_forward", lambda *_: 1 / 0)
    assert_unharmed(*drafting, drafts=drafting[0]._engine.models.all[1:], draft_tokens=3)
    assert "a drafter failed" in caplog.text
    caplog.clear()

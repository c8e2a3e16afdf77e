"""`load_weights`."""

import time

import numpy as np
import pytest
import torch

from sametoken import LLM, SametokenError
from tests.support.checkpoints import VARIANTS, build_model, named_weights
from tests.support.engines import assert_idle, exactly, random_prompt, record_spans

PROMPT = random_prompt(40)


def identity(llm):
    return llm.fingerprint, llm.generate(PROMPT, exactly(8))


@pytest.mark.parametrize("variant", VARIANTS)
def test_tensors_loaded_one_at_a_time_equal_the_checkpoint_that_holds_them(checkpoint, variant):
    with LLM(checkpoint(variant), draft=checkpoint(variant)) as llm, LLM(checkpoint(variant, noise=0.08)) as trained:
        before = identity(llm)
        for name, tensor in named_weights(build_model(variant, noise=0.08)):
            llm.load_weights([(name, tensor)])
        after = identity(llm)
        assert after == identity(trained)
        assert (after[0] != before[0], after[1] != before[1], after[1][0].stats.cached_tokens) == (True, True, 0)
        llm.load_weights(build_model(variant).state_dict())
        assert identity(llm) == before
        assert_idle(llm)


def test_float32_values_are_not_rounded_to_the_checkpoints_type(llm, folder):
    model, name = build_model("llama").float(), "model.layers.0.self_attn.k_proj.weight"
    model.get_parameter(name).data += 1e-5
    model.save_pretrained(folder)
    llm.load_weights({name: model.get_parameter(name).detach().numpy()})
    with LLM(folder) as saved:
        assert identity(llm) == identity(saved)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"model.layers.9.mlp.up_proj.weight": torch.zeros(151, 72)}, "no weight called layers.9"),
        ({"lm_head.weight": torch.zeros(300, 72)}, r"the shape \(300, 72\)"),
        ({"lm_head.weight": np.zeros((301, 72))}, "the type float64"),
        ({"lm_head.weight": [[0.0]]}, "must be a NumPy array or a torch tensor"),
        ({"lm_head.weight": torch.zeros(301, 72, device="meta")}, "not whole in memory"),
    ],
)
def test_one_bad_tensor_changes_nothing(llm, bad, message):
    before = identity(llm)
    with pytest.raises(SametokenError, match=message):
        llm.load_weights({"model.embed_tokens.weight": torch.zeros(301, 72), **bad})
    assert identity(llm) == before


def test_a_request_under_way_finishes_on_the_old_weights(llm):
    expected = llm.generate(PROMPT, exactly(40))
    record_spans(llm, lambda spans: time.sleep(0.005))
    weights, stream = build_model("llama", seed=1).state_dict(), llm.stream(PROMPT, exactly(40))
    next(stream)
    llm.load_weights(weights)
    assert [list(stream)[-1].completion] == expected != llm.generate(PROMPT, exactly(40))


def test_a_quantised_model_takes_whole_stacks_only(checkpoint):
    weights = build_model("llama", noise=0.08).state_dict()
    with (
        LLM(checkpoint("llama"), quantize="int8") as llm,
        LLM(checkpoint("llama", noise=0.08), quantize="int8") as trained,
    ):
        with pytest.raises(SametokenError, match=r"give .*q_proj.*k_proj.*v_proj.* in one call"):
            llm.load_weights({name: tensor for name, tensor in weights.items() if "k_proj" not in name})
        llm.load_weights(weights)
        assert identity(llm) == identity(trained)

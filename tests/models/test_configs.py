import pytest

from sametoken import LLM, SametokenError
from tests.support.checkpoints import LLAMA3_ROPE, edit_json
from tests.support.engines import random_prompt


def logprobs(folder, **changes):
    edit_json(
        folder / "config.json", without={"rope_parameters", "rope_scaling", "rope_theta"} - set(changes), **changes
    )
    with LLM(folder) as llm:
        return llm.score(random_prompt(90))[0].logprobs


def test_all_three_spellings_of_rope_scaling_give_equal_logits(folder):
    newest = logprobs(folder, rope_parameters={"rope_type": "llama3", "rope_theta": 500, **LLAMA3_ROPE})
    assert logprobs(folder, rope_theta=500, rope_scaling={"rope_type": "llama3", **LLAMA3_ROPE}) == newest
    assert logprobs(folder, rope_theta=500, rope_scaling={"type": "llama3", **LLAMA3_ROPE}) == newest
    assert logprobs(folder, rope_theta=500, rope_scaling=None) != newest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "spiral"}}, "rope type 'spiral' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'.*depend on the sequence's length"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'.*depend on the sequence's length"),
        ({"rope_scaling": {"type": "llama3", **LLAMA3_ROPE, "factor": 0}}, "rotary frequencies outside"),
        ({"model_type": "t5"}, "model type 't5' is not supported. These are: .*llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification is not supported"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config is not supported"),
        ({"hidden_act": "mish"}, "hidden_act 'mish' is not supported"),
        ({"hidden_size": "72"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be from 1"),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"num_key_value_heads": 4}, "does not divide"),
        ({"num_hidden_layers": 3}, "has no tensor layers.2"),
        ({"intermediate_size": 152}, r"gate_proj.weight has the shape \(151, 72\), but the config says \(152, 72\)"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(SametokenError, match=message):
        LLM(folder)

"""A model that has been edited gives transformers' result through the fallback, or an error without it."""

import copy
import functools

import peft
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from sametoken import SametokenError, hf
from sametoken.hf import converted
from tests.support.calls import count_calls
from tests.support.checkpoints import build_model
from tests.support.engines import random_prompt
from tests.support.whisper import build_whisper, features, noise

pytestmark = pytest.mark.filterwarnings("ignore:sametoken runs each row alone")
IDS = torch.tensor([random_prompt(30)])
OPTIONS = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}


def logits(generate, *arguments, **options):
    torch.manual_seed(0)
    return torch.stack(generate(*arguments, **OPTIONS, **options).logits)


def assert_noticed(model, edit, cause, inputs=IDS):
    before = logits(hf.generate, model, inputs, fallback=False)
    edit()
    with pytest.raises(SametokenError, match=cause):
        logits(hf.generate, model, inputs, fallback=False)
    after = logits(hf.generate, model, inputs)
    assert torch.equal(after, logits(model.generate, inputs))
    assert not torch.allclose(after, before, atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "path", "name", "value"),
    [
        ("llama", "model.layers.1.self_attn", "scaling", 1.0),
        ("llama", "model.norm", "variance_epsilon", 0.5),
        ("llama", "model.rotary_emb", "attention_scaling", 2.0),
        ("gpt2", "transformer.ln_f", "eps", 0.5),
        ("t5", "encoder.block.0.layer.0.SelfAttention", "relative_attention_max_distance", 9),
        ("bart", "model.encoder.embed_tokens", "embed_scale", 3.0),
    ],
)
def test_a_changed_attribute_is_noticed(variant, path, name, value):
    model = build_model(variant).float()
    assert_noticed(model, lambda: setattr(model.get_submodule(path), name, value), f"{path}.{name} is {value}")


@pytest.mark.parametrize(
    ("variant", "name"), [("llama", "model.rotary_emb.inv_freq"), ("gemma3", "model.embed_tokens.embed_scale")]
)
def test_a_changed_buffer_is_noticed_and_so_is_its_return(variant, name):
    model = build_model(variant).float()
    assert_noticed(model, lambda: model.get_buffer(name).div_(4), f"the buffer {name} is not what the config gives")
    model.get_buffer(name).mul_(4)
    assert torch.equal(*(logits(hf.generate, each, IDS, fallback=False) for each in (model, build_model(variant))))


def test_a_model_that_was_cast_more_than_once_is_not_taken_for_edited():
    model = build_model("gemma3").bfloat16().half().float()
    torch.testing.assert_close(
        logits(hf.generate, model, IDS, fallback=False), logits(model.generate, IDS), atol=0.1, rtol=0
    )


def test_an_edit_before_the_first_call_is_noticed():
    model = build_model("llama").float()
    model.model.rotary_emb.inv_freq[-1] *= 1.001
    with pytest.raises(SametokenError, match="inv_freq"):
        logits(hf.generate, model, IDS, fallback=False)


def test_a_config_that_no_longer_describes_the_modules_is_noticed():
    model = build_model("llama").float()
    before = logits(hf.generate, model, IDS)
    model.config.rope_parameters["rope_theta"] = 10.0
    torch.testing.assert_close(logits(hf.generate, model, IDS), before, atol=1e-3, rtol=0)


@pytest.mark.parametrize("variant", ["gpt2", "bart"])
def test_dropout_in_training_mode_is_applied(variant):
    model = build_model(variant).float()
    assert_noticed(model, model.train, r"training mode.*Call model\.eval\(\)")
    assert model.training


def test_an_adapters_dropout_is_applied():
    config = peft.LoraConfig(target_modules=["v_proj"], lora_dropout=0.5, init_lora_weights=False)
    model = peft.get_peft_model(build_model("llama").float(), config).eval()
    assert_noticed(model, model.train, "lora_dropout")


def test_replaced_functions_and_methods_are_noticed(monkeypatch):
    model, attend = build_model("llama").float(), transformers.AttentionInterface()["sdpa"]
    with monkeypatch.context() as patch:
        assert_noticed(model, lambda: patch.setattr(modeling_llama, "rotate_half", lambda x: x), "rotate_half")
    with monkeypatch.context() as patch:
        disguised = functools.wraps(modeling_llama.LlamaMLP.forward)(lambda self, x: x)
        assert_noticed(model, lambda: patch.setattr(modeling_llama.LlamaMLP, "forward", disguised), "LlamaMLP.forward")

    def sharper(module, query, *rest, **options):
        return attend(module, query * 3, *rest, **options)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", sharper)
    with pytest.raises(SametokenError, match="the attention function sdpa"):
        logits(hf.generate, model, IDS, fallback=False)


def test_a_method_that_is_replaced_on_one_module_is_noticed():
    model = build_model("gemma3").float()
    assert_noticed(model, lambda: setattr(model.model.norm, "_norm", abs), "the method _norm of model.norm")


def test_an_edited_whisper_goes_through_the_fallback():
    model = build_whisper()
    attention = model.model.decoder.layers[0].encoder_attn
    assert_noticed(model, lambda: setattr(attention, "scaling", 2.0), "scaling", features([noise(1.2, 0)]))


@pytest.mark.parametrize("variant", ["llama", "gemma3", "gpt-neo", "phi3-longrope", "qwen3.5"])
def test_what_changes_no_result_keeps_the_engine(variant):
    model = build_model(variant).float()
    expected = logits(hf.generate, model, IDS, fallback=False)
    model.generate(torch.tensor([random_prompt(200)]), max_new_tokens=1, output_hidden_states=True)
    model.config.pad_token_id, model.config.use_cache, model.note = 5, False, "mine"
    model.gradient_checkpointing_enable()
    model.train()
    assert torch.equal(logits(hf.generate, copy.deepcopy(model), IDS, fallback=False), expected)
    logits(hf.generate, model.bfloat16(), IDS, fallback=False)


def test_an_assistants_dropout_does_not_keep_it_from_drafting():
    model = build_model("gpt2")
    assisted = logits(hf.generate, model, IDS, assistant_model=build_model("gpt2").train(), fallback=False)
    assert torch.equal(assisted, logits(hf.generate, model, IDS))


def test_a_merged_adapter_counts_once():
    config = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build_model("llama").float(), config).eval()
    expected = logits(model.generate, IDS)
    for change in (model.merge_adapter, model.unmerge_adapter, model.merge_adapter):
        change()
        torch.testing.assert_close(logits(hf.generate, model, IDS, fallback=False), expected, atol=1e-3, rtol=0)
    with model.disable_adapter():
        base = logits(hf.generate, model, IDS, fallback=False)
    torch.testing.assert_close(base, logits(hf.generate, build_model("llama"), IDS), atol=1e-3, rtol=0)


def test_a_config_is_read_again_only_when_it_has_changed(monkeypatch):
    model, calls = build_model("llama").float(), count_calls(monkeypatch, converted, "build_model")
    assert torch.equal(logits(hf.generate, model, IDS), logits(hf.generate, model, IDS))
    assert len(calls) == 1
    model.config.pad_token_id = 5
    logits(hf.generate, model, IDS)
    assert len(calls) == 2

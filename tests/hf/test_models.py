"""Models that change between calls, and models that are not what their config says."""

import copy
import functools
import gc
import types
import weakref

import accelerate
import peft
import pytest
import torch
import transformers

from sametoken import SametokenError, hf
from sametoken.models.loaded_model import LoadedModel
from tests.support.checkpoints import build_model
from tests.support.engines import random_prompt

IDS = torch.tensor([random_prompt(40)])


def logits(model, **options):
    output = hf.generate(
        model, IDS, max_new_tokens=1, return_dict_in_generate=True, output_logits=True, fallback=False, **options
    )
    return output.logits[0]


def assert_follows(model):
    with torch.no_grad():
        torch.testing.assert_close(logits(model), model(IDS).logits[:, -1], atol=1e-4, rtol=0)


def test_a_model_is_converted_once_and_freed_with_it(monkeypatch):
    model = build_model("llama")
    first = logits(model)
    monkeypatch.setattr(LoadedModel, "_load", None)
    assert torch.equal(logits(model), first)
    loaded = weakref.ref(hf.converted._converted[model].loaded)
    del model
    gc.collect()
    assert loaded() is None


@pytest.mark.parametrize("variant", ["llama", "gpt2"])
def test_generation_follows_an_optimiser_step_and_edits_that_leave_no_trace(variant):
    model = build_model(variant).float()
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    for change in (optimiser.step, lambda: list(model.parameters())[3].data[0].add_(0.5)):
        before = logits(model)
        model(IDS, labels=IDS).loss.backward()
        change()
        assert not torch.equal(logits(model), before)
        assert torch.equal(logits(model), logits(copy.deepcopy(model)))
        assert_follows(model)


def test_a_changed_vocabulary_and_an_untied_head_are_noticed():
    model = build_model("gpt2")
    logits(model)
    model.resize_token_embeddings(320, mean_resizing=False)
    assert_follows(model)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    assert_follows(model)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", {"target_modules": ["q_proj", "down_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True, "use_rslora": True}),
    ],
)
def test_generation_follows_lora_adapters_and_leaves_the_model_alone(variant, settings):
    torch.manual_seed(0)
    base, config = logits(build_model(variant).float()), peft.LoraConfig(init_lora_weights=False, **settings)
    model = peft.get_peft_model(build_model(variant).float(), config).eval()
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        parameter.data.normal_(std=0.1)
    stored = copy.deepcopy(model.state_dict())
    assert_follows(model)
    assert all(torch.equal(tensor, stored[name]) for name, tensor in model.state_dict().items())
    first = logits(model)
    with model.disable_adapter():
        assert torch.equal(logits(model), base)
    model.add_adapter("second", copy.deepcopy(config))
    model.set_adapter("second")
    assert_follows(model.eval())
    assert not torch.equal(logits(model), first)
    model.merge_adapter()
    assert_follows(model)
    assert torch.equal(
        model.generate(IDS, max_new_tokens=3, custom_generate=hf.decode), model.generate(IDS, max_new_tokens=3)
    )


def with_dora(model):
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], use_dora=True))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.model.layers[1].register_forward_hook(print), "hook print on model.layers.1"),
        (lambda model: model.lm_head.register_forward_pre_hook(print), "hook print on lm_head"),
        (
            lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
            "mlp.act_fn was added or replaced",
        ),
        (lambda model: setattr(model.model.norm, "forward", abs), "forward method of model.norm was replaced"),
        (lambda model: model.model.layers.pop(1), "model.layers.1 was removed"),
        (lambda model: setattr(model, "lm_head", torch.nn.Linear(72, 301)), "parameter lm_head.bias was added"),
        (with_dora, "Dora"),
    ],
)
def test_a_model_that_would_compute_something_else_is_refused_even_after_conversion(change, message):
    model = build_model("llama")
    logits(model, output_hidden_states=True)  # transformers leaves hooks of its own behind
    logits(model)
    change(model)
    with pytest.raises(SametokenError, match=message):
        logits(model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.UMT5Config(num_layers=1, decoder_start_token_id=0), "model type 'umt5' is not supported"),
        (transformers.BloomConfig(), "model type 'bloom' is not supported"),
    ],
)
def test_without_the_fallback_another_kind_of_model_is_refused_by_name(config, message):
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config)
    with pytest.raises(SametokenError, match=message):
        logits(model)


def test_a_global_hook_and_a_patched_class_are_refused(monkeypatch):
    model = build_model("llama")
    with torch.nn.modules.module.register_module_forward_hook(print), pytest.raises(SametokenError, match="hook print"):
        logits(model)
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x)
    with pytest.raises(SametokenError, match=r"LlamaMLP\.forward was replaced"):
        logits(model)


def test_prefix_tuning_is_refused_both_ways():
    model = peft.get_peft_model(
        build_model("llama"), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(SametokenError, match="PrefixTuningConfig"):
        logits(model)
    with pytest.raises(SametokenError, match="PrefixTuningConfig"):
        model.generate(input_ids=IDS, custom_generate=hf.decode)


def test_a_peft_wrappers_own_generation_config_is_honoured():
    model = peft.get_peft_model(build_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    model.generation_config = transformers.GenerationConfig(max_new_tokens=3)
    assert hf.generate(model, IDS).shape == (1, 43)


def replace_forward(model, home="mine", name="steered"):
    """As TRL does it, in a function that seems to come from that module."""
    source = f"""
def install(model):
    original_forward = model.forward
    @functools.wraps(type(model).forward)
    def {name}(self, *args, **kwargs):
        return original_forward(*args, **kwargs)
    model.forward = types.MethodType({name}, model)
"""
    exec(source, names := {"__name__": home, "functools": functools, "types": types})
    names["install"](model)


@pytest.mark.parametrize("order", ["A", "TA", "AT", "AR", "RA", "RT", "ATR"])
def test_a_replaced_forward_is_found_under_and_over_the_wrappers_of_accelerate_and_trl(order):
    model = build_model("llama").float()
    expected = logits(model)
    for step in order:
        if step == "A":
            model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
        else:
            replace_forward(model, *(("trl.trainer.utils", "_fused_forward") if step == "T" else ()))
    if "R" in order:
        with pytest.raises(SametokenError, match="forward method of the model was replaced"):
            logits(model)
    else:
        assert torch.equal(logits(model), expected)


def test_accelerates_device_hooks_are_no_replacement():
    model = build_model("llama").float()
    expected = logits(model)
    accelerate.hooks.add_hook_to_module(model.lm_head, accelerate.hooks.AlignDevicesHook("cpu"))
    assert torch.equal(logits(model), expected)
    model.lm_head._old_forward = abs
    with pytest.raises(SametokenError, match="forward method of lm_head was replaced"):
        logits(model)

"""A cache that is passed to the drop-in, and the one that it returns."""

import copy
import gc
import pickle

import pytest
import torch
import transformers

from sametoken import SametokenError, hf
from sametoken.engine.model_runner import ModelRunner
from tests.support.batches import padded
from tests.support.checkpoints import build_model
from tests.support.engines import random_prompt
from tests.support.whisper import build_whisper, features, noise

pytestmark = pytest.mark.filterwarnings("ignore:sametoken runs")
ROWS = [random_prompt(9), random_prompt(40, 1)]
IDS = torch.tensor(ROWS[1:])
OPTIONS = {"max_new_tokens": 4, "eos_token_id": None, "pad_token_id": 2, "return_dict_in_generate": True}
OPTIONS |= {"output_logits": True}


@pytest.fixture
def model():
    return build_model("llama").float()


def assert_same(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-3, rtol=0)


def next_turn(output, mask=None):
    ids = torch.cat([output.sequences, torch.full((len(output.sequences), 2), 7)], dim=1)
    mask = ids[:, :0] if mask is None else mask
    return {"input_ids": ids, "attention_mask": torch.cat([mask, torch.ones_like(ids)[:, mask.shape[1] :]], dim=1)}


def cache_of(model, ids):
    with torch.no_grad():
        return model(ids, use_cache=True).cache


@pytest.mark.parametrize("variant", ["llama", "qwen3.5"])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_foreign_cache_of_other_tokens_gives_transformers_result(variant, num_beams):
    model, options = build_model(variant).float(), {**padded(ROWS), **OPTIONS, "num_beams": num_beams}
    other = torch.tensor([random_prompt(35, 5)] * 2 * num_beams)
    ours, theirs = cache_of(model, other), cache_of(model, other)
    with pytest.raises(SametokenError, match="cannot read a cache"):
        hf.generate(model, **options, cache=ours, fallback=False)
    with pytest.warns(UserWarning, match="runs the batch through your own model"):
        result = hf.generate(model, **options, past_key_values=ours)
    assert_same(result, model.generate(**options, cache=theirs))
    assert result.cache is ours
    assert ours.get_seq_length() == theirs.get_seq_length()
    assert_same(model.generate(**options, cache=cache_of(model, other), custom_generate=hf.decode), result)
    assert not torch.equal(result.logits[0], hf.generate(model, **options).logits[0])


@pytest.mark.parametrize("variant", ["llama", "mistral", "gpt2", "qwen3.5"])
@pytest.mark.parametrize("is_hooked", [False, True])
def test_the_returned_cache_works_in_a_forward_pass(variant, is_hooked):
    model = build_model(variant).float()
    if is_hooked:
        model.lm_head.register_forward_hook(lambda *_: None)
    output = hf.generate(model, IDS, **OPTIONS)
    expected = model(output.sequences, output_hidden_states=True)
    for cache in (copy.deepcopy(output.cache), pickle.loads(pickle.dumps(copy.deepcopy(output.cache))), output.cache):
        step = model(output.sequences[:, -1:], cache=cache, output_hidden_states=True)
        torch.testing.assert_close(step.logits[:, -1], expected.logits[:, -1], atol=1e-3, rtol=0)
        assert len(step.hidden_states) == len(expected.hidden_states)


@pytest.mark.parametrize("kind", ["t5", "whisper"])
def test_an_encoder_decoders_cache_works_in_a_forward_pass_and_in_the_next_call(kind):
    model = build_whisper() if kind == "whisper" else build_model(kind).float()
    source = {"input_features": features([noise(1.2, 0)])} if kind == "whisper" else {"input_ids": IDS}
    options = {**OPTIONS, "eos_token_id": model.generation_config.eos_token_id, "min_new_tokens": 4}
    options |= {"force_unique_generate_call": True} if kind == "whisper" else {}
    output = hf.generate(model, **source, **options)
    turn = {f"decoder_{name}": each for name, each in next_turn(output).items()} | source | options
    expected = model.generate(**turn)
    assert_same(hf.generate(model, **turn, cache=copy.deepcopy(output.cache), fallback=False), expected)
    step = model(**source, decoder_input_ids=output.sequences[:, -1:], cache=output.cache).logits[:, -1]
    torch.testing.assert_close(
        step, model(**source, decoder_input_ids=output.sequences).logits[:, -1], atol=1e-3, rtol=0
    )
    assert_same(hf.generate(model, **turn, cache=output.cache), expected)  # it has been used, so it is foreign


def test_a_second_turn_stays_on_the_engine_and_computes_only_what_is_new(model, monkeypatch):
    inputs, counts, run = padded(ROWS), [], ModelRunner.run
    first = hf.generate(model, **inputs, **OPTIONS)
    turn = next_turn(first, inputs["attention_mask"]) | OPTIONS
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "linear", None)
        patch.setattr(
            ModelRunner, "run", lambda *args: counts.append([len(s.token_ids) for s in args[1]]) or run(*args)
        )
        second = hf.generate(model, **turn, past_key_values=first.cache, fallback=False)
        assert counts[0] == [3, 3]
        again = model.generate(**turn, cache=first.cache, custom_generate=hf.decode, fallback=False)
    cold = hf.generate(copy.deepcopy(model), **turn)
    assert torch.equal(torch.stack(second.logits), torch.stack(cold.logits))
    assert torch.equal(torch.stack(again.logits), torch.stack(cold.logits))
    with pytest.raises(SametokenError, match="a later generate has gone on from this cache"):
        model(second.sequences[:, -1:], cache=first.cache)
    assert_same(model.generate(**turn, cache=first.cache), cold)


@pytest.mark.parametrize("change", ["tokens", "mask", "positions"])
def test_the_returned_cache_stands_for_the_first_columns_as_in_transformers(model, change):
    ours, theirs = hf.generate(model, IDS, **OPTIONS), model.generate(IDS, **OPTIONS)
    turn = next_turn(ours) | OPTIONS | {"repetition_penalty": 1.5, "position_ids": torch.arange(46)[None]}
    turn[{"tokens": "input_ids", "mask": "attention_mask", "positions": "position_ids"}[change]][0, 30:38] = 0
    result = hf.generate(model, **turn, cache=ours.cache, fallback=change != "tokens")
    assert_same(result, model.generate(**turn, cache=theirs.cache))


@pytest.mark.parametrize("is_static", [False, True])
def test_an_empty_cache_of_the_callers_follows_each_call(model, is_static):
    cache = transformers.StaticCache(model.config, 80) if is_static else transformers.DynamicCache()
    first = hf.generate(model, IDS, **OPTIONS, cache=cache, fallback=False)
    second = hf.generate(model, **next_turn(first), **OPTIONS, cache=cache, fallback=False)
    step = model(second.sequences[:, -1:], cache=cache).logits[:, -1]
    torch.testing.assert_close(step, model(second.sequences).logits[:, -1], atol=1e-3, rtol=0)


def test_a_cache_of_tokens_that_the_ids_leave_out_is_refused(model):
    theirs, ours = cache_of(model, torch.tensor([[9, 8, 7, 6]])), hf.generate(model, IDS[:, :2], **OPTIONS).cache
    for given, new in ((theirs, [[5, 5]]), (ours, [[5]]), (ours, [[5] * 9])):
        with pytest.raises(SametokenError, match="pass the whole sequence"):
            hf.generate(model, torch.tensor(new), past_key_values=given)
    with pytest.raises(SametokenError, match="pass the whole sequence"):
        model.generate(torch.tensor([[5, 5]]), cache=theirs, custom_generate=hf.decode)


def test_the_returned_cache_raises_once_its_model_has_changed_or_is_gone():
    model = build_model("llama").float()
    output = hf.generate(model, IDS, **OPTIONS)
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(2)
    with pytest.raises(SametokenError, match="the model has changed since it made this cache"):
        model(output.sequences[:, -1:], cache=output.cache)
    with pytest.raises(SametokenError, match="the model has changed since it made this cache"):
        hf.generate(model, **next_turn(output), cache=output.cache)
    model = build_model("llama").float()
    gc.collect()
    with pytest.raises(SametokenError, match="the model that made this cache is gone"):
        model(output.sequences[:, -1:], cache=output.cache)

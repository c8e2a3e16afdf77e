"""The situations in which `model.generate` gives other text or fails."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sametoken import hf
from tests.support.batches import new_tokens, padded
from tests.support.checkpoints import VARIANTS, build_model
from tests.support.engines import random_prompt
from tests.support.oracle import oracle_logprobs

SCORES = {"return_dict_in_generate": True, "output_scores": True}


def test_custom_positions_alone_batched_and_drafted_equal_a_loop_that_recomputes_everything():
    model, tokens, positions = build_model("llama").float(), random_prompt(6), [0, 0, 1, 2, 2, 2]
    inputs = {"input_ids": torch.tensor([tokens]), "position_ids": torch.tensor([positions])}
    batch = padded([tokens, random_prompt(9, 1)]) | {"position_ids": torch.tensor([[7, 7, 7, *positions], range(9)])}
    for _ in range(20):
        tokens, positions = (
            [*tokens, int(oracle_logprobs(model, tokens, positions)[-1].argmax())],
            [*positions, positions[-1] + 1],
        )
    options = {"max_new_tokens": 20, "eos_token_id": None, "num_assistant_tokens": 3}
    for draft in (None, build_model("llama", noise=0.08)):
        assert hf.generate(model, **inputs, assistant_model=draft, **options)[0].tolist() == tokens
        assert hf.generate(model, **batch, assistant_model=draft, **options)[0, 3:].tolist() == tokens
    assert hf.generate(model, inputs["input_ids"], **options)[0].tolist() != tokens


@pytest.mark.parametrize("variant", ["opt", "gptj", "gpt-neox"])
def test_right_padded_few_shot_prompts_in_float16_equal_their_runs_alone(variant):
    model, options = build_model(variant), {"max_new_tokens": 20, "eos_token_id": None, **SCORES}
    assert model.dtype == torch.float16
    rows = [random_prompt(200) + random_prompt(1 + 3 * i, i + 1) for i in range(6)]
    together = hf.generate(model, **padded(rows, "right"), **options)
    for index, row in enumerate(rows):
        alone = hf.generate(build_model(variant), torch.tensor([row]), **options)  # a new model has no cache
        assert torch.equal(together.sequences[index, -20:], alone.sequences[0, -20:])
        assert torch.equal(torch.stack(together.scores)[:, index], torch.cat(alone.scores))


def test_pads_anywhere_change_no_bit_of_gpt_neos_scores():
    name = "EleutherAI/gpt-neo-125m"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    end = tokenizer.eos_token_id
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "pad_token_id": end, **SCORES}
    texts = ["The weather today is", "".join(f"Item {i} is in the box. " for i in range(40))]
    for row in tokenizer(texts)["input_ids"]:
        plain = torch.cat(hf.generate(model, torch.tensor([row]), **options).scores)
        for side in ("left", "middle", "right"):
            hf.converted._converted[model].idle_cores.clear()
            inputs = {key: rows[:1] for key, rows in padded([row, row + [0] * 7], side, end).items()}
            assert torch.equal(torch.cat(hf.generate(model, **inputs, **options).scores), plain)
    assert len(row) > model.config.window_size


@pytest.mark.parametrize("assistant", ["itself", "another"])
def test_batched_assistance_returns_the_unassisted_outputs(assistant, monkeypatch):
    model, rows = build_model("llama").float(), [random_prompt(n, n) for n in (4, 9, 6)]
    free = hf.generate(model, **padded(rows), max_new_tokens=14, eos_token_id=None)[:, 9:]
    flags = {"output_logits": True, "output_hidden_states": True, "output_attentions": True, **SCORES}
    options = {"max_new_tokens": 14, "eos_token_id": [int(free[0, 3]), int(free[1, 8])], "pad_token_id": 1, **flags}
    plain = hf.generate(model, **padded(rows), **options)

    requests, assemble = [], hf.outputs.assemble
    monkeypatch.setattr(hf.outputs, "assemble", lambda *args: requests.extend(args[1]) or assemble(*args))
    draft = model if assistant == "itself" else build_model("llama", noise=0.08)
    assisted = hf.generate(model, **padded(rows), assistant_model=draft, num_assistant_tokens=3, **options)
    lengths = [len(request.tokens) for request in requests]
    assert len(set(lengths)) == 3
    assert sum(request.stats.accepted for request in requests) > 5
    assert torch.equal(assisted.sequences, plain.sequences)
    assert torch.equal(torch.stack(assisted.scores), torch.stack(plain.scores))

    assert model.config._attn_implementation == "sdpa"
    model.set_attn_implementation("eager")
    expected, real = model.generate(**padded(rows), **options), padded(rows)["attention_mask"].bool()
    assert type(assisted) is type(expected)
    assert torch.equal(assisted.sequences, expected.sequences)
    for step in range(len(expected.scores)):
        live = torch.tensor(lengths) > step
        queries = real if step == 0 else live[:, None]
        for name in ("scores", "logits"):
            torch.testing.assert_close(assisted[name][step][live], expected[name][step][live], atol=1e-4, rtol=0)
        for name in ("hidden_states", "attentions"):
            for ours, theirs in zip(assisted[name][step], expected[name][step], strict=True):
                assert ours.shape == theirs.shape
                ours, theirs = (each.transpose(1, 2) if name == "attentions" else each for each in (ours, theirs))
                torch.testing.assert_close(ours[queries], theirs[queries], atol=1e-4, rtol=1e-4)
    assert len(assisted.scores) == len(assisted.attentions) == len(assisted.hidden_states) == len(expected.scores)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_family_converts_and_matches_transformers(variant):
    """transformers runs each row alone, since its pads reach the tokens through a convolution's bias."""
    model, rows = build_model(variant).float(), [random_prompt(5), random_prompt(30, 1)]
    options = {"max_new_tokens": 8, "pad_token_id": 1, "eos_token_id": None}
    expected = [new_tokens(model.generate(**padded([row]), **options), padded([row]))[0] for row in rows]
    assert new_tokens(hf.generate(model, **padded(rows), **options, fallback=False), padded(rows)) == expected

"""Agreement with transformers in float32: the only tests with a tolerance."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from sametoken import LLM, Prompt
from tests.support.checkpoints import VARIANTS, VOCAB_SIZE
from tests.support.engines import SMOL, exactly, random_prompt
from tests.support.oracle import assert_agrees, load_oracle, oracle_logprobs

TEXTS = [
    "The lighthouse keeper opened the logbook and wrote:",
    "def fibonacci(n):\n",
    "A list of things to pack for a week in the mountains, in order of weight. " * 16,
]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_log_probability_of_a_tiny_model_agrees(checkpoint, variant):
    prompt = random_prompt(150)
    with LLM(checkpoint(variant)) as llm:
        (score,) = llm.score(prompt, top_logprobs=VOCAB_SIZE)
    ours = torch.tensor([[row[token] for token in range(VOCAB_SIZE)] for row in score.top_logprobs])
    assert (ours - oracle_logprobs(load_oracle(checkpoint(variant)), prompt)[:-1]).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        (
            "qwen3.5-moe",
            {"num_experts": 70, "num_experts_per_tok": 8, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
        ),
        ("gemma4-moe", {"head_dim": 256, "global_head_dim": 512, "num_experts": 33, "moe_intermediate_size": 17}),
        ("granite-hybrid-moe", {"mamba_expand": 8, "mamba_n_heads": 9, "mamba_n_groups": 1, "mamba_d_state": 128}),
    ],
)
def test_real_head_sizes_and_many_experts_agree_and_quantising_stays_near(checkpoint, variant, sizes):
    folder, prompt, errors = checkpoint(variant, **sizes), random_prompt(60), []
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    expected = oracle_logprobs(oracle, prompt)[range(59), prompt[1:]]
    for quantize in (None, "int8", "int4"):
        with LLM(folder, quantize=quantize) as llm:
            errors.append((torch.tensor(llm.score(prompt)[0].logprobs) - expected).abs().mean())
    spread = (expected - expected.mean()).abs().mean()  # less than unrelated outputs would give
    assert errors[0] < 1e-4 < errors[1] < spread / 10
    assert errors[1] < errors[2] < 0.75 * spread


@pytest.mark.parametrize("variant", ["llama", "gpt2"])
@pytest.mark.parametrize("positions", [[5, 6, 7], [0, 0, 1, 2, 2, 2]])
def test_generation_continues_from_the_last_given_position(checkpoint, variant, positions):
    with LLM(checkpoint(variant)) as llm:
        (completion,) = llm.generate(Prompt(random_prompt(len(positions)), position_ids=positions), exactly(12))
    assert_agrees(load_oracle(checkpoint(variant)), completion, 1e-4, positions)


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        (SMOL, 1e-3),
        ("openai-community/gpt2", 1e-3),
        ("distilbert/distilgpt2", 1e-3),
        ("EleutherAI/gpt-neo-125m", 1e-3),
        ("EleutherAI/pythia-160m", 5e-3),  # transformers itself is 1e-3 from float64 there
    ],
)
def test_a_real_model_agrees(model, tolerance):
    with LLM(model) as llm:
        completions = llm.generate(TEXTS, exactly(48))
    assert [c.prompt_token_ids for c in completions] == AutoTokenizer.from_pretrained(model)(TEXTS)["input_ids"]
    oracle = load_oracle(model)
    for completion in completions:
        assert_agrees(oracle, completion, tolerance)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"kv_dtype": "float16"}, 0.002), ({"quantize": "int8"}, 0.08), ({"quantize": "int4"}, 0.7)],
    ids=str,
)
def test_a_numeric_setting_stays_near_the_exact_model(smol, options, tolerance):
    exact = smol.generate(TEXTS[:2], exactly(48))
    with LLM(SMOL, **options) as llm:
        scores = llm.score(TEXTS[:2], [completion.token_ids for completion in exact])
    errors = torch.tensor([score.logprobs for score in scores]) - torch.tensor([each.logprobs for each in exact])
    assert 0 < errors.abs().mean() < tolerance

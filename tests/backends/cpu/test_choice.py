"""The sampling kernel beside a NumPy twin that sorts."""

import math
from collections import Counter

import numpy as np
import pytest
from scipy import special

from sametoken.backends.choice import Choice, Policy
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.interface import Capacity, Heads, Span


@pytest.fixture
def choose():
    backend = CpuBackend(1)

    def choose(logits, policy, **fields):
        table = backend.load_matrix([np.float32([logits])])
        run = backend.prepare(
            lambda ops: ops.embed_tokens(table), backend.new_cache(1, Heads(1, 1, 2), 1), Capacity(1, 1, 1, 1)
        )
        return backend.choose(run([Span([0], [0], 0, [0], 0)]), [Choice(0, policy, **fields)])[0]

    return choose


def threefry(key, first, second):
    keys = [key & 0xFFFFFFFF, key >> 32 & 0xFFFFFFFF]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    a, b = first + keys[0], (second + keys[1]) % 2**32
    for turn in range(20):
        bits = (13, 15, 26, 6, 17, 29, 16, 24)[turn % 8]
        a = (a + b) % 2**32
        b = (b << bits | b >> 32 - bits) % 2**32 ^ a
        if turn % 4 == 3:
            count = turn // 4 + 1
            a, b = (a + keys[count % 3]) % 2**32, (b + keys[(count + 1) % 3] + count) % 2**32
    return a


def test_the_twin_generator_gives_the_published_answers():
    assert threefry(0, 0, 0) == 0x6B200159
    assert threefry(0x03707344_13198A2E, 0x243F6A88, 0x85A308D3) == 0xC4923A9C


def processed(logits, policy, history, num_output, bias):
    scores, counts = logits.astype(np.float64), Counter(history[len(history) - num_output :])
    scores[list(bias)] += list(bias.values())
    for token in set(history):
        scores[token] *= policy.repetition_penalty ** (-1 if scores[token] > 0 else 1)
        scores[token] -= policy.frequency_penalty * counts[token] + policy.presence_penalty * (counts[token] > 0)
    if policy.temperature:
        scores /= policy.temperature
        order = np.argsort(-scores, kind="stable")
        scores[order[policy.top_k or len(order) :]] = -np.inf
        if policy.top_p < 1:
            scores[order[np.searchsorted(special.softmax(scores)[order].cumsum(), policy.top_p) + 1 :]] = -np.inf
        scores[np.exp(scores - scores.max()) < policy.min_p] = -np.inf
    return special.log_softmax(scores)


@pytest.mark.parametrize("seed", range(60))
def test_a_choice_matches_the_twin(choose, seed):
    draw = np.random.default_rng(seed)
    width = int(draw.choice([20, 64, 333]))
    logits = np.float32(draw.standard_normal(width) * 3)
    logits = logits.round() if seed % 2 else logits  # many ties
    policy = Policy(
        *(draw.choice(options).item() for options in ([1, 1.3], [0, 0.4], [0, 0.27], [0, 0.6, 1.5])),
        *(draw.choice(options).item() for options in ([0, 1, 7, 999], [1, 0.31, 0.9], [0, 0.05])),
        noise_key=int(draw.integers(-(2**63), 2**63)),
        num_top_logprobs=width,
        processed_logprobs=True,
    )
    history, bias = draw.integers(20, size=12).tolist(), {3: 2.5, 4: -math.inf}
    pick = choose(logits, policy, output_index=7, history=history, bias=bias)

    expected = processed(logits, policy, history, 7, bias)
    uniforms = (np.array([threefry(policy.noise_key, token, 7) >> 1 for token in range(width)]) + 0.5) / 2**31
    assert pick.token_id == np.argmax(expected - np.log(-np.log1p(-uniforms)) * bool(policy.temperature))
    assert pick.top_logprobs == pytest.approx({i: p for i, p in enumerate(expected) if p > -np.inf}, abs=1e-5)
    assert pick.logprob == pick.top_logprobs[pick.token_id]


def test_raw_log_probabilities_ignore_the_policy_and_come_best_first_with_ties_by_id(choose):
    logits = [1.0, 3.0, 2.0, 3.0, 2.0]
    pick = choose(logits, Policy(temperature=0.1, top_k=1, num_top_logprobs=3), bias={0: 50})
    assert (pick.token_id, list(pick.top_logprobs)) == (0, [1, 3, 2])
    assert pick.logprob == pytest.approx(special.log_softmax(logits)[0])


def test_zero_and_minus_zero_tie(choose):
    assert list(choose([-1, -0.0, 0.0, -0.0], Policy(num_top_logprobs=2)).top_logprobs) == [1, 2]


@pytest.mark.parametrize(
    "policy", [Policy(temperature=1e-300), Policy(temperature=1, top_p=1e-300), Policy(temperature=1, min_p=1)]
)
def test_extreme_settings_take_the_likeliest_token(choose, policy):
    assert choose([0, 9, 8.9, -math.inf], policy).token_id == 1


@pytest.mark.parametrize("policy", [Policy(), Policy(temperature=1, top_k=1, top_p=0.5, processed_logprobs=True)])
@pytest.mark.parametrize("logits", [[1, math.nan, 0], [math.nan] * 3, [math.inf, 0, 0], [-math.inf] * 3])
def test_bad_logits_are_an_error(choose, policy, logits):
    assert "NaN or infinite" in choose(logits, policy).error


def test_forbidding_every_token_is_an_error(choose):
    assert "no token can be chosen" in choose([1, 2], Policy(), bias={0: -math.inf, 1: -math.inf}).error

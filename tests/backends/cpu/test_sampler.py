"""The sampling kernel beside a NumPy twin that sorts."""

import bisect
import contextlib
import math
from collections import Counter

import numpy as np
import pytest
from scipy import special

from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.interface import Capacity, Span
from sametoken.backends.sampling import SamplingMetadata, SamplingSettings
from tests.support.graphs import Weights, compile_on_rows, new_cache


@pytest.fixture
def sample():
    backend = CpuBackend(1)

    def sample(logits, settings, **fields):
        weights = Weights(backend)
        table = weights.matrix(np.float32([logits]))
        run = compile_on_rows(weights, table, lambda graph, x: x, new_cache(backend, []), Capacity(1, 1, 1))
        return run([Span([0], [0], 0, [], 0)]).sample([SamplingMetadata(0, settings, **fields)])[0]

    return sample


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


def processed(logits, settings, history, num_output, bias):
    scores, counts = logits.astype(np.float64), Counter(history[len(history) - num_output :])
    scores[list(bias)] += list(bias.values())
    for token in set(history):
        scores[token] *= settings.repetition_penalty ** (-1 if scores[token] > 0 else 1)
        scores[token] -= settings.frequency_penalty * counts[token] + settings.presence_penalty * (counts[token] > 0)
    if settings.temperature:
        scores /= settings.temperature
        order = np.argsort(-scores, kind="stable")
        scores[order[settings.top_k or len(order) :]] = -np.inf
        if settings.top_p < 1:
            scores[order[np.searchsorted(special.softmax(scores)[order].cumsum(), settings.top_p) + 1 :]] = -np.inf
        scores[np.exp(scores - scores.max()) < settings.min_p] = -np.inf
    return special.log_softmax(scores)


@pytest.mark.parametrize("seed", range(60))
def test_a_choice_matches_the_twin(sample, seed):
    draw = np.random.default_rng(seed)
    width = int(draw.choice([20, 64, 333]))
    logits = np.float32(draw.standard_normal(width) * 3)
    logits = logits.round() if seed % 2 else logits  # many ties
    settings = SamplingSettings(
        *(draw.choice(options).item() for options in ([1, 1.3], [0, 0.4], [0, 0.27], [0, 0.6, 1.5])),
        *(draw.choice(options).item() for options in ([0, 1, 7, 999], [1, 0.31, 0.9], [0, 0.05])),
        noise_key=int(draw.integers(-(2**63), 2**63)),
        num_top_logprobs=width,
        processed_logprobs=True,
    )
    history, bias = draw.integers(20, size=12).tolist(), {3: 2.5, 4: -math.inf}
    token = sample(logits, settings, output_index=7, history=history, bias=bias)

    expected = processed(logits, settings, history, 7, bias)
    uniforms = (np.array([threefry(settings.noise_key, each, 7) >> 1 for each in range(width)]) + 0.5) / 2**31
    assert token.token_id == np.argmax(expected - np.log(-np.log1p(-uniforms)) * bool(settings.temperature))
    assert token.top_logprobs == pytest.approx({i: p for i, p in enumerate(expected) if p > -np.inf}, abs=1e-5)
    assert token.logprob == token.top_logprobs[token.token_id]


@pytest.mark.parametrize("length", [511, 512, 3000])
def test_a_long_history_is_penalised_like_a_short_one(sample, length):
    draw, bias = np.random.default_rng(length), {3: 2.5}
    logits, history = np.float32(draw.standard_normal(900)), draw.integers(800, size=length).tolist()
    settings = SamplingSettings(1.3, 0.4, 0.27, num_top_logprobs=900, processed_logprobs=True)
    token = sample(logits, settings, output_index=300, history=history, bias=bias)
    expected = processed(logits, settings, history, 300, bias)
    assert token.top_logprobs == pytest.approx(dict(enumerate(expected)), abs=1e-5)


def test_raw_log_probabilities_ignore_the_policy_and_come_best_first_with_ties_by_id(sample):
    logits = [1.0, 3.0, 2.0, 3.0, 2.0]
    token = sample(logits, SamplingSettings(temperature=0.1, top_k=1, num_top_logprobs=3), bias={0: 50})
    assert (token.token_id, list(token.top_logprobs)) == (0, [1, 3, 2])
    assert token.logprob == pytest.approx(special.log_softmax(logits)[0])


def kept_by_bisection(scores, masses, wanted):
    """The documented order, with every sum over the whole row."""

    def mass_from(threshold):
        terms = np.pad(np.where(scores >= threshold, masses, np.float32(0)), (0, -len(scores) % 16))
        lanes = np.add.accumulate(terms.reshape(-1, 16))[-1]
        while len(lanes) > 1:
            lanes = np.add(*np.split(lanes, 2))
        return float(lanes[0])

    values = np.unique(scores)
    cut = values[bisect.bisect(values, False, key=lambda value: mass_from(value) < wanted) - 1]
    tied = np.flatnonzero(scores == cut)
    before = mass_from(np.nextafter(cut, np.float32(np.inf))) + np.arange(len(tied)) * float(masses[tied[0]])
    return {*np.flatnonzero(scores > cut), *tied[before < wanted]}


@pytest.mark.parametrize("spread", [0.01, 1, 4, 300])
def test_a_cut_of_a_large_vocabulary_keeps_what_sums_over_all_of_it_would(sample, spread):
    logits = np.round(np.random.default_rng(0).standard_normal(20011, np.float32) * 64) * np.float32(spread / 64)
    scores, everything = logits - logits.max(), {"processed_logprobs": True, "num_top_logprobs": len(logits)}
    for top_k in (1, 2, 17, 50, 3000, 20010):
        kept = sample(logits, SamplingSettings(temperature=1, top_k=top_k, **everything)).top_logprobs
        assert kept.keys() == kept_by_bisection(scores, np.ones_like(scores), top_k)
    for top_p in (0.01, 0.5, 0.9):
        kept, masses = sample(logits, SamplingSettings(temperature=1, top_p=top_p, **everything)), np.exp(scores)
        assert kept.top_logprobs.keys() == kept_by_bisection(scores, masses, top_p * masses.sum(dtype=float))


def draw_metadata(draw, row, logits):
    def one_of(*options):
        return options[draw.integers(len(options))]

    width = len(logits)
    settings = SamplingSettings(
        *(one_of(1.0, 1.3), one_of(0.0, 0.4), one_of(0.0, 0.27), one_of(0.0, 0.6, 1.5)),
        *(one_of(0, 0, 1, 50, 5000), one_of(1.0, 0.31, 0.95), one_of(0.0, 0.05)),
        noise_key=int(draw.integers(2**63)),
        num_top_logprobs=one_of(0, 0, 5),
        processed_logprobs=one_of(False, True),
    )
    history = [*np.argsort(logits)[-6:].tolist(), *draw.integers(width + 9, size=9).tolist()]
    return SamplingMetadata(
        *(row, settings, 12, history, one_of(None, {width - 1: 9.0, history[0]: -math.inf})),
        scored_token=one_of(None, None, width - 2),
        allowed=one_of(None, None, draw.random(width) < one_of(0, 0.001, 0.5)),
    )


@pytest.mark.parametrize("num_threads", [2, 16, 64])
@pytest.mark.parametrize("width", [2048, 70001])
def test_threads_that_share_a_row_give_the_bits_of_one(num_threads, width):
    draw = np.random.default_rng(width)
    logits = np.float32(draw.standard_normal((6, width)) * 3)
    logits[1], logits[2], logits[3, : width // 2], logits[4, -1] = logits[1].round(), 0, -np.inf, np.nan
    batches = [
        [draw_metadata(draw, row, logits[row]) for row in draw.integers(6, size=size).tolist()]
        for size in [1, 1, 1, 3] * 15 + [20]
    ]

    def answers(backend):
        with contextlib.closing(backend):
            weights, capacity = Weights(backend), Capacity(20, 1, 20)
            run = compile_on_rows(weights, weights.matrix(logits), lambda graph, x: x, new_cache(backend, []), capacity)
            result = run([Span(range(6), range(6), 0, [], 0)])
            return [token.error or repr(token) for batch in batches for token in result.sample(batch)]

    assert answers(CpuBackend(num_threads)) == answers(CpuBackend(1))


@pytest.mark.parametrize("top_k", [0, 3])
def test_top_p_cuts_nothing_if_an_adjusted_score_is_nan(sample, top_k):
    scores = np.float32([1, 0.9, 0.8, math.nan, -50])
    settings = (SamplingSettings(temperature=1, top_k=top_k, top_p=0.1, noise_key=key) for key in range(20))
    assert {sample(np.zeros(5), each, adjusted=scores).token_id for each in settings} == {0, 1, 2}


def test_zero_and_minus_zero_tie(sample):
    assert list(sample([-1, -0.0, 0.0, -0.0], SamplingSettings(num_top_logprobs=2)).top_logprobs) == [1, 2]


@pytest.mark.parametrize(
    "settings",
    [
        SamplingSettings(temperature=1e-300),
        SamplingSettings(temperature=1, top_p=1e-300),
        SamplingSettings(temperature=1, min_p=1),
    ],
)
def test_extreme_settings_take_the_likeliest_token(sample, settings):
    assert sample([0, 9, 8.9, -math.inf], settings).token_id == 1


@pytest.mark.parametrize(
    "settings", [SamplingSettings(), SamplingSettings(temperature=1, top_k=1, top_p=0.5, processed_logprobs=True)]
)
@pytest.mark.parametrize("logits", [[1, math.nan, 0], [math.nan] * 3, [math.inf, 0, 0], [-math.inf] * 3])
def test_bad_logits_are_an_error(sample, settings, logits):
    assert "NaN or infinite" in sample(logits, settings).error


def test_forbidding_every_token_is_an_error(sample):
    assert "no token can be chosen" in sample([1, 2], SamplingSettings(), bias={0: -math.inf, 1: -math.inf}).error

"""What a step of the engine costs on a GPU, in transfers, launches and waits, and that it gives the CPU's bits."""

from collections import Counter

import pytest
import torch

import sametoken.hf
from sametoken import LLM, SamplingParams, Transcriber
from sametoken.backends.cuda import graph_cache
from sametoken.engine.core import EngineCore
from sametoken.sampling.grammar import GrammarLogitsProcessor
from tests.support.agents import chat_handler, make_template_model
from tests.support.checkpoints import build_model
from tests.support.engines import ScriptedDrafter, exactly, random_prompt, vary, with_drafter
from tests.support.whisper import noise
from tests.text.test_thinking_budget import BODY, SCHEMA, SOURCE

PROMPTS = [random_prompt(5, 1), random_prompt(9, 2)]
SAMPLED = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 1}
OPTIONS = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "cache_tokens": 512, "threads": 1}
KINDS = ("uploads", "graph_launches", "downloads", "waits")
ONE_OF_EACH = (1, 1, 1, 1)


@pytest.fixture
def costs(emulator, unchecked_gpu, monkeypatch):
    """Receives each step's counts of `KINDS`, unless it allocated. Chains of passes are joined at once."""
    steps, step = [], EngineCore.step

    def counting(core):
        before = Counter(emulator.counts)
        outputs = step(core)
        if (spent := emulator.counts - before) and not spent["allocations"]:
            steps.append(tuple(spent[kind] for kind in KINDS))
        return outputs

    monkeypatch.setattr(EngineCore, "step", counting)
    monkeypatch.setattr(graph_cache, "_USES_BEFORE_JOINING", 0)
    return steps


def bits(completions):
    return [(each.token_ids, each.logprobs, each.top_logprobs) for each in completions]


def on_both(path, params, prompts=PROMPTS, drafter=None, **options):
    with LLM(path, draft=None, **OPTIONS) as cpu:
        expected = cpu.generate(prompts, params)
    with (
        LLM(path, device="cuda", **{"draft": None} | OPTIONS | options) as llm,
        with_drafter(llm, drafter(expected)) if drafter else vary(llm) as varied,
    ):
        found = varied.generate(prompts, params)
    assert bits(found) == bits(expected)
    return found


def sometimes_wrong(completions):
    return ScriptedDrafter(completions, wrong=0.3)


@pytest.mark.parametrize(
    ("params", "drafter"),
    [
        (exactly(6, top_logprobs=3, **SAMPLED), None),
        (exactly(12, no_repeat_ngram_size=2, **SAMPLED), sometimes_wrong),
        (SamplingParams(max_tokens=12, regex="[a-m]{30}", **SAMPLED), sometimes_wrong),
        (exactly(5, num_beams=2), None),
    ],
    ids=["plain", "drafts with bans", "drafts with a grammar", "beams"],
)
def test_a_step_is_one_transfer_one_graph_and_one_wait(checkpoint, costs, params, drafter):
    completions = on_both(checkpoint("llama"), params, drafter=drafter)
    assert set(costs) == {ONE_OF_EACH}
    assert not drafter or all(0 < each.stats.accepted < each.stats.drafted for each in completions)


def test_a_chunk_that_needs_no_logits_is_not_waited_for(checkpoint, costs):
    on_both(checkpoint("llama"), exactly(1), [random_prompt(120)])
    assert (1, 1, 0, 0) in costs


@pytest.mark.slow_cuda
def test_a_draft_models_passes_join_the_targets(checkpoint, costs):
    completions = on_both(checkpoint("llama"), exactly(12, **SAMPLED), draft="self", draft_tokens=3)
    assert set(costs) == {ONE_OF_EACH}
    assert all(each.stats.accepted for each in completions)


@pytest.mark.slow_cuda
def test_a_mask_that_follows_a_models_draft_costs_a_second_round(checkpoint, costs):
    on_both(checkpoint("llama"), exactly(12, no_repeat_ngram_size=5), draft="self", draft_tokens=3)
    assert max(costs) == (2, 2, 2, 2)


def test_a_fork_that_guesses_wrongly_changes_nothing(checkpoint, costs, monkeypatch):
    def unconstrained(processor):
        return Unconstrained()

    class Unconstrained:
        def process(self, metadata, logits):
            return metadata

        def commit(self, token_id):
            return False

    monkeypatch.setattr(GrammarLogitsProcessor, "fork", unconstrained)
    on_both(checkpoint("llama"), SamplingParams(max_tokens=8, regex="[a-m]{30}"), drafter=sometimes_wrong)
    assert max(costs) > ONE_OF_EACH


@pytest.mark.slow_cuda
def test_a_heads_hidden_states_stay_on_the_device(checkpoint, costs):
    completions = on_both(checkpoint("qwen3.5", mtp=True), exactly(8, **SAMPLED), draft="mtp", draft_tokens=3)
    assert set(costs) == {ONE_OF_EACH}
    assert all(each.stats.drafted for each in completions)


@pytest.mark.slow_cuda
def test_the_controller_times_and_chooses_drafts_that_it_has_not_seen(checkpoint, unchecked_gpu, caplog):
    on_both(checkpoint("llama"), exactly(40, **SAMPLED), draft="self")
    assert "failed" not in caplog.text


@pytest.mark.slow_cuda
def test_pages_states_and_hidden_states_come_back_from_the_disk(checkpoint, unchecked_gpu, tmp_path):
    def run():
        options = {"device": "cuda", "draft": "mtp", "draft_tokens": 2, "disk_cache": tmp_path}
        with LLM(checkpoint("qwen3.5", mtp=True), **options, **OPTIONS) as llm:
            return llm.generate([random_prompt(70)], exactly(4))

    cold, warm = run(), run()
    assert bits(warm) == bits(cold)
    assert warm[0].stats.cached_tokens > cold[0].stats.cached_tokens


@pytest.mark.slow_cuda
@pytest.mark.parametrize("drafter", ["model", "known"])
def test_a_thinking_budget_follows_drafts_and_prompts_get_their_ranks(tmp_path, unchecked_gpu, drafter):
    def choices(llm):
        fields = {"thinking_token_budget": 3, "json_schema": SCHEMA, "prompt_logprobs": 1, "max_tokens": 16}
        fields |= {"temperature": 1, "seed": 2}
        handler = chat_handler(llm, BODY | fields)
        outputs = llm._engine.client.run(handler.requests)
        return handler.choices(outputs), llm._engine.complete(chat_handler(llm, BODY | fields).requests)

    model = make_template_model(tmp_path, SOURCE, [])
    with LLM(model, draft=None, **OPTIONS) as cpu:
        expected, completions = choices(cpu)
    with (
        LLM(model, device="cuda", draft=model, draft_tokens=3, **OPTIONS) as llm,
        vary(llm) if drafter == "model" else with_drafter(llm, sometimes_wrong(completions)) as varied,
    ):
        found, drafted = choices(varied)
    assert (found, drafted) == (expected, completions)
    assert drafted[0].stats.accepted


@pytest.mark.slow_cuda
def test_a_callback_steers_a_draft_that_was_pending(unchecked_gpu, monkeypatch):
    def generate(device):
        monkeypatch.setattr("sametoken.hf.generation.device_of", lambda _: device)
        options = {"assistant_model": build_model("llama", noise=0.03), "num_assistant_tokens": 3}
        processors = [lambda ids, scores: scores + ids.sum() % 3 * torch.arange(scores.shape[1]) / 999]
        prompt = torch.tensor([PROMPTS[1]])
        return sametoken.hf.generate(model, prompt, max_new_tokens=10, logits_processor=processors, **options).tolist()

    model = build_model("llama")
    assert generate("cuda") == generate("cpu")


@pytest.mark.slow_cuda
def test_word_timestamps_follow_drafts(unchecked_gpu, whisper):
    clip, settings = noise(0.7, 1), {"temperatures": 0, "vad": False, "word_timestamps": True}
    with Transcriber(whisper(), draft=None, max_model_len=16) as cpu:
        (expected,) = cpu.transcribe(clip, **settings)
    with Transcriber(whisper(), draft=whisper(noise=0.02), draft_tokens=3, device="cuda", max_model_len=16) as loaded:
        (found,) = loaded.transcribe(clip, **settings)
    assert found == expected
    assert found.stats.accepted
    assert any(segment.words for segment in found.segments)

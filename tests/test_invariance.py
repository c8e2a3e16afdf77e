"""The guarantee as a property: whatever is drawn around a request, it equals its run alone."""

import contextlib
import functools
import random
from collections import Counter

import numpy as np
import pytest

from sametoken import LLM, Prompt, SamplingParams, Transcriber
from sametoken.backends.interface import NO_SLOT
from sametoken.engine import disk_prefixes
from sametoken.engine.disk_prefixes import StoredPool
from sametoken.engine.output_processor import to_completion
from sametoken.spec_decode.draft_head import HeadDrafter
from tests.support.checkpoints import (
    RECURRENT_VARIANTS,
    SCHEMA,
    SEQ2SEQ_VARIANTS,
    VARIANTS,
    edit_json,
    write_sentencepiece_tokenizer,
)
from tests.support.codebook_blocks import MIXED_KINDS
from tests.support.engines import ScriptedDrafter, alone, assert_idle, record_spans, vary, with_drafter
from tests.support.gguf_blocks import write_quantized
from tests.support.gpu import has_real_gpu, on_gpu
from tests.support.gpu_schedules import large_gpu
from tests.support.quantized import write_every_type
from tests.support.whisper import melody, noise, speak

NUM_ROUNDS = 42
WORDS = ("Good morning to you all.", "Thank you for coming.")
DRAFTERS = ("none", "lookup", "model", "right", "wrong", "partly right")
SHAPES = [{"json_schema": SCHEMA}] * 3 + [
    {"regex": "(the |[a-e]{2}, ){3,9}"},
    {"choice": ["the other", "the one", "none"]},
    {"grammar": 'start: "(" start* ")" | /[a-t]/'},
    {"grammar": 'root ::= "(" root* ")" | [a-t]+ "s"'},
]
BANS = [{}] * 4 + [
    {"no_repeat_ngram_size": 2, "suppress_tokens": range(100, 280)},
    {"encoder_no_repeat_ngram_size": 1, "begin_suppress_tokens": range(140)},
    {"bad_words_ids": [[first, first + step] for first in range(270) for step in (0, 3, 8)], "no_repeat_ngram_size": 1},
]
CASES = [
    *((variant, {}) for variant in VARIANTS),
    ("llama", {"quantize": "int8", "draft": "self"}),
    ("gpt2", {"quantize": "int8", "kv_dtype": "float16"}),
    ("gemma3", {"quantize": "int4"}),
    ("mistral", {"kv_dtype": "float16", "draft": ["lookup", "self"]}),
    ("qwen3.5-moe", {"quantize": "int8", "draft": "self"}),
    ("granite-hybrid-moe", {"quantize": "int4", "kv_dtype": "float16"}),
    ("qwen3.5", {"draft": "mtp"}),
    ("gemma4", {"kv_dtype": "int8"}),
    ("mistral", {"kv_dtype": "int8", "quantize": "int4"}),
    ("t5", {"kv_dtype": "int8"}),
    *((variant, {}) for variant in ("t5", "mt5", "bart", "mbart", "marian")),
    ("flan-t5", {"quantize": "int8", "kv_dtype": "float16", "draft": "self"}),
    ("bart-untied", {"quantize": "int4"}),
    ("gemma3", {"disk_cache": True, "kv_dtype": "int8"}),
    ("qwen3.5", {"disk_cache": True, "draft": "mtp"}),
    ("llama", {"gguf": True}),  # in each of PINNED_KINDS
    ("mixtral", {"gguf": ["Q4_1", "Q5_1", "Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS"]}),
    ("llama", {"gguf": MIXED_KINDS}),
    ("qwen3.5-moe", {"gguf": True, "draft": "mtp", "kv_dtype": "float32"}),
    ("qwen3-next", {"gguf": True, "draft": "mtp", "kv_dtype": "float32"}),
    ("gpt-oss", {"gguf": True}),
    ("glm4-moe-lite", {"gguf": True, "draft": "mtp", "disk_cache": True}),
    ("glm4-moe", {"draft": "mtp"}),
    ("nemotron-h", {"gguf": True, "draft": "mtp"}),
    ("qwen3-moe", {"quantized_safetensors": True}),  # every type
    *((variant, {"teams": (16, 64)}) for variant in ("llama", "qwen3.5-moe", "t5")),
    ("gemma4", {"teams": (16, 64), "quantize": "int4", "kv_dtype": "int8"}),
]
QUICK_GPU_CASE = ("llama", {})
DEVICES = ["cpu", on_gpu("cuda")]


def on_each_device(cases):
    quick = [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in cases if case == QUICK_GPU_CASE]
    slow = [on_gpu("cuda", *case) for case in cases if case != QUICK_GPU_CASE]
    return [*(("cpu", *case) for case in cases), *quick, *slow]


@pytest.fixture
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("unchecked_gpu")


def rounds(device, count, least, is_needed):
    """The emulator is slow, so after the `least` number it runs only those that may show an event not yet seen."""
    is_emulated = device != "cpu" and not has_real_gpu()
    return (number for number in range(count) if not is_emulated or number < least or is_needed(number))


@contextlib.contextmanager
def with_reference(kind, model, device, **options):
    """The model on the device, and on the CPU. A GPU's outputs are compared with runs alone on the CPU."""
    with kind(model, device=device, **options) as loaded:
        if device == "cpu":
            yield loaded, loaded
        else:
            with kind(model, **options | {"draft": None, "disk_cache": False}) as reference:
                yield loaded, reference


def draw_prompt(draw, stems, has_positions=True):
    tokens = draw.choice(stems)[: draw.choice([0, 5, 16, 32, 40])]
    tokens += [draw.randrange(2, 285) for _ in range(draw.choice([0, 1, 3, 16, 29]) or (not tokens))]
    positions = None
    if draw.random() < 0.25 and has_positions:
        start = draw.randrange(20)
        positions = [start + i * draw.choice([0, 1, 2]) for i in range(len(tokens))]
    return Prompt(tokens, position_ids=positions)


def draw_params(draw):
    def sometimes(value, default):
        return value if draw.random() < 0.3 else default

    max_tokens = draw.randint(1, 40)
    if draw.random() < 0.1:
        return SamplingParams(
            max_tokens=max_tokens, temperature=draw.choice([0, 1]), seed=1, **SHAPES[max_tokens % len(SHAPES)]
        )
    if draw.random() < 0.1:
        return SamplingParams(
            max_tokens=min(max_tokens + 1, 12),  # a forced end as the only token would leave one hypothesis
            num_beams=2,
            length_penalty=(1.0, 0.0, 2.0, -0.5)[max_tokens % 4],
            early_stopping=(False, True, "never")[max_tokens % 3],
            n=draw.randint(1, 2),
            top_logprobs=sometimes(2, 0),
            stop_token_ids=sometimes(draw.sample(range(285), 30), ()),
            include_stop_str_in_output=max_tokens % 2 == 0,
            **[{}, {"renormalize_logits": True, "no_repeat_ngram_size": 2}, {"stop": ["e", "th"]}][max_tokens // 4 % 3],
        )
    return SamplingParams(
        max_tokens=max_tokens,
        temperature=draw.choice([0, 0, 0.7, 1.3]),
        top_k=sometimes(draw.randint(1, 50), 0),
        top_p=sometimes(draw.uniform(0.2, 1), 1),
        min_p=sometimes(draw.uniform(0, 0.3), 0),
        seed=draw.randrange(100),
        n=sometimes(2, 1),
        repetition_penalty=sometimes(draw.uniform(0.7, 1.5), 1),
        presence_penalty=sometimes(draw.uniform(-1, 1), 0),
        frequency_penalty=sometimes(draw.uniform(-1, 1), 0),
        logit_bias=sometimes({draw.randrange(285): draw.uniform(-5, 5) for _ in range(3)}, None),
        min_tokens=sometimes(draw.randint(0, max_tokens), 0),
        stop=sometimes(draw.sample(["e", "th", "a", "\t", "on"], 2), ()),
        stop_token_ids=sometimes(draw.sample(range(285), 8), ()),
        ignore_eos=sometimes(True, False),
        top_logprobs=sometimes(3, 0),
        logprobs_mode=sometimes("processed", "raw"),
        repeat_last_n=(None, 3, None, 20, 0)[max_tokens % 5],
        include_stop_str_in_output=max_tokens % 3 == 0,
        skip_special_tokens=max_tokens % 4 > 0,
        **BANS[max_tokens % len(BANS)],
    )


def pad(draw, prompt):
    rows = [(token, 1, prompt.position_ids and prompt.position_ids[i]) for i, token in enumerate(prompt.token_ids)]
    for _ in range(draw.choice([0, 1, 6])):
        rows.insert(draw.choice([0, len(rows), draw.randint(0, len(rows))]), (draw.choice([-100, 1]), 0, -1))
    tokens, mask, positions = zip(*rows, strict=True)
    return Prompt(tokens, mask, prompt.position_ids and positions)


def draw_engine(draw, llm, drafter, expected, teams, more_cache=0):
    options = {
        "max_num_seqs": draw.choice([1, 3, 8, 8]),
        "max_num_batched_tokens": draw.choice([1, 5, 17, 64, 512]),
        "cache_tokens": draw.choice([128, 128, 160, 4096]) + more_cache,
        "prefix_cache": draw.random() < 0.7,
        "threads": draw.choice(teams),
        "draft_tokens": draw.choice([None, 1, 3, 7]),
        "disk_store": llm._engine.models.disk_store,
    }
    if drafter in ("none", "lookup", "model"):
        return vary(llm, drafts={"none": (), "lookup": ["lookup"], "model": None}[drafter], **options)
    wrong = {"right": 0, "wrong": 1, "partly right": 0.3}[drafter]
    return with_drafter(llm, ScriptedDrafter(expected, wrong), **options)


def run_with_arrivals(draw, llm, requests):
    """Steps the engine by hand, so that the step at which each request arrives is drawn too."""

    def drive(core):
        outputs = []
        for request in draw.sample(requests, len(requests)):
            outputs += core.add_requests([request])
            for _ in range(draw.choice([0, 0, 1, 6])):
                outputs += core.step() if core.has_work else []
        while core.has_work:
            outputs += core.step()
        return {output.request: output for output in outputs}

    outputs = llm._engine.client.call(drive)
    return [to_completion(outputs[request]) for request in requests]


def state_events(passes):
    """A draft is cut short if a later pass replays some of its tokens, and not all."""
    ends, drafted = {}, {}
    for span in (span for spans in passes for span in spans if span.state):
        source, slot, num_replayed, targets = span.state
        if source not in (NO_SLOT, ends.get(slot)):
            yield "snapshot resumed"
        if 0 < num_replayed < drafted.get(slot, 0):
            yield "draft cut short"
        ends[slot], drafted[slot] = targets[-1], num_replayed + len(span.token_ids) - len(targets)


def record_head_drafts(monkeypatch):
    """A list that receives each MTP draft's length. Lookup drafts beside it, so a request's stats cannot tell."""
    lengths, extend = [], HeadDrafter.extend

    def recording(self, drafts):
        extend(self, drafts)
        lengths.extend(len(draft.tokens) for draft in drafts)

    monkeypatch.setattr(HeadDrafter, "extend", recording)
    return lengths


def write_file(folder, kinds, variant, **options):
    path = folder / f"{'-'.join(options)}-model.gguf"
    return write_quantized(path, variant, **options, **({} if kinds is True else {"kinds": kinds}))


def write_safetensors(folder, variant, **options):
    return write_every_type(folder / f"{'-'.join(options)}-model", variant, **options)


@pytest.mark.parametrize(("device", "variant", "options"), on_each_device(CASES), ids=str, indirect=["device"])
def test_a_request_equals_its_run_alone(checkpoint, tmp_path, monkeypatch, device, variant, options):
    draw, seen, options = random.Random(f"{variant} {options}"), Counter(), dict(options)
    machine = large_gpu() if "teams" in options and device != "cpu" else contextlib.nullcontext()
    teams = options.pop("teams", (1, 2, 3))
    if has_disk := "disk_cache" in options:
        options["disk_cache"] = tmp_path
        monkeypatch.setattr(disk_prefixes, "_READ_SECONDS", 0)
        monkeypatch.setattr(disk_prefixes, "_IDLE_READ_SECONDS", 0)
        monkeypatch.setattr(
            StoredPool, "read", lambda *given, read=StoredPool.read: seen.update(reads=1) or read(*given)
        )
    write = functools.partial(write_file, tmp_path, kinds) if (kinds := options.pop("gguf", None)) else checkpoint
    if options.pop("quantized_safetensors", False):
        write = functools.partial(write_safetensors, tmp_path)
    model = write(variant, mtp=True) if options.get("draft") == "mtp" else write(variant)
    head_drafts = record_head_drafts(monkeypatch)
    wanted = ["preemptions", "beams", "right accepted", "wrong rejected", "lookup rejected"]
    wanted += ["cache_hits"] if variant not in SEQ2SEQ_VARIANTS else []
    wanted += [f"{drafter} {fate}" for drafter in ("model", "partly right") for fate in ("accepted", "rejected")]
    wanted += ["reads"] if has_disk else []
    wanted += ["snapshot resumed", "draft cut short"] if variant in RECURRENT_VARIANTS else []
    wanted += ["head drafts"] if options.get("draft") == "mtp" else []
    options = {"draft": write(variant, noise=0.08), **options}

    def is_needed(round_number):
        drafter = DRAFTERS[round_number % len(DRAFTERS)]
        causes = {event.rpartition(" ")[0] for event in wanted if not seen[event]}
        return drafter in causes or not causes <= set(DRAFTERS)

    with machine, with_reference(LLM, model, device, **options) as (llm, reference):
        for round_number in rounds(device, NUM_ROUNDS, len(DRAFTERS), is_needed):
            stems = [[draw.randrange(2, 285) for _ in range(40)], [draw.randrange(2, 6) for _ in range(40)]]
            prompts = [draw_prompt(draw, stems, variant in VARIANTS) for _ in range(draw.randint(3, 8))]
            params = [draw_params(draw) for _ in prompts]
            prompts.append(Prompt(stems[1]))  # an output that repeats itself gives lookup something to find
            params.append(SamplingParams(max_tokens=12, temperature=9, seed=0, logit_bias={2: 99, 3: 99}))
            expected = alone(reference, prompts, params)
            drafter = DRAFTERS[round_number % len(DRAFTERS)]
            if has_disk:  # an earlier engine has stored some of the prompts
                with draw_engine(draw, llm, drafter, expected, teams) as earlier:
                    assert earlier.generate(prompts[::2], params[::2]) == alone(reference, prompts[::2], params[::2])
            with draw_engine(draw, llm, drafter, expected, teams) as engine:
                passes = record_spans(engine)
                requests = engine._engine.prompt_requests([pad(draw, prompt) for prompt in prompts], params)
                actual = run_with_arrivals(draw, engine, requests)
                assert actual == expected, f"round {round_number}"
                assert_idle(engine)
            assert [completion.error for completion in actual if completion.error] == []
            seen.update(state_events(passes), beams=sum(each.beam_score is not None for each in actual))
            seen["head drafts"] = sum(head_drafts)
            for stats in (completion.stats for completion in actual):
                seen.update(preemptions=stats.preemptions, cache_hits=stats.cached_tokens)
                seen.update(
                    {f"{drafter} accepted": stats.accepted, f"{drafter} rejected": stats.drafted - stats.accepted}
                )
    assert [event for event in wanted if not seen[event]] == []
    assert any(head_drafts) == (options.get("draft") == "mtp")


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize(("variant", "kv_dtype"), [("llama", "int8"), ("qwen3.5", "float32")])
def test_a_large_team_that_splits_long_contexts_and_a_large_vocabulary_changes_nothing(
    checkpoint, device, variant, kv_dtype
):
    draw, model = random.Random(variant), checkpoint(variant, vocab_size=20011, max_position_embeddings=1024)
    machine = contextlib.nullcontext() if device == "cpu" else large_gpu()
    with machine, with_reference(LLM, model, device, draft=None, kv_dtype=kv_dtype) as (llm, reference):
        for team in (3, 16, 64, 64):
            stem = [draw.randrange(2, 285) for _ in range(300)]
            lengths = [5, *draw.sample([127, 129, 256, 300], draw.randint(1, 3))]
            prompts, params = [Prompt(stem[:length]) for length in lengths], [draw_params(draw) for _ in lengths]
            expected = alone(reference, prompts, params)
            with with_drafter(llm, ScriptedDrafter(expected, 0.3), threads=team, draft_tokens=3) as engine:
                assert run_with_arrivals(draw, engine, engine._engine.prompt_requests(prompts, params)) == expected


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("name", ["Hermes", "Qwen's XML", "Gemma 4", "Harmony", "Mistral", "LFM"])
def test_a_reply_under_a_tool_grammar_equals_its_run_alone(tmp_path, device, name):
    from tests.support.agents import TEMPLATES, chat_handler, make_template_model

    def requests(llm, body):
        return chat_handler(llm, body).requests

    draw, seen = random.Random(name), Counter()
    tools = [{"type": "function", "function": {"name": each, "parameters": SCHEMA, "strict": True}} for each in "fg"]
    with with_reference(LLM, make_template_model(tmp_path, *TEMPLATES[name]), device, draft="self") as (llm, reference):
        for drafter in DRAFTERS:
            bodies = [
                {"messages": [{"role": "user", "content": "ab" * draw.randrange(9)}], "tools": tools, "max_tokens": 64}
                | {"tool_choice": draw.choice(["required", "required", "auto"]), "temperature": draw.choice([0, 1])}
                | {"seed": draw.randrange(9), "cache_salt": "another user" if index == 4 else None}
                for index in range(5)
            ]
            with vary(reference, drafts=(), prefix_cache=False) as plain:
                expected = [plain._engine.complete(requests(plain, body))[0] for body in bodies]
            more_cache = 256 * (name == "Harmony")  # its prompt spells out the tools' schemas
            with draw_engine(draw, llm, drafter, expected, (1, 2, 3), more_cache) as engine:
                actual = run_with_arrivals(draw, engine, [each for body in bodies for each in requests(engine, body)])
            assert actual == expected, drafter
            for stats in (each.stats for each in actual):
                seen.update(accepted=stats.accepted, rejected=stats.drafted - stats.accepted, hits=stats.cached_tokens)
    assert min(seen.values()) > 0


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("tags", ["added", "special"])
def test_parsed_calls_and_reasoning_equal_those_of_a_run_alone(tmp_path, device, tags):
    from tests.support.agents import HERMES_CALL, make_template_model, template

    thought, call = ["<think>", "Plan", " on", "</think>"], ["<tool_call>", '{"name": "f"}', "</tool_call>"]
    script = [["[assistant]", *thought, "Wait", " here", *call]]
    special = [*thought[::3], *call[::2]] if tags == "special" else []
    folder = make_template_model(tmp_path, template(HERMES_CALL) + "{# </think> #}", special, script=script)
    draw, seen, tools = random.Random(tags), Counter(), [{"type": "function", "function": {"name": "f"}}]
    with with_reference(LLM, folder, device, draft="self") as (llm, reference):
        for drafter in DRAFTERS:
            chats = [[{"role": "user", "content": "ab" * draw.randrange(9)}] for _ in range(6)]
            params = [
                SamplingParams(
                    max_tokens=draw.choice([3, 8, 30, 30]), temperature=draw.choice([0, 6]), seed=seed, stop=stop
                )
                for seed, stop in enumerate([None, None, None, None, "t he", "</s>"])
            ]
            with vary(reference, drafts=(), prefix_cache=False) as plain:
                expected = [plain.chat(*each, tools=tools)[0] for each in zip(chats, params, strict=True)]
            with draw_engine(draw, llm, drafter, expected, (1, 2, 3)) as engine:
                actual = run_with_arrivals(draw, engine, engine._engine.chat_requests(chats, params, tools=tools))
                deltas = list(engine.stream(chats[0], params[0], tools=tools))
            assert actual == expected, drafter
            assert "".join(each.reasoning for each in deltas) == expected[0].reasoning
            assert "".join(each.content for each in deltas) == expected[0].content
            assert sum((each.tool_calls for each in deltas), ()) == expected[0].tool_calls
            for each in actual:
                seen.update(calls=len(each.tool_calls), thoughts=bool(each.reasoning), stops=bool(each.stop_string))
                seen.update(accepted=each.stats.accepted, rejected=each.stats.drafted - each.stats.accepted)
    assert min(seen.values()) > 0


def uncompared(transcript):
    return transcript.notices, [(each.language, each.window_start) for each in transcript.segments]


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {}),
        ({"english": True}, {"kv_dtype": "float16"}),
        ({}, {"quantize": "int8", "draft": "self"}),
        ({}, {"kv_dtype": "int8"}),
    ],
    ids=str,
)
def test_a_transcript_equals_its_run_alone(whisper, device, shape, options):
    draw, seen = random.Random(f"{shape} {options}"), Counter()
    options = {"draft": whisper(**shape, noise=0.05), **options}

    def has_seen_all():
        return [event for event, count in seen.items() if not count] == ["errors"]

    with with_reference(Transcriber, whisper(**shape), device, **options) as (loaded, on_cpu):
        for round_number in rounds(device, 16, 5, lambda _: not has_seen_all()):
            clips = [noise(draw.choice([0.3, 1.2, 1.3, 3]), draw.randrange(6)) for _ in range(draw.randint(2, 5))]
            settings = {
                "language": draw.choice([None, "en"]),
                "timestamps": draw.random() < 0.6,
                "prompt": draw.choice([None, "one long prompt for them all"]),
                "condition_on_previous_text": draw.random() < 0.5,
                "temperatures": draw.choice([0, 0.9, (0, 0.3)]),
                "seed": draw.randrange(3),
            }
            settings |= {"word_timestamps": round_number % 3 < 2, "vad": round_number in (0, 3, 6, 9)}
            settings["amplify"] = round_number not in (6, 7)
            settings["vad"] &= device == "cpu" or not has_real_gpu()  # `make gpu` has neither the detector nor a voice
            settings["multilingual"] = not settings["language"] and not shape and round_number % 8 < 4
            settings["multilingual"] = None if round_number % 3 == 0 and round_number % 2 else settings["multilingual"]
            if settings["vad"]:
                clips = [
                    np.concatenate([speak(WORDS[index % 2]), each / 99, speak("No.")])
                    for index, each in enumerate(clips[:2])
                ]
                clips[0] = (clips[0] * 2**-12, np.concatenate([melody(3), clips[0]]))[round_number % 2]
            settings["num_beams"] = 2 if round_number % 4 == 0 and settings["temperatures"] != 0.9 else 1
            with vary(on_cpu, drafts=(), prefix_cache=False, threads=1) as reference:
                expected = [reference.transcribe(clip, **settings)[0] for clip in clips]
            varied = {
                "drafts": draw.choice([None, None, ["lookup"]]),
                "max_num_seqs": draw.choice([1, 3, 8]),
                "max_num_batched_tokens": draw.choice([1, 5, 17, 512]),
                "cache_tokens": draw.choice([128, 208, 4096][settings["num_beams"] - 1 :]),
                "prefix_cache": draw.random() < 0.7,
                "threads": draw.choice([1, 2, 3]),
                "draft_tokens": draw.choice([None, 1, 3, 7]),
            }
            with vary(loaded, **varied) as transcriber:
                transcriber._engine.max_open = len(clips)  # as when several threads call it: more than the cache holds
                actual = transcriber.transcribe(clips, **settings)
                assert actual == expected, f"round {round_number}"
                assert list(map(uncompared, actual)) == list(map(uncompared, expected))
                assert_idle(transcriber)
            for each in actual:
                seen.update(errors=each.error is not None, tokens=len(each.token_ids), accepted=each.stats.accepted)
                seen.update(preemptions=each.stats.preemptions, cache_hits=each.stats.cached_tokens)
                seen.update(rejected=each.stats.drafted - each.stats.accepted)
    assert has_seen_all(), seen


@pytest.mark.parametrize("device", DEVICES, indirect=True)
@pytest.mark.parametrize("variant", VARIANTS)
def test_score_returns_the_log_probabilities_that_generation_reported(checkpoint, device, variant):
    draw = random.Random(variant)
    stems = [[draw.randrange(2, 285) for _ in range(40)]]
    prompts = [*stems, *stems, *(draw_prompt(draw, stems) for _ in range(6))]
    params = [SamplingParams(max_tokens=30, temperature=i % 2, seed=i, top_logprobs=2) for i in range(8)]
    with LLM(checkpoint(variant), draft=checkpoint(variant, noise=0.08), draft_tokens=3, device=device) as llm:
        completions = llm.generate(prompts, params)
        with vary(llm, max_num_batched_tokens=11, cache_tokens=128) as chunked:
            for scorer in (llm, chunked):
                scores = scorer.score(prompts, [c.token_ids for c in completions], top_logprobs=2)
                assert [(s.token_ids, s.logprobs, s.top_logprobs) for s in scores] == [
                    (c.token_ids, c.logprobs, c.top_logprobs) for c in completions
                ]
                assert [score.is_greedy for score in scores] == [True, False] * 4
                assert any(score.stats.cached_tokens for score in scores)


@pytest.mark.parametrize(
    ("device", "tokenizer_mode"),
    [*(("cpu", mode) for mode in ("auto", "verbatim", "transformers")), on_gpu("cuda", "auto")],
    indirect=["device"],
)
@pytest.mark.parametrize("option", [None, "allow_special_tokens", "verbatim_chat", "generation_config"])
def test_a_chat_equals_its_run_alone(folder, device, tokenizer_mode, option):
    edit_json(folder / "generation_config.json", repetition_penalty=1.1, top_k=90, no_repeat_ngram_size=3)
    write_sentencepiece_tokenizer(folder, legacy=False)
    parts = [{"type": "text", "text": text} for text in ("a</s>", "<s>b")]
    chats = [[{"role": "user", "content": parts}, {"role": "assistant", "content": c}] for c in ('{"ok":', "a")]
    params = [
        SamplingParams(max_tokens=40, temperature=1, seed=0, n=2, json_schema=SCHEMA),
        SamplingParams(max_tokens=40, temperature=1, seed=0, n=2, stop="<s><s>", logit_bias={0: 5}),
    ]
    options = {"tokenizer_mode": tokenizer_mode, "generation_config": False} | ({option: True} if option else {})
    with LLM(folder, draft="self", draft_tokens=3, max_num_batched_tokens=7, device=device, **options) as llm:
        together = llm.chat(chats, params, continue_final_message=True)
        with vary(llm, drafts=(), prefix_cache=False, max_num_seqs=1, max_num_batched_tokens=512) as reference:
            each = [reference.chat(*pair, continue_final_message=True) for pair in zip(chats, params, strict=True)]
    assert together == each[0] + each[1]
    assert any(completion.stats.accepted for completion in together)

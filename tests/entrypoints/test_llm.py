"""The shapes that the API takes and returns, and what it refuses."""

import dataclasses
import io
import json
import math
import sys

import numpy as np
import pytest

from sametoken import LLM, Prompt, SametokenError, SamplingParams
from sametoken.text.tokenizer import Tokenizer
from sametoken.utils import progress
from tests.support.checkpoints import edit_json, edit_tensors
from tests.support.engines import assert_idle, exactly, record_spans, vary


def test_a_lone_prompt_of_any_kind_is_a_batch_of_one(llm):
    ids = llm.tokenize("the end")
    expected = llm.generate(["the end"], exactly(4))
    for prompts in ("the end", ids, tuple(ids), np.array(ids), np.array([ids]), Prompt(ids), iter([ids])):
        assert llm.generate(prompts, exactly(4)) == expected
    assert llm.generate([]) == llm.chat([]) == llm.score([]) == []


def test_a_stream_takes_a_conversation(llm):
    messages = [{"role": "user", "content": "a"}]
    assert [list(llm.stream(messages, exactly(5)))[-1].completion] == llm.chat(messages, exactly(5))


def test_tokenize_and_detokenize_are_inverses(llm):
    assert llm.detokenize(llm.tokenize("the 안녕")) == "<s>the 안녕"
    assert llm.detokenize(llm.tokenize("the 안녕"), skip_special_tokens=True) == "the 안녕"


def test_no_token_limit_runs_to_the_end_of_the_context(llm):
    with vary(llm, max_model_len=30) as short:
        (completion,) = short.generate([5] * 10, exactly(None))
    assert (len(completion.token_ids), completion.finish_reason) == (20, "length")


def test_score_without_a_continuation_covers_the_prompt_after_its_first_token(llm):
    whole, single, full = llm.score([[5, 6, 7, 8], [5], [5] * 256])
    (ending,) = llm.score([5, 6], [7, 8])
    assert (whole.prompt_token_ids, whole.token_ids, whole.logprobs[1:]) == ([5], [6, 7, 8], ending.logprobs)
    assert (single.logprobs, len(full.logprobs)) == ([], 255)


def test_a_text_continuation_keeps_its_text_when_a_token_would_span_the_seam(llm):
    clean, spanning = llm.score(["in", "in t"], [" the end", "he end"])
    assert clean.prompt_token_ids + clean.token_ids == llm.tokenize("in the end")
    assert llm.detokenize(spanning.token_ids) == "he end"


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ("", {}, "it is empty"),
        ([], {}, "it is empty"),
        (None, {}, "must be a list, not None"),
        ("a\ud800", {}, "not valid Unicode"),
        ([5, 301], {}, "token id 301 is out of range: the model has ids from 0 to 300"),
        ([-1], {}, "token id -1 is out of range"),
        ([5, 1.5], {}, "must be a valid integer"),
        ([{"role": "user", "content": "a"}], {}, "list of messages"),
        (Prompt([5, 6], [0, 0]), {}, "hides every token"),
        (Prompt([5, 6], [1]), {}, "attention_mask has 1 entries for 2 tokens"),
        (Prompt([5, 6], [1, 2]), {}, "only 0 and 1"),
        (Prompt([5, 6], None, [0]), {}, "position_ids has 1 entries"),
        (Prompt([5, 6], None, [256, 0]), {}, "position 256 is out of range"),
        (Prompt([5, 6], None, [-1, 0]), {}, "position -1 is out of range"),
        (Prompt([5, 6], None, [0, 255]), {}, "last position"),
        ([5] * 257, {}, "257 tokens, and the context holds 256"),
        ([5] * 256, {}, "no room for output"),
        ([5] * 250, {"min_tokens": 9, "max_tokens": 9}, "room for 6 more"),
        ([5] * 60, {"max_tokens": 6}, "could outgrow the whole cache of 64"),
        ([5], {"logit_bias": {301: 1}}, "in logit_bias, the id 301"),
        ([5], {"stop_token_ids": [-2]}, "in stop_token_ids, the id -2"),
    ],
)
def test_a_bad_prompt_is_named_before_any_work_starts(llm, prompt, params, message):
    with vary(llm, cache_tokens=64) as small:
        passes = record_spans(small)
        with pytest.raises(SametokenError, match=f"^prompt 1: .*{message}") as error:
            small.generate(["fine", prompt], [exactly(2), SamplingParams(**{"max_tokens": 2, **params})])
        assert isinstance(error.value, ValueError)
        assert_idle(small)
        assert not passes
        assert len(small.generate([5] * 60, exactly(5))[0].token_ids) == 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", "b"], [SamplingParams()]), "2 prompts but 1 params"),
        (lambda llm: llm.generate("a", {"max_tokens": 1}), "params must be a SamplingParams"),
        (lambda llm: llm.generate(5), "prompts must be a list"),
        (lambda llm: llm.stream(""), "the prompt: it is empty"),
        (lambda llm: llm.score(["a", "b"], "c"), "2 prompts but 1 continuations"),
        (lambda llm: llm.score([5], [999]), "prompt 0: the token id 999"),
        (lambda llm: llm.score([5] * 200, [5] * 57), "257 tokens"),
        (lambda llm: llm.tokenize(["a"]), "must be a string"),
        (lambda llm: llm.detokenize([-1]), "out of range"),
    ],
)
def test_a_bad_call_is_refused(llm, call, message):
    with pytest.raises(SametokenError, match=message):
        call(llm)


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "max_tokens": [0, 1.0, True, "5"],
        "temperature": [-0.1, math.nan, math.inf, None],
        "top_k": [-1, 0.5],
        "top_p": [0, 1.1],
        "min_p": [-0.1, 2],
        "seed": [1.5, 2**64],
        "n": [0],
        "repetition_penalty": [0],
        "presence_penalty": [math.inf],
        "frequency_penalty": [10**400],
        "logit_bias": [[1], {"5": 1}, {5: math.inf}, {5: math.nan}],
        "min_tokens": [-1, 2.5],
        "stop": ["", [5], 5],
        "stop_token_ids": [5, ["a"]],
        "ignore_eos": ["no"],
        "top_logprobs": [-1],
        "logprobs_mode": ["cooked"],
    }.items(),
)
def test_an_invalid_parameter_is_refused_by_name(name, values):
    for value in values:
        with pytest.raises(SametokenError, match=name):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    {
        "draft": 5,
        "draft_tokens": -1,
        "max_num_seqs": 0,
        "max_num_batched_tokens": 0,
        "max_model_len": 257,
        "cache_tokens": 0,
        "prefix_cache": "yes",
        "threads": 0,
        "quantize": "int3",
        "kv_dtype": "int4",
        "device": "tpu",
        "revision": "main",
    }.items(),
)
def test_an_invalid_option_is_refused_by_name(checkpoint, name, value):
    with pytest.raises(SametokenError, match=name):
        LLM(checkpoint("llama"), **{name: value})


def test_the_fingerprint_follows_what_outputs_depend_on_and_nothing_else(llm, folder, monkeypatch):
    def fingerprint(**options):
        with LLM(folder, **options) as other:
            return other.fingerprint

    assert fingerprint(threads=1, draft=folder, cache_tokens=32, max_num_seqs=1) == llm.fingerprint
    seen = {llm.fingerprint, fingerprint(max_model_len=99), fingerprint(kv_dtype="float16")}
    seen |= {fingerprint(quantize="int8"), fingerprint(quantize="int4")}
    for change in (
        lambda: edit_tensors(folder, lambda t: t["model.layers.1.mlp.down_proj.weight"][-1, -1].add_(1) is None),
        lambda: edit_tensors(folder, lambda t: t["model.norm.weight"][0].add_(1) is None),
        lambda: edit_json(folder / "config.json", rms_norm_eps=0.1),
        lambda: edit_json(folder / "generation_config.json", eos_token_id=[1, 9]),
        lambda: edit_json(folder / "tokenizer_config.json", chat_template="other"),
        lambda: edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"}),
        lambda: monkeypatch.setattr("sametoken.runtime.base.NUMERICS_VERSION", -1),
    ):
        change()
        seen.add(fingerprint())
    assert len(seen) == 12


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_batch_shows_progress_on_a_terminal_only(llm, monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    llm.generate(["a"] * 20, exactly(50))
    assert ("20/20" in screen.getvalue()) == is_terminal


def test_numpys_scalars_are_taken_as_pythons():
    params = SamplingParams(max_tokens=np.int64(3), temperature=np.float32(0.5), top_p=1, ignore_eos=np.True_)
    assert [type(each) for each in (params.max_tokens, params.temperature, params.top_p)] == [int, float, float]
    assert params == SamplingParams(max_tokens=3, temperature=0.5, top_p=1.0, ignore_eos=True)


def test_the_model_may_be_named_and_an_unknown_option_is_a_type_error(checkpoint):
    LLM(model=checkpoint("llama")).close()
    with pytest.raises(TypeError, match=r"LLM\(\) got an unexpected keyword argument 'thread'"):
        LLM(checkpoint("llama"), thread=1)


def test_sampling_params_can_be_subclassed(llm):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Short(SamplingParams):
        max_tokens: int = 2
        note: str = ""

    assert llm.generate("a", Short()) == llm.generate("a", SamplingParams(max_tokens=2))
    with pytest.raises(SametokenError, match="max_tokens must be greater than or equal to 1"):
        Short(max_tokens=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda llm, text: llm.generate(text),
        lambda llm, text: llm.chat([{"role": "user", "content": text}]),
        lambda llm, text: llm.score("a", text),
        lambda llm, text: llm.conversation().generate(text),
        lambda llm, text: llm.conversation().chat(text),
        lambda llm, text: llm.conversation(system=text).chat("a"),
    ],
)
def test_a_huge_prompt_is_refused_before_much_of_it_is_tokenised(llm, monkeypatch, call):
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, **k: lengths.append(len(text)) or encode(self, text, **k)
    )
    with pytest.raises(SametokenError, match="context holds"):
        call(llm, "the other " * 100_000)
    assert sum(lengths) < 100_000


def test_every_way_of_chatting_shows_the_model_a_schemas_descriptions(llm, run, checkpoint):
    schema, chat = {"type": "boolean", "description": "Is it wet?"}, [{"role": "user", "content": "Rain."}]
    params = SamplingParams(json_schema=schema)
    (reply,) = llm.chat(chat, params)
    assert "Is it wet?" in llm.detokenize(reply.prompt_token_ids)
    assert llm.apply_chat_template(chat, json_schema=schema) == reply.prompt_token_ids
    assert list(llm.stream(chat, params))[-1].completion == llm.conversation().chat("Rain.", params) == reply
    printed = run("generate", checkpoint(), "Rain.", "--json", "--json-schema", json.dumps(schema)).out
    assert json.loads(printed)["prompt_token_ids"] == reply.prompt_token_ids
    with LLM(checkpoint(), verbatim_chat=True) as verbatim:
        assert verbatim.chat(chat, params)[0].prompt_token_ids == llm.apply_chat_template(chat)

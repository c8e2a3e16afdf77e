"""Where an output ends when no limit is given, and which limits fail a row."""

import json

import pyarrow.parquet
import pytest

from sametoken import LLM, SamplingParams
from tests.support.checkpoints import EOS, edit_json, make_agent

ENDLESS = {"logit_bias": {str(EOS): -99}}
ASKED = [{"role": "user", "content": "a"}]


@pytest.fixture
def batch(run, tmp_path):
    def batch(model, rows, *flags, output="out.jsonl"):
        source, path = tmp_path / "in.jsonl", tmp_path / output
        source.write_text("".join(json.dumps({"prompt": "a", **row}) + "\n" for row in rows))
        result = run("batch", model, source, "-o", path, "--threads", 1, *flags)
        if path.suffix == ".parquet":
            return result, pyarrow.parquet.read_table(path).to_pylist()
        return result, list(map(json.loads, path.read_bytes().splitlines()))

    return batch


@pytest.fixture
def roomy(folder):
    edit_json(folder / "config.json", max_position_embeddings=400)
    return folder


def codes(records):
    return [record["error"] and record["error"]["code"] for record in records]


def test_a_reply_runs_to_its_end_whatever_the_caches_size(batch, roomy):
    rows = [{"min_tokens": 300, "logit_bias": {str(EOS): 99}}]
    stopped, records = batch(roomy, rows, "--cache-tokens", 64)
    assert (stopped.code, "Raise cache_tokens" in stopped.err, records) == (2, True, [])
    result, (record,) = batch(roomy, rows, "--cache-tokens", 352)
    assert (result.code, record["finish_reason"], len(record["token_ids"])) == (0, "stop", 301)
    assert batch(roomy, rows, output="large.jsonl")[1] == [record]


def test_a_reply_that_reaches_a_ceiling_fails_and_one_that_reaches_the_users_limit_does_not(batch, roomy):
    rows = [ENDLESS, ENDLESS | {"max_tokens": 999}, ENDLESS | {"max_tokens": 5}, ENDLESS | {"max_completion_tokens": 5}]
    result, records = batch(roomy, rows)
    assert (result.code, codes(records)) == (1, ["cut_off", "cut_off", None, None])
    assert records[0]["usage"]["total_tokens"] == 400


def test_a_plain_continuation_gets_256_tokens_and_does_not_fail(batch, roomy):
    result, (record,) = batch(roomy, [ENDLESS], "--raw")
    assert (result.code, len(record["token_ids"]), record["error"]) == (0, 256, None)


def test_an_encoder_decoders_output_fails_at_the_ceiling(batch, checkpoint):
    rows = [{"min_tokens": 18}, {"min_tokens": 5, "max_tokens": 5}]
    result, records = batch(checkpoint("marian"), rows, "--max-model-len", 19)
    assert (result.code, codes(records)) == (1, ["cut_off", None])


def test_a_job_is_greedy_and_takes_the_checkpoints_other_settings(batch, folder):
    settings = {"repetition_penalty": 9.0, "top_k": 3, "max_new_tokens": 30}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"do_sample": True, "eos_token_id": EOS}))
    rows = [ENDLESS, ENDLESS | {"temperature": 1, "seed": 1}, ENDLESS | {"repetition_penalty": 1}]
    _, records = batch(folder, rows)
    given = {"max_tokens": 30, "logit_bias": {EOS: -99}, "repetition_penalty": 9.0, "top_k": 3}
    with LLM(folder, generation_config=False, threads=1) as llm:
        changes = ({}, {"temperature": 1, "seed": 1}, {"repetition_penalty": 1})
        expected = [llm.chat(ASKED, SamplingParams(**given | each))[0].token_ids for each in changes]
    assert ([each["token_ids"] for each in records], codes(records)) == (expected, ["cut_off"] * 3)
    assert expected[0] != expected[2]


def test_a_constrained_output_that_is_cut_off_fails_and_is_no_value_in_parquet(batch, checkpoint):
    shapes = [{"choice": ["positively so"]}, {"regex": "a{40}"}, {"grammar": 'start: "positively" " so"'}]
    rows = [{"params": shape | {"max_tokens": limit}} for limit in (2, 60) for shape in shapes]
    for flags in ((), ("--raw",)):
        result, records = batch(checkpoint(), rows, *flags, output=f"{len(flags)}.jsonl")
        assert (result.code, codes(records)) == (1, ["cut_off"] * 3 + [None] * 3)
        assert all(record["text"] for record in records)
    _, table = batch(checkpoint(), [*rows, ENDLESS], output="out.parquet")
    assert [row["text"] for row in table[:6]] == [None] * 3 + ["positively so", "a" * 40, "positively so"]
    assert (bool(table[6]["text"]), "cut off" in table[6]["error"]) == (True, True)


def test_a_call_that_the_users_limit_cuts_fails_and_a_plain_reply_beside_tools_does_not(batch, folder):
    model, tools = make_agent(folder), [{"type": "function", "function": {"name": "f"}}]
    with LLM(model, threads=1) as llm:
        opening, letter = llm.tokenize("<tool_call>")[-1], llm.tokenize("a")[-1]
    rows = [{"tools": tools, "max_tokens": 2, "logit_bias": {str(token): 99}} for token in (opening, letter)]
    assert codes(batch(model, rows)[1]) == ["cut_off", None]

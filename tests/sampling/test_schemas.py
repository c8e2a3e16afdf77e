"""An output that stops fits its schema, and no schema can end or stall the process."""

import json
import subprocess
import sys

import pytest

from sametoken import SametokenError, SamplingParams
from sametoken.sampling.schema_check import validation_error
from tests.support.checkpoints import EOS, SCHEMA
from tests.support.hostile import ENDLESS_SCHEMA, chain_schema

WET = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"], "additionalProperties": False}


@pytest.mark.parametrize(("low", "high"), [(0, 0.5), (2, 2.5), (-0.5, 0), (-2.5, -2)])
def test_an_exclusive_bound_is_never_written(llm, low, high):
    schema = {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
    results = llm.generate("a", SamplingParams(json_schema=schema, n=40, temperature=1, seed=0, logit_bias={EOS: 3}))
    assert all(each.finish_reason == "stop" and low < json.loads(each.text) < high for each in results)


def test_what_the_grammar_wrongly_admits_is_an_error(llm):
    schema = {"allOf": [{"type": "number", "exclusiveMinimum": 0}, {"exclusiveMaximum": 0.5}]}
    results = llm.generate("a", SamplingParams(json_schema=schema, n=40, temperature=1, seed=0, logit_bias={EOS: 3}))
    assert {each.finish_reason for each in results} == {"stop", "error"}
    assert all(0 < json.loads(each.text) < 0.5 for each in results if each.finish_reason == "stop")
    assert all("less than or equal to the minimum" in each.error for each in results if each.error)


def test_half_a_character_at_the_end_of_the_prompt_is_no_part_of_the_json(llm):
    (result,) = llm.generate(llm.tokenize("😀")[:-1], SamplingParams(json_schema=WET))
    assert (result.finish_reason, list(json.loads(result.text))) == ("stop", ["wet"])


def test_a_stop_string_within_the_json_is_an_error(llm):
    (result,) = llm.generate("a", SamplingParams(json_schema=SCHEMA, stop=","))
    assert (result.finish_reason, "not a whole JSON value" in result.error) == ("error", True)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.1}, "0.3", "0.35"),
        ({"$ref": "#b", "definitions": {"a": {"$id": "#b", "type": "string"}}}, '"a"', "1"),
        ({"pattern": r"^\p{L}{1,500}$", "maxLength": 1}, '"a"', '"aa"'),
        ({"minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"items": [{"type": "string"}], "additionalItems": False}, '["a"]', "[1]"),
        ({"pattern": "^(a+)+$"}, '"aa"', f'"{"a" * 99}b"'),
        ({"pattern": r"^\W$"}, '"é"', '"a"'),
        ({"patternProperties": {"^(a+)+$": {}}, "additionalProperties": False}, '{"a": 1}', f'{{"{"a" * 99}b": 1}}'),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a+)+$", "items": {"$ref": "#"}},
            "[]",
            f'["{"a" * 99}b"]',
        ),
    ],
)
def test_the_check_reads_schemas_as_the_grammar_does(schema, good, bad):
    assert validation_error(good, schema) is None
    assert "does not fit" in validation_error(bad, schema)


def test_the_check_has_a_budget():
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    assert validation_error("1", {"$ref": "#/$defs/0", "$defs": doubling | {"60": {}}}) is None


@pytest.mark.parametrize(
    "prefix",
    ['{"wet":', '{"we', '{\n  "wet": ', ' {"wet": true}', "Here it is [JSON]: ", '```json\n{"wet":', "a</think>{"],
)
def test_a_schema_goes_on_from_a_continued_message(llm, prefix):
    messages = [{"role": "user", "content": "Wet?"}, {"role": "assistant", "content": prefix}]
    (result,) = llm.chat(messages, SamplingParams(json_schema=WET), continue_final_message=True)
    start = prefix[prefix.index("{") :] if "{" in prefix else ""
    assert result.finish_reason == "stop"
    assert json.loads(start + result.text) in ({"wet": True}, {"wet": False})


@pytest.mark.parametrize(("prefix", "schema"), [('{"dry":', WET), ('"ma', {"enum": ["yes"]}), ("77", {"maximum": 5})])
def test_a_continued_message_that_cannot_fit_is_refused(llm, prefix, schema):
    with pytest.raises(SametokenError, match="no reply that fits the schema starts with"):
        llm.chat(
            [{"role": "assistant", "content": prefix}], SamplingParams(json_schema=schema), continue_final_message=True
        )


SCRIPT = """
import json, sys
from sametoken import *
with LLM(sys.argv[1]) as llm:
    for schema in json.load(sys.stdin):
        try:
            print(llm.generate("a", SamplingParams(json_schema=schema))[0].finish_reason, flush=True)
        except SametokenError as error:
            print(error, flush=True)
"""


def test_a_schema_past_its_budget_is_refused_and_the_process_goes_on(checkpoint):
    schemas = [chain_schema(3000), ENDLESS_SCHEMA, {"description": "a" * 2**20}, chain_schema(100)]
    command = [sys.executable, "-c", SCRIPT, checkpoint()]
    result = subprocess.run(command, input=json.dumps(schemas), capture_output=True, text=True, timeout=90)
    assert result.returncode == 0
    expected = ["nested too deeply", "compiling it takes more than", "is longer than", "stop"]
    assert [part for part, line in zip(expected, result.stdout.splitlines(), strict=True) if part in line] == expected

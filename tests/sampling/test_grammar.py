import json

import jsonschema
import llguidance
import pydantic
import pytest

from sametoken import LLM, SametokenError, SamplingParams
from tests.support.calls import count_calls
from tests.support.checkpoints import SCHEMA, VOCAB_SIZE, write_checkpoint, write_sentencepiece_tokenizer
from tests.support.engines import ScriptedDrafter, alone, assert_idle, with_drafter


@pytest.mark.parametrize("is_sentencepiece", [False, True])
def test_a_random_model_keeps_to_the_schema(folder, is_sentencepiece):
    if is_sentencepiece:
        write_sentencepiece_tokenizer(folder, legacy=False)
    with LLM(folder) as llm:
        completions = llm.generate("the", SamplingParams(json_schema=SCHEMA, temperature=1, seed=0, n=20))
    for completion in completions:
        jsonschema.validate(json.loads(completion.text), SCHEMA)
    assert {each.finish_reason for each in completions} == {"stop"}
    assert len({each.text for each in completions}) > 10


@pytest.mark.parametrize("wrong", [0, 0.4])
def test_drafts_are_accepted_under_a_schema_and_change_nothing(llm, wrong):
    prompts, params = ["a", "bc", "def"], SamplingParams(json_schema=SCHEMA, temperature=1, seed=0)
    expected = alone(llm, prompts, params)
    with with_drafter(llm, ScriptedDrafter(expected, wrong)) as drafted:
        actual = drafted.generate(prompts, params)
    assert actual == expected
    assert all(each.stats.accepted for each in actual)


def test_a_real_model_fills_a_pydantic_model(smol):
    class City(pydantic.BaseModel, extra="forbid"):
        city: str
        country: str

    messages = [{"role": "user", "content": "Give the capital of France and its country as JSON."}]
    (answer,) = smol.chat(messages, SamplingParams(json_schema=City, max_tokens=40))
    assert City.model_validate_json(answer.text).city == "Paris"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "not supported.*uniqueItems"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "not supported"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "not supported"),
        ({"json_schema": {"$ref": "#"}}, "not supported"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": [1]}, "must be an object"),
        ({"json_schema": SCHEMA, "min_tokens": 3}, "min_tokens"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused_before_generation(llm, options, message):
    with pytest.raises(SametokenError, match=message):
        llm.generate(["a", "b"], [SamplingParams(), SamplingParams(**options)])
    assert_idle(llm)


def test_the_grammars_vocabulary_is_built_once_for_a_model_with_more_rows_than_tokens(tmp_path, monkeypatch):
    calls = count_calls(monkeypatch, llguidance, "LLTokenizer")
    with LLM(write_checkpoint(tmp_path, "llama", vocab_size=VOCAB_SIZE + 64)) as llm:
        assert llm.generate("a", SamplingParams(choice=["yes", "no"]))[0].text in ("yes", "no")
    assert len(calls) == 1

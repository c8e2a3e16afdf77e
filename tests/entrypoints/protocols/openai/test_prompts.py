"""What a request's body puts into the prompt."""

import json

import pytest

from tests.support.agents import chat_handler
from tests.support.engines import vary

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Maria lives in Paris."}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "The town </s>"}}}


def responses_ids(llm, **body):
    return chat_handler(llm, body, "/v1/responses").requests[0].token_ids


def chat_ids(llm, **body):
    return chat_handler(llm, {"messages": MESSAGES, "max_tokens": 1, **body}).requests[0].token_ids


def response_format(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, **fields}}


def test_a_schemas_descriptions_reach_the_model_in_one_way_however_it_is_given(llm):
    ids = chat_ids(llm, response_format=response_format(SCHEMA))
    assert f"{json.dumps(SCHEMA)}\n\nMaria" in llm.detokenize(ids)
    assert ids.count(llm.tokenize("</s>")[1]) == len(MESSAGES)
    assert chat_ids(llm, json_schema=SCHEMA) == chat_ids(llm, structured_outputs={"json": json.dumps(SCHEMA)}) == ids
    text = {"format": {"type": "json_schema", "name": "other", "schema": SCHEMA}}
    assert responses_ids(llm, input=MESSAGES, text=text) == ids
    with vary(llm, verbatim_chat=True) as verbatim:
        assert chat_ids(verbatim, json_schema=SCHEMA) == chat_ids(llm)


@pytest.mark.parametrize("messages", [MESSAGES, MESSAGES[:1]])
def test_a_response_formats_own_description_reaches_the_model(llm, messages):
    wanted = response_format({}, description="The towns.")
    assert "The towns." in llm.detokenize(chat_ids(llm, messages=messages, response_format=wanted))


@pytest.mark.parametrize(
    ("schema", "is_shown"),
    [
        ({"title": "A", "properties": {"description": {"type": "string"}}}, False),
        ({"type": "object", "default": {"description": "x"}}, False),
        ({"properties": {"default": {"description": "x"}}}, True),
        ({"items": {"$ref": "#/$defs/a"}, "$defs": {"a": {"anyOf": [{"description": "x"}]}}}, True),
    ],
)
def test_only_a_schema_with_a_description_changes_the_prompt(llm, schema, is_shown):
    assert (chat_ids(llm, response_format=response_format(schema)) != chat_ids(llm)) == is_shown


def test_text_parts_stay_apart_in_chats_and_responses(llm):
    def messages(kind):
        parts = [{"type": kind, "text": text} for text in ("Add 12", "34")]
        return [{"role": role, "content": parts} for role in ("system", "user", "assistant", "user")]

    ids, body = chat_ids(llm, messages=messages("text")), {"input": messages("input_text")}
    assert llm.detokenize(ids).count("Add 12\n34") == 4
    assert responses_ids(llm, **body) == ids
    with vary(llm, verbatim_chat=True) as verbatim:
        assert llm.detokenize(responses_ids(verbatim, **body)).count("Add 1234") == 4

"""Each format is written, read and enforced from one description, and those three agree."""

import dataclasses
import json
import random

import pytest

from sametoken import LLM
from sametoken.sampling.schema_check import validation_error
from sametoken.text.chat_request import Tool
from sametoken.text.reply_format import ReplyFormat
from sametoken.text.reply_parser import ReplyParser
from sametoken.text.tools.formats import FORMATS
from sametoken.text.tools.writing import write_calls
from tests.support.agents import grammar_of, make_template_model

BY_NAME = {each.name: each for each in FORMATS}
NODE = {"type": "object", "properties": {"n": {"type": "integer"}, "next": {"$ref": "#/$defs/node"}}, "required": ["n"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$|^none$"},
        "first name": {"anyOf": [{"type": "string", "maxLength": 40}, {"type": "null"}]},
        "kind": {"enum": ["a", "ab", 3]},
        "node": {"$ref": "#/$defs/node"},
        "on": {"type": "boolean"},
        "pair": {"type": "array", "prefixItems": [{"type": "number"}], "items": {"type": "string"}, "maxItems": 2},
    },
    "required": ["code", "on"],
    "additionalProperties": False,
    "$defs": {"node": NODE | {"additionalProperties": False}},
}
GOOD = [
    {"code": "07", "on": True},
    {"code": "none", "first name": None, "kind": 3, "on": False, "pair": [-1.5]},
    {
        "code": "12",
        "first name": " é \"a\"\\\n'b' <i>, }",
        "kind": "ab",
        "node": {"n": 1, "next": {"n": 2}},
        "on": True,
    },
]
BAD = [{"code": "123", "on": True}, {"code": "07"}, {"code": "07", "on": 1}, {"code": "07", "kind": "b", "on": True}]
BAD += [{"code": "07", "node": {}, "on": True}, {"code": "07", "on": True, "pair": [1, "a", "b"]}]
FUNCTIONS = [Tool(name="get", parameters=SCHEMA), Tool(name="get_all")]
MARKS = ("<tool_call>", "</tool_call>", "<arg_value>", "</arg_value>", '<|"|>', "<|channel|>", "<|message|>", "[ARGS]")


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(make_template_model(tmp_path_factory.mktemp("marks"), "", MARKS), draft=None) as llm:
        yield llm


def parse(call_format, pieces, functions=FUNCTIONS):
    parser = ReplyParser(ReplyFormat(functions=functions, call_format=call_format))
    parts = [parser.feed(piece, is_last=index == len(pieces)) for index, piece in enumerate(pieces, 1)]
    calls = [(call.name, json.loads(call.arguments)) for each in parts for call in each.calls]
    return "".join(each.content for each in parts), calls


def matcher(llm, call_format, functions=FUNCTIONS, **options):
    shape = ReplyFormat(functions=functions, call_format=call_format, tags=MARKS, **options)
    return llm._engine.text.grammars.compile(grammar_of(llm, shape), 1)[0]._start


def admits(llm, start, text):
    ids, rules = llm.tokenize(text, add_special_tokens=False), start.deep_copy()
    return rules.try_consume_tokens(ids) == len(ids) and rules.is_accepting()


@pytest.mark.parametrize("call_format", FORMATS, ids=lambda each: each.name)
def test_what_is_written_is_read_back_and_admitted(llm, call_format):
    required = matcher(llm, call_format, must_call=True)
    strict = matcher(llm, call_format, [dataclasses.replace(each, strict=True) for each in FUNCTIONS])
    lead = "" if call_format.is_bare else "One moment."
    for arguments in GOOD:
        calls = [("get", arguments), ("get_all", {})][: 1 if call_format.separator is None else 2]
        text = write_calls(call_format, calls)
        assert parse(call_format, [lead + text]) == parse(call_format, [*lead, *text, ""]) == (lead, calls)
        assert admits(llm, required, text)
        assert admits(llm, strict, lead + text)
    assert admits(llm, strict, "Only words.")
    for text in (write_calls(call_format, [("get", arguments)]) for arguments in BAD):
        assert not admits(llm, required, text)
        assert call_format.name == "Harmony" or not admits(llm, strict, lead + text)


@pytest.mark.parametrize("call_format", FORMATS, ids=lambda each: each.name)
def test_a_call_that_is_cut_short_is_whole_or_content_and_never_partly_there(call_format):
    text = write_calls(call_format, [("get", GOOD[2])])
    for end in range(len(text)):
        whole = parse(call_format, [text[:end]])
        assert whole in ((text[:end], []), (whole[0], [("get", GOOD[2])]))
        assert parse(call_format, [text[: end // 2], text[end // 2 : end], ""]) == whole


@pytest.mark.parametrize("name", ["Qwen's XML", "Gemma 4", "LFM", "GLM 4.7", "MiniCPM", "Harmony", "Mistral's list"])
def test_whatever_the_grammar_admits_is_read_as_a_call_that_fits(llm, name):
    start, draw = matcher(llm, BY_NAME[name], FUNCTIONS[:1], must_call=True, may_call_several=False), random.Random(0)
    closers = {llm.tokenize(each, add_special_tokens=False)[0] for each in "\"',]})<\n"}
    for _ in range(12):
        rules, ids = start.deep_copy(), []
        while not rules.is_accepting():
            allowed = [token for token, bias in enumerate(rules.compute_logit_bias()) if bias]
            ids.append(draw.choices(allowed, [30 if each in closers else 1 for each in allowed])[0])
            assert rules.consume_token(ids[-1])
        content, [(_, arguments)] = parse(BY_NAME[name], [llm.detokenize(ids)])
        assert (content, validation_error(json.dumps(arguments), SCHEMA)) == ("", None)


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        (
            "LFM",
            r"<|tool_call_start|>[f(a='it\'s\n', b=[True, None, {'k': -1e3}],"
            ' c={"x": false},)]<|tool_call_end|>',
            {"a": "it's\n", "b": [True, None, {"k": -1000.0}], "c": {"x": False}},
        ),
        (
            "Gemma 4",
            '<|tool_call>call:f{a:<|"|>x, y}<|"|>,b:{c d:[1,2]}}<tool_call|>',
            {"a": "x, y}", "b": {"c d": [1, 2]}},
        ),
        (
            "Qwen's XML",
            "<tool_call><function=f><parameter=a>\n\n 7\n\n</parameter>"
            "<parameter=b>['x', True]</parameter></function></tool_call>",
            {"a": "\n 7\n", "b": ["x", True]},
        ),
        ("Harmony", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "x"}', {"a": "x"}),
        ("Granite 3", '<tool_call>[{"arguments": {"a": "x"}, "name": "f"}]', {"a": "x"}),
    ],
)
def test_calls_are_read_as_models_write_them(name, text, arguments):
    functions = [Tool(name="f", parameters={"properties": {"a": {"type": "string"}}})]
    assert (
        parse(BY_NAME[name], [text], functions) == parse(BY_NAME[name], [*text], functions) == ("", [("f", arguments)])
    )

import json
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest

from sametoken import SamplingParams
from tests.support.checkpoints import edit_json, edit_tensors

SHORT = SamplingParams(max_tokens=12)


def test_one_prompt_is_streamed_through_the_chat_template_with_figures_on_standard_error(run, folder, llm):
    result = run("generate", folder, "hello", "--max-tokens", 12, "--draft", folder, "--draft-tokens", 3)
    assert (result.code, result.out) == (0, llm.chat([{"role": "user", "content": "hello"}], SHORT)[0].text + "\n")
    assert re.search(r"12 tokens in .* tokens/s; \d+ of \d+ drafted tokens accepted", result.err)


def test_raw_and_a_model_without_a_template_take_the_prompt_as_it_is(run, folder, llm):
    expected = llm.generate("hello", SHORT)[0].text + "\n"
    assert run("generate", folder, "hello", "--max-tokens", 12, "--raw").out == expected
    edit_json(folder / "tokenizer_config.json", without=["chat_template"])
    assert run("generate", folder, "hello", "--max-tokens", 12).out == expected


def test_json_holds_the_librarys_bits(run, folder, llm):
    result = run("generate", folder, "a", "b", "--raw", "--json", "-n", 2, "--temperature", 0.9, "--seed", 4)
    expected = llm.generate(["a", "b"], SamplingParams(n=2, temperature=0.9, seed=4))
    assert [(r["prompt"], r["text"], r["logprobs"]) for r in map(json.loads, result.out.splitlines())] == [
        (prompt, c.text, c.logprobs) for prompt, c in zip("aabb", expected, strict=True)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_standard_input_has_a_prompt_on_each_line(run, folder, encoding):
    result = run("generate", folder, "--json", "--max-tokens", 1, stdin="é one\r\n\r\n two\n".encode(encoding))
    assert [json.loads(line)["prompt"] for line in result.out.splitlines()] == ["é one", " two"]


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["a", ""], b"", "prompt 1: it is empty"),
        (["a", "--top-p", 2], b"", "top_p must be less than or equal to 1"),
        (["a", "--draft", "/no/such/draft"], b"", "cannot load '/no/such/draft'"),
        ([], b"\n", "standard input is empty"),
        ([], b"a\ncaf\xe9\n", "line 2 of standard input"),
    ],
)
def test_an_error_is_one_line_without_a_traceback(run, folder, arguments, stdin, message):
    result = run("generate", folder, *arguments, stdin=stdin)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err


def test_a_failed_request_sets_the_exit_code(run, folder):
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")) is None)
    result = run("generate", folder, "a")
    assert result.code == 1
    assert "prompt 0: the model's logits are NaN" in result.err


def prompt_of(result):
    return json.loads(result.out)["prompt_token_ids"]


def test_piped_text_follows_the_prompt(run, checkpoint):
    flags = ("--json", "--max-tokens", 1)
    piped = run("generate", checkpoint(), "Summarise this", *flags, stdin="﻿One.\r\n\r\n  Two.\r\n".encode())
    assert prompt_of(piped) == prompt_of(run("generate", checkpoint(), "Summarise this\n\nOne.\n\n  Two.", *flags))


def test_standard_input_that_cannot_be_read_as_under_nohup_is_no_piped_text(run, checkpoint):
    arguments = ["generate", str(checkpoint()), "Hi", "--json", "--max-tokens", "1"]
    with open(os.devnull, "wb") as write_only:
        command = [sys.executable, "-m", "sametoken", *arguments]
        result = subprocess.run(command, stdin=write_only, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["prompt_token_ids"] == prompt_of(run(*arguments))


def test_a_system_message_may_be_a_file_and_a_missing_one_is_refused(run, checkpoint, tmp_path):
    (tmp_path / "prompt.txt").write_text("Be brief.\n")
    for command, flags in (
        (("generate", checkpoint(), "Hi", "--json"), {}),
        (("chat", checkpoint()), {"stdin": b"Hi"}),
    ):
        given = [
            run(*command, "--max-tokens", 9, "--system", each, **flags).out.partition('"seed"')[0]
            for each in (tmp_path / "prompt.txt", "Be brief.", "Be long.")
        ]
        assert given[0] == given[1] != given[2]
        missing = run(*command, "--system", tmp_path / "promt.txt", **flags)
        assert (missing.code, "no such file" in missing.err) == (2, True)


@pytest.mark.parametrize("text", ["a\nb", r"a\nb"])
def test_a_typed_escape_in_a_stop_string_fires_and_so_do_its_own_characters(run, checkpoint, text):
    assert run("generate", checkpoint(), "Hi", "--choice", text, "--stop", r"\n").out == "a\n"


def test_the_version_is_printed_and_is_in_manifests(run, llm):
    assert run("--version") == (0, f"sametoken {metadata.version('sametoken')}\n", "")
    assert llm.manifest["sametoken_version"] == metadata.version("sametoken")

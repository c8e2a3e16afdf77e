"""Prompts from the command line or standard input."""

import codecs
import re
import sys

from .. import checks
from ..errors import ArgumentError
from ..llm import LLM

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_prompts(arguments: list[str]) -> list[str]:
    """The arguments, with the lines of standard input in place of a `-`."""
    return [prompt for argument in arguments for prompt in (_read_lines() if argument == "-" else [argument])]


def encode_prompts(llm: LLM, prompts: list[str], *, raw: bool) -> list[list[int]]:
    """Each as a user's message, if the model has a chat template."""
    as_chat = not raw and "default" in llm._language.templates.sources
    encoded = []
    for index, prompt in enumerate(prompts):
        with checks.naming(f"prompt {index}"):
            message = [{"role": "user", "content": prompt}]
            encoded.append((llm._encode_chat(message) if as_chat and prompt else llm._unpad(prompt)).token_ids)
    return encoded


def _read_lines() -> list[str]:
    data = sys.stdin.buffer.read() if sys.stdin else b""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ArgumentError(f"line {line} of standard input is not valid Unicode. Save it as UTF-8") from None
    if "\0" in text:
        raise ArgumentError("standard input holds NUL bytes. Save it as UTF-8 text")
    lines = [line for line in re.split(r"\r\n?|\n", text) if line.strip()]
    if not lines:
        raise ArgumentError("there are no prompts: standard input is empty")
    return lines

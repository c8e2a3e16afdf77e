"""Prompts from the command line or standard input."""

import sys
from collections.abc import Sequence
from typing import Any

from ...engine.prompts import TokenizedPrompt
from ...errors import ArgumentError
from ...text.lines import decode_lines
from ...utils import checks
from ..engines.text import TextEngine


def read_prompts(arguments: list[str]) -> list[str]:
    """The arguments, with the lines of standard input in place of a `-`."""
    return [prompt for argument in arguments for prompt in (_read_lines() if argument == "-" else [argument])]


def encode_prompts(engine: TextEngine, prompts: Sequence[str | list[Any]], *, raw: bool) -> list[TokenizedPrompt]:
    """A string is a user's message if the model has a chat template. Without one, a conversation must be one text."""
    as_chat = not raw and engine.text.has_chat_template
    encoded = []
    for index, prompt in enumerate(prompts):
        with checks.naming(f"prompt {index}"):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            if as_chat and prompt:
                encoded.append(engine.encode_chat(messages))
            elif len(messages) == 1 and isinstance(messages[0], dict):
                encoded.append(engine.encode(messages[0].get("content")))
            else:
                raise ArgumentError("a conversation needs a chat template")
    return encoded


def _read_lines() -> list[str]:
    return list(decode_lines(sys.stdin.buffer.read() if sys.stdin else b"", "standard input").values())

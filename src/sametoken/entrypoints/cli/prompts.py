"""Prompts from the command line or standard input."""

import errno
import sys
import threading
from collections.abc import Sequence
from typing import Any

from ...engine.prompts import TokenizedPrompt
from ...errors import ArgumentError
from ...runtime.text import TextEngine
from ...text.chat_request import ChatRequest
from ...text.lines import decode_lines, decode_text
from ...utils import checks

_PATIENCE_SECONDS = 3


def read_prompts(arguments: list[str]) -> list[str]:
    """The arguments, with the lines of standard input in place of a `-`."""
    return [prompt for argument in arguments for prompt in (_read_lines() if argument == "-" else [argument])]


def with_piped_text(prompts: list[str]) -> list[str]:
    """Text on standard input follows each prompt, after a blank line."""
    if sys.stdin is None or sys.stdin.isatty():
        return prompts
    note = "waiting for the end of standard input, which follows the prompt. For none, add </dev/null"
    reminder = threading.Timer(_PATIENCE_SECONDS, print, [note], {"file": sys.stderr})
    reminder.start()
    try:
        text = decode_text(sys.stdin.buffer.read(), "standard input")
    except OSError as error:
        if error.errno != errno.EBADF:  # nohup leaves standard input open for writing only
            raise
        return prompts
    finally:
        reminder.cancel()
    return [f"{prompt}\n\n{text}" for prompt in prompts] if text.strip() else prompts


def encode_prompts(
    engine: TextEngine,
    prompts: Sequence[str | list[Any]],
    *,
    raw: bool,
    system: str | None = None,
    json_schema: Any = None,
) -> list[TokenizedPrompt]:
    """A string is a user's message if the model has a chat template. Without one, a conversation must be one text."""
    as_chat = not raw and engine.text.has_chat_template
    if system is not None and not as_chat:
        raise ArgumentError("--system needs a chat template, and does not go with --raw")
    encoded, first = [], [] if system is None else [{"role": "system", "content": system}]
    for index, prompt in enumerate(prompts):
        with checks.naming(f"prompt {index}"):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            if as_chat and prompt:
                encoded.append(engine.encode_chat(ChatRequest([*first, *messages], json_schema)))
            elif len(messages) == 1 and isinstance(messages[0], dict):
                encoded.append(engine.encode(messages[0].get("content")))
            else:
                raise ArgumentError("a conversation needs a chat template")
    return encoded


def _read_lines() -> list[str]:
    return list(decode_lines(sys.stdin.buffer.read() if sys.stdin else b"", "standard input").values())

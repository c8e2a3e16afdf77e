"""Text files as people save them."""

import codecs
import re

from ..errors import ArgumentError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(start: bytes) -> str:
    return next((encoding for mark, encoding in _MARKS if start.startswith(mark)), "utf-8-sig")


def decode_text(data: bytes, name: str) -> str:
    """With "\\n" between its lines, and none after the last."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ArgumentError(f"line {line} of {name} is not valid Unicode. Save it as UTF-8") from None
    if "\0" in text:
        raise ArgumentError(f"{name} holds NUL bytes. Save it as UTF-8 text")
    return re.sub(r"\r\n?", "\n", text.removesuffix("\x1a")).rstrip("\n")  # old Windows tools end with Ctrl-Z


def decode_lines(data: bytes, name: str) -> dict[int, str]:
    """The lines that are not blank, by number. There is at least one."""
    numbered = enumerate(decode_text(data, name).split("\n"), 1)
    lines = {number: line for number, line in numbered if line.strip()}
    if not lines:
        raise ArgumentError(f"{name} is empty")
    return lines

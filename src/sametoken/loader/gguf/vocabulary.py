"""A GGUF file's tokenizer, chat templates and end tokens, in the form of transformers' files."""

from typing import Any

from ..config import Config


def definition(metadata: Config) -> str:
    """As tokenizer.json."""
    metadata.refuse("its tokenizer is not supported")


def settings(metadata: Config) -> dict[str, Any]:
    """As tokenizer_config.json."""
    metadata.refuse("its tokenizer is not supported")


def generation_config(metadata: Config) -> dict[str, Any]:
    """As generation_config.json."""
    metadata.refuse("its tokenizer is not supported")

"""A GGUF file's tokenizer, chat templates and end tokens, in the form of transformers' files."""

from .pipeline import definition
from .special_tokens import generation_config, settings

__all__ = ["definition", "generation_config", "settings"]

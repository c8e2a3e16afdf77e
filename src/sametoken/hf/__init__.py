"""A drop-in for transformers' `generate` that runs on sametoken's engine. It needs the `hf` extra."""

from importlib.util import find_spec

from ..errors import MissingExtraError

if missing := [name for name in ("torch", "transformers", "xxhash") if find_spec(name) is None]:
    raise MissingExtraError(f"sametoken.hf needs {', '.join(missing)}: install sametoken with its `hf` extra")

from .entry import decode, generate

__all__ = ["decode", "generate"]

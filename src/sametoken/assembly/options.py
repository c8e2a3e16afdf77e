"""The options that shape an engine."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from .. import checks
from ..errors import ArgumentError

MAX_NUM_SEQS = 64
MAX_NUM_BATCHED_TOKENS = 512
QUANTIZED_BITS = {"int8": 8, "int4": 4}
_MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `LLM` for their meaning."""

    draft_tokens: int | None = None
    max_num_seqs: int = MAX_NUM_SEQS
    max_num_batched_tokens: int = MAX_NUM_BATCHED_TOKENS
    max_model_len: int | None = None
    cache_tokens: int | None = None
    prefix_cache: bool = True
    threads: int | None = None
    quantize: str | None = None
    kv_dtype: str = "float32"
    device: str = "cpu"

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        checked = {
            "draft_tokens": checks.optional_integer("draft_tokens", self.draft_tokens, 0),
            "max_num_seqs": checks.integer("max_num_seqs", self.max_num_seqs, 1),
            "max_num_batched_tokens": checks.integer("max_num_batched_tokens", self.max_num_batched_tokens, 1),
            "max_model_len": checks.optional_integer("max_model_len", self.max_model_len, 2),
            "cache_tokens": checks.optional_integer("cache_tokens", self.cache_tokens, 1, 2**50),
            "prefix_cache": checks.flag("prefix_cache", self.prefix_cache),
            "threads": None if self.threads is None else checks.integer("threads", self.threads, 1, _MAX_THREADS),
            "quantize": checks.one_of("quantize", self.quantize, (None, *QUANTIZED_BITS)),
            "kv_dtype": checks.one_of("kv_dtype", self.kv_dtype, ("float32", "float16")),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if not isinstance(self.device, str) or not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", self.device):
            raise ArgumentError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {checks.describe(self.device)}")
        for name in ("quantize", "threads") if self.is_on_gpu else ():
            if getattr(self, name) is not None:
                raise ArgumentError(f"{name} is for device='cpu'. Leave it out with device={self.device!r}")

    @property
    def is_on_gpu(self) -> bool:
        return self.device != "cpu"

"""What the benchmarks share: the models, a file of finished runs, and how a bar is reported."""

import copy
import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sametoken

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
RANDOM_QWEN = "random-qwen3.5-0.8b"  # a folder that random_qwen.py writes


def verdict(bar: str, is_met: bool) -> str:
    """The bars were set for the prompts that docs/performance.md names."""
    return f"[bar: {bar}, {'met' if is_met else 'MISSED'}]"


def vary(model: Any, **changes: Any) -> Any:
    """Another `LLM` or `Transcriber` on the same weights, with empty caches and other options or `drafts`."""
    varied = copy.copy(model)
    varied._engine = model._engine.variant(**changes)
    return varied


@functools.cache
def source_digest() -> str:
    files = sorted(Path(sametoken.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def kept(path: Path, key: Any, measure: Callable[[], Any]) -> Any:
    """The result that the file holds for this key, or else a new one. The key must cover all that it depends on."""
    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    results = json.loads(path.read_text()) if path.exists() else {}
    if digest not in results:
        results[digest], partial = measure(), path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(results))
        partial.replace(path)
    return results[digest]

"""`sametoken inspect`."""

import dataclasses
import json
from collections.abc import Iterator

import typer

from ...runtime.inspection import Inspection, inspect_model
from ...runtime.memory_needs import MemoryNeeds
from ...utils.machine import format_bytes
from .flags import EngineFlags, JsonFlag, ModelArgument, with_flag_groups

_VERDICTS = {
    "loads": (0, "will load"),
    "refused": (1, "is refused"),
    "too large": (1, "does not fit in memory"),
    "incomplete": (3, "could not be checked in full"),
}


@with_flag_groups
def inspect(model: ModelArgument, *, as_json: JsonFlag = False, engine_flags: EngineFlags) -> None:
    """Say whether a model will load and what it needs, from its configs and headers. No weights are downloaded."""
    found = inspect_model(config := engine_flags.config(model))
    code, verdict = _VERDICTS[found.verdict]
    if as_json:
        print(json.dumps(dataclasses.asdict(found)))
    else:
        print(f"{found.model} {verdict}{f': {found.reason}' if found.reason else '.'}")
        for heading, text in _rows(found, config.is_on_gpu):
            print(f"  {heading:<15}{text}")
    raise typer.Exit(code)


def _rows(found: Inspection, is_on_gpu: bool) -> Iterator[tuple[str, str]]:
    if found.model_type:
        size = _format_count(found.num_parameters) if found.num_parameters else ""
        notes = ("speech" * (found.modality == "audio"), size, "with an adapter" * found.has_adapter)
        yield "Model", ", ".join(filter(None, (found.model_type, *notes)))
    if found.commit:
        yield "Commit", found.commit
    if found.memory:
        yield from _memory_rows(found, found.memory, is_on_gpu)
        others = f" (--draft also takes {', '.join(found.other_drafters)})" if found.other_drafters else ""
        yield "Drafters", (", ".join(found.drafters) or "none") + others
    if found.tool_format:
        yield "Tool format", found.tool_format
    elif found.has_chat_template is False and found.modality == "text":
        yield "Tool format", "none, since it has no chat template"
    yield from (("Not checked", each) for each in found.not_checked)
    yield from (("Warning", each) for each in found.warnings)


def _memory_rows(found: Inspection, memory: MemoryNeeds, is_on_gpu: bool) -> Iterator[tuple[str, str]]:
    yield "Weights", f"{format_bytes(memory.weights)}, stored as {', '.join(found.weight_types)}"
    peak = f"{format_bytes(memory.loading_peak)}, of {format_bytes(memory.available)} available"
    yield ("On the GPU", f"{peak}, before the cache") if is_on_gpu else ("While loading", peak)
    context = f"{format_bytes(memory.cache_per_context)} for its context of {found.context_length:,}"
    yield "Cache", f"{memory.cache_per_token / 1e3:,.1f} kB a token in {found.kv_dtype}, and {context}"
    if memory.states_per_sequence:
        yield "States", f"{format_bytes(memory.states_per_sequence)} for each sequence"
    if found.longest_sequence not in (None, found.context_length):
        yield "Longest here", f"{found.longest_sequence:,} tokens. See --cache-tokens and --kv-dtype"


def _format_count(count: int) -> str:
    return f"{count / 1e9:.1f} billion parameters" if count >= 1e9 else f"{count / 1e6:.1f} million parameters"

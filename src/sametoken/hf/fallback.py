"""For what the engine cannot compute: the caller's own model gives the logits, for each row alone and unpadded."""

import contextlib
import sys
import warnings
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from ..backends.cache_spec import CacheLayout
from ..engine.cache_limits import CacheLimits
from ..engine.input_processor import InputProcessor
from ..engine.request import EngineRequest
from ..errors import ArgumentError, SametokenError
from ..utils import checks
from .batch_model import BatchModel
from .call import Call, Options
from .edits import active_dropout
from .torch_rows import TorchRows, evaluating

_FALLS_BACK = (
    "runs each row alone through your own model. That is slow, it does not draft, and its bits hold only on one"
    " machine and thread count. fallback=False makes this an error"
)
_ABSENT = object()

_warned: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def warn_once(model: Any, consequence: str, cause: SametokenError) -> None:
    if consequence not in _warned.setdefault(model, set()):
        _warned[model].add(consequence)
        warnings.warn(f"sametoken {consequence}. The cause: {cause}", stacklevel=5)


def permit(model: Any, options: Options, cause: SametokenError, consequence: str = _FALLS_BACK) -> None:
    """Raises the cause unless the options allow the fallback."""
    if not options.fallback:
        raise cause
    checks.optional_integer("threads", options.threads, 1)
    if options.quantize:
        raise ArgumentError(f"quantize needs a model that the engine can run. The cause: {cause}")
    warn_once(model, consequence, cause)


def input_processor(model: Any) -> InputProcessor:
    """It makes the same requests as the engine's, so the fallback samples with the same noise."""
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 0
    limit = limit if limit > 0 else sys.maxsize
    return InputProcessor(_vocab_size(model), limit, limit, CacheLimits(CacheLayout(()), ()))


def as_it_stands(model: Any) -> contextlib.AbstractContextManager[None]:
    """Training mode stays on only for dropout. Otherwise all that it does is to let checkpointing drop the cache."""
    return contextlib.nullcontext() if active_dropout(model) else evaluating(model)


class RowsAlone(BatchModel):
    """Each prompt has passes and a cache of its own."""

    def __init__(self, call: Call, requests: Sequence[EngineRequest]) -> None:
        self._call, self._requests, self._width = call, requests, call.num_beams
        self._rows: dict[int, TorchRows | None] = dict.fromkeys(range(len(requests)))
        self._states = _ModuleStates(call.model)

    def logits(self) -> Any:
        call, found = self._call, {}
        for index, rows in self._rows.items():
            with self._states.of(index) if len(self._requests) > 1 else contextlib.nullcontext():
                if rows is None:
                    limit = self._requests[index].max_new_tokens
                    self._rows[index] = rows = TorchRows(call.model, call.config, call.context.row(index), limit)
                found[index] = rows.logits()
        blank = torch.zeros_like(next(iter(found.values())))
        return torch.cat([found.get(index, blank) for index in range(len(self._requests))])

    def reorder(self, parents: list[int]) -> None:
        for start, rows in self._running():
            rows.reorder([parent - start for parent in parents[start : start + self._width]])

    def append(self, token_ids: list[int], ended: Collection[int]) -> None:
        self._rows = {index: rows for index, rows in self._rows.items() if index not in ended}
        for start, rows in self._running():
            rows.append(token_ids[start : start + self._width])

    def _running(self) -> list[tuple[int, TorchRows]]:
        return [(index * self._width, rows) for index, rows in self._rows.items() if rows]


class _ModuleStates:
    """Gives each row its own copy of what modules keep between passes, such as dynamic rotary frequencies."""

    def __init__(self, model: Any) -> None:
        tables = ((vars(module), module._buffers) for module in model.modules())  # noqa: SLF001 (no public table)
        self._tables = [table for pair in tables for table in pair]
        # By table and name: what each row's passes have assigned, and what stood there before any did.
        self._assigned: dict[int, dict[tuple[int, str], Any]] = {}
        self._first: dict[tuple[int, str], Any] = {}

    @contextlib.contextmanager
    def of(self, row: int) -> Iterator[None]:
        own = self._assigned.setdefault(row, {})
        for (number, name), value in (self._first | own).items():
            if value is _ABSENT:
                self._tables[number].pop(name, None)
            else:
                self._tables[number][name] = value
        before = [table.copy() for table in self._tables]
        yield
        for number, (table, old) in enumerate(zip(self._tables, before, strict=True)):
            for name in [name for name, value in table.items() if value is not old.get(name, _ABSENT)]:
                self._first.setdefault((number, name), old.get(name, _ABSENT))
                own[number, name] = table[name]


def _vocab_size(model: Any) -> int:
    """The larger side's, where an encoder and a decoder differ."""
    sides = (model.config.get_text_config(decoder=True), model.config.get_text_config(encoder=True))
    names = ("vocab_size", "decoder_vocab_size", "src_vocab_size", "tgt_vocab_size")
    return max((getattr(side, name, None) or 0 for side in sides for name in names), default=0) or 2**31

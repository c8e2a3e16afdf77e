"""transformers' caches: those that a caller passes, and the one that a result carries.

The engine keeps its keys and values to itself. So a result's cache only records its tokens, and is *deferred*: the
caller's own model fills it when something first reads it. The drop-in's next call reads the tokens instead.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from ..errors import ArgumentError
from .call import Call, Context
from .torch_rows import TorchRows, evaluating

_EXACT_CACHES = (transformers.DynamicCache, transformers.StaticCache)
_WHOLE_SEQUENCE = "pass the whole sequence and no cache. Its known prefix is not computed again"


@dataclass(frozen=True)
class ModelState:
    """Tells whether a model still computes what it did."""

    value: Any
    read: Callable[[Any], Any]  # gives a model's present value


@dataclass(frozen=True)
class _Record:
    """What a deferred cache stands for."""

    blank: Any  # the cache without it
    context: Context
    model: weakref.ref[Any]
    state: ModelState
    config: Any
    is_callers: bool  # the caller made the object, and it follows each call that it is passed to
    is_outdated: bool = False  # a later call has gone on from it

    def check_state(self, value: Any) -> None:
        if value != self.state.value:
            raise ArgumentError(f"the model has changed since it made this cache, so {_WHOLE_SEQUENCE}")


class Deferred:
    """Mixed into a cache's class while it has no contents. Reading any of them fills it, and takes this class out."""

    record: _Record

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self.record.context.ids.shape[1])

    def reset(self) -> None:
        _become(self, copy.deepcopy(self.record.blank))

    def fill(self) -> None:
        record, model = self.record, self.record.model()
        # transformers' `generate` sets this flag, and it computes whatever the cache lacks of the ids.
        if record.is_outdated and not vars(self).get("_is_user_defined"):
            raise ArgumentError("a later generate has gone on from this cache. Use the cache in that call's result")
        if model is None:
            raise ArgumentError(f"the model that made this cache is gone, so {_WHOLE_SEQUENCE}")
        if not model._supports_default_dynamic_cache():  # noqa: SLF001 (transformers' own test)
            raise ArgumentError(f"only sametoken.hf can read the cache that it returns for {type(model).__name__}")
        record.check_state(record.state.read(model))
        filled, config = copy.deepcopy(record.blank), copy.copy(record.config)
        vars(config).update(num_beams=1, use_cache=True)
        with evaluating(model), torch.no_grad():
            TorchRows(model, config, record.context, 1, filled).logits()
        _become(self, filled)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.fill()
        return getattr(self, name)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}(of {self.get_seq_length()} tokens, computed on first use)"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _defer(copy.copy(self.record.blank), self.record)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.fill()
        return self.__reduce_ex__(protocol)


@functools.cache
def _deferred_class(kind: type) -> type:
    return type(kind.__name__, (Deferred, kind), {})


def _defer(cache: Any, record: _Record) -> Any:
    kind: type = type(record.blank)
    cache.__class__, cache.__dict__ = _deferred_class(kind), {"record": record}
    return cache


def _become(cache: Any, other: Any) -> None:
    cache.__class__, cache.__dict__ = type(other), vars(other)


def is_blank(cache: Any) -> bool:
    """Whether it holds nothing, and would keep keys and values as they are computed."""
    if type(cache) is transformers.EncoderDecoderCache:
        return is_blank(cache.self_attention_cache) and is_blank(cache.cross_attention_cache)
    if type(cache) not in _EXACT_CACHES:
        return cache is None
    recurrent = (getattr(layer, "has_previous_state", {}) for layer in cache.layers)
    attending = (layer for layer in cache.layers if isinstance(layer, transformers.CacheLayerMixin))
    return not any(any(each.values()) for each in recurrent) and not any(each.get_seq_length() for each in attending)


def check_length(input_ids: Any, mask: Any, cache: Any) -> None:
    """transformers can also take only the ids that follow a cache. That is refused, and not taken for the whole."""
    if is_blank(cache):
        return
    if not isinstance(cache, transformers.Cache):
        raise ArgumentError(f"the cache must be a transformers Cache, not {type(cache).__name__}")
    has_length = isinstance(cache, Deferred | transformers.EncoderDecoderCache) or not all(cache.is_linear)
    length, width = int(cache.get_seq_length()) if has_length else 0, input_ids.shape[1]
    is_whole = length < width
    if is_whole and isinstance(cache, Deferred) and mask is None:  # a mask as wide as the ids says that they are
        is_whole = set(input_ids[:, 0].tolist()) <= set(cache.record.context.ids[:, 0].tolist())
    if not is_whole:
        raise ArgumentError(
            f"the cache is of {length} tokens that the {width} ids do not begin with. Even with a cache,"
            " pass the whole sequence"
        )


def followed(call: Call, state: ModelState) -> Call | None:
    """The call with the cache's tokens in its context, or None if only the cache's own contents can tell the result.

    As in transformers, the cache stands for the first columns of the ids, whatever tokens those hold.
    """
    cache, given = call.cache, call.context
    if not isinstance(cache, Deferred):
        return call if is_blank(cache) else None
    if cache.record.model() is call.model:
        cache.record.check_state(state.value)
        repeats, rest = divmod(len(given.ids), len(cache.record.context.ids))
        if rest:
            raise ArgumentError(f"the cache has {len(cache.record.context.ids)} rows, and the ids {len(given.ids)}")
        cached = cache.record.context.repeated(repeats)
        if _continues(given, cached):
            ids = torch.cat([cached.ids.to(given.ids), given.ids[:, cached.ids.shape[1] :]], dim=1)
            return replace(call, context=given._replace(ids=ids))
    vars(cache)["_is_user_defined"] = True
    cache.fill()
    return None


def _continues(given: Context, cached: Context) -> bool:
    """Whether each cached token that is still read had the same position, and read the same tokens, as it would now."""
    length = cached.ids.shape[1]
    mask, old_mask = given.mask[:, :length].bool(), cached.mask.to(given.mask.device).bool()
    follows_a_change = (mask != old_mask).cumsum(1) > 0
    has_moved = given.positions[:, :length] != cached.positions.to(mask.device)
    encoded = zip(given.source or [given.features], cached.source or [cached.features], strict=True)
    has_same_source = all(new is None or new.equal(old.to(new)) for new, old in encoded)
    return has_same_source and not (mask & (follows_a_change | has_moved)).any()


def for_result(model: Any, config: Any, passed: Any, context: Context, state: ModelState) -> Any:
    """A deferred cache of the context. One that the caller made is changed in place, as transformers would change it.

    One that an earlier result carried stays as it is, so that several calls can go on from it.
    """
    if isinstance(passed, Deferred) and passed.record.is_callers:
        return _defer(passed, replace(passed.record, context=context))
    if isinstance(passed, Deferred):
        _defer(passed, replace(passed.record, is_outdated=True))
    elif passed is not None:
        return _defer(passed, _Record(copy.copy(passed), context, weakref.ref(model), state, config, is_callers=True))
    blank = _new_cache(model)
    return _defer(copy.copy(blank), _Record(blank, context, weakref.ref(model), state, config, is_callers=False))


def _new_cache(model: Any) -> Any:
    if not model._supports_default_dynamic_cache():  # noqa: SLF001
        return transformers.DynamicCache()
    make = functools.partial(transformers.DynamicCache, config=model.config.get_text_config(decoder=True))
    return transformers.EncoderDecoderCache(make(), make()) if model.config.is_encoder_decoder else make()

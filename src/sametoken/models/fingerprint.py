"""How a model and its weights are written down for a fingerprint. Users store fingerprints, so this may not change."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..utils.floats import FLOAT32, narrowest, slices_of, stacked
from ..utils.scaled_blocks import group_index_of, stacking_key
from ..utils.weight_types import block_type_of
from .layers import Module

SLICE_ROWS = 256
# These fields of a `Model` say where its weights are found, or how it drafts.
_WITHOUT_EFFECT = {"model_type", "base_model_prefix", "renames", "unused_prefixes", "tie_word_embeddings", "draft_bits"}


def serialize(model: Module) -> bytes:
    """All that a model's bits depend on, besides the values of its weights."""
    return json.dumps(model, default=_settings).encode()


def _settings(record: Any) -> list[Any]:
    """A field at its default is left out, so a new option changes no fingerprint of a model that does not use it.

    A field that is not compared only says how a weight is arranged, which shows in the weight's digest.
    """
    kept = (field for field in dataclasses.fields(record) if field.compare and field.name not in _WITHOUT_EFFECT)
    values = {field.name: value for field in kept if (value := getattr(record, field.name)) != field.default}
    return [type(record).__name__, sorted(values.items())]


def digest_of_slices(slices: Iterable[NDArray[Any]]) -> bytes:
    """The digest of a weight, from what `Backend.read_slices` gives for `SLICE_ROWS`."""
    digest = hashlib.sha256()
    for values in slices:
        block_type = block_type_of(values)
        values = np.ascontiguousarray(values, None if block_type else _type_for(values))
        digest.update(f"{(block_type or values.dtype).name} {values.shape}".encode())
        digest.update(values.view(np.uint8).data)
        if index := group_index_of(values):
            digest.update(index.groups.astype("<i4").data)
    return digest.digest()


def sliced(parts: Sequence[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """The same slices of a matrix, from the parts that are given to `Backend.load_matrix`."""
    for _, run in itertools.groupby(parts, stacking_key):
        yield from (stacked(pieces) if len(pieces) > 1 else pieces[0] for pieces in slices_of(run, SLICE_ROWS))


def _type_for(values: NDArray[Any]) -> np.dtype[Any]:
    """The narrowest float type that holds these values, whichever they are stored in. One row mostly settles it."""
    is_settled = narrowest([values[:1].astype(FLOAT32)]) == values.dtype
    return values.dtype if is_settled else narrowest([values.astype(FLOAT32, copy=False)])

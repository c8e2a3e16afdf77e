"""Loaded weights as plain data and arrays of bytes, for the disk cache. A weight is stored by its fields."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...utils.disk_entry import Bytes, Entry
from ...utils.weight_types import BLOCK_TYPES, BlockType
from .codebook_blocks import CodebookMatrix
from .gguf_blocks import GgufMatrix
from .matrix import Stack
from .mxfp4 import Mxfp4Matrix
from .quantized import QuantizedMatrix
from .scaled_blocks import GroupedMatrix, WidenedMatrix
from .twelve_bits import TwelveBitMatrix
from .weights import FloatMatrix, PaddedVector

_CLASSES = [Stack, PaddedVector, FloatMatrix, TwelveBitMatrix, QuantizedMatrix, GgufMatrix, CodebookMatrix, Mxfp4Matrix]
_CLASSES += [GroupedMatrix, WidenedMatrix]
_BY_NAME = {each.__name__: each for each in _CLASSES}


def export_weights(weights: Sequence[Stack | PaddedVector]) -> Entry:
    """The arrays are views of the weights."""
    arrays: list[Bytes] = []

    def describe(value: Any) -> Any:
        if hasattr(value, "strides"):  # an array, in either device's memory
            arrays.append(value.reshape(-1).view(np.uint8))
            return ["array", len(arrays) - 1, value.dtype.name, value.shape]
        if isinstance(value, tuple):
            return ["tuple", *map(describe, value)]
        if isinstance(value, range):
            return ["range", value.start, value.stop]
        if isinstance(value, BlockType):
            return ["block type", value.name]
        if type(value) in _CLASSES:
            return [type(value).__name__, *(describe(getattr(value, each.name)) for each in dataclasses.fields(value))]
        assert isinstance(value, int), f"{type(value).__name__} cannot be stored"
        return value

    return Entry(arrays, describe(tuple(weights)))


def import_weights(entry: Entry) -> Sequence[Stack | PaddedVector]:
    """The weights are views of the arrays."""

    def build(description: Any) -> Any:
        match description:
            case ["array", index, dtype, shape]:
                return entry.arrays[index].view(dtype).reshape(shape)
            case ["tuple", *items]:
                return tuple(map(build, items))
            case ["range", start, stop]:
                return range(start, stop)
            case ["block type", name]:
                return BLOCK_TYPES[name]
            case [name, *fields]:
                return _BY_NAME[name](*map(build, fields))
        return description

    return list(build(entry.description))

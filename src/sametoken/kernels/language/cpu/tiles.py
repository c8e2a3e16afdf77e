"""Tiles: blocks of vectors that live in registers, with every loop over them unrolled.

A tile's shape is part of its type. A function that takes a tile is compiled once for each shape, and
`with_tile` picks among those versions at run time.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from ..primitive import I64, call_llvm, intrinsic, primitive
from ..shorts import emit_weight_pair, emit_widen_float16
from ..vectors import FLOATS, LANES, emit_fma, emit_load, emit_splat, emit_store, emit_strided
from .target import TILE_ROWS, TILE_VECTORS

TILE_COLUMNS = TILE_VECTORS * LANES

Tile: TypeAlias = Any
"""In annotations: up to TILE_ROWS rows of one or two vectors. Where nothing else is said, of TILE_COLUMNS floats."""


class TileType(types.Type):
    def __init__(self, num_rows: int, num_vectors: int = TILE_VECTORS) -> None:
        self.num_rows, self.num_vectors = num_rows, num_vectors
        super().__init__(f"Tile[{num_rows}x{num_vectors}]")

    @property
    def ir(self) -> Any:
        return ir.ArrayType(FLOATS.ir, self.num_rows * self.num_vectors)


WIDE_ROW = TileType(1, 2)
"""An operand for any tile. Beside a tile that is one vector wide, its second is never computed."""


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, tile.ir)


def emit_pack(builder: Any, vectors: list[Any]) -> Any:
    tile = ir.Constant(ir.ArrayType(FLOATS.ir, len(vectors)), None)
    for index, vector in enumerate(vectors):
        tile = builder.insert_value(tile, vector, index)
    return tile


def emit_unpack(builder: Any, tile: Any) -> list[Any]:
    return [builder.extract_value(tile, index) for index in range(tile.type.count)]


def emit_addresses(builder: Any, tile: TileType, address: Any, stride: Any) -> Iterator[Any]:
    for row in emit_strided(builder, address, stride, tile.num_rows):
        yield from emit_strided(builder, row, I64(LANES), tile.num_vectors)


def tile_caller(max_rows: int, min_rows: int = 1, max_wide_rows: int = 0) -> Any:
    """Makes `call(num_rows, function, arguments)`, which calls `function(a tile of zeros, *arguments)`.

    Up to `max_wide_rows`, a tile is two vectors wide on every CPU.
    """

    @intrinsic
    def call(typing: Any, num_rows: Any, function: Any, arguments: Any) -> Any:
        tiles = [TileType(rows, 2 if rows <= max_wide_rows else TILE_VECTORS) for rows in range(min_rows, max_rows + 1)]
        signatures = [typing.resolve_function_type(function, (tile, *arguments), {}) for tile in tiles]

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            rest = [builder.extract_value(values[2], index) for index in range(len(arguments))]
            done = builder.append_basic_block()
            switch = builder.switch(values[0], done)
            for tile, signature in zip(tiles, signatures, strict=True):
                case = builder.append_basic_block()
                switch.add_case(I64(tile.num_rows), case)
                builder.position_at_end(case)
                context.get_function(function, signature)(builder, [ir.Constant(tile.ir, None), *rest])
                builder.branch(done)
            builder.position_at_end(done)
            return context.get_dummy_value()

        return types.none(types.int64, function, arguments), generate

    return call


with_tile = tile_caller(TILE_ROWS)


@primitive
def count_rows(_: Any, tile: Any) -> Any:
    """A constant."""
    return types.int64(tile), lambda builder, values: I64(tile.num_rows)


@primitive
def count_columns(_: Any, tile: Any) -> Any:
    """A constant."""
    return types.int64(tile), lambda builder, values: I64(tile.num_vectors * LANES)


@primitive
def load_tile(_: Any, like: Any, pointer: Any, stride: Any) -> Any:
    """A tile shaped as `like`, from rows `stride` floats apart."""

    def emit(builder: Any, _: Any, address: Any, stride: Any) -> Any:
        return emit_pack(builder, [emit_load(builder, at) for at in emit_addresses(builder, like, address, stride)])

    return like(like, pointer, types.int64), emit


@primitive
def store_tile(_: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    def emit(builder: Any, address: Any, stride: Any, values: Any) -> None:
        for at, vector in zip(
            emit_addresses(builder, tile, address, stride), emit_unpack(builder, values), strict=True
        ):
            emit_store(builder, at, vector)

    return types.none(pointer, types.int64, tile), emit


@primitive
def add_to_memory(_: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    """Add a tile to the floats at `pointer`."""

    def emit(builder: Any, address: Any, stride: Any, values: Any) -> None:
        for at, vector in zip(
            emit_addresses(builder, tile, address, stride), emit_unpack(builder, values), strict=True
        ):
            emit_store(builder, at, builder.fadd(emit_load(builder, at), vector))

    return types.none(pointer, types.int64, tile), emit


@primitive
def add_outer(_: Any, tile: Any, column: Any, stride: Any, row: Any) -> Any:
    """`fma(column[i * stride], row[j], tile[i, j])` for all i and j: one more link in every element's chain."""

    def emit(builder: Any, sums: Any, address: Any, stride: Any, row: Any) -> Any:
        old, new, vectors = iter(emit_unpack(builder, sums)), [], emit_unpack(builder, row)[: tile.num_vectors]
        for at in emit_strided(builder, address, stride, tile.num_rows):
            factor = emit_splat(builder, builder.load(at))
            new += [emit_fma(builder, factor, vector, next(old)) for vector in vectors]
        return emit_pack(builder, new)

    return tile(tile, column, types.int64, row), emit


@primitive
def load_row(_: Any, pointer: Any, stride: Any) -> Any:
    """A tile of one row, from float32 or float16 vectors `stride` elements apart."""
    widen = {"float32": emit_load, "float16": emit_widen_float16}[pointer.stored.name]

    def emit(builder: Any, address: Any, stride: Any) -> Any:
        return emit_pack(builder, [widen(builder, at) for at in emit_strided(builder, address, stride, TILE_VECTORS)])

    return TileType(1)(pointer, types.int64), emit


@primitive
def load_weight_rows(_: Any, pointer: Any) -> Any:
    """Two wide rows, for an even input and the next, from packed weights."""

    def emit(builder: Any, address: Any) -> Any:
        addresses = emit_strided(builder, address, I64(2 * LANES), 2)
        pairs = [emit_weight_pair(builder, pointer.stored, at) for at in addresses]
        return cgutils.pack_array(builder, [emit_pack(builder, list(row)) for row in zip(*pairs, strict=True)])

    return types.UniTuple(WIDE_ROW, 2)(pointer), emit


@primitive
def square_and_add(_: Any, tile: Any) -> Any:
    """`fma(x, x, x)` for each element: arithmetic that needs no operand from memory."""

    def emit(builder: Any, values: Any) -> Any:
        return emit_pack(
            builder, [emit_fma(builder, vector, vector, vector) for vector in emit_unpack(builder, values)]
        )

    return tile(tile), emit


@primitive
def rarely(_: Any, value: Any) -> Any:
    """Whether an integer is not zero, which the compiler takes to be rare."""

    def emit(builder: Any, value: Any) -> Any:
        truth = builder.icmp_signed("!=", value, I64(0))
        return call_llvm(builder, "llvm.expect.i1", truth.type, truth, truth.type(0))

    return types.boolean(types.int64), emit

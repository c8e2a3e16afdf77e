"""What the threads of a `BlockKernel` have: their place, a barrier, registers and wide accesses.

There a scalar may differ from thread to thread, and `splat` of such a one gives each lane its own. But all 16 lanes of
a group must reach `store`, `pointer[i] = value`, and whatever else reads across lanes.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import RequireLiteralValue
from numba.extending import lower_builtin, models, register_model, type_callable

from ..primitive import I32, I64, primitive
from ..vectors import FLOATS, WORDS, VecType, emit_splat
from .lanes import emit_block_barrier, emit_lane_index, emit_register


@primitive
def lane_index(_: Any) -> Any:
    return types.int64(), lambda builder: builder.zext(emit_lane_index(builder), I64)


@primitive
def group_index(_: Any) -> Any:
    """Of this thread's lane group in its block. A warp is an even group and the next."""
    return types.int64(), lambda builder: builder.zext(emit_register(builder, "tid.y"), I64)


@primitive
def opaque(_: Any, value: Any) -> Any:
    """The same small index. LLVM hoists nothing computed from it out of a loop, where it would hold registers."""

    def emit(builder: Any, value: Any) -> Any:
        return builder.asm(ir.FunctionType(I32, [I32]), "mov.b32 $0, $1;", "=r,r", [builder.trunc(value, I32)], True)

    return types.int64(types.int64), lambda builder, value: builder.zext(emit(builder, value), I64)


@primitive
def sync_block(_: Any) -> Any:
    """Waits for all threads of the block, which must reach this same call. Their stores are then visible."""
    return types.none(), emit_block_barrier


@primitive
def own(_: Any, vector: Any) -> Any:
    """This thread's lane, as a scalar."""
    return vector.lane(vector), lambda builder, vector: builder.extract_element(vector, I32(0))


@primitive
def put(_: Any, pointer: Any, vector: Any) -> Any:
    """Each thread stores its lane at its own pointer, with no barrier."""

    def emit(builder: Any, address: Any, vector: Any) -> None:
        builder.store(vector, builder.bitcast(address, vector.type.as_pointer()))

    return types.none(pointer, vector), emit


def _wide_loader(vec: VecType, count: int) -> Any:
    @primitive
    def load_wide(_: Any, pointer: Any) -> Any:
        def emit(builder: Any, address: Any) -> Any:
            kind = ir.VectorType(vec.lane_ir, count)
            values = builder.load(builder.bitcast(address, kind.as_pointer()), align=4 * count)
            lanes = [emit_splat(builder, builder.extract_element(values, I32(index))) for index in range(count)]
            return cgutils.pack_array(builder, lanes)

        return types.UniTuple(vec, count)(pointer), emit

    return load_wide


get_four, get_four_words, get_two = _wide_loader(FLOATS, 4), _wide_loader(WORDS, 4), _wide_loader(FLOATS, 2)
"""Each thread reads consecutive values in one instruction, from its own pointer, which is aligned to all of them."""


@primitive
def copy_four(_: Any, source: Any, target: Any) -> Any:
    """The same for a copy of four words, with no barrier."""

    def emit(builder: Any, source: Any, target: Any) -> None:
        source, target = (builder.bitcast(each, ir.VectorType(I32, 4).as_pointer()) for each in (source, target))
        builder.store(builder.load(source, align=16), target, align=16)

    return types.none(source, target), emit


class _RegistersType(types.Type):
    def __init__(self, vec: VecType) -> None:
        self.vec = vec
        super().__init__(f"Registers[{vec}]")


@register_model(_RegistersType)
class _RegistersModel(models.PrimitiveModel):
    def __init__(self, manager: Any, registers: _RegistersType) -> None:
        super().__init__(manager, registers, registers.vec.ir.as_pointer())


def _allocator(vec: VecType) -> Any:
    @primitive
    def registers(_: Any, count: Any) -> Any:
        if not isinstance(count, types.IntegerLiteral):
            raise RequireLiteralValue(count)

        def emit(builder: Any, _: Any) -> Any:
            with builder.goto_entry_block():
                first = builder.alloca(vec.ir, count.literal_value)
            for index in range(count.literal_value):
                builder.store(vec.ir(None), builder.gep(first, [I64(index)]))
            return first

        return _RegistersType(vec)(count), emit

    return registers


float_registers, word_registers = _allocator(FLOATS), _allocator(WORDS)
"""An array of a literal number of vectors, all zero. Each index must be a constant, once loops are `unrolled`.

It lives as long as the function that makes it.
"""

type_callable(operator.getitem)(lambda _: lambda array, index: array.vec if isinstance(array, _RegistersType) else None)
type_callable(operator.setitem)(
    lambda _: lambda array, index, value: types.none if isinstance(array, _RegistersType) else None
)


def _emit_element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


@lower_builtin(operator.getitem, _RegistersType, types.Integer)
def _read(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(_emit_element(context, builder, signature, values))


@lower_builtin(operator.setitem, _RegistersType, types.Integer, types.Any)
def _write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = context.cast(builder, values[2], signature.args[2], signature.args[0].vec)
    builder.store(value, _emit_element(context, builder, signature, values))
    return context.get_dummy_value()

"""Typed addresses. `pointer + n` moves by elements and `pointer[n]` reads or writes one, unchecked."""

import operator
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.extending import lower_builtin, models, register_model, type_callable

from ...utils.floats import BFLOAT16, FLOAT16
from .cuda.lanes import in_program_order
from .primitive import I8, I32, I64, call_llvm, primitive
from .targets import on_gpu


class PointerType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.stored = np.dtype(dtype)
        # Numba has no 16-bit floats: they are read as bits and widened by `load`.
        self.element = types.uint16 if self.stored in (BFLOAT16, FLOAT16) else from_dtype(self.stored)
        super().__init__(f"Pointer[{self.stored}]")


@register_model(PointerType)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        super().__init__(manager, pointer, manager.lookup(pointer.element).get_data_type().as_pointer())


# A kernel's annotations are its native signature.
Floats = Annotated[Any, PointerType(np.float32)]
Bfloats = Annotated[Any, PointerType(BFLOAT16)]
Doubles = Annotated[Any, PointerType(np.float64)]
Ints = Annotated[Any, PointerType(np.int32)]
Longs = Annotated[Any, PointerType(np.int64)]
Address = Annotated[int, "an integer for which an array may be given"]
Weights = Annotated[Any, "bfloat16, float16, float32 or int8: the kernel is compiled once for each that it meets"]


def _is_access(pointer: Any, index: Any) -> bool:
    return isinstance(pointer, PointerType) and isinstance(index, types.Integer)


type_callable(operator.add)(lambda _: lambda pointer, index: pointer if _is_access(pointer, index) else None)
type_callable(operator.getitem)(
    lambda _: lambda pointer, index: pointer.element if _is_access(pointer, index) else None
)
type_callable(operator.setitem)(
    lambda _: lambda pointer, index, value: types.none if _is_access(pointer, index) else None
)


@lower_builtin(operator.add, PointerType, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [context.cast(builder, values[1], signature.args[1], types.int64)])


@lower_builtin(operator.getitem, PointerType, types.Integer)
def _read(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    # A record comes back as a reference, so its fields can be assigned.
    return context.unpack_value(builder, signature.return_type, _advance(context, builder, signature, values))


@lower_builtin(operator.setitem, PointerType, types.Integer, types.Any)
def _write(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = context.cast(builder, values[2], signature.args[2], signature.args[0].element)
    with in_program_order(builder):
        builder.store(value, _advance(context, builder, signature, values))
    return context.get_dummy_value()


@primitive
def as_longs(_: Any, address: Any) -> Any:
    """The pointer to 64-bit integers at an address."""
    longs = PointerType(np.int64)
    return longs(types.int64), lambda builder, address: builder.inttoptr(address, ir.IntType(64).as_pointer())


@primitive
def store_longs(_: Any, pointer: Any, values: Any) -> Any:
    """A tuple of integers and pointers, as a kernel's arguments."""

    def emit(builder: Any, address: Any, packed: Any) -> None:
        for index, kind in enumerate(values):
            value = builder.extract_value(packed, index)
            value = builder.ptrtoint(value, I64) if isinstance(kind, PointerType) else value
            builder.store(value, builder.gep(address, [I64(index)]))

    return types.none(pointer, values), emit


@primitive
def as_ints(_: Any, pointer: Any) -> Any:
    return PointerType(np.int32)(pointer), lambda builder, address: builder.bitcast(address, I32.as_pointer())


@primitive
def as_floats(_: Any, pointer: Any) -> Any:
    floats = ir.FloatType().as_pointer()
    return PointerType(np.float32)(pointer), lambda builder, address: builder.bitcast(address, floats)


@primitive
def as_address(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda builder, address: builder.ptrtoint(address, ir.IntType(64))


@primitive
def plus_bytes(_: Any, pointer: Any, num_bytes: Any) -> Any:
    def emit(builder: Any, address: Any, num_bytes: Any) -> Any:
        if on_gpu():  # an integer would lose which kind of memory it is in
            return builder.bitcast(builder.gep(builder.bitcast(address, I8.as_pointer()), [num_bytes]), address.type)
        return builder.inttoptr(builder.add(builder.ptrtoint(address, num_bytes.type), num_bytes), address.type)

    return pointer(pointer, types.int64), emit


@primitive
def item_bytes(_: Any, pointer: Any) -> Any:
    """A constant."""
    return types.int64(pointer), lambda builder, address: ir.IntType(64)(pointer.stored.itemsize)


@primitive
def cast_like(_: Any, like: Any, address: Any) -> Any:
    """The pointer of the same type as `like` at an address."""
    return like(like, types.int64), lambda builder, like, address: builder.inttoptr(address, like.type)


@primitive
def prefetch(_: Any, pointer: Any) -> Any:
    """Ask for a cache line. Any address is safe. A GPU does nothing, and hides its waits behind other warps."""

    def emit(builder: Any, address: Any) -> None:
        if on_gpu():
            return
        read, nearest_cache, data = I32(0), I32(3), I32(1)
        address = builder.bitcast(address, I8.as_pointer())
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, nearest_cache, data)

    return types.none(pointer), emit


@primitive
def is_float16(_: Any, pointer: Any) -> Any:
    """A constant, so the branch that it rules out costs nothing."""
    return types.boolean(pointer), lambda builder, address: ir.IntType(1)(int(pointer.stored == FLOAT16))


@primitive
def is_int8(_: Any, pointer: Any) -> Any:
    """Likewise."""
    return types.boolean(pointer), lambda builder, address: ir.IntType(1)(int(pointer.stored == np.int8))


@primitive
def if_int8(_: Any, pointer: Any, chosen: Any, otherwise: Any) -> Any:
    """One of two functions, by the pointer's type. The other is not compiled."""
    index = 0 if pointer.stored == np.int8 else 1
    return (chosen, otherwise)[index](pointer, chosen, otherwise), lambda builder, _, *functions: functions[index]

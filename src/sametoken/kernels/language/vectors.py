"""Vectors of 16 lanes, whatever the CPU's register width. On a GPU, each lane is a thread.

Every operation is one correctly rounded IEEE operation in each lane, so results are the same everywhere. A
scalar beside a vector stands for that value in every lane. Integer lanes are 32 bits wide and wrap; they
compare as signed, and `>>` shifts zeros in.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import lower_builtin, lower_cast, models, register_model, type_callable

from ...utils.floats import FLOAT32
from ..constants import LANES as LANES
from .cuda.lanes import emit_lane_index, in_program_order
from .primitive import I8, I32, I64, call_llvm, primitive
from .targets import lanes_per_thread, on_gpu

Vec: TypeAlias = Any
"""In annotations: 16 floats, 16 integers or 16 truth values."""


def vector_of(element: Any, per_lane: int = 1) -> Any:
    """The LLVM type of one thread's lanes."""
    return ir.VectorType(element, per_lane * lanes_per_thread())


class VecType(types.Type):
    def __init__(self, lane: Any, lane_ir: Any) -> None:
        self.lane, self.lane_ir = lane, lane_ir
        super().__init__(f"Vec[{lane}]")

    @property
    def ir(self) -> Any:
        return vector_of(self.lane_ir)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        fits = isinstance(other, types.Number if self is FLOATS else types.Integer)
        return Conversion.safe if fits else None


FLOATS = VecType(types.float32, ir.FloatType())
WORDS = VecType(types.int32, I32)
MASK = VecType(types.boolean, ir.IntType(1))


@register_model(VecType)
class _VecModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vec: VecType) -> None:
        super().__init__(manager, vec, vec.ir)


def words(values: int | list[int]) -> Any:
    values = [values] * lanes_per_thread() if isinstance(values, int) else values
    return ir.Constant(ir.VectorType(I32, len(values)), values)


def emit_splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.Constant(vector_of(scalar.type), None), scalar, I32(0))
    return builder.shuffle_vector(first, first, words(0))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fma.v{lanes_per_thread()}f32", FLOATS.ir, a, b, c)


def emit_strided(builder: Any, address: Any, stride: Any, count: int) -> list[Any]:
    return [builder.gep(address, [builder.mul(stride, I64(index))]) for index in range(count)]


def _emit_own_address(builder: Any, address: Any, vector_ir: Any) -> Any:
    """Where this thread's lanes of a vector lie."""
    address = builder.bitcast(address, vector_ir.as_pointer())
    return builder.gep(address, [builder.zext(emit_lane_index(builder), I64)]) if on_gpu() else address


def emit_load(builder: Any, address: Any, vector_ir: Any = None) -> Any:
    """A GPU needs each lane's share to be aligned to its own size. So it does in a store."""
    return builder.load(_emit_own_address(builder, address, vector_ir or FLOATS.ir), align=None if on_gpu() else 1)


def emit_private_store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, _emit_own_address(builder, address, vector.type), align=None if on_gpu() else 1)


def emit_store(builder: Any, address: Any, vector: Any) -> None:
    with in_program_order(builder):
        emit_private_store(builder, address, vector)


def _emit_lane_numbers(builder: Any) -> Any:
    return emit_splat(builder, emit_lane_index(builder)) if on_gpu() else words(list(range(LANES)))


@lower_cast(types.Number, VecType)
def _widen_scalar(context: Any, builder: Any, scalar: Any, vec: VecType, value: Any) -> Any:
    return emit_splat(builder, context.cast(builder, value, scalar, vec.lane))


def _define_operator(operation: Any, emitters: dict[VecType, Callable[..., Any]], result: Any = None) -> None:
    def vec_of(*operands: Any) -> Any:
        return next((operand for operand in operands if isinstance(operand, VecType)), None)

    def typer(left: Any, right: Any) -> Any:
        vec = vec_of(left, right)
        return (result or vec)(vec, vec) if vec in emitters else None

    type_callable(operation)(lambda _: typer)
    lower_builtin(operation, VecType, VecType)(
        lambda context, builder, signature, values: emitters[signature.args[0]](builder, *values)
    )


def _define_comparison(operation: Any, symbol: str) -> None:
    emitters: dict[VecType, Callable[..., Any]] = {
        FLOATS: lambda builder, a, b: builder.fcmp_ordered(symbol, a, b),
        WORDS: lambda builder, a, b: builder.icmp_signed(symbol, a, b),
    }
    _define_operator(operation, emitters, MASK)


_B = ir.IRBuilder
for _operations, _emitters in (
    ((operator.add, operator.iadd), {FLOATS: _B.fadd, WORDS: _B.add}),
    ((operator.sub,), {FLOATS: _B.fsub, WORDS: _B.sub}),
    ((operator.mul,), {FLOATS: _B.fmul}),
    ((operator.truediv,), {FLOATS: _B.fdiv}),
    ((operator.and_,), {WORDS: _B.and_, MASK: _B.and_}),
    ((operator.or_,), {WORDS: _B.or_}),
    ((operator.xor,), {WORDS: _B.xor}),
    ((operator.lshift,), {WORDS: _B.shl}),
    ((operator.rshift,), {WORDS: _B.lshr}),
):
    for _operation in _operations:
        _define_operator(_operation, _emitters)
for _operation, _symbol in ((operator.lt, "<"), (operator.gt, ">"), (operator.ge, ">="), (operator.eq, "==")):
    _define_comparison(_operation, _symbol)


@primitive
def splat(_: Any, value: Any) -> Any:
    """A scalar in every lane: floats from a float, integers from an integer."""
    vec = WORDS if isinstance(value, types.Integer) else FLOATS
    return vec(vec.lane), emit_splat


@primitive
def lane_numbers(_: Any) -> Any:
    """0, 1, ..., 15."""
    return WORDS(), _emit_lane_numbers


@primitive
def load(_: Any, pointer: Any) -> Any:
    """The 16 float32 values at a pointer, which need not be aligned."""
    assert pointer.stored == FLOAT32
    return FLOATS(pointer), emit_load


@primitive
def store(_: Any, pointer: Any, vector: Any) -> Any:
    assert pointer.stored == FLOAT32
    return types.none(pointer, FLOATS), emit_store


@primitive
def store_private(_: Any, pointer: Any, vector: Any) -> Any:
    """For cells that no other lane of the task reads or writes. A GPU then needs no barrier, and loads can overlap."""
    return types.none(pointer, vector), emit_private_store


@primitive
def load_words(_: Any, pointer: Any) -> Any:
    return WORDS(pointer), lambda builder, address: emit_load(builder, address, WORDS.ir)


@primitive
def store_words(_: Any, pointer: Any, vector: Any) -> Any:
    return types.none(pointer, WORDS), emit_store


@primitive
def store_bytes(_: Any, pointer: Any, vector: Any) -> Any:
    """The low byte of each lane."""

    def emit(builder: Any, address: Any, vector: Any) -> None:
        emit_store(builder, address, builder.trunc(vector, vector_of(I8)))

    return types.none(pointer, WORDS), emit


@primitive
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""
    return FLOATS(FLOATS, FLOATS, FLOATS), emit_fma


@primitive
def polynomial(_: Any, x: Any, coefficients: Any) -> Any:
    """By Horner's rule with `fma`, from the highest coefficient. On some CPUs a loop would keep its index check."""

    def emit(builder: Any, x: Any, values: Any) -> Any:
        scalars = (builder.extract_value(values, index) for index in range(len(coefficients)))
        total, *rest = (emit_splat(builder, builder.fptrunc(each, ir.FloatType())) for each in scalars)
        for coefficient in rest:
            total = emit_fma(builder, total, x, coefficient)
        return total

    return FLOATS(FLOATS, coefficients), emit


@primitive
def select(_: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in the mask's true lanes and `otherwise` in the rest. A NaN in a lane not taken is dropped."""
    vec = chosen if isinstance(chosen, VecType) else otherwise
    return vec(MASK, vec, vec), _B.select


@primitive
def bits_of(_: Any, vector: Any) -> Any:
    return WORDS(FLOATS), lambda builder, vector: builder.bitcast(vector, WORDS.ir)


@primitive
def from_bits(_: Any, vector: Any) -> Any:
    return FLOATS(WORDS), lambda builder, vector: builder.bitcast(vector, FLOATS.ir)


@primitive
def to_floats(_: Any, vector: Any) -> Any:
    """Signed integers, rounded to the nearest float32."""
    return FLOATS(WORDS), lambda builder, vector: builder.sitofp(vector, FLOATS.ir)


@primitive
def square_root(_: Any, vector: Any) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        return call_llvm(builder, f"llvm.sqrt.v{lanes_per_thread()}f32", FLOATS.ir, vector)

    return FLOATS(FLOATS), emit

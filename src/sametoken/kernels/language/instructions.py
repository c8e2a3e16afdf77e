"""Numba's lowering, with fewer instructions for what kernels do most: loops, calls, variables and division.

LLVM would reduce Numba's forms to these, but writing, printing and parsing them takes a quarter of the time.
"""

import functools
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import analysis, cgutils, ir_utils, lowering
from numba.core import ir as numba_ir
from numba.extending import models, register_model

from .contexts import target_context
from .cuda.lanes import in_program_order
from .targets import on_gpu


class UnrolledRange(types.RangeType):
    """A range that a GPU unrolls `count` times, or whole if that is 0."""

    def __init__(self, count: int) -> None:
        super().__init__(types.int64)
        self.name, self.count = f"unrolled_range_{count}", count

    @property
    def key(self) -> Any:
        return self.name


register_model(UnrolledRange)(models.RangeModel)


class Lower(lowering.Lower):
    blkmap: dict[int, Any]

    def pre_lower(self) -> None:
        super().pre_lower()
        if not self.fndesc.inline:
            self.function.attributes.add("noinline")
        if on_gpu():  # so that no barrier in it is copied into the branches of a condition
            self.function.attributes.add("convergent")

    def lower_inst(self, instruction: Any) -> None:
        if isinstance(instruction, numba_ir.SetAttr):  # a store to a record
            with in_program_order(self.builder):
                super().lower_inst(instruction)
        else:
            super().lower_inst(instruction)

    def lower_block(self, block: Any) -> None:
        """Within an unrolled loop, a jump to its header goes to its latch."""
        headers = self.blkmap
        if on_gpu():
            self.blkmap = headers | {label: latch for label, latch, body in self._unrolled_loops if id(block) in body}
        super().lower_block(block)
        self.blkmap = headers

    @functools.cached_property
    def _unrolled_loops(self) -> list[tuple[int, Any, set[int]]]:
        """Each one's header, its latch, and the ids of its blocks.

        LLVM reads a loop's hints on the branch back to its header. It loses them if it merges that branch into others,
        so each loop gets a single one, in a block that is not empty.
        """
        graph, loops = analysis.compute_cfg_from_blocks(self.blocks), []
        for label, block in self.blocks.items():
            for step in block.find_exprs("iternext"):
                source = ir_utils.get_definition(self.func_ir, step.value)
                if isinstance(kind := self.typeof(source.value.name), UnrolledRange):
                    loop = min(graph.in_loops(label), key=lambda each: len(each.body))
                    builder = ir.IRBuilder(latch := self.function.append_basic_block())
                    nothing = ir.FunctionType(ir.VoidType(), [])
                    builder.call(cgutils.get_or_insert_function(self.module, nothing, "llvm.sideeffect"), [])
                    hints = _unrolling_hints(self.module, kind.count)
                    builder.branch(self.blkmap[loop.header]).set_metadata("llvm.loop", hints)
                    loops.append((loop.header, latch, {id(self.blocks[each]) for each in loop.body}))
        return loops

    def alloca_lltype(self, name: str, kind: Any, datamodel: Any = None) -> Any:
        return _variable(self.builder, kind)

    def lower_expr(self, result_type: Any, expression: Any) -> Any:
        if expression.op in ("getiter", "iternext", "pair_first", "pair_second"):
            kind = self.typeof(expression.value.name)
            if isinstance(kind, types.RangeType):
                return self._iterator(kind, self.loadvar(expression.value.name))
            if isinstance(kind, types.RangeIteratorType) and expression.op == "iternext":
                return self._next(kind, self.loadvar(expression.value.name), result_type)
            if isinstance(kind, types.Pair):
                index = int(expression.op == "pair_second")
                value = self.builder.extract_value(self.loadvar(expression.value.name), index)
                return self.context.cast(self.builder, value, (kind.first_type, kind.second_type)[index], result_type)
        return super().lower_expr(result_type, expression)

    def lower_binop(self, result_type: Any, expression: Any, operation: Any) -> Any:
        """Numba looks for a rule for constant operands in three slow ways, and has one only for powers."""
        if operation in (operator.pow, operator.ipow):
            return super().lower_binop(result_type, expression, operation)
        context, builder, signature = self.context, self.builder, self.fndesc.calltypes[expression]
        left, right = (
            context.cast(builder, self.loadvar(variable.name), self.typeof(variable.name), kind)
            for variable, kind in zip((expression.lhs, expression.rhs), signature.args, strict=True)
        )
        divisor = getattr(self.typeof(expression.rhs.name), "literal_value", 0)
        is_shift = signature.args == (types.int64,) * 2 and divisor > 0 and divisor.bit_count() == 1
        if is_shift and operation is operator.floordiv:
            result = builder.ashr(left, left.type(divisor.bit_length() - 1))
        elif is_shift and operation is operator.mod:
            result = builder.and_(left, left.type(divisor - 1))
        else:
            function = context.typing_context.resolve_value_type(operation)
            emit = context.get_function(function, function.get_call_type(context.typing_context, signature.args, {}))
            result = emit(builder, (left, right))
        return context.cast(builder, result, signature.return_type, result_type)

    def _iterator(self, kind: Any, value: Any) -> Any:
        """On a CPU it counts down the turns that are left. A GPU divides too slowly to count them."""
        builder = self.builder
        start, stop, step = self._fields(kind, value, "start", "stop", "step")
        if on_gpu():
            builder.store(start, current := _variable(builder, start.type))
            return self._struct(kind.iterator_type, iter=current, stop=stop, step=step)
        zero, distance = start.type(0), builder.sub(stop, start)
        with cgutils.if_unlikely(builder, builder.icmp_signed("==", step, zero)):
            self.call_conv.return_user_exc(builder)
        is_empty = builder.xor(builder.icmp_signed(">", distance, zero), builder.icmp_signed(">", step, zero))
        is_uneven = builder.zext(builder.icmp_signed("!=", builder.srem(distance, step), zero), start.type)
        current, count = _variable(builder, start.type), _variable(builder, start.type)
        builder.store(start, current)
        builder.store(builder.select(is_empty, zero, builder.add(builder.sdiv(distance, step), is_uneven)), count)
        return self._struct(kind.iterator_type, iter=current, stop=stop, step=step, count=count)

    def _next(self, kind: Any, iterator: Any, pair: Any) -> Any:
        builder = self.builder
        current, stop, step, count = self._fields(kind, iterator, "iter", "stop", "step", "count")
        if on_gpu():
            value, is_rising = builder.load(current), builder.icmp_signed(">=", step, step.type(0))
            builder.store(builder.add(value, step, flags=["nsw"]), current)
            is_valid = builder.select(is_rising, *(builder.icmp_signed(each, value, stop) for each in "<>"))
            return self._struct(pair, first=value, second=is_valid)
        value, num_left = builder.load(current), builder.load(count)
        is_valid = builder.icmp_signed(">", num_left, num_left.type(0))
        with builder.if_then(is_valid):
            builder.store(builder.sub(num_left, num_left.type(1), flags=["nsw"]), count)
            builder.store(builder.add(value, step), current)
        return self._struct(pair, first=value, second=is_valid)

    def _fields(self, kind: Any, value: Any, *names: str) -> list[Any]:
        return [self.context.data_model_manager[kind].get(self.builder, value, name) for name in names]

    def _struct(self, kind: Any, **fields: Any) -> Any:
        model = self.context.data_model_manager[kind]
        value = model.get_value_type()(ir.Undefined)
        for name, field in fields.items():
            value = model.set(self.builder, value, field, name)
        return value


def emit_call(builder: Any, descriptor: Any, values: Any) -> Any:
    """Of a function that does not raise, so there is no status to read."""
    context = target_context()
    function = context.declare_function(builder.module, descriptor)
    result = _variable(builder, context.call_conv.get_return_type(descriptor.restype).pointee)
    arguments = context.get_arg_packer(descriptor.argtypes).as_arguments(builder, values)
    builder.call(function, [result, function.args[1].type(None), *arguments])
    return context.get_returned_value(builder, descriptor.restype, builder.load(result))


def _unrolling_hints(module: Any, count: int) -> Any:
    hint = ["llvm.loop.unroll.count", ir.IntType(32)(count)] if count else ["llvm.loop.unroll.full"]
    hint = module.add_metadata(hint)
    hints = ir.MDValue(module, [], str(len(module.metadata)))
    hints.operands = (hints, hint)  # a loop's node names itself first
    return hints


def _variable(builder: Any, kind: Any) -> Any:
    with builder.goto_entry_block():
        return builder.alloca(kind)

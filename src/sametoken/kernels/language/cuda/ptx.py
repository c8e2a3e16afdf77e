"""From a kernel's LLVM IR to PTX, which the driver compiles for whichever GPU it finds."""

import functools
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from ..contexts import target_context
from ..instructions import emit_call
from ..primitive import I8, I32, I64
from .lanes import emit_block_barrier, emit_lane_barrier, emit_register, emit_share

_TRIPLE, _OLDEST_GPU, _PTX_VERSION = "nvptx64-nvidia-cuda", "sm_80", "+ptx70"
_SHARED_SPACE = 3


def entry_module(symbol: str, kernel: Any, num_groups: int | None) -> Any:
    """A module whose kernel runs every task of a step, in a grid-stride loop. So any grid gives the same result.

    Its parameters take 8 bytes each: the address of the number of items, the items of a task, the number of parts,
    the scratch and its floats for each lane group, and then the kernel's arguments.

    With `num_groups`, a task takes a whole block of so many lane groups, and its scratch is the shared memory.
    Otherwise it takes one lane group, and has one item.
    """
    context = target_context()
    module, kinds = context.create_module(symbol), [context.get_value_type(each) for each in kernel.argtypes]
    head = [I64.as_pointer(), I64, I64, ir.FloatType().as_pointer(), I64]
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [*head, *kinds[4:]]), symbol)
    entry.calling_convention = "ptx_kernel"
    entry.attributes.add("convergent")
    start, check, body, end = (entry.append_basic_block() for _ in range(4))
    count_cell, grain, num_parts, scratch, scratch_floats, *arguments = entry.args

    builder = ir.IRBuilder(start)
    count, grain, num_parts = (builder.trunc(each, I32) for each in (builder.load(count_cell), grain, num_parts))
    grain = grain if num_groups else I32(1)
    num_blocks = builder.udiv(builder.add(count, builder.sub(grain, I32(1))), grain)
    depth = emit_register(builder, "ntid.z")
    first = builder.add(builder.mul(emit_register(builder, "ctaid.x"), depth), emit_register(builder, "tid.z"))
    if num_groups:
        memory = ir.GlobalVariable(module, ir.ArrayType(I8, 0), "shared_memory", _SHARED_SPACE)
        memory.linkage, memory.align = "external", 16
        scratch = builder.addrspacecast(memory, kinds[3])
    else:
        share, num_shares = emit_share(builder)
        group = builder.zext(builder.add(builder.mul(first, num_shares), share), I64)
        scratch = builder.bitcast(builder.gep(scratch, [builder.mul(group, scratch_floats)]), kinds[3])
    builder.branch(check)

    builder.position_at_end(check)
    task = builder.phi(I32)
    builder.cbranch(builder.icmp_unsigned("<", task, builder.mul(num_blocks, num_parts)), body, end)

    builder.position_at_end(body)
    low = builder.mul(builder.urem(task, num_blocks), grain)
    high = builder.add(low, grain, flags=["nuw"])
    if num_groups:
        high = builder.select(builder.icmp_unsigned("<", high, count), high, count)
    place = [builder.zext(each, I64) for each in (low, high, builder.udiv(task, num_blocks))]
    emit_call(builder, kernel, [*place, scratch, *arguments])
    (emit_block_barrier if num_groups else emit_lane_barrier)(builder)  # the next task takes the same scratch
    task.add_incoming(first, start)
    task.add_incoming(builder.add(task, builder.mul(emit_register(builder, "nctaid.x"), depth)), builder.block)
    builder.branch(check)

    ir.IRBuilder(end).ret_void()
    return module


def compile_to_ptx(symbol: str, modules: list[str]) -> str:
    """Each rounding is stated in it, so the driver's compiler can fuse and reorder no arithmetic."""
    machine = _machine()
    module, *others = parsed = [llvm.parse_assembly(each) for each in modules]
    for each in parsed:
        each.triple, each.data_layout = _TRIPLE, str(machine.target_data)
    for other in others:
        module.link_in(other)
    module.verify()
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    if outside := [each.name for each in module.functions if each.name != symbol and not each.name.startswith("llvm.")]:
        raise RuntimeError(f"kernel {symbol} calls outside code: {sorted(outside)}")
    return str(machine.emit_assembly(module))


@functools.cache
def _machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(cpu=_OLDEST_GPU, features=_PTX_VERSION, opt=3)

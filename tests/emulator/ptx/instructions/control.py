"""Branches, exits and the block's barrier."""

from ..layout import Event
from ..parser import number
from .table import expect, instruction


@instruction(r"bra(?:\.uni)?")
def branch(code, target):
    code.jump(code.label(target))
    code.start_block(code.new_name())


@instruction(r"brx\.idx(?:\.uni)?")
def indexed_branch(code, index, targets):
    expect(targets in code.kernel.branch_targets)
    labels = [code.label(name) for name in code.kernel.branch_targets[targets]]
    index = code.read(index, "u32")
    code.require(index < len(labels), Event.BAD_OPERAND)
    cases = " ".join(f"i32 {case}, label %{label}" for case, label in enumerate(labels))
    code.end_block(f"switch {index}, label %{labels[0]} [{cases}]", *labels)
    code.start_block(code.new_name())


@instruction(r"(ret|exit|trap)(?:(?<=ret)\.uni)?")
def leave(code, name):
    code.end_block(f"ret i64 {code.event(Event.TRAP if name == 'trap' else Event.EXIT)}")
    code.start_block(code.new_name())


@instruction(r"bar(?:\.cta)?\.sync|barrier(?:\.cta)?\.sync(?:\.aligned)?")
def barrier(code, name):
    """Only barriers for the whole block are known."""
    expect(number(name) in range(16))
    code.stop(Event.BARRIER, number(name))

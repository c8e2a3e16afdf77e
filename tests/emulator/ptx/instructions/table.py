"""Finds the function that translates an opcode. Its pattern must match every modifier, so none is ever ignored."""

import functools
import inspect
import re

from ..errors import PtxError

_TABLE = []
_NOT_FIXED = (
    (r".*\.(approx|full)\..*", "the manual does not fix the bits of an approximation."),
    (r".*\.ftz\..*", "it flushes subnormal numbers to zero, and the CPU does not."),
    (r"(add|sub|mul|mad)(\.sat)?\.b?f\d+(x2)?", "without .rn, ptxas may fuse it with another operation."),
    (r"(atom|red)\..*f\d+(x2)?", "its result depends on the order of threads."),
)


def instruction(pattern):
    """Registers a function of the translator, then the pattern's groups, then the operands."""

    def register(function):
        _TABLE.append((re.compile(pattern), function))
        return function

    return register


@functools.cache
def find(opcode, num_operands):
    for pattern, reason in _NOT_FIXED:
        if re.fullmatch(pattern, opcode):
            raise PtxError(reason)
    for pattern, function in _TABLE:
        if match := pattern.fullmatch(opcode):
            groups = match.groups()
            try:
                inspect.signature(function).bind(None, *groups, *[None] * num_operands)
            except TypeError:
                break
            return lambda code, *operands: function(code, *groups, *operands)
    raise PtxError(f"the emulator does not know {opcode} with {num_operands} operands.")


def expect(condition):
    """Refuses a combination of modifiers and operands that a pattern alone lets through."""
    if not condition:
        raise PtxError("the emulator does not know this form of the instruction.")

"""The meaning of each instruction, after the PTX ISA manual. Importing a module here adds its own to the table."""

from . import accesses, control, conversions, floats, integers, warps
from .table import find

__all__ = ["accesses", "control", "conversions", "find", "floats", "integers", "warps"]

"""Loads a module's kernels, and checks launches against the limits of hardware."""

import ctypes
import math
import os
import struct
from dataclasses import dataclass

import numpy as np

from . import layout, native
from .errors import Fault, PtxError
from .memory import reserve_addresses
from .parser import parse
from .translator import Translator

_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_OPTIMIZER_SECONDS = 1e-4  # for each instruction
_LAUNCH_RECORD = struct.Struct(f"{layout.LAUNCH.itemsize // 8}q")


@dataclass(frozen=True)
class Launch:
    function: "Function"
    record: bytes  # a `layout.LAUNCH`
    parameters: ctypes.Array  # which the record points to


class Function:
    def __init__(self, ptx, built, tables, finds_races):
        self.ptx = ptx
        self.name = built["name"]
        self.parameter_sizes = [size for _, size in built["parameters"]]
        self.static_shared_bytes = built["static_shared_bytes"]
        self.local_bytes = built["local_bytes"]
        self.frame_bytes = built["frame_bytes"]
        directives = built["directives"]
        self._required_block = (*directives["reqntid"], 1, 1)[:3] if "reqntid" in directives else None
        bound = directives.get("reqntid") or directives.get("maxntid") or [layout.MAX_THREADS]
        self.max_threads = min(math.prod(bound), layout.MAX_THREADS)
        self.num_launches = 0
        self.finds_races = finds_races
        self.races = set()  # some pairs of a line that wrote and a line that raced with it
        self.tables = [tables[name] for name in built["tables"]]  # each one's device address and bytes
        self._table_addresses = np.array([address for address, _ in self.tables], np.int64)
        self._tables_pointer = self._table_addresses.ctypes.data
        self._parameters = struct.Struct(_packing(built["parameters"]))
        self._parameter_buffer = ctypes.c_char * self._parameters.size
        self._symbol = built["symbol"]
        self._seconds_until_optimized = _OPTIMIZER_SECONDS * (built["num_instructions"] + 100)
        self._code = ctypes.c_int64()
        if native.is_cached(self._symbol + "_optimized"):
            self._optimize()
        else:
            self._code.value = native.link(built["object"], self._symbol)

    def count_time(self, seconds):
        """Optimises the code once it has run for as long as that takes. With tiny models, most kernels never do."""
        self._seconds_until_optimized -= seconds
        if self._seconds_until_optimized < 0:
            self._optimize()

    def _optimize(self):
        def build():
            (kernel,) = (each for each in parse(self.ptx) if each.name == self.name)
            return native.compile_object(Translator(kernel, self.finds_races).translate(symbol), 1)

        symbol = self._symbol + "_optimized"
        self._code.value = native.link(native.cached(symbol, build), symbol)
        self._seconds_until_optimized = math.inf

    def prepare(self, grid, block, shared_bytes, parameters):
        for what, shape, limits in (("grid", grid, _MAX_GRID), ("block", block, _MAX_BLOCK)):
            if not all(1 <= size <= limit for size, limit in zip(shape, limits, strict=True)):
                raise Fault(f"{self.name}: the {what} {tuple(shape)} is not between (1, 1, 1) and {limits}.")
        if math.prod(block) > self.max_threads:
            raise Fault(f"{self.name}: the block {tuple(block)} has more than {self.max_threads} threads.")
        if self._required_block not in (None, tuple(block)):
            raise Fault(f"{self.name}: the block is {tuple(block)}, but .reqntid asks for {self._required_block}.")
        all_shared_bytes = self.static_shared_bytes + shared_bytes
        if shared_bytes < 0 or all_shared_bytes > layout.MAX_SHARED_BYTES:
            raise Fault(f"{self.name}: no device gives a block {all_shared_bytes} bytes of shared memory.")
        if (sizes := [len(parameter) for parameter in parameters]) != self.parameter_sizes:
            raise Fault(f"{self.name} takes parameters of {self.parameter_sizes} bytes, but got {sizes}.")
        buffer = self._parameter_buffer.from_buffer_copy(self._parameters.pack(*parameters))
        sizes = all_shared_bytes, shared_bytes, self.frame_bytes
        code = ctypes.addressof(self._code), self.finds_races
        record = _LAUNCH_RECORD.pack(*code, *grid, *block, *sizes, ctypes.addressof(buffer), self._tables_pointer)
        return Launch(self, record, buffer)


def load(ptx):
    """Returns the module's kernels by name. With SAMETOKEN_FIND_RACES=1 they are slower, and races give poison."""

    def build():
        return [_build(kernel, f"kernel_{key}_{index}", finds_races) for index, kernel in enumerate(parse(ptx))]

    finds_races = os.environ.get("SAMETOKEN_FIND_RACES") == "1"
    key = native.key_of(f"{finds_races} {ptx}")
    kernels = native.cached(key, build)
    contents = {name: initial for built in kernels for name, initial in built["tables"].items()}
    tables = {
        name: (reserve_addresses(len(data)), np.frombuffer(data, np.uint8).copy()) for name, data in contents.items()
    }
    return {built["name"]: Function(ptx, built, tables, finds_races) for built in kernels}


def _build(kernel, symbol, finds_races):
    """Returns plain data, for the disk."""
    translator = Translator(kernel, finds_races)
    sizes = translator.space_bytes
    for space, limit in (("shared", layout.MAX_STATIC_SHARED_BYTES), ("param", layout.MAX_PARAMETER_BYTES)):
        if sizes[space] > limit:
            raise PtxError(f"{kernel.name} declares {sizes[space]} bytes of .{space}, and the limit is {limit}.")
    text = translator.translate(symbol)
    return {
        "name": kernel.name,
        "symbol": symbol,
        "object": native.compile_object(text, 0),
        "num_instructions": len(kernel.body),
        "directives": kernel.directives,
        "parameters": [(translator.offsets[v.name], v.num_bytes) for v in kernel.variables if v.space == "param"],
        "tables": {table.name: table.initial.ljust(table.num_bytes, b"\0") for table in translator.tables},
        "static_shared_bytes": sizes["shared"],
        "local_bytes": sizes["local"],
        # An odd number of cache lines, so that the threads' frames spread over the host's cache.
        "frame_bytes": layout.round_up(translator.registers.end_offset, 64) | 64,
    }


def _packing(parameters):
    """Returns the `struct` format of parameters at the given offsets and of the given sizes."""
    ends = [0] + [offset + size for offset, size in parameters]
    return "".join(f"{offset - end}x{size}s" for (offset, size), end in zip(parameters, ends, strict=False))

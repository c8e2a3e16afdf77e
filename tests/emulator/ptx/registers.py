"""Keeps a thread's registers in LLVM values within a basic block, and in its frame between blocks.

A thread only stops between blocks, so a switch of threads saves and restores nothing.
"""

from dataclasses import dataclass, field

from .layout import POISON, round_up
from .values import Value

CANONICAL_NAN = 0x7FFF_FFFF


@dataclass
class _Block:
    needs: set[str] = field(default_factory=set)  # the registers that it reads before it writes them
    writes: dict[str, tuple[int, Value]] = field(default_factory=dict)  # the line kept for each last write's store
    successors: list[str] = field(default_factory=list)


class Registers:
    def __init__(self, code, first_offset):
        self.code = code
        self.end_offset = first_offset
        self.blocks = {}
        self._offsets = {}
        self._bits = {}
        self._values = {}
        self._results = []  # of float arithmetic: the register, the line, and the value before and after
        self._observed = set()  # the registers whose NaNs might be told apart
        self._copied_from = {}

    def start_block(self, label):
        self.block = self.blocks[label] = _Block()
        self._values = {}

    def read(self, name, type, sees_nan_bits=True):
        """`type` has the register's width."""
        if sees_nan_bits:
            self._observed.add(name)
        if (value := self._values.get(name)) is not None:
            return value.view(type)
        self.block.needs.add(name)
        stored = "u8" if type == "pred" else type
        value = self.code.load(stored, "%frame", self._offset(name, stored))
        self._values[name] = value = value.to("pred") if type == "pred" else value
        return value

    def write(self, name, value):
        self._values[name] = value
        self.block.writes[name] = (len(self.code.lines), value)
        self.code.lines.append("")

    def copy(self, name, source, type):
        self._copied_from.setdefault(name, []).append(source)
        self.write(name, self.read(source, type, sees_nan_bits=False))

    def write_result(self, name, value):
        """Writes the result of f32 arithmetic. A NaN gets the GPU's bits, unless only more arithmetic reads it."""
        result = Value(self.code, "f32", "%" + self.code.new_name())
        self._results.append((name, len(self.code.lines), value, result))
        self.code.lines.append("")
        self.write(name, result)

    def finish(self):
        """Fills in the lines that were kept. Returns lines that poison the registers which may be read unwritten."""
        self._make_nans_canonical()
        live = self._live_at_starts()
        for block in self.blocks.values():
            for name, (line, value) in block.writes.items():
                if any(name in live[successor] for successor in block.successors):
                    self.code.lines[line] = self._store(name, value)
        unwritten = sorted(next(iter(live.values())))
        return [self._store(name, self.code.constant(f"u{self._bits[name]}", POISON)) for name in unwritten]

    def _offset(self, name, type):
        if name not in self._offsets:
            self._bits[name] = bits = int(type.lstrip("bsuf"))
            self._offsets[name] = round_up(self.end_offset, bits // 8)
            self.end_offset = self._offsets[name] + bits // 8
        return self._offsets[name]

    def _store(self, name, value):
        lines, self.code.lines = self.code.lines, []
        self.code.store(value.to("u8") if value.type == "pred" else value, "%frame", self._offsets[name])
        lines, self.code.lines = self.code.lines, lines
        return "\n".join(lines)

    def _make_nans_canonical(self):
        pending = list(self._observed)
        while pending:
            sources = set(self._copied_from.pop(pending.pop(), ()))
            self._observed |= sources
            pending += sources
        nan = self.code.constant("f32", CANONICAL_NAN)
        for name, line, value, result in self._results:
            if name in self._observed:
                test = f"{result.name}.nan = fcmp uno {value}, 0.0"
                self.code.lines[line] = f"{test}\n{result.name} = select i1 {result.name}.nan, {nan}, {value}"
            else:
                self.code.lines[line] = f"{result.name} = bitcast {value} to float"

    def _live_at_starts(self):
        live = {label: set(block.needs) for label, block in self.blocks.items()}
        changed = True
        while changed:
            changed = False
            for label, block in reversed(self.blocks.items()):
                before = len(live[label])
                for successor in block.successors:
                    live[label] |= live[successor].difference(block.writes)
                changed |= len(live[label]) != before
        return live

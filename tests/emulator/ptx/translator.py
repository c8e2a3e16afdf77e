"""Turns a kernel into an LLVM function that runs one thread from where it last stopped until it must wait."""

import re

from . import instructions
from .errors import PtxError
from .instructions.integers import CARRY
from .layout import BLOCK, LINE_SHIFT, POISON, SPACE_START, THREAD, WINDOWS, Event, offset_of, round_up
from .parser import Label, number
from .registers import Registers
from .values import BITS, Code

_FLOAT_ARITHMETIC = re.compile(r"(add|sub|mul|fma|mad|div|min|max)\..*f32")
_SPECIAL_REGISTERS = {
    f"%{name}.{axis}": (base, offset_of(record, name) + 4 * index)
    for base, record, names in (("%thread", THREAD, ["tid"]), ("%block", BLOCK, ["ntid", "ctaid", "nctaid"]))
    for name in names
    for index, axis in enumerate("xyz")
} | {"%dynamic_smem_size": ("%block", offset_of(BLOCK, "dynamic_smem_size"))}


class Translator(Code):
    """What the functions in `instructions` use to read operands, write results, branch, stop and fault."""

    def __init__(self, kernel, finds_races):
        super().__init__()
        self.kernel = kernel
        self.finds_races = finds_races
        self.variables = {variable.name: variable for variable in kernel.variables}
        self.tables = [variable for variable in kernel.variables if variable.space in ("global", "const")]
        self.offsets, self.space_bytes = _lay_out(kernel.variables)
        self.registers = Registers(self, round_up(self.space_bytes["local"], 8))
        self.labels = {each.name: self.new_name() for each in kernel.body if isinstance(each, Label)}
        # The spaces other than global memory that a generic address may point into.
        self.generic_spaces = {space for space in WINDOWS if self.space_bytes[space] and space != "param"}
        self.generic_spaces |= {"shared" for variable in kernel.variables if variable.num_bytes is None}
        self.generic_spaces |= {"param" for each in kernel.body if getattr(each, "opcode", "") == "cvta.param.u64"}
        self.known = {}  # what has been computed in this basic block and need not be again
        self.cold_lines = []
        self.line = 0
        self._resume_labels = []
        self._widths = {CARRY: 1}
        # Moving these as floats keeps them in the host's float registers.
        self._floats = {
            operand
            for each in kernel.body
            if not isinstance(each, Label) and _FLOAT_ARITHMETIC.fullmatch(each.opcode)
            for operand in each.operands
        }

    def translate(self, symbol):
        """Returns the text of an LLVM module."""
        self.start_block("body")
        for statement in self.kernel.body:
            if isinstance(statement, Label):
                self.jump(self.labels[statement.name])
                self.start_block(self.labels[statement.name])
                continue
            self.line = statement.line
            try:
                self._instruction(statement)
            except PtxError as error:
                text = f"{statement.opcode} {', '.join(statement.operands)}"
                raise PtxError(f"{self.kernel.name}, line {self.line}, `{text}`: {error}") from None
        self.lines.append(f"ret i64 {self.event(Event.EXIT)}")
        poison_registers = self.registers.finish()
        cases = " ".join(f"i32 {index}, label %{label}" for index, label in enumerate(self._resume_labels, 1))
        return "\n".join([
            f"define i64 @{symbol}(ptr %block, ptr %thread, ptr %frame, ptr %pages) nounwind {{",
            f"%resume.at = getelementptr i8, ptr %thread, i64 {offset_of(THREAD, 'resume')}",
            "%resume = load i32, ptr %resume.at",
            f"switch i32 %resume, label %start [{cases}]",
            "start:",
            *poison_registers,
            _poison_local_memory(self.space_bytes["local"]),
            *self.lines,
            *self.cold_lines,
            "}",
            *sorted(self.declarations),
            '!0 = !{!"branch_weights", i32 1000000, i32 1}',
        ])  # fmt: skip

    def _instruction(self, instruction):
        translate = instructions.find(instruction.opcode, len(instruction.operands))
        if not instruction.guard:
            translate(self, *instruction.operands)
            return
        condition, after = self.read(instruction.guard, "pred"), self.new_name()
        if instruction.opcode in ("bra", "bra.uni"):
            self.branch(condition, self.label(instruction.operands[0]), after)
        else:
            guarded = self.new_name()
            self.branch(condition, guarded, after)
            self.start_block(guarded)
            translate(self, *instruction.operands)
            self.jump(after)
        self.start_block(after)

    # Operands.

    def width(self, operand):
        """Returns None unless the operand is a register."""
        if operand not in self._widths:
            self._widths[operand] = self.kernel.register_bits(operand)
        return self._widths[operand]

    def moved_as(self, operand, type):
        """Returns the type in which to move a value that is not computed with."""
        return "f32" if operand in self._floats and BITS[type] == self.width(operand) == 32 else type

    def read(self, operand, type, may_be_wider=False, sees_nan_bits=True):
        bits = self.width(operand)
        if bits == BITS[type]:
            return self.registers.read(operand, type, sees_nan_bits)
        if bits and may_be_wider and bits > BITS[type]:
            return self.registers.read(operand, f"u{bits}").to(f"u{BITS[type]}").view(type)
        if bits:
            raise PtxError(f"{operand} has {bits} bits, which does not suit .{type}.")
        if type == "pred" and operand[0] == "!":
            return ~self.read(operand[1:], type)
        if (value := number(operand)) is None:
            return self._named_value(operand, type)
        literal = {"0f": "f32", "0d": "f64"}.get(operand[:2].lower())
        if literal != type and (type[0] == "f" or (literal and type != "b" + literal[1:])):
            raise PtxError(f"the emulator does not convert {operand} to .{type}.")
        return self.constant(type, value != 0 if type == "pred" else value)

    def _named_value(self, operand, type):
        if operand in _SPECIAL_REGISTERS:
            return self.load("u32", *_SPECIAL_REGISTERS[operand]).to(type)
        if operand == "%laneid":
            return self.lane().to(type)
        if operand == "%globaltimer":  # cycles are near enough to nanoseconds
            return self.call("u64", "llvm.readcyclecounter").to(type)
        if operand == "WARP_SZ":
            return self.constant(type, 32)
        name, _, offset = operand.partition("+")
        if name not in self.variables or number(offset or "0") is None:
            raise PtxError(f"the emulator does not know the operand {operand}.")
        if name in self.offsets:
            address = self.constant("u64", SPACE_START + self.offsets[name])
        else:
            address = self.load("u64", self.block_field("tables", "ptr"), 8 * self.tables.index(self.variables[name]))
        return (address + number(offset or "0")).to(type)

    def write(self, operand, value, may_be_wider=False):
        if operand == "_":
            return
        bits = self.width(operand)
        if bits and may_be_wider and bits > value.bits:
            value = (value.view(f"u{value.bits}") if value.is_float else value).to(f"u{bits}")
        if bits != value.bits:
            raise PtxError(f"{operand} is not a register of {value.bits} bits.")
        self.registers.write(operand, value)

    def elements(self, operand, count=None):
        """Returns the operands inside braces."""
        elements = operand.strip("{}").split(",")
        if count not in (None, len(elements)):
            raise PtxError(f"{operand} should have {count} elements.")
        return elements

    def lane(self):
        return self.load("u32", "%thread", offset_of(THREAD, "index")) & 31

    def block_field(self, name, type):
        """Returns a field that is fixed while the block runs. `type` may be "ptr"."""
        if name not in self.known:
            at = self.pointer("%block", offset_of(BLOCK, name))
            self.known[name] = self.assign(f"load ptr, ptr {at}") if type == "ptr" else self.load(type, at)
        return self.known[name]

    def set_thread_field(self, name, value, index=0):
        self.store(value, "%thread", offset_of(THREAD, name) + 4 * index)

    def result(self, index, type="b32"):
        """Returns a result of the warp operation that the thread last stopped for."""
        return self.load(type, "%thread", offset_of(THREAD, "results") + 4 * index)

    # Control flow.

    def label(self, name):
        """Returns the LLVM label of a branch's target, and counts a turn if the branch goes back."""
        if name not in self.labels:
            raise PtxError(f"there is no label {name}.")
        if self.labels[name] in self.registers.blocks:
            turns_left = self.load("s64", "%block", offset_of(BLOCK, "turns_left")) - 1
            self.store(turns_left, "%block", offset_of(BLOCK, "turns_left"))
            self.require(turns_left >= 0, Event.ENDLESS_LOOP)
        return self.labels[name]

    def start_block(self, label):
        if label in self.registers.blocks:
            raise PtxError(f"{self.kernel.name} has two labels of one name.")
        self.lines.append(f"{label}:")
        self.registers.start_block(label)
        self.known = {}

    def end_block(self, terminator, *successors):
        self.lines.append(terminator)
        self.registers.block.successors += successors

    def jump(self, label):
        self.end_block(f"br label %{label}", label)

    def branch(self, condition, if_true, if_false):
        self.end_block(f"br {condition}, label %{if_true}, label %{if_false}", if_true, if_false)

    def event(self, event, variant=0):
        return event | variant << 8 | len(self._resume_labels) << 16 | self.line << LINE_SHIFT

    def stop(self, event, variant=0):
        """Returns to the scheduler, and goes on from here when it calls again."""
        label = self.new_name()
        self._resume_labels.append(label)
        self.lines.append(f"store i32 {len(self._resume_labels)}, ptr %resume.at")
        self.end_block(f"ret i64 {self.event(event, variant)}", label)
        self.start_block(label)

    def require(self, condition, fault, address=None):
        if condition.number == 1:
            return
        good, bad = self.new_name(), self.new_name()
        self.lines.append(f"br {condition}, label %{good}, label %{bad}, !prof !0\n{good}:")
        self.cold_lines.append(f"{bad}:")
        if address is not None:
            self.cold_lines.append(f"%{bad}.at = getelementptr i8, ptr %thread, i64 {offset_of(THREAD, 'address')}")
            self.cold_lines.append(f"store {address}, ptr %{bad}.at")
        self.cold_lines.append(f"ret i64 {self.event(fault)}")


def _lay_out(variables):
    """Returns the offset of each variable in its space, and the static size of each space."""
    offsets, sizes = {}, {"shared": 0, "local": 0, "param": 0}
    for variable in variables:
        if variable.space in sizes and variable.num_bytes is not None:
            offsets[variable.name] = round_up(sizes[variable.space], variable.alignment)
            sizes[variable.space] = offsets[variable.name] + variable.num_bytes
    if dynamic := [variable for variable in variables if variable.num_bytes is None]:
        sizes["shared"] = round_up(sizes["shared"], max(variable.alignment for variable in dynamic))
        offsets |= {variable.name: sizes["shared"] for variable in dynamic}
    return offsets, sizes


def _poison_local_memory(num_bytes):
    """Returns the end of the block `start`."""
    if not num_bytes:
        return "br label %body"
    return f"""br label %poison
        poison:
        %word = phi i64 [0, %start], [%word.next, %poison]
        %word.at = getelementptr i64, ptr %frame, i64 %word
        store i64 {POISON}, ptr %word.at
        %word.next = add i64 %word, 1
        %word.more = icmp ult i64 %word.next, {-(-num_bytes // 8)}
        br i1 %word.more, label %poison, label %body"""

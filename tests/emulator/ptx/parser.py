"""Reads PTX text into kernels, variables and instructions. Operands stay text."""

import math
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import PtxError

_NAME = r"[%$\w]+"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STATEMENT = re.compile(
    rf"""\s*(?:
        (?P<header>\.(?:version|target|address_size)\b[^\n]*)
      | (?P<entry>(?:\.visible\s+|\.weak\s+)?\.entry\b[^{{]*)\{{
      | (?P<brace>[{{}}])
      | (?P<label>{_NAME})\s*:(?!:)
      | (?P<plain>[^;\s][^;]*);
    )""",
    re.VERBOSE,
)
_ENTRY = re.compile(rf".*?\.entry\s+({_NAME})\s*(?:\((.*?)\))?(.*)", re.DOTALL)
_VARIABLE = re.compile(
    rf"""(?:\.(?P<linkage>visible|extern|weak)\s+)? \.(?P<space>global|const|shared|local|param)\s+
    (?:\.align\s+(?P<alignment>\d+)\s+)? \.[bsuf](?P<bits>8|16|32|64)\s+
    (?:\.ptr\s+(?:\.global\s+)?(?:\.align\s+\d+\s+)?)?
    (?P<name>{_NAME})\s* (?:\[(?P<count>\d*)\])? \s*(?:=\s*\{{?(?P<values>[^{{}}]*)\}}?)?""",
    re.VERBOSE,
)
_REGISTERS = re.compile(r"\.reg\s+\.(pred|[bsuf](?:8|16|32|64))\s+(.*)", re.DOTALL)
_INSTRUCTION = re.compile(rf"(?:@(!?{_NAME})\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|[^,{]+")
_NUMBER = re.compile(r"(-?)(?:0[xX]([\da-fA-F]+)|(0[0-7]*)|([1-9]\d*))U?|0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})")


class Instruction(NamedTuple):
    line: int
    guard: str | None
    opcode: str  # with its modifiers
    operands: list[str]


class Label(NamedTuple):
    name: str


@dataclass(frozen=True)
class Variable:
    space: str
    name: str
    alignment: int
    num_bytes: int | None  # None for dynamic shared memory
    initial: bytes


@dataclass
class Kernel:
    name: str
    variables: list[Variable]  # the module's, then its parameters and its own
    directives: dict[str, list[int]]
    registers: dict[str, int] = field(default_factory=dict)  # the widths. `%r<5>` is under `%r`
    register_counts: dict[str, int] = field(default_factory=dict)
    branch_targets: dict[str, list[str]] = field(default_factory=dict)
    body: list[Instruction | Label] = field(default_factory=list)

    def register_bits(self, name):
        """Returns None for a name that is not a register."""
        stem = name.rstrip("0123456789")
        if stem != name and int(name[len(stem) :]) < self.register_counts.get(stem, 0):
            return self.registers[stem]
        return None if name in self.register_counts else self.registers.get(name)


def number(text):
    """Returns the value of an integer or the bits of a float, or None if the text is neither."""
    if not (match := _NUMBER.fullmatch(text)):
        return None
    sign, hexadecimal, octal, decimal, single, double = match.groups()
    value = int(decimal) if decimal else int(octal, 8) if octal else int(hexadecimal or single or double, 16)
    return -value if sign else value


def parse(ptx):
    parser = _Parser()
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), ptx).rstrip("\0 \t\n")
    position, counted, line = 0, 0, 1
    while position < len(text):
        if not (match := _STATEMENT.match(text, position)):
            raise PtxError(f"After line {line}: `{text[position:].strip()[:80]}` is not a whole statement.")
        kind = match.lastgroup
        line += text.count("\n", counted, match.start(kind))
        counted, position = match.start(kind), match.end()
        try:
            getattr(parser, kind)(match[kind].strip(), line)
        except PtxError as error:
            raise PtxError(f"Line {line}: {error}") from None
    if parser.scopes:
        raise PtxError("The text ends inside a kernel.")
    if parser.headers.get(".address_size") != "64" or not {".version", ".target"} <= parser.headers.keys():
        raise PtxError("A module needs `.version`, `.target` and `.address_size 64`.")
    return parser.kernels


class _Parser:
    """Has a method for each group of `_STATEMENT`."""

    def __init__(self):
        self.headers = {}
        self.variables = []
        self.kernels = []
        self.scopes = []  # for each open brace, the unique names of the registers declared inside it

    def header(self, text, line):
        name, _, value = text.partition(" ")
        self.headers[name] = value.strip()

    def entry(self, text, line):
        if self.scopes or not (match := _ENTRY.fullmatch(text)):
            raise PtxError("this kernel's heading is malformed.")
        name, parameters, rest = match.groups("")
        directives = {}
        for directive in rest.split(".")[1:]:
            word, *numbers = directive.replace(",", " ").split()
            if word not in ("maxntid", "reqntid", "minnctapersm", "maxnreg") or not all(map(str.isdigit, numbers)):
                raise PtxError(f"the emulator does not know `.{directive.strip()}`.")
            directives[word] = [int(digits) for digits in numbers]
        declared = [_variable(each.strip()) for each in parameters.split(",") if each.strip()]
        self.kernels.append(Kernel(name, self.variables + declared, directives))
        self.scopes.append({})

    def brace(self, text, line):
        if not self.scopes:
            raise PtxError("this brace is outside any kernel.")
        if text == "{":
            self.scopes.append({})
        else:
            self.scopes.pop()

    def label(self, text, line):
        if not self.scopes:
            raise PtxError("this label is outside any kernel.")
        self.kernels[-1].body.append(Label(text))

    def plain(self, text, line):
        if not self.scopes:
            self.variables.append(_variable(text))
            return
        kernel = self.kernels[-1]
        if match := _INSTRUCTION.fullmatch(text):
            guard, opcode, operands = match.groups()
            operands = _OPERAND.findall(self._rename("".join(operands.split())))
            kernel.body.append(Instruction(line, guard and self._rename(guard), opcode, operands))
        elif match := _REGISTERS.fullmatch(text):
            for name in match[2].split(","):
                self._declare(kernel, name.strip(), 1 if match[1] == "pred" else int(match[1][1:]))
        elif text.startswith(".branchtargets") and kernel.body and isinstance(kernel.body[-1], Label):
            kernel.branch_targets[kernel.body.pop().name] = text.replace(",", " ").split()[1:]
        elif not text.startswith(".pragma"):
            kernel.variables.append(_variable(text))

    def _declare(self, kernel, name, bits):
        if match := re.fullmatch(rf"({_NAME})<(\d+)>", name):
            name = match[1]
            if name in kernel.registers:
                raise PtxError(f"{name} is declared twice.")
            kernel.register_counts[name] = int(match[2])
        elif len(self.scopes) > 1:
            self.scopes[-1][name] = f"{name}${len(kernel.registers)}$"
            name = self.scopes[-1][name]
        kernel.registers[name] = bits

    def _rename(self, text):
        for scope in reversed(self.scopes):
            if scope:
                text = re.sub(_NAME, lambda name, scope=scope: scope.get(name[0], name[0]), text)
        return text


def _variable(text):
    if not (match := _VARIABLE.fullmatch(text)):
        raise PtxError(f"the emulator does not know `{' '.join(text.split())[:80]}`. Functions must be inlined.")
    size = int(match["bits"]) // 8
    values = [number(value.strip()) for value in match["values"].split(",")] if match["values"] else []
    is_dynamic = match["linkage"] == "extern"
    count = 1 if match["count"] is None else int(match["count"] or len(values))
    if None in values or len(values) > count or (values and match["space"] not in ("global", "const")):
        raise PtxError(f"the emulator cannot read the initial values of {match['name']}.")
    if is_dynamic and match["space"] != "shared":
        raise PtxError(f"{match['name']} is defined in another module.")
    initial = b"".join((value % (1 << 8 * size)).to_bytes(size, "little") for value in values)
    alignment = math.lcm(int(match["alignment"] or 1), size)
    return Variable(match["space"], match["name"], alignment, None if is_dynamic else count * size, initial)

"""Typed values whose operators write LLVM IR as text, which is many times faster than llvmlite's builder.

Types have PTX's names, so that a value knows whether it is signed. Operations on integer constants are folded.
"""

import operator

BITS = {f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64, 128)}
BITS |= {"pred": 1, "f16": 16, "bf16": 16, "f32": 32, "f64": 64}
LLVM_TYPES = {name: f"i{bits}" for name, bits in BITS.items()} | {"f32": "float", "f64": "double"}


class Code:
    """The lines of one function."""

    def __init__(self):
        self.lines = []
        self.declarations = set()
        self._count = 0

    def new_name(self):
        self._count += 1
        return f"v{self._count}"

    def assign(self, expression):
        self._count += 1
        self.lines.append(f"%v{self._count} = {expression}")
        return f"%v{self._count}"

    def value(self, type, expression):
        return Value(self, type, self.assign(expression))

    def constant(self, type, number):
        """For a float type, `number` is its bits."""
        bits = BITS[type]
        number %= 1 << bits
        if type in ("f32", "f64"):
            return Value(self, type, f"bitcast (i{bits} {number} to {LLVM_TYPES[type]})")
        if type[0] == "s" and number >> bits - 1:
            number -= 1 << bits
        return Value(self, type, str(number), number)

    def call(self, type, name, *arguments):
        result = LLVM_TYPES[type]
        self.declarations.add(f"declare {result} @{name}({', '.join(each.llvm for each in arguments)})")
        return self.value(type, f"call {result} @{name}({', '.join(map(str, arguments))})")

    def intrinsic(self, name, *arguments):
        """Calls one that is overloaded on the type of its first argument, and returns that type."""
        first = arguments[0]
        return self.call(first.type, f"llvm.{name}.{first.type if first.is_float else first.llvm}", *arguments)

    def pointer(self, base, offset):
        return self.assign(f"getelementptr i8, ptr {base}, i64 {getattr(offset, 'name', offset)}") if offset else base

    def load(self, type, base, offset=0):
        return self.value(type, f"load {LLVM_TYPES[type]}, ptr {self.pointer(base, offset)}, align 1")

    def store(self, value, base, offset=0):
        self.lines.append(f"store {value}, ptr {self.pointer(base, offset)}, align 1")


def _arithmetic(instruction, fold, identity=None):
    def apply(self, other):
        other = self.like(other)
        if other.number is not None:
            if self.number is not None:
                return self.like(fold(self.number, other.number))
            if other.number == identity:
                return self
        name = "f" + instruction if self.is_float else instruction
        if name == "shr":
            name = "ashr" if self.is_signed else "lshr"
        return self.code.value(self.type, f"{name} {self}, {other.name}")

    return apply


def _comparison(name, fold):
    def apply(self, other):
        other = self.like(other)
        if self.is_float:
            return self.code.value("pred", f"fcmp o{name} {self}, {other.name}")
        if self.number is not None and other.number is not None:
            return self.code.constant("pred", fold(self.number, other.number))
        sign = "" if name in ("eq", "ne") else "s" if self.is_signed else "u"
        return self.code.value("pred", f"icmp {sign}{name} {self}, {other.name}")

    return apply


class Value:
    __slots__ = ("code", "llvm", "name", "number", "type")

    def __init__(self, code, type, name, number=None):
        self.code, self.type, self.name, self.number = code, type, name, number
        self.llvm = LLVM_TYPES[type]

    def __str__(self):
        return f"{self.llvm} {self.name}"

    @property
    def bits(self):
        return BITS[self.type]

    @property
    def is_float(self):
        return self.llvm[0] != "i"

    @property
    def is_signed(self):
        return self.type[0] == "s"

    def like(self, other):
        """Gives a Python number this value's type. A float must be exact in it."""
        if isinstance(other, Value):
            return other
        return Value(self.code, self.type, f"{other:.20e}") if self.is_float else self.code.constant(self.type, other)

    def view(self, type):
        """Returns the same bits as another type."""
        if type == self.type:
            return self
        if self.number is not None:
            return self.code.constant(type, self.number)
        if LLVM_TYPES[type] == self.llvm:
            return Value(self.code, type, self.name)
        return self.cast("bitcast", type)

    def to(self, type):
        """Truncates an integer, or extends it according to its own sign."""
        if self.number is not None or BITS[type] == self.bits:
            return self.view(type)
        return self.cast("trunc" if BITS[type] < self.bits else "sext" if self.is_signed else "zext", type)

    def cast(self, instruction, type):
        return self.code.value(type, f"{instruction} {self} to {LLVM_TYPES[type]}")

    def select(self, if_true, if_false):
        """One of the two may be a Python number."""
        model = if_true if isinstance(if_true, Value) else if_false
        if_true, if_false = model.like(if_true), model.like(if_false)
        if self.number is not None:
            return if_true if self.number else if_false
        return self.code.value(model.type, f"select {self}, {if_true}, {if_false}")

    def min(self, other):
        return (self < other).select(self, other)

    def max(self, other):
        return (self > other).select(self, other)

    def is_nan(self):
        return self.code.value("pred", f"fcmp uno {self}, 0.0")

    def __invert__(self):
        return self ^ -1

    def __neg__(self):
        return self.code.value(self.type, f"fneg {self}") if self.is_float else self.like(0) - self

    __add__ = _arithmetic("add", operator.add, 0)
    __sub__ = _arithmetic("sub", operator.sub, 0)
    __mul__ = _arithmetic("mul", operator.mul, 1)
    __and__ = _arithmetic("and", operator.and_)
    __or__ = _arithmetic("or", operator.or_, 0)
    __xor__ = _arithmetic("xor", operator.xor, 0)
    __lshift__ = _arithmetic("shl", operator.lshift, 0)
    __rshift__ = _arithmetic("shr", operator.rshift, 0)
    __lt__ = _comparison("lt", operator.lt)
    __le__ = _comparison("le", operator.le)
    __gt__ = _comparison("gt", operator.gt)
    __ge__ = _comparison("ge", operator.ge)
    eq = _comparison("eq", operator.eq)
    ne = _comparison("ne", operator.ne)

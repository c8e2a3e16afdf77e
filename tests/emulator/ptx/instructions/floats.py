"""Float arithmetic and comparisons. Only rounding to nearest is known, since only that gives the CPU's bits."""

import operator

from .conversions import narrow, read_float, saturate, write_float
from .integers import write_comparison
from .table import instruction

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_COMPARISONS = {name: "o" + name for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS |= {name + "u": "u" + name for name in _COMPARISONS} | {"num": "ord", "nan": "uno"}
# The masks of llvm.is.fpclass. The manual counts the zeros as normal.
_CLASSES = {"finite": 0x1F8, "infinite": 0x204, "number": 0x3FC, "notanumber": 0x3, "normal": 0x168, "subnormal": 0x90}


def _write(code, d, type, value):
    # An f32 has over twice the digits of an f16, so rounding one operation twice does no harm.
    write_float(code, d, narrow(code, value, type, "rn") if type in ("f16", "bf16") else value)


@instruction(r"(add|sub|mul)\.rn(\.sat(?=\.f32))?\.(f16|f32|f64)")
def arithmetic(code, name, saturates, type, d, a, b):
    result = _ARITHMETIC[name](read_float(code, a, type), read_float(code, b, type))
    _write(code, d, type, saturate(result) if saturates else result)


@instruction(r"(?:fma|mad)\.rn(\.sat(?=\.f32))?\.(f32|f64)")
def fused_multiply_add(code, saturates, type, d, a, b, c):
    result = code.intrinsic("fma", *(read_float(code, each, type) for each in (a, b, c)))
    _write(code, d, type, saturate(result) if saturates else result)


@instruction(r"div\.rn\.(f32|f64)")
def divide(code, type, d, a, b):
    _write(code, d, type, code.value(type, f"fdiv {read_float(code, a, type)}, {read_float(code, b, type).name}"))


@instruction(r"rcp\.rn\.(f32|f64)")
def reciprocal(code, type, d, a):
    a = read_float(code, a, type)
    _write(code, d, type, code.value(type, f"fdiv {a.like(1)}, {a.name}"))


@instruction(r"(sqrt)\.rn\.(f32|f64)")
@instruction(r"(abs|neg)\.(f16|bf16|f32|f64)")
def unary(code, name, type, d, a):
    a = read_float(code, a, type)
    _write(code, d, type, -a if name == "neg" else code.intrinsic("fabs" if name == "abs" else name, a))


@instruction(r"(min|max)(\.NaN(?!\.f64))?\.(f16|bf16|f32|f64)")
def extreme(code, name, keeps_nan, type, d, a, b):
    """Both kinds put -0 below +0."""
    intrinsic = f"{name}imum" if keeps_nan else f"{name}imumnum"
    _write(code, d, type, code.intrinsic(intrinsic, read_float(code, a, type), read_float(code, b, type)))


@instruction(r"copysign\.(f32|f64)")
def copy_sign(code, type, d, a, b):
    """The sign comes from the first operand, unlike in C."""
    code.write(d, code.intrinsic("copysign", code.read(b, type), code.read(a, type)))


@instruction(rf"testp\.({'|'.join(_CLASSES)})\.(f32|f64)")
def classify(code, name, type, d, a):
    mask = code.constant("u32", _CLASSES[name])
    code.write(d, code.call("pred", f"llvm.is.fpclass.{type}", read_float(code, a, type), mask))


@instruction(rf"setp\.({'|'.join(_COMPARISONS)})(?:\.(and|or|xor))?\.(f16|f32|f64)")
def compare(code, name, logic, type, d, a, b, c=None):
    a, b = read_float(code, a, type), read_float(code, b, type)
    write_comparison(code, code.value("pred", f"fcmp {_COMPARISONS[name]} {a}, {b.name}"), logic, d, c)

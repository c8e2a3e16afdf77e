"""Integer arithmetic, logic, comparisons and moves."""

import functools
import operator

from ..layout import Event
from ..values import BITS
from .table import expect, instruction

CARRY = "%carry$"  # the condition code, as a predicate register

INTEGER = r"([su](?:16|32|64))"
_BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": lambda a, b: a.min(b),
    "max": lambda a, b: a.max(b),
}
_COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "__lt__", "le": "__le__", "gt": "__gt__", "ge": "__ge__"}
_UNSIGNED_COMPARISONS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
# For each of prmt's modes, the ordinary selector that each value of the two low bits stands for.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@instruction(rf"(add|sub|min|max)\.{INTEGER}")
@instruction(r"(and|or|xor)\.(pred|b16|b32|b64)")
def binary(code, name, type, d, a, b):
    code.write(d, _BINARY[name](code.read(a, type), code.read(b, type)))


@instruction(r"(add|sub)\.sat\.s32")
def saturating(code, name, d, a, b):
    code.write(d, code.intrinsic(f"s{name}.sat", code.read(a, "s32"), code.read(b, "s32")))


def _product(code, part, type, a, b):
    a, b = code.read(a, type), code.read(b, type)
    if part == "lo":
        return a * b
    wide = f"{type[0]}{2 * a.bits}"
    product = a.to(wide) * b.to(wide)
    return product if part == "wide" else (product >> a.bits).to(type)


@instruction(rf"mul\.(lo|hi|wide)\.{INTEGER}")
def multiply(code, part, type, d, a, b):
    code.write(d, _product(code, part, type, a, b))


@instruction(rf"mad\.(lo|hi|wide)\.{INTEGER}")
def multiply_add(code, part, type, d, a, b, c):
    product = _product(code, part, type, a, b)
    code.write(d, product + code.read(c, product.type))


def _with_carry(code, name, reads_carry, writes_carry, d, a, b):
    bits, wide = a.bits, f"u{2 * a.bits}"
    total = _BINARY[name](a.view(f"u{bits}").to(wide), b.view(f"u{bits}").to(wide))
    if reads_carry:
        total = _BINARY[name](total, code.read(CARRY, "pred").to(wide))
    if writes_carry:
        code.write(CARRY, (total >> bits).to("pred"))
    code.write(d, total.to(a.type))


@instruction(r"(add|sub)(?=c|\.cc)(c)?(\.cc)?\.([su](?:32|64))")
def add_with_carry(code, name, reads_carry, writes_carry, type, d, a, b):
    _with_carry(code, name, reads_carry, writes_carry, d, code.read(a, type), code.read(b, type))


@instruction(r"mad(?=c|.*\.cc)(c)?\.(lo|hi)(\.cc)?\.([su](?:32|64))")
def multiply_add_with_carry(code, reads_carry, part, writes_carry, type, d, a, b, c):
    _with_carry(code, "add", reads_carry, writes_carry, d, _product(code, part, type, a, b), code.read(c, type))


@instruction(rf"(div|rem)\.{INTEGER}")
def divide(code, name, type, d, a, b):
    a, b = code.read(a, type), code.read(b, type)
    code.require(b.ne(0), Event.DIVISION_BY_ZERO)
    if a.is_signed:  # The host traps on the lowest number over -1, where the GPU wraps.
        by_minus_one = b.eq(-1)
        a, b = by_minus_one.select(-a, a), by_minus_one.select(1, b)
    code.write(d, code.value(type, f"{type[0]}{name} {a}, {b.name}"))


@instruction(r"(abs|neg)\.(s16|s32|s64)")
@instruction(r"(not)\.(pred|b16|b32|b64)")
@instruction(r"(cnot)\.(b16|b32|b64)")
def unary(code, name, type, d, a):
    functions = {"abs": lambda a: a.max(-a), "neg": operator.neg, "not": operator.invert}
    code.write(d, functions.get(name, lambda a: a.eq(0).to(type))(code.read(a, type)))


def _leading_zeros(code, value):
    return code.intrinsic("ctlz", value, code.constant("pred", 0)).to("u32")


@instruction(r"(popc|clz|brev)\.(b32|b64)")
def count_bits(code, name, type, d, a):
    a = code.read(a, type)
    if name == "brev":
        code.write(d, code.intrinsic("bitreverse", a))
    else:
        code.write(d, code.intrinsic("ctpop", a).to("u32") if name == "popc" else _leading_zeros(code, a))


@instruction(r"bfind(\.shiftamt)?\.([su](?:32|64))")
def find_bit(code, as_shift, type, d, a):
    a = code.read(a, type)
    a = (a < 0).select(~a, a)
    zeros = _leading_zeros(code, a)
    code.write(d, a.eq(0).select(-1, zeros if as_shift else zeros.like(a.bits - 1) - zeros))


def _shift(direction, value, amount):
    """An amount beyond the width acts as the width."""
    shifted = direction(value, amount.min(value.bits - 1).to(value.type))
    return shifted if value.is_signed and direction is operator.rshift else (amount < value.bits).select(shifted, 0)


@instruction(r"sh(l)\.(b16|b32|b64)")
@instruction(r"sh(r)\.([bsu](?:16|32|64))")
def shift(code, side, type, d, a, b):
    code.write(d, _shift(operator.lshift if side == "l" else operator.rshift, code.read(a, type), code.read(b, "u32")))


def _join(code, low, high):
    return code.read(low, "u32").to("u64") | code.read(high, "u32").to("u64") << 32


@instruction(r"shf\.([lr])\.(clamp|wrap)\.b32")
def funnel_shift(code, side, mode, d, a, b, c):
    amount = code.read(c, "u32")
    amount = (amount.min(32) if mode == "clamp" else amount & 31).to("u64")
    both = _join(code, a, b)
    code.write(d, (both << amount >> 32 if side == "l" else both >> amount).to("u32"))


@instruction(r"bfe\.([su](?:32|64))")
def extract_field(code, type, d, a, b, c):
    a, start, length = code.read(a, type), code.read(b, "u32") & 255, code.read(c, "u32") & 255
    above = _shift(operator.lshift, a.like(-1), length)
    field = _shift(operator.rshift, a, start) & ~above
    if a.is_signed:
        is_negative = _shift(operator.rshift, a, start + length - 1).to("pred") & length.ne(0)
        field |= is_negative.select(above, 0)
    code.write(d, field)


@instruction(r"bfi\.(b32|b64)")
def insert_field(code, type, f, a, b, c, d):
    a, start, length = code.read(a, type), code.read(c, "u32") & 255, code.read(d, "u32") & 255
    mask = _shift(operator.lshift, ~_shift(operator.lshift, a.like(-1), length), start)
    code.write(f, code.read(b, type) & ~mask | _shift(operator.lshift, a, start) & mask)


@instruction(rf"prmt\.b32(?:\.({'|'.join(_PERMUTATIONS)}))?")
def permute(code, mode, d, a, b, c):
    selectors = code.read(c, "u32").to("u64")
    if mode:
        table = sum(selector << 16 * index for index, selector in enumerate(_PERMUTATIONS[mode]))
        selectors = selectors.like(table) >> (selectors & 3) * 16
    both = _join(code, a, b)
    parts = []
    for index in range(4):
        selector = selectors >> 4 * index
        byte = (both >> (selector & 7) * 8).to("s8")
        copies_sign = (selector & 8).ne(0).select(byte.like(7), 0)
        parts.append((byte >> copies_sign).view("u8").to("u32") << 8 * index)
    code.write(d, functools.reduce(operator.or_, parts))


@instruction(r"lop3\.b32")
def logic_table(code, d, a, b, c, table):
    inputs, table = [code.read(each, "u32") for each in (a, b, c)], code.read(table, "u32").number
    expect(table is not None)
    result = code.constant("u32", 0)
    for row in range(8):
        if table >> row & 1:
            a, b, c = (value if row & bit else ~value for value, bit in zip(inputs, (4, 2, 1), strict=True))
            result = a & b & c | result
    code.write(d, result)


@instruction(r"dp4a\.([su])32\.([su])32")
def dot_product_of_four(code, a_sign, b_sign, d, a, b, c):
    def widen(operand, sign):
        packed = code.assign(f"bitcast {code.read(operand, 'u32')} to <4 x i8>")
        return code.assign(f"{'sext' if sign == 's' else 'zext'} <4 x i8> {packed} to <4 x i32>")

    products = code.assign(f"mul <4 x i32> {widen(a, a_sign)}, {widen(b, b_sign)}")
    code.declarations.add("declare i32 @llvm.vector.reduce.add.v4i32(<4 x i32>)")
    total = code.value("u32", f"call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> {products})")
    code.write(d, total + code.read(c, "u32"))


@instruction(r"dp2a\.(lo|hi)\.([su])32\.([su])32")
def dot_product_of_two(code, half, a_sign, b_sign, d, a, b, c):
    a, b, total = code.read(a, "u32"), code.read(b, "u32") >> (16 if half == "hi" else 0), code.read(c, "u32")
    for index in range(2):
        total += (a >> 16 * index).to(f"{a_sign}16").to("u32") * (b >> 8 * index).to(f"{b_sign}8").to("u32")
    code.write(d, total)


def write_comparison(code, result, logic, destinations, c):
    """Ends any `setp`: the second destination, after a bar, takes the opposite result."""
    expect((logic is None) == (c is None))
    other = c and code.read(c, "pred")
    for index, d in enumerate(destinations.split("|")):
        value = ~result if index else result
        code.write(d, _BINARY[logic](value, other) if logic else value)


@instruction(rf"setp\.(eq|ne|lt|le|gt|ge)(?:\.(and|or|xor))?\.{INTEGER}")
@instruction(r"setp\.(lo|ls|hi|hs)(?:\.(and|or|xor))?\.(u16|u32|u64)")
@instruction(r"setp\.(eq|ne)(?:\.(and|or|xor))?\.(b16|b32|b64)")
def compare(code, name, logic, type, d, a, b, c=None):
    method = _COMPARISONS[_UNSIGNED_COMPARISONS.get(name, name)]
    write_comparison(code, getattr(code.read(a, type), method)(code.read(b, type)), logic, d, c)


@instruction(r"selp\.([bsu](?:16|32|64)|f32|f64)")
def select(code, type, d, a, b, c):
    code.write(d, code.read(c, "pred").select(code.read(a, type), code.read(b, type)))


@instruction(r"mov\.(pred|[bsu](?:16|32|64)|f32|f64)")
def move(code, type, d, a):
    if "{" in d + a:
        parts = code.elements(d if "{" in d else a)
        expect(type[0] == "b" and len(parts) in (2, 4) and BITS[type] >= 8 * len(parts))
        bits = BITS[type] // len(parts)
        if "{" in d:
            whole = code.read(a, type)
            for index, part in enumerate(parts):
                code.write(part, (whole >> bits * index).to(f"b{bits}"))
        else:
            shifted = [code.read(part, f"b{bits}").to(type) << bits * index for index, part in enumerate(parts)]
            code.write(d, functools.reduce(operator.or_, shifted))
    elif code.width(a) == code.width(d) == BITS[type]:
        code.registers.copy(d, a, code.moved_as(a, code.moved_as(d, type)))
    else:
        code.write(d, code.read(a, type))

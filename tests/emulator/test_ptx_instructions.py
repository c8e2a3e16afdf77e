"""Each instruction that one thread runs by itself, against Python's integers, exact fractions and NumPy."""

import ctypes
import itertools
import math
import platform
from fractions import Fraction

import numpy as np
import pytest

from .ptx_support import launch, ptxas_accepts_the_kernels  # noqa: F401

FORMATS = {"f16": (11, 15), "bf16": (8, 127), "f32": (24, 127), "f64": (53, 1023)}  # digits, and the largest exponent
NAN = {"f16": 0x7FFF, "bf16": 0x7FFF, "f32": 0x7FFF_FFFF}


def width(type):
    return int(type.lstrip("bsuf"))


def decode(bits, type):
    if type not in FORMATS:
        bits %= 1 << width(type)
        return bits - (bits >> width(type) - 1 << width(type)) if type[0] == "s" else bits
    bits, size = (bits << 16, 4) if type == "bf16" else (bits, width(type) // 8)
    return float(np.array(bits, f"u{size}").view(f"f{size}"))


def encode(value, type, mode="rn"):
    """Rounds exactly, with fractions."""
    if type not in FORMATS:
        return int(value) % (1 << width(type))
    if value != value:
        return NAN.get(type)
    digits, top = FORMATS[type]
    is_negative, infinity = math.copysign(1, value) < 0, 2 * top + 1 << digits - 1
    sign, away = is_negative << width(type) - 1, mode == ("rm" if is_negative else "rp")
    if abs(value) in (0, math.inf):
        return sign | (infinity if value else 0)
    size = abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent = max(exponent - (size < Fraction(2) ** exponent), 1 - top)
    steps = (round if mode == "rn" else math.ceil if away else math.floor)(
        size / Fraction(2) ** (exponent - digits + 1)
    )
    return sign | min((exponent + top - 1 << digits - 1) + steps, infinity - (mode != "rn" and not away))


def edges(type):
    if type not in FORMATS:
        half = 1 << width(type) - 1
        values = [
            0,
            1,
            7,
            15,
            16,
            31,
            32,
            33,
            64,
            259,
            2049,
            65519,
            2**24 + 1,
            2**32 + 2**24 + 1,
            -1,
            -7,
            half - 1,
            half,
        ]
        return sorted({encode(value, type) for value in [*values, half + 1, 0x1234_5678_9ABC_DEF1]})
    values = [
        0.0,
        0.5,
        1,
        1.5,
        2.5,
        1 / 3,
        1 + 2**-8,
        1 + 2**-11 + 2**-40,
        300,
        65520,
        2**31,
        2**63,
        3.4e38,
        1e300,
        1e-7,
    ]
    positive = {1, *(encode(value, type) for value in [*values, 1e-40, math.inf])}
    return sorted({*positive, *(bits | 1 << width(type) - 1 for bits in positive), (1 << width(type)) - 2})


def check(cases, types, rows=None):
    """A case is a statement with the operands D, A, B, C and E, D's type, and a function that gives D's bits.

    All cases share a kernel, and run on every combination of edge values, or on a sample of them.
    """
    if rows is None:
        rows = list(itertools.product(*map(edges, types)))
        rows = rows[:: len(rows) // 1000 | 1]
    stems = {8: "%h", 16: "%h", 32: "%r", 64: "%d"}
    body = f"mad.wide.u32 %x0, %i, {8 * len(types)}, %x0; mad.wide.u32 %x1, %i, {8 * len(cases)}, %x1;\n"
    names = {
        name: f"{stems[width(type)]}{index + 1}" for index, (name, type) in enumerate(zip("ABCE", types, strict=False))
    }
    for index, (type, register) in enumerate(zip(types, names.values(), strict=True)):
        body += f"ld.global.b{width(type)} {register}, [%x0+{8 * index}];\n"
    for index, (statement, type, _) in enumerate(cases):
        names["D"] = stems[width(type)] + "0"
        body += (
            f"{statement.translate(str.maketrans(names))}; st.global.b{width(type)} [%x1+{8 * index}], {names['D']};\n"
        )
    arrays = np.array(rows, np.uint64), np.zeros((len(rows), len(cases)), np.uint64)
    results, optimized = (launch(body, *arrays, grid=(len(rows), 1, 1), optimized=each)[1] for each in (False, True))
    either_nan = np.isnan(results.view(np.float64)) & np.array([type == "f64" for _, type, _ in cases])
    assert ((results == optimized) | (either_nan & np.isnan(optimized.view(np.float64)))).all()
    for row, outputs in zip(rows, results.tolist(), strict=True):
        inputs = list(map(decode, row, types))
        for (statement, type, function), bits in zip(cases, outputs, strict=True):
            if (expected := function(*inputs)) is None:  # an f64's NaN, which may have any bits
                assert math.isnan(decode(bits, type)), (statement, inputs)
            else:
                assert bits == expected % (1 << width(type)), (statement, inputs)


def as_number(statement):
    return f"{statement}; selp.u32 D, 1, 0, %p0"


@pytest.mark.parametrize("type", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic_wraps_and_compares_by_its_type(type):
    bits, wide = width(type), f"{type[0]}{2 * width(type)}"
    nonzero = f"setp.eq.{type} %p0, B, 0; selp.{type} D, 1, B, %p0;"
    cases = [
        (f"add.{type} D, A, B", type, lambda a, b: a + b),
        (f"sub.{type} D, A, B", type, lambda a, b: a - b),
        (f"mul.lo.{type} D, A, B", type, lambda a, b: a * b),
        (f"mul.hi.{type} D, A, B", type, lambda a, b: a * b >> bits),
        (f"mad.lo.{type} D, A, B, -3", type, lambda a, b: a * b - 3),
        (f"mad.hi.{type} D, A, B, A", type, lambda a, b: (a * b >> bits) + a),
        (f"{nonzero} div.{type} D, A, D", type, lambda a, b: int(Fraction(a, b or 1))),
        (f"{nonzero} rem.{type} D, A, D", type, lambda a, b: a - int(Fraction(a, b or 1)) * (b or 1)),
        (f"min.{type} D, A, B", type, min),
        (f"max.{type} D, A, B", type, max),
        (f"and.b{bits} D, A, B; or.b{bits} D, D, 8; xor.b{bits} D, D, A", type, lambda a, b: (a & b | 8) ^ a),
        (f"not.b{bits} D, A", type, lambda a, b: ~a),
        (f"cnot.b{bits} D, A", type, lambda a, b: not a),
        (f"neg.s{bits} D, A", type, lambda a, b: -a),
        (f"abs.s{bits} D, A", type, lambda a, b: abs(decode(a, f"s{bits}"))),
    ]
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        cases.append((as_number(f"setp.{name}.{type} %p0, A, B"), "u32", getattr(int, f"__{name}__")))
    logic = f"setp.eq.{type} %p1, A, 1; setp.lt.or.{type} %p2|%p0, A, B, !%p1"
    cases.append((as_number(logic), "u32", lambda a, b: a >= b or a != 1))
    if bits < 64:
        cases.append((f"mul.wide.{type} D, A, B", wide, lambda a, b: a * b))
        cases.append((f"mad.wide.{type} D, A, B, -1", wide, lambda a, b: a * b - 1))
    check(cases, [type, type])


def field(a, start, length, bits, is_signed):
    start, length = start & 255, length & 255
    fill = is_signed and length and a >> min(start + length - 1, bits - 1) & 1
    return sum((a >> start + i & 1 if i < length and start + i < bits else fill) << i for i in range(bits))


@pytest.mark.parametrize("type", ["s32", "u32", "s64", "u64"])
def test_shifts_and_bit_fields_clamp_their_positions(type):
    bits, ones = width(type), (1 << width(type)) - 1
    cases = [
        (f"shl.b{bits} D, A, B", type, lambda a, b, c: a << min(b, bits)),
        (f"shr.{type} D, A, B", type, lambda a, b, c: a >> b),
        (f"shr.{type} D, A, 99", type, lambda a, b, c: a >> 99),
        (f"bfe.{type} D, A, B, C", type, lambda a, b, c: field(a, b, c, bits, type[0] == "s")),
        (f"bfe.{type} D, A, 4, 8", type, lambda a, b, c: field(a, 4, 8, bits, type[0] == "s")),
        (f"bfi.b{bits} D, A, -1, B, C", type, lambda a, b, c: ~((~a & (1 << (c & 255)) - 1) << (b & 255))),
        (f"popc.b{bits} D, A", "u32", lambda a, b, c: (a & ones).bit_count()),
        (f"clz.b{bits} D, A", "u32", lambda a, b, c: bits - (a & ones).bit_length()),
        (f"bfind.{type} D, A", "u32", lambda a, b, c: max(a, ~a).bit_length() - 1),
        (f"brev.b{bits} D, A", type, lambda a, b, c: int(f"{a & ones:0{bits}b}"[::-1], 2)),
    ]
    check(cases, [type, "u32", "u32"])


def pieces(word, type):
    return [decode(word >> start, type) for start in range(0, 32, width(type))]


def dot(left, right):
    return sum(x * y for x, y in zip(left, right, strict=False))


def permuted(a, b, selectors):
    chosen = [(pieces(a, "s8") + pieces(b, "s8"))[s & 7] >> (7 if s & 8 else 0) for s in selectors]
    return int.from_bytes(bytes(byte & 255 for byte in chosen), "little")


def test_byte_permutes_funnel_shifts_dot_products_and_carries():
    modes = {
        "f4e": lambda c, i: c + i,
        "b4e": lambda c, i: (c - i) % 8,
        "rc8": lambda c, i: c,
        "ecl": lambda c, i: max(c, i),
        "ecr": lambda c, i: min(c, i),
        "rc16": lambda c, i: c % 2 * 2 + i % 2,
    }
    cases = [
        ("prmt.b32 D, A, B, C", lambda a, b, c: permuted(a, b, [c >> 4 * i & 15 for i in range(4)])),
        ("prmt.b32 D, A, B, 0x7c91U", lambda a, b, c: permuted(a, b, [1, 9, 12, 7])),
        ("shf.l.wrap.b32 D, A, B, C", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        ("shf.r.clamp.b32 D, A, B, C", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        ("lop3.b32 D, A, B, C, 0x6a", lambda a, b, c: a & b ^ c),
        ("add.sat.s32 D, A, B", lambda a, b, c: max(min(decode(a, "s32") + decode(b, "s32"), 2**31 - 1), -(2**31))),
        ("dp4a.u32.s32 D, A, B, C", lambda a, b, c: c + dot(pieces(a, "u8"), pieces(b, "s8"))),
        ("dp4a.s32.u32 D, A, B, C", lambda a, b, c: c + dot(pieces(a, "s8"), pieces(b, "u8"))),
        ("dp2a.lo.s32.u32 D, A, B, C", lambda a, b, c: c + dot(pieces(a, "s16"), pieces(b, "u8"))),
        ("dp2a.hi.u32.s32 D, A, B, C", lambda a, b, c: c + dot(pieces(a, "u16"), pieces(b, "s8")[2:])),
        ("add.cc.u32 D, A, B; addc.cc.u32 D, C, 0; addc.u32 D, 5, 0", lambda a, b, c: 5 + ((a + b >> 32) + c >> 32)),
        ("sub.cc.u32 D, A, B; subc.u32 D, C, 1", lambda a, b, c: c - 1 - (a < b)),
        ("mad.lo.cc.u32 D, A, B, C; madc.hi.u32 D, A, B, 0", lambda a, b, c: a * b + c >> 32),
        ("{ .reg .b16 t; mov.b32 {t, %h1}, A; mov.b32 D, {%h1, t}; }  mov.b32 D, D", lambda a, b, c: a << 16 | a >> 16),
        ("mov.b64 %d1, {A, B}; mov.b64 {_, D}, %d1", lambda a, b, c: b),
        ("mov.b32 D, A; setp.hi.u32 %p0, B, C; @!%p0 mov.b32 D, C", lambda a, b, c: a if b > c else c),
    ]
    for mode, pick in modes.items():
        cases.append(
            (f"prmt.b32.{mode} D, A, B, C", lambda a, b, c, f=pick: permuted(a, b, [f(c & 3, i) for i in range(4)]))
        )
    rows = np.random.default_rng(0).integers(0, 2**32, (100, 3)).tolist()
    rows += itertools.product([0, 31, 32, 2**31, 2**32 - 1], repeat=3)
    check([(statement, "u32", function) for statement, function in cases], ["u32"] * 3, rows)


def extreme(choose, a, b):
    return choose([x for x in (a, b) if x == x] or [a], key=lambda x: (x, math.copysign(1, x)))


@pytest.mark.parametrize("type", ["f32", "f64"])
@np.errstate(all="ignore")
def test_float_arithmetic_is_ieee_with_the_gpus_nans(type):
    def fused(a, b):
        exact = math.isfinite(a) and math.isfinite(b) and Fraction(a) * Fraction(b) + Fraction(b)
        return exact if exact and abs(exact) < 2**1023 else a * b + b

    real = np.dtype(f"f{width(type) // 8}").type
    functions = {
        "add.rn.T D, A, B": lambda a, b: float(real(a) + real(b)),
        "sub.rn.T D, A, B": lambda a, b: float(real(a) - real(b)),
        "mul.rn.T D, A, B": lambda a, b: float(real(a) * real(b)),
        "div.rn.T D, A, B": lambda a, b: float(real(a) / real(b)),
        "fma.rn.T D, A, B, B": fused,
        "rcp.rn.T D, A": lambda a, b: float(1 / real(a)),
        "sqrt.rn.T D, A": lambda a, b: float(np.sqrt(real(a))),
        "neg.T D, A": lambda a, b: -a,
        "abs.T D, A": lambda a, b: abs(a),
        "min.T D, A, B": lambda a, b: extreme(min, a, b),
        "max.T D, A, B": lambda a, b: extreme(max, a, b),
        "min.T D, B, B; setp.nan.T %p0, B, B; @!%p0 copysign.T D, A, B": lambda a, b: math.copysign(b, a),
    }
    if type == "f32":
        functions["max.NaN.T D, A, B"] = lambda a, b: extreme(max, a, b) if a == a and b == b else math.nan
        functions["add.rn.T %r7, A, A; mov.b32 %r8, %r7; mov.b32 D, %r8"] = lambda a, b: a + a
    cases = [(text.replace("T", type), type, lambda a, b, f=f: encode(f(a, b), type)) for text, f in functions.items()]
    predicates = {
        "setp.lt.T %p0, A, B": lambda a, b: a < b,
        "setp.geu.T %p0, A, B": lambda a, b: not a < b,
        "setp.ne.T %p0, A, B": lambda a, b: a < b or a > b,
        "setp.neu.T %p0, A, B": lambda a, b: a != b,
        "setp.num.T %p0, A, B": lambda a, b: a == a and b == b,
        "testp.finite.T %p0, A": lambda a, b: math.isfinite(a),
        "testp.infinite.T %p0, A": lambda a, b: math.isinf(a),
        "testp.subnormal.T %p0, A": lambda a, b: 0 < abs(a) < float(np.finfo(real).tiny),
    }
    check(cases + [(as_number(text.replace("T", type)), "u32", f) for text, f in predicates.items()], [type, type])


def clamp(value, type):
    low = -(1 << width(type) - 1) if type[0] == "s" else 0
    return min(max(value, low), low + (1 << width(type)) - 1)


@pytest.mark.parametrize("source", ["s8", "u16", "s32", "u32", "s64", "u64"])
def test_conversions_from_integers_extend_saturate_and_round(source):
    cases = []
    for type in ("u8", "s16", "u32", "s32", "s64"):
        cases.append((f"cvt.{type}.{source} D, A", type, lambda a: a))
        if any(clamp(value, type) != value for value in (clamp(-(2**64), source), clamp(2**64, source))):
            cases.append((f"cvt.sat.{type}.{source} D, A", type, lambda a, type=type: clamp(a, type)))
    cases.append((f"cvt.s8.{source} D, A", "s32", lambda a: decode(a, "s8")))
    for type, mode in itertools.product(("f16", "f32", "f64"), ("rn", "rz", "rm", "rp")):
        cases.append((f"cvt.{mode}.{type}.{source} D, A", type, lambda a, t=type, m=mode: encode(a, t, m)))
    check(cases, [source])


@pytest.mark.parametrize("source", ["f16", "f32", "f64"])
def test_conversions_from_floats_round_once_and_saturate(source):
    def to_integer(a, type, rounding):
        if a != a:
            return 1 << width(type) - 1 if 64 in (width(type), width(source)) else 0
        return clamp(a if math.isinf(a) else rounding(a), type)

    def to_whole(a, rounding):
        return encode(math.copysign(rounding(a), a) if math.isfinite(a) else a, source)

    cases = [(f"cvt.sat.{source}.{source} D, A", source, lambda a: encode(min(a, 1) if a > 0 else 0, source))]
    for mode, rounding in {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}.items():
        cases.append((f"cvt.{mode}i.{source}.{source} D, A", source, lambda a, r=rounding: to_whole(a, r)))
        for type in ("s8", "u16", "s32", "u32", "s64"):
            cases.append((f"cvt.{mode}i.{type}.{source} D, A", type, lambda a, t=type, r=rounding: to_integer(a, t, r)))
        narrower = [type for type in ("f16", "f32") if width(type) < width(source)]
        for type in narrower + ["bf16"] * (source == "f32" and mode in ("rn", "rz")):
            cases.append((f"cvt.{mode}.{type}.{source} D, A", type, lambda a, t=type, m=mode: encode(a, t, m)))
    for type in ("f32", "f64"):
        if width(type) > width(source):
            cases.append((f"cvt.{type}.{source} D, A", type, lambda a, type=type: encode(a, type)))
    if source == "f32":
        cases.append(("cvt.rn.bf16x2.f32 D, A, 0f3f800000", "u32", lambda a: encode(a, "bf16") << 16 | 0x3F80))
    check(cases, [source])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it sets x86's control register")
def test_subnormal_numbers_survive_a_host_that_flushes_them():
    libc, saved = ctypes.CDLL(None), (ctypes.c_uint32 * 8)()
    body = "ld.global.b32 %r0, [%x0]; add.rn.f32 %r0, %r0, %r0; st.global.b32 [%x0], %r0;"
    libc.fegetenv(saved)
    libc.fesetenv((ctypes.c_uint32 * 8)(*saved[:7], saved[7] | 0x8040))
    try:
        (result,) = launch(body, np.array([3], np.uint32))
        on_host = (result.view(np.float32) * 2).view(np.uint32)
    finally:
        libc.fesetenv(saved)
    assert (result[0], on_host[0]) == (6, 0)

"""Every form of `cvt`. A directed rounding is the nearest value, moved by one step if that lies on the wrong side."""

from ..values import BITS
from .table import expect, instruction

_INTEGER = r"([su](?:8|16|32|64))"
_FLOAT = r"(f16|bf16|f32|f64)"
_TO_WHOLE_NUMBER = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def read_float(code, operand, type):
    """Reads a float to compute with. One of 16 bits comes as an f32."""
    return _widen(code, code.read(operand, type, sees_nan_bits=False))


def write_float(code, operand, value):
    if value.type == "f32" and code.width(operand) == 32:
        code.registers.write_result(operand, value)
    else:
        code.write(operand, value)


def saturate(value):
    """Clamps to [+0, 1]. A NaN gives +0."""
    return (value > 0).select(value.min(1), 0)


def _widen(code, value):
    if value.type == "f16":
        return code.value("f32", f"fpext half {code.assign(f'bitcast {value} to half')} to float")
    return (value.view("u16").to("u32") << 16).view("f32") if value.type == "bf16" else value


def _direct(nearest, is_above, is_below, mode):
    """`is_above` and `is_below` compare `nearest` with the exact value. The mode "odd" is for rounding twice."""
    bits = nearest.view(f"s{nearest.bits}")
    is_negative = bits < 0
    too_large, too_small = is_negative.select(is_below, is_above), is_negative.select(is_above, is_below)
    truncated = bits - too_large.to(bits.type)
    inexact = too_large | too_small
    if mode == "odd":
        return (truncated | inexact.to(bits.type)).view(nearest.type)
    if mode == "rz":
        return truncated.view(nearest.type)
    away = inexact & (is_negative if mode == "rm" else ~is_negative)
    return (truncated + away.to(bits.type)).view(nearest.type)


def narrow(code, value, type, mode):
    """Rounds an f32 or f64 to a narrower type."""
    if type == "f32":
        nearest = value.cast("fptrunc", type)
    else:
        value = narrow(code, value, "f32", "odd") if value.type == "f64" else value
        if type == "f16":
            nearest = code.value(type, f"bitcast half {code.assign(f'fptrunc {value} to half')} to i16")
        else:
            bits = value.view("u32")
            nearest = (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(type)
        nearest = value.is_nan().select(0x7FFF, nearest)
    if mode == "rn":
        return nearest
    back = nearest.cast("fpext", "f64") if type == "f32" else _widen(code, nearest)
    return _direct(nearest, back > value, back < value, mode)


def _clamp_to_integer(code, value, type):
    return code.call(type, f"llvm.fpto{type[0]}i.sat.i{BITS[type]}.{value.type}", value)


def _limits(type):
    bits = BITS[type]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if type[0] == "s" else (0, (1 << bits) - 1)


@instruction(rf"cvt(\.sat)?\.{_INTEGER}\.{_INTEGER}")
def integer_to_integer(code, saturates, type, source_type, d, a):
    value = code.read(a, source_type, may_be_wider=True)
    if saturates:
        (low, high), (source_low, source_high) = _limits(type), _limits(source_type)
        value = value.max(max(low, source_low)).min(min(high, source_high))
    code.write(d, value.to(type), may_be_wider=True)


@instruction(rf"cvt\.(r[nzmp]i)(?:\.sat)?\.{_INTEGER}\.{_FLOAT}")
def float_to_integer(code, mode, type, source_type, d, a):
    value = read_float(code, a, source_type)
    result = _clamp_to_integer(code, code.intrinsic(_TO_WHOLE_NUMBER[mode], value), type)
    if source_type == "f64" or result.bits == 64:  # Otherwise a NaN gives zero.
        result = value.is_nan().select(1 << result.bits - 1, result)
    code.write(d, result, may_be_wider=True)


@instruction(rf"cvt\.(r[nzmp])(\.sat)?\.{_FLOAT}\.{_INTEGER}")
def integer_to_float(code, mode, saturates, type, source_type, d, a):
    value = code.read(a, source_type, may_be_wider=True)
    wide_type, wide_mode = ("f32", "odd") if BITS[type] == 16 else (type, mode)
    result = value.cast(f"{source_type[0]}itofp", wide_type)
    if wide_mode != "rn":
        back = _clamp_to_integer(code, result, source_type)
        is_above = (back > value) | (result >= _limits(source_type)[1] + 1)
        result = _direct(result, is_above, back < value, wide_mode)
    result = saturate(result) if saturates else result
    code.write(d, result if type == wide_type else narrow(code, result, type, mode))


@instruction(rf"cvt(?:\.(r[nzmp]i?))?(\.sat)?\.{_FLOAT}\.{_FLOAT}")
def float_to_float(code, mode, saturates, type, source_type, d, a):
    if (mode, saturates, type, source_type) == (None, None, "f32", "bf16"):  # a shift, which keeps a NaN's bits
        code.write(d, _widen(code, code.read(a, source_type)))
        return
    value = read_float(code, a, source_type)
    if mode in _TO_WHOLE_NUMBER:
        expect(type == source_type)
        value, mode = code.intrinsic(_TO_WHOLE_NUMBER[mode], value), None
    else:
        expect(bool(mode) == (type != source_type and BITS[type] <= BITS[source_type]))
    value = saturate(value) if saturates else value
    if BITS[type] < value.bits:
        value = narrow(code, value, type, mode or "rn")
    elif BITS[type] > value.bits:
        value = value.cast("fpext", type)
    write_float(code, d, value)


@instruction(r"cvt\.(rn|rz)\.(f16|bf16)x2\.f32")
def floats_to_pair(code, mode, type, d, a, b):
    high, low = (narrow(code, read_float(code, each, "f32"), type, mode).view("u16").to("u32") for each in (a, b))
    code.write(d, high << 16 | low)

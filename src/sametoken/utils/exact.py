"""Functions whose results differ between maths libraries, computed alike everywhere."""

import decimal

_CONTEXT = decimal.Context(prec=25)


def power(base: float, exponent: float) -> float:
    return float(_CONTEXT.power(decimal.Decimal(base), decimal.Decimal(exponent)))


def exact_log(value: float) -> float:
    return float(_CONTEXT.ln(decimal.Decimal(value)))

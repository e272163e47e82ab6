"""Transcendental functions of float32 as polynomials, which work on whole vectors where libm would not.

Each is within a few units in the last place. Other types, and the rarer functions, call libm.
"""

import math
from collections.abc import Callable, Sequence

import torch

from reverie.compile.expressions import Expr, maximum, minimum, select

# Split so that a whole multiple of the first parts is exact (Cody and Waite 1980).
LN2_PARTS = (0.693359375, -2.12194440e-4)
HALF_PI_PARTS = (1.5703125, 4.837512969970703125e-4, 7.54978995489188216e-8)
LARGEST_REDUCED_ANGLE = 8192.0
# Adding it to a float below 2**22 leaves the nearest integer in the low bits.
ROUNDER = 1.5 * 2**23
MANTISSA_BITS = 23
SQRT_HALF_BITS = 0x3F3504F3


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """From the constant term up."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.apply("fmuladd", x, coefficient)
    return total


def _reduced(x: Expr, parts: Sequence[float]) -> tuple[Expr, Expr]:
    """The integer n and the remainder r of x = n * sum(parts) + r. Only n's low 22 bits count."""
    shifted = x.apply("fmuladd", 1 / sum(parts), ROUNDER)
    multiple = shifted - ROUNDER
    for part in parts:
        x = multiple.apply("fmuladd", -part, x)
    return shifted.bits_as(torch.int32), x


def _power_and_rest(x: Expr) -> tuple[Expr, Expr]:
    """2**n and e**r - 1, whose product with one more 2**n is e**x, for x from -87 to 88."""
    n, r = _reduced(x, LN2_PARTS)
    power = ((n + 127) << MANTISSA_BITS).bits_as(torch.float32)
    series = polynomial(r, [1 / math.factorial(k) for k in range(2, 8)])
    return power, (r * r).apply("fmuladd", series, r)


def exp(x: Expr) -> Expr:
    n, r = _reduced(minimum(maximum(x, -104.0), 89.0), LN2_PARTS)
    series = polynomial(r, [1 / math.factorial(k) for k in range(8)])
    # In two factors, so that the result overflows and underflows by itself.
    n = (n << 10) >> 10
    for exponent in (n >> 1, n - (n >> 1)):
        series = series * ((exponent + 127) << MANTISSA_BITS).bits_as(torch.float32)
    return series


def expm1(x: Expr) -> Expr:
    power, rest = _power_and_rest(maximum(x, -87.0))
    return select(x > 20, exp(x), power.apply("fmuladd", rest, power - 1))


def tanh(x: Expr) -> Expr:
    power, rest = _power_and_rest(minimum(abs(x), 10.0) * 2)
    grown = power.apply("fmuladd", rest, power - 1)
    return (grown / (grown + 2)).apply("copysign", x)


def sigmoid(x: Expr) -> Expr:
    """At the upper bound the result is denormal, and so flushed to 0."""
    power, rest = _power_and_rest(minimum(maximum(-x, -87.0), 88.0))
    return 1 / power.apply("fmuladd", rest, power + 1)


def log(x: Expr) -> Expr:
    """With x = m * 2**n and m near 1, log(m) is the series of 2 * atanh((m - 1) / (m + 1))."""
    bits = x.bits_as(torch.int32)
    n = (bits - SQRT_HALF_BITS) >> MANTISSA_BITS
    mantissa = (bits - (n << MANTISSA_BITS)).bits_as(torch.float32)
    z = (mantissa - 1) / (mantissa + 1)
    series = z * polynomial(z * z, [2 / k for k in range(1, 11, 2)])
    usual = n.to(torch.float32).apply("fmuladd", math.log(2), series)
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), usual, special)


def log1p(x: Expr) -> Expr:
    """The factor makes up for the rounding of 1 + x (Goldberg 1991)."""
    rounded = 1 + x
    return select(rounded.eq(1) | x.eq(math.inf), x, log(rounded) * (x / (rounded - 1)))


def _sine(x: Expr, name: str, quarter_turns: int) -> Expr:
    n, r = _reduced(x, HALF_PI_PARTS)
    n = n + quarter_turns
    odd = r * polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(5)])
    even = polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(6)])
    size = select((n & 1).ne(0), even, odd)
    usual = select((n & 2).ne(0), -size, size)
    return Expr("rarely", x.dtype, (abs(x) > LARGEST_REDUCED_ANGLE, x, usual), name)


POLYNOMIALS: dict[str, Callable[[Expr], Expr]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "sigmoid": sigmoid,
    "log": log,
    "log1p": log1p,
    "sin": lambda x: _sine(x, "sin", 0),
    "cos": lambda x: _sine(x, "cos", 1),
}
LIBM = {
    *POLYNOMIALS,
    *("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "log2", "log10", "pow", "fmod"),
}

"""bf16, the upper half of a float32, in integer arithmetic: for a processor without its instructions."""

import torch

from reverie.compile.expressions import Expr, select

# The vectors that AVX-512's own instructions take.
CONVERTED_LANES = (8, 16, 32, 64)
MULTIPLIED_LANES = (4, 8, 16)
NAN = 0x7FC0


def widened(value: Expr) -> Expr:
    return (value.bits_as(torch.int16).to(torch.int32) << 16).bits_as(torch.float32)


def rounded(value: Expr) -> Expr:
    """To the nearest, and from a tie to the even one."""
    bits = value.bits_as(torch.int32)
    upper = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    return select(value.ne(value), NAN, upper).to(torch.int16).bits_as(torch.bfloat16)


def with_pairs(first: Expr, second: Expr, total: Expr) -> Expr:
    """The upper halves come first, as in AVX-512's dot product."""
    words = [each.bits_as(torch.int32) for each in (first, second)]
    for halves in ([word & -0x10000 for word in words], [word << 16 for word in words]):
        left, right = (half.bits_as(torch.float32) for half in halves)
        total = left.apply("fmuladd", right, total)
    return total

"""The rules for random numbers. They use PyTorch's own generators, and use them as its CPU kernels do.

So compiled code draws what eager code would, and a generator's state in a checkpoint serves both.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from reverie.compile.blocks import Block
from reverie.compile.elementwise import Unsupported
from reverie.compile.expressions import Expr, argument, select
from reverie.compile.kernels import Draw, View

# From this many on, PyTorch draws normals in blocks of this size.
NORMAL_BLOCK = 16
# From this range on, it takes two words for an integer.
WIDE_RANGE = 2**28
# The layout that runtime.ll knows.
STATE_BYTES = 5056


def _drawn(block: Block, routine: str, generator: Any, count: int, dtype: torch.dtype) -> View:
    if len(torch.default_generator.get_state()) != STATE_BYTES:
        raise Unsupported
    view = block.empty((count,), dtype)
    block.append(Draw(routine, generator or torch.default_generator, view))
    return view


def _in_memory_order(out: View) -> View:
    expected = 1
    for stride, extent in sorted(zip(out.strides, out.shape, strict=True)):
        if extent > 1 and stride != expected:
            raise Unsupported
        expected *= extent
    return out.laid_out((out.size,), (1,))


def _bits(block: Block, generator: Any, count: int, is_wide: bool) -> Expr:
    words = _drawn(block, "words", generator, count * (1 + is_wide), torch.int32)
    if not is_wide:
        return block.load(words)
    high, low = (block.load(words.laid_out((count,), (2,), shift)).to(torch.int64) for shift in (0, 1))
    return (high << 32) | (low & 0xFFFFFFFF)


def _unit(bits: Expr, dtype: torch.dtype) -> Expr:
    digits = 24 if dtype == torch.float32 else 53
    return (bits & (2**digits - 1)).to(dtype) * 2.0**-digits


def uniform(block: Block, out: View, generator: Any = None, **given: Any) -> None:
    out = _in_memory_order(out)
    low, high = (argument(given.get(name, usual), out.dtype) for name, usual in (("from", 0), ("to", 1)))
    value = _unit(_bits(block, generator, out.size, out.dtype == torch.float64), out.dtype)
    if "from" in given:
        value = value.apply("fmuladd", high - low, low)
        value = select(value.eq(high), low, value)
    block.store(out, value)


def normal(
    block: Block, out: View, mean: float = 0, std: float = 1, generator: Any = None, **given: Any
) -> None:
    """Box and Muller 1958. A block has eight radii and then eight angles; a ragged end is drawn anew."""
    flat = _in_memory_order(out)
    if out.size < NORMAL_BLOCK or not _is_row_major(out):
        values = block.load(_drawn(block, "normals", generator, out.size, torch.float64))
        block.store(flat, values * argument(std, torch.float64) + argument(mean, torch.float64))
        return
    if out.dtype != torch.float32:
        raise Unsupported
    blocks, rest = divmod(out.size, NORMAL_BLOCK)
    words = _drawn(block, "words", generator, out.size + (NORMAL_BLOCK if rest else 0), torch.int32)
    half = NORMAL_BLOCK // 2
    stretches = [(blocks, 0, 0), (1, out.size, out.size - NORMAL_BLOCK)]
    for count, source, target in stretches[: 1 + bool(rest)]:
        layout = ((count, half), (NORMAL_BLOCK, 1))
        first, second = (
            _unit(block.load(words.laid_out(*layout, source + at)), out.dtype) for at in (0, half)
        )
        radius = block.temporary(layout[0], ((1 - first).apply("log") * -2).apply("sqrt"))
        angle = block.temporary(layout[0], second * (2 * math.pi))
        for name, at in (("cos", 0), ("sin", half)):
            value = block.load(radius) * block.load(angle).apply(name)
            scaled = value.apply("fmuladd", argument(std, out.dtype), argument(mean, out.dtype))
            block.store(flat.laid_out(*layout, target + at), scaled)


def _is_row_major(view: View) -> bool:
    strides = [stride for extent, stride in zip(view.shape, view.strides, strict=True) if extent > 1]
    return strides == sorted(strides, reverse=True)


def randint(block: Block, out: View, high: int, low: int = 0, generator: Any = None, **given: Any) -> None:
    span = high - low
    if span >= 2**63:
        raise Unsupported
    bits = _bits(block, generator, out.size, span >= WIDE_RANGE).to(torch.int64)
    unsigned = bits if span >= WIDE_RANGE else bits & 0xFFFFFFFF
    block.store(_in_memory_order(out), unsigned.apply("unsigned rem", span) + low)


def randperm(block: Block, out: View, n: int, generator: Any = None, **given: Any) -> None:
    block.store(out, block.load(_drawn(block, "permutation", generator, n, torch.int64)))


RULES: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform_"), uniform),
    **dict.fromkeys(("randn", "randn_like", "normal_"), normal),
    "randint": randint,
    "randperm": randperm,
}

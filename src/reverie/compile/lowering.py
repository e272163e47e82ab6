"""Turns recorded operators into kernels. One that has no rule here stays an `Operation`, for PyTorch."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any

import torch

from reverie.compile import convolutions, indexing, sampling
from reverie.compile.blocks import TYPES, Block
from reverie.compile.elementwise import CONDITIONS, FORMULAS, STATIC, Unsupported
from reverie.compile.expressions import Expr, argument, computed_in, constant
from reverie.compile.kernels import Instruction, Kernel, Operation, View, memory_order, replaced, views_in
from reverie.compile.multiplying import matrix_product

# Images have this many axes or more, and their channels may lie last.
LEAST_AXES_TO_REORDER = 4
# They depend on the type's own bits or limits.
NOT_IN_BF16 = ("nan_to_num", "nan_to_num_", "_fused_adamw_", *sampling.RULES)


def lower(tape: Sequence[Instruction]) -> list[Instruction]:
    block = Block()
    for instruction in tape:
        before = len(block.instructions)
        try:
            if not isinstance(instruction, Operation):
                raise Unsupported
            _lower_operation(block, instruction)
        except Unsupported:
            del block.instructions[before:]
            block.append(instruction)
    return block.instructions


def is_lowered(operator: Any) -> bool:
    return _rule_of(operator) is not None


def _lower_operation(block: Block, operation: Operation) -> None:
    rule = _rule_of(operation.operator)
    views = views_in([operation.args, operation.kwargs, operation.result])
    if rule is None or any(view.dtype not in TYPES for view in views):
        raise Unsupported
    if (
        any(view.dtype == torch.bfloat16 for view in views)
        and operation.operator.overloadpacket.__name__ in NOT_IN_BF16
    ):
        raise Unsupported
    if isinstance(operation.result, View) and not operation.result.size:
        return
    if rule is not concatenate and not all(view.size for view in views):
        raise Unsupported
    named = dict(zip(_parameters_of(operation.operator), operation.args, strict=False))
    rule(block, operation.result, **named, **operation.kwargs)


@cache
def _rule_of(operator: Any) -> Callable[..., None] | None:
    if operator.namespace != "aten" or any(parameter.is_out for parameter in operator._schema.arguments):
        return None
    name = operator.overloadpacket.__name__
    formula = FORMULAS.get(name.removesuffix("_"))
    return RULES.get(name) if formula is None else partial(elementwise, formula)


@cache
def _parameters_of(operator: Any) -> list[str]:
    return [parameter.name for parameter in operator._schema.arguments]


def _in_memory_order(like: View, *values: Any) -> list[Any]:
    """The views among `values`, with their axes as those of `like` lie in memory: a kernel's order."""
    if len(like.shape) < LEAST_AXES_TO_REORDER:
        return list(values)
    order = memory_order(like)
    return [
        each.expand(like.shape).permute(order) if isinstance(each, View) and each.shape else each
        for each in values
    ]


def elementwise(formula: Callable[..., Expr], block: Block, out: View, **operands: Any) -> None:
    out, *values = _in_memory_order(out, out, *operands.values())
    operands = dict(zip(operands, values, strict=True))
    numbers = {
        name: value
        for name, value in operands.items()
        if value is not None and name not in STATIC and name not in CONDITIONS
    }
    # A mask's fill value is cast, where every other operand is promoted.
    dtype = out.dtype if "mask" in operands else _common_type(list(numbers.values()))
    if out.dtype.is_floating_point and not dtype.is_floating_point:
        dtype = out.dtype
    if dtype == torch.bool and out.dtype != torch.bool:
        dtype = out.dtype
    for name, value in operands.items():
        if name in CONDITIONS:
            operands[name] = block.load(value, out.shape).to(torch.bool)
        elif name in numbers:
            operands[name] = block.operand(value, out.shape, dtype)
            # As in PyTorch, only a single number in arithmetic keeps more digits than the common type has.
            if dtype == torch.bfloat16 and (out.dtype == torch.bool or getattr(value, "shape", ())):
                operands[name] = _through_bf16(operands[name])
    result = formula(**operands)
    if _kind(result.dtype) > _kind(out.dtype):
        raise ValueError(f"a {result.dtype} cannot be written to a {out.dtype} in place")
    block.store(out, result)


def _through_bf16(value: Expr) -> Expr:
    rounded = value.to(torch.bfloat16)
    return value if rounded in value.args else rounded.to(value.dtype)


def _common_type(operands: Sequence[Any]) -> torch.dtype:
    """PyTorch's promotion: numbers yield to tensors, and those without axes to the others, within a kind."""
    ranked: tuple[list[torch.dtype], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, View):
            ranked[0 if operand.shape else 1].append(operand.dtype)
        else:
            ranked[2].append({bool: torch.bool, int: torch.int64, float: torch.float32}[type(operand)])
    common, *others = (reduce(torch.promote_types, dtypes) for dtypes in ranked if dtypes)
    for dtype in others:
        if _kind(dtype) > _kind(common):
            common = dtype
    return common


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def copy(block: Block, out: View, self: View, src: View | None = None, **layout: Any) -> None:
    out, source = _in_memory_order(out, out, self if src is None else src)
    block.store(out, block.load(source, out.shape))


def fill(block: Block, out: View, default: float | None = None, **given: Any) -> None:
    value = next((given[name] for name in ("value", "fill_value", "s") if name in given), default)
    (out,) = _in_memory_order(out, out)
    block.store(out, block.operand(value, out.shape, out.dtype))


def leave_empty(block: Block, out: View, **given: Any) -> None:
    """Its values are undefined."""


def arange(block: Block, out: View, start: float = 0, step: float = 1, **given: Any) -> None:
    is_whole = isinstance(start, int) and isinstance(step, int)
    position = block.position(out.shape, (1,)).to(torch.int64 if is_whole else torch.float64)
    block.store(out, position * step + start)


def concatenate(block: Block, out: View, tensors: Sequence[View], dim: int = 0) -> None:
    axis = dim % len(out.shape)
    start = 0
    for part in tensors:
        if part.size:
            block.store(out.narrow(axis, start, part.shape[axis]), block.load(part))
            start += part.shape[axis]


def flip(block: Block, out: View, self: View, dims: Sequence[int]) -> None:
    for axis in (dim % len(self.shape) for dim in dims if self.shape):
        stride = self.strides[axis]
        self = self.laid_out(
            self.shape, replaced(self.strides, axis, -stride), (self.shape[axis] - 1) * stride
        )
    block.store(out, block.load(self))


def reduction(fold: str, block: Block, out: View, self: View, dim: Any = None, **given: Any) -> None:
    dims = [dim] if isinstance(dim, int) else dim or range(len(self.shape))
    if dim == [] and fold in ("any", "all"):
        raise Unsupported
    axes = sorted(each % len(self.shape) for each in dims if self.shape)
    if len(out.shape) < len(self.shape):
        out = reduce(View.unsqueeze, axes, out)
    if fold in ("any", "all"):
        if out.dtype != torch.bool:
            raise Unsupported
        fold = "max" if fold == "any" else "min"
    if len(self.shape) >= LEAST_AXES_TO_REORDER:
        out, self = out.permute(memory_order(self)), self.permute(memory_order(self))
    block.reduce(out, fold, [self], lambda value: value.to(out.dtype).to(computed_in(out.dtype)))


def scan(fold: str, block: Block, out: View, self: View, dim: int, dtype: Any = None) -> None:
    # As PyTorch does, since each sum inherits the rounding of all before it.
    wide = torch.float64 if out.dtype.is_floating_point else out.dtype
    block.scan(out, fold, block.load(self).to(out.dtype).to(wide), dim % max(len(out.shape), 1))


def adamw(block: Block, out: None, **given: Any) -> None:
    """`torch._fused_adamw_`, which is Algorithm 2 of Loshchilov and Hutter 2019."""
    if given["amsgrad"] or given["maximize"] or given.get("grad_scale") or given.get("found_inf"):
        raise Unsupported
    beta1, beta2, decay = given["beta1"], given["beta2"], given["weight_decay"]

    @cache
    def factors(count: View) -> list[View]:
        steps, lr = (block.operand(each, (), torch.float64) for each in (count, given["lr"]))
        first, second = (1 - argument(beta, torch.float64).apply("pow", steps) for beta in (beta1, beta2))
        kept = 1 - lr * argument(decay, torch.float64)
        return [block.temporary((), value) for value in (lr / first, 1 / second.apply("sqrt"), kept)]

    tensors = [given[name] for name in ("self", "grads", "exp_avgs", "exp_avg_sqs")]
    for *views, count in zip(*tensors, given["state_steps"], strict=True):
        views = _in_memory_order(views[0], *views)
        shape, dtype = views[0].shape, views[0].dtype
        step, correction, kept = (block.load(each, shape).to(dtype) for each in factors(count))
        weight, gradient, mean, square = map(block.load, views)
        mean = FORMULAS["lerp"](mean, gradient, constant(1 - beta1, dtype))
        square = (gradient * (1 - beta2)).apply("fmuladd", gradient, square * beta2)
        spread = square.apply("sqrt").apply("fmuladd", correction, argument(given["eps"], dtype))
        weight = (weight * kept if decay else weight) - step * mean / spread
        changed = zip((views[0], *views[2:]), (weight, mean, square), strict=True)
        block.append(Kernel(views[0].size, [block.plain_store(*pair) for pair in changed]))


RULES: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("clone", "_to_copy", "copy_"), copy),
    **dict.fromkeys(("fill_", "fill", "full", "full_like", "new_full", "scalar_tensor"), fill),
    **dict.fromkeys(("zero_", "zeros", "zeros_like", "new_zeros"), partial(fill, default=0)),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(fill, default=1)),
    **dict.fromkeys(("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"), leave_empty),
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), matrix_product),
    "arange": arange,
    "cat": concatenate,
    "flip": flip,
    "sum": partial(reduction, "add"),
    "prod": partial(reduction, "mul"),
    "amax": partial(reduction, "max"),
    "amin": partial(reduction, "min"),
    "any": partial(reduction, "any"),
    "all": partial(reduction, "all"),
    "cumsum": partial(scan, "add"),
    "cumprod": partial(scan, "mul"),
    "_fused_adamw_": adamw,
    **convolutions.RULES,
    **indexing.RULES,
    **sampling.RULES,
}

"""The value of one element, as a graph of arithmetic on other elements."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

Operand: TypeAlias = "Expr | bool | int | float"
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _binary(op: str, reflected: bool = False) -> Callable[["Expr", Operand], "Expr"]:
    def method(self: "Expr", other: Operand) -> "Expr":
        return self.like(other).apply(op, self) if reflected else self.apply(op, other)

    return method


class Expr:
    """Its leaves are a `const` in the code, a `scalar` that is passed in, a `load` and a `position`.

    The operands of arithmetic have one type, which a Python number takes on.
    """

    __slots__ = ("args", "detail", "dtype", "op")

    def __init__(
        self, op: str, dtype: torch.dtype, args: tuple["Expr", ...] = (), detail: Any = None
    ) -> None:
        self.op = op
        self.dtype = dtype
        self.args = args
        self.detail = detail

    def like(self, value: Operand) -> "Expr":
        return value if isinstance(value, Expr) else constant(value, self.dtype)

    def apply(self, op: str, *others: Operand) -> "Expr":
        dtype = torch.bool if op in COMPARISONS else self.dtype
        return Expr(op, dtype, (self, *map(self.like, others)))

    def to(self, dtype: torch.dtype) -> "Expr":
        if (
            dtype == torch.bfloat16
            and self.op == "cast"
            and self.args[0].dtype == dtype
            and self.dtype.is_floating_point
        ):
            return self.args[0]
        return self if dtype == self.dtype else Expr("cast", dtype, (self,))

    def bits_as(self, dtype: torch.dtype) -> "Expr":
        return Expr("bitcast", dtype, (self,))

    def __neg__(self) -> "Expr":
        return self.apply("neg") if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> "Expr":
        return self.apply("fabs") if self.dtype.is_floating_point else select(self < 0, -self, self)

    def __invert__(self) -> "Expr":
        return self ^ -1

    __add__ = _binary("add")
    __radd__ = _binary("add", reflected=True)
    __sub__ = _binary("sub")
    __rsub__ = _binary("sub", reflected=True)
    __mul__ = _binary("mul")
    __rmul__ = _binary("mul", reflected=True)
    __truediv__ = _binary("div")
    __rtruediv__ = _binary("div", reflected=True)
    __and__ = _binary("and")
    __or__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("shr")
    __lt__ = _binary("lt")
    __le__ = _binary("le")
    __gt__ = _binary("gt")
    __ge__ = _binary("ge")
    # Not == and !=, so that an expression can be a key.
    eq = _binary("eq")
    ne = _binary("ne")


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """bf16 is only stored. Arithmetic on it is in float32, as PyTorch's is."""
    return torch.float32 if dtype == torch.bfloat16 else dtype


def constant(value: bool | int | float, dtype: torch.dtype) -> Expr:
    kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
    return Expr("const", dtype, detail=kind(value))


def argument(value: bool | int | float, dtype: torch.dtype) -> Expr:
    """A float stays out of the code, so that runs with other hyperparameters share their kernels."""
    if dtype.is_floating_point and value not in (0, 1):
        return Expr("scalar", dtype, detail=float(value))
    return constant(value, dtype)


def select(condition: Expr, chosen: Operand, otherwise: Operand) -> Expr:
    typed: Any = chosen if isinstance(chosen, Expr) else otherwise
    return Expr("select", typed.dtype, (condition, typed.like(chosen), typed.like(otherwise)))


def checked(value: Expr, is_wrong: Expr, fault: str) -> Expr:
    """`value`, in a kernel that stops with this fault before it would use a wrong one."""
    return Expr("checked", value.dtype, (value, is_wrong), fault)


def maximum(a: Expr, b: Operand) -> Expr:
    """NaN wins, as in PyTorch."""
    return _extreme("lt", a, a.like(b))


def minimum(a: Expr, b: Operand) -> Expr:
    return _extreme("gt", a, a.like(b))


def _extreme(loses: str, a: Expr, b: Expr) -> Expr:
    takes_b = a.apply(loses, b)
    is_a_number = b.op in ("const", "scalar") and b.detail == b.detail
    if b.dtype.is_floating_point and not is_a_number:
        takes_b = takes_b | b.ne(b)
    return select(takes_b, b, a)


def walk(roots: list[Expr]) -> list[Expr]:
    """Every node once, each after its operands."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        for operand in node.args:
            if operand not in seen:
                visit(operand)
        seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)

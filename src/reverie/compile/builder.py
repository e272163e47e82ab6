"""Writes one function of LLVM IR: its loops, its memory accesses, and its expressions on vectors."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from reverie.compile import bf16
from reverie.compile.blocks import TYPES
from reverie.compile.expressions import COMPARISONS, Expr
from reverie.compile.functions import LIBM, POLYNOMIALS

Index = int | str
FAULTS = ("index", "division")
"""A kernel returns 0, or the number of its fault from 1 on."""
INTRINSICS = ("fabs", "sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fmuladd")
FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
BOOL_OPS = {"add": "or", "mul": "and"}
SIGNED_OPS = {"div": "sdiv", "rem": "srem", "shr": "ashr", "unsigned rem": "urem"}
UNSIGNED_OPS = {"div": "udiv", "rem": "urem", "shr": "lshr"}


class Value(NamedTuple):
    """With one lane it is a scalar, which stands for the same number in every lane."""

    name: str
    dtype: torch.dtype
    lanes: int = 1

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def as_leaf(self) -> Expr:
        return Expr("value", self.dtype, (), self)


def type_of(dtype: torch.dtype, lanes: int) -> str:
    return TYPES[dtype] if lanes == 1 else f"<{lanes} x {TYPES[dtype]}>"


def literal(number: float, dtype: torch.dtype) -> Value:
    if dtype == torch.bool:
        return Value("true" if number else "false", dtype)
    if not dtype.is_floating_point:
        half = 2 ** (8 * dtype.itemsize - 1)
        return Value(str((int(number) + half) % (2 * half) - half), dtype)
    with np.errstate(over="ignore"):
        exact = float(np.float32(number)) if dtype == torch.float32 else float(number)
    return Value(f"0x{struct.pack('>d', exact).hex()}", dtype)


class Builder:
    def __init__(self, has_bf16: bool = False) -> None:
        self.has_bf16 = has_bf16
        self.lines = ["entry:"]
        self.declarations: set[str] = set()
        self._block = "entry"
        self._count = 0

    def text(self, name: str) -> str:
        """The function takes a table of addresses and scalars, and the range of its jobs."""
        exits = [f"{fault}:\nret i32 {number}" for number, fault in enumerate(FAULTS, 1)]
        head = f"define i32 @{name}(ptr %table, i64 %first, i64 %end) #0 {{"
        return "\n".join([head, *self.lines, "ret i32 0", *exits, "}"])

    def emit(self, instruction: str) -> str:
        name = f"%{self._fresh()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _enter(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    def loop(
        self,
        start: Index,
        stop: Index,
        step: int,
        body: Callable[[Index, list[Value]], list[Value] | None],
        carried: Sequence[Value] = (),
    ) -> list[Value]:
        """`body` takes the index and the carried values, and returns their next ones."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
            return (body(start, list(carried)) or []) if stop > start else list(carried)
        before, head, after, index = self._block, self._fresh(), self._fresh(), f"%{self._fresh()}"
        self.lines.append(f"br label %{head}")
        self._enter(head)
        top = len(self.lines)
        current = [value._replace(name=f"%{self._fresh()}") for value in carried]
        following = body(index, current) or []
        next_index = self.emit(f"add nuw nsw i64 {index}, {step}")
        phis = [f"{index} = phi i64 [{start}, %{before}], [{next_index}, %{self._block}]"]
        for first, now, then in zip(carried, current, following, strict=True):
            phis.append(
                f"{now.name} = phi {now.type} [{first.name}, %{before}], [{then.name}, %{self._block}]"
            )
        self.lines[top:top] = phis
        self.lines.append(
            f"br i1 {self.emit(f'icmp ult i64 {next_index}, {stop}')}, label %{head}, label %{after}"
        )
        self._enter(after)
        return following

    def share_of(self, rounds: int, jobs: int, step: int = 1) -> tuple[str, str]:
        """The bounds of a loop for this call's jobs. There are no more jobs than rounds."""
        first, end = (
            self.emit(f"udiv i64 {self.offset([job], [rounds])}, {jobs}") for job in ("%first", "%end")
        )
        return str(self.offset([first], [step])), str(self.offset([end], [step]))

    def branch(self, condition: str, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        yes, no, after = self._fresh(), self._fresh(), self._fresh()
        self.lines.append(f"br i1 {condition}, label %{yes}, label %{no}")
        for block, body in ((yes, then), (no, otherwise)):
            self._enter(block)
            body()
            self.lines.append(f"br label %{after}")
        self._enter(after)

    def offset(self, indices: Sequence[Index], strides: Sequence[int]) -> Index:
        pairs = list(zip(indices, strides, strict=True))
        total: Index = sum(index * stride for index, stride in pairs if isinstance(index, int))
        for index, stride in pairs:
            if isinstance(index, str) and stride:
                term = index if stride == 1 else self.emit(f"mul nsw i64 {index}, {stride}")
                total = term if total == 0 else self.emit(f"add nsw i64 {total}, {term}")
        return total

    def shifted(self, pointer: str, dtype: torch.dtype, elements: Index) -> str:
        if elements == 0:
            return pointer
        return self.emit(f"getelementptr {TYPES[_in_memory(dtype)]}, ptr {pointer}, i64 {elements}")

    def load(self, pointer: str, dtype: torch.dtype, lanes: int = 1, stride: int = 1) -> Value:
        if stride == 0:
            lanes = 1
        if lanes > 1 and stride != 1:
            return self.joined(
                [self.load(self.shifted(pointer, dtype, k * stride), dtype) for k in range(lanes)]
            )
        stored = _in_memory(dtype)
        name = self.emit(f"load {type_of(stored, lanes)}, ptr {pointer}, align {dtype.itemsize}")
        return self.cast(Value(name, stored, lanes), dtype)

    def store(self, pointer: str, value: Value, lanes: int = 1, stride: int = 1) -> None:
        value = self.cast(value, _in_memory(value.dtype))
        if lanes == 1 or stride == 1:
            self.lines.append(
                f"store {self.splat(value, lanes)}, ptr {pointer}, align {value.dtype.itemsize}"
            )
            return
        for lane in range(lanes):
            self.store(self.shifted(pointer, value.dtype, lane * stride), self.lane(value, lane))

    def lane(self, value: Value, lane: int) -> Value:
        return (
            value
            if value.lanes == 1
            else Value(self.emit(f"extractelement {value}, i32 {lane}"), value.dtype)
        )

    def joined(self, scalars: Sequence[Value]) -> Value:
        if len(scalars) == 1:
            return scalars[0]
        vector = Value("poison", scalars[0].dtype, len(scalars))
        for lane, scalar in enumerate(scalars):
            vector = vector._replace(name=self.emit(f"insertelement {vector}, {scalar}, i32 {lane}"))
        return vector

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        if len(lanes) == 1:
            return self.lane(first, lanes[0])
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return Value(self.emit(f"shufflevector {first}, {second}, {mask}"), first.dtype, len(lanes))

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes:
            return value
        if not value.name.startswith("%"):
            return Value(f"<{', '.join([str(value)] * lanes)}>", value.dtype, lanes)
        empty = Value("poison", value.dtype, lanes)
        seed = empty._replace(name=self.emit(f"insertelement {empty}, {value}, i32 0"))
        return empty._replace(
            name=self.emit(f"shufflevector {seed}, {empty}, <{lanes} x i32> zeroinitializer")
        )

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        source = value.dtype
        if source != dtype and torch.bfloat16 in (source, dtype):
            return self._cast_bf16(value, dtype)
        if TYPES[source] == TYPES[dtype]:
            return value._replace(dtype=dtype)
        if dtype == torch.bool:
            return self.apply("ne", dtype, [value, literal(0, source)])
        is_signed = source != torch.bool and source.is_signed
        grows = source == torch.bool or dtype.itemsize > source.itemsize
        if source.is_floating_point and dtype.is_floating_point:
            op = "fpext" if grows else "fptrunc"
        elif source.is_floating_point:
            whole = Value("", dtype if dtype.itemsize >= 4 else torch.int32, value.lanes)
            # Without `freeze`, LLVM may assume that an index made from NaN passes its check.
            loose = self.emit(f"fptosi {value} to {whole.type}")
            return self.cast(whole._replace(name=self.emit(f"freeze {whole.type} {loose}")), dtype)
        elif dtype.is_floating_point:
            op = "sitofp" if is_signed else "uitofp"
        else:
            op = ("sext" if is_signed else "zext") if grows else "trunc"
        return Value(self.emit(f"{op} {value} to {type_of(dtype, value.lanes)}"), dtype, value.lanes)

    def _cast_bf16(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == torch.bfloat16:
            return self.cast(self.evaluate(bf16.widened(value.as_leaf), {}), dtype)
        value = self.cast(value, torch.float32)
        if not self.has_bf16 or value.lanes not in bf16.CONVERTED_LANES:
            return self.evaluate(bf16.rounded(value.as_leaf), {})
        narrow = f"<{value.lanes} x bfloat>"
        rounded = self.emit(f"fptrunc {value} to {narrow}")
        return Value(
            self.emit(f"bitcast {narrow} {rounded} to {type_of(dtype, value.lanes)}"), dtype, value.lanes
        )

    def add_pairs(self, first: Value, second: Value, total: Value) -> Value:
        """`total` plus the products of two words' halves."""
        lanes = total.lanes
        if not self.has_bf16 or lanes not in bf16.MULTIPLIED_LANES:
            return self.evaluate(bf16.with_pairs(first.as_leaf, second.as_leaf, total.as_leaf), {})
        pairs = f"<{2 * lanes} x bfloat>"
        halves = [self.emit(f"bitcast {self.splat(each, lanes)} to {pairs}") for each in (second, first)]
        function = f"{total.type} @llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}"
        self.declarations.add(f"declare {function}({total.type}, {pairs}, {pairs})")
        return total._replace(
            name=self.emit(f"call {function}({total}, {pairs} {halves[0]}, {pairs} {halves[1]})")
        )

    def evaluate(
        self, node: Expr, known: dict[Expr, Value], leaf: Callable[..., Value] | None = None
    ) -> Value:
        """`leaf` gives the values that depend on the point, from their node and its operands."""
        if node not in known:
            operands = [self.evaluate(operand, known, leaf) for operand in node.args]
            if leaf is not None and node.op in ("load", "position", "scalar", "product"):
                known[node] = leaf(node, *operands)
            else:
                known[node] = self._compute(node, operands)
        return known[node]

    def _compute(self, node: Expr, operands: list[Value]) -> Value:
        match node.op:
            case "value":
                return node.detail
            case "const":
                return literal(node.detail, node.dtype)
            case "same":
                return operands[0]
            case "cast":
                return self.cast(operands[0], node.dtype)
            case "checked":
                after = self._fresh()
                self.lines.append(f"br i1 {self._any(operands[1])}, label %{node.detail}, label %{after}")
                self._enter(after)
                return operands[0]
            case "rarely":
                return self._rarely(node.detail, *operands)
            case name if name in POLYNOMIALS and node.dtype == torch.float32:
                return self.evaluate(POLYNOMIALS[name](operands[0].as_leaf), {})
            case "sigmoid":
                return self.evaluate(1 / (1 + (-operands[0].as_leaf).apply("exp")), {})
            case name if name in LIBM:
                return self._call_libm(name, operands)
        return self.apply(node.op, node.dtype, operands)

    def apply(self, op: str, dtype: torch.dtype, operands: list[Value]) -> Value:
        lanes = max(operand.lanes for operand in operands)
        first, *others = operands = [self.splat(operand, lanes) for operand in operands]
        result = type_of(dtype, lanes)
        if op == "select":
            instruction = f"select {', '.join(map(str, operands))}"
        elif op == "bitcast":
            instruction = f"bitcast {first} to {result}"
        elif op == "neg":
            instruction = f"fneg {first}"
        elif op in INTRINSICS:
            suffix = f"{f'v{lanes}' if lanes > 1 else ''}f{8 * dtype.itemsize}"
            instruction = self._call(f"llvm.{op}.{suffix}", result, operands)
        else:
            instruction = f"{_opcode(op, first.dtype)} {first}, {others[0].name}"
        return Value(self.emit(instruction), dtype, lanes)

    def _call(self, name: str, result: str, operands: Sequence[Value]) -> str:
        self.declarations.add(f"declare {result} @{name}({', '.join(operand.type for operand in operands)})")
        return f"call {result} @{name}({', '.join(map(str, operands))})"

    def _call_libm(self, name: str, operands: Sequence[Value]) -> Value:
        dtype = operands[0].dtype
        results = []
        for lane in range(max(operand.lanes for operand in operands)):
            doubles = [self.cast(self.lane(operand, lane), torch.float64) for operand in operands]
            results.append(
                self.cast(Value(self.emit(self._call(name, "double", doubles)), torch.float64), dtype)
            )
        return self.joined(results)

    def _rarely(self, name: str, is_hard: Value, operand: Value, usual: Value) -> Value:
        """libm's answer in the hard lanes. It is only called if there is one."""
        before, slow, after = self._block, self._fresh(), self._fresh()
        self.lines.append(f"br i1 {self._any(is_hard)}, label %{slow}, label %{after}")
        self._enter(slow)
        mended = self.apply("select", usual.dtype, [is_hard, self._call_libm(name, [operand]), usual])
        self.lines.append(f"br label %{after}")
        self._enter(after)
        name = self.emit(f"phi {usual.type} [{usual.name}, %{before}], [{mended.name}, %{slow}]")
        return usual._replace(name=name)

    def _any(self, flags: Value) -> str:
        if flags.lanes == 1:
            return flags.name
        return self.emit(f"icmp ne i{flags.lanes} {self.emit(f'bitcast {flags} to i{flags.lanes}')}, 0")


def _in_memory(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype


def _opcode(op: str, dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        return FLOAT_OPS.get(op) or ("fcmp une" if op == "ne" else f"fcmp o{op}")
    is_signed = dtype != torch.bool and dtype.is_signed
    if op in COMPARISONS:
        return f"icmp {op}" if op in ("eq", "ne") else f"icmp {'s' if is_signed else 'u'}{op}"
    return (BOOL_OPS if dtype == torch.bool else SIGNED_OPS if is_signed else UNSIGNED_OPS).get(op, op)

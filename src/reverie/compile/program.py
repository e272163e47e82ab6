"""A function, compiled: a list of instructions for the interpreter in runtime.ll, and their memory.

Native code runs until it needs Python: for an operator that only PyTorch knows, for a function `on_host`, or
because some milliseconds have passed and a signal may be waiting. All its state is in memory, so it can go on
from there.
"""

import ctypes
import struct
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from reverie.compile.builder import FAULTS
from reverie.compile.expressions import Expr
from reverie.compile.fusion import fuse
from reverie.compile.helpers import Helpers, helpers_of
from reverie.compile.kernels import (
    Access,
    Draw,
    HostCall,
    Instruction,
    Jump,
    Kernel,
    Label,
    Operation,
    View,
    views_in,
)
from reverie.compile.loops import POINTS_IN_A_JOB, Signature
from reverie.compile.lowering import lower
from reverie.compile.machine import Machine, host
from reverie.compile.memory import allocate
from reverie.compile.recorder import Recorder

CALL, SHARE, BRANCH, RETURN = range(4)
OUT_OF_BUDGET = -1
# A cost is roughly tenths of a nanosecond.
BUDGET = 30_000_000
COST_OF_A_CALL = 100
# Python that takes this long may have threads of its own, which need the helpers' cores.
SLOW_SECONDS = 3e-4
ERRORS = {
    "index": lambda: IndexError("An index is out of range in compiled code. capture=false shows the line."),
    "division": lambda: RuntimeError("ZeroDivisionError in compiled code. capture=false shows the line."),
}
_NEVER = ctypes.c_int8(0)


class Program:
    """Building it records `function` without effect. Each `run()` then does what a call would."""

    def __init__(self, function: Callable[[], Any], machine: Machine | None = None) -> None:
        self.machine = machine or host()
        recorder = Recorder()
        leaves, structure = tree_flatten(recorder.record(function))
        leaves = [recorder.view_of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        results = [view.buffer for view in views_in(leaves)]
        self.instructions = fuse(lower(recorder.tape), results)
        self._arena = allocate(self.instructions, results)
        self.result = tree_unflatten(self._with_tensors(leaves), structure)
        """What the function returns. Every run fills the same tensors."""
        self._refreshers = list(recorder.refreshers)
        self._generators: dict[torch.Generator, ctypes.c_void_p] = {}
        self._python: dict[int, Callable[[], object]] = {}
        self._without_draws: set[int] = set()
        self._seconds: dict[int, float] = {}
        """What each call of Python took the last time."""
        self._tables: list[np.ndarray] = []
        self._code = self._assemble()
        self._shares = bool((self._code[:, 0] == SHARE).any())
        self._cursor = (ctypes.c_int64 * 3)(0, BUDGET, 0)
        self._proceed = partial(
            self.machine.interpret, self._code.ctypes.data, ctypes.addressof(self._cursor)
        )

    @property
    def left_to_pytorch(self) -> list[str]:
        return sorted({str(each.operator) for each in self.instructions if isinstance(each, Operation)})

    def run(self) -> Any:
        threads = torch.get_num_threads() if self._shares else 1
        if threads == 1:
            self._interpret(0, self._refreshers, self._python)
            return self.result
        helpers = helpers_of(self.machine)
        with helpers.board() as board:
            python = {place: partial(self._call_beside, helpers, place) for place in self._python}
            self._interpret(board, [*self._refreshers, partial(helpers.wake, threads - 1)], python)
        return self.result

    def _call_beside(self, helpers: Helpers, place: int) -> None:
        if self._seconds.get(place, 0) > SLOW_SECONDS:
            helpers.rest()
        began = time.perf_counter()
        self._python[place]()
        self._seconds[place] = time.perf_counter() - began

    def _interpret(
        self, board: int, refreshers: list[Callable[[], object]], python: Mapping[int, Callable[[], object]]
    ) -> None:
        cursor, proceed = self._cursor, self._proceed
        generators = list(self._generators.items())
        cursor[0], cursor[2] = 0, board
        borrowed: list[tuple[torch.Generator, Tensor]] = []
        try:
            while True:
                for refresh in refreshers:
                    refresh()
                if not borrowed:
                    borrowed = [_borrow(generator, address) for generator, address in generators]
                outcome = proceed()
                if outcome > 0:
                    raise ERRORS[FAULTS[outcome - 1]]()
                if outcome == OUT_OF_BUDGET:
                    continue
                if cursor[0] not in python:
                    return
                if cursor[0] not in self._without_draws:
                    _give_back(borrowed)
                python[cursor[0]]()
        finally:
            _give_back(borrowed)

    def _assemble(self) -> np.ndarray:
        places: dict[object, int] = {}
        steps: list[Instruction] = []
        for instruction in self.instructions:
            if isinstance(instruction, Label):
                places[instruction.name] = len(steps)
            else:
                steps.append(instruction)
        code = [self._encode(step, number, places) for number, step in enumerate(steps)]
        return np.array([*code, (RETURN, 0, 0, 0, 0)], np.int64)

    def _encode(self, instruction: Instruction, number: int, places: dict[object, int]) -> tuple[int, ...]:
        match instruction:
            case Kernel():
                return self._encode_kernel(instruction)
            case Draw(routine=routine, generator=generator, out=out):
                holder = self._generators.setdefault(generator, ctypes.c_void_p())
                table = self._table([_address(out), ctypes.addressof(holder)])
                return CALL, self.machine.routine(routine), table, out.size, 50 * out.size
            case Jump(name=name, unless=condition):
                flag = ctypes.addressof(_NEVER) if condition is None else _address(condition)
                return BRANCH, flag, places[name], 0, COST_OF_A_CALL
            case HostCall(function=function, may_draw=may_draw):
                self._python[number + 1] = function
                if not may_draw:
                    self._without_draws.add(number + 1)
            case Operation():
                parts = self._with_tensors([instruction.args, instruction.kwargs, instruction.result])
                self._python[number + 1] = partial(_run_in_pytorch, instruction.operator, *parts)
        return RETURN, 0, 0, 0, 0

    def _encode_kernel(self, kernel: Kernel) -> tuple[int, ...]:
        signature = Signature(kernel)
        entries = [
            _bits(each.detail) if isinstance(each, Expr) else _address(each) for each in signature.slots
        ]
        routine, table = self.machine.address_of(signature), self._table(entries)
        cost = (
            kernel.size * len(kernel.nodes) if kernel.product is None else kernel.product.multiplications // 2
        )
        # Planning takes long beside a small kernel's other work here.
        jobs = 1 if cost < POINTS_IN_A_JOB else self.machine.plan_for(kernel).jobs
        return SHARE if jobs > 1 else CALL, routine, table, jobs, COST_OF_A_CALL + cost

    def _table(self, entries: list[int]) -> int:
        self._tables.append(np.array(entries, np.int64))
        return self._tables[-1].ctypes.data

    def _with_tensors(self, value: Any) -> Any:
        if isinstance(value, View):
            buffer = value.buffer
            memory = (self._arena if buffer.owner is None else buffer.owner).untyped_storage()
            start = (buffer.address - memory.data_ptr()) // value.dtype.itemsize
            return torch.empty(0, dtype=value.dtype).set_(
                memory, start + value.offset, value.shape, value.strides
            )
        if isinstance(value, dict):
            return {name: self._with_tensors(item) for name, item in value.items()}
        return [self._with_tensors(item) for item in value] if isinstance(value, list) else value


def _borrow(generator: torch.Generator, address: ctypes.c_void_p) -> tuple[torch.Generator, Tensor]:
    """Python may draw from a generator too, so native code only borrows its state."""
    state = generator.get_state()
    address.value = state.data_ptr()
    return generator, state


def _give_back(borrowed: list[tuple[torch.Generator, Tensor]]) -> None:
    while borrowed:
        generator, state = borrowed.pop()
        generator.set_state(state)


def _address(place: View | Access) -> int:
    return place.buffer.address + place.offset * place.dtype.itemsize


def _bits(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def _run_in_pytorch(operator: Any, args: list[Any], kwargs: dict[str, Any], kept: Any) -> None:
    with torch.autocast("cpu", enabled=False):
        _keep(kept, operator(*args, **kwargs))


def _keep(kept: Any, result: Any) -> None:
    if isinstance(kept, list):
        for each, part in zip(kept, result, strict=True):
            _keep(each, part)
    elif isinstance(kept, Tensor) and kept.data_ptr() != result.data_ptr():
        kept.copy_(result)

"""Notes the operators that a function calls, backward passes included, and lets none of them take effect.

An operator that makes a new tensor does run, for the shape and strides of its result. One that would change
a tensor does not. So the values in a recording mean nothing, and the first real call is already native.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from reverie.compile import control, image_layers  # noqa: F401 (It adds to DECOMPOSITIONS.)
from reverie.compile.decompositions import DECOMPOSITIONS
from reverie.compile.kernels import Buffer, HostCall, Instruction, Jump, Label, Operation, View
from reverie.compile.lowering import is_lowered

aten = torch.ops.aten
# Their schemas do not say that they only change a shape.
UNMARKED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
RESIZING = (aten.resize_, aten.resize_as_, aten.set_)
# They read a tensor's memory without calling any operator.
DIRECT_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__repr__)
LIBRARY_FOLDERS = (str(Path(torch.__file__).parent), str(Path(__file__).parent))


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tape: list[Instruction] = []
        self.refreshers: dict[Callable[[], object], None] = {}
        self.obstacle: str | None = None
        self._buffers: weakref.WeakKeyDictionary[Any, Buffer] = weakref.WeakKeyDictionary()
        self._owned: dict[int, Buffer] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._known(torch.default_generator)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """True would import PyTorch's own compiler, which takes two seconds."""
        return False

    def record(self, function: Callable[[], Any]) -> Any:
        control.current.recorder = self
        try:
            with self, _Reads(self):
                result = function()
        finally:
            control.current.recorder = None
            for generator, state in self._generators.values():
                generator.set_state(state)
        # The function may have caught the exception.
        if self.obstacle is not None:
            raise control.Obstacle(self.obstacle)
        self._check_owners_are_apart()
        return result

    def label(self, name: object = None) -> None:
        self.tape.append(Label(name))

    def jump(self, name: object, unless: Tensor | None = None) -> None:
        condition = None if unless is None else self.view_of(unless.bool().view(()))
        self.tape.append(Jump(name, condition))

    def call_host(self, function: Callable[[], object], may_draw: bool) -> None:
        self.tape.append(HostCall(function, may_draw))

    @contextmanager
    def paused(self) -> Iterator[None]:
        with _disable_current_modes():
            yield

    def refuse(self, cause: str) -> NoReturn:
        self.obstacle = self.obstacle or cause
        raise control.Obstacle(cause)

    def view_of(self, tensor: Tensor, is_new: bool = False) -> View:
        storage = tensor.untyped_storage()
        buffer = self._buffers.get(storage)
        if buffer is None:
            if not tensor.is_cpu or tensor.is_neg() or tensor._is_zerotensor():
                self.refuse(f"{_caller()} uses a tensor that is not plain memory of the CPU")
            buffer = self._buffers[storage] = Buffer(storage.nbytes()) if is_new else self._own(tensor)
        return View(buffer, tensor.dtype, tensor.storage_offset(), tuple(tensor.shape), tensor.stride())  # type: ignore[arg-type]

    def _own(self, tensor: Tensor) -> Buffer:
        storage = tensor.untyped_storage()
        with self.paused():
            # An alias, which keeps this memory alive even if the tensor is given other memory.
            buffer = Buffer(storage.nbytes(), tensor.detach(), storage.data_ptr())
        return self._owned.setdefault(buffer.address, buffer) if buffer.size else buffer

    def _check_owners_are_apart(self) -> None:
        end = 0
        for address in sorted(self._owned):
            if address < end:
                self.refuse("two of its tensors share part of their memory through NumPy")
            end = address + self._owned[address].size

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Whoever watches which Python runs has no interest in this.
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            return self._dispatch(operator, args, kwargs or {})
        finally:
            sys.settrace(tracer)

    def _dispatch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = _kind_of(operator)
        if kind == "view":
            return operator(*args, **kwargs)
        if kind == "constant":
            return self._dispatch(aten.clone.default, args, {})
        if kind == "refused":
            self.refuse(f"{_caller()} reads a tensor's values")
        if kind == "composite":
            with self:
                result = DECOMPOSITIONS.get(operator.__name__, operator.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if operator is aten.index.Tensor and any(_is_mask(index) for index in args[1]):
            self.refuse(f"{_caller()} selects by a mask")
        operation = Operation(operator, self._noted(args), self._noted(kwargs), None)
        if kind == "in place":
            result = args[0] if operator._schema.returns else None
        else:
            result = _run_for_shapes(operator, args, kwargs, on_copies=kind != "pure")
        operation.result = self._noted(result, is_new=True)
        self.tape.append(operation)
        return result

    def _noted(self, value: Any, is_new: bool = False) -> Any:
        if isinstance(value, Tensor):
            return self.view_of(value, is_new)
        if isinstance(value, list | tuple):
            return [self._noted(item, is_new) for item in value]
        if isinstance(value, dict):
            return {name: self._noted(item, is_new) for name, item in value.items()}
        if isinstance(value, torch.Generator):
            return self._known(value)
        return value

    def _known(self, generator: Any) -> torch.Generator:
        """One generator may arrive as several Python objects. Its state is put back at the end."""
        with self.paused():
            return self._generators.setdefault(generator._cdata, (generator, generator.get_state()))[0]


class _Reads(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in DIRECT_READS:
            self.recorder.refuse(f"{_caller()} reads a tensor's values")
        return function(*args, **(kwargs or {}))


@cache
def _kind_of(operator: Any) -> str:
    packet, tags = operator.overloadpacket, operator.tags
    if packet is aten.lift_fresh:
        return "constant"
    is_composite = operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    if operator.__name__ in DECOMPOSITIONS or (is_composite and not is_lowered(operator)):
        return "composite"
    reads = torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
    if (reads and packet is not aten.index) or packet in RESIZING:
        return "refused"
    if operator.is_view or packet in UNMARKED_VIEWS or torch.Tag.inplace_view in tags:
        return "view"
    if not is_lowered(operator):
        return "unknown"
    return "in place" if operator._schema.is_mutable else "pure"


def _run_for_shapes(operator: Any, args: Any, kwargs: dict[str, Any], on_copies: bool) -> Any:
    """An unknown operator gets copies, since some change their arguments without saying so."""
    originals: dict[int, Tensor] = {}

    def stand_in(tensor: Tensor, make: Callable[[Tensor], Tensor]) -> Tensor:
        made = make(tensor)
        originals[id(made)] = tensor
        return made

    # Values that mean nothing may be a bad index or a zero divisor, so others are tried after them.
    makers = (Tensor.clone if on_copies else None, torch.zeros_like, torch.ones_like, _without_values)
    for make in makers:
        originals.clear()
        given = (args, kwargs) if make is None else _mapped(partial(stand_in, make=make), (args, kwargs))
        try:
            result = operator(*given[0], **given[1])
        except (RuntimeError, IndexError):
            if make is makers[-1]:
                raise
        else:
            break
    if make is None:
        return result
    return _mapped(lambda each: originals[id(each)] if id(each) in originals else _on_the_cpu(each), result)


def _without_values(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta")


def _on_the_cpu(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, item) for item in value])
    return (
        {name: _mapped(function, item) for name, item in value.items()} if isinstance(value, dict) else value
    )


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _caller() -> str:
    frame: Any = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame = frame.f_back
    return f"{frame.f_code.co_qualname} (line {frame.f_lineno} of {Path(frame.f_code.co_filename).name})"

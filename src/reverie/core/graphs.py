"""The one helper that turns a function of tensors into a CUDA graph.

A replay runs none of the function's Python. So the function must read nothing back from the device, change
its state only in tensors and in place, and take whatever else steers it as a keyword.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reverie.core import tree
from reverie.core.cuda_graph import CudaGraph
from reverie.core.errors import warn
from reverie.core.tree import Tree

# The calls before it are real ones, so capturing changes no result. They let libraries set themselves up.
REHEARSED_CALL = 3
GRAPH_KINDS: dict[str, Any] = {"cuda": CudaGraph}


@dataclass
class Recording:
    """Of one function, for one layout of its tensors and one value of each keyword."""

    calls: int = 0
    inputs: Tree = None
    outputs: Tree = None
    graph: Any = None
    is_captured: bool = False


class Graphs:
    """What a call returns is good until that function's next call."""

    def __init__(
        self, device: torch.device | None = None, *, capture: bool = False, compile: bool = False
    ) -> None:
        self.device = device
        self.fixed_shapes = capture
        """Whether callers keep their shapes fixed. That also helps a device that has no graphs."""
        self.compile = compile
        self.generators: Sequence[torch.Generator] = ()
        """Those that captured functions draw from, beside the device's default one."""
        self.recordings: dict[Hashable, Recording] = {}
        self.failed: set[Callable[..., Any]] = set()
        self._graph_kind = GRAPH_KINDS.get(device.type) if capture and device is not None else None
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A graph is bound to its tensors' addresses, so a copy of its owner must do without."""
        return Graphs, ()

    @property
    def is_idle(self) -> bool:
        return self._graph_kind is None and not self.compile

    def call(self, function: Callable[..., Any], *tensors: Tree, **keywords: Hashable) -> Any:
        return self._call(function, function, tensors, keywords)

    def update(self, function: Callable[..., Any], *tensors: Tree, **keywords: Hashable) -> Any:
        """As `call`, for a step of learning, which `compile` applies to."""
        run = partial(self._run_compiled, function) if self.compile else function
        return self._call(function, run, tensors, keywords)

    def loop(self, function: Callable[..., Any], state: Tree, *tensors: Tree, **keywords: Hashable) -> Any:
        """For a function that returns its first argument's next value, and a result.

        The state then stays where it is. No tensor of the old one may move to another place in the new.
        """
        return self._call(function, function, (state, *tensors), keywords, loops=True)

    def release(self) -> None:
        self.recordings.clear()
        self._compiled.clear()

    def _call(
        self,
        function: Callable[..., Any],
        run: Callable[..., Any],
        tensors: tuple[Tree, ...],
        keywords: dict[str, Hashable],
        loops: bool = False,
    ) -> Any:
        if self._graph_kind is None or function in self.failed:
            return run(*tensors, **keywords)
        key = (function, layout(tensors), *keywords.items())
        recording = self.recordings.get(key) or self.recordings.setdefault(key, Recording())
        recording.calls += 1
        if recording.calls == 1:
            return run(*tensors, **keywords)
        if recording.inputs is None:
            recording.inputs = tree.clone(tensors)
        else:
            tree.map_leaves(_overwrite, recording.inputs, tensors)
        if not recording.is_captured:
            body = partial(_looped, run) if loops else run
            return self._prepare(function, recording, partial(body, *recording.inputs, **keywords))
        recording.graph.replay()
        return recording.outputs

    def _prepare(self, function: Callable[..., Any], recording: Recording, run: Callable[[], Any]) -> Any:
        if recording.calls < REHEARSED_CALL:
            return run()
        if recording.graph is None:
            assert self._graph_kind is not None
            recording.graph = self._graph_kind(self.device)
            result, obstacle = recording.graph.rehearse(run)
            if obstacle is not None:
                self._give_up(function, obstacle)
            return result
        try:
            recording.outputs = recording.graph.capture(run, self.generators)
        except Exception as error:
            # Numba's driver errors are no RuntimeErrors. A fault of the function itself comes again below.
            self._give_up(function, _first_line(error))
            return run()
        recording.is_captured = True
        recording.graph.replay()
        return recording.outputs

    def _give_up(self, function: Callable[..., Any], cause: str) -> None:
        self.failed.add(function)
        warn(f"{function.__qualname__} is not captured as a graph, and so runs more slowly: {cause}.")

    def _run_compiled(self, function: Callable[..., Any], *tensors: Tree, **keywords: Hashable) -> Any:
        from torch._dynamo.exc import TorchDynamoException

        if function not in self._compiled:
            self._compiled[function] = torch.compile(function, dynamic=False)
        try:
            return self._compiled[function](*tensors, **keywords)
        except TorchDynamoException as error:
            warn(f"{function.__qualname__} is not compiled, and so runs more slowly: {_first_line(error)}.")
            self._compiled[function] = function
            return function(*tensors, **keywords)


class Capturing:
    """A part with a step to capture. A flow lends it the run's graphs; until then it runs as written."""

    graphs = Graphs()


def layout(node: Tree) -> Hashable:
    """A tree's structure, shapes and types."""
    if isinstance(node, Tensor):
        return node.shape, node.dtype
    if isinstance(node, tuple):
        return tuple(map(layout, node))
    if node is None:
        return None
    children = node if isinstance(node, dict) else vars(node)
    return frozenset((name, layout(child)) for name, child in children.items())


def _overwrite(old: Tensor, new: Tensor) -> Tensor:
    return old if old is new else old.copy_(new)


def _looped(function: Callable[..., Any], state: Tree, *tensors: Tree, **keywords: Hashable) -> Any:
    following, result = function(state, *tensors, **keywords)
    if layout(following) == layout(state):
        following = tree.map_leaves(_overwrite, state, following)
    return following, result


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".:")

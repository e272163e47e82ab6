"""The one helper that records a function of tensors and replays it: as native code, or as a CUDA graph.

A replay runs none of the function's Python. So the function must read no value of a tensor, and change its
state only in tensors and in place. It is recorded again when a keyword, a shape or an attribute changes.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from reverie.compile import control
from reverie.core import tree
from reverie.core.cuda_graph import CudaGraph
from reverie.core.devices import without_collection
from reverie.core.errors import first_line, warn
from reverie.core.tree import Tree
from reverie.core.watch import Watch

# The calls before it are real ones, so capturing changes no result. They let libraries set themselves up.
WARM_UP_CALLS = 3
GRAPH_KINDS: dict[str, Any] = {"cuda": CudaGraph}
# Past this many recordings of one function, making them costs more than they save.
MOST_RECORDINGS = 32
# Likewise once one attribute has changed so often. Other functions that read it then follow at once.
MOST_CHANGES = 8
KEEPS_CHANGING = "keeps changing"
Function = Callable[..., Any]


class Recording:
    """Of one function, for one layout of its tensors and one value of each keyword."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.inputs: tuple[Tree, ...] = ()
        self.obstacle: str | None = None
        self.program: Any = None
        self.graph: Any = None
        self.outputs: Tree = None
        self.calls = 0
        self.is_captured = False


class Graphs:
    """With `capture=None`, a function that runs a user's Python is not recorded."""

    def __init__(
        self, device: torch.device | None = None, *, capture: bool | None = False, compile: bool = False
    ) -> None:
        self.device = device
        self.compile = compile
        self.generators: Sequence[torch.Generator] = ()
        """Those that captured functions draw from, beside the device's default one."""
        self.recordings: dict[tuple[Any, ...], Recording] = {}
        self.outcomes: dict[str, str | None] = {}
        """For each function that was tried: None if it is replayed, or else why not."""
        kind = None if capture is False or device is None else device.type
        self._graph_kind = GRAPH_KINDS.get(kind or "")
        self._is_native = kind == "cpu" and self._graph_kind is None
        self.trusts_users = capture is True
        self._counts: dict[Function, int] = {}
        self._changes: Counter[tuple[Function, str]] = Counter()
        self._restless: set[str] = set()
        self._compiled: dict[Function, Function] = {}
        self._is_inside = False
        self.is_busy: Tensor | None = None
        """For a run in real time. While it holds, a function that has no recording yet runs as written."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A recording is bound to its tensors' addresses, so a copy of its owner must do without."""
        return Graphs, ()

    @property
    def makes_gpu_graphs(self) -> bool:
        return self._graph_kind is not None

    def call(self, function: Function, *tensors: Tree, **keywords: Hashable) -> Any:
        """For a step that is the same operations every time."""
        return self._call(function, function, tensors, keywords, branches=False)

    def update(self, function: Function, *tensors: Tree, **keywords: Hashable) -> Any:
        """As `call`, for a step of learning, which `compile` applies to."""
        run = partial(self._run_compiled, function) if self.compile else function
        return self._call(function, run, tensors, keywords, branches=False)

    def loop(self, function: Function, *tensors: Tree, **keywords: Hashable) -> Any:
        """For a function with the branches and loops of `compile.control`, and steps in between.

        Native code takes it whole. Otherwise it is Python, and each of its steps is tried alone.
        """
        while True:
            try:
                return self._call(function, function, tensors, keywords, branches=True)
            except control.Restart:
                continue

    def release(self, *owners: object) -> None:
        """Drop the recordings of these objects' methods, or else all."""
        for function in list(self._counts):
            if not owners or any(getattr(function, "__self__", None) is owner for owner in owners):
                del self._counts[function]
        self.recordings = {key: each for key, each in self.recordings.items() if key[0] in self._counts}
        self._changes = Counter(
            {key: count for key, count in self._changes.items() if key[0] in self._counts}
        )
        if not owners:
            self._compiled.clear()

    def _call(
        self,
        function: Function,
        run: Function,
        tensors: tuple[Tree, ...],
        keywords: dict[str, Any],
        branches: bool,
    ) -> Any:
        if control.is_recording():
            # A step is fused by itself, so that it rounds the same whether or not it is inside another.
            with control.apart():
                return run(*tensors, **keywords)
        if not self._is_native and (self._graph_kind is None or branches or self._is_inside):
            return run(*tensors, **keywords)
        modes = (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"))
        key = (function, tree.layout(tensors), modes, *keywords.items())
        recording = self.recordings.get(key)
        change = None if recording is None else recording.watch.find_change()
        if recording is None or change is not None:
            if self.is_busy:
                return run(*tensors, **keywords)
            recording = self._start_recording(function, key, change)
        if recording.obstacle is None and self._is_native and recording.program is None:
            self._compile(function, recording, partial(run, **keywords), tensors)
        if recording.obstacle is not None:
            return run(*tensors, **keywords)
        if self._is_native:
            tree.overwrite(recording.inputs, tensors)
            return _copy_of(recording.program.run())
        self._is_inside = True
        try:
            return self._replay(function, recording, partial(run, **keywords), tensors, keywords)
        finally:
            self._is_inside = False

    def _start_recording(self, function: Function, key: tuple[Any, ...], change: str | None) -> Recording:
        recording = Recording(Watch(self.trusts_users))
        self.recordings.pop(key, None)
        count = self._counts.get(function, 0)
        if count > MOST_RECORDINGS:
            recording.obstacle = KEEPS_CHANGING
            return recording
        if change is not None:
            self._changes[function, change] += 1
            if self._changes[function, change] >= MOST_CHANGES:
                self._restless.add(change)
        self._counts[function] = MOST_RECORDINGS + 1 if change in self._restless else count + 1
        if self._counts[function] > MOST_RECORDINGS:
            self._give_up(function, recording, f"{change or 'the shape of its input'} {KEEPS_CHANGING}")
        else:
            self.recordings[key] = recording
        return recording

    def _compile(
        self, function: Function, recording: Recording, run: Function, tensors: tuple[Tree, ...]
    ) -> None:
        from reverie.compile.program import Program

        def watched() -> Any:
            with recording.watch.watching():
                return run(*recording.inputs)

        # The arguments and results outlast this call, whatever mode it was made in.
        with torch.inference_mode(False), torch.set_grad_enabled(False):
            recording.inputs = tree.clone(tensors)
        try:
            # Compiling makes many small objects, and a full collection would take as long as it does.
            with without_collection():
                recording.program = Program(watched)
        except Exception as error:
            # A fault of the function itself comes again when it is run as written.
            recording.inputs = ()
            self._give_up(function, recording, first_line(error))
        else:
            self.outcomes[function.__qualname__] = None
        recording.watch.remember()

    def _replay(
        self,
        function: Function,
        recording: Recording,
        run: Function,
        tensors: tuple[Tree, ...],
        keywords: Any,
    ) -> Any:
        recording.calls += 1
        if recording.calls == 1:
            with control.noting_obstacles() as obstacles, recording.watch.watching():
                result = function(*tensors, **keywords)
            recording.watch.remember()
            if obstacles:
                self._give_up(function, recording, obstacles[0])
            return result
        if recording.calls == 2:
            recording.inputs = tree.clone(tensors)
        else:
            tree.overwrite(recording.inputs, tensors)
        if not recording.is_captured:
            return self._capture(function, recording, partial(run, *recording.inputs))
        recording.graph.replay()
        return _copy_of(recording.outputs)

    def _capture(self, function: Function, recording: Recording, run: Callable[[], Any]) -> Any:
        if recording.calls < WARM_UP_CALLS:
            return run()
        if recording.graph is None:
            assert self._graph_kind is not None
            recording.graph = self._graph_kind(self.device)
            result, obstacle = recording.graph.warm_up(run)
            if obstacle is not None:
                self._give_up(function, recording, obstacle, is_a_surprise=True)
            return result
        try:
            recording.outputs = recording.graph.capture(run, self.generators)
        except Exception as error:
            # Numba's driver errors are no RuntimeErrors. A fault of the function itself comes again below.
            self._give_up(function, recording, first_line(error), is_a_surprise=True)
            return run()
        recording.is_captured = True
        self.outcomes[function.__qualname__] = None
        recording.graph.replay()
        return _copy_of(recording.outputs)

    def _give_up(
        self, function: Function, recording: Recording, cause: str, is_a_surprise: bool = False
    ) -> None:
        recording.obstacle = self.outcomes[function.__qualname__] = cause
        if is_a_surprise:
            warn(f"{function.__qualname__} is not captured as a graph, and so runs more slowly: {cause}.")

    def _run_compiled(self, function: Function, *tensors: Tree, **keywords: Hashable) -> Any:
        control.needs_python("compile=true hands it to torch.compile")
        from torch._dynamo.exc import TorchDynamoException

        if function not in self._compiled:
            self._compiled[function] = torch.compile(function, dynamic=False)
        try:
            return self._compiled[function](*tensors, **keywords)
        except TorchDynamoException as error:
            warn(f"{function.__qualname__} is not compiled, and so runs more slowly: {first_line(error)}.")
            self._compiled[function] = function
            return function(*tensors, **keywords)


EAGER = Graphs()


class Capturing:
    """A part with a step to capture. A flow lends it the run's graphs; until then it runs as written."""

    graphs = EAGER


def _copy_of(result: Any) -> Any:
    """The next replay overwrites its results, and whoever gets them may keep them."""
    if isinstance(result, Tensor):
        return result.clone()
    return None if result is None else tree_map_only(Tensor, Tensor.clone, result)

"""One CUDA graph: a warm-up that looks for what would break it, the capture, and its replays."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from reverie.core.devices import without_collection

WAITING = "called a synchronizing CUDA operation"


class CudaGraph:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graph = torch.cuda.CUDAGraph()

    def warm_up(self, run: Callable[[], Any]) -> tuple[Any, str | None]:
        """Run for real, on the stream that will capture. Returns the result, and what is in the way."""
        before = torch.cuda.get_sync_debug_mode()
        with _aside(self.device), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = run()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        for each in caught:
            if WAITING in str(each.message):
                return result, f"line {each.lineno} of {Path(each.filename).name} waits for the GPU"
        return result, None

    def capture(self, run: Callable[[], Any], generators: Sequence[torch.Generator]) -> Any:
        """Note what `run` launches, and launch nothing. Each replay fills the tensors that this returns."""
        # Freeing an older graph would break a capture that is under way.
        with _aside(self.device), without_collection(), _own_workspaces():
            try:
                return _captured(self._graph, run, generators)
            except Exception:
                # A broken capture leaves the generators in capture mode. Only a whole one takes them out.
                _captured(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device=self.device), generators)
                raise

    def replay(self) -> None:
        self._graph.replay()


@contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """The default stream cannot be captured."""
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Makes cuBLAS take its workspace from the graph's own memory.

    Otherwise all graphs of a stream share one, which goes when any of them does (PyTorch issue 193402).
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def _captured(
    graph: torch.cuda.CUDAGraph, run: Callable[[], Any], generators: Sequence[torch.Generator]
) -> Any:
    # From 2.14 on, a generator joins a capture by itself.
    for generator in generators if torch.__version__ < "2.14" else ():
        graph.register_generator_state(generator)
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        result = run()
    except BaseException:
        # Ending a broken capture raises too, and would hide the cause.
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            graph.capture_end()
        raise
    graph.capture_end()
    return result

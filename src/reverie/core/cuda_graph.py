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
        for generator in generators:
            self._graph.register_generator_state(generator)
        # Freeing an older graph would break a capture that is under way.
        with _aside(self.device), without_collection():
            try:
                return _captured(self._graph, run)
            except Exception:
                _release(self.device, generators)
                raise

    def replay(self) -> None:
        self._graph.replay()


@contextmanager
def _aside(device: torch.device, purpose: str = "capturing") -> Iterator[None]:
    """The default stream cannot be captured."""
    main, side = torch.cuda.current_stream(device), _side_stream(device, purpose)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        main.wait_stream(side)


@cache
def _side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    """One for all graphs of a purpose, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


def _captured(graph: torch.cuda.CUDAGraph, run: Callable[[], Any]) -> Any:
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


def _release(device: torch.device, generators: Sequence[torch.Generator]) -> None:
    """A broken capture leaves the random generators in capture mode. Only a whole one takes them out."""
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        graph.register_generator_state(generator)
    # Freeing a graph frees its stream's cuBLAS workspace, which the other graphs use (PyTorch issue 193402).
    with _aside(device, "releasing"):
        _captured(graph, lambda: torch.zeros(1, device=device))

"""What runs inside a worker. Each request names a method of `Host` or of its group, and gets one reply."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from reverie.core.records import Spec
from reverie.core.seeding import GlobalGenerators
from reverie.core.stop_signals import STOPPING
from reverie.core.terminal import without_colours
from reverie.envs.commands import Command
from reverie.envs.faults import Fault
from reverie.envs.reset_options import ResetOptions
from reverie.envs.sync_env import SubEnvGroup, inspect_env
from reverie.envs.workers import memory

CLOSING_SECONDS = 5.0
TICK = b""
"""The request for a tick, and the reply that has nothing to tell."""


@dataclass(frozen=True)
class Shard:
    """A worker's part of the env."""

    copies: range
    agents: int
    spec: Spec
    action_masks: bool
    block: str


@dataclass(frozen=True)
class TickFaults:
    """The reply to a tick in which envs failed. The worker itself goes on."""

    faults: list[Fault]


class Host:
    def __init__(self, index: int, closing: ExitStack) -> None:
        self._heading = f"The env in worker {index} raised an error."
        self._closing = closing
        self._envs: list[Any] = []

    def build(self, source: Callable[[], Any], seed: int) -> tuple[Spec, bool, list[Warning | str]]:
        """Build a first copy. Returns its spec, whether it is a goal env, and what was warned of."""
        # An env's constructor may draw from the global generators.
        GlobalGenerators(torch.device("cpu")).seed(seed)
        with warnings.catch_warnings(record=True) as caught:
            self._source = source()
            spec = inspect_env(self._add_copy(), self._source.config)
        return replace(spec, goals=None), spec.goals is not None, [each.message for each in caught]

    def attach(self, shard: Shard) -> None:
        while len(self._envs) < len(shard.copies):
            self._add_copy()
        self._block, arrays = memory.attach(shard.block, shard.spec, shard.action_masks)
        sandbox, options = self._source.sandbox, ResetOptions(self._source.config.reset_options)
        self.group = SubEnvGroup(
            self._envs, arrays, shard.agents, sandbox, shard.copies.start, options=options
        )

    def obey(self, command: Command) -> list[Any]:
        """A command that fails leaves the worker as it leaves an env in the learner's process: usable."""
        try:
            results = self.group.obey(command)
            pickle.dumps(results)
        except Exception as error:
            return [Fault.of(error).for_another_process(self._heading)]
        return results

    def _tick(self) -> bytes:
        if not (faults := self.group.tick()):
            return TICK
        return pickle.dumps(TickFaults([fault.for_another_process(self._heading) for fault in faults]))

    def answer(self, request: bytes) -> bytes:
        try:
            if request == TICK:
                return self._tick()
            method, arguments = pickle.loads(request)
            target = self if hasattr(self, method) else self.group
            return pickle.dumps(getattr(target, method)(*arguments))
        except Exception as error:
            return pickle.dumps(Fault.of(error).for_another_process(self._heading).error)

    def _add_copy(self) -> Any:
        env = self._source.build_one()
        self._closing.callback(self._source.sandbox.build, env.close)
        self._envs.append(env)
        return env


def serve(index: int, connection: Any) -> None:
    """Answer until the learner closes its end of the pipe."""
    _tie_to_the_learner()
    torch.set_num_threads(1)
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *given, **named: without_colours(format_warning(*given, **named))
    with ExitStack() as closing, suppress(EOFError, ConnectionError):
        host = Host(index, closing)
        while True:
            connection.send_bytes(host.answer(connection.recv_bytes()))


def _tie_to_the_learner() -> None:
    """A signal to the whole job must leave the workers to the learner, which saves before it closes them."""
    for number in STOPPING:
        # SIG_IGN would be inherited by the programs that an env starts.
        signal.signal(number, lambda *_: None)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    if hasattr(os, "setpgid"):
        # In a group of its own, those programs can be ended with it.
        os.setpgid(0, 0)
    threading.Thread(target=_exit_with_the_learner, daemon=True).start()


def _exit_with_the_learner() -> None:
    learner = multiprocessing.parent_process()
    assert learner is not None
    learner.join()
    time.sleep(CLOSING_SECONDS)
    kill_group(os.getpid())
    os._exit(1)


def kill_group(leader: int) -> None:
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)

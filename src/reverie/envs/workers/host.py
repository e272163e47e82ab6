"""What runs inside a worker. Each request names a method of `Host`, and gets one reply."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from reverie.core.errors import ReverieError
from reverie.core.protocols import State
from reverie.core.records import Spec
from reverie.core.seeding import GlobalGenerators
from reverie.core.stop_signals import STOPPING
from reverie.core.terminal import without_colours
from reverie.envs.faults import Fault
from reverie.envs.simulator import Loss
from reverie.envs.simulators import Simulators
from reverie.envs.workers import memory

CLOSING_SECONDS = 5.0
TICK = b""
"""The request for a tick, and the reply that has nothing to tell."""


@dataclass(frozen=True)
class Share:
    """A worker's part of the env."""

    worker: int
    simulators: range
    seats: int
    spec: Spec
    action_masks: bool
    block: str


@dataclass(frozen=True)
class Failure:
    text: str
    is_reveries: bool


@dataclass(frozen=True)
class Mishaps:
    """The reply to a tick in which envs failed. The worker itself is whole."""

    faults: list[Fault]


class Host:
    simulators: Simulators

    def __init__(self, closing: ExitStack) -> None:
        self._closing = closing
        self._envs: list[Any] = []

    def build(self, copies: Any, seed: int) -> tuple[Spec, bool, list[Warning | str]]:
        """Build a first copy. Returns its spec, whether it is a goal env, and what was warned of."""
        self._build: Any = copies.build
        # An env's constructor may draw from the global generators.
        GlobalGenerators(torch.device("cpu")).seed(seed)
        with warnings.catch_warnings(record=True) as caught:
            spec = copies.inspect(self._add_copy())
        return replace(spec, goals=None), spec.goals is not None, [each.message for each in caught]

    def take(self, share: Share) -> None:
        while len(self._envs) < len(share.simulators):
            self._add_copy()
        self._block, arrays = memory.attach(share.block, share.spec, share.action_masks)
        self._number = share.worker
        sandbox = self._build.sandbox
        self.simulators = Simulators(self._envs, arrays, share.seats, sandbox, share.simulators.start)

    def abandon(self, seed: int) -> None:
        self.simulators.abandon(seed)

    def start_again(self, seed: int, states: list[bytes | None]) -> None:
        self.simulators.start_again(seed, states)

    def logs(self) -> list[State]:
        return self.simulators.logs()

    def restore(self, seed: int, logs: list[State], obstacle: str | None) -> list[Loss]:
        return self.simulators.restore(seed, logs, obstacle)

    def own_state(self) -> list[bytes | None]:
        return self.simulators.own_state()

    def load_own_state(self, states: list[bytes | None], seeds_anew: bool) -> list[str]:
        return self.simulators.load_own_state(states, seeds_anew)

    def _tick(self) -> bytes:
        if not (faults := self.simulators.tick()):
            return TICK
        heading = f"The env in worker {self._number} raised an error."
        return pickle.dumps(Mishaps([fault.for_another_process(heading) for fault in faults]))

    def answer(self, request: bytes) -> bytes:
        try:
            if request == TICK:
                return self._tick()
            method, arguments = pickle.loads(request)
            return pickle.dumps(getattr(self, method)(*arguments))
        except ReverieError as error:
            return pickle.dumps(Failure(str(error), is_reveries=True))
        except Exception:
            return pickle.dumps(Failure(traceback.format_exc().strip(), is_reveries=False))

    def _add_copy(self) -> Any:
        env = self._build()
        self._closing.callback(self._build.sandbox.build, env.close)
        self._envs.append(env)
        return env


def serve(connection: Any) -> None:
    """Answer until the learner closes its end of the pipe."""
    _tie_to_the_learner()
    torch.set_num_threads(1)
    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *given, **named: without_colours(format_warning(*given, **named))
    with ExitStack() as closing, suppress(EOFError, ConnectionError):
        host = Host(closing)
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
    threading.Thread(target=_follow_the_learner, daemon=True).start()


def _follow_the_learner() -> None:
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

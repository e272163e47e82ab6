"""The agents of any number of engines, as the slots of an `Env`."""

import math
import os
import sys
import time
from contextlib import ExitStack

import torch

from reverie.core import spaces
from reverie.core.devices import check_fits
from reverie.core.errors import EnvLost, ReverieError
from reverie.core.records import Spec, Step
from reverie.core.seeding import child_seed
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.envs.bridge.behaviours import MAX_AGENTS, Behaviour
from reverie.envs.bridge.cast import Cast
from reverie.envs.bridge.config import BridgeConfig
from reverie.envs.bridge.engine import Engine
from reverie.envs.bridge.messages import TOKEN_VARIABLE, read_hello, read_step
from reverie.envs.bridge.server import Link, Server
from reverie.envs.bridge.wire import Malformed, Message
from reverie.envs.registry import Request
from reverie.envs.seats import Seat
from reverie.envs.slot_arrays import SlotArrays

IDLE_TICK_SECONDS = 0.5
"""A step that has no slot ready returns after this, so that a run can still be stopped."""
TRAINING_TIME_SCALE = 20.0


class BridgeEnv:
    """It opens once an engine has said hello. It has no state to save, so a resume starts new episodes."""

    spec: Spec

    def __init__(self, port: int, config: BridgeConfig, request: Request) -> None:
        if request.insists and request.num_envs > MAX_AGENTS:
            raise ReverieError(f"A bridge has at most {MAX_AGENTS:,} slots, not {request.num_envs:,}.")
        self.config = config
        self.request = request
        self.address = f"port {port} of {config.host}"
        self.cast = Cast(config, request.load_policy)
        self.engines: dict[Link, Engine] = {}
        self._schedules = config.schedules()
        self._status = Status()
        self._seed: int | None = None
        self._resets = 0
        self._seats: list[Seat] = []
        self._waited = 0.0
        self._token = os.environ.get(TOKEN_VARIABLE, "")
        self.server = Server(config.host, port, self._token, config.timeout)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            print(f"Waiting for an engine on {self.address}.", file=sys.stderr, flush=True)
            while not self._seats:
                self._listen(IDLE_TICK_SECONDS)
            on_failure.pop_all()

    def watch_status(self, status: Status) -> None:
        self._status = status

    def reset(self, seed: int) -> Step:
        self._seed = seed
        self._resets = 0
        for engine in self.engines.values():
            engine.start_over()
        return self._gather()

    def step(self, action: Tree) -> Step:
        self.arrays.put_actions(action)
        return self._gather()

    def close(self) -> None:
        self.server.close()

    def _gather(self) -> Step:
        until = time.monotonic() + IDLE_TICK_SECONDS
        seconds = 0.0
        while True:
            for engine in self.engines.values():
                self._answer(engine)
            self.arrays.ready[:] = False
            self._listen(seconds)
            for engine in self.engines.values():
                engine.show()
            if self.arrays.ready.any() or time.monotonic() >= until:
                return self.arrays.step()
            is_owed = any(link.awaits_reply for link in self.engines)
            seconds = 0.0 if is_owed else until - time.monotonic()

    def _answer(self, engine: Engine) -> None:
        if not engine.link.awaits_reply:
            return
        if engine.needs_reset:
            engine.needs_reset = False
            time_scale = self.config.time_scale or (1.0 if self.request.evaluating else TRAINING_TIME_SCALE)
            self.server.reply(engine.link, {"type": "reset", "time_scale": time_scale, **self._next_reset()})
        elif (reply := engine.answer(self._next_reset)) is not None:
            self.server.reply(engine.link, reply)

    def _next_reset(self) -> Message:
        """An evaluation plays the level at which each schedule ends."""
        assert self._seed is not None
        self._resets += 1
        evaluating = self.request.evaluating
        parameters = {
            name: schedule.end if evaluating else schedule(self._status)
            for name, schedule in self._schedules.items()
        }
        seed = child_seed(self._seed, self._resets)
        return {"seed": seed, "mode": "eval" if evaluating else "train", "parameters": parameters}

    def _listen(self, seconds: float) -> None:
        began = time.monotonic()
        for link, message in self.server.poll(seconds):
            try:
                self._receive(link, message)
            except Malformed as error:
                self.server.drop(link, str(error))
        self._forget_the_dropped()
        self._waited = 0.0 if self.engines else self._waited + time.monotonic() - began
        if self._waited >= (self.config.patience or math.inf):
            raise EnvLost(
                f"No engine was connected to {self.address} for {self.config.patience:g} s. "
                "Start one, or raise the env option patience."
            )

    def _receive(self, link: Link, message: Message) -> None:
        engine = self.engines.get(link)
        if engine is None:
            self._admit(link, read_hello(message, self._token))
        elif not engine.needs_reset:
            engine.accept(read_step(message, engine.behaviours))

    def _forget_the_dropped(self) -> None:
        for link in [link for link in self.engines if link.closed]:
            self.engines.pop(link).start_over()

    def _admit(self, link: Link, behaviours: dict[str, Behaviour]) -> None:
        """A first engine that does not suit the options is the user's mistake. A later one is dropped."""
        is_first = not self._seats
        try:
            trained = self.cast.admit(behaviours)
            if is_first:
                self._make_slots(trained)
            seats = self._reserve(trained)
        except ReverieError as error:
            if is_first:
                raise
            raise Malformed(str(error).rstrip(".")) from None
        self.engines[link] = Engine(link, behaviours, trained.name, seats, self.cast.policies)

    def _make_slots(self, trained: Behaviour) -> None:
        request = self.request
        self.spec = Spec(
            observation_space=trained.observation_space,
            action_space=trained.action_space,
            num_envs=request.num_envs if request.insists else trained.agents,
            device=request.device,
            info_keys=request.info_keys,
        )
        values = sum(math.prod(leaf.shape) for _, leaf in spaces.leaves(self.spec.observation_space))
        slots = self.spec.num_envs
        check_fits(8 * values * slots, torch.device("cpu"), f"A bridge of {slots:,} slots", "Use fewer.")
        self.arrays = SlotArrays(self.spec, request.action_masks)
        self._seats = [Seat(self.arrays, slot) for slot in range(slots)]

    def _reserve(self, trained: Behaviour) -> list[Seat]:
        self._forget_the_dropped()
        taken = {seat for engine in self.engines.values() for seat in engine.seats}
        free = [seat for seat in self._seats if seat not in taken]
        if len(free) < trained.agents:
            raise ReverieError(
                f"The engine has {trained.agents} agents of {trained.name}, but {len(free)} of the "
                f"{len(self._seats)} slots are free. Raise num_envs."
            )
        return free[: trained.agents]

"""The agents of any number of engines, as the slots of an `Env`."""

import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from reverie.core import spaces
from reverie.core.coercion import coerce
from reverie.core.devices import check_fits
from reverie.core.errors import EnvLost, ReverieError, unknown, warn
from reverie.core.options import Options, option, plain
from reverie.core.records import Spec, Step
from reverie.core.schedules import Schedule
from reverie.core.seeding import child_seed
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.envs.bridge.engine import Engine, OpponentSlots, Slots
from reverie.envs.bridge.messages import MAX_AGENTS, TOKEN_VARIABLE, Behaviour, read_hello, read_step
from reverie.envs.bridge.server import Link, Server
from reverie.envs.bridge.wire import Malformed, Message
from reverie.envs.opponents import loaded, policy_for
from reverie.envs.registry import Request
from reverie.envs.step_arrays import SlotArrays, SlotWriter

IDLE_TICK_SECONDS = 0.5
"""A step that has no slot ready returns after this, so that a run can still be stopped."""
TRAINING_TIME_SCALE = 20.0


class BridgeConfig(Options):
    behaviour: str | None = option(None, "The behaviour to train; by default the only one without a policy.")
    policies: dict[str, Any] = option(
        {}, "For other behaviours, the run, policy file or function that drives each."
    )
    parameters: dict[str, Any] = option({}, "Numbers or schedules that the engine gets with each reset.")
    time_scale: float | None = option(None, "Speed of the game; 20 in training, 1 in evaluation.", above=0)
    host: str = option("127.0.0.1", "The address to listen on. Any but loopback needs a token.")
    timeout: float | None = option(60.0, "Seconds of silence after which an engine is dropped.", above=0)
    patience: float | None = option(600.0, "Seconds to wait while no engine is connected.", above=0)

    def check(self) -> None:
        self.schedules()

    def schedules(self) -> dict[str, Schedule]:
        return {name: coerce(f"parameters.{name}", Schedule, each) for name, each in self.parameters.items()}

    def record(self) -> dict[str, Any]:
        parameters = {name: plain(schedule) for name, schedule in self.schedules().items()}
        paths = {
            name: str(each) if hasattr(each, "__fspath__") else each for name, each in self.policies.items()
        }
        return super().record() | {"parameters": parameters, "policies": paths}


class BridgeEnv:
    """It opens once an engine has said hello. It has no state to save, so a resume starts new episodes."""

    spec: Spec

    def __init__(self, port: int, config: BridgeConfig, request: Request) -> None:
        if request.is_explicit and request.num_envs > MAX_AGENTS:
            raise ReverieError(f"A bridge has at most {MAX_AGENTS:,} slots, not {request.num_envs:,}.")
        self.config = config
        self.request = request
        self.address = f"port {port} of {config.host}"
        self.mapping = PolicyMapping(config, request.load_policy)
        self.engines: dict[Link, Engine] = {}
        self._schedules = config.schedules()
        self._status = Status()
        self._seed: int | None = None
        self._resets = 0
        self._writers: list[SlotWriter] = []
        self._waited = 0.0
        self._token = os.environ.get(TOKEN_VARIABLE, "")
        self.server = Server(config.host, port, self._token, config.timeout)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            print(f"Waiting for an engine on {self.address}.", file=sys.stderr, flush=True)
            while not self._writers:
                self._listen(IDLE_TICK_SECONDS)
            on_failure.pop_all()

    def follow(self, status: Status) -> None:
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
                engine.write_tick()
            if self.arrays.ready.any() or time.monotonic() >= until:
                return self.arrays.step()
            is_reply_due = any(link.awaits_reply for link in self.engines)
            seconds = 0.0 if is_reply_due else until - time.monotonic()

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
        is_first = not self._writers
        try:
            trained = self.mapping.admit(behaviours)
            if is_first:
                self._make_slots(trained)
            slots = {trained.name: Slots(self._reserve(trained)), **self.mapping.opponents_for(behaviours)}
        except ReverieError as error:
            if is_first:
                raise
            raise Malformed(str(error).rstrip(".")) from None
        self.engines[link] = Engine(link, behaviours, trained.name, slots)

    def _make_slots(self, trained: Behaviour) -> None:
        request = self.request
        slots = trained.agents
        if request.is_explicit:
            slots = request.num_envs * (trained.players if request.counts_games else 1)
        if slots % trained.players:
            raise ReverieError(
                f"A game has {trained.players} players, so num_envs must be a multiple, not {slots}."
            )
        self.spec = trained.spec(slots, device=request.device, info_keys=request.info_keys)
        _check_fits(self.spec)
        self.arrays = SlotArrays(self.spec, request.action_masks)
        self._writers = [SlotWriter(self.arrays, slot) for slot in range(slots)]

    def _reserve(self, trained: Behaviour) -> list[SlotWriter]:
        self._forget_the_dropped()
        taken = {writer for engine in self.engines.values() for writer in engine.trained.writers}
        free = [writer for writer in self._writers if writer not in taken]
        if len(free) < trained.agents:
            raise ReverieError(
                f"The engine has {trained.agents} agents of {trained.name}, but {len(free)} of the "
                f"{len(self._writers)} slots are free. Raise num_envs."
            )
        return free[: trained.agents]


class PolicyMapping:
    """Which policy plays which behaviour: the learner's one, and saved ones the others."""

    def __init__(self, config: BridgeConfig, load_policy: Callable[[str], Any] | None) -> None:
        self._asked = config.behaviour
        self.trained: Behaviour | None = None
        self.policies = {
            name: loaded(each, load_policy, f"policies.{name}") for name, each in config.policies.items()
        }
        if self._asked in self.policies:
            raise ReverieError(f"{self._asked} is the behaviour to train, so it cannot also be in policies.")

    def admit(self, behaviours: dict[str, Behaviour]) -> Behaviour:
        """The behaviour to train among an engine's. The first engine decides its spaces."""
        name = self._choose(behaviours) if self.trained is None else self.trained.name
        if name not in behaviours:
            raise unknown("behaviour", name, behaviours)
        if self.trained not in (None, behaviours[name]):
            raise ReverieError(f"Its {name} has other observations or actions than the first engine's.")
        for other in behaviours:
            if other not in self.policies and other != name:
                warn(f"No policy drives the behaviour {other}, so its agents get no actions.")
        self.trained = behaviours[name]
        return self.trained

    def opponents_for(self, behaviours: dict[str, Behaviour]) -> dict[str, OpponentSlots]:
        driven = {}
        for name in behaviours.keys() & self.policies.keys():
            spec = behaviours[name].spec(behaviours[name].agents)
            _check_fits(spec)
            driven[name] = OpponentSlots(policy_for(self.policies[name], spec, f"policies.{name}"), spec)
        return dict(sorted(driven.items()))

    def _choose(self, behaviours: dict[str, Behaviour]) -> str:
        for name in self.policies:
            if name not in behaviours:
                raise unknown("behaviour in policies:", name, behaviours)
        candidates = [name for name in behaviours if name not in self.policies]
        if self._asked is None and len(candidates) != 1:
            raise ReverieError(
                f"The engine has the behaviours {', '.join(behaviours)}, and a run trains one that has no "
                "policy. Name it, as in --env-kwargs.behaviour NAME."
            )
        return self._asked or candidates[0]


def _check_fits(spec: Spec) -> None:
    values = sum(math.prod(leaf.shape) for _, leaf in spaces.leaves(spec.observation_space))
    check_fits(
        8 * values * spec.num_envs, torch.device("cpu"), f"A bridge of {spec.num_envs:,} slots", "Use fewer."
    )

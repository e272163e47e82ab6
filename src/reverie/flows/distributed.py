"""Actors on Ray fill rollouts with the weights that they were last sent, while one learner updates."""

import math
import pickle
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor

from reverie.agents.base import Agent
from reverie.agents.impala import ActorsConfig
from reverie.core import tree
from reverie.core.cluster import connected
from reverie.core.errors import ReverieError, require, warn
from reverie.core.protocols import Env, State
from reverie.core.records import Metrics
from reverie.core.seeding import child_seed
from reverie.flows.actor import CPU, ActorResult, Setup, Weights, pack, unpack
from reverie.flows.actor_pool import ActorHandle, ActorPool
from reverie.flows.base import config_of
from reverie.flows.on_policy import SMALLEST_LAST_ROLLOUT, OnPolicy


class Distributed(OnPolicy):
    """One update for each rollout, in the order in which they arrive.

    Each actor calls `open_env` for its own env. `env` only gives the spec, and is closed when they start.
    Its checkpoints are those of `OnPolicy`, so a run can be resumed with any number of actors, or none.
    """

    config: ActorsConfig

    def __init__(self, env: Env, agent: Agent, open_env: Callable[[], Env] | None = None) -> None:
        config = config_of(agent, ActorsConfig, "distributed")
        if not config.actors:
            raise ReverieError("The distributed flow needs actors. Set actors to 1 or more.")
        if open_env is None:
            raise ReverieError(
                "Actors open their own envs, so they need a function that builds one. Use reverie.train, "
                "or pass Experiment the flow Distributed(env, agent, open_env)."
            )
        require("ray", "ray")
        super().__init__(env, agent)
        self._setup = _packed_setup(agent, open_env)
        self._pool: ActorPool | None = None
        self._exits = ExitStack()
        self._running_returns: dict[int, Tensor] = {}
        self._warnings: set[str] = set()
        self._bytes = 0

    def advance(self) -> Metrics | None:
        pool = self._pool or self._start()
        while not self.status.paused:
            self._ask_for_rollouts(pool)
            if (received := pool.receive()) is not None:
                return self._learn_from_actor(pool, *received)
        return None

    def finish(self) -> Metrics | None:
        """Every step that was counted has been learned from."""
        return None

    def close(self) -> None:
        try:
            self._exits.close()
        finally:
            super().close()

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        # A run that had no actors stored its episodes. They cannot move to another process.
        self.collector.stepper.drop_episodes()
        warn("The actors start new episodes, so this resume is not exact.")

    def _start(self) -> ActorPool:
        refuse_with_actors(
            record=self.attached_hooks.get("recording") is not None,
            control_period=self.attached_hooks.get("deadline") is not None,
            train_between=self.learns_between_episodes,
        )
        super().close()
        config = self.config
        cpus = math.ceil(config.actors * config.actor_cpus)
        ray = self._exits.enter_context(connected(config.ray_address, cpus))
        self._pool = ActorPool(ray, config, self._setup, self._next_seed)
        self._exits.callback(self._pool.close)
        return self._pool

    def _next_seed(self) -> int:
        self.actors_started += 1
        return child_seed(self.collector.stepper.seed or 0, "actor", self.actors_started)

    def _ask_for_rollouts(self, pool: ActorPool) -> None:
        """Keep the actors busy, but never ask for more steps than the run has left."""
        status = self.status
        weights = b""
        while (handle := pool.free_handle()) is not None:
            left = (status.total_steps or math.inf) - status.steps - pool.reserved_steps
            if left <= 0:
                return
            weights = weights or pack(Weights.of(self.agent, status))
            steps = int(min(left, self.config.rollout_steps))
            pool.ask(handle, weights, steps, overshoot=self.env.spec.num_envs - 1)
            self._bytes += len(weights)

    def _learn_from_actor(self, pool: ActorPool, handle: ActorHandle, packed: bytes) -> Metrics:
        status = self.status
        result: ActorResult = unpack(packed)
        self._count(result)
        # Before the update, so that the actor works while the learner does.
        self._ask_for_rollouts(pool)
        metrics: Metrics = {
            "policy_lag": status.updates - result.version,
            "queued_rollouts": pool.queued,
            "running_actors": len(pool.running),
            "lost_actors": pool.lost,
            "wait_seconds": pool.waited,
            "message_bytes": self._bytes + len(packed),
        }
        pool.waited = 0.0
        self._bytes = 0
        rollout = tree.to_device(result.rollout, self.env.spec.device)
        # The reward normaliser follows each slot's return, and each actor has slots of its own.
        running = self.agent.rewards.running
        running.copy_(self._running_returns.get(handle.number, torch.zeros_like(running)))
        self.observe_steps(rollout.steps)
        for hook in self.attached_hooks:
            hook.on_actor_rollout(rollout)
        self._running_returns[handle.number] = running.clone()
        worthwhile = result.is_whole or result.steps >= SMALLEST_LAST_ROLLOUT * self.config.rollout_steps
        if result.steps and (worthwhile or not status.updates):
            metrics |= self.learn([rollout])
        return metrics

    def _count(self, result: ActorResult) -> None:
        self.status.steps += result.steps
        self.status.episodes += len(result.episodes)
        self.collector.episodes.finished.extend(result.episodes)
        for message in result.warnings:
            if message not in self._warnings:
                self._warnings.add(message)
                warn(f"In an actor: {message}")


def refuse_with_actors(**is_set: bool) -> None:
    """For the options of a run that watch or steer each tick."""
    for name in is_set:
        if is_set[name]:
            raise ReverieError(
                f"{name} needs the env in the learner's process. Leave it out, or set actors=0."
            )


def _packed_setup(agent: Agent, open_env: Callable[[], Env]) -> bytes:
    setup = Setup(
        open_env=open_env,
        agent=type(agent),
        config=agent.config.replace(precision="fp32"),
        spec=replace(agent.spec, device=CPU, goals=None),
    )
    try:
        return pack(setup)
    except (TypeError, pickle.PicklingError) as error:
        raise ReverieError(
            f"The env or a part of the agent cannot be sent to an actor ({error}). Pass names or functions."
        ) from error

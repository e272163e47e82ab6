"""Collect into a replay buffer, and update in proportion to the steps: the update-to-data ratio."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from reverie.agents.base import Agent, OffPolicyConfig
from reverie.agents.memory import sequences_for
from reverie.compile.control import repeat, until, when
from reverie.core.protocols import Env
from reverie.core.records import Metrics, Transitions
from reverie.core.status import next_multiple
from reverie.flows import priorities
from reverie.flows.base import Flow, config_of
from reverie.flows.bursts import bursts_for
from reverie.flows.demos import store_demos
from reverie.flows.warmup import Warmup
from reverie.storage.replay import count_transitions
from reverie.storage.trajectories import Trajectory

# In between, the runner can stop and Dyna imagines afresh.
DEMO_UPDATES_AT_ONCE = 250


class OffPolicy(Flow):
    """Warms up, then updates from a replay buffer in step with the real steps."""

    def __init__(self, env: Env, agent: Agent, storage: Any = None) -> None:
        self.config: Any = agent.config
        self._replay_config = self._configure_replay(agent)
        super().__init__(env, agent, priorities.build_replay(env.spec, self._replay_config, storage))
        self._sequences = sequences_for(self.agent, self.storage)
        self._warmup = Warmup(self._replay_config, self.collector, self._is_untrained)
        self.collector.use(self._warmup)
        self.attached_hooks.set("warmup", self._warmup)
        self._bursts = bursts_for(self, OffPolicy) if self._replay_config.updates_per_step else None

    def _configure_replay(self, agent: Agent) -> OffPolicyConfig:
        return config_of(agent, OffPolicyConfig, "off-policy")

    def take_demos(self, trajectories: Sequence[Trajectory]) -> None:
        store_demos(self, trajectories)
        self._warmup.demo_steps += sum(map(len, trajectories))

    def advance(self) -> Metrics | None:
        if (left := self._warmup.demo_updates - self.status.updates) > 0:
            return self._run_cycle(lambda: self._learn_from_demos(min(left, DEMO_UPDATES_AT_ONCE)))
        return self._run_cycle(self._cycle)

    def finish(self) -> Metrics | None:
        """Run the updates that waited for the end of the last, unfinished episode."""
        if self.updates_due() <= 0 or not len(self.storage):
            return None
        return self._run_cycle(self._catch_up)

    def updates_due(self) -> Tensor:
        """They follow from real steps, never from ticks, so idle time changes nothing."""
        config, steps = self._replay_config, self._counters.steps
        counted = steps - steps % config.train_every - self._warmup.steps
        earned = (counted.double() * config.updates_per_step + 1e-9).long()
        return earned + self._warmup.demo_updates - self._counters.updates

    def sample(self) -> Transitions:
        return self._sample_from(self.storage, self._replay_config.batch_size)

    def _cycle(self) -> None:
        """The recorded loops come back here when the warm-up ends, and for `_prepare`."""
        while True:
            self.collector.prepare()
            is_due = self._is_learning_due()
            if is_due and self._needs_preparing():
                self._prepare()
            elif self._warmup.is_over:
                self.graphs.loop(self._collect_and_learn)
            elif is_due:
                self._catch_up()
            else:
                self.graphs.loop(self._warm_up)
            if self._is_cycle_over() and not self._is_learning_due():
                return

    def _warm_up(self) -> None:
        for _ in until(lambda: self._counters.paused | ~self._warmup.lasts() | self._is_learning_due()):
            self.observe(self.collect())

    def _collect_and_learn(self) -> None:
        """Updates that are due come before the next tick. If they need preparing, the loop ends instead."""
        is_due = self._is_learning_due()
        for _ in until(lambda: is_due | self._is_cycle_over()):
            when(~is_due, self._collect_and_observe)
            is_due.copy_(self._is_learning_due())
            if self._replay_config.updates_per_step:
                can_update = is_due & ~self._needs_preparing()
                when(can_update, lambda: self.graphs.loop(self._run_updates, self.updates_due()))
                is_due.logical_xor_(can_update)

    def _collect_and_observe(self) -> None:
        if self._bursts is None or not self._bursts.can_start(self.learns_between_episodes):
            self.observe(self.collect())
        else:
            self._bursts.run(self._steps_until_learning(), self.observe_steps)

    def _steps_until_learning(self) -> float:
        """Or fewer."""
        config, status = self._replay_config, self.status
        owed = status.updates + 1 - self._warmup.demo_updates
        earning = self._warmup.steps + math.ceil((owed - 1e-6) / config.updates_per_step)
        return next_multiple(earning - 1, config.train_every) - status.steps

    def _is_learning_due(self) -> Tensor:
        return self.graphs.loop(self._can_learn)

    def _can_learn(self) -> Tensor:
        return self._wants_to_learn() & (count_transitions(self.storage) > 0) & ~self.must_act

    def _wants_to_learn(self) -> Tensor:
        return self.updates_due() > 0

    def _is_untrained(self) -> Tensor:
        """An agent whose first update waits for an episode's end must not take over before it."""
        return (self._counters.updates == 0) & (
            self.learns_between_episodes and self._replay_config.warmup_steps > 0
        )

    def _needs_preparing(self) -> Tensor:
        return torch.tensor(False)

    def _prepare(self) -> None:
        """What only Python can do before the updates, such as fitting a model."""

    def _catch_up(self) -> None:
        if self._needs_preparing():
            self._prepare()
        self.graphs.loop(self._run_updates, self.updates_due())

    def _learn_from_demos(self, updates: int) -> None:
        self.graphs.loop(self._run_updates, torch.tensor(updates))

    def _run_updates(self, count: Tensor) -> None:
        self._report(self.learn(self._batches(count)))

    def _batches(self, count: Tensor | int) -> Iterator[Transitions]:
        for _ in repeat(count):
            batch = self.sample()
            yield batch
            priorities.write_back(batch, self._sources(), self.agent)

    def _sources(self) -> list[tuple[Any, int]]:
        """The storages that a batch comes from, each with its number of rows."""
        return [(self.storage, self._replay_config.batch_size)]

    def _sample_from(self, storage: Any, n: int) -> Transitions:
        priorities.anneal_beta(storage, self._counters)
        n_step = self._replay_config.n_step
        if self._sequences is not None:
            return self.graphs.call(self._sequences.sample, replay=storage, n=n, n_step=n_step)
        return self.graphs.call(_draw, sample=storage.sample, n=n, n_step=n_step)


def _draw(*, sample: Callable[..., Transitions], n: int, n_step: int) -> Transitions:
    """A user's storage need not know of n-step windows."""
    return sample(n) if n_step == 1 else sample(n, n_step)

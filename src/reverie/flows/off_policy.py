"""Collect into a replay, and pay the updates that those decisions are owed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reverie.agents.base import Agent
from reverie.agents.configs import OffPolicyConfig, contradiction
from reverie.compile.control import repeat, until, when
from reverie.core import tree
from reverie.core.errors import ReverieError
from reverie.core.options import plain
from reverie.core.protocols import Env
from reverie.core.records import Metrics, Spec, Transitions
from reverie.flows.base import Flow, config_of
from reverie.flows.warmup import Warmup, warmup_policy
from reverie.storage.hindsight import Hindsight, PrioritizedHindsight
from reverie.storage.prioritized import PrioritizedReplay
from reverie.storage.replay import Replay
from reverie.storage.residence import spec_for_storage

WITH_PRIORITIES = {
    Replay: PrioritizedReplay,
    PrioritizedReplay: PrioritizedReplay,
    Hindsight: PrioritizedHindsight,
}
# Between two bouts the runner can stop, and Dyna imagines afresh.
DEMO_UPDATES_AT_ONCE = 250


class OffPolicy(Flow):
    """Warms up, then updates from a replay in step with the decisions."""

    takes_demos = True

    def __init__(self, env: Env, agent: Agent, storage: Any = None) -> None:
        self.config = self.learning_config(agent)
        super().__init__(
            env,
            agent,
            self._build_storage(spec_for_storage(env.spec, self.config)) if storage is None else storage,
        )
        if self.config.prioritized and not hasattr(self.storage, "reprioritize"):
            raise ReverieError(
                f"prioritized needs a storage with `reprioritize`, not a {type(self.storage).__name__}."
            )
        if isinstance(self.storage, PrioritizedReplay):
            self._with_agents_priorities(self.storage)
        self._schedules_beta = self.config.prioritized or self._was_set("priority_beta")
        self._warmup = Warmup(warmup_policy(self.config.warmup_policy, env.spec), agent, self._warming_up)
        self.collector.use(self._warmup)

    def learning_config(self, agent: Agent) -> OffPolicyConfig:
        return config_of(agent, OffPolicyConfig, "off-policy")

    def advance(self) -> Metrics | None:
        if (left := self._demo_updates() - self.status.updates) > 0:
            return self._run_cycle(lambda: self.learn_from_demos(min(left, DEMO_UPDATES_AT_ONCE)))
        return self._run_cycle(self._cycle)

    def finish(self) -> Metrics | None:
        """Pay what the last, unfinished episode is still owed."""
        if self.owed() <= 0 or not len(self.storage):
            return None
        self.prepare_to_learn()
        return self._run_cycle(lambda: self.pay(self.owed()))

    def owed(self) -> Tensor:
        """Updates are owed for real decisions, never for ticks, so idle time changes nothing."""
        config, steps = self.config, self._counters.steps
        counted = steps - steps % config.train_every - self._warmup_steps()
        earned = (counted.double() * config.updates_per_step + 1e-9).long()
        return earned + self._demo_updates() - self._counters.updates

    def learn_from_demos(self, updates: int) -> None:
        self.pay(torch.tensor(updates))

    def pay(self, updates: Tensor) -> None:
        self.graphs.loop(self._pay, updates)

    def needs_preparing(self) -> Tensor:
        """Whether `prepare_to_learn` has something to do."""
        return torch.tensor(False)

    def prepare_to_learn(self) -> None:
        """What only Python can do before a bout of updates."""

    def _cycle(self) -> None:
        """The recorded loop comes back here when the warm-up ends, and for `prepare_to_learn`."""
        while True:
            self.collector.prepare()
            is_due = self._is_due()
            if is_due:
                self.prepare_to_learn()
            if self._warmup.is_over:
                self.graphs.loop(self._collect_and_learn)
            elif is_due:
                self.pay(self.owed())
            else:
                self.graphs.loop(self._warm_up)
            if self._is_cycle_over() and not self._is_due():
                return

    def _warm_up(self) -> None:
        for _ in until(lambda: self._counters.paused | ~self._warming_up() | self._is_due()):
            self.observe(self.collect())

    def _collect_and_learn(self) -> None:
        """A bout that is due comes before the next tick. If it needs preparing, the loop ends instead."""
        is_due = self._is_due()
        for _ in until(lambda: is_due | self._is_cycle_over()):
            when(~is_due, lambda: self.observe(self.collect()))
            is_due.copy_(self._is_due())
            pays = is_due & ~self.needs_preparing()
            when(pays, lambda: self.pay(self.owed()))
            is_due.logical_xor_(pays)

    def _is_due(self) -> Tensor:
        return self.graphs.loop(self._look_at_debt)

    def _look_at_debt(self) -> Tensor:
        storage = self.storage
        held = storage.count_transitions().cpu() if type(storage).__len__ is Replay.__len__ else len(storage)
        return (self.owed() > 0) & (held > 0) & ~(self.collector.in_episode & self.learns_between_episodes)

    def _pay(self, updates: Tensor) -> None:
        self._report(self.learn(self._batches(updates)))

    def sources(self) -> list[tuple[Any, int]]:
        """The storages that a batch comes from, each with its number of rows."""
        return [(self.storage, self.config.batch_size)]

    def sample(self) -> Transitions:
        return _join([self._sample_from(storage, rows) for storage, rows in self.sources()])

    def prioritized(self, spec: Spec, kind: Any = PrioritizedReplay, **options: Any) -> PrioritizedReplay:
        return self._with_agents_priorities(kind(spec, **options))

    def _with_agents_priorities(self, storage: Any) -> Any:
        """A replay that was built beforehand keeps what it was given, unless the agent says otherwise."""
        for name, own in storage.given.items():
            agents = getattr(self.config, option := f"priority_{name}")
            if own is not None and self._was_set(option) and plain(agents) != own:
                raise contradiction(option, plain(agents), f"storage.{name}", own)
        if storage.given["alpha"] is None and self._was_set("priority_alpha"):
            storage.alpha = self.config.priority_alpha
        return storage

    def _was_set(self, option: str) -> bool:
        return plain(getattr(self.config, option)) != plain(getattr(OffPolicyConfig(), option))

    def _warming_up(self) -> Tensor:
        """An agent whose first update has been put off must not take over untrained."""
        is_wanted = not self.starts_trained or self.config.warmup_policy.source is not None
        may_be_put_off = self.learns_between_episodes and self.config.warmup_steps > 0
        is_put_off = (self._counters.updates == 0) & may_be_put_off
        return ((self._counters.steps < self._warmup_steps()) | is_put_off) & is_wanted

    def _warmup_steps(self) -> int:
        return max(self.config.warmup_steps - self.demo_steps, 0)

    def _demo_updates(self) -> int:
        """Recorded steps are owed updates as real ones are, up to a limit."""
        return min(int(self.demo_steps * self.config.updates_per_step), self.config.demo_updates)

    def _build_storage(self, spec: Spec) -> Any:
        choice = self.config.storage
        if self.config.prioritized and choice.is_factory and choice.source in WITH_PRIORITIES:
            return self.prioritized(spec, WITH_PRIORITIES[choice.source], **choice.keywords())
        return choice.build(spec)

    def _sample_from(self, storage: Any, n: int) -> Transitions:
        if self._schedules_beta and isinstance(storage, PrioritizedReplay) and storage.given["beta"] is None:
            storage.beta.fill_(self.config.priority_beta.as_tensor(self._counters))
        return self.graphs.call(_draw, sample=storage.sample, n=n, n_step=self.config.n_step)

    def _batches(self, count: Tensor | int) -> Iterator[Transitions]:
        for _ in repeat(count):
            batch = self.sample()
            yield batch
            if getattr(batch, "index", None) is not None:
                self._reprioritize(batch)

    def _reprioritize(self, batch: Any) -> None:
        if batch.error is None:
            raise ReverieError(
                f"{type(self.agent).__name__} cannot learn from priorities: its update must reduce "
                "the loss with batch.weighted_mean(losses, errors)."
            )
        storages, sizes = zip(*self.sources(), strict=True)
        for storage, index, errors in zip(
            storages, batch.index.split(sizes), batch.error.split(sizes), strict=True
        ):
            self.graphs.call(storage.reprioritize, index, errors)


def _draw(*, sample: Callable[..., Transitions], n: int, n_step: int) -> Transitions:
    """A user's storage need not know of n-step windows."""
    return sample(n) if n_step == 1 else sample(n, n_step)


def _join(parts: list[Transitions]) -> Transitions:
    if len(parts) == 1:
        return parts[0]
    # Only real steps have infos, and only the learner's own decisions have extras.
    shared = [key for key in parts[0].extras if all(key in part.extras for part in parts)]
    parts = [replace(part, info={}, extras={key: part.extras[key] for key in shared}) for part in parts]
    if any(part.action_mask is None for part in parts):
        # Imagined steps have masks only from the fit after the first real one.
        parts = [replace(part, action_mask=None, next_action_mask=None) for part in parts]
    return tree.concatenate(*parts)

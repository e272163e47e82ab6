"""Collect into a replay, and pay the updates that those decisions are owed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from reverie.agents.base import Agent
from reverie.agents.configs import OffPolicyConfig
from reverie.core import tree
from reverie.core.errors import ReverieError
from reverie.core.protocols import Env
from reverie.core.records import Metrics, Spec, Transitions
from reverie.flows.base import Flow, config_of
from reverie.flows.warmup import Warmup, warmup_policy
from reverie.storage.hindsight import Hindsight, PrioritizedHindsight
from reverie.storage.prioritized import PrioritizedReplay
from reverie.storage.replay import Replay
from reverie.storage.residence import can_capture, spec_for_storage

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
        self.collector.use(
            Warmup(warmup_policy(self.config.warmup_policy, env.spec), agent, self._warming_up)
        )

    def learning_config(self, agent: Agent) -> OffPolicyConfig:
        return config_of(agent, OffPolicyConfig, "off-policy")

    def advance(self) -> Metrics | None:
        if (left := self._demo_updates() - self.status.updates) > 0:
            return self.learn_from_demos(min(left, DEMO_UPDATES_AT_ONCE))
        while True:
            self.observe(self.collect())
            if self.owed() > 0 and len(self.storage) and not self.must_act:
                return self.pay(self.owed())
            if self.status.paused:
                return None

    def finish(self) -> Metrics | None:
        """Pay what the last, unfinished episode is still owed."""
        super().finish()
        return self.pay(self.owed()) if self.owed() > 0 and len(self.storage) else None

    def owed(self) -> int:
        """Updates are owed for real decisions, never for ticks, so idle time changes nothing."""
        config = self.config
        counted = self.status.steps - self.status.steps % config.train_every
        earned = int((counted - self._warmup_steps()) * config.updates_per_step + 1e-9)
        return earned + self._demo_updates() - self.status.updates

    def learn_from_demos(self, updates: int) -> Metrics:
        return self.pay(updates)

    def pay(self, updates: int) -> Metrics:
        return self.learn(self._batches(updates))

    def sources(self) -> list[tuple[Any, int]]:
        """The storages that a batch comes from, each with its number of rows."""
        return [(self.storage, self.config.batch_size)]

    def sample(self) -> Transitions:
        return _join([self._sample_from(storage, rows) for storage, rows in self.sources()])

    def prioritized(self, spec: Spec, kind: Any = PrioritizedReplay, **options: Any) -> PrioritizedReplay:
        options.setdefault("alpha", self.config.priority_alpha)
        return kind(spec, **options)

    def _warming_up(self) -> bool:
        """An agent whose first update has been put off must not take over untrained."""
        if self.starts_trained and self.config.warmup_policy.source is None:
            return False
        put_off = self.learns_between_episodes and self.config.warmup_steps > 0 and not self.status.updates
        return self.status.steps < self._warmup_steps() or put_off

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
        if self.config.prioritized and isinstance(storage, PrioritizedReplay):
            storage.beta.fill_(self.config.priority_beta(self.status))
        if self._captures(storage):
            # A copy of the record, which an update adds its errors to.
            return replace(self.graphs.call(self._draw, n=n, columns=storage.table.column_count))
        # A user's storage need not know of n-step windows.
        return storage.sample(n) if self.config.n_step == 1 else storage.sample(n, self.config.n_step)

    def _captures(self, storage: Any) -> bool:
        return self.graphs.fixed_shapes and storage is self.storage and can_capture(storage)

    def _draw(self, *, n: int, columns: int) -> Transitions:
        """A new column, as of an env's first action mask, needs a new graph."""
        return self.storage.sample(n, self.config.n_step)

    def _batches(self, count: int) -> Iterator[Transitions]:
        for _ in range(count):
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
            if self._captures(storage):
                self.graphs.call(storage.reprioritize, index, errors)
            else:
                storage.reprioritize(index, errors)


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

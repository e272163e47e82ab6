"""Fill a rollout, learn from it, throw it away."""

from typing import Any

from reverie.agents.base import Agent
from reverie.agents.configs import OnPolicyConfig
from reverie.core import tree
from reverie.core.errors import warn
from reverie.core.protocols import Env, State
from reverie.core.records import Decision, Metrics, Rollout, Step
from reverie.flows.base import Flow, config_of
from reverie.storage.residence import spec_for_storage
from reverie.storage.rollout import RolloutStorage

# Several epochs on a handful of rows would harm the final policy.
SMALLEST_LAST_ROLLOUT = 0.25


class OnPolicy(Flow):
    """Fills a rollout, learns from it, and drops it."""

    def __init__(self, env: Env, agent: Agent, storage: Any = None) -> None:
        self.config = config_of(agent, OnPolicyConfig, "on-policy")
        if storage is None:
            storage = self.config.storage.build(
                spec_for_storage(env.spec, self.config), self.config.rollout_steps
            )
        super().__init__(env, agent, storage)
        # More than one waits only while learning is put off to the end of an episode.
        self._rollouts: list[Rollout] = []
        self._has_warned = False
        self._most_rows = 0
        """In the storage, if every slot gave one in every tick."""

    def advance(self) -> Metrics | None:
        while True:
            self.collect()
            self._most_rows += self.env.spec.num_envs
            if self._is_full():
                self._warn_of_short_rollout()
                self._most_rows = 0
                self._rollouts.append(self.storage.drain())
            if self._rollouts and not self.must_act:
                return self._learn_from_rollouts()
            if self.status.paused:
                return None

    def finish(self) -> Metrics | None:
        worthwhile = len(self.storage) >= SMALLEST_LAST_ROLLOUT * self.config.rollout_steps
        if worthwhile or not (self.status.updates or self._rollouts):
            self._rollouts.append(self.storage.drain())
        return self._learn_from_rollouts()

    def _is_full(self) -> bool:
        # Too few ticks to fill it need no look at the device.
        if type(self.storage) is RolloutStorage and self._most_rows < self.storage.decisions:
            return False
        return bool(self.storage.full)

    def _warn_of_short_rollout(self) -> None:
        if self._has_warned or not isinstance(self.storage, RolloutStorage):
            return
        if len(self.storage) < self.storage.decisions / 2:
            self._has_warned = True
            warn(
                f"A rollout ended at {len(self.storage):,} of its {self.storage.decisions:,} steps, because "
                "most slots idle while a few fill their share. If that lasts, lower num_envs or raise "
                "rollout_steps."
            )

    def _learn_from_rollouts(self) -> Metrics | None:
        rollouts, self._rollouts = self._rollouts, []
        for rollout in rollouts:
            self.show(rollout.steps)
        return self.learn(rollout for rollout in rollouts if rollout.valid.any()) or None

    def state_dict(self) -> State:
        waiting = [(vars(each.steps), vars(each.decisions), each.valid) for each in self._rollouts]
        return super().state_dict() | {"_rollouts": waiting}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._most_rows = getattr(self.storage, "decisions", 0)
        rollouts = [
            Rollout(steps=Step(**steps), decisions=Decision(**decisions), valid=valid)
            for steps, decisions, valid in state["_rollouts"]
        ]
        self._rollouts = [tree.to_device(rollout, self.env.spec.device) for rollout in rollouts]

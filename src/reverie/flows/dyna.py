"""Dyna with an off-policy learner: each batch mixes a real replay and an imagined one."""

from typing import Any

import torch
from torch import Tensor

from reverie.agents.base import Agent
from reverie.agents.configs import OffPolicyConfig
from reverie.agents.dyna import Dyna, DynaConfig
from reverie.core.protocols import Env, State
from reverie.core.records import Metrics, Spec
from reverie.flows.base import config_of
from reverie.flows.imagination import Imagination
from reverie.flows.modeller import Modeller
from reverie.flows.off_policy import OffPolicy
from reverie.storage.replay import Replay


class DynaFlow(OffPolicy):
    """As the off-policy flow, but it also fits the model, and mixes imagined steps into each batch."""

    agent: Dyna

    def __init__(self, env: Env, agent: Dyna, storage: Any = None) -> None:
        self.dyna = config_of(agent, DynaConfig, "dyna")
        super().__init__(env, agent, storage)
        self.modeller = Modeller(agent, self.storage, self.status)
        if self.bonuses is not None:
            self.bonuses.real_source = self.storage.sample_evenly
        self._fit_at = torch.tensor(0)
        self._has_imagined = False
        # The longest first, so that a replay that will not fit is refused before any real step.
        self._make_room(round(max(self.dyna.horizon.start, self.dyna.horizon.end)))

    def learning_config(self, agent: Agent) -> OffPolicyConfig:
        return config_of(agent.learner, OffPolicyConfig, "dyna")  # type: ignore[arg-type]

    def advance(self) -> Metrics | None:
        if self.demo_steps and not self.modeller.fits:
            return self._run_cycle(self.prepare_to_learn)
        return super().advance()

    def learn_from_demos(self, updates: int) -> None:
        self._report(self._imagine())
        super().learn_from_demos(updates)

    def needs_preparing(self) -> Tensor:
        return self._counters.steps >= self._fit_at

    def prepare_to_learn(self) -> None:
        if self.modeller.due:
            self._report(self.checked(self.modeller.fit()) | self._imagine())

    def finish(self) -> Metrics | None:
        metrics = super().finish() or {}
        audit = self.modeller.audit()
        self._report(audit)
        return metrics | audit

    def sources(self) -> list[tuple[Any, int]]:
        size = self.config.batch_size
        real = round(size * self.dyna.real_share) if self._has_imagined else size
        return [
            (storage, rows) for storage, rows in [(self.storage, real), (self.imagined, size - real)] if rows
        ]

    def load_state_dict(self, state: State) -> None:
        self._make_room(state["horizon"])
        super().load_state_dict(state)
        self._catch_up()

    def _imagine(self) -> Metrics:
        horizon = round(self.dyna.horizon(self.status))
        if horizon != self.horizon:
            self._make_room(horizon)
        self._imagination.env.action_mask = self.modeller.legality
        diverged = self._imagination.play()
        self._catch_up()
        return {"model_diverged": diverged, "horizon": horizon}

    def _catch_up(self) -> None:
        """Tell the recorded loop what Python has done."""
        self._fit_at.fill_(self.modeller.due_at)
        self._has_imagined = len(self.imagined) > 0

    def _make_room(self, horizon: int) -> None:
        """An empty imagined replay that holds `keep_fits` episodes of this length for each slot."""

        def build(spec: Spec) -> Replay:
            capacity = spec.num_envs * (horizon + 1) * self.dyna.keep_fits
            return (self.prioritized if self.config.prioritized else Replay)(spec, capacity=capacity)

        # They hold the replay that is given up.
        self.graphs.release()
        self.horizon = horizon
        self._imagination = Imagination(self.agent, self.modeller, horizon, build)
        self.prepare_for_bonuses(self._imagination.collector)
        self.imagined = self._imagination.storage

"""Dyna with an off-policy learner: each batch mixes a real replay and an imagined one."""

from typing import Any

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
        # The longest first, so that a replay that will not fit is refused before any real step.
        self._make_room(round(max(self.dyna.horizon.start, self.dyna.horizon.end)))

    def learning_config(self, agent: Agent) -> OffPolicyConfig:
        return config_of(agent.learner, OffPolicyConfig, "dyna")  # type: ignore[arg-type]

    def advance(self) -> Metrics | None:
        if self.demo_steps and not self.modeller.fits:
            return self.pay(0)
        return super().advance()

    def learn_from_demos(self, updates: int) -> Metrics:
        return self._imagine() | super().learn_from_demos(updates)

    def pay(self, updates: int) -> Metrics:
        metrics: Metrics = {}
        if self.modeller.due:
            metrics = self.checked(self.modeller.fit()) | self._imagine()
        return metrics | super().pay(updates)

    def finish(self) -> Metrics | None:
        return (super().finish() or {}) | self.modeller.audit()

    def sources(self) -> list[tuple[Any, int]]:
        size = self.config.batch_size
        real = round(size * self.dyna.real_share) if len(self.imagined) else size
        return [
            (storage, rows) for storage, rows in [(self.storage, real), (self.imagined, size - real)] if rows
        ]

    def load_state_dict(self, state: State) -> None:
        self._make_room(state["horizon"])
        super().load_state_dict(state)

    def _imagine(self) -> Metrics:
        horizon = round(self.dyna.horizon(self.status))
        if horizon != self.horizon:
            self._make_room(horizon)
        self._imagination.env.action_mask = self.modeller.legality
        return {"model_diverged": self._imagination.play(), "horizon": horizon}

    def _make_room(self, horizon: int) -> None:
        """An empty imagined replay that holds `keep_fits` episodes of this length for each slot."""

        def build(spec: Spec) -> Replay:
            capacity = spec.num_envs * (horizon + 1) * self.dyna.keep_fits
            return (self.prioritized if self.config.prioritized else Replay)(spec, capacity=capacity)

        self.horizon = horizon
        self._imagination = Imagination(self.agent, self.modeller, horizon, build)
        self.prepare_for_bonuses(self._imagination.collector)
        self.imagined = self._imagination.storage

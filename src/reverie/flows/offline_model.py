"""Fit a model to recorded steps alone, and plan or learn in it."""

from collections.abc import Sequence
from typing import Any

from reverie.agents.base import Agent
from reverie.agents.dyna import Dyna
from reverie.agents.model_based import ModelBasedAgent
from reverie.core.errors import ReverieError
from reverie.core.metrics import check_finite
from reverie.core.records import Metrics, Spec, Transitions
from reverie.flows.imagination import Imagination
from reverie.flows.model_flow import join_batches
from reverie.flows.model_trainer import ModelTrainer
from reverie.flows.offline import UPDATES_A_CYCLE, Offline
from reverie.storage.replay import Replay
from reverie.storage.trajectories import Trajectory

FITS_BEFORE_LEARNING = 10
IMAGINE_EVERY = 5 * UPDATES_A_CYCLE


class OfflinePlanning(Offline):
    """A planner has nothing to learn but its model, so `steps` count the model's updates."""

    agent: ModelBasedAgent

    def _check_agent(self, agent: Agent) -> None:
        """`offline_flow_for` has."""

    def take_demos(self, trajectories: Sequence[Trajectory]) -> None:
        super().take_demos(trajectories)
        self.model_trainer = ModelTrainer(self.agent, self.storage, self.status, is_offline=True)

    def advance(self) -> Metrics | None:
        status = self.status
        metrics = self._fit()
        left = (status.total_steps or self.agent.default_steps + status.steps) - status.steps
        # A model that takes no gradient steps is fitted once.
        status.steps += min(int(metrics.get("model_updates", left)), left)
        status.updates += 1
        return metrics

    def _fit(self) -> Metrics:
        return (
            self._run_cycle(lambda: self._report(check_finite(self.model_trainer.fit(), self.status))) or {}
        )


class OfflineDyna(OfflinePlanning):
    """The model is fitted first. Then `steps` count the learner's updates, on real and imagined steps."""

    agent: Dyna

    def take_demos(self, trajectories: Sequence[Trajectory]) -> None:
        super().take_demos(trajectories)
        config = self.agent.config
        horizon = round(config.horizon.end)

        def build(spec: Spec) -> Replay:
            return Replay(spec, capacity=spec.num_envs * (horizon + 1) * config.keep_fits)

        self._imagination = Imagination(self.agent, self.model_trainer, horizon, build, self.attached_hooks)
        self.imagined = self._imagination.storage

    def advance(self) -> Metrics | None:
        if self.model_trainer.fits < FITS_BEFORE_LEARNING:
            return self._fit()
        if self.status.steps % IMAGINE_EVERY == 0:
            self.row_sums.add({"model_diverged": self._imagination.play()})
            if not len(self.imagined):
                raise ReverieError(
                    "Every imagined episode diverged at once, so the model is of no use. Try iql."
                )
        return Offline.advance(self)

    def _sample(self, n: int) -> Transitions:
        real = round(n * self.agent.config.real_share)
        sources = [(self.storage, real), (self.imagined, n - real)]
        return join_batches([storage.sample(rows, self.config.n_step) for storage, rows in sources if rows])


def offline_flow_for(agent: Agent) -> Any:
    """What `flow="offline"` stands for."""
    if isinstance(agent, Dyna) and not agent.config.is_on_policy:
        return OfflineDyna
    return OfflinePlanning if isinstance(agent, ModelBasedAgent) and agent.is_planner else Offline

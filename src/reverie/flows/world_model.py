"""The off-policy loop for an agent that learns a world model in its updates, with a check of that model."""

from typing import Any

import torch
from torch import Tensor

from reverie.agents.base import Agent
from reverie.core.errors import ReverieError
from reverie.core.protocols import Env, declares
from reverie.core.records import Metrics, Rollout
from reverie.core.seeding import forked
from reverie.flows.hooks import Hook
from reverie.flows.off_policy import OffPolicy
from reverie.models.audit import SHOWN_DIMENSIONS, Foresight
from reverie.storage.replay import Replay

SEQUENCES = 16
# Real steps that a model with a memory sees, before it predicts the others.
CONTEXT = 5
HORIZON = 15
LOGGED_HORIZONS = (1, 3, 15)
FIXED_SEED = 0


class WorldModelFlow(OffPolicy):
    """The off-policy loop on replayed sequences, which also logs how far ahead the model foresees."""

    def __init__(self, env: Env, agent: Agent, storage: Any = None) -> None:
        if not hasattr(agent, "foresee"):
            raise ReverieError(
                f"The world-model flow trains td-mpc2 and dreamer, not {type(agent).__name__}."
            )
        super().__init__(env, agent, storage)
        if not isinstance(self.storage, Replay) or declares(self.storage, "relabels_goals"):
            raise ReverieError(
                f"A world model learns from the sequences of a plain reverie.Replay, not from a "
                f"{type(self.storage).__name__}."
            )
        self.storage.shows_windows |= getattr(agent, "needs_windows", False)
        self.attached_hooks.set("foresight", ForesightCheck(agent, self.storage))


class ForesightCheck(Hook):
    """Plays replayed actions in the model, with no feedback. It draws none of the run's random numbers."""

    def __init__(self, agent: Any, replay: Replay) -> None:
        self._agent = agent
        self._replay = replay

    def take_metrics(self) -> Metrics:
        trace = self.trace()
        columns = {"model_error": "errors", "model_reward_error": "reward_errors"} if trace else {}
        return {
            f"{column}_{ahead}": trace[key][ahead - 1]
            for column, key in columns.items()
            for ahead in LOGGED_HORIZONS
            if ahead <= len(trace[key])
        }

    def trace(self) -> dict[str, Any]:
        """For `model.png`: the errors by horizon, and the longest sequence, real and predicted."""
        if not len(self._replay):
            return {}
        rollout, foresight, alive = self._foresee()
        steps = int(alive.any(1).sum())
        if not steps:
            return {}
        real_reward = rollout.steps.reward[CONTEXT + 1 :]
        deviation = foresight.real[alive].var(0, correction=0).mean().sqrt()
        gaps = (foresight.predicted - foresight.real).square().mean(2)
        # Of the longest sequences, the one in which most happens, and of its numbers those that move most.
        motion = foresight.real[:steps].var(0, correction=0)
        shown = int(torch.where(alive[steps - 1], motion.sum(1), -1.0).argmax())
        dimensions = motion[shown].argsort(descending=True, stable=True)[:SHOWN_DIMENSIONS].sort().values
        real, predicted = (
            torch.cat([numbers[:steps, shown, dimensions], reward[:steps, shown, None]], dim=1).T
            for numbers, reward in ((foresight.real, real_reward), (foresight.predicted, foresight.reward))
        )
        return {
            "names": [foresight.name_of(index) for index in dimensions.tolist()],
            "errors": (_root_means(gaps, alive) / torch.where(deviation > 0, deviation, 1.0))[
                :steps
            ].tolist(),
            "reward_errors": _root_means((foresight.reward - real_reward).square(), alive)[:steps].tolist(),
            "real": real.tolist(),
            "predicted": predicted.unsqueeze(1).tolist(),
        }

    def dreams(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """Real and imagined `[steps, sequences, ...]` images, and which of them lie within their episode."""
        if not len(self._replay):
            return None
        _, foresight, alive = self._foresee()
        return None if foresight.images is None else (*foresight.images, alive)

    @torch.no_grad()
    def _foresee(self) -> tuple[Rollout, Foresight, Tensor]:
        with forked(self._replay.spec.device, FIXED_SEED):
            rollout = self._replay.sample_sequences(SEQUENCES, CONTEXT + HORIZON)
            foresight = self._agent.foresee(rollout, CONTEXT)
        return rollout, foresight, rollout.valid[CONTEXT + 1 :].cumprod(0).bool()


def _root_means(squares: Tensor, alive: Tensor) -> Tensor:
    return (torch.where(alive, squares, 0.0).sum(1) / alive.sum(1).clamp(min=1)).sqrt()

"""How intrinsic rewards reach any agent's loss: as part of the rewards of the batch that it is given."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reverie.agents.base import Agent
from reverie.core import tree
from reverie.core.devices import using_threads
from reverie.core.errors import ReverieError
from reverie.core.protocols import State
from reverie.core.records import EPISODIC, Decision, Metrics, Moves, Rollout, Spec, Transitions
from reverie.core.seeding import child_seed, forked
from reverie.core.status import Status
from reverie.explore.intrinsic.base import Senses
from reverie.explore.intrinsic.explorer import MINIBATCH, Explorer, Novelty


class Bonuses:
    """The task's reward is clipped and scaled first, so that neither touches the bonus."""

    def __init__(self, learner: Agent, spec: Spec, status: Status) -> None:
        config = learner.config
        self.scaling = learner.rewards
        self.scaling.is_applied_by_flow = True
        self.reward_free = config.reward_free
        self.status = status
        with forked(torch.device("cpu"), child_seed(learner.weights_seed, "bonuses")), using_threads(1):
            senses = Senses(
                spec, config.image_layout, getattr(config, "rollout_steps", None), config.scale_images
            )
            self.explorer = Explorer(config.intrinsic, senses, config.reward_free).to(spec.device)
        self.novelty = Novelty(self.explorer, spec.num_envs, spec.max_episode_steps, spec.device)
        self.real_source: Callable[[int], Transitions] | None = None
        """Where batches hold imagined steps: what gives real ones, which alone are learned from."""

    def imagining(self, spec: Spec) -> Novelty:
        """The episodic memories for a model's env."""
        return Novelty(self.explorer, spec.num_envs, spec.max_episode_steps, spec.device, real=self.novelty)

    def added_to(self, batch: Any) -> tuple[Any, Metrics]:
        """A copy of the batch, with the rewards that are to be learned from."""
        if isinstance(batch, Rollout):
            reward, metrics = self._rewards(batch.steps.reward, batch.valid, moves_of_rollout(batch))
            decisions = Decision(batch.decisions.action, _without_episodic(batch.decisions.extras))
            return replace(batch, steps=replace(batch.steps, reward=reward), decisions=decisions), metrics
        if not isinstance(batch, Transitions):
            raise ReverieError(f"A bonus is added to a Rollout or Transitions, not a {type(batch).__name__}.")
        reward, metrics = self._rewards(batch.reward, batch.valid, moves_of_transitions(batch))
        return replace(batch, reward=reward, extras=_without_episodic(batch.extras), window=None), metrics

    def _rewards(self, raw: Tensor, valid: Tensor, moves: Moves) -> tuple[Tensor, Metrics]:
        task = torch.zeros_like(raw) if self.reward_free else self.scaling.scaled(raw)
        if not len(moves):
            return task, {}
        losses: Metrics = {}
        if self.real_source is not None and (self.explorer.wants_real_moves or not self.explorer.learned):
            real = moves_of_transitions(self.real_source(max(len(moves), MINIBATCH)))
            _, losses = self.explorer.score(real, self.status, real=True)
        bonus, metrics = self.explorer.score(moves, self.status, real=self.real_source is None)
        return task + torch.zeros_like(raw).masked_scatter_(valid, bonus), losses | metrics

    def state_dict(self) -> State:
        return {"explorer": self.explorer.state_dict(), "novelty": self.novelty.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.explorer.load_state_dict(state["explorer"])
        self.novelty.load_state_dict(state["novelty"])


def moves_of_rollout(rollout: Rollout) -> Moves:
    ends = rollout.valid.flatten().nonzero().squeeze(1)
    obs, action, extras = tree.map_leaves(
        lambda leaf: leaf.flatten(0, 1),
        (rollout.steps.obs, rollout.decisions.action, _episodic(rollout.decisions.extras)),
    )
    return Moves(
        obs=tree.take(obs, ends - rollout.valid.shape[1]),
        action=tree.take(action, ends),
        next_obs=tree.take(obs, ends),
        episodic=tree.take(extras, ends),
    )


def moves_of_transitions(batch: Transitions) -> Moves:
    """One for each valid step of each window."""
    if batch.window is not None:
        return tree.take(batch.window, batch.valid.flatten().nonzero().squeeze(1))
    if batch.valid.shape[1] > 1:
        raise ReverieError("With n_step above 1, a bonus needs a reverie.Replay, which shows every step.")
    return Moves(
        obs=batch.obs, action=batch.action, next_obs=batch.next_obs, episodic=_episodic(batch.extras)
    )


def _episodic(extras: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in extras.items() if name.startswith(EPISODIC)}


def _without_episodic(extras: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: value for name, value in extras.items() if not name.startswith(EPISODIC)}

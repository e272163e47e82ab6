"""How intrinsic rewards reach any agent's loss: as part of the rewards of the batch that it is given."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reverie.agents.base import Agent, AgentConfig, OnPolicyConfig
from reverie.compile.control import needs_python
from reverie.core import action_history, tree
from reverie.core.devices import using_threads
from reverie.core.errors import ReverieError
from reverie.core.graphs import Graphs
from reverie.core.protocols import State
from reverie.core.records import EPISODIC, Decision, Metrics, Moves, Rollout, Step, Transitions
from reverie.core.seeding import child_seed, forked
from reverie.core.tree import Tree
from reverie.explore.intrinsic.base import Senses
from reverie.explore.intrinsic.explorer import MINIBATCH, Explorer, Novelty
from reverie.flows.collector import Collector
from reverie.flows.hooks import Hook, Update
from reverie.storage.replay import Replay

IN_PYTORCH = "a bonus runs in PyTorch"


def bonuses_for(learner: Agent, collector: Collector) -> "Bonuses | None":
    config = learner.config
    if not isinstance(config, AgentConfig):
        return None
    if config.reward_free and not config.intrinsic.members:
        raise ReverieError("reward_free needs a bonus to learn from. Name one, as in --intrinsic rnd.")
    return Bonuses(learner, collector) if config.intrinsic.members else None


class EpisodicBonuses(Hook):
    """Scores each tick of a collector, for its storage to keep among the extras and show in its batches."""

    def __init__(self, explorer: Explorer, collector: Collector, real: Novelty | None = None) -> None:
        self.spec = spec = collector.env.spec
        self.novelty = Novelty(explorer, spec.num_envs, spec.max_episode_steps, spec.device, real=real)
        if isinstance(collector.storage, Replay):
            collector.storage.shows_windows = True

    def before_storing(self, decision: Decision, step: Step) -> Decision:
        needs_python("a bonus scores each tick")
        return Decision(
            decision.action, decision.extras | self.novelty(replace(step, obs=self._sensed(step.obs)))
        )

    def _sensed(self, obs: Tree) -> Tree:
        """Past actions are no news, and would tell an inverse model its answer."""
        return action_history.split(self.spec, obs)[0]


class Bonuses(EpisodicBonuses):
    """The task's reward is clipped and scaled first, so that neither touches the bonus."""

    def __init__(self, learner: Agent, collector: Collector) -> None:
        config, spec = learner.config, collector.env.spec
        self.scaling = learner.rewards
        self._keeps_windows = getattr(learner, "needs_windows", False)
        self.reward_free = config.reward_free
        self.status = collector.status
        with forked(torch.device("cpu"), child_seed(learner._weights_seed, "bonuses")), using_threads(1):
            rollout_steps = config.rollout_steps if isinstance(config, OnPolicyConfig) else None
            senses = Senses(
                action_history.without_history(spec), config.image_layout, rollout_steps, config.scale_images
            )
            self.explorer = Explorer(config.intrinsic, senses, config.reward_free).to(spec.device)
        super().__init__(self.explorer, collector)
        self._real_storage = collector.storage
        self.real_source: Callable[[int], Transitions] | None = None
        """Where batches hold imagined steps: what gives real ones, which alone are learned from."""

    def in_imagination(self, collector: Collector) -> Hook:
        self.real_source = self._real_storage.sample_evenly
        return EpisodicBonuses(self.explorer, collector, real=self.novelty)

    def on_steps(self, steps: Step, graphs: Graphs) -> None:
        needs_python(IN_PYTORCH)
        self.explorer.observe(replace(steps, obs=self._sensed(steps.obs)))

    def around_update(self, update: Update, batch: Any) -> Metrics:
        needs_python(IN_PYTORCH)
        rewarded, metrics = self.added_to(batch)
        with self.scaling.bypassed():
            metrics |= update(rewarded)
        if isinstance(batch, Transitions):
            batch.error = rewarded.error
        return metrics

    def added_to(self, batch: Any) -> tuple[Any, Metrics]:
        """A copy of the batch, with the rewards that are to be learned from."""
        if isinstance(batch, Rollout):
            reward, metrics = self._rewards(batch.steps.reward, batch.valid, moves_of_rollout(batch))
            decisions = Decision(batch.decisions.action, _without_episodic(batch.decisions.extras))
            return replace(batch, steps=replace(batch.steps, reward=reward), decisions=decisions), metrics
        if not isinstance(batch, Transitions):
            raise ReverieError(f"A bonus is added to a Rollout or Transitions, not a {type(batch).__name__}.")
        reward, metrics = self._rewards(batch.reward, batch.valid, moves_of_transitions(batch))
        window = batch.window if self._keeps_windows else None
        extras = _without_episodic(batch.extras)
        return replace(batch, reward=reward, task_reward=batch.reward, extras=extras, window=window), metrics

    def _rewards(self, raw: Tensor, valid: Tensor, moves: Moves) -> tuple[Tensor, Metrics]:
        task = torch.zeros_like(raw) if self.reward_free else self.scaling(raw)
        if not len(moves):
            return task, {}
        losses: Metrics = {}
        if self.real_source is not None and (self.explorer.wants_real_moves or not self.explorer.learned):
            real = moves_of_transitions(self.real_source(max(len(moves), MINIBATCH)))
            _, losses = self.explorer.score(self._sensed_moves(real), self.status, real=True)
        bonus, metrics = self.explorer.score(
            self._sensed_moves(moves), self.status, real=self.real_source is None
        )
        return task + torch.zeros_like(raw).masked_scatter_(valid, bonus), losses | metrics

    def _sensed_moves(self, moves: Moves) -> Moves:
        return replace(moves, obs=self._sensed(moves.obs), next_obs=self._sensed(moves.next_obs))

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

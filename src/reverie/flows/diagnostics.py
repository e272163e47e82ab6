"""What a run measures of its rewards, inputs and actions, for any agent. `reverie doctor` reads it."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.agents.base import Agent
from reverie.agents.memory import critic_keys, has_memory
from reverie.compile.control import when
from reverie.core import spaces, tree
from reverie.core.graphs import EAGER, Graphs
from reverie.core.protocols import State
from reverie.core.records import Metrics, Rollout, Spec, Step
from reverie.core.state import attribute_state, load_attribute_state
from reverie.core.tree import Tree
from reverie.flows.collector import Collector
from reverie.flows.first_steps import FirstSteps
from reverie.flows.hooks import Hook
from reverie.nets.actions import bounded
from reverie.nets.features import Inputs
from reverie.nets.normalizers import Rewards

MOST_OBSERVATIONS = 64
# Wide enough to hold most actions that noise has pushed back from a bound.
EDGE_FRACTION = 0.1


class Diagnostics(Hook):
    """Its sums stay on the device until a row of metrics takes them, and it draws no random number."""

    first_steps: FirstSteps | None = None

    def __init__(self, learner: Agent, spec: Spec) -> None:
        # A user's agent may have put something else in their place.
        inputs, rewards = (learner.inputs, learner.rewards) if learner.has_normalizers else (None, None)
        self._inputs = inputs if isinstance(inputs, Inputs) else None
        self._rewards = rewards if isinstance(rewards, Rewards) else None
        self._blank_obs = spaces.blank(spec.observation_space, 1, spec.device)
        self._edges: dict[spaces.Path, Tensor] = {}
        self._bounded_numbers = 0
        for path, leaf in spaces.leaves(spec.action_space):
            if isinstance(leaf, Box):
                edges = _edges_of(leaf)
                self._edges[path] = torch.as_tensor(edges, dtype=torch.float32, device=spec.device)
                self._bounded_numbers += int(np.isfinite(edges[0]).sum())
        unread = critic_keys(learner.config)
        if FirstSteps.suits(spec, unread) and not has_memory(learner.config):
            self.first_steps = FirstSteps(spec, unread)
        self.reward_min = torch.full((), math.inf, device=spec.device)
        self.reward_max = torch.full((), -math.inf, device=spec.device)
        self.input_size = torch.zeros((), device=spec.device)
        self.has_input_size = torch.tensor(False)
        self.actions = torch.zeros((), dtype=torch.int64, device=spec.device)
        self.numbers_at_edge = torch.zeros_like(self.actions)

    def on_steps(self, steps: Step, graphs: Graphs = EAGER) -> None:
        """Every real `[T, N]` step comes by once, so that not even a single rare reward is missed."""
        graphs.call(self._track_rewards, steps.reward, steps.ready & ~steps.first)
        if self._inputs is not None:
            when(~self.has_input_size, lambda: self.input_size.copy_(self._largest_input(steps)))
            self.has_input_size.fill_(True)

    def _track_rewards(self, reward: Tensor, earned: Tensor) -> None:
        self.reward_min.clamp_(max=torch.where(earned, reward, math.inf).amin())
        self.reward_max.clamp_(min=torch.where(earned, reward, -math.inf).amax())

    def on_tick(self, collector: Collector) -> None:
        if self.first_steps is not None:
            self.first_steps.add(collector)
        if self._bounded_numbers:
            collector.graphs.call(self._count_latest, collector=collector)

    def on_actor_rollout(self, rollout: Rollout) -> None:
        if self._bounded_numbers:
            self.count_saturated(rollout.decisions.action, rollout.steps)

    def _count_latest(self, *, collector: Collector) -> None:
        self.count_saturated(collector.pending.action, collector.step)

    def count_saturated(self, action: Tree, steps: Step) -> None:
        """`action` led to `steps`, which are one tick or a rollout."""
        taken = (steps.ready & ~steps.first).reshape(-1, 1)
        self.actions += taken.sum()
        for path, edges in self._edges.items():
            numbers = spaces.at(action, path).reshape(len(taken), -1)
            at_edge = (numbers < edges[0]) | (numbers > edges[1])
            self.numbers_at_edge += (at_edge & taken).sum()

    def take_metrics(self) -> Metrics:
        """The range of the whole run's rewards; the others are since the last call."""
        metrics: Metrics = {}
        if math.isfinite(lowest := float(self.reward_min)):
            metrics["reward_min"] = lowest
            metrics["reward_max"] = float(self.reward_max)
            if self._rewards is not None and self._rewards.normalize:
                metrics["reward_scale"] = float(self._rewards.scale)
        if self.has_input_size:
            metrics["input_size"] = float(self.input_size)
            self.has_input_size.fill_(False)
        if actions := int(self.actions):
            metrics["action_saturation"] = int(self.numbers_at_edge) / (actions * self._bounded_numbers)
            self.actions.zero_()
            self.numbers_at_edge.zero_()
        return metrics

    def _largest_input(self, steps: Step) -> Tensor:
        assert self._inputs is not None
        stride = math.ceil(steps.ready.numel() / MOST_OBSERVATIONS)
        obs, ready = tree.map_leaves(lambda leaf: leaf.flatten(0, 1)[::stride], (steps.obs, steps.ready))
        # A row that was never written may hold a choice that lies outside its space.
        inputs = self._inputs(tree.select(ready, obs, self._blank_obs), clean=True)
        sizes = tree.flatten_rows(inputs).abs().amax(1)
        return torch.where(ready, sizes, 0.0).amax()

    def state_dict(self) -> State:
        return attribute_state(self)

    def load_state_dict(self, state: State) -> None:
        load_attribute_state(self, state)


def _edges_of(leaf: Box) -> np.ndarray:
    """Below row 0 and above row 1, a number is at a bound. One that is fixed or unbounded never is."""
    counts = bounded(leaf) & (leaf.high > leaf.low)
    low = np.where(counts, leaf.low, 0).astype(float)
    high = np.where(counts, leaf.high, 0).astype(float)
    margin = np.where(counts, EDGE_FRACTION * (high - low), -math.inf)
    return np.stack([np.ravel(low + margin), np.ravel(high - margin)])

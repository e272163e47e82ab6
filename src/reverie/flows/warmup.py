"""Who decides in the steps before an agent has anything to learn from."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from reverie.agents.base import OffPolicyConfig
from reverie.agents.memory import RememberingAgent
from reverie.core import action_history, masks, spaces, tree
from reverie.core.errors import ReverieError
from reverie.core.parts import Part
from reverie.core.protocols import Policy, State
from reverie.core.records import Decision, Spec, Step
from reverie.core.space_format import check_fit
from reverie.core.state import load_attribute_state
from reverie.core.tree import Tree
from reverie.flows.collector import Collector
from reverie.flows.hooks import Hook
from reverie.nets.actions import BoxScale
from reverie.nets.function_policy import FunctionPolicy
from reverie.nets.random_policy import RandomPolicy

# Of the noise from one step to the next, and the chance that a choice is kept.
CORRELATION = 0.9
# In halves of an action's range.
STANDARD_DEVIATION = 0.2
LARGEST = 0.5


class GentlePolicy:
    """Small, slow noise that starts each episode at rest: at 0, or mid-range where 0 is out of bounds.

    Discrete choices are held for about ten steps, unless the env gives masks.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.random = RandomPolicy(spec)
        self.boxes = {
            path: _scale_and_rest(leaf, spec.device)
            for path, leaf in spaces.leaves(spec.action_space)
            if isinstance(leaf, Box)
        }
        self.paths = [path for path, _ in spaces.leaves(spec.action_space)]

    def initial(self, n: int) -> Tree:
        """For a Box the noise, and for a choice the latest one."""

        def start(leaf: Any, blank: Tensor) -> Tensor:
            return torch.zeros(n, math.prod(leaf.shape)) if isinstance(leaf, Box) else blank

        space = self.spec.action_space
        return spaces.map_space(start, space, spaces.blank(space, n, torch.device("cpu")))

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        drawn = self.random.act(step, {}, explore=True)[0].action
        may_hold = ~step.first & (masks.mask_of(step) is None)
        holds = may_hold & (torch.rand(len(may_hold), device=may_hold.device) < CORRELATION)
        actions, memories = [], []
        for path in self.paths:
            memory = spaces.at(carry, path)
            if path in self.boxes:
                scale, rest = self.boxes[path]
                push = torch.randn_like(memory) * (STANDARD_DEVIATION * math.sqrt(1 - CORRELATION**2))
                memory = torch.where(step.first.unsqueeze(1), 0.0, CORRELATION * memory) + push
                memory = memory.clamp(-LARGEST, LARGEST)
                actions.append(scale.action(rest + memory))
            else:
                memory = tree.select(holds, memory, spaces.at(drawn, path).to(memory.dtype))
                actions.append(memory)
            memories.append(memory)
        return Decision(spaces.assemble(self.paths, actions)), spaces.assemble(self.paths, memories)


def _scale_and_rest(leaf: Box, device: torch.device) -> tuple[BoxScale, Tensor]:
    scale = BoxScale(leaf).to(device)
    has_zero = torch.as_tensor(np.ravel((leaf.low <= 0) & (leaf.high >= 0)), device=device)
    return scale, torch.where(has_zero, scale(torch.zeros(scale.shape, device=device)), 0.0)


class WithoutHistory:
    """Shows a policy the env's own observations, without the past actions that the learner sees."""

    def __init__(self, policy: Policy, spec: Spec) -> None:
        self.policy = policy
        self.shown = spec

    def initial(self, n: int) -> Tree:
        return self.policy.initial(n)

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        own, _ = action_history.split(self.shown, step.obs)
        return self.policy.act(replace(step, obs=own), carry, explore=explore)


def warmup_policy(choice: Part, spec: Spec) -> Policy:
    """Random actions, a policy, a policy's class that takes the spec, or a function of one observation."""
    if choice.source is None:
        return GentlePolicy(spec) if choice.name == "gentle" else RandomPolicy(spec)
    own_spec = action_history.without_history(spec)
    chosen = choice.build(spec) if inspect.isclass(choice.source) else choice.source
    if isinstance(chosen, Policy):
        if isinstance(trained_for := getattr(chosen, "spec", None), Spec):
            lacks_history = spec.action_history and not trained_for.action_history
            check_fit(trained_for, own_spec if lacks_history else spec, "the env that it should warm up in")
            return WithoutHistory(chosen, spec) if lacks_history else chosen
        return chosen
    if not callable(chosen):
        raise ReverieError(
            f"warmup_policy must be a function of one observation, or a policy, not {choice.name}."
        )
    keywords = {} if inspect.isclass(choice.source) else choice.keywords()
    policy = FunctionPolicy(partial(chosen, **keywords), own_spec, "warmup_policy")
    return WithoutHistory(policy, spec) if spec.action_history else policy


class Warmup(Hook):
    """The policy of a flow that warms up: `warmup_policy` decides at first, and the agent from then on.

    Each has its own memory. `warmup_policy` is there to be safe, so it is never asked to explore.
    Demos count towards the warm-up, and weights from `init_from` make a random one needless.
    """

    def __init__(
        self, config: OffPolicyConfig, collector: Collector, is_untrained: Callable[[], Tensor]
    ) -> None:
        before = warmup_policy(config.warmup_policy, collector.env.spec)
        self.policies: dict[str, Policy] = {"before": before, "after": collector.policy}
        self.demo_steps = 0
        self.starts_trained = False
        self.is_over = False
        self._config = config
        self._counters = collector.counters
        self._is_untrained = is_untrained

    @property
    def steps(self) -> int:
        return max(self._config.warmup_steps - self.demo_steps, 0)

    @property
    def demo_updates(self) -> int:
        """Recorded steps earn updates as real ones do, up to a limit."""
        return min(int(self.demo_steps * self._config.updates_per_step), self._config.demo_updates)

    def lasts(self) -> Tensor:
        is_wanted = not self.starts_trained or self._config.warmup_policy.source is not None
        return ((self._counters.steps < self.steps) | self._is_untrained()) & is_wanted

    def before_ticks(self) -> None:
        """A recording holds one of the two policies, so the choice is made outside it."""
        self.is_over = not self.lasts()

    def initial(self, n: int) -> Tree:
        return {name: policy.initial(n) for name, policy in self.policies.items()}

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        name = "after" if self.is_over else "before"
        decision, memory = self.policies[name].act(step, carry[name], explore=explore and self.is_over)
        if self.is_over:
            return decision, carry | {name: memory}
        learner, remembered = self.policies["after"], carry["after"]
        if isinstance(learner, RememberingAgent):
            # It may take over in mid-episode.
            remembered = learner.follow(step, remembered, decision.action)
        # Another policy's extras would pass for the learner's own.
        return Decision(decision.action), {"before": memory, "after": remembered}

    def state_dict(self) -> State:
        return {"demo_steps": self.demo_steps, "starts_trained": self.starts_trained}

    def load_state_dict(self, state: State) -> None:
        load_attribute_state(self, state)

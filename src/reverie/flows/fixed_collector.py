"""The collector's tick for an accelerator: fixed shapes, and one small read by the host at its end."""

from typing import Any

import torch
from torch import Tensor

from reverie.core import tree
from reverie.core.graphs import Graphs
from reverie.core.protocols import Env, Policy, Storage
from reverie.core.records import Decision, Step
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.flows.collector import Collector
from reverie.flows.warmup import Warmup
from reverie.nets.random_policy import RandomPolicy
from reverie.storage.residence import can_capture

Held = tuple[Decision, Tree]
"""The pending decision, and the policy's memory."""


class FixedCollector(Collector):
    """With an env that lives on the device, a tick is one graph. Any other env steps between two."""

    def __init__(
        self, env: Env, policy: Policy, storage: Storage | None, *, status: Status, graphs: Graphs
    ) -> None:
        super().__init__(env, policy, storage, status=status)
        self.graphs = graphs
        self._env_is_fixed = getattr(env, "can_be_captured", False)
        if self._env_is_fixed:
            graphs.generators = getattr(env, "generators", ())

    @torch.no_grad()
    def tick(self) -> Step:
        if self.step is None:
            return super().tick()
        decider = self.policy.deciding() if isinstance(self.policy, Warmup) else self.policy
        captures_act = self._can_capture(decider)
        stores = self.novelty is None and can_capture(self.storage)
        variant = (id(decider), self.explore) if self._deciding else None
        if self._env_is_fixed and captures_act and self.deadline is None:
            state = (self.step, (self.pending, self.carry))
            state, report = self.graphs.loop(self.whole_tick, state, variant=variant, stores=stores)
            step, (self.pending, self.carry) = state
        else:
            step, report = self._tick_in_parts(self.step, captures_act, variant, stores)
        ready, first, last, finite = report.tolist()
        if not finite:
            self._check_action(self.pending.action, sent=True)
            self._check_step(step)
        self.step = step
        self._count(step, ready, first, last)
        if ready and self.storage is not None and not stores:
            self.store(self.pending, step)
        return step

    def whole_tick(
        self, state: tuple[Step, Held], *, variant: Any, stores: bool
    ) -> tuple[tuple[Step, Held], Tensor]:
        step, held = state
        if variant is not None:
            held, _ = self._act(held, step, variant=variant)
        step, report = self._take(held[0], self.env.step(held[0].action), stores=stores)
        return (step, held), report

    def _tick_in_parts(
        self, step: Step, captures_act: bool, variant: Any, stores: bool
    ) -> tuple[Step, Tensor]:
        if variant is not None:
            graphs = self.graphs if captures_act else Graphs()
            held, _ = graphs.loop(self._act, (self.pending, self.carry), step, variant=variant)
            self._check_action(held[0].action)
            self.pending, self.carry = held
            if self.deadline is not None:
                self.deadline.decided(self.status.steps)
        step = self._step_env()
        if self.deadline is not None:
            self.deadline.observed()
        return self.graphs.call(self._take, self.pending, self._with_sound_mask(step), stores=stores)

    def _act(self, held: Held, step: Step, *, variant: Any) -> tuple[Held, None]:
        """`variant` only tells one policy's graph from another's."""
        _, carry = held
        return self._where_wanted(step, self.policy.act(step, carry, explore=self.explore), held), None

    def _take(self, pending: Decision, step: Step, *, stores: bool) -> tuple[Step, Tensor]:
        """The step without its idle slots' contents, and the counts of its flags for the host."""
        step = self._blank_idle_slots(step)
        self.episodes.add(step)
        self.episodes.restart(step.first)
        if stores:
            self.storage.add(pending, step)
        numbers = tree.leaves((pending.action, step.obs, step.reward, step.cont))
        sums = [leaf.sum(dtype=torch.float32) for leaf in numbers if leaf.is_floating_point()]
        finite = torch.stack(sums).sum(0, keepdim=True).isfinite()
        return step, torch.cat([torch.stack([step.ready, step.first, step.last]).sum(1), finite])

    def _can_capture(self, policy: Any) -> bool:
        if isinstance(policy, RandomPolicy):
            return True
        learner = getattr(policy, "innermost", None)
        return learner is not None and learner.act_can_be_captured and learner.graphs is self.graphs

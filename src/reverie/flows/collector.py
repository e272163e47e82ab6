"""The only loop in which a policy meets an env."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reverie.core import masks, spaces, tree
from reverie.core.errors import NonFiniteError, warn
from reverie.core.finite import find_non_finite
from reverie.core.protocols import Env, Policy, State, Stateful, Storage
from reverie.core.records import Decision, Metrics, Step
from reverie.core.seeding import child_seed
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.envs.wrappers import can_restore
from reverie.flows.deadline import Deadline
from reverie.flows.episodes import EpisodeTotals

LONG_PAUSE_SECONDS = 60


class Collector:
    """Asks the policy, steps the env, and stores each ready step with the decision that led to it.

    A decision is held until its slot's next ready step, however many idle ticks that takes.
    What an idle slot shows is replaced by blanks before anything else sees it.
    """

    def __init__(
        self,
        env: Env,
        policy: Policy,
        storage: Storage | None = None,
        *,
        status: Status | None = None,
        explore: bool = True,
    ) -> None:
        self.env = env
        self.storage: Any = storage
        self.status = Status() if status is None else status
        self.explore = explore
        spec = env.spec
        self.episodes = EpisodeTotals(spec)
        self.seed: int | None = None
        self.step: Step | None = None
        self.use(policy)
        self.deadline: Deadline | None = None
        self.novelty: Callable[[Step], dict[str, Tensor]] | None = None
        """Scores each tick, for the storage to keep among the extras."""
        self.recording: Storage | None = None
        self.pending = Decision(spaces.blank(spec.action_space, spec.num_envs, spec.device))
        self._blank_obs = spaces.blank(spec.observation_space, spec.num_envs, spec.device)
        self._choices = masks.Choices(spec.action_space).to(spec.device)
        self._deciding = 0
        self._env_seconds = 0.0
        self._idle_since: float | None = None
        self.in_episode = False
        """Whether the latest ready steps left an episode under way."""

    def use(self, policy: Policy) -> None:
        """Let another policy decide from now on, with a fresh memory."""
        self.policy = policy
        self.carry = tree.to_device(policy.initial(self.env.spec.num_envs), self.env.spec.device)

    @torch.no_grad()
    def reset(self, seed: int) -> Step:
        """Start new episodes from this seed."""
        self.seed = seed
        return self._receive(self.env.reset(seed))

    @torch.no_grad()
    def tick(self) -> Step:
        """Advance every slot by one tick. The first tick is the env's reset."""
        if self.step is None:
            return self.reset(int(torch.randint(2**31, ())) if self.seed is None else self.seed)
        if self._deciding:
            self._decide(self.step)
            if self.deadline is not None:
                self.deadline.decided(self.status.steps)
        return self._receive(self._step_env())

    def _step_env(self) -> Step:
        began = time.perf_counter()
        step = self.env.step(self.pending.action)
        self._env_seconds += time.perf_counter() - began
        return step

    def take_metrics(self) -> Metrics:
        """The time in the env since the last call. Within a graph it cannot be told from the policy's."""
        seconds, self._env_seconds = self._env_seconds, 0.0
        return {"env_seconds": round(seconds, 6)} if seconds else {}

    def _decide(self, step: Step) -> None:
        decision, carry = self.policy.act(step, self.carry, explore=self.explore)
        if self._deciding < len(step.ready):
            decision, carry = self._where_wanted(step, (decision, carry), (self.pending, self.carry))
        self._check_action(decision.action)
        self.pending = decision
        self.carry = carry

    def _where_wanted(
        self, step: Step, new: tuple[Decision, Tree], old: tuple[Decision, Tree]
    ) -> tuple[Decision, Tree]:
        """A slot that takes no action keeps its old decision and memory."""
        pending, carry = old
        held = {name: pending.extras.get(name, value) for name, value in new[0].extras.items()}
        return tree.select(step.ready & ~step.last, new, (Decision(pending.action, held), carry))

    def _check_action(self, action: Tree, sent: bool = False) -> None:
        if fault := find_non_finite(action, "action"):
            raise NonFiniteError(
                f"The policy chose {fault[2]} as the {fault[0]} of slot {fault[1]} at step "
                f"{self.status.steps:,}.{'' if sent else ' It was not sent to the env.'}"
            )

    def _check_step(self, step: Step) -> None:
        if fault := find_non_finite({"observation": step.obs, "reward": step.reward, "cont": step.cont}, ""):
            raise NonFiniteError(
                f"The env gave {fault[2]} in its {fault[0]} in slot {fault[1]} at step {self.status.steps:,}."
            )

    def _receive(self, step: Step) -> Step:
        if self.deadline is not None:
            self.deadline.observed()
        ready, first, last = _count_flags(step)
        if ready < len(step.ready):
            step = self._blank_idle_slots(step)
            ready, first, last = _count_flags(step)
        self._check_step(step)
        self.step = step = self._with_sound_mask(step)
        self.episodes.add(step)
        if first:
            self.episodes.restart(step.first)
        self._count(step, ready, first, last)
        if ready and self.storage is not None:
            self.store(self.pending, step)
        return step

    def _count(self, step: Step, ready: int, first: int, last: int) -> None:
        """The host's share of a tick, given how many slots have each flag."""
        self._deciding = ready - last
        self.status.steps += ready - first
        self.status.episodes += last
        if ready:
            self.in_episode = ready > last
            self._idle_since = None
        else:
            self._warn_of_long_pause()
        if last:
            self.episodes.finish(step.last)
        if ready and self.recording is not None:
            self.recording.add(self.pending, step)

    def store(self, decision: Decision, step: Step) -> None:
        if self.novelty is not None:
            decision = Decision(decision.action, decision.extras | self.novelty(step))
        self.storage.add(decision, step)

    def _warn_of_long_pause(self) -> None:
        now = time.monotonic()
        if self._idle_since is None:
            self._idle_since = now
        elif now - self._idle_since >= LONG_PAUSE_SECONDS:
            self._idle_since = float("inf")
            warn(
                f"No slot has been ready for {LONG_PAUSE_SECONDS} s, and the wait goes on. The env is "
                "paused, has no engine, or gives None for every observation."
            )

    def _with_sound_mask(self, step: Step) -> Step:
        """Once an env has given a mask, every step has one, so that a storage never keeps a stale one."""
        given = masks.mask_of(step)
        earlier = None if self.step is None else masks.mask_of(self.step)
        info = {key: value for key, value in step.info.items() if key != masks.KEY}
        if given is not None and self._choices.width:
            info[masks.KEY] = self._choices.checked(given, step.ready & ~step.last)
        elif earlier is not None:
            info[masks.KEY] = torch.ones_like(earlier)
        elif given is None:
            return step
        return replace(step, info=info)

    def _blank_idle_slots(self, step: Step) -> Step:
        ready = step.ready
        return Step(
            obs=tree.select(ready, step.obs, self._blank_obs),
            reward=torch.where(ready, step.reward, 0.0),
            cont=torch.where(ready, step.cont, 1.0),
            first=step.first & ready,
            last=step.last & ready,
            ready=ready,
            info=step.info,
        )

    def state_dict(self) -> State:
        restorable = self.step is not None and can_restore(self.env)
        return {
            "seed": self.seed,
            "step": None if self.step is None else vars(self.step),
            "in_episode": self.in_episode,
            "carry": self.carry,
            "pending": vars(self.pending),
            "episodes": self.episodes.state_dict(),
            "env": self.env.state_dict() if restorable and isinstance(self.env, Stateful) else None,
        }

    def load_state_dict(self, state: State) -> None:
        device = self.env.spec.device
        self.seed = state["seed"]
        self.carry = tree.to_device(state["carry"], device)
        self.pending = tree.to_device(Decision(**state["pending"]), device)
        self.episodes.load_state_dict(state["episodes"])
        self.step = None
        if state["step"] is None:
            return
        if state["env"] is None or not can_restore(self.env) or not isinstance(self.env, Stateful):
            warn(
                "Abandoned the unfinished episodes, so this resume is not exact: the env cannot be restored."
            )
            self.seed = child_seed(state["seed"], "resume")
            return
        self.env.load_state_dict(state["env"])
        self.step = tree.to_device(Step(**state["step"]), device)
        self._deciding = int((self.step.ready & ~self.step.last).sum())
        self.in_episode = state["in_episode"]


def _count_flags(step: Step) -> list[int]:
    return torch.stack([step.ready, step.first, step.last]).sum(1).tolist()

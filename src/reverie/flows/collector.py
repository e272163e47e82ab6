"""The only loop in which a policy meets an env."""

from typing import Any

import torch
from torch import Tensor

from reverie.compile.control import is_recording, lasting, needs_python, on_host, when
from reverie.core import spaces, tree
from reverie.core.counters import Counters
from reverie.core.errors import NonFiniteError
from reverie.core.graphs import EAGER, Graphs
from reverie.core.protocols import Env, Policy, State, Storage
from reverie.core.records import Decision, Step
from reverie.core.status import Status
from reverie.core.tree import all_finite, find_non_finite
from reverie.flows.episodes import EpisodeTotals
from reverie.flows.hooks import Hooks
from reverie.flows.stepper import EnvStepper


class Collector:
    """Asks the policy, steps the env, and stores each ready step with the decision that led to it.

    A decision is held until its slot's next ready step, however many idle ticks that takes.
    What an idle slot shows is replaced by blanks before anything else sees it.
    """

    # A tick has fixed shapes and keeps its state in tensors that change in place, so it can be recorded.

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
        self.counters = Counters(self.status)
        self.graphs = EAGER
        self.hooks = Hooks()
        self.stepper = EnvStepper(env, self.status)
        self.episodes = EpisodeTotals(env.spec)
        self.use(policy)
        self.pending = Decision(spaces.blank(env.spec.action_space, env.spec.num_envs, env.spec.device))
        self.in_episode = torch.tensor(False)
        self._deciding = torch.tensor(0)

    @property
    def step(self) -> Any:
        """The latest one, or None before the env's first reset."""
        return self.stepper.step

    def use(self, policy: Policy) -> None:
        """Let another policy decide from now on, with a fresh memory."""
        self.policy = policy
        self.carry = self._on_device(policy.initial(self.env.spec.num_envs))

    def run_on(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self.stepper.share_generators(graphs)

    def reset(self, seed: int) -> Step:
        """Start new episodes from this seed."""
        self.begin(seed)
        return self.tick()

    def tick(self) -> Step:
        """Advance every slot by one tick. The first tick is the env's reset."""
        self.prepare()
        self.advance()
        return self.latest()

    def begin(self, seed: int | None = None) -> None:
        """Reset the env. The next tick takes in its first step."""
        self._deciding.zero_()
        self.stepper.reset(seed)
        self.in_episode.fill_(True)
        for hook in self.hooks:
            hook.on_arrival()

    def forget(self) -> None:
        """Be as a new collector is, but in the tensors that recordings know."""
        self.episodes.take_finished()
        fresh = self._on_device(self.policy.initial(self.env.spec.num_envs))
        if tree.layout(fresh) == tree.layout(self.carry):
            tree.overwrite(self.carry, fresh)
        else:
            self.carry = fresh

    def abandon(self) -> None:
        """After an error in mid-tick, when nobody knows which slots have moved. New episodes come next."""
        self.stepper.abandon()
        self.use(self.policy)
        self.pending = Decision(tree.map_leaves(torch.zeros_like, self.pending.action))
        self.episodes.total.zero_()

    def prepare(self) -> None:
        """The part of a tick that only Python can do. It comes once before a recorded loop of ticks."""
        if not is_recording():
            if self.step is None:
                self.begin()
            for hook in self.hooks:
                hook.before_ticks()

    @torch.no_grad()
    def decide(self) -> Decision:
        """The first half of the next tick, for a caller that steps the real env itself."""
        if self.step is not None:
            self.prepare()
            self.graphs.loop(self._choose_if_asked)
        return self.pending

    @torch.no_grad()
    def advance(self) -> None:
        """A tick, once `prepare` has been called."""
        self.graphs.loop(self._tick)

    def tick_unread(self, actions_are_sound: Tensor, steps_are_sound: Tensor) -> Tensor:
        """For `Bursts`: a tick that reads nothing. Once a number is not finite, every slot idles."""
        actions_are_sound &= self.graphs.call(self._decide)
        for hook in self.hooks:
            hook.on_decision()
        self.stepper.send_if(actions_are_sound & steps_are_sound, self.pending.action, self.graphs)
        for hook in self.hooks:
            hook.on_arrival()
        counts = self.graphs.call(self._receive)
        steps_are_sound &= counts[-1] > 0
        for flags in (self.step.ready, self.step.first, self.step.last):
            flags &= steps_are_sound
        self.graphs.call(self.episodes.note_ends, self.step.last)
        self._keep()
        return counts * steps_are_sound

    def take_counts(self, steps: int, episodes: int, deciding: int, actions_are_sound: int) -> None:
        """Catch up with such ticks."""
        self.episodes.count_ends(episodes - self.status.episodes)
        self.status.steps, self.status.episodes = steps, episodes
        self._deciding.fill_(deciding)
        self.in_episode.fill_(deciding > 0)
        if not actions_are_sound:
            self._refuse_action()

    def latest(self) -> Step:
        return self.stepper.latest(for_users=self.graphs.trusts_users)

    def _tick(self) -> None:
        self._choose_if_asked()
        self.graphs.loop(self._step_and_store)

    def _choose_if_asked(self) -> None:
        when(self._deciding > 0, self._choose)

    def _choose(self) -> None:
        is_finite = self.graphs.call(self._decide).cpu()
        self._deciding.zero_()
        when(~is_finite, lambda: on_host(self._refuse_action))
        for hook in self.hooks:
            hook.on_decision()

    def _decide(self) -> Tensor:
        """A slot that takes no action keeps its old decision and memory. Returns whether all is finite."""
        decision, carry = self.policy.act(self.latest(), self.carry, explore=self.explore)
        if decision.extras.keys() != self.pending.extras.keys():
            with lasting():
                extras = {name: torch.zeros_like(value) for name, value in decision.extras.items()}
            held = {name: self.pending.extras.get(name, zeros) for name, zeros in extras.items()}
            self.pending = Decision(self.pending.action, held)
        new, old = (decision, carry), (self.pending, self.carry)
        wanted = self.step.ready & ~self.step.last
        if tree.layout(new) == tree.layout(old):
            tree.overwrite(old, tree.select(wanted, new, old))
        else:
            needs_python("the policy changes the shape or type of its actions or its carry")
            self.pending, self.carry = tree.clone(new) if wanted.all() else tree.select(wanted, new, old)
        return all_finite(self.pending.action)

    def _step_and_store(self) -> None:
        when(~self.stepper.has_arrived, self._step_env)
        ready, first, last = self.stepper.check(self.graphs.call(self._receive).cpu())
        self._deciding.copy_(ready - last)
        self.counters.steps += ready - first
        self.counters.episodes += last
        when(last > 0, lambda: self.episodes.finish(self.graphs, self.step.last, last))
        self.in_episode.copy_(torch.where(ready > 0, ready > last, self.in_episode))
        when(ready > 0, self._keep)

    def _step_env(self) -> None:
        self.stepper.send(self.pending.action, self.graphs)
        for hook in self.hooks:
            hook.on_arrival()

    def _receive(self) -> Tensor:
        counts = self.stepper.receive()
        self.episodes.add(self.step)
        return counts

    def _keep(self) -> None:
        for hook in self.hooks:
            hook.on_tick(self)
        if self.storage is not None:
            self.graphs.call(self._store_latest)

    def _store_latest(self) -> None:
        self.store(tree.clone(self.pending), self.latest())

    def store(self, decision: Decision, step: Step) -> None:
        for hook in self.hooks:
            decision = hook.before_storing(decision, step)
        self.storage.add(decision, step)

    def _count_deciding(self) -> None:
        self._deciding.copy_((self.step.ready & ~self.step.last).sum())

    def _refuse_action(self) -> None:
        # The slots still wait for a decision.
        self._count_deciding()
        path, slot, value = find_non_finite(self.pending.action, "action") or ("action", 0, torch.nan)
        raise NonFiniteError(
            f"The policy chose {value} as the {path} of slot {slot} at step {self.status.steps:,}. "
            "It was not sent to the env."
        )

    def _on_device(self, tensors: Any) -> Any:
        return tree.clone(tree.to_device(tensors, self.env.spec.device))

    def state_dict(self) -> State:
        own = {"carry": self.carry, "pending": vars(self.pending), "in_episode": bool(self.in_episode)}
        return self.stepper.state_dict() | own | {"episodes": self.episodes.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self.carry, self.pending = self._on_device((state["carry"], Decision(**state["pending"])))
        self.episodes.load_state_dict(state["episodes"])
        self.stepper.load_state_dict(state)
        if self.step is not None:
            self._count_deciding()
            self.in_episode.fill_(state["in_episode"])

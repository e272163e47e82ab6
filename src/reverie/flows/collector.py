"""The only loop in which a policy meets an env."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reverie.compile.control import Restart, is_recording, lasting, needs_python, on_host, when
from reverie.core import masks, spaces, tree
from reverie.core.counters import Counters
from reverie.core.errors import NonFiniteError, warn
from reverie.core.finite import all_finite, find_non_finite
from reverie.core.graphs import EAGER, Graphs
from reverie.core.protocols import Env, Policy, State, Stateful, Storage
from reverie.core.records import Decision, Metrics, Step
from reverie.core.seeding import child_seed
from reverie.core.status import Status
from reverie.envs.faults import describe_exception
from reverie.envs.sync_env import SyncEnv, warn_of_lost_attributes
from reverie.envs.wrappers import can_restore, count_faults, layer_with, load_own_state, own_state_of
from reverie.flows.deadline import Deadline
from reverie.flows.episodes import EpisodeTotals
from reverie.flows.warmup import Warmup

LONG_PAUSE_SECONDS = 60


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
        self.counters = Counters(self.status)
        self.graphs = EAGER
        self.explore = explore
        spec = env.spec
        self.episodes = EpisodeTotals(spec)
        self.seed: int | None = None
        self.step: Any = None
        """The latest one, or None before the env's first reset."""
        self.use(policy)
        self.deadline: Deadline | None = None
        self.novelty: Callable[[Step], dict[str, Tensor]] | None = None
        """Scores each tick, for the storage to keep among the extras."""
        self.recording: Storage | None = None
        self.pending = Decision(spaces.blank(spec.action_space, spec.num_envs, spec.device))
        self.in_episode = torch.tensor(False)
        """Whether the latest ready steps left an episode under way."""
        self._blank_obs = spaces.blank(spec.observation_space, spec.num_envs, spec.device)
        self._choices = masks.Choices(spec.action_space).to(spec.device)
        self._is_native = getattr(env, "can_be_captured", False)
        self._shares_step = type(env) is SyncEnv and spec.device.type == "cpu"
        self._has_own_generators = layer_with(env, "faults") is not None
        self._arrived: Any = None
        """The env's latest step, as it came."""
        self._has_arrived = torch.tensor(False)
        self._other_info: dict[str, Any] = {}
        self._has_other_info = False
        self._deciding = torch.tensor(0)
        self._ready_ticks = torch.tensor(0)
        self._idle_since = (-1, 0.0)
        self._env_seconds = 0.0
        self._was_cut = False

    def use(self, policy: Policy) -> None:
        """Let another policy decide from now on, with a fresh memory."""
        self.policy = policy
        self.carry = tree.clone(tree.to_device(policy.initial(self.env.spec.num_envs), self.env.spec.device))

    def forget(self) -> None:
        """Be as a new collector is, but in the tensors that recordings know."""
        spec = self.env.spec
        self.episodes.take_finished()
        fresh = tree.to_device(self.policy.initial(spec.num_envs), spec.device)
        if tree.layout(fresh) == tree.layout(self.carry):
            tree.overwrite(self.carry, fresh)
        else:
            self.carry = tree.clone(fresh)

    def run_on(self, graphs: Graphs) -> None:
        self.graphs = graphs
        if self.env.spec.device.type != "cpu" and graphs is not EAGER:
            graphs.generators = [*graphs.generators, *getattr(self.env, "generators", ())]

    def reset(self, seed: int) -> Step:
        """Start new episodes from this seed."""
        self.begin(seed)
        return self.tick()

    def tick(self) -> Step:
        """Advance every slot by one tick. The first tick is the env's reset."""
        self.prepare()
        self.advance()
        return self.latest()

    @torch.no_grad()
    def advance(self) -> None:
        """A tick, once `prepare` has been called."""
        self.graphs.loop(self._tick)

    @torch.no_grad()
    def begin(self, seed: int) -> None:
        """Reset the env. The next tick takes in its first step."""
        self.seed = seed
        self._was_cut = False
        self._deciding.zero_()
        self._hand_over(self.env.reset(seed))
        self._has_arrived.fill_(True)
        self.in_episode.fill_(True)
        if self.deadline is not None:
            self.deadline.observed()

    def abandon(self) -> None:
        """After an error in mid-tick, when nobody knows which slots have moved. New episodes come next."""
        if self.step is not None:
            self.seed = child_seed(self.seed or 0, "resume")
            self._was_cut = True
        self.step = None
        self.use(self.policy)
        self.pending = Decision(tree.map_leaves(torch.zeros_like, self.pending.action))
        self.episodes.total.zero_()

    def prepare(self) -> None:
        """The part of a tick that only Python can do. It comes once before a recorded loop of ticks."""
        if is_recording():
            return
        if self.step is None:
            self.begin(int(torch.randint(2**31, ())) if self.seed is None else self.seed)
        if isinstance(self.policy, Warmup):
            self.policy.look_at_clock()

    def latest(self) -> Step:
        if self._has_other_info and self.graphs.trusts_users:
            needs_python("a part of your own may read infos that are not in spec.info_keys")
        return self.step if is_recording() else self._copy_of_step()

    def _copy_of_step(self) -> Step:
        """Python may keep what it is given."""
        step = tree.clone(self.step)
        step.info |= self._other_info
        return step

    def take_metrics(self) -> Metrics:
        """The time in the env since the last call. That of a native env cannot be told from the policy's."""
        seconds, self._env_seconds = self._env_seconds, 0.0
        metrics = {"env_seconds": round(seconds, 6), "env_faults": count_faults(self.env)}
        return {name: value for name, value in metrics.items() if value}

    def _tick(self) -> None:
        when(self._deciding > 0, self._choose)
        self.graphs.loop(self._step_and_store)

    def _choose(self) -> None:
        is_finite = self.graphs.call(self._decide).cpu()
        self._deciding.zero_()
        when(~is_finite, lambda: on_host(self._refuse_action))
        if self.deadline is not None:
            on_host(self._note_decision)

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
        when(~self._has_arrived, self._step_env)
        self._has_arrived.fill_(False)
        ready, first, last, is_sound = self.graphs.call(self._receive).cpu()
        when(is_sound == 0, lambda: on_host(self._refuse_step))
        self._deciding.copy_(ready - last)
        self.counters.steps += ready - first
        self.counters.episodes += last
        when(last > 0, lambda: self.episodes.finish(self.graphs, self.step.last, last))
        when(ready > 0, lambda: self._keep(ready > last))
        when(ready == 0, lambda: on_host(self._warn_of_long_pause))

    def _step_env(self) -> None:
        if self._is_native:
            self.graphs.call(self._step_native_env)
        else:
            on_host(self._step_host_env, may_draw=not self._has_own_generators)
        if self.deadline is not None:
            on_host(self.deadline.observed)

    def _step_native_env(self) -> None:
        tree.overwrite(self._arrived, self.env.step(self.pending.action))

    def _step_host_env(self) -> None:
        began = time.perf_counter()
        if self._shares_step:
            step = self.env.step_in_place(self.pending.action)  # type: ignore[attr-defined]
        else:
            with torch.no_grad():
                step = self.env.step(tree.clone(self.pending.action))
        self._env_seconds += time.perf_counter() - began
        if step is not self._arrived and self._hand_over(step):
            self._has_arrived.fill_(True)
            raise Restart

    def _hand_over(self, step: Step) -> bool:
        """Put a step where the tick reads it. Returns whether that took new tensors, as a first mask does."""
        known = (*self.env.spec.info_keys, masks.KEY)
        self._other_info.clear()
        self._other_info.update((key, value) for key, value in step.info.items() if key not in known)
        step = replace(step, info=self._with_mask({key: step.info[key] for key in known if key in step.info}))
        layout = tree.layout(step)
        shared = self.env.arrays.shared_step() if self._shares_step else None  # type: ignore[attr-defined]
        if shared is not None and tree.layout(shared) == layout:
            place = shared
        elif tree.layout(self._arrived) == layout:
            place = self._arrived
            tree.overwrite(place, step)
        else:
            place = tree.clone(step)
        if self._other_info and not self._has_other_info:
            self._has_other_info = True
        elif place is self._arrived and self.step is not None:
            return False
        self._arrived, self.step = place, tree.clone(step)
        if (mask := masks.mask_of(step)) is not None:
            self.step.info[masks.KEY] = mask != 0
        return True

    def _with_mask(self, info: dict[str, Tensor]) -> dict[str, Tensor]:
        """Once an env has given a mask, every step has one, so that a storage never keeps a stale one."""
        given = info.pop(masks.KEY, None)
        earlier = None if self.step is None else masks.mask_of(self._arrived)
        if given is not None and self._choices.width:
            self._choices.check_shape(given, self.env.spec.num_envs)
            info[masks.KEY] = given
        elif earlier is not None:
            info[masks.KEY] = torch.ones_like(earlier)
        return info

    def _receive(self) -> Tensor:
        """Returns how many slots are ready, first and last, and whether the step can be used."""
        step = self._blank_idle_slots(self._arrived)
        is_sound = all_finite((step.obs, step.reward, step.cont))
        if (mask := masks.mask_of(step)) is not None:
            mask, is_stuck = self._choices.mended(mask, step.ready & ~step.last)
            step.info = step.info | {masks.KEY: mask}
            is_sound = is_sound & ~is_stuck
        tree.overwrite(self.step, step)
        self.episodes.add(step)
        return torch.stack([step.ready.sum(), step.first.sum(), step.last.sum(), is_sound.long()])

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

    def _keep(self, in_episode: Tensor) -> None:
        self.in_episode.copy_(in_episode)
        self._ready_ticks += 1
        if self.recording is not None:
            on_host(self._record)
        if self.storage is not None:
            self.graphs.call(self._store_latest)

    def _store_latest(self) -> None:
        self.store(tree.clone(self.pending), self.latest())

    def store(self, decision: Decision, step: Step) -> None:
        if self.novelty is not None:
            needs_python("a bonus scores each tick")
            decision = Decision(decision.action, decision.extras | self.novelty(step))
        self.storage.add(decision, step)

    def _record(self) -> None:
        assert self.recording is not None
        self.recording.add(self.pending, self.step)

    def _note_decision(self) -> None:
        assert self.deadline is not None
        self.deadline.decided(self.status.steps)

    def _count_deciding(self) -> None:
        self._deciding.copy_((self.step.ready & ~self.step.last).sum())

    def _refuse_action(self) -> None:
        # The slots are still owed a decision.
        self._count_deciding()
        path, slot, value = find_non_finite(self.pending.action, "action") or ("action", 0, torch.nan)
        raise NonFiniteError(
            f"The policy chose {value} as the {path} of slot {slot} at step {self.status.steps:,}. "
            "It was not sent to the env."
        )

    def _refuse_step(self) -> None:
        step = self.step
        if fault := find_non_finite({"observation": step.obs, "reward": step.reward, "cont": step.cont}, ""):
            raise NonFiniteError(
                f"The env gave {fault[2]} in its {fault[0]} in slot {fault[1]} at step {self.status.steps:,}."
            )
        self._choices.checked(masks.mask_of(self._arrived), step.ready & ~step.last)

    def _warn_of_long_pause(self) -> None:
        now, ticks = time.monotonic(), int(self._ready_ticks)
        if ticks != self._idle_since[0]:
            self._idle_since = (ticks, now)
        elif now - self._idle_since[1] >= LONG_PAUSE_SECONDS:
            self._idle_since = (ticks, float("inf"))
            warn(
                f"No slot has been ready for {LONG_PAUSE_SECONDS} s, and the wait goes on. The env is "
                "paused, has no engine, or gives None for every observation."
            )

    def state_dict(self) -> State:
        env_state, env_attributes = self._state_of_env()
        boundary = layer_with(self.env, "faults")
        return {
            "seed": self.seed,
            "step": None if self.step is None else vars(self.latest()),
            "in_episode": bool(self.in_episode),
            "carry": self.carry,
            "pending": vars(self.pending),
            "episodes": self.episodes.state_dict(),
            "env": env_state,
            "env_attributes": env_attributes,
            "env_faults": None if boundary is None else boundary.faults.state_dict(),
            "was_cut": self._was_cut,
        }

    def _state_of_env(self) -> tuple[State | None, Any]:
        """Its episodes or, where those cannot come back, its attributes. Neither is worth the agent."""
        try:
            if self.step is not None and can_restore(self.env) and isinstance(self.env, Stateful):
                return self.env.state_dict(), None
            return None, own_state_of(self.env)
        except Exception as error:
            warn(f"The checkpoint lacks the env's state: {describe_exception(error)}.")
            return None, None

    def load_state_dict(self, state: State) -> None:
        device = self.env.spec.device
        self.seed = state["seed"]
        self.carry = tree.clone(tree.to_device(state["carry"], device))
        self.pending = tree.clone(tree.to_device(Decision(**state["pending"]), device))
        self.episodes.load_state_dict(state["episodes"])
        self.step = None
        self._was_cut = state["was_cut"]
        if state["env_faults"] is not None and (boundary := layer_with(self.env, "faults")) is not None:
            boundary.faults.load_state_dict(state["env_faults"])
        warn_of_lost_attributes(load_own_state(self.env, state["env_attributes"]))
        if self._was_cut:
            warn("Abandoned the unfinished episodes, so this resume is not exact: an error had cut them off.")
        if state["step"] is None:
            return
        if state["env"] is None or not can_restore(self.env) or not isinstance(self.env, Stateful):
            warn(
                "Abandoned the unfinished episodes, so this resume is not exact: the env cannot be restored."
            )
            self.seed = child_seed(state["seed"], "resume")
            return
        self.env.load_state_dict(state["env"])
        self._hand_over(tree.to_device(Step(**state["step"]), device))
        self._has_arrived.fill_(False)
        self._count_deciding()
        self.in_episode.fill_(state["in_episode"])

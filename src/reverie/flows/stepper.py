"""The collector's side of an env: stepping it, and holding its latest step where a recorded tick reads it."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from reverie.compile.control import Restart, is_recording, needs_python, on_host, when
from reverie.core import masks, spaces, tree
from reverie.core.devices import on_this_thread
from reverie.core.errors import NonFiniteError, warn
from reverie.core.graphs import EAGER, Graphs
from reverie.core.protocols import Env, State, Stateful
from reverie.core.records import Metrics, Step
from reverie.core.seeding import child_seed
from reverie.core.status import Status
from reverie.core.tree import Tree, all_finite, find_non_finite
from reverie.envs.faults import describe_exception
from reverie.envs.sync_env import SyncEnv, warn_of_lost_attributes
from reverie.envs.wrappers import can_restore, count_faults, layer_with, load_own_state, own_state_of

LONG_PAUSE_SECONDS = 60


class EnvStepper:
    """A native env is stepped within a recording, and any other by a call back to Python."""

    def __init__(self, env: Env, status: Status) -> None:
        spec = env.spec
        self.env = env
        self.status = status
        self.seed: int | None = None
        """That of the latest reset, or of the next one if none is given."""
        self.has_arrived = torch.tensor(False)
        """Whether a step waits to be received."""
        self._step: Any = None
        self._arrived: Any = None
        """The env's latest step, as it came."""
        self._blank_obs = spaces.blank(spec.observation_space, spec.num_envs, spec.device)
        self._choices = masks.Choices(spec.action_space).to(spec.device)
        self._is_native = getattr(env, "can_be_captured", False)
        self._shares_step = type(env) is SyncEnv and spec.device.type == "cpu"
        self._has_own_generators = layer_with(env, "faults") is not None
        self._other_info: dict[str, Any] = {}
        self._has_other_info = False
        self._ready_ticks = torch.tensor(0)
        self._idle_since = (-1, 0.0)
        self._env_seconds = 0.0
        self._was_cut = False

    @property
    def step(self) -> Any:
        """With blanks for the idle slots. It is a property so that a recording notes having read it."""
        return self._step

    def latest(self, for_users: bool = False) -> Step:
        """Outside a recording it is a copy, with all its infos, since Python may keep what it is given."""
        if self._has_other_info and for_users:
            needs_python("a part of your own may read infos that are not in spec.info_keys")
        if is_recording():
            return self._step
        step = tree.clone(self._step)
        step.info |= self._other_info
        return step

    def share_generators(self, graphs: Graphs) -> None:
        if self.env.spec.device.type != "cpu" and graphs is not EAGER:
            graphs.generators = [*graphs.generators, *getattr(self.env, "generators", ())]

    @torch.no_grad()
    def reset(self, seed: int | None) -> None:
        if seed is None:
            seed = int(torch.randint(2**31, ())) if self.seed is None else self.seed
        self.seed = seed
        self._was_cut = False
        self._hand_over(self.env.reset(seed))
        self.has_arrived.fill_(True)

    def drop_episodes(self) -> None:
        self._step = None

    def abandon(self) -> None:
        if self._step is not None:
            self.seed = child_seed(self.seed or 0, "resume")
            self._was_cut = True
        self.drop_episodes()

    def send(self, action: Tree, graphs: Graphs) -> None:
        if self._is_native:
            graphs.call(self._step_native_env, action)
        else:
            on_host(partial(self._step_host_env, action), may_draw=not self._has_own_generators)

    def send_if(self, condition: Tensor, action: Tree, graphs: Graphs) -> None:
        """For a native env. Unless the condition holds, it gets zeros, and its step is ignored."""
        self.send(tree.map_leaves(lambda leaf: leaf.masked_fill(~condition, 0), action), graphs)
        self._arrived.ready &= condition

    def receive(self) -> Tensor:
        """Returns how many slots are ready, first and last, and whether the step can be used."""
        step = self._blank_idle_slots(self._arrived)
        is_sound = all_finite((step.obs, step.reward, step.cont))
        if (mask := masks.mask_of(step)) is not None:
            mask, is_stuck = self._choices.mended(mask, step.ready & ~step.last)
            step.info = step.info | {masks.KEY: mask}
            is_sound = is_sound & ~is_stuck
        tree.overwrite(self._step, step)
        return torch.stack([step.ready.sum(), step.first.sum(), step.last.sum(), is_sound.long()])

    def check(self, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Act on what `receive` found, and return its three counts."""
        ready, first, last, is_sound = counts
        self.has_arrived.fill_(False)
        self._ready_ticks += ready > 0
        when(is_sound == 0, lambda: on_host(self._refuse_step))
        when(ready == 0, lambda: on_host(self._warn_of_long_pause))
        return ready, first, last

    def take_metrics(self) -> Metrics:
        """The time in the env since the last call. That of a native env cannot be told from the policy's."""
        seconds, self._env_seconds = self._env_seconds, 0.0
        metrics = {"env_seconds": round(seconds, 6), "env_faults": count_faults(self.env)}
        simulator = layer_with(self.env, "take_log")
        logged = {} if simulator is None else simulator.take_log()
        return {name: value for name, value in metrics.items() if value} | logged

    def _step_native_env(self, action: Tree) -> None:
        tree.overwrite(self._arrived, self.env.step(action))

    def _step_host_env(self, action: Tree) -> None:
        began = time.perf_counter()
        if self._shares_step:
            step = self.env.step_in_place(action)  # type: ignore[attr-defined]
        else:
            with torch.no_grad():
                step = self.env.step(tree.clone(action))
        self._env_seconds += time.perf_counter() - began
        if step is not self._arrived and self._hand_over(step):
            self.has_arrived.fill_(True)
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
            with on_this_thread():
                tree.overwrite(place, step)
        else:
            place = tree.clone(step)
        if self._other_info and not self._has_other_info:
            self._has_other_info = True
        elif place is self._arrived and self._step is not None:
            return False
        self._arrived, self._step = place, tree.clone(step)
        if (mask := masks.mask_of(step)) is not None:
            self._step.info[masks.KEY] = mask != 0
        return True

    def _with_mask(self, info: dict[str, Tensor]) -> dict[str, Tensor]:
        """Once an env has given a mask, every step has one, so that a storage never keeps a stale one."""
        given = info.pop(masks.KEY, None)
        earlier = None if self._step is None else masks.mask_of(self._arrived)
        if given is not None and self._choices.width:
            self._choices.check_shape(given, self.env.spec.num_envs)
            info[masks.KEY] = given
        elif earlier is not None:
            info[masks.KEY] = torch.ones_like(earlier)
        return info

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

    def _refuse_step(self) -> None:
        step = self._step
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
            "step": None if self._step is None else vars(self.latest()),
            "env": env_state,
            "env_attributes": env_attributes,
            "env_faults": None if boundary is None else boundary.faults.state_dict(),
            "was_cut": self._was_cut,
        }

    def _state_of_env(self) -> tuple[State | None, Any]:
        """Its episodes or, where those cannot come back, its attributes. Neither is worth the agent."""
        try:
            if self._step is not None and can_restore(self.env) and isinstance(self.env, Stateful):
                return self.env.state_dict(), None
            return None, own_state_of(self.env)
        except Exception as error:
            warn(f"The checkpoint lacks the env's state: {describe_exception(error)}.")
            return None, None

    def load_state_dict(self, state: State) -> None:
        self.seed = state["seed"]
        self._step = None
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
        self._hand_over(tree.to_device(Step(**state["step"]), self.env.spec.device))
        self.has_arrived.fill_(False)

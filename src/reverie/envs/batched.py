"""The boundary around a user's env that steps all its slots at once."""

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from reverie.core import masks, spaces, tree
from reverie.core.errors import BrokenContract, NonFiniteError, ReverieError
from reverie.core.imports import is_built_in
from reverie.core.protocols import Env, State
from reverie.core.records import Spec, Step
from reverie.core.seeding import child_seed
from reverie.core.tree import Tree, find_non_finite
from reverie.envs import snapshots
from reverie.envs.commands import Command, EnvSettings
from reverie.envs.faults import Fault, FaultTracker
from reverie.envs.generators import SeededGenerators
from reverie.envs.mask_sources import in_info, mask_source
from reverie.envs.sandbox import Sandbox
from reverie.envs.wrappers import Wrapper, load_own_state, own_state_of

OWN_KEY = "reverie/boundary"
SETTINGS_KEY = "reverie/settings"
# Long enough to see episodes end, and short enough to cost nothing.
CHECKED_TICKS = 2000


class SandboxedEnv(Wrapper):
    """Runs a `GymVector` or a `CheckedEnv` env with its own random generators and process settings.

    One slot cannot be reset alone, so a fault abandons the episodes of all.
    """

    def __init__(self, env: Env, sandbox: Sandbox, live: bool = False) -> None:
        super().__init__(env)
        self.faults = FaultTracker(1, live, unit="ticks")
        self._sandbox = sandbox
        self._settings = EnvSettings()
        self._generators = SeededGenerators(0, sandbox.device)

    def reset(self, seed: int) -> Step:
        self._generators = SeededGenerators(seed, self._sandbox.device)
        return self._step_of(self.env.reset, seed)

    def step(self, action: Tree) -> Step:
        try:
            step = self._step_of(self.env.step, action)
        except Exception as error:
            self.faults.judge([Fault.of(error)])
            seed = child_seed(self._generators.seed, "fault", self.faults.count)
            try:
                return self._step_of(self.env.reset_after_fault, seed)
            except Exception:
                raise error from None
        self.faults.note_tick([], step, steps=1)
        return step

    def _step_of(self, function: Callable[..., Step], *arguments: Any) -> Step:
        step = self._run(function, *arguments)
        numbers = [leaf for leaf in tree.leaves((step.obs, step.reward)) if leaf.is_floating_point()]
        if any(leaf.requires_grad for leaf in numbers):
            # Such an env counts on running without gradients, or its graph would grow with every step.
            self._sandbox.turn_off_gradients()
        if not math.isfinite(sum(leaf.detach().sum() for leaf in numbers)):
            _check_ready_slots(step)
        return step

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._sandbox.run(self._with_own_generators, function, arguments)

    def _with_own_generators(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self._generators.install()
        try:
            return self._sandbox.watch(function, *arguments)
        finally:
            self._generators.take()

    def obey(self, command: Command) -> list[Any]:
        results = self._run(self.env.obey, command)
        self._settings.note(command, command.stored())
        return results

    def own_state(self) -> Any:
        return (
            self._with_settings({"env": own_state_of(self.env)})
            if self._settings.stored()
            else own_state_of(self.env)
        )

    def load_own_state(self, state: Any, seeds_anew: bool) -> list[str]:
        if isinstance(state, dict):
            self._repeat_settings(state)
            state = state["env"]
        return self._run(lambda: load_own_state(self.env, state, seeds_anew=seeds_anew))

    def _with_settings(self, state: State) -> State:
        settings = self._settings.stored()
        return state | {SETTINGS_KEY: snapshots.dump(settings)} if settings else state

    def _repeat_settings(self, state: State) -> None:
        for command in map(Command.of, snapshots.load(state[SETTINGS_KEY]) if SETTINGS_KEY in state else ()):
            if command.verb == "set" or not self.faults.live:
                self.obey(command)

    def close(self) -> None:
        self._run(self.env.close)

    def state_dict(self) -> State:
        generators = snapshots.dump(self._generators.state())
        return self._with_settings({**self._run(self.env.state_dict), OWN_KEY: generators})

    def load_state_dict(self, state: State) -> None:
        self._repeat_settings(state)
        inner = {key: value for key, value in state.items() if key not in (OWN_KEY, SETTINGS_KEY)}
        self._run(self.env.load_state_dict, inner)
        if OWN_KEY in state:
            self._generators = SeededGenerators.from_state(
                snapshots.load(state[OWN_KEY]), self._sandbox.device
            )


@torch.no_grad()
def _check_ready_slots(step: Step) -> None:
    shown = {"observation": step.obs, "reward": step.reward}
    if fault := find_non_finite(tree.select(step.ready, shown, tree.map_leaves(torch.zeros_like, shown)), ""):
        raise NonFiniteError(f"The env gave {fault[2]} in its {fault[0]} in slot {fault[1]}.")


class CheckedEnv(Wrapper):
    """Holds an env's first steps to the contract, since breaking it is often silent.

    It hands the env a copy of each action, which the env may change.
    """

    def __init__(self, env: Env, action_masks: bool = True) -> None:
        super().__init__(env)
        self.action_masks = action_masks
        self.spec = as_spec(env)
        self._find_mask = mask_source(env, self.spec.observation_space, self.spec.action_space)
        self._ticks = 0
        self._between_episodes: Tensor | bool = False

    def reset(self, seed: int) -> Step:
        self._between_episodes = True
        return self._checked(self.env.reset(seed))

    reset_after_fault = reset

    def step(self, action: Tree) -> Step:
        return self._checked(self.env.step(tree.clone(action)))

    def obey(self, command: Command) -> list[Any]:
        return self.env.obey(command) if is_built_in(type(self.env)) else [command.run_on(self.env)]

    def _checked(self, step: Step) -> Step:
        self._ticks += 1
        if self._ticks <= CHECKED_TICKS:
            check_layout(step, self.spec)
            check_flags(step, self._between_episodes)
            self._between_episodes = (step.ready & step.last) | (~step.ready & self._between_episodes)
        if not self.action_masks:
            return replace(step, info={key: value for key, value in step.info.items() if key != masks.KEY})
        if masks.KEY in step.info:
            return step
        mask = in_info(step.info)
        if mask is None and self._find_mask is not None and (found := self._find_mask(step.obs)) is not None:
            mask = tree.flatten_rows(found if isinstance(found, dict) else torch.as_tensor(found))
        if mask is None:
            return step
        return replace(step, info=step.info | {masks.KEY: mask.to(step.ready.device)})

    def state_dict(self) -> State:
        return self.env.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._between_episodes = False
        self.env.load_state_dict(state)


def as_spec(env: Any) -> Spec:
    """Any object with a `Spec`'s attributes will do as one."""
    for name in ("observation_space", "action_space", "num_envs"):
        if not hasattr(env.spec, name):
            raise ReverieError(
                f"{type(env).__name__} is not a gymnasium.Env, and its spec is not a reverie.Spec: "
                f"it has no {name}."
            )
    names = [field.name for field in fields(Spec) if hasattr(env.spec, field.name)]
    return Spec(**{name: getattr(env.spec, name) for name in names})


def check_layout(step: Any, spec: Spec) -> None:
    if not isinstance(step, Step):
        raise ReverieError(f"reset and step must return a reverie.Step, not a {type(step).__name__}.")
    expected: dict[str, tuple[Any, tuple[int, ...]]] = {
        name: (getattr(step, name), ()) for name in ("reward", "cont", "first", "last", "ready")
    }
    for path, leaf in spaces.leaves(spec.observation_space):
        value = step.obs
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        expected[spaces.label("obs", path)] = (value, spaces.shape_of(leaf))
    for key in spec.info_keys:
        if key not in step.info:
            raise ReverieError(f"Step.info[{key!r}] is missing, but spec.info_keys names it.")
        expected[f"info[{key!r}]"] = (step.info[key], ())
    for name, (value, shape) in expected.items():
        if not isinstance(value, torch.Tensor) or value.shape != (spec.num_envs, *shape):
            got = getattr(value, "shape", type(value).__name__)
            raise ReverieError(f"Step.{name} must be a tensor of shape {(spec.num_envs, *shape)}, not {got}.")
        if (name in ("first", "last", "ready")) and value.dtype != torch.bool:
            raise ReverieError(f"Step.{name} must be a bool tensor, not {value.dtype}.")


def check_flags(step: Step, between_episodes: Tensor | bool) -> None:
    faults = {
        "After a reset or `last`, a slot's next ready step must be `first`.": ~step.first & between_episodes,
        "A `first` step must have a reward of 0.": step.first & (step.reward != 0),
        "`cont` must lie between 0 and 1.": (step.cont < 0) | (step.cont > 1),
    }
    for text, slots in faults.items():
        if (slots & step.ready).any():
            raise BrokenContract(f"The env broke a rule: {text}")

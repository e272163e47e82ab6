"""The boundary around a user's env that steps all its slots at once."""

import math
from collections.abc import Callable
from typing import Any

import torch

from reverie.core import tree
from reverie.core.errors import NonFiniteError
from reverie.core.finite import find_non_finite
from reverie.core.protocols import Env, State
from reverie.core.records import Step
from reverie.core.seeding import child_seed
from reverie.core.tree import Tree
from reverie.envs import frozen
from reverie.envs.faults import Fault, Faults
from reverie.envs.generators import SeededGenerators
from reverie.envs.gym_vector import GymVector
from reverie.envs.sandbox import Sandbox
from reverie.envs.wrappers import Wrapper

OWN_KEY = "reverie/boundary"


class Guarded(Wrapper):
    """One slot cannot be reset alone, so a fault abandons the episodes of all."""

    def __init__(self, env: Env, sandbox: Sandbox, live: bool = False) -> None:
        super().__init__(env)
        self.faults = Faults(1, live, unit="ticks")
        self._sandbox = sandbox
        self._generators = SeededGenerators(0, sandbox.device)

    def reset(self, seed: int) -> Step:
        self._generators = SeededGenerators(seed, self._sandbox.device)
        return self._step_of(self.env.reset, seed)

    def step(self, action: Tree) -> Step:
        try:
            step = self._step_of(self.env.step, action)
        except Exception as error:
            self.faults.judge([Fault.of(error)])
            try:
                return self._start_over()
            except Exception:
                raise error from None
        self.faults.note_tick([], step, steps=1)
        return step

    def _start_over(self) -> Step:
        if isinstance(self.env, GymVector):
            return self._step_of(self.env.reset_without_seed)
        return self._step_of(self.env.reset, child_seed(self._generators.seed, "fault", self.faults.count))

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

    def own_state(self) -> Any:
        return self.env.own_state() if isinstance(self.env, GymVector) else None

    def load_own_state(self, state: Any, seeds_anew: bool) -> list[str]:
        return (
            self._run(self.env.load_own_state, state, seeds_anew) if isinstance(self.env, GymVector) else []
        )

    def close(self) -> None:
        self._run(self.env.close)

    def state_dict(self) -> State:
        return {**self._run(self.env.state_dict), OWN_KEY: frozen.dump(self._generators.state())}

    def load_state_dict(self, state: State) -> None:
        self._run(self.env.load_state_dict, {key: value for key, value in state.items() if key != OWN_KEY})
        if OWN_KEY in state:
            self._generators = SeededGenerators.from_state(frozen.load(state[OWN_KEY]), self._sandbox.device)


@torch.no_grad()
def _check_ready_slots(step: Step) -> None:
    shown = {"observation": step.obs, "reward": step.reward}
    if fault := find_non_finite(tree.select(step.ready, shown, tree.map_leaves(torch.zeros_like, shown)), ""):
        raise NonFiniteError(f"The env gave {fault[2]} in its {fault[0]} in slot {fault[1]}.")

"""A model as an `Env`, so that any agent can train in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reverie.compile.control import needs_python
from reverie.core import masks, spaces, tree
from reverie.core.protocols import State
from reverie.core.records import NO_INFO, Prediction, Step
from reverie.core.seeding import forked
from reverie.core.tree import Tree
from reverie.models.base import Model


class ModelEnv:
    """Imagined episodes of at most `horizon` steps, from the real observations that `starts()` gives.

    The horizon is a truncation. A prediction that is not plausible is never shown: it cuts its episode
    off, and counts in `diverged`. A slot that has ended idles until all start again.
    `action_mask`, if given, is a function of the observations.
    """

    def __init__(
        self,
        model: Model,
        starts: Callable[[], Tree],
        horizon: int,
        num_envs: int | None = None,
        action_mask: Callable[[Tree], Tensor] | None = None,
    ) -> None:
        self.action_mask = action_mask
        self.model = model
        self.starts = starts
        self.horizon = horizon
        if num_envs is None:
            with forked(model.spec.device):
                num_envs = tree.count_rows(starts())
        # Episodes start with a past of real frames and actions, so a storage must keep whole observations.
        self.spec = replace(
            model.spec, num_envs=num_envs, frame_stack=1, max_episode_steps=horizon, task=None, **NO_INFO
        )
        self.diverged = torch.zeros((), dtype=torch.int64, device=self.spec.device)
        self._idle_action = spaces.blank(self.spec.action_space, num_envs, self.spec.device)
        self._everyone = torch.ones(num_envs, dtype=torch.bool, device=self.spec.device)
        self._random_state: dict[str, Any] = {}
        self._state: Tree = None
        self._going = ~self._everyone
        self._elapsed = torch.zeros_like(self._everyone, dtype=torch.int64)
        self._ticks = 0

    def reset(self, seed: int) -> Step:
        with self._own_randomness(seed):
            return self._with_mask(self._begin())

    def step(self, action: Tree) -> Step:
        with self._own_randomness():
            if self._ticks >= self.horizon:
                return self._with_mask(self._begin())
            self._ticks += 1
            return self._with_mask(self._advance(action))

    def close(self) -> None:
        """There is nothing to release."""

    @contextmanager
    def _own_randomness(self, seed: int | None = None) -> Iterator[None]:
        """Models draw from the global generators. Swap in this env's, so that its seed decides."""
        with forked(self.spec.device, seed) as generators, torch.no_grad():
            if seed is None:
                generators.load_state_dict(self._random_state)
            yield
            self._random_state = generators.state_dict()

    def _with_mask(self, step: Step) -> Step:
        if self.action_mask is not None:
            step.info[masks.KEY] = self.action_mask(step.obs)
        return step

    def _begin(self) -> Step:
        obs = self.starts()
        everyone = self._everyone
        self._move_to(self.model.encode(obs), everyone, torch.zeros_like(self._elapsed))
        self._ticks = 0
        nothing = torch.zeros_like(everyone, dtype=torch.float32)
        return Step(obs=obs, reward=nothing, cont=nothing + 1, first=everyone, last=~everyone, ready=everyone)

    def _predict(self, action: Tree) -> Prediction:
        return self.model.predict(self._state, action)

    def _advance(self, action: Tree) -> Step:
        prediction = self._predict(tree.select(self._going, action, self._idle_action))
        obs = self.model.decode(prediction.state)
        ready = self._going & self.model.plausible(prediction) & tree.flatten_rows(obs).isfinite().all(1)
        self.diverged += (self._going & ~ready).sum()
        elapsed = self._elapsed + 1
        last = (prediction.cont < 0.5) | (elapsed >= self.horizon)
        going = ready & ~last
        self._move_to(tree.select(going, prediction.state, self._state), going, elapsed)
        first = ~self._everyone
        return Step(
            obs=obs, reward=prediction.reward, cont=prediction.cont, first=first, last=last, ready=ready
        )

    def _move_to(self, state: Tree, going: Tensor, elapsed: Tensor) -> None:
        self._state, self._going, self._elapsed = state, going, elapsed

    def state_dict(self) -> State:
        names = ("_state", "_going", "_elapsed", "_ticks", "_random_state", "diverged")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state: State) -> None:
        self._ticks = state["_ticks"]
        self._random_state = state["_random_state"]
        for name in ("_state", "_going", "_elapsed", "diverged"):
            setattr(self, name, tree.clone(tree.to_device(state[name], self.spec.device)))


class ImaginedEnv(ModelEnv):
    """For a flow that resets it after every `horizon` ticks. Its step can be recorded.

    It draws from the run's own generators, and keeps its state in place.
    """

    can_be_captured = True
    penalty: Callable[[Tree, Tree], Tensor] | None = None
    """Of a state and an action: what is taken off their reward."""

    def reset(self, seed: int) -> Step:
        return self._with_mask(self._begin())

    def step(self, action: Tree) -> Step:
        penalty = (
            None
            if self.penalty is None
            else self.penalty(self._state, tree.select(self._going, action, self._idle_action))
        )
        step = self._advance(action)
        if penalty is not None:
            step.reward = step.reward - penalty
        return self._with_mask(step)

    def _move_to(self, state: Tree, going: Tensor, elapsed: Tensor) -> None:
        new, old = (state, going, elapsed), (self._state, self._going, self._elapsed)
        if tree.layout(new) == tree.layout(old):
            tree.overwrite(old, new)
        else:
            needs_python("the model changes the shape or type of its state")
            super()._move_to(*tree.clone(new))

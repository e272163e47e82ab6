"""Looking through a Gymnasium env's wrappers, and those that a video needs."""

import itertools
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import torch

from reverie.core.errors import warn
from reverie.core.records import Step

OWN_MODULES = (
    *(f"gymnasium.envs.{family}." for family in ("classic_control", "toy_text", "box2d", "mujoco")),
    "gymnasium.wrappers.common",
)


def wrappers_of(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and the env itself."""
    chain = [env]
    while isinstance(chain[-1], gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        chain.append(chain[-1].env)
    return chain


def is_gymnasiums_own(env: Any) -> bool:
    """Whether it is one of Gymnasium's tasks, under no more than the wrappers that `make` adds."""
    layers = wrappers_of(env)
    is_patched = any({"step", "reset"} & vars(layer).keys() for layer in layers)
    return not is_patched and all(type(layer).__module__.startswith(OWN_MODULES) for layer in layers)


def goal_functions(env: gymnasium.Env) -> Any:
    """A goal env's functions, each from the outermost wrapper that has it. None for another env."""
    found = {
        name: env.get_wrapper_attr(name)
        for name in ("compute_reward", "compute_terminated")
        if env.has_wrapper_attr(name)
    }
    if "compute_reward" not in found:
        return None
    outside = itertools.takewhile(lambda each: not hasattr(each, "compute_reward"), wrappers_of(env))
    reshaping = (gymnasium.RewardWrapper, gymnasium.wrappers.NormalizeReward)
    return SimpleNamespace(
        **found, reshaped_by=[type(each).__name__ for each in outside if isinstance(each, reshaping)]
    )


def time_limit(env: gymnasium.Env) -> int | None:
    return min((each._max_episode_steps for each in _time_limits(env)), default=None)


def step_without_action(env: gymnasium.Env) -> Any:
    """A tick of a paused env. Time limits count decisions, so they are kept from counting it."""
    for limit in _time_limits(env):
        limit._elapsed_steps -= 1
    return env.step(None)


def _time_limits(env: gymnasium.Env) -> list[Any]:
    return [each for each in wrappers_of(env) if isinstance(each, gymnasium.wrappers.TimeLimit)]


def warn_of_wrappers(env: Any) -> None:
    """Of those of Gymnasium whose statistics outlive an episode."""
    chain = wrappers_of(env)
    if isinstance(chain[-1], gymnasium.vector.SyncVectorEnv):
        chain += wrappers_of(chain[-1].envs[0])
    names = {kind.__name__ for each in chain for kind in type(each).__mro__}
    for wrapper in sorted(names & {"NormalizeObservation", "NormalizeReward"}):
        warn(
            f"Gymnasium's {wrapper} keeps its statistics in each copy of the env, so a saved policy lacks "
            "them, and an evaluation has others. Remove it: agents have normalize_obs and normalize_reward."
        )


class WithoutPauses(gymnasium.Wrapper):
    """Waits out an env's pauses, for code that plays a single env."""

    def __init__(self, env: gymnasium.Env, reset_options: dict[str, Any] | None = None) -> None:
        super().__init__(env)
        self._keywords = {"options": reset_options} if reset_options else {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        obs, info = self.env.reset(seed=seed, **self._keywords)
        while obs is None:
            obs, *_, info = step_without_action(self.env)
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, *rest = self.env.step(action)
        while obs is None:
            obs, later, *rest = step_without_action(self.env)
            reward += later
        return obs, reward, *rest


class SingleSlot(gymnasium.Env):
    """An `Env` of one slot with discrete actions, as a Gymnasium env. A subclass renders it."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 15}
        self.observation_space = env.spec.observation_space
        self.action_space = env.spec.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._observe(self.env.reset(int(self.np_random.integers(2**31)))), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        step = self.env.step(torch.tensor([int(action)]))
        terminated = bool(step.last and step.cont == 0)
        return self._observe(step), float(step.reward), terminated, bool(step.last) and not terminated, {}

    def close(self) -> None:
        self.env.close()

    def _observe(self, step: Step) -> np.ndarray:
        self.obs: np.ndarray = step.obs.numpy().reshape(self.observation_space.shape)
        return self.obs

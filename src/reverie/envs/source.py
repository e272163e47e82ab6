"""Opening whatever a user names as an env."""

from contextlib import ExitStack
from typing import Any

import gymnasium
import torch
from gymnasium.vector import VectorEnv

from reverie.core import spaces
from reverie.core.devices import resolve_device
from reverie.core.errors import ReverieError, warn
from reverie.core.imports import name_of
from reverie.core.options import Options, option
from reverie.core.protocols import Env
from reverie.envs import registry
from reverie.envs.checked import Checked, as_spec
from reverie.envs.control import ControlEnv
from reverie.envs.gym_slots import GymSlots, normalizing_wrappers, time_limit
from reverie.envs.gym_vector import GymVector
from reverie.envs.suites import suite_of
from reverie.envs.suites.base import SuiteTask
from reverie.envs.wrappers import FrameStack, OnDevice

MAX_GYMNASIUM_COPIES = 4096


class EnvConfig(Options):
    num_envs: int | None = option(
        None, "Slots that step together; the agent has a default.", low=1, high=2**20
    )
    device: str = option("auto", "auto, cpu, cuda[:n], mps or npu.")
    frame_stack: int = option(
        1, "Observations shown at once, on a new first axis; a suite may have its own.", low=1, high=256
    )
    max_episode_steps: int | None = option(
        None, "Truncate episodes here, in place of the env's limit.", low=1
    )
    log_info: tuple[str, ...] = option((), "Keys of the env's info to log for each episode, such as success.")
    action_masks: bool = option(True, "Obey info['action_mask'], if the env gives it.")
    live: bool = option(False, "The env is real hardware: open it once, and never replay or probe it.")
    env_kwargs: dict[str, Any] = option({}, "The env's own options: --env-kwargs.NAME VALUE.")

    def __init__(self, **given: Any) -> None:
        if isinstance(given.get("device"), torch.device):
            given["device"] = str(given["device"])
        if "env_kwargs" in given and given["env_kwargs"] is None:
            del given["env_kwargs"]
        super().__init__(**given)


def is_instance(env: Any) -> bool:
    return isinstance(env, gymnasium.Env | VectorEnv) or (isinstance(env, Env) and not isinstance(env, type))


class EnvSource:
    """An id, a factory or an instance, with the options to open it."""

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env = env
        self.name = name_of(env)
        self.config = config
        self.device = resolve_device(config.device)
        self.copyable = not config.live and not is_instance(env)
        kwargs = dict(config.env_kwargs)
        self.twin = registry.native_twin(env, kwargs) if isinstance(env, str) and not config.live else None
        self.task = task = self._find_task()
        self._is_id = isinstance(env, str) and task is None and registry.is_id(env)
        if self._is_id and config.max_episode_steps is not None:
            kwargs["max_episode_steps"] = config.max_episode_steps
        self._kwargs = kwargs
        self._opened: list[Any] = []
        self._build: registry.Factory
        if task is not None:
            self._build = lambda request: task.build(request, self._frame_stack)
        elif isinstance(env, str):
            self._build = registry.find_factory(env, kwargs)
        elif not is_instance(env):
            self._build = registry.bind(env, kwargs)
        elif kwargs:
            raise ReverieError(f"An env that is already built takes no options, but got {sorted(kwargs)}.")
        else:
            self._build = lambda _: env

    def open(self, default_slots: int = 1) -> Env:
        """`default_slots` applies where neither `num_envs` nor the env itself sets the number."""
        asked = self.config.num_envs
        slots = asked or (default_slots if self.copyable else 1)
        request = registry.Request(slots, self.device, insists=asked is not None)
        with ExitStack() as on_failure:
            env = self._open_twin(slots) if self.twin else self._open_built(request, on_failure)
            if asked not in (None, env.spec.num_envs):
                raise ReverieError(f"num_envs is {asked}, but the env has {env.spec.num_envs} slots.")
            env = self._finish(env)
            on_failure.pop_all()
        return env

    def with_config(self, config: EnvConfig) -> "EnvSource":
        """The same env under other options. It still notices a factory that hands out an env twice."""
        source = EnvSource(self.env, config)
        source._opened = self._opened
        return source

    def build_one(self, request: registry.Request | None = None) -> Any:
        """The env as its factory gives it, under the time limit that was asked for."""
        env = self._build(request or registry.Request(1, self.device))
        if not is_instance(env):
            raise ReverieError(
                f"{self.name} returned a {type(env).__name__}, not a Gymnasium env or a reverie.Env."
            )
        inner = getattr(env, "unwrapped", env)
        if any(inner is other for other in self._opened):
            raise ReverieError(f"{self.name} returns the same env every time. Pass that env itself.")
        self._opened.append(inner)
        return self._limited(env)

    def build_for_rendering(self) -> Any:
        """One env that draws into arrays, if its factory can be asked for that."""
        if self.task is not None:
            return self._limited(self.task.build_for_rendering(self._frame_stack))
        kwargs = self.config.env_kwargs | {"render_mode": "rgb_array"}
        try:
            source = EnvSource(self.env, self.config.replace(env_kwargs=kwargs))
        except ReverieError:
            source = self
        return source.build_one()

    @property
    def resolved_kwargs(self) -> dict[str, Any]:
        """The env's own options as a run records them: for a suite's task, all of them."""
        return self.config.env_kwargs if self.task is None else self.task.config.record()

    @property
    def _frame_stack(self) -> int:
        return int(self.config.given.get("frame_stack", 1 if self.task is None else self.task.frame_stack))

    def _find_task(self) -> SuiteTask | None:
        suite = suite_of(self.env)
        if suite is None:
            return None
        if suite.own_limit and self.config.max_episode_steps is not None:
            raise ReverieError(
                f"{self.env} is limited by the env option {suite.own_limit}, not max_episode_steps."
            )
        return suite(self.env, self.config.env_kwargs)

    def _limited(self, env: Any) -> Any:
        limit = self.config.max_episode_steps
        if limit is not None and not self._is_id and isinstance(env, gymnasium.Env):
            return gymnasium.wrappers.TimeLimit(env, limit)
        return env

    def _open_twin(self, slots: int) -> Env:
        assert self.twin is not None
        limit = self._kwargs.get("max_episode_steps") or gymnasium.spec(self.name).max_episode_steps
        limit = EnvConfig(max_episode_steps=limit).max_episode_steps
        return ControlEnv(self.twin, slots, self.device, limit or 2**62)

    def _open_built(self, request: registry.Request, on_failure: ExitStack) -> Env:
        slots = request.num_envs
        first = self.build_one(request)
        on_failure.callback(first.close)
        _check_spaces(first)
        for wrapper in normalizing_wrappers(first):
            warn(
                f"Gymnasium's {wrapper} keeps statistics that no checkpoint or saved policy holds, so a "
                "resume is not exact. Remove it: agents have normalize_obs and normalize_reward."
            )
        if not isinstance(first, gymnasium.Env):
            return self._adopt_batched(first)
        if self.config.max_episode_steps not in (None, time_limit(first)):
            warn(
                f"max_episode_steps is {self.config.max_episode_steps:,}, but the env's own limit of "
                f"{time_limit(first):,} steps ends its episodes first. Raise that limit where it is built."
            )
        if slots > 1 and not self.copyable:
            raise ReverieError(
                f"num_envs={slots} needs copies of the env, and a live env or an instance has none. "
                "Pass an id or a function that builds it, or use num_envs=1."
            )
        if slots > MAX_GYMNASIUM_COPIES:
            raise ReverieError(
                f"num_envs is at most {MAX_GYMNASIUM_COPIES:,} for a Gymnasium env, not {slots:,}."
            )
        envs = [first]
        for _ in range(slots - 1):
            envs.append(self.build_one())
            on_failure.callback(envs[-1].close)
        return GymSlots(envs, self.device, self.config.log_info, not self.copyable, self.config.action_masks)

    def _adopt_batched(self, built: Any) -> Env:
        env = built
        if isinstance(built, VectorEnv):
            env = GymVector(built, self.device, self.config.log_info, self.config.action_masks)
        elif not type(built).__module__.startswith("reverie."):
            env = Checked(built, self.config.action_masks)
        if self.config.max_episode_steps is not None:
            raise ReverieError("max_episode_steps cannot reset one slot of a batched env. Limit it inside.")
        return env if resolve_device(env.spec.device) == self.device else OnDevice(env, self.device)

    def _finish(self, env: Env) -> Env:
        missing = [key for key in self.config.log_info if key not in env.spec.info_keys]
        if missing:
            raise ReverieError(f"log_info names {missing}, but {self.name} reports no such info.")
        depth = self._frame_stack
        if depth in (1, env.spec.frame_stack):
            return env
        if env.spec.frame_stack > 1:
            raise ReverieError(f"frame_stack is {depth}, but the env already stacks {env.spec.frame_stack}.")
        return FrameStack(env, depth)


def _check_spaces(env: Any) -> None:
    holder = env if isinstance(env, gymnasium.Env | VectorEnv) else as_spec(env)
    prefix = "single_" if isinstance(env, VectorEnv) else ""
    for role in ("observation", "action"):
        space = getattr(holder, f"{prefix}{role}_space", None)
        if space is None:
            raise ReverieError(f"The env has no {prefix}{role}_space. Set one in its constructor.")
        spaces.check_supported(space, role)


def make_env(env: Any, **options: Any) -> Env:
    """Open an id, a `module:factory`, a function, a Gymnasium env or vector env, or an `Env`.

    Takes `num_envs`, `device` (the CPU unless named), `frame_stack`, `max_episode_steps`,
    `log_info`, `action_masks` and `live`. Any other keyword is the env's own.
    """
    ours = {name: options.pop(name) for name in EnvConfig.fields if name in options}
    kwargs = dict(ours.pop("env_kwargs", None) or {}) | options
    own_device = getattr(getattr(env, "spec", None), "device", "cpu")
    return EnvSource(env, EnvConfig(**{"device": own_device} | ours, env_kwargs=kwargs)).open()

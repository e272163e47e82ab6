"""Opening whatever a user names as an env."""

import inspect
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from reverie.core.devices import resolve_device
from reverie.core.errors import ReverieError
from reverie.core.imports import is_built_in, name_of
from reverie.core.players import AGENT_ID, CENTRAL_STATE, check_has_players
from reverie.core.protocols import Env
from reverie.envs import registry
from reverie.envs.adapters import adapter_for, check_spaces
from reverie.envs.batched import CheckedEnv, SandboxedEnv, as_spec
from reverie.envs.config import EnvConfig
from reverie.envs.control import ControlEnv
from reverie.envs.gym_vector import GymVector
from reverie.envs.gym_wrappers import is_gymnasiums_own, warn_of_wrappers
from reverie.envs.no_env import NO_ENV, NoEnv
from reverie.envs.opponents import LoadPolicy
from reverie.envs.reset_options import ResetOptions
from reverie.envs.sandbox import Sandbox
from reverie.envs.suites import suite_of
from reverie.envs.suites.base import SuiteTask
from reverie.envs.sync_env import SyncEnv, already_batched, count_copies, inspect_env
from reverie.envs.teams import AgentIds, AllObservations
from reverie.envs.tensor_vector import TensorVector, gives_tensors, is_batched
from reverie.envs.versus import Versus
from reverie.envs.workers.env import WorkerEnv
from reverie.envs.wrappers import BoundedActions, FrameStack, OnDevice, with_action_history


def is_instance(env: Any) -> bool:
    if adapter_for(env) is not None or isinstance(env, VectorEnv) or is_batched(env):
        return True
    return isinstance(env, Env) and not isinstance(env, type)


class EnvSource:
    """An id, a factory or an instance, with the options to open it."""

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env = env
        self.name = NO_ENV if isinstance(env, NoEnv) else name_of(env)
        self.config = config
        self.device = resolve_device(config.device)
        kwargs = dict(config.env_kwargs)
        may_have_twin = isinstance(env, str) and not (config.live or config.workers or config.reset_options)
        self.twin = registry.native_twin(env, kwargs) if may_have_twin else None
        self.task = task = self._find_task()
        self.copyable = not config.live and not is_instance(env) and (task is None or task.copyable)
        self.is_simulator = False
        """Whether it has turned out to be a tensor simulator, of which a process may hold only one."""
        self._is_id = isinstance(env, str) and task is None and registry.is_id(env)
        if self._is_id and config.max_episode_steps is not None:
            kwargs["max_episode_steps"] = config.max_episode_steps
        self._kwargs = kwargs
        self._opened: list[Any] = []
        self.sandbox = Sandbox(self.device)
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

    def open(
        self,
        default_slots: int = 1,
        *,
        evaluating: bool = False,
        load_policy: LoadPolicy | None = None,
    ) -> Env:
        """`default_slots` applies where neither `num_envs` nor the env itself sets the number."""
        asked = self.config.num_envs
        slots = asked or (default_slots if self.copyable else 1)
        request = registry.Request(
            slots,
            self.device,
            is_explicit=asked is not None,
            evaluating=evaluating,
            counts_games=self.config.opponent is not None,
            info_keys=self.config.info_spec["info_keys"],
            action_masks=self.config.action_masks,
            load_policy=load_policy,
        )
        with ExitStack() as on_failure:
            if self.config.workers:
                env = self._open_workers(request)
                on_failure.callback(env.close)
            else:
                env = self._open_twin(slots) if self.twin else self._open_built(request, on_failure)
            env = self._with_other_players(env, load_policy)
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
        env = self.sandbox.build(self._build, request or registry.Request(1, self.device))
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
    def takes_device(self) -> bool:
        """Whether it is a user's factory that is told the device, as a simulator for GPUs is."""
        if self._is_id or self.task is not None or is_instance(self.env):
            return False
        factory = registry.find_constructor(self.env) if isinstance(self.env, str) else self.env
        return "device" in inspect.signature(factory).parameters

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
        if limit is not None and not self._is_id and isinstance(env, gymnasium.Env) and not is_batched(env):
            return gymnasium.wrappers.TimeLimit(env, limit)
        return env

    def _open_twin(self, slots: int) -> Env:
        assert self.twin is not None
        limit = self._kwargs.get("max_episode_steps") or gymnasium.spec(self.name).max_episode_steps
        limit = EnvConfig(max_episode_steps=limit).max_episode_steps
        return ControlEnv(self.twin, slots, self.device, limit or 2**62)

    def _open_built(self, request: registry.Request, on_failure: ExitStack) -> Env:
        config = self.config
        first = self.build_one(request)
        on_failure.callback(first.close)
        if adapter_for(first) is None:
            return self._adopt_batched(first)
        one = inspect_env(first, config)
        count = count_copies(request, one.num_envs)
        is_known = self.task is not None or is_gymnasiums_own(first)
        if request.evaluating and not request.is_explicit and not is_known:
            # Copies of an env that walks through its data would all score its first days.
            count = 1
        if count > 1 and not self.copyable:
            raise ReverieError(
                f"num_envs={request.num_envs} needs copies of the env, and a live env or an instance has "
                "none. Pass an id or a function that builds it, or use num_envs=1."
            )
        envs = [first]
        for _ in range(count - 1):
            envs.append(self.build_one())
            on_failure.callback(envs[-1].close)
        spec = replace(one, num_envs=one.num_envs * count, device=self.device, **config.info_spec)
        options = ResetOptions(config.reset_options)
        follows = options.has_schedules and not request.evaluating
        return SyncEnv(envs, spec, config.action_masks, self.sandbox, not self.copyable, options, follows)

    def _open_workers(self, request: registry.Request) -> Env:
        config = self.config
        if self.task is not None and self.task.is_batched:
            raise already_batched()
        if not self.copyable:
            raise ReverieError(
                "workers build their own copies of the env, and a live env or an instance has none. "
                "Pass an id or a function that builds it."
            )
        if request.is_explicit and request.num_envs < config.workers:
            raise ReverieError(f"workers is {config.workers}, but num_envs is only {request.num_envs}.")
        count = config.workers
        if request.evaluating:
            # A score must not depend on the clock.
            config = config.replace(wait="all")
            count = min(count, request.num_envs)
        return WorkerEnv(PortableSource(self.env, config), config, request, count)

    def _adopt_batched(self, built: Any) -> Env:
        config = self.config
        if isinstance(built, NoEnv):
            return NoEnv(replace(built.spec, device=self.device))
        self.is_simulator = gives_tensors(built, may_reset=not config.live)
        env = self._within_boundary(built)
        is_limited_by_make = self._is_id and config.max_episode_steps == env.spec.max_episode_steps
        if config.max_episode_steps is not None and not is_limited_by_make:
            raise ReverieError("max_episode_steps cannot reset one slot of a batched env. Limit it inside.")
        if config.reset_options:
            raise ReverieError(
                "reset_options cannot reach a batched env, which resets its slots itself. "
                "Pass a function that builds one copy, or set them in a callback by event.env."
            )
        return env if resolve_device(env.spec.device) == self.device else OnDevice(env, self.device)

    def _within_boundary(self, built: Any) -> Env:
        config, info_keys = self.config, self.config.info_spec["info_keys"]
        env = TensorVector(built, info_keys) if self.is_simulator else built
        is_vector = isinstance(env, VectorEnv)
        check_spaces(env if is_vector else as_spec(env), "single_" * is_vector)
        warn_of_wrappers(built)
        if is_vector:
            env = GymVector(built, self.device, info_keys, config.action_masks, config.live)
        elif not is_built_in(type(built)):
            env = CheckedEnv(env, config.action_masks)
        return env if env is built else SandboxedEnv(env, self.sandbox, live=not self.copyable)

    def _with_other_players(self, env: Env, load_policy: LoadPolicy | None) -> Env:
        config = self.config
        if config.central_state and CENTRAL_STATE not in env.spec.added_keys:
            check_has_players(env.spec, "A central critic")
            env = AllObservations(env)
        return env if config.opponent is None else Versus(env, config.opponent, load_policy)

    def _finish(self, env: Env) -> Env:
        self._declare_infos(env)
        if self.config.action_bounds.given:
            env = BoundedActions(env, self.config.action_bounds.low, self.config.action_bounds.high)
        if self.config.agent_ids:
            check_has_players(env.spec, "agent_ids")
        return as_shown(env, self.config.agent_ids, self._frame_stack, self.config.action_history)

    def _declare_infos(self, env: Env) -> None:
        spec, wanted = env.spec, self.config.info_spec
        if wanted["cost_key"] not in (None, *spec.info_keys):
            raise ReverieError(
                f"The cost is info['{wanted['cost_key']}'], but {self.name} reports no such info. "
                "Name its key as cost_key."
            )
        if missing := [key for key in wanted["info_keys"] if key not in spec.info_keys]:
            raise ReverieError(f"log_info names {missing}, but {self.name} reports no such info.")
        if summed := wanted["summed_keys"]:
            summed = tuple(dict.fromkeys(spec.summed_keys + summed))
            env.spec = replace(spec, summed_keys=summed, cost_key=wanted["cost_key"] or spec.cost_key)


def as_shown(env: Env, agent_ids: bool, frames: int, actions: int) -> Env:
    """With the agent's id, so many frames and so many past actions in each observation."""
    if agent_ids and AGENT_ID not in env.spec.added_keys:
        env = AgentIds(env)
    if frames not in (1, env.spec.frame_stack):
        if env.spec.frame_stack > 1:
            raise ReverieError(f"frame_stack is {frames}, but the env already stacks {env.spec.frame_stack}.")
        env = FrameStack(env, frames)
    return with_action_history(env, actions)


class PortableSource:
    """A source that can be pickled for another process. An id that this program registered goes with it."""

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env = env
        self.config = config.replace(device="cpu")
        self.registered = registry.registered_envs([env])

    def __call__(self) -> EnvSource:
        gymnasium.registry.update(self.registered)
        return EnvSource(self.env, self.config)

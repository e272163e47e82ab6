"""Adapters from the APIs of Gymnasium and PettingZoo to slots. Each agent of an env has one."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Dict

from reverie.core import masks, players, spaces
from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.envs.gym_wrappers import goal_functions, step_without_action, time_limit
from reverie.envs.mask_sources import in_info, mask_finder
from reverie.envs.step_arrays import SlotWriter
from reverie.envs.tensor_vector import is_batched


class Adapter:
    """`reset` and `step` write a tick into the env's slots, and return whether the episode is over.

    `reset` passes its keywords on. So an env that is given no `options` need not take any.
    """

    def __init__(self, env: Any, writers: list[SlotWriter]) -> None:
        self.env = env
        self.writers = writers

    @classmethod
    def spec_of(cls, env: Any) -> Spec:
        """Its `num_envs` is the number of agents."""
        raise NotImplementedError

    def reset(self, seed: int | None, **options: Any) -> bool:
        raise NotImplementedError

    def step(self) -> bool:
        raise NotImplementedError

    def clear(self) -> None:
        for writer in self.writers:
            writer.clear()


class GymAdapter(Adapter):
    def __init__(self, env: Any, writers: list[SlotWriter]) -> None:
        super().__init__(env, writers)
        (self._writer,) = writers
        self._find_mask = mask_finder(env) if self._writer.arrays.takes_masks else None

    @classmethod
    def spec_of(cls, env: Any) -> Spec:
        check_spaces(env)
        try:
            inspect.signature(env.unwrapped.reset).bind(seed=0)
        except TypeError:
            raise ReverieError(
                "The env's reset must take a seed: reset(self, *, seed=None, options=None)."
            ) from None
        return Spec(
            observation_space=env.observation_space,
            action_space=env.action_space,
            max_episode_steps=time_limit(env),
            goals=goal_functions(env),
        )

    def reset(self, seed: int | None, **options: Any) -> bool:
        result = self.env.reset(seed=seed, **options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)):
            raise ReverieError("The env's reset must return (observation, info), as Gymnasium's API has it.")
        return self._write(result[0], 0.0, False, False, result[1])

    def step(self) -> bool:
        writer = self._writer
        result = self.env.step(writer.action()) if writer.wants_action else step_without_action(self.env)
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise ReverieError(
                "The env's step must return (observation, reward, terminated, truncated, info)."
            )
        return self._write(*result)

    def _write(self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> bool:
        if type(info) is not dict:
            info = as_info(info)
        mask = None
        if self._find_mask is not None and obs is not None:
            # After a time limit the mask still counts, for the value to bootstrap from.
            mask = in_info(info) if terminated else self._find_mask(obs, info)
        return self._writer.write(obs, reward, terminated, truncated, info, mask)


class PettingZooAdapter(Adapter):
    def __init__(self, env: Any, writers: list[SlotWriter]) -> None:
        super().__init__(env, writers)
        self._writers = dict(zip(env.possible_agents, writers, strict=True))
        self._spec = spec = writers[0].arrays.spec
        self._kinds = dict(zip(env.possible_agents, spec.kinds, strict=False))
        if spec.kinds:
            # Each agent fills its own part of the spaces of all.
            seen = players.without_keys(spec).observation_space
            self._blank_obs = spaces.map_space(lambda _, rows: rows[0], seen, spaces.blank_arrays(seen, 1))
            parts = spaces.children(spec.action_space) or {}
            self._no_masks = {key: np.ones(sum(masks.choice_counts(part))) for key, part in parts.items()}

    @classmethod
    def spec_of(cls, env: Any) -> Spec:
        agents = list(getattr(env, "possible_agents", ()))
        if not agents:
            raise ReverieError("A PettingZoo env needs `possible_agents`, as each of them gets a slot.")
        names = tuple(map(str, agents))
        own = [(env.observation_space(agent), env.action_space(agent)) for agent in agents]
        # A kind of agent goes by the name of its first.
        kinds = [names[own.index(pair)] for pair in own]
        spec = Spec(observation_space=own[0][0], action_space=own[0][1], num_envs=len(agents), players=names)
        if len(set(kinds)) > 1:
            seen, taken = (Dict(dict(zip(kinds, each, strict=True))) for each in zip(*own, strict=True))
            spec = replace(spec, observation_space=seen, action_space=taken, kinds=tuple(kinds))
        check_spaces(spec)
        return spec

    @classmethod
    def with_state(cls, env: Any, spec: Spec) -> Spec:
        """The spec with the env's `state()` in each observation, if it has one."""
        space = getattr(env, "state_space", None)
        if space is not None:
            spaces.check_supported(space, "state")
            return players.with_key(spec, players.CENTRAL_STATE, space)
        if not type(env.unwrapped).state.__module__.startswith("pettingzoo."):
            raise ReverieError("The env has a state() but no state_space, which a central critic needs.")
        return spec

    def _action_of(self, agent: Any) -> Any:
        action = self._writer_of(agent).action()
        return action[self._kinds[agent]] if self._kinds else action

    def _added(self) -> dict[str, Any]:
        return {players.CENTRAL_STATE: self.env.state()} if self._spec.added_keys else {}

    def _writer_of(self, agent: Any) -> SlotWriter:
        if agent not in self._writers:
            raise ReverieError(f"The env has an agent {agent!r}, which is not among its possible_agents.")
        return self._writers[agent]

    def _write(self, agent: Any, result: tuple[Any, ...], added: dict[str, Any]) -> None:
        obs, reward, terminated, truncated, info = result
        writer = self._writer_of(agent)
        info = as_info(info)
        mask = in_info(info)
        if mask is None and isinstance(obs, Mapping):
            # PettingZoo's board games keep the mask in the observation.
            mask = obs.get(masks.KEY)
        if self._kinds and obs is not None:
            kind = self._kinds[agent]
            obs = self._blank_obs | {kind: obs}
            mask = None if mask is None else self._no_masks | {kind: mask}
        if added and obs is not None:
            obs = players.join(self._spec, obs, added)
        writer.write(obs, reward, terminated, truncated, info, mask)


class AECAdapter(PettingZooAdapter):
    """An agent's slot is ready on its turn."""

    def reset(self, seed: int | None, **options: Any) -> bool:
        self.env.reset(seed=seed, **options)
        return self._write_next_turn()

    def step(self) -> bool:
        action = self._action_of(self.env.agent_selection)
        for writer in self.writers:
            writer.idle()
        self.env.step(action)
        return self._write_next_turn()

    def _write_next_turn(self) -> bool:
        """Agents that are done take no action, so their endings share a tick with the next turn."""
        env = self.env
        while env.agents:
            result = _, _, terminated, truncated, _ = env.last()
            self._write(env.agent_selection, result, self._added())
            if not (terminated or truncated):
                return False
            env.step(None)
        return True


class ParallelAdapter(PettingZooAdapter):
    """An agent that is missing from the observations, or has None there, is not asked for an action."""

    def reset(self, seed: int | None, **options: Any) -> bool:
        observations, infos = self.env.reset(seed=seed, **options)
        return self._write_all(observations, {}, {}, {}, infos)

    def step(self) -> bool:
        actions = {
            agent: self._action_of(agent) for agent, writer in self._writers.items() if writer.wants_action
        }
        return self._write_all(*self.env.step(actions))

    def _write_all(
        self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any
    ) -> bool:
        living = {agent for agent in self.env.agents if not (terminated.get(agent) or truncated.get(agent))}
        for agent in living:
            self._writer_of(agent)
        added = self._added()
        for agent, writer in self._writers.items():
            obs = observations.get(agent)
            flags = (terminated.get(agent, False), truncated.get(agent, False))
            if agent in living or (any(flags) and obs is not None):
                self._write(agent, (obs, rewards.get(agent, 0.0), *flags, as_info(infos).get(agent)), added)
            elif writer.in_episode:
                raise ReverieError(
                    f"The agent {agent!r} left the env without an ending. On its last step it needs its "
                    "final observation, and to be terminated or truncated."
                )
            else:
                writer.clear()
        return not living


def adapter_for(env: Any) -> type[Adapter] | None:
    """None for an env that is already batched."""
    if is_batched(env):
        return None
    kinds: dict[type, type[Adapter]] = {gymnasium.Env: GymAdapter}
    # An env can only be PettingZoo's if that has been imported.
    if (pettingzoo := sys.modules.get("pettingzoo")) is not None:
        kinds |= {pettingzoo.AECEnv: AECAdapter, pettingzoo.ParallelEnv: ParallelAdapter}
    return next((adapter for kind, adapter in kinds.items() if isinstance(env, kind)), None)


def as_info(info: Any) -> Mapping[str, Any]:
    if not isinstance(info, Mapping | None):
        raise ReverieError(f"The env's info must be a dict, not a {type(info).__name__}.")
    return info or {}


def check_spaces(holder: Any, prefix: str = "") -> None:
    for role in ("observation", "action"):
        space = getattr(holder, f"{prefix}{role}_space", None)
        if space is None:
            raise ReverieError(f"The env has no {prefix}{role}_space. Set one in its constructor.")
        spaces.check_supported(space, role)

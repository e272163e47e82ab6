"""Adapters from the APIs of Gymnasium and PettingZoo to slots. Each agent of an env has one."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium

from reverie.core import masks, spaces
from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.envs.gym_wrappers import goal_functions, step_without_action, time_limit
from reverie.envs.mask_sources import in_info, mask_finder
from reverie.envs.step_arrays import SlotWriter


class Adapter:
    """`reset` and `step` write a tick into the env's slots, and return whether the episode is over."""

    def __init__(self, env: Any, writers: list[SlotWriter]) -> None:
        self.env = env
        self.writers = writers

    @classmethod
    def spec_of(cls, env: Any) -> Spec:
        """Its `num_envs` is the number of agents."""
        raise NotImplementedError

    def reset(self, seed: int | None) -> bool:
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

    def reset(self, seed: int | None) -> bool:
        result = self.env.reset(seed=seed)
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

    @classmethod
    def spec_of(cls, env: Any) -> Spec:
        agents = list(getattr(env, "possible_agents", ()))
        if not agents:
            raise ReverieError("A PettingZoo env needs `possible_agents`, as each of them gets a slot.")
        for role in ("observation", "action"):
            space_of = getattr(env, f"{role}_space")
            for agent in agents[1:]:
                if space_of(agent) != space_of(agents[0]):
                    raise ReverieError(
                        f"The agents share one policy, but {agents[0]} has the {role} space "
                        f"{space_of(agents[0])} and {agent} has {space_of(agent)}. Pad them to one space."
                    )
        spec = Spec(
            observation_space=env.observation_space(agents[0]),
            action_space=env.action_space(agents[0]),
            num_envs=len(agents),
        )
        check_spaces(spec)
        return spec

    def _writer_of(self, agent: Any) -> SlotWriter:
        if agent not in self._writers:
            raise ReverieError(f"The env has an agent {agent!r}, which is not among its possible_agents.")
        return self._writers[agent]

    def _write(self, agent: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        info = as_info(info)
        mask = in_info(info)
        if mask is None and isinstance(obs, Mapping):
            # PettingZoo's board games keep the mask in the observation.
            mask = obs.get(masks.KEY)
        self._writer_of(agent).write(obs, reward, terminated, truncated, info, mask)


class AECAdapter(PettingZooAdapter):
    """An agent's slot is ready on its turn."""

    def reset(self, seed: int | None) -> bool:
        self.env.reset(seed=seed)
        return self._write_next_turn()

    def step(self) -> bool:
        action = self._writer_of(self.env.agent_selection).action()
        for writer in self.writers:
            writer.idle()
        self.env.step(action)
        return self._write_next_turn()

    def _write_next_turn(self) -> bool:
        """Agents that are done take no action, so their endings share a tick with the next turn."""
        env = self.env
        while env.agents:
            obs, reward, terminated, truncated, info = env.last()
            self._write(env.agent_selection, obs, reward, terminated, truncated, info)
            if not (terminated or truncated):
                return False
            env.step(None)
        return True


class ParallelAdapter(PettingZooAdapter):
    """An agent that is missing from the observations, or has None there, is not asked for an action."""

    def reset(self, seed: int | None) -> bool:
        observations, infos = self.env.reset(seed=seed)
        return self._write_all(observations, {}, {}, {}, infos)

    def step(self) -> bool:
        actions = {agent: writer.action() for agent, writer in self._writers.items() if writer.wants_action}
        return self._write_all(*self.env.step(actions))

    def _write_all(
        self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any
    ) -> bool:
        living = {agent for agent in self.env.agents if not (terminated.get(agent) or truncated.get(agent))}
        for agent in living:
            self._writer_of(agent)
        for agent, writer in self._writers.items():
            obs = observations.get(agent)
            flags = (terminated.get(agent, False), truncated.get(agent, False))
            if agent in living or (any(flags) and obs is not None):
                self._write(agent, obs, rewards.get(agent, 0.0), *flags, as_info(infos).get(agent))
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

"""PettingZoo's envs. Each of the possible agents has a slot, which is ready on its turn."""

import sys
from collections.abc import Mapping
from typing import Any

from reverie.core import masks
from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.envs.seats import Seat
from reverie.envs.worlds import World, as_info, check_spaces


class PettingWorld(World):
    def __init__(self, env: Any, seats: list[Seat]) -> None:
        super().__init__(env, seats)
        self._seats = dict(zip(env.possible_agents, seats, strict=True))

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

    def _seat_of(self, agent: Any) -> Seat:
        if agent not in self._seats:
            raise ReverieError(f"The env has an agent {agent!r}, which is not among its possible_agents.")
        return self._seats[agent]

    def _show(self, agent: Any, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        info = as_info(info)
        # PettingZoo's board games keep the mask in the observation.
        if isinstance(obs, Mapping) and masks.KEY in obs:
            info = {masks.KEY: obs[masks.KEY], **info}
        self._seat_of(agent).show(obs, reward, terminated, truncated, info)


class TurnWorld(PettingWorld):
    def begin(self, seed: int | None) -> bool:
        self.env.reset(seed=seed)
        return self._show_next_turn()

    def advance(self) -> bool:
        action = self._seat_of(self.env.agent_selection).action()
        for seat in self.seats:
            seat.idle()
        self.env.step(action)
        return self._show_next_turn()

    def _show_next_turn(self) -> bool:
        """Agents that are done take no action, so their endings share a tick with the next turn."""
        env = self.env
        while env.agents:
            obs, reward, terminated, truncated, info = env.last()
            self._show(env.agent_selection, obs, reward, terminated, truncated, info)
            if not (terminated or truncated):
                return False
            env.step(None)
        return True


class ParallelWorld(PettingWorld):
    """An agent that is missing from the observations, or has None there, is not asked for an action."""

    def begin(self, seed: int | None) -> bool:
        observations, infos = self.env.reset(seed=seed)
        return self._show_all(observations, {}, {}, {}, infos)

    def advance(self) -> bool:
        actions = {agent: seat.action() for agent, seat in self._seats.items() if seat.deciding}
        return self._show_all(*self.env.step(actions))

    def _show_all(self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any) -> bool:
        living = {agent for agent in self.env.agents if not (terminated.get(agent) or truncated.get(agent))}
        for agent in living:
            self._seat_of(agent)
        for agent, seat in self._seats.items():
            obs = observations.get(agent)
            flags = (terminated.get(agent, False), truncated.get(agent, False))
            if agent in living or (any(flags) and obs is not None):
                self._show(agent, obs, rewards.get(agent, 0.0), *flags, as_info(infos).get(agent))
            elif seat.playing:
                raise ReverieError(
                    f"The agent {agent!r} left the env without an ending. On its last step it needs its "
                    "final observation, and to be terminated or truncated."
                )
            else:
                seat.vacate()
        return not living


def petting_world(env: Any) -> type[World] | None:
    """An env can only be PettingZoo's if that has been imported."""
    pettingzoo = sys.modules.get("pettingzoo")
    if pettingzoo is None:
        return None
    kinds = {pettingzoo.AECEnv: TurnWorld, pettingzoo.ParallelEnv: ParallelWorld}
    return next((world for kind, world in kinds.items() if isinstance(env, kind)), None)

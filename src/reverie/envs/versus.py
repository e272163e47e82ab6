"""A game from the side of one player. The wrapper plays the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from reverie.core import players, spaces, tree
from reverie.core.devices import on_this_thread
from reverie.core.errors import ReverieError
from reverie.core.imports import name_of
from reverie.core.protocols import Env, State
from reverie.core.records import Step
from reverie.core.seeding import child_seed
from reverie.core.tree import Tree
from reverie.envs import snapshots
from reverie.envs.generators import Generators, SeededGenerators
from reverie.envs.opponents import LEAGUE, LoadPolicy, Opponent, loaded, policy_for
from reverie.envs.wrappers import Wrapper, layer_with

# The attributes of `Versus` that say how each game stands.
BOOKS = ("_seat", "_met", "_is_playing", "_is_learners", "_takes_part", "_returns")


class Matchmaker(Protocol):
    opponents: list[Opponent]

    def draw(self, busy: set[int]) -> int:
        """The opponent of a new game. Those that are `busy` in other games must stay as they are."""

    def note(self, opponent: int, outcome: int) -> None:
        """The learner has ended a game against it."""


class Fixed:
    def __init__(self, opponent: Opponent) -> None:
        self.opponents = [opponent]

    def draw(self, busy: set[int]) -> int:
        return 0

    def note(self, opponent: int, outcome: int) -> None:
        """It plays whatever the results are."""


class Versus(Wrapper):
    """One slot for each game, which idles on the opponent's turns. The learner takes the seats in turn.

    The higher return wins, as the returns stand when the learner's episode ends.
    """

    def __init__(self, env: Env, opponent: Any, load_policy: LoadPolicy | None) -> None:
        super().__init__(env)
        spec = env.spec
        players.check_has_players(
            spec, "opponent", "An env's own option of that name is env_kwargs.opponent."
        )
        if spec.kinds:
            raise ReverieError(
                "With an opponent the players take each other's seats, so they need equal spaces."
            )
        self.seated_spec = players.without_keys(spec)
        """Of all the seats, as opponents see them."""
        self._shape = (spec.num_envs // len(spec.players), len(spec.players))
        self.spec = replace(spec, num_envs=self._shape[0], info_keys=(*spec.info_keys, players.OUTCOME))
        self.matchmaker: Matchmaker | None = None
        """A league is set by the run, since it needs the learner."""
        if opponent != LEAGUE:
            name = f"The opponent {name_of(opponent)}"
            policy = policy_for(loaded(opponent, load_policy, name), self.seated_spec, name)
            self.matchmaker = Fixed(Opponent(policy, self.seated_spec))
        self.walkovers: list[tuple[int, float, float]] | None = None
        """A list here gets the slot, return and outcome of each game that ends before the learner's turn."""
        self._callers_generators = Generators(spec.device)
        self._start(seed=0)

    @property
    def seats(self) -> Tensor:
        """The learner's place among the players, in each game."""
        return self._tensor(self._seat)

    def reset(self, seed: int) -> Step:
        self._start(seed)
        take_early_rewards(self.env, np.ones(self._shape, bool))
        return self._shown(self.env.reset(seed))

    def step(self, action: Tree) -> Step:
        with on_this_thread():
            own = tree.map_leaves(lambda leaf: leaf.repeat_interleave(self._shape[1], dim=0), action)
            joint = tree.select(self._tensor(self._is_learners.ravel()), own, self._replies)
        return self._shown(self.env.step(joint))

    def _start(self, seed: int) -> None:
        games, seats = self._shape
        spec = self.env.spec
        self._seat = (np.arange(games) - 1) % seats
        self._met = np.zeros(games, np.int64)
        self._is_playing = np.zeros(self._shape, bool)
        self._is_learners = np.zeros(self._shape, bool)
        self._takes_part = np.zeros(self._shape, bool)
        self._returns = np.zeros(self._shape)
        self._replies = spaces.blank(spec.action_space, spec.num_envs, spec.device)
        self._generators = SeededGenerators(child_seed(seed, "opponent"), spec.device)

    def _shown(self, step: Step) -> Step:
        if self.matchmaker is None:
            raise ReverieError("A league plays only in training. Name random, a policy or a function.")
        ready, first, last, reward = (
            each.numpy(force=True).reshape(self._shape)
            for each in (step.ready, step.first, step.last, step.reward)
        )
        first, last = first & ready, last & ready
        self._begin_games(self.matchmaker, first)
        self._is_playing = (self._is_playing | first) & ~last
        early_reward, is_walkover = take_early_rewards(self.env, ready)
        self._takes_part |= first | is_walkover
        self._returns += np.where(ready, reward, 0.0) + early_reward
        had_no_turn = is_walkover[np.arange(len(ready)), self._seat]
        outcomes = self._end_games(self.matchmaker, (last & self._is_learners).any(1) | had_no_turn)
        if self.walkovers is not None:
            games = np.flatnonzero(had_no_turn).tolist()
            self.walkovers += [
                (game, self._returns[game, self._seat[game]], outcomes[game]) for game in games
            ]
        with on_this_thread():
            self._reply(self.matchmaker, step, ready & ~last & ~self._is_learners)
            slots = self._tensor(np.arange(self._shape[0]) * self._shape[1] + self._seat)
            info = {key: value for key, value in step.info.items() if _has_rows(value, len(step.ready))}
            shown = tree.take(replace(step, info=info), slots)
        shown.ready = self._tensor((ready & self._is_learners).any(1))
        shown.info[players.OUTCOME] = self._tensor(outcomes)
        return shown

    def _begin_games(self, matchmaker: Matchmaker, first: np.ndarray) -> None:
        """A start while nobody plays is a new game, and so is one that cuts its own episode off."""
        is_new = first.any(1) & (~self._is_playing.any(1) | (first & self._is_playing).any(1))
        for book in (self._is_playing, self._is_learners, self._takes_part, self._returns):
            book[is_new] = 0
        self._seat[is_new] = (self._seat[is_new] + 1) % self._shape[1]
        if is_new.any():
            busy = set(self._met[self._is_playing.any(1)].tolist())
            for game in np.flatnonzero(is_new):
                self._met[game] = matchmaker.draw(busy)
                busy.add(int(self._met[game]))
        self._is_learners |= first & (np.arange(self._shape[1]) == self._seat[:, None])

    def _end_games(self, matchmaker: Matchmaker, has_ended: np.ndarray) -> np.ndarray:
        outcomes = np.full(len(has_ended), np.nan, np.float32)
        for game in np.flatnonzero(has_ended):
            returns, seat = self._returns[game], self._seat[game]
            rivals = self._takes_part[game] & (np.arange(len(returns)) != seat)
            outcomes[game] = np.sign(returns[seat] - max(returns[rivals], default=0.0))
            matchmaker.note(int(self._met[game]), int(outcomes[game]))
        return outcomes

    def _reply(self, matchmaker: Matchmaker, step: Step, wanted: np.ndarray) -> None:
        seen = replace(step, obs=players.own_part(self.env.spec, step.obs))
        with self._own_generators():
            for index in np.unique(self._met[wanted.any(1)]):
                its_turn = self._tensor((wanted & (self._met == index)[:, None]).ravel())
                self._replies = matchmaker.opponents[index].decide(seen, its_turn, self._replies)

    @contextmanager
    def _own_generators(self) -> Iterator[None]:
        """As an env's, an opponent's random numbers are apart from the learner's."""
        self._callers_generators.take()
        self._generators.install()
        try:
            yield
        finally:
            self._generators.take()
            self._callers_generators.install()

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.copy()).to(self.spec.device)

    def state_dict(self) -> State:
        assert self.matchmaker is not None
        return super().state_dict() | {
            "books": {name: getattr(self, name) for name in BOOKS},
            "replies": self._replies,
            "carries": [opponent.carry for opponent in self.matchmaker.opponents],
            "generators": snapshots.dump(self._generators.state()),
        }

    def load_state_dict(self, state: State) -> None:
        assert self.matchmaker is not None
        super().load_state_dict(state)
        # The replay has paid those again.
        take_early_rewards(self.env, np.ones(self._shape, bool))
        for name in BOOKS:
            getattr(self, name)[...] = state["books"][name]
        self._replies = tree.to_device(state["replies"], self.spec.device)
        for opponent, carry in zip(self.matchmaker.opponents, state["carries"], strict=True):
            tree.overwrite(opponent.carry, carry)
        self._generators = SeededGenerators.from_state(snapshots.load(state["generators"]), self.spec.device)


def take_early_rewards(env: Env, ready: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By game and seat: what was paid before a first turn, and whether the game is over without one."""
    layer = layer_with(env, "arrays")
    held = getattr(None if layer is None else layer.arrays, "early_reward", np.full(ready.size, np.nan))
    held = held.reshape(ready.shape)
    # A worker that is still busy may be writing those of its own games.
    is_paid = ~np.isnan(held) & ready.any(1, keepdims=True)
    rewards = np.where(is_paid, held, 0.0)
    held[is_paid] = np.nan
    return rewards, is_paid & ~ready


def _has_rows(value: Any, rows: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (rows,)

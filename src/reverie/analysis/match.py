"""A round robin between policies, and the ratings that follow from it."""

import itertools
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from reverie import api
from reverie.core.errors import ReverieError
from reverie.core.imports import OBJECT_PREFIX, name_of
from reverie.core.options import Options, nest, option
from reverie.core.players import check_has_players, without_keys
from reverie.core.ratings import ratings
from reverie.core.records import Spec
from reverie.core.seeding import child_seed
from reverie.core.terminal import printable
from reverie.envs.config import EnvConfig
from reverie.envs.opponents import AUTO, LEAGUE, RANDOM, OpponentOption, loaded, policy_for
from reverie.envs.source import EnvSource
from reverie.envs.typed_options import keeping_text
from reverie.experiment.own_secrets import load_other_policy
from reverie.experiment.policy import TrainedPolicy
from reverie.monitor.video import check_video_path

MOST_PLAYERS = 32
RESAMPLES = 1000
# Games of each result that every pair is credited with, so that a clean sweep has a finite rating.
PRIOR = 1 / 3
ENV_OPTIONS = ("env_kwargs", "action_masks", "workers", "num_envs")


class MatchConfig(Options):
    games: int = option(100, "Games for each pair, who take the seats in turn.", low=2, high=10**6)
    seed: int = option(0, "The games' seeds derive from it.", low=0)
    max_steps: int | None = option(None, "A player's moves after which a game is a draw; else 10,000.", low=1)
    video: str | None = option(None, "Also film a game of the best two into this .mp4 or .gif file.")


@dataclass
class Match:
    """What `match` found, with the best player first. `print` it for the table."""

    players: list[str]
    wins: list[list[int]]
    """`wins[i][j]` counts the games that i won against j."""
    draws: list[list[int]]
    ratings: list[float]
    """Elo ratings with a mean of 0."""
    intervals: list[tuple[float, float]]
    """95% intervals of those."""

    def __str__(self) -> str:
        count = len(self.players)
        rows = [["", "Player", "Rating", "95% interval", *(f"vs {index + 1}" for index in range(count))]]
        for own, name in enumerate(self.players):
            low, high = self.intervals[own]
            results = [
                ""
                if own == other
                else f"{self.wins[own][other]}-{self.draws[own][other]}-{self.wins[other][own]}"
                for other in range(count)
            ]
            rating = [str(round(self.ratings[own])), f"{round(low)} to {round(high)}"]
            rows.append([str(own + 1), printable(name), *rating, *results])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if index == 1 else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, "", "Each result is the row's wins, draws and losses."])


def match(players: Sequence[Any], env: Any = None, **options: Any) -> Match:
    """Play a round robin between runs, policy files, functions and "random", by default on a run's env.

    Takes `games`, `seed`, `max_steps`, `video`, `env_kwargs`, `action_masks`, `workers` and `num_envs`.
    Policies draw their moves, so that games differ.
    """
    options = nest(options)
    env_options = {name: options.pop(name) for name in ENV_OPTIONS if name in options}
    config = MatchConfig(**options)
    if config.video is not None:
        check_video_path(Path(config.video))
    names = _names(check_players(players))
    entrants = [
        loaded(each, load_other_policy, f"The player {name}")
        for name, each in zip(names, players, strict=True)
    ]
    if env is None:
        env, env_options = _usual_task(entrants, env_options)
    spec = _spec_of(env, env_options)
    for name, each in zip(names, entrants, strict=True):
        policy_for(each, spec, f"The player {name}")

    def play(own: int, other: int, **given: Any) -> Any:
        first = entrants[own]
        if not isinstance(first, TrainedPolicy):
            first = policy_for(first, spec, f"The player {names[own]}")
        seed = child_seed(config.seed, own, other)
        given |= {"deterministic": False, "seed": seed, "max_steps": config.max_steps}
        return api.evaluate(first, env, opponent=entrants[other], **given, **env_options)

    wins, draws = np.zeros((2, len(names), len(names)), int)
    # With more than two seats it matters who has only one, so each has its turn at that.
    is_even = len(spec.players) == 2
    for own, other in (itertools.combinations if is_even else itertools.permutations)(range(len(names)), 2):
        score = play(own, other, episodes=config.games if is_even else config.games // 2)
        wins[[own, other], [other, own]] += score.wins, score.losses
        draws[[own, other], [other, own]] += score.draws
    rated, intervals = rate(wins, draws, config.seed)
    order = np.argsort(-rated, kind="stable")
    if config.video is not None:
        play(int(order[0]), int(order[1]), episodes=1, video=config.video)
    return Match(
        players=[names[index] for index in order],
        wins=wins[order][:, order].tolist(),
        draws=draws[order][:, order].tolist(),
        ratings=rated[order].tolist(),
        intervals=[(low, high) for low, high in intervals[order].tolist()],
    )


def rate(wins: np.ndarray, draws: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The ratings, and their 95% intervals by a Bayesian bootstrap of each pair's results."""
    counts = np.stack([wins, draws, wins.T]) + PRIOR
    drawn = np.random.default_rng(seed).gamma(counts, size=(RESAMPLES, *counts.shape))
    drawn *= counts.sum(0) / drawn.sum(1, keepdims=True)
    won, tied, lost = np.triu(np.concatenate([counts[None], drawn]), 1).swapaxes(0, 1)
    rated = ratings(won + tied / 2 + (lost + tied / 2).swapaxes(1, 2))
    return rated[0], np.percentile(rated[1:], [2.5, 97.5], axis=0).T


def check_players(players: Any) -> list[Any]:
    if isinstance(players, str | os.PathLike) or not isinstance(players, Sequence):
        raise ReverieError("A match takes a list of players.")
    if not 2 <= len(players) <= MOST_PLAYERS:
        raise ReverieError(f"A match has 2 to {MOST_PLAYERS} players, not {len(players)}.")
    for each in players:
        if OpponentOption(None).validate("A player", each) in (None, LEAGUE, AUTO):
            raise ReverieError(f"A player is random, a run, a policy file or a function, not {each}.")
    return list(players)


def _names(players: list[Any]) -> list[str]:
    given = [getattr(each, "path", None) or getattr(each, "_file", None) or each for each in players]
    return [
        str(each)
        if isinstance(each, str | os.PathLike)
        else name_of(each).removeprefix(OBJECT_PREFIX).rstrip(">")
        for each in given
    ]


def _usual_task(entrants: list[Any], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    trained = [each for each in entrants if isinstance(each, TrainedPolicy)]
    if not trained:
        raise ReverieError("None of these players knows the game. Name it as env.")
    env, task = api.training_task(trained[0], options | {"opponent": RANDOM})
    return env, {name: task[name] for name in ENV_OPTIONS if name in task}


def _spec_of(env: Any, options: dict[str, Any]) -> Spec:
    env_kwargs = keeping_text(env, options.get("env_kwargs", {}))
    source = EnvSource(env, EnvConfig(device="cpu", env_kwargs=env_kwargs))
    if not source.copyable:
        raise ReverieError(
            "A match opens the env for each pair, so it needs an id or a function that builds it."
        )
    with closing(source.open()) as opened:
        check_has_players(opened.spec, "A match")
        return without_keys(opened.spec)

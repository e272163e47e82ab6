"""Playing a game on Reverie's emulator and on ale-py side by side. The tests use it too."""

from collections.abc import Iterator
from dataclasses import dataclass

import ale_py
import numpy as np
import torch

import reverie as rv
from reverie.envs.atari import Consoles

LONGEST_HOLD = 32


@dataclass
class Agreement:
    frames: int = 0
    resets: int = 0
    rewards: int = 0
    """Frames with a reward."""
    difference: str | None = None
    """The first one, if there was any."""


def ale_console(game: str) -> ale_py.ALEInterface:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    console = ale_py.ALEInterface()
    console.setFloat("repeat_action_probability", 0.0)
    console.loadROM(ale_py.roms.get_rom_path(game))
    return console


def held_actions(choices: int, seed: int, longest: int = LONGEST_HOLD) -> Iterator[int]:
    """Random actions, each held for 1 to `longest` frames."""
    generator = np.random.default_rng(seed)
    while True:
        yield from [int(generator.integers(choices))] * int(generator.integers(1, longest + 1))


def compare(game: str, frames: int, seed: int, reset_every: int, longest: int = LONGEST_HOLD) -> Agreement:
    """Both are reset when the game is over, and every `reset_every` frames."""
    ours = Consoles(game, 1, threads=1)
    theirs = ale_console(game)
    choices = theirs.getMinimalActionSet()
    actions = held_actions(len(choices), seed, longest)
    result = Agreement(difference=_difference(ours, theirs, "after loading"))
    while result.frames < frames and result.difference is None:
        index = next(actions)
        reward = float(ours.act([index]))
        expected = theirs.act(choices[index])
        result.frames += 1
        result.rewards += expected != 0
        when = f"at frame {result.frames}"
        result.difference = f"reward {when}" if reward != expected else _difference(ours, theirs, when)
        if result.difference is None and (theirs.game_over() or result.frames % reset_every == 0):
            ours.reset()
            theirs.reset_game()
            result.resets += 1
            result.difference = _difference(ours, theirs, f"after the reset {when}")
    return result


def compare_envs(game: str, steps: int, seed: int) -> Agreement:
    """The env's first episode: its RAM beside the bare consoles', and the rest beside ale-py's vector env."""
    options = {"noop_max": 0, "threads": 1}
    ours = rv.make_env(f"atari/{game}", backend="native", **options)
    blind = rv.make_env(f"atari/{game}", obs_type="ram", **options)
    theirs = rv.make_env(f"atari/{game}", backend="ale", **options)
    bare = Consoles(game, 1, threads=1)
    bare.reset()
    actions = held_actions(len(bare.minimal_actions), seed, LONGEST_HOLD // 4)
    step, unseen, expected = (env.reset(seed) for env in (ours, blind, theirs))
    result = Agreement()
    while True:
        agreed = {
            "RAM": torch.equal(ours.consoles["ram"], bare.ram) and torch.equal(unseen.obs, bare.ram),
            "reward": bool(step.reward == expected.reward),
            "ending": bool(step.last == expected.last and step.cont == expected.cont),
            # The final picture of ale-py is an old one.
            "picture": bool(step.last) or (step.obs[0, -1].int() - expected.obs[0, -1]).abs().max() <= 1,
        }
        result.difference = next(
            (f"{name} at frame {result.frames}" for name in agreed if not agreed[name]), None
        )
        if result.difference or step.last or result.frames == 4 * steps:
            return result
        action = torch.tensor([next(actions)])
        step, unseen, expected = (env.step(action) for env in (ours, blind, theirs))
        result.rewards += bool(step.reward)
        for _ in range(4):
            bare.act(action)
        result.frames += 4


def _difference(ours: Consoles, theirs: ale_py.ALEInterface, when: str) -> str | None:
    pairs = {
        "RAM": (ours.ram, theirs.getRAM()),
        "screen": (ours.screen, theirs.getScreen()),
        "lives": (ours.lives, theirs.lives()),
        "game over": (ours.game_over, theirs.game_over()),
    }
    for name, (actual, expected) in pairs.items():
        if not np.array_equal(actual.numpy()[0], expected):
            return f"{name} {when}"
    return None

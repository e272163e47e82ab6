"""What Gymnasium and NumPy users write is taken as they mean it."""

import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch

import reverie as rv
from tests.experiment.helpers import train, train_words
from tests.quick import read_demos

PACKAGE = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Loud(CartPoleEnv):
    def step(self, action):
        gymnasium.logger.warn("Mind the gap")
        return super().step(action)

for name, limit in {"Plain": 3, "Maze-v2": 4, "Maze-v10": 5, "space/Maze-v0": 6, "Loud-v0": 7}.items():
    gymnasium.register(name, CartPoleEnv, max_episode_steps=limit)
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "mazes.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(tmp_path)
    before = set(gymnasium.registry)
    yield
    sys.modules.pop("mazes", None)
    for name in set(gymnasium.registry) - before:
        del gymnasium.registry[name]


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize("name", ["mazes:Plain", "mazes:Maze", "mazes:space/Maze"])
def test_a_name_with_no_version_is_the_env_that_gymnasium_makes(package, name):
    found = rv.make_env(name).spec.max_episode_steps
    assert (
        found
        == rv.make_env(f"gym/{name}").spec.max_episode_steps
        == gymnasium.make(name).spec.max_episode_steps
    )
    assert rv.make_env(name, max_episode_steps=9).spec.max_episode_steps == 9


def test_a_factory_goes_before_an_id_of_its_name(package):
    assert rv.make_env("mazes:Loud").spec.max_episode_steps is None
    with pytest.raises(rv.ReverieError, match="Unknown name in 'mazes'"):
        rv.make_env("mazes:Missing")


@pytest.mark.long
def test_gymnasiums_warnings_have_no_colour_codes(package, tmp_path):
    words = train_words(tmp_path / "run", env="mazes:Loud", steps=8, eval_episodes=0)
    shown = subprocess.run(
        [sys.executable, "-m", "reverie", *words], cwd=tmp_path, capture_output=True, text=True
    )
    for text in (
        shown.stderr,
        (tmp_path / "run" / "train.log").read_text(),
        str(rv.check_env("mazes:Loud", steps=5)),
    ):
        assert "Mind the gap" in text
        assert "\x1b" not in text


def test_nor_have_those_of_a_worker(package, capfd):
    env = rv.make_env("mazes:Loud", workers=1)
    env.reset(0)
    env.step(torch.zeros(1, dtype=torch.long))
    env.close()
    shown = capfd.readouterr().err
    assert "Mind the gap" in shown
    assert "\x1b" not in shown


def test_nor_have_those_in_a_log_or_a_check(package, tmp_path):
    train(tmp_path / "run", env="mazes:Loud", steps=8, eval_episodes=0)
    for text in ((tmp_path / "run" / "train.log").read_text(), str(rv.check_env("mazes:Loud", steps=5))):
        assert "Mind the gap" in text
        assert "\x1b" not in text


def demos_with(folder, **more):
    arrays = {"observations": np.zeros((3, 4)), "actions": np.array([0, 1])} | more
    np.savez(folder / "demos.npz", **arrays)
    return read_demos(str(folder / "demos.npz"), rv.make_env("CartPole-v1").spec, outcomes=False)


OBJECTS = np.array([{"a": 1}, None])


@pytest.mark.parametrize("name", ["notes", "infos/names"])
def test_an_array_of_objects_that_is_not_needed_is_passed_over(name, tmp_path):
    (episode,) = demos_with(tmp_path, **{name: OBJECTS})
    assert episode.action.tolist() == [0, 1]


def test_one_that_may_hold_masks_is_named(tmp_path):
    with pytest.warns(rv.ReverieWarning, match=r"'infos' .* holds Python objects"):
        assert demos_with(tmp_path, infos=OBJECTS)


@pytest.mark.parametrize("name", ["actions", "Terminals", "infos/action_mask"])
def test_one_that_is_needed_is_refused_by_name(name, tmp_path):
    with pytest.raises(rv.ReverieError, match=f"its array '{name}' holds Python objects"):
        demos_with(tmp_path, **{name: OBJECTS})


def test_an_env_may_hold_objects_whose_type_names_no_module(tmp_path):
    """Box2D's joints do."""
    assert (
        train(tmp_path, env="BipedalWalker-v3", steps=8, eval_episodes=0, capture=False).summary["steps"] >= 8
    )

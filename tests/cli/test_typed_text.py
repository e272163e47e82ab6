"""A word for a parameter that takes text stays as it was typed."""

from pathlib import Path
from typing import Literal, Optional

import gymnasium
import pytest
import torch

from reverie.cli.arguments import split
from reverie.cli.main import main
from reverie.experiment.recipe import Recipe
from reverie.sweep.plan import Plan
from tests.quick import train_words

SEEN = []


def noted(
    note: str = "",
    maybe: str | None = None,
    postponed: "Optional[str]" = None,  # noqa: UP045
    file: str | Path = "",
    level: Literal["1", "2"] = "1",
    bare="a",
    either: int | str = 0,
    several: "list[str]" = (),
    number=0.5,
):
    SEEN.append(note)
    return gymnasium.make("CartPole-v1", max_episode_steps=5)


class Base(gymnasium.Env):
    def __init__(self, note: str = ""):
        pass


class Derived(Base):
    def __init__(self, **options):
        super().__init__(**options)


def noted_encoder(space, note: "str" = ""):
    SEEN.append(note)
    return torch.nn.Flatten()


def options_of(line):
    return split(line.split())[1]


@pytest.mark.parametrize(
    ("name", "word", "expected"),
    [
        *(("note", word, word) for word in ("1.10", "1e3", "0x1F", "1_000", "true", "none", "[1]", "inf")),
        ("note", '"1.10"', "1.10"),
        ("maybe", "1.10", "1.10"),
        ("maybe", "none", None),
        ("postponed", "1.10", "1.10"),
        ("postponed", "none", None),
        ("file", "2024", "2024"),
        ("level", "2", "2"),
        ("bare", "1.10", "1.10"),
        ("bare", "none", None),
        ("either", "3", 3),
        ("several", '["a"]', ["a"]),
        ("number", "1.10", 1.1),
    ],
)
def test_a_word_is_read_as_the_env_declares(name, word, expected):
    file = {"env_kwargs": {"number": 2}}
    recipe = Recipe.resolve("ppo", noted, options_of(f"--env-kwargs.{name} {word}"), file)
    assert repr(recipe.env_config.env_kwargs[name]) == repr(expected)


def test_an_id_whose_class_passes_its_keywords_on(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Noted-v0", gymnasium.envs.registration.EnvSpec("Noted-v0", Derived)
    )
    recipe = Recipe.resolve("ppo", "Noted-v0", options_of("--env-kwargs.note 1.10"), {})
    assert recipe.env_config.env_kwargs == {"note": "1.10"}


def test_every_command_hands_the_text_on(tmp_path):
    env = f"{__name__}:noted"
    train = train_words(tmp_path, env=env, steps=32, encoder=f"{__name__}:noted_encoder")
    for words, expected in [
        ([*train, "--env-kwargs.note", "1.10", "--encoder.note", "2.10"], {"1.10", "2.10"}),
        (["resume", str(tmp_path), "--steps", "64"], {"1.10", "2.10"}),
        (["eval", str(tmp_path), "--episodes", "1", "--env-kwargs.note", "3.10"], {"3.10", "2.10"}),
        (["check", env, "--steps", "20", "--env-kwargs.note", "4.10"], {"4.10"}),
    ]:
        SEEN.clear()
        assert main(words) == 0
        assert set(SEEN) == expected


def test_a_sweep_keeps_versions_apart():
    plan = Plan.resolve(
        "ppo", noted, options_of("--vary.env-kwargs.note 1.1 1.10 --env-kwargs.maybe 2.0"), {}
    )
    found = [plan.recipe(point).env_config.env_kwargs for point in plan.grid()]
    assert found == [{"maybe": "2.0", "note": "1.1"}, {"maybe": "2.0", "note": "1.10"}]

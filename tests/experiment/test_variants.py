"""A subclass starts from its parent's preset."""

import pytest

import reverie as rv
from reverie.experiment.presets import presets_of
from reverie.experiment.recipe import Recipe

TUNED = presets_of("sac")["Pendulum-v1"]


def settings(agent, env="Pendulum-v1", **options):
    recipe = Recipe.resolve(agent, env, options, {})
    run = {"steps": recipe.run_config.steps, "num_envs": recipe.default_num_envs, "preset": recipe.preset}
    return recipe.agent.resolved() | run


@pytest.mark.parametrize(
    ("parent", "env"), [(rv.SAC, "Pendulum-v1"), (rv.TD3, "Pendulum-v1"), (rv.DQN, "CartPole-v1")]
)
def test_an_unchanged_copy_has_its_parents_settings(parent, env):
    same = type("Grandchild", (type("Same", (parent,), {}),), {})
    assert (
        settings(same, env) == settings(parent, env) != settings(same, env, preset="none") | {"preset": env}
    )


def test_its_own_defaults_go_before_the_preset_and_the_users_options_before_both():
    class Config(rv.SACConfig):
        gamma: float = rv.SACConfig().gamma
        extra: int = rv.option(3, "Its own.")

    mine = type("Mine", (rv.SAC,), {"Config": Config, "default_num_envs": 2, "default_steps": 50})
    own = {"gamma": rv.SACConfig().gamma, "extra": 3, "num_envs": 2, "steps": None}
    assert own["gamma"] != TUNED["gamma"]
    assert settings(mine) == settings(rv.SAC) | own
    assert settings(mine, gamma=0.5)["gamma"] == 0.5


def test_a_preset_can_be_named():
    assert settings(type("Same", (rv.SAC,), {}), "Other-v0", preset="Pendulum-v1")["tau"] == TUNED["tau"]


def test_a_built_in_variant_takes_only_its_own_presets():
    assert "CartPole-v1" in presets_of("ppo")
    assert settings("drac", "CartPole-v1")["preset"] == "none"

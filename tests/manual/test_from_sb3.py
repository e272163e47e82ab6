"""docs/from-sb3.md against the installed Stable-Baselines3, and against our own options."""

import inspect
import re

import pytest
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common import callbacks, env_checker, env_util, evaluation, monitor, vec_env

import reverie as rv
from reverie.envs.config import EnvConfig
from reverie.experiment.recipe import choose_agent
from reverie.experiment.run_config import RunConfig
from tests.manual.pages import ROOT

ALGORITHMS = ["PPO", "A2C", "DQN", "SAC", "TD3", "DDPG"]
PAGE = (ROOT / "docs" / "from-sb3.md").read_text(encoding="utf-8")
ROWS = [line.split("|")[1:-1] for line in PAGE.splitlines() if line.startswith("| `")]


def rows_of(algorithm):
    """Each row's names of theirs, and what it has for ours."""
    options = [row for row in ROWS if len(row) == 4]
    return [
        (re.findall(r"`(.+?)`", theirs), re.findall(r"`(.+?)`", ours))
        for theirs, whose, ours, _ in options
        if algorithm in whose or "All" in whose
    ]


def converted(algorithm, theirs):
    """Our options, by the page's formulas."""
    formulas = [text.split(" = ") for _, ours in rows_of(algorithm) for text in ours if " = " in text]
    return {name: eval(formula, {}, theirs) for name, formula in formulas}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_each_of_its_options_has_one_row(algorithm):
    parameters = set(inspect.signature(getattr(sb3, algorithm)).parameters) - {"env", "_init_setup_model"}
    assert sorted(name for theirs, _ in rows_of(algorithm) for name in theirs) == sorted(parameters)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_agent_has_each_option_that_is_named(algorithm):
    real = {*choose_agent(algorithm).source.Config.names(), *RunConfig.fields, *EnvConfig.fields}
    named = {text.split(" = ")[0] for _, ours in rows_of(algorithm) for text in ours}
    assert "lr" in named
    assert named <= real


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [
        *[("PPO", "n_steps"), ("PPO", "ent_coef"), ("DQN", "n_steps"), ("DQN", "train_freq")],
        *[("SAC", "gradient_steps"), ("TD3", "policy_delay"), ("TD3", "action_noise")],
    ],
)
def test_its_name_is_answered_with_the_one_on_the_page(algorithm, name):
    ((ours,),) = [ours for theirs, ours in rows_of(algorithm) if name in theirs]
    option, _, formula = ours.partition(" = ")
    with pytest.raises(rv.ReverieError, match=f"'{option}'") as caught:
        rv.train(algorithm.lower(), "Pendulum-v1", **{name: 1})
    assert formula.replace("n_envs", "num_envs") in str(caught.value)


def test_each_of_its_calls_exists():
    homes = (sb3, sb3_contrib, sb3.PPO, callbacks, env_checker, env_util, evaluation, monitor, vec_env)
    calls = [re.search(r"(\w+)(\(|`)", row[0].partition("`")[2])[1] for row in ROWS if len(row) == 2]
    assert "predict" in calls
    assert [name for name in calls if not any(hasattr(home, name) for home in homes)] == []


def test_converted_rollouts_are_as_long(tmp_path):
    model = sb3.A2C("MlpPolicy", env_util.make_vec_env("CartPole-v1", 3), n_steps=7).learn(210)
    options = converted("A2C", {"n_steps": 7, "n_envs": 3})
    run = rv.train("a2c", "CartPole-v1", num_envs=3, steps=210, eval_episodes=0, out=tmp_path, **options)
    assert run.summary["updates"] == model._n_updates == 10


def test_converted_ratios_update_and_copy_as_often(tmp_path, monkeypatch):
    theirs = {"train_freq": 4, "gradient_steps": 3, "target_update_interval": 40, "n_steps": 1}
    copied_at = []
    model = sb3.DQN("MlpPolicy", env_util.make_vec_env("CartPole-v1", 2), learning_starts=16, **theirs)
    monkeypatch.setattr(
        "stable_baselines3.dqn.dqn.polyak_update", lambda *_: copied_at.append(model.num_timesteps)
    )
    model.learn(160)
    options = converted("DQN", theirs | {"n_envs": 2}) | {"warmup_steps": 16, "preset": "none"}
    run = rv.train("dqn", "CartPole-v1", num_envs=2, steps=160, eval_episodes=0, out=tmp_path, **options)
    assert run.summary["updates"] == model._n_updates == 54
    assert sorted(set(copied_at)) == list(range(40, 161, options["target_every"]))

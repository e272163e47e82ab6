"""Every agent joins `reverie.testing` here. The long tests are its full matrix."""

from functools import partial

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import reverie as rv
from reverie import testing
from reverie.agents import ONLINE
from reverie.testing.checks import step_budget, usable_spaces
from tests.quick import long_except

# Small enough to be quick, and with several updates, fits and target copies on each side of a checkpoint.
PLANNING = {"horizon": 2, "warmup_steps": 100, "model": {"fit_updates": 5}}
FEW_ROUNDS = {"iterations": 2, "validate_every": 1, "horizon": 4}
ROLLOUT = {"rollout_steps": 64, "batch_size": 32, "hidden": (16,)}
CRITICS = {"hidden": (16,), "updates_per_step": 0.2}
WORLD = {"size": "tiny", "warmup_steps": 100, "batch_size": 16}
QUICK = {
    "ppo": {"rollout_steps": 64, "batch_size": 32, "epochs": 2},
    "a2c": {"rollout_steps": 32, "hidden": (16,)},
    "impala": {"rollout_steps": 32, "hidden": (16,)},
    "drac": ROLLOUT | {"epochs": 2},
    "daac": ROLLOUT | {"value_epochs": 2},
    "drdaac": ROLLOUT | {"value_epochs": 2},
    "ppg": ROLLOUT | {"rollout_steps": 32, "batch_size": 16, "phase_rollouts": 3, "auxiliary_epochs": 2},
    "sac-discrete": CRITICS | {"updates_per_step": 0.1},
    "ddpg": CRITICS | {"noise": "ornstein-uhlenbeck"},
    "td3": CRITICS,
    "drq-v2": CRITICS,
    "xqc": CRITICS | {"warmup_steps": 100},
    "td-mpc2": CRITICS
    | WORLD
    | {"latent": 8, "planner": {"candidates": 8, "iterations": 1, "from_policy": 2}},
    "dreamer": CRITICS | WORLD | {"sequence_length": 4, "horizon": 3, "rollouts": 8},
    "dqn": {"hidden": (16,)},
    "rainbow": {"hidden": (16,), "updates_per_step": 0.1},
    "iqn": {"hidden": (16,), "updates_per_step": 0.1, "prioritized": True},
    "pqn": {"rollout_steps": 64, "batch_size": 32, "epochs": 2, "hidden": (16,)},
    "sac": {"hidden": (16,), "updates_per_step": 0.2},
    "dyna": {"hidden": (16,), "updates_per_step": 0.2, "rollouts": 20, "model": {"fit_updates": 5}},
    "trpo": {"rollout_steps": 64, "batch_size": 32, "epochs": 2, "hidden": (16,)},
    "mbpo": {"hidden": (16,), "updates_per_step": 0.2, "rollouts": 20, "model": {"fit_updates": 5}},
    "me-trpo": {"hidden": (16,), "rollouts": 8, "fit_every": 40, "model": {"fit_updates": 5}} | FEW_ROUNDS,
    "mpc": PLANNING,
    "pets": PLANNING,
    "ilqr": PLANNING | {"warmup_steps": 150, "planner.iterations": 1},
}
PLANNING_AGENTS = ["mpc", "pets", "ilqr"]
WITH_NETWORKS = [agent for agent in ONLINE if agent not in PLANNING_AGENTS]
NO_ENTROPY = {"temperature": 0, "tune_temperature": False}
FAST_CRITIC = {"steps": 4000, "rollout_steps": 64, "batch_size": 16, "lr": "linear:3e-2:3e-3"}
FAST_TARGET = {"steps": 900, "tau": 0.5, "hidden": (32,), "lr": 1e-2, "updates_per_step": 1}
VALUE_OPTIONS = {
    **dict.fromkeys(["drac", "daac", "drdaac"], FAST_CRITIC | {"steps": 6000, "batch_size": 64}),
    "a2c": FAST_CRITIC | {"steps": 8000, "rollout_steps": 32, "batch_size": None},
    "impala": FAST_CRITIC | {"steps": 8000, "rollout_steps": 32, "batch_size": None},
    "ppg": FAST_CRITIC | {"steps": 6000},
    "sac-discrete": FAST_TARGET | NO_ENTROPY,
    "ddpg": FAST_TARGET,
    "xqc": FAST_TARGET | NO_ENTROPY | {"steps": 2500, "lr": "linear:1e-2:1e-3"},
    "td-mpc2": FAST_TARGET | {"steps": 2500, "planner": "none", "lr": "linear:1e-2:1e-3"},
    "dreamer": FAST_TARGET | {"steps": 1200, "batch_size": 32, "rollouts": 16, "lr": "linear:1e-2:1e-3"},
    "td3": FAST_TARGET | {"tau": 1.0},
    "drq-v2": FAST_TARGET | {"steps": 500},
    "ppo": {"steps": 6000, "rollout_steps": 64, "batch_size": 64, "epochs": 4, "lr": "linear:3e-2:3e-3"},
    "dqn": {"steps": 3000, "target_every": 10, "hidden": (32,), "lr": 1e-2},
    "rainbow": {"steps": 3000, "target_every": 10, "hidden": (32,), "lr": 3e-2, "v_min": 0, "v_max": 100},
    "iqn": {"steps": 3000, "target_every": 10, "hidden": (32,), "lr": "linear:3e-2:3e-3"},
    "pqn": {"steps": 8000, "rollout_steps": 64, "hidden": (32,), "lr": "linear:3e-2:3e-3"},
    "sac": {"steps": 900, "tau": 0.5, "hidden": (32,), "lr": 1e-2, **NO_ENTROPY},
    "dyna": {
        "steps": 600,
        "hidden": (32,),
        "lr": 1e-2,
        "rollouts": 50,
        "fit_every": 200,
        "learner": {"target_every": 1},
    },
    "trpo": {"steps": 6000, "rollout_steps": 64, "batch_size": 64, "lr": "linear:3e-2:3e-3"},
    "mbpo": {"steps": 400, "hidden": (32,), "lr": 1e-2, "rollouts": 50, "learner": {"target_every": 1}},
    "me-trpo": {"steps": 600, "rollouts": 16, "lr": 3e-2, "fit_every": 100, "validate_every": None},
}
MIXED = Dict(steer=Box(-2.0, 2.0, (1,)), tools=Tuple([Discrete(3), MultiBinary(1)]))
SHAPED = [MultiDiscrete([[2, 3], [2, 2]]), MultiBinary((2, 2)), Box(0.0, 10.0, (2, 1)), MIXED]
MATRIX = [(agent, space) for agent in ONLINE for space in usable_spaces(agent)]
agents = pytest.mark.parametrize("agent", ONLINE)


@pytest.mark.parametrize("agent", long_except(["ppo", "dqn", "sac", "dyna"], ONLINE))
def test_defaults_learn(agent):
    testing.check_learning(agent)


@pytest.mark.long
@pytest.mark.parametrize("agent", ["ppo", "dqn", "rainbow", "iqn", "pqn"])
def test_defaults_learn_from_pixels(agent):
    testing.check_pixels(agent)


@pytest.mark.parametrize("agent", long_except(["ppo", "dqn"], WITH_NETWORKS))
def test_time_limit_is_not_terminal(agent):
    testing.check_value(agent, **VALUE_OPTIONS[agent])


def test_time_limit_is_not_terminal_for_a_critic_with_a_knee():
    options = {"steps": 1200, "tau": 0.5, "hidden": (32,), "lr": "linear:1e-2:1e-4"}
    testing.check_value("sac", value_knee=5.0, **options)


@pytest.mark.parametrize("agent", long_except(["mpc"], PLANNING_AGENTS))
def test_time_limit_is_not_terminal_in_a_plan(agent, tmp_path):
    env = partial(testing.Constant, Box(-1.0, 1.0, (1,)))
    options = {"steps": 50, "warmup_steps": 50, "horizon": 30, "gamma": 0.98, "eval_episodes": 0}
    lookahead = rv.train(agent, env, out=tmp_path, **options).policy.agent.planner.lookahead
    value = lookahead.returns(torch.ones(1, 1), torch.zeros(1, 1, 30, 1))
    assert value.item() == pytest.approx((1 - 0.98**30) / (1 - 0.98), rel=1e-3)


@pytest.mark.long
@agents
def test_same_seed_same_weights(agent):
    testing.check_seeding(agent, steps=300, **QUICK[agent])


@pytest.mark.long
@agents
def test_resume_is_exact(agent):
    testing.check_resume(agent, **QUICK[agent])


@pytest.mark.long
@agents
def test_loaded_policy_acts_alike(agent):
    testing.check_loading(agent, steps=300, **QUICK[agent])


@pytest.mark.long
@pytest.mark.parametrize("agent", ["ppo", "trpo"])
def test_mixed_actions_are_learned(agent):
    testing.check_learning(agent, MIXED)


@pytest.mark.long
@pytest.mark.parametrize("num_envs", [1, 16])
@pytest.mark.parametrize(("agent", "space"), MATRIX, ids=str)
def test_defaults_learn_on_any_number_of_slots(agent, space, num_envs):
    testing.check_learning(agent, space, num_envs=num_envs, seed=num_envs)


@pytest.mark.long
@pytest.mark.parametrize(("agent", "space"), MATRIX, ids=str)
def test_delayed_reward(agent, space):
    testing.check_delayed_reward(agent, space)


@pytest.mark.long
def test_ppo_does_not_settle_on_a_lucky_choice(tmp_path):
    """The best policy crosses the slippery lake 74% of the time."""
    options = {"steps": 100_000, "eval_episodes": 0}
    runs = [rv.train("ppo", "FrozenLake-v1", seed=n, out=tmp_path / str(n), **options) for n in range(5)]
    assert sum(rv.evaluate(run, "FrozenLake-v1", episodes=300).mean >= 0.6 for run in runs) >= 4


@pytest.mark.long
@pytest.mark.parametrize("space", SHAPED, ids=str)
def test_ppo_learns_shaped_actions(space):
    testing.check_learning("ppo", space)


@pytest.mark.long
@pytest.mark.parametrize("scale", [1e-3, 1e3])
@agents
def test_defaults_learn_in_any_units(agent, scale, tmp_path):
    space = usable_spaces(agent)[0]
    env = partial(testing.Match, space, observation_scale=scale, offset=20 * scale, reward_scale=scale)
    steps = step_budget(agent, space)
    run = rv.train(agent, env, steps=steps, target_return=0.97 * scale, eval_episodes=100, out=tmp_path)
    assert run.summary["eval_return"] >= 0.9 * scale


@pytest.mark.long
@agents
def test_defaults_learn_while_slots_pause(agent, tmp_path):
    space = usable_spaces(agent)[0]

    def paused():
        return testing.Pauses([rv.make_env(testing.Match(space)) for _ in range(4)])

    run = rv.train(
        agent, paused, steps=step_budget(agent, space), target_return=0.97, eval_episodes=100, out=tmp_path
    )
    assert run.summary["eval_return"] >= 0.9

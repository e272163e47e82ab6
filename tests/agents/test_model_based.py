"""Whole runs of the model-based agents, on envs that expose no reward function."""

import pytest

import reverie as rv
from reverie.agents import MODEL_BASED
from reverie.planners import PLANNERS
from reverie.testing import Spot
from tests.models.plants import Plant, Unstable
from tests.quick import long

BUDGETS = {"mpc": 1000, "pets": 1000, "ilqr": 1000, "mbpo": 2000, "me-trpo": 5000}
QUICK_MODELS = {
    "ensemble": {"name": "ensemble", "fit_updates": 10},
    "mlp": {"name": "mlp", "fit_updates": 10},
    "linear": "linear",
    "gp": {"name": "gp", "fit_updates": 3},
    "known": {"name": "known", "dynamics": Plant.dynamics},
}
SHORT = {"steps": 34, "warmup_steps": 30, "eval_episodes": 0, "horizon": 3}


def assert_controls(plant, policy):
    best = plant.cost(plant.best_action)
    assert plant.cost(policy.predict) < 1.2 * best
    assert plant.cost(policy.player().predict) < 1.2 * best


@pytest.mark.long
@pytest.mark.parametrize("agent", BUDGETS)
def test_defaults_control_a_linear_plant_to_within_a_fifth_of_lqrs_cost(agent, tmp_path):
    rv.train(agent, Plant, steps=BUDGETS[agent], eval_episodes=0, out=tmp_path)
    assert_controls(Plant, rv.load(tmp_path))


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("plant", [Plant, Unstable])
@pytest.mark.parametrize("agent", BUDGETS)
def test_defaults_control_other_plants_on_other_seeds(agent, plant, seed, tmp_path):
    run = rv.train(agent, plant, steps=BUDGETS[agent], eval_episodes=0, seed=seed, out=tmp_path)
    assert_controls(plant, run.policy)


@pytest.mark.parametrize(("model", "planner"), [("linear", "lqr"), long("gp", "ilqr"), long("gp", "cem")])
def test_models_with_few_weights_need_only_a_few_steps(model, planner, tmp_path):
    options = {"model": model, "planner": planner, "warmup_steps": 80, "steps": 80}
    assert_controls(Plant, rv.train("mpc", Plant, eval_episodes=0, out=tmp_path, **options).policy)


@pytest.mark.parametrize("planner", PLANNERS)
@pytest.mark.parametrize("model", QUICK_MODELS)
@pytest.mark.matrix(every=6)
def test_any_planner_works_in_any_model(model, planner, tmp_path, cheaply):
    run = rv.train("mpc", Plant, model=QUICK_MODELS[model], planner=planner, out=tmp_path, **SHORT | cheaply)
    parts = {"model.dynamics": Plant.dynamics} if model == "known" else {}
    action = rv.load(tmp_path, **parts).predict([0.5, -0.5])
    assert action in Plant().action_space
    assert action == run.policy.predict([0.5, -0.5])


@pytest.mark.parametrize("learner", ["sac", "ppo", "trpo"])
@pytest.mark.parametrize("model", QUICK_MODELS)
@pytest.mark.matrix(every=11)
def test_any_learner_trains_in_any_model(model, learner, tmp_path, cheaply):
    options = {"model": QUICK_MODELS[model], "learner": learner, "rollouts": 8} | cheaply
    run = rv.train("dyna", Plant, out=tmp_path, **SHORT | options)
    assert run.summary["updates"] > 0
    assert run.policy.predict([0.5, -0.5]) != 0


@pytest.mark.long
def test_known_dynamics_swing_up_a_pendulum_with_no_training(tmp_path):
    options = {"model": "known", "preset": "none", "steps": 1}
    assert rv.train("mpc", "Pendulum-v1", out=tmp_path, **options).summary["eval_return"] > -200


def test_a_stored_planner_takes_another_planner_on_loading(tmp_path):
    rv.train("mpc", Plant, model="linear", out=tmp_path, capture=False, **SHORT)
    exact = rv.load(tmp_path, planner="ilqr", horizon=60).predict([0.5, 0.0])
    assert exact == pytest.approx(Plant.best_action(0.5 * Plant.A[:, 0]), abs=0.01)
    assert rv.load(tmp_path, **{"planner.candidates": 8}).agent.planner.config.candidates == 8
    with pytest.raises(rv.ReverieError, match="cannot be changed"):
        rv.load(tmp_path, model="mlp")


@pytest.mark.parametrize("agent", MODEL_BASED)
def test_pixels_are_refused_by_name(agent, tmp_path):
    with pytest.raises(rv.ReverieError, match="cannot predict pixels"):
        rv.train(agent, Spot(Plant().action_space), out=tmp_path)

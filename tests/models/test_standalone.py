"""A stored model as an env of its own."""

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import reverie as rv
from tests.models.plants import Plant
from tests.models.test_diagnosis import SHORT, Survival
from tests.quick import long, train


@pytest.fixture(scope="module")
def exact_run(tmp_path_factory):
    options = {
        "model": "linear",
        "capture": False,
        "max_episode_steps": 10,
        "out": tmp_path_factory.mktemp("run"),
    }
    return rv.train("mpc", Plant, **SHORT | options)


def test_a_loaded_model_steps_as_the_real_env_does(exact_run):
    imagined, real = rv.load_model(exact_run.path).as_gymnasium(), Plant()
    real.reset(seed=0)
    real.action_space.seed(0)
    real.state = imagined.reset(seed=0)[0].astype(float)
    for tick in range(1, 11):
        action = real.action_space.sample()
        obs, reward, terminated, truncated, _ = imagined.step(action)
        expected = real.step(action)
        np.testing.assert_allclose([*obs, reward], [*expected[0], expected[1]], atol=1e-3)
        assert (terminated, truncated) == (False, tick == 10)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{"steps": 40}, long({})])
def test_a_loaded_model_passes_gymnasiums_checker_and_ours(options, exact_run):
    model = rv.load_model(exact_run.path)
    check_env(model.as_gymnasium(), skip_render_check=True)
    assert "ready for training" in str(rv.check_env(model.as_env(num_envs=3), **options))


@pytest.mark.long
def test_an_agent_that_trains_in_a_loaded_model_controls_the_real_env(tmp_path):
    # The agent meets only the starts that the model has seen, so there must be many of them.
    known = {"model": "linear", "max_episode_steps": 2, "reward_fn": Plant.reward}
    source = rv.train("mpc", Plant, out=tmp_path / "model", **SHORT | known)
    model = rv.load_model(source.path, reward_fn=Plant.reward)
    options = {"steps": 120_000, "gamma": 0.95, "eval_episodes": 0}
    run = rv.train("ppo", model.as_env(num_envs=32, horizon=30), out=tmp_path / "agent", **options)
    assert Plant.cost(run.policy.predict) < 1.3 * Plant.cost(Plant.best_action)


def test_a_model_free_run_has_no_model(tmp_path):
    train(tmp_path, steps=8)
    assert not (tmp_path / "model.png").exists()
    with pytest.raises(rv.ReverieError, match="ppo, is model-free"):
        rv.load_model(tmp_path)


def test_a_model_that_was_never_fitted_is_refused(tmp_path):
    train(tmp_path, "mpc", Plant, steps=5, eval_episodes=0)
    with pytest.raises(rv.ReverieError, match="never fitted"):
        rv.load_model(tmp_path)


def test_actions_are_clipped_and_wrong_shapes_are_named(exact_run):
    model = rv.load_model(exact_run.path)
    env = model.as_gymnasium(starts=lambda n: np.zeros((n, 2)))
    env.reset(seed=0)
    with pytest.raises(rv.ReverieError, match=r"action of the shape \(2,\), not \(1,\)"):
        env.step([1.0, 1.0])
    assert env.step([100.0])[0] == pytest.approx(Plant.bound * Plant.B[:, 0], abs=1e-3)
    with pytest.raises(rv.ReverieError, match=r"observation of the shape \(2,\), not \(3, 2\)"):
        model.as_env(3, starts=lambda n: torch.zeros(2)).reset(0)


def lengths_in(model, horizon):
    agent = rv.make_agent("mpc", Plant.spec_of(), model=model)
    env = agent.world.as_env(50, horizon, starts=lambda n: torch.zeros(n, 2))
    return rv.evaluate(rv.make_agent("ppo", env.spec), env, episodes=500).lengths


@pytest.mark.parametrize(("chance", "length"), [(0.8, 5), long(0.99, 60), (0.01, 1)])
def test_endings_are_drawn_unless_they_are_nearly_certain(chance, length):
    lengths = lengths_in(Survival(Plant.spec_of(), chance), horizon=60)
    assert np.mean(lengths) == pytest.approx(length, rel=0.15)


class Breaking(rv.Model):
    """Counts its steps, and gives NaN at the third."""

    def predict(self, state, action):
        ones = torch.ones(len(state))
        return rv.Prediction(state=torch.where(state < 2, state + 1, torch.nan), reward=ones, cont=ones)


def test_a_step_that_diverges_truncates_its_episode_where_it_stood():
    assert set(lengths_in(Breaking, horizon=10)) == {3}
    world = rv.make_agent("mpc", Plant.spec_of(), model=Breaking).world
    env = world.as_gymnasium(starts=lambda n: np.full((n, 2), 2.0))
    env.reset()
    obs, *rest = env.step([0.0])
    assert (obs.tolist(), rest) == ([2, 2], [0, False, True, {"diverged": True}])

"""The linear model, the Gaussian process and known dynamics, and what holds for every model."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel

import reverie as rv
from reverie.envs.control_tasks import TASKS
from tests.agents.batches import spec_of
from tests.models.plants import Plant, Unstable, transitions
from tests.models.test_ensemble import far_system, predicted
from tests.quick import long_except

LEARNED = ["ensemble", "mlp", "linear", "gp"]


def world_of(spec, **options):
    return rv.make_agent("mpc", spec, **options).world


def test_the_linear_model_recovers_a_system_in_the_envs_units():
    obs = 100 + 5 * torch.randn(300, 3)
    action = 3 + 4 * torch.rand(300, 2)
    offset = torch.tensor([1.0, -2.0, 0.0])
    following = Unstable.dynamics(obs, action) + offset
    reward = Unstable.reward(obs - 100, action, following)
    model = world_of(spec_of(Box(3, 7, (2,)), Box(0, 200, (3,))), model="linear").model
    model.fit(transitions(obs, action, following, reward, torch.ones(300)))
    for found, expected in zip(model.matrices(), (Unstable.A, Unstable.B, offset), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)
    torch.testing.assert_close(model.predict(obs, action).reward, reward, atol=0.01, rtol=1e-3)


@pytest.mark.parametrize("name", long_except(["linear", "gp"], LEARNED))
def test_the_change_is_added_to_the_unscaled_state(name):
    world = world_of(spec_of(Box(0, 10, (1,)), Box(0, 2000, (2,))), model=name)
    world.fit(far_system(300))
    fresh = far_system(300)
    prediction = predicted(world, fresh)
    assert (prediction.state - fresh.next_obs)[fresh.cont[:, 0] > 0].abs().mean() < 0.08
    assert (prediction.reward - fresh.reward[:, 0]).abs().mean() < 20
    assert ((prediction.cont > 0.5) == fresh.cont[:, 0].bool()).float().mean() > 0.95


@pytest.mark.parametrize("name", LEARNED)
@pytest.mark.matrix(every=2)
def test_discrete_actions_are_told_apart(name):
    obs, action = torch.randn(300, 1), torch.randint(-1, 2, (300,))
    push = torch.tensor([0.5, -1.0, 2.0])[action + 1]
    data = transitions(obs, action, obs + push[:, None], -push, torch.ones(300))
    world = world_of(spec_of(Discrete(3, start=-1)), model=name)
    world.fit(data)
    assert (predicted(world, data).state - data.next_obs).abs().mean() < 0.05


@pytest.mark.parametrize("name", LEARNED)
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.matrix(every=3)
def test_a_handful_of_transitions_gives_a_finite_model(name, rows):
    world = world_of(Plant.spec_of(), model=name)
    world.fit(Plant.data(rows))
    assert predicted(world, Plant.data(5)).state.isfinite().all()


def test_the_gaussian_process_has_the_posterior_of_scikit_learn():
    obs, action = torch.randn(30, 1), 2 * torch.rand(30, 1) - 1
    change = (2 * obs).sin() * action + 0.05 * torch.randn(30, 1)
    model = world_of(spec_of(Box(-1, 1, (1,))), model={"name": "gp", "trend": False}).model
    model.fit(transitions(obs, action, obs + change, obs[:, 0], torch.ones(30)))
    noise = model.noise[0].item()
    kernel = ConstantKernel(model.signal[0].item()) * RBF(model.lengths[0, 0].numpy())
    oracle = GaussianProcessRegressor(kernel, alpha=noise, optimizer=None, normalize_y=True)
    oracle.fit(model.input_scaler(torch.cat([obs, action], dim=1)), change[:, 0])
    for point in ([0.3, 0.5], [4.0, -1.0]):
        mean, spread = oracle.predict(model.input_scaler(torch.tensor([point])), return_std=True)
        state, push = torch.tensor([point]).expand(20_000, 2).split(1, dim=1)
        assert (model.predict_members(state, push).state - state)[0] == pytest.approx(mean.item(), abs=1e-4)
        expected = np.sqrt(spread.item() ** 2 + noise * change.var(correction=0).item())
        assert model.predict(state, push).state.std() == pytest.approx(expected, rel=0.03)


def test_far_from_its_data_the_gaussian_process_follows_its_trend():
    model = world_of(Plant.spec_of(), model="gp").model
    model.fit(Plant.data(60))
    obs, action = torch.tensor([[5.0, 0.0]]), torch.zeros(1, 1)
    assert model.predict_members(obs, action).reward.item() == pytest.approx(-25, rel=0.02)


def test_the_gaussian_process_keeps_to_its_limit_and_says_so():
    model = world_of(Plant.spec_of(), model={"name": "gp", "max_points": 40}).model
    with pytest.warns(rv.ReverieWarning, match="keeps 40 transitions"):
        assert model.fit(Plant.data(5000))["model_points"] == 40
    fresh = Plant.data(100)
    assert (predicted(model, fresh).state - fresh.next_obs).abs().mean() < 0.01


@pytest.mark.parametrize("name", TASKS)
@pytest.mark.matrix(every=2)
def test_a_native_envs_dynamics_are_gymnasiums(name):
    world = world_of(rv.make_env(name).spec, model="known")
    oracle = gymnasium.make(name)
    oracle.action_space.seed(0)
    obs, _ = oracle.reset(seed=0)
    over = False
    while not over:
        action = oracle.action_space.sample()
        prediction = world.predict(world.encode(torch.tensor(obs)[None]), torch.tensor(action)[None])
        obs, reward, terminated, truncated, _ = oracle.step(action)
        over = terminated or truncated
        np.testing.assert_allclose(world.decode(prediction.state)[0], obs, atol=1e-4)
        assert prediction.reward.item() == pytest.approx(reward, abs=1e-4)
        assert prediction.cont.item() == (not terminated)


def test_with_known_dynamics_the_reward_and_the_ending_are_learned():
    world = world_of(Plant.spec_of(), model={"name": "known", "dynamics": Plant.dynamics})
    data, fresh = (
        replace(each, cont=(each.next_obs[:, :1] < 0.5).float()) for each in map(Plant.data, [500] * 2)
    )
    assert world.fit(data) == {"dynamics_mismatch": 0}
    prediction = predicted(world, fresh)
    assert torch.equal(prediction.state, fresh.next_obs)
    assert (prediction.reward - fresh.reward[:, 0]).abs().mean() < 0.05
    assert ((prediction.cont > 0.5) == fresh.cont[:, 0].bool()).float().mean() > 0.97


def test_supplied_functions_take_the_place_of_learned_ones():
    def ends(obs, action, next_obs):
        return next_obs[:, 0] > 0

    world = world_of(Plant.spec_of(), model="linear", reward_fn=Plant.reward, termination_fn=ends)
    data = Plant.data(20)
    prediction = predicted(world, data)
    assert torch.equal(prediction.reward, data.reward[:, 0])
    assert torch.equal(prediction.cont, (prediction.state[:, 0] <= 0).float())


@pytest.mark.parametrize(
    ("wrong", "metric"),
    [
        ({"reward_fn": lambda obs, action, next_obs: -Plant.reward(obs, action, next_obs)}, "reward"),
        ({"termination_fn": lambda obs, action, next_obs: obs[:, 0] < 5}, "termination"),
        ({"model": {"name": "known", "dynamics": lambda obs, action: obs + 1}}, "dynamics"),
    ],
)
def test_a_supplied_function_that_disagrees_with_the_data_is_reported(wrong, metric):
    with pytest.warns(rv.ReverieWarning, match=f"The {metric}.* disagrees with 50 of 50 real transitions"):
        metrics = world_of(Plant.spec_of(), **Plant.known() | wrong).fit(Plant.data(50))
    assert {name for name, share in metrics.items() if share} == {f"{metric}_mismatch"}


def test_a_prediction_far_outside_the_data_is_not_plausible():
    world = world_of(spec_of(Box(-1, 1, (1,))), model="linear", divergence_margin=2)
    ends = torch.tensor([[0.0], [1.0]])
    world.fit(transitions(ends, ends, ends, 10 * ends[:, 0], torch.ones(2)))
    state = torch.tensor([-1.9, 2.9, -2.1, 3.1, torch.nan, 0, 0])
    reward = torch.tensor([0, 29, 0, 0, 0, 31, torch.inf])
    sound = world.plausible(rv.Prediction(state=state[:, None], reward=reward, cont=torch.ones(7)))
    assert sound.tolist() == [True, True] + [False] * 5


class Careless(rv.Model):
    def predict(self, state, action):
        return rv.Prediction(state=state, reward=state, cont=torch.ones(len(state)))


PIXELS = spec_of(None, Box(0, 255, (3, 32, 32), np.uint8))


@pytest.mark.parametrize(
    ("spec", "options", "words"),
    [
        *[(PIXELS, {"model": name}, f"'{name}' cannot predict pixels") for name in LEARNED],
        (spec_of(None, Discrete(3)), {"model": "gp"}, "only Box observations"),
        (spec_of(None, Box(0, 1, (100,))), {"model": "linear"}, "at most 64 numbers"),
        (spec_of(), {"model": {"name": "gp", "max_points": 5000}}, "at most 4,?096"),
        (spec_of(), {"model": "known"}, "needs model.dynamics"),
        (spec_of(), {"model": {"name": "known", "dynamics": "Pendulum-v1"}}, "but the env has"),
        (
            spec_of(),
            {"model": {"name": "known", "dynamics": lambda obs, _: obs[:1]}},
            "must return the shape",
        ),
        (spec_of(), {"model": {"name": "ensemble", "members": 2, "elites": 3}}, "only 2 members"),
        (spec_of(), {"model": Careless}, r"Careless predicts a reward of the shape \[7, 1\]"),
        (spec_of(), {"model": lambda spec: None}, "not a subclass of reverie.Model"),
        (spec_of(), {"reward_fn": lambda obs: 0}, r"failed on \(obs, action, next_obs\)"),
        (spec_of(), {"reward_fn": lambda *_: None}, "must return tensors"),
    ],
)
def test_a_model_that_cannot_work_is_refused_before_any_step(spec, options, words):
    with pytest.raises(rv.ReverieError, match=words):
        world_of(spec, **options)


@pytest.mark.parametrize("name", LEARNED)
@pytest.mark.matrix(every=4)
def test_supplied_functions_are_shown_terminal_states(name):
    """The only way to the goal is a jump, which always ends the episode."""
    torch.manual_seed(0)
    obs = torch.rand(200, 1)
    action = torch.randint(2, (200,))
    following = obs + 5 * action[:, None]
    data = transitions(obs, action, following, action.float(), 1.0 - action)
    world = world_of(
        spec_of(Discrete(2)), model=name, reward_fn=lambda obs, action, next_obs: next_obs[:, 0] > 3
    )
    world.fit(data)
    prediction = predicted(world, data)
    assert torch.equal(prediction.reward, action.float())
    assert world.plausible(prediction).all()


def test_functions_that_edit_their_arguments_do_no_harm():
    def reward(obs, action, next_obs):
        next_obs[:, 0] -= 7
        return next_obs[:, 0]

    def dynamics(obs, action):
        obs += 1
        return obs

    world = world_of(Plant.spec_of(), model={"name": "known", "dynamics": dynamics}, reward_fn=reward)
    state = torch.zeros(1, 2)
    prediction = world.predict(state, torch.zeros(1, 1))
    assert (state.tolist(), prediction.state.tolist(), prediction.reward.tolist()) == (
        [[0, 0]],
        [[1, 1]],
        [-6],
    )

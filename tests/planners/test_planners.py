"""Planners on models that are exact, so that any fault is the planner's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from scipy.linalg import solve_discrete_are
from scipy.optimize import least_squares

import reverie as rv
from reverie.planners import PLANNERS
from tests.agents.batches import spec_of, step_of
from tests.models.plants import Plant, Unstable, never_ends

SAMPLING = ["cem", "mppi", "random-shooting"]


def planning(plant=Plant, **options):
    return rv.TrainedPolicy(rv.make_agent("mpc", plant.spec_of(), **plant.known() | options), {})


def with_functions(dynamics, reward, action_space, ends=never_ends, **options):
    functions = {
        "model": {"name": "known", "dynamics": dynamics},
        "reward_fn": reward,
        "termination_fn": ends,
    }
    return rv.make_agent("mpc", spec_of(action_space), **functions | options)


def decide(agent, *positions):
    return rv.TrainedPolicy(agent, {}).predict(np.array(positions, np.float32)[:, None])


@pytest.mark.parametrize("plant", [Plant, Unstable])
@pytest.mark.parametrize("planner", ["ilqr", "lqr"])
def test_derivative_planners_take_the_action_of_scipys_regulator(planner, plant):
    obs = np.random.default_rng(0).uniform(-0.5, 0.5, (6, len(plant.A)))
    actions = planning(plant, planner=planner, horizon=40).predict(obs)
    np.testing.assert_allclose(actions, -obs @ plant.gain().T, atol=5e-3)


def test_ilqr_finds_the_best_plan_within_tight_bounds():
    class Weak(Unstable):
        bound = 0.5

    start, horizon = np.array([1.0, -1.0, 0.5]), 8

    def residuals(flat):
        state, found = start, []
        for action in flat.reshape(horizon, 2):
            found += [np.sqrt(Weak.Q) @ state, np.sqrt(Weak.R) @ action]
            state = Weak.A @ state + Weak.B @ action
        return np.concatenate(found)

    best = least_squares(residuals, np.zeros(2 * horizon), bounds=(-0.5, 0.5), xtol=1e-12, ftol=1e-12).x
    agent = planning(Weak, planner={"name": "ilqr", "iterations": 8}, horizon=horizon).agent
    _, carry = agent.act(step_of(torch.tensor(start[None]).float()), agent.initial(1), explore=False)
    assert (np.abs(best) > 0.499).any()
    np.testing.assert_allclose(0.5 * carry["plan"].flatten(), best, atol=5e-3)


def test_ilqr_descends_from_the_top_of_a_cost_that_is_not_convex():
    def reward(obs, action, next_obs):
        return -torch.cos(next_obs[:, 0]) - 0.01 * action[:, 0].square()

    planner = {"name": "ilqr", "guesses": 0, "iterations": 10}
    agent = with_functions(torch.add, reward, Box(-5, 5, (1,)), planner=planner, horizon=4)
    np.testing.assert_allclose(decide(agent, 0.2, -0.2)[:, 0] + [0.2, -0.2], [np.pi, -np.pi], atol=0.1)


@pytest.mark.parametrize("plant", [Plant, Unstable])
@pytest.mark.parametrize("planner", SAMPLING)
@pytest.mark.long
def test_sampling_planners_come_close_to_the_regulator(planner, plant):
    # One round of random shooting is a coarse search of two actions.
    allowed = 1.5 if (planner, plant) == ("random-shooting", Unstable) else 1.15
    assert plant.cost(planning(plant, planner=planner).player().predict) < allowed * plant.cost(
        plant.best_action
    )


@pytest.mark.parametrize("planner", PLANNERS)
def test_candidates_start_from_their_slots_state_and_stay_within_the_bounds(planner):
    calls = []

    def dynamics(obs, action):
        if not torch._C._functorch.is_functorch_wrapped_tensor(obs):
            calls.append((obs.detach(), action.detach()))
        return obs + action

    def reward(obs, action, next_obs):
        return -next_obs[:, 0].square() - 0.1 * action[:, 0].square()

    agent = with_functions(dynamics, reward, Box(1, 2, (1,)), planner=planner, horizon=3)
    calls.clear()
    assert decide(agent, -50, 70)[:, 0].tolist() == pytest.approx([2, 1], abs=0.05)
    for obs, _ in calls[::3]:
        assert obs[:, 0].tolist() == [-50] * (len(obs) // 2) + [70] * (len(obs) // 2)
    assert all(action.min() >= 1 and action.max() <= 2 for _, action in calls)


@pytest.mark.parametrize("planner", [*SAMPLING, "ilqr"])
def test_a_plan_is_kept_for_each_slot_and_cleared_by_its_first_step(planner):
    agent = planning(Unstable, planner=planner).agent
    step = step_of(torch.ones(2, 3))
    cold = agent.act(step, agent.initial(2), explore=False)[1]["plan"]
    stale = {"plan": cold.roll(1, dims=1)}
    plan = agent.act(replace(step, first=torch.tensor([True, False])), stale, explore=False)[1]["plan"]
    assert torch.equal(plan[0], cold[0])
    assert not torch.equal(plan[1], cold[1])


@pytest.mark.parametrize("planner", PLANNERS)
def test_a_slots_action_does_not_depend_on_the_other_slots(planner):
    policy = planning(planner=planner, horizon=5)
    obs = np.random.default_rng(0).uniform(-1, 1, (40, 2))
    np.testing.assert_allclose(policy.predict(obs)[-1], policy.predict(obs[-1]), atol=1e-3)


@pytest.mark.parametrize("planner", SAMPLING)
def test_discrete_actions_pay_now_for_a_prize_later(planner):
    def reward(obs, action, next_obs):
        return 10.0 * (next_obs[:, 0] >= 3) - (action == 1).float()

    def walk(obs, action):
        return obs + action.unsqueeze(1)

    far_sighted = with_functions(walk, reward, Discrete(3, start=-1), planner=planner, horizon=6)
    short_sighted = with_functions(walk, reward, Discrete(3, start=-1), planner=planner, horizon=2)
    assert decide(far_sighted, 0) == [1]
    assert decide(short_sighted, 0) != [1]


@pytest.mark.parametrize("planner", SAMPLING)
def test_mixed_actions_are_planned_together(planner):
    def reward(obs, action, next_obs):
        return -(action["push"][:, 0] - obs[:, 0]).square() + action["lights"] @ torch.tensor([1, -1]).char()

    space = Dict(push=Box(0, 4, (1,)), lights=MultiBinary(2))
    action = decide(with_functions(lambda obs, _: obs, reward, space, planner=planner, horizon=1), 3)
    assert action["lights"].tolist() == [[1, 0]]
    assert action["push"].item() == pytest.approx(3, abs=0.15)


def test_returns_are_discounted_and_stop_where_an_episode_ends():
    def reward(obs, action, next_obs):
        return next_obs[:, 0]

    def ends(obs, action, next_obs):
        return next_obs[:, 0] >= 3

    agent = with_functions(torch.add, reward, Box(-2, 2, (1,)), ends, horizon=3, gamma=0.5)
    plans = torch.tensor([[0.5, 0.5, 0.0], [1.0, 1.0, 1.0]]).view(1, 2, 3, 1)
    returns = agent.planner.lookahead.returns(torch.zeros(1, 1), plans)
    assert returns.tolist() == [[1 + 0.5 * 2 + 0.25 * 2, 2 + 0.5 * 4]]


@pytest.mark.parametrize("planner", [*SAMPLING, "ilqr"])
def test_a_rollout_that_diverges_is_counted_and_never_preferred(planner):
    def dynamics(obs, action):
        return torch.where(action > 0.5, torch.nan, obs + action)

    def reward(obs, action, next_obs):
        return action[:, 0] - 2

    agent = with_functions(dynamics, reward, Box(-1, 1, (1,)), planner=planner, horizon=3)
    agent.world.forfeit.fill_(-3)
    assert 0 < decide(agent, 0).item() <= 0.5
    assert agent.planner.lookahead.diverged > 0


def through_numpy(obs, action):
    return obs.detach().numpy() + action.detach().numpy()


@pytest.mark.parametrize(
    ("agent", "spec", "options", "words"),
    [
        ("ilqr", spec_of(), {}, "ILQR needs Box actions"),
        ("mpc", spec_of(), {"planner": "ilqr"}, "'ilqr' needs Box actions"),
        ("ilqr", spec_of(Box(-1, 1), Discrete(3)), {}, "differentiable.*changes in steps"),
        ("ilqr", spec_of(Box(-1, 1)), {"model": {"name": "known", "dynamics": through_numpy}}, "no gradient"),
        ("mpc", spec_of(Box(-np.inf, np.inf)), {}, "bound"),
        ("mpc", spec_of(), {"planner": "cme"}, "cem"),
    ],
)
def test_a_planner_that_cannot_work_is_refused(agent, spec, options, words):
    with pytest.raises(rv.ReverieError, match=words):
        rv.make_agent(agent, spec, **options)


@pytest.mark.parametrize(
    "change",
    [
        {"name": "cem", "elite_share": 0.5},
        {"name": "cem", "spread": 0.1},
        {"name": "cem", "finest": 1.0},
        {"name": "cem", "knots": 2},
        {"name": "cem", "fresh": 0},
        {"name": "cem", "fade": False},
        {"name": "mppi", "temperature": 5.0},
    ],
    ids=str,
)
@pytest.mark.matrix(every=3)
def test_each_option_changes_the_search(change):
    obs = [[0.5, 0.2], [-0.1, 0.3]]
    assert (planning(planner=change).predict(obs) != planning(planner=change["name"]).predict(obs)).all()


def test_the_regulator_follows_a_goal_that_is_part_of_the_observation():
    def dynamics(obs, action):
        return obs + action * torch.tensor([0.1, 0.0])

    def reward(obs, action, next_obs):
        return -((obs[:, 0] - obs[:, 1]) ** 2) - 0.1 * action[:, 0] ** 2

    policy = planning(model={"name": "known", "dynamics": dynamics}, reward_fn=reward, planner="lqr")
    value = solve_discrete_are([[1.0]], [[0.1]], [[1.0]], [[0.1]]).item()
    gain = 0.1 * value / (0.1 + 0.01 * value)
    assert policy.predict([0.2, 0.5]) == pytest.approx(0.3 * gain, rel=0.01)

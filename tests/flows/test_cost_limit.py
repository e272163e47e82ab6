import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from PIL import Image

import reverie as rv
from benchmarks import plants
from benchmarks.plant_tasks import Furnace, best_furnace, write_log
from reverie.doctor.examination import examine
from reverie.monitor.pictures import HEIGHT, WIDTH
from reverie.nets import multiplier
from reverie.nets.multiplier import Multiplier
from reverie.planners.budget import within_allowance
from tests.experiment.helpers import assert_same_weights, rows, stop_at
from tests.quick import long, long_except, train

AGENTS = ["ppo", "sac", "mpc"]


class Throttle(gymnasium.Env):
    """Ten steps that each earn the action, and cost its square. A limit L allows a return of sqrt(10 L)."""

    observation_space = Box(-1, 1, (1,))
    action_space = Box(0, 1, (1,))

    def __init__(self, key="cost", unit=1.0):
        self.key, self.unit = key, unit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        push = float(action[0])
        return np.zeros(1, np.float32), push, False, self.steps == 10, {self.key: self.unit * push**2}


class Steady(rv.Agent):
    def act(self, step, carry, *, explore):
        return rv.Decision(torch.full((len(step.first), 1), 0.5)), carry


class Pausing(Throttle):
    def step(self, action):
        obs, *rest = super().step([0.5])
        return (obs if self.steps % 2 == 0 else None), *rest


@pytest.mark.parametrize("options", [{}, {"env": Pausing}, long({"workers": 1, "env": Pausing})])
def test_an_episodes_cost_is_the_sum_of_its_steps(options):
    policy = rv.make_agent(Steady, rv.make_env(Throttle).spec)
    options = {"env": Throttle, "episodes": 3} | options
    assert rv.evaluate(policy, cost_key="cost", **options).costs == [2.5] * 3
    assert rv.evaluate(policy, log_info=["cost:sum"], **options).info == {"cost": [2.5] * 3}
    last = rv.evaluate(policy, log_info=["cost"], **options)
    assert (last.info, last.costs) == ({"cost": [0.25] * 3}, None)


def test_a_vector_envs_costs_are_summed_too():
    env = gymnasium.vector.SyncVectorEnv([Throttle] * 2, autoreset_mode="SameStep")
    policy = rv.make_agent(Steady, rv.make_env(Throttle).spec)
    assert rv.evaluate(policy, env, cost_key="cost", episodes=4).costs == [2.5] * 4


def test_the_multiplier_follows_its_formula():
    price = Multiplier(limit=10)
    ended, lengths = torch.tensor([True, False]), torch.tensor([100, 7])
    for _ in range(3):
        price.observe(torch.tensor([20.0, 99.0]), lengths, ended, run_steps=100_000)
    # The first episode only tells the length. The others are a thousandth of the run each, and 50% over.
    level = multiplier.INTEGRAL_GAIN * 2 * 0.001 * 0.5 + multiplier.PROPORTIONAL_GAIN * 0.5
    assert price.level == pytest.approx(level)
    reward, cost = torch.tensor([1.0, 7.0, 99.0]), torch.tensor([torch.nan, 2.0, 99.0])
    priced = price.priced(reward, cost, torch.tensor([True, True, False]))
    # The rewards deviate by 3, and the costs by 1.
    assert priced[:2].tolist() == pytest.approx([1, 7 - 2 * multiplier.UNIT * 3 * np.expm1(level)])
    for _ in range(300):
        price.observe(torch.zeros(2), lengths, ended, run_steps=100_000)
    assert price.value == 0


def test_plans_that_cost_too_much_come_last_and_the_cheapest_of_them_first():
    returns, costs = torch.tensor([[9.0, 1.0, 8.0, 2.0]]), torch.tensor([[7.0, 1.0, 4.0, 2.0]])
    assert within_allowance(returns, costs, torch.tensor([3.0])).argsort().tolist() == [[0, 2, 1, 3]]
    assert within_allowance(returns, costs, torch.tensor([0.0])).argsort().tolist() == [[0, 2, 3, 1]]


SMALL = {
    "ppo": {"steps": 40_000, "hidden": [8]},
    "sac": {"steps": 6000, "hidden": [16], "batch_size": 32, "gamma": 0.5, "n_step": 2},
    "mpc": {"steps": 250, "horizon": 3, "eval_episodes": 2},
}


@pytest.mark.parametrize("agent", AGENTS)
def test_a_limit_is_kept_near_the_best_return_that_it_allows(agent, tmp_path):
    options = {"cost_key": "wear", "env_kwargs": {"key": "wear", "unit": 1000.0}} | SMALL[agent]
    run = rv.train(agent, Throttle, cost_limit=2500, out=tmp_path, **options)
    score = rv.evaluate(run.path, Throttle, env_kwargs=options["env_kwargs"], episodes=2)
    assert score.mean_cost == pytest.approx(run.summary["eval_cost"], rel=1e-3)
    assert score.mean_cost <= 1.1 * 2500
    assert score.mean >= 0.85 * 5
    assert any("cost" in row for row in rows(tmp_path))
    with Image.open(tmp_path / "curve.png") as picture:
        assert picture.size == (WIDTH, HEIGHT // 2)


@pytest.mark.parametrize("agent", long_except(["ppo"], AGENTS))
def test_the_costs_unit_changes_nothing(agent, tmp_path):
    # A power of two changes no rounding.
    runs = [
        train(tmp_path / str(unit), agent, Throttle, cost_limit=unit, env_kwargs={"unit": unit}, steps=300)
        for unit in (1.0, 1024.0)
    ]
    assert runs[1].summary["eval_cost"] == pytest.approx(1024 * runs[0].summary["eval_cost"], rel=1e-4)
    free = train(tmp_path / "free", agent, Throttle, cost_key="cost", steps=300)
    assert runs[0].summary["eval_cost"] < free.summary["eval_cost"]


@pytest.mark.parametrize("agent", AGENTS)
def test_a_limited_run_resumes_exactly(agent, tmp_path):
    train(tmp_path / "whole", agent, Throttle, cost_limit=1, eval_every=None)
    train(tmp_path / "cut", agent, Throttle, cost_limit=1, eval_every=None, callbacks=[stop_at(55)])
    rv.resume(tmp_path / "cut")
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    assert rows(tmp_path / "whole") == rows(tmp_path / "cut")


def test_the_best_policy_is_the_best_that_keeps_the_limit(tmp_path):
    pushes = iter([0.9, 0.4, 0.45, 0.2, 0.8])

    def set_policy(event):
        if event.kind == "evaluation":
            event.agent.network.actor.bias1.data.fill_(2 * next(pushes, 1.0) - 1)

    options = {"lr": 0.0, "eval_every": 20, "callbacks": [set_policy], "target_return": 4.9}
    run = train(tmp_path, "ppo", Throttle, cost_limit=2.4, **options)
    assert (run.summary["stopped_by"], run.summary["eval_return"]) == ("steps", 10)
    assert run.summary["best_return"] == pytest.approx(4.5)
    assert rv.evaluate(tmp_path / "best.safetensors", Throttle, episodes=1).costs == pytest.approx([2.025])


def test_with_no_policy_within_the_limit_none_is_the_best(tmp_path):
    with pytest.warns(rv.ReverieWarning, match="No policy that was scored kept the cost_limit"):
        train(tmp_path, "ppo", Throttle, cost_limit=0)
    assert not (tmp_path / "best.safetensors").exists()


def test_fine_tuning_starts_with_the_multiplier_that_was_reached(tmp_path):
    first = train(tmp_path / "first", "ppo", Throttle, cost_limit=0.1)
    then = train(tmp_path / "then", "ppo", Throttle, cost_limit=0.1, init_from=first, steps=5)
    assert then.policy.agent.multiplier.integral == first.policy.agent.multiplier.integral > 0
    free = train(tmp_path / "free", "ppo", Throttle, init_from=first, steps=5, cost_limit=None)
    assert free.policy.agent.multiplier is None


@pytest.mark.parametrize("agent", ["ppo", long("sac")])
def test_fine_tuning_keeps_the_limit_and_its_key_unasked(agent, tmp_path):
    first = train(tmp_path / "first", agent, Throttle("wear"), cost_limit=0.1, cost_key="wear")
    then = train(tmp_path / "then", agent, Throttle("wear"), init_from=first)
    assert (then.policy.settings["cost_limit"], then.policy.spec.cost_key) == (0.1, "wear")
    assert then.policy.agent.multiplier.episodes > first.policy.agent.multiplier.episodes
    with pytest.raises(rv.ReverieError, match=r"keeps a cost_limit of 0\.1, which ddpg cannot"):
        rv.train("ddpg", Throttle("wear"), init_from=first, out=tmp_path / "other")


def test_a_limited_planner_does_not_go_on_without_its_data(tmp_path):
    first = train(tmp_path / "first", "mpc", Throttle, cost_limit=1)
    with pytest.raises(rv.ReverieError, match="Pass that run's data too, as demos"):
        train(tmp_path / "then", "mpc", Throttle, init_from=first)
    then = train(tmp_path / "then", "mpc", Throttle, init_from=first, demos=first.path)
    assert then.policy.agent.budget.limit == pytest.approx(0.97)


class Endless(Throttle):
    def step(self, action):
        obs, reward, _, _, info = super().step(action)
        return obs, reward, False, False, info


def test_an_episode_that_never_ends_raises_the_price_too(tmp_path):
    options = {"steps": 4200, "num_envs": 1, "rollout_steps": 200, "eval_episodes": 0}
    with pytest.warns(rv.ReverieWarning, match="say for how many steps it holds"):
        run = train(tmp_path, "ppo", Endless, cost_limit=1, **options)
    assert run.policy.agent.multiplier.integral > 0


def test_a_planners_limit_holds_for_an_episode_longer_than_its_logs(tmp_path, capsys):
    pushes = np.random.default_rng(0).uniform(0, 1, 600)
    log = {"x": np.zeros(600), "u": pushes, "r": pushes, "c": pushes**2, "batch": np.arange(600) // 5}
    columns = {"obs": "x", "action": "u", "reward": "r", "cost": "c"}
    options = {"demos": log, "cost_limit": 1, "horizon": 2, "steps": 500, "out": tmp_path / "run"}
    with pytest.raises(rv.ReverieError, match="Say for how many steps it holds"):
        rv.train("mpc", columns=columns, **options)
    with pytest.warns(rv.ReverieWarning, match="no estimate for a limited planner"):
        run = rv.train("mpc", columns=columns | {"episode": "batch"}, **options)
    assert "over episodes of 5 steps" in capsys.readouterr().out
    assert 0.7 <= rv.evaluate(run, Endless, episodes=1, max_episode_steps=20).mean_cost <= 1.1


def test_a_broken_limit_shows_wherever_the_return_does(tmp_path):
    with pytest.warns(rv.ReverieWarning, match="kept the cost_limit"):
        run = train(tmp_path / "run", "ppo", Throttle, cost_limit=1e-3, eval_episodes=2)
    with pytest.warns(rv.ReverieWarning):
        assert any("cost more than their cost_limit" in each for each in rv.compare(run).warnings)
    assert "broken-limit" in [finding.name for finding in examine(run.path).findings]


def test_a_planner_learns_its_limit_from_a_log(tmp_path):
    columns = write_log(tmp_path / "log.csv", Furnace(), lambda obs: 0.5, 0.4, 2000, seed=0)
    options = {
        "demos": tmp_path / "log.csv",
        "steps": 1500,
        "horizon": 8,
        "eval_episodes": 0,
        "cost_limit": 31,
    }
    with pytest.raises(rv.ReverieError, match="cost_limit needs the demos' costs"):
        rv.train("mpc", columns=columns, out=tmp_path / "run", **options)
    run = rv.train("mpc", columns=columns | {"cost": "wear"}, out=tmp_path / "run", **options)
    score = rv.evaluate(run.path, Furnace, episodes=2)
    assert score.mean_cost <= 31 * 1.1
    assert score.mean >= 0.85 * 33.4
    with pytest.raises(rv.ReverieError, match="Use player"):
        run.policy.predict([0.0, 0.0, 1.0])


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("capture", [False, long(None)])
def test_a_limit_with_no_cost_is_refused_at_the_first_step(agent, capture, tmp_path):
    env = Throttle(key="Cost")
    with pytest.raises(
        rv.ReverieError, match=r"bounds info\['cost'\], but the env's first step has no such key"
    ):
        train(tmp_path, agent, env, cost_limit=1, capture=capture)
    assert env.steps == 1


@pytest.mark.parametrize(
    ("agent", "env", "options", "message"),
    [
        ("dqn", "CartPole-v1", {}, "dqn cannot keep a cost_limit"),
        ("ppo", "CartPole-v1", {}, r"The cost is info\['cost'\], but CartPole-v1 reports no such info"),
        ("ppo", Throttle, {"clip_reward": True}, "which clip_reward would undo"),
        ("mpc", Throttle, {"planner": "ilqr"}, "cost_limit needs a sampling planner"),
    ],
)
def test_a_limit_that_cannot_be_kept_is_refused(agent, env, options, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        train(tmp_path, agent, env, cost_limit=1, **options)


@pytest.mark.long
def test_the_furnaces_best_policy_costs_three_times_the_limit():
    assert best_furnace(None)[1] >= 3 * plants.LIMIT


@pytest.mark.long
@pytest.mark.parametrize(("seed", "unit"), [(0, 1.0), (1, 1e-3), (2, 1e4)])
@pytest.mark.parametrize("agent", AGENTS)
def test_the_furnace_keeps_its_limit_by_default(agent, seed, unit):
    measures = plants.within_limit(agent, seed, unit).measures
    assert measures["cost"] <= 1.1
    assert measures["of_best"] >= 0.85

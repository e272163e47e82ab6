import json
import math
import shutil

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import reverie as rv
from benchmarks import offline as offline_benchmark
from benchmarks import plants
from benchmarks.plant_tasks import POOR, Crane, write_log
from reverie.cli.main import main
from reverie.core.losses import advantage_weights, expectile_loss
from reverie.experiment import tensor_file
from tests.experiment.helpers import assert_same_weights, checkpoints, rows, settings, stop_at
from tests.quick import long, long_except

COLUMNS = {"obs": ["x0", "x1"], "action": ["u"], "reward": "r", "episode": "batch"}
BRIEF = {"steps": 120, "eval_episodes": 0, "capture": False, "quiet": True}
NETWORK = {"hidden": [8], "batch_size": 16}
MODEL = {"model": {"hidden": [8], "fit_updates": 20}}
TINY = {
    "bc": NETWORK,
    "iql": NETWORK,
    "td3-bc": NETWORK,
    "mpc": MODEL | {"horizon": 2},
    "mbpo": NETWORK | MODEL | {"rollouts": 8, "horizon": 2},
}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "log.csv"
    write_log(path, Crane(), POOR, 0.2, 500, seed=0)
    return path


def offline(agent, log, out, **options):
    return rv.train(agent, demos=log, columns=COLUMNS, out=out, **BRIEF | TINY[agent] | options)


def test_the_expectile_loss_weighs_the_two_sides():
    assert expectile_loss(torch.tensor([2.0, -1.0]), 0.7) == pytest.approx((0.7 * 4 + 0.3 * 1) / 2)
    # Of 0 and 1 in equal parts, the expectile is itself.
    value = torch.tensor(0.7, requires_grad=True)
    expectile_loss(torch.tensor([0.0, 1.0]) - value, 0.7).backward()
    assert value.grad == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("unit", [1.0, 1e-4])
def test_advantages_weigh_alike_in_any_unit(unit):
    advantage = unit * torch.tensor([1.0, -1.0, 0.0, 6.0])
    assert advantage_weights(advantage, 3).tolist() == pytest.approx(
        [math.exp(1.5), math.exp(-1.5), 1, 100], 1e-4
    )


def test_iql_stitches_what_no_logged_episode_did(tmp_path):
    """From 0 the log always goes on badly, and from 1 it does well only when it began there."""
    episodes = [[(0, 0, 1, 1)], [(0, 1, 0, 0), (1, 0, 0, 1)], [(1, 1, 4, 1)]] * 20
    frame = pd.DataFrame([row for each in episodes for row in each], columns=["x", "u", "r", "end"])
    columns = {"obs": "x", "action": "u", "reward": "r", "terminated": "end"}
    options = {"hidden": [16], "batch_size": 64, "steps": 1500, "lr": 5e-3, "eval_episodes": 0, "gamma": 0.9}
    agent = rv.train("iql", demos=frame, columns=columns, out=tmp_path, **options).policy.agent
    assert agent.spec.action_space == Discrete(2)
    assert rv.TrainedPolicy(agent, {}).predict([[0.0], [1.0]]).tolist() == [1, 1]
    # The 0.7 expectile of 0 and 4; then of 1, and 0.9 times that.
    values = agent.value(torch.tensor([[1.0], [0.0]])) / agent.rewards.scale
    assert values.tolist() == pytest.approx([2.8, 1 + 0.7 * (0.9 * 2.8 - 1)], abs=0.25)


def test_td3_bc_settles_between_the_log_and_the_best_action(tmp_path):
    """With r = 1 + a / 2 and logged actions around 0, the loss -r / |r| + 0.4 a^2 is least at a = 1/2."""
    action = np.random.default_rng(0).uniform(-1, 1, 1000)
    frame = pd.DataFrame({"x": 0.0, "u": action, "r": 1 + action / 2, "end": 1})
    columns = {"obs": "x", "action": "u", "reward": "r", "terminated": "end"}
    run = rv.train(
        "td3-bc",
        demos=frame,
        columns=columns,
        steps=3000,
        lr="linear:1e-2:0",
        hidden=[16],
        eval_episodes=0,
        out=tmp_path,
    )
    assert run.policy.predict([0.0]) == pytest.approx([0.5], abs=0.08)


@pytest.mark.parametrize("agent", TINY)
def test_with_no_env_the_actions_stay_within_the_log_and_the_plant_takes_them(agent, log, tmp_path):
    logged = pd.read_csv(log)["u"].astype(np.float32)
    run = offline(agent, log, tmp_path)
    policy = rv.load(run.path)
    actions = policy.predict(1000 * np.random.default_rng(0).normal(size=(50, 2)))
    assert -2 < logged.min() <= actions.min() <= actions.max() <= logged.max() < 2
    assert settings(tmp_path)["env"] == "none"
    assert rv.evaluate(policy, Crane, episodes=1, max_episode_steps=5).lengths == [5]
    with pytest.raises(rv.ReverieError, match=r"recorded steps alone. Name an env"):
        rv.evaluate(policy)


@pytest.mark.parametrize("agent", long_except(["iql", "mpc", "mbpo"], TINY))
def test_an_offline_run_resumes_exactly(agent, log, tmp_path):
    offline(agent, log, tmp_path / "whole", steps=300)
    offline(agent, log, tmp_path / "cut", steps=300, callbacks=[stop_at(70)])
    assert 0 < rv.resume(tmp_path / "cut", quiet=True).summary["resumed_from"] < 300
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def test_a_checkpoint_names_the_data_by_its_hash(log, tmp_path):
    frame = pd.read_csv(log)
    offline("iql", log, tmp_path / "whole")
    offline("iql", frame, tmp_path / "cut", callbacks=[stop_at(50)])
    flow = tensor_file.load(checkpoints(tmp_path / "cut")[-1], "checkpoint")["flow"]
    assert "storage" not in flow
    assert len(flow["data_sha256"]) == 64
    with pytest.raises(rv.ReverieError, match="pass them again as demos="):
        rv.resume(tmp_path / "cut")
    with pytest.raises(rv.ReverieError, match="The demos have changed"):
        rv.resume(tmp_path / "cut", demos=frame.assign(r=frame["r"].mask(frame.index == 9, 0.0)))
    moved = shutil.copy(log, tmp_path / "moved.csv")
    rv.resume(tmp_path / "cut", demos=moved)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def test_an_env_is_never_stepped_offline(log, tmp_path):
    class Untouchable(Crane):
        def reset(self, *, seed=None, options=None):
            raise AssertionError

    run = offline("mpc", log, tmp_path, env=Untouchable, flow="offline")
    assert run.policy.spec.action_space == Crane.action_space


def test_arrays_need_no_env_either(tmp_path):
    demos = {"obs": np.zeros((9, 3)), "actions": np.linspace(-0.5, 2, 8), "rewards": np.ones(8)}
    np.savez(tmp_path / "data.npz", **demos)
    run = rv.train("iql", demos=tmp_path / "data.npz", out=tmp_path / "run", **BRIEF | NETWORK)
    assert run.policy.spec.action_space == Box(-0.5, 2, (1,))


def test_the_command_line_takes_a_log(log, tmp_path, capsys):
    columns = ["--columns.obs", "x0", "x1", "--columns.action", "u", "--columns.reward=r"]
    words = ["--steps", "2", "--eval-episodes", "0", "--no-capture", "--out", str(tmp_path), "--json"]
    assert main(["train", "iql", "--demos", str(log), *columns, *words]) == 0
    assert json.loads(capsys.readouterr().out)["updates"] == 2
    assert settings(tmp_path)["columns"] == {"obs": ["x0", "x1"], "action": ["u"], "reward": "r"}


@pytest.mark.parametrize("agent", ["mpc", long("mbpo")])
def test_a_model_keeps_to_where_its_members_agree(agent, tmp_path):
    """The more, the better, as far as the log went. At x = 0 it never went above 0, and at x = 1 it did."""
    generator = np.random.default_rng(0)
    x = np.repeat(np.arange(40) % 2, 50)
    action = generator.uniform(-1, np.where(x, 1, 0))
    reward = action + 0.1 * np.sin(4 * action) + 0.02 * generator.normal(size=len(x))
    frame = pd.DataFrame({"x0": x, "x1": 0.0, "u": action, "r": reward, "batch": np.arange(2000) // 50})
    options = {"steps": 1000 if agent == "mpc" else 3000, "horizon": 1, "eval_episodes": 0, "quiet": True}
    if agent == "mbpo":
        # A wide policy keeps its mean away from the edge of the data.
        options["learner.target_entropy"] = -3
    chosen = {
        cautious: rv.train(
            agent, demos=frame, columns=COLUMNS, cautious=cautious, out=tmp_path / str(cautious), **options
        )
        .policy.predict([[0.0, 0.0], [1.0, 0.0]])
        .flatten()
        for cautious in (True, False)
    }
    assert chosen[False][0] > 0.8
    assert -0.3 < chosen[True][0] < 0.4
    assert chosen[True][1] > 0.7


def test_a_log_without_noise_is_warned_of(tmp_path):
    write_log(tmp_path / "log.csv", Crane(), POOR, 0.0, 300, seed=0)
    with pytest.warns(rv.ReverieWarning, match="The actions of the demos follow from the observations"):
        offline("mpc", tmp_path / "log.csv", tmp_path / "run")


class Watched(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Crane())
        self.actions = []

    def step(self, action):
        self.actions.append(float(action[0]))
        return super().step(action)


@pytest.mark.parametrize(
    ("first", "then"),
    [("iql", "iql"), ("iql", "sac"), ("mpc", "mpc"), long("td3-bc", "td3"), long("mbpo", "mbpo")],
)
def test_a_policy_goes_on_online_as_it_was_and_within_the_logged_range(first, then, log, tmp_path):
    source = offline(first, log, tmp_path / "offline")
    plant = Watched()
    options = {"demos": log, "columns": COLUMNS} | BRIEF | {"steps": 20, "out": tmp_path / "online"}
    options |= {name: value for name, value in TINY[first].items() if name != "model"}
    if first != "mpc":
        options |= {"lr": 0.0, "demo_updates": 2, "updates_per_step": 0.5}
    run = rv.train(then, plant, init_from=source, **options)
    logged = pd.read_csv(log)["u"]
    assert len(plant.actions) == 20
    assert logged.min() - 1e-6 <= min(plant.actions) <= max(plant.actions) <= logged.max() + 1e-6
    assert "Left the" not in (run.path / "train.log").read_text()
    if first == "mpc":
        assert (run.policy.settings["cautious"], run.policy.settings["model"]["hidden"]) == (True, [8])
    else:
        obs = np.random.default_rng(0).normal(size=(9, 2))
        np.testing.assert_allclose(run.policy.predict(obs), source.policy.predict(obs), atol=0.01)


@pytest.mark.parametrize(("first", "then"), [("iql", "sac"), long("td3-bc", "td3")])
def test_an_anchor_holds_a_fine_tuned_policy_near_its_start(first, then, log, tmp_path):
    source = offline(first, log, tmp_path / "offline")
    obs = pd.read_csv(log)[["x0", "x1"]].to_numpy()

    def drift(**options):
        options |= NETWORK | {"steps": 500, "eval_episodes": 0, "lr": 3e-3, "quiet": True}
        run = rv.train(
            then,
            Crane,
            init_from=source,
            demos=log,
            columns=COLUMNS,
            out=tmp_path / str(len(options)),
            **options,
        )
        return np.abs(run.policy.predict(obs) - source.policy.predict(obs)).mean()

    assert drift() < drift(anchor=0) / 2


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("sac", {}, "sac needs an env here"),
        ("iql", {"flow": "off-policy"}, "iql needs an env here"),
        ("sac", {"env": Crane, "flow": "offline"}, "would trust actions that the data lacks"),
        ("ilqr", {}, "needs a sampling planner"),
        ("iql", {"columns": {}}, "A table needs columns"),
        ("iql", {"columns": {"obs": "x0"}}, "Name at least the obs and the action"),
        ("iql", {"columns": COLUMNS | {"rewards": "r"}}, "Did you mean 'reward'"),
        ("iql", {"demos": "gone.csv"}, "there is no such file"),
        ("iql", {"action_bounds": {"high": 0.1}}, "line .*: the action is .* outside"),
    ],
)
def test_what_cannot_be_learned_offline_is_refused_and_leaves_nothing(agent, options, message, log, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        rv.train(agent, **{"demos": log, "columns": COLUMNS, "out": tmp_path / "run"} | options)
    assert not (tmp_path / "run").exists()


def test_offline_rows_hold_the_losses(log, tmp_path):
    offline("iql", log, tmp_path)
    assert {"critic_loss", "value_loss", "actor_loss", "q"} <= rows(tmp_path)[-1].keys()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The policy takes actions")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("agent", ["iql", "mpc", "bc"])
def test_a_poor_controllers_log_is_improved_on_by_all_but_cloning(agent, seed):
    assert (plants.from_log(agent, seed).measures["closed"] >= 0.7) == (agent != "bc")


@pytest.mark.long
def test_sac_does_not_fall_over_when_it_goes_on_from_iql(tmp_path):
    """Where an episode can end, a negative entropy bonus makes ending it pay."""
    log_return = offline_benchmark.record(tmp_path)
    assert offline_benchmark.fine_tune(tmp_path / "data.npz", "sac", 0).measures["worst"] > 0.7 * log_return

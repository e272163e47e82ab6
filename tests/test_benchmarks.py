"""The benchmarks' own logic, at a tiny size. Nothing here is timed."""

import importlib
from pathlib import Path

import pytest

from benchmarks import (
    atari_exactness,
    atari_speed,
    exploration,
    model_based,
    ours,
    peer,
    pong,
    results,
    rooms,
    sparse,
)
from benchmarks.results import Arm
from benchmarks.trials import PEER, REVERIE

PEER_PPO = {"steps": 64, "num_envs": 1, "threads": 1, "eval_every": 32, "n_steps": 32, "batch_size": 32}


@pytest.mark.parametrize(("target", "reached", "steps"), [(1, True, 32), (501, False, 64)])
def test_both_sides_stop_at_the_target_and_are_stored_alike(target, reached, steps, tmp_path):
    own = {"preset": "none", "steps": 64, "num_envs": 1, "eval_every": 32, "target_return": target}
    theirs = PEER_PPO | {"target_return": target, "n_epochs": 1, "learning_rate": "lin_0.001"}
    arms = [
        Arm(library=REVERIE, agent="ppo", env="CartPole-v1", settings=own),
        Arm(library=PEER, agent="ppo", env="CartPole-v1", settings=theirs),
    ]
    for arm, side in zip(arms, (ours, peer), strict=True):
        arm.trials.append(side.run_trial(arm, 0))
        assert (arm.trials[0].reached, arm.trials[0].steps) == (reached, steps)
        assert [point[0] for point in arm.trials[0].curve] == list(range(32, steps + 1, 32))
    results.save("tiny", "A test.", arms, tmp_path)
    assert results.load("tiny", tmp_path) == arms


def test_the_pong_benchmark_reports_the_last_games_and_the_final_policy():
    tiny = {"steps": 40, "num_envs": 2, "eval_episodes": 0, "env_kwargs": {"max_frames": 8}}
    arm = Arm(library=REVERIE, agent="iqn", env="atari/pong", settings=tiny)
    arm.trials.append(pong.run_trial(arm, 0))
    assert arm.trials[0].reached is False
    assert pong.report([arm]).endswith("| 0.0 | 0.00 | 0.00 |")


@pytest.mark.parametrize(("target", "reached", "steps"), [(-2000, True, [40]), (0, False, [40, 60])])
def test_a_planner_is_scored_at_its_budgets_until_it_meets_the_target(target, reached, steps, monkeypatch):
    monkeypatch.setattr(model_based, "TARGET", target)
    tiny = {"preset": "none", "model": "linear", "horizon": 1, "warmup_steps": 20, "fit_every": 20}
    arm = Arm(library=REVERIE, agent="mpc", env="Pendulum-v1", settings=tiny | {"budgets": [40, 60]})
    trial = model_based.run_trial(arm, 0)
    assert (trial.reached, [point[0] for point in trial.curve]) == (reached, steps)


def test_the_atari_benchmarks_count_what_they_played(monkeypatch):
    monkeypatch.setattr(atari_exactness, "games", lambda: ["pong"])
    monkeypatch.setattr(atari_exactness, "FRAMES", 30)
    monkeypatch.setattr(atari_exactness, "ENV_STEPS", 5)
    assert "| `Consoles` | 1 | 60 | 0 | 0 | none |" in atari_exactness.report(atari_exactness.measure(2))
    monkeypatch.setattr(atari_speed, "STEPS_A_TURN", {2: 3})
    raced = [(arm.library, [trial.steps for trial in arm.trials]) for arm in atari_speed.race("pong", 2, 2)]
    assert raced == [(library, [6, 6]) for library in ("reverie", "ale-py", "envpool")]


def test_the_rooms_count_the_cells_that_were_visited():
    assert rooms.floor_plan().sum() == 49 * 25 + 2 * 6 * 7
    arm = Arm(library=REVERIE, agent="ppo", env="Rooms", settings={"steps": 8})
    assert 1 <= exploration.run_trial(arm, 0).score <= 3


def test_an_untrained_car_does_not_succeed():
    arm = Arm(
        library=REVERIE, agent="ppo", env="MountainCar-v0", settings={"steps": 8, "normalize_obs": False}
    )
    trial = sparse.run_trial(arm, 0)
    assert (trial.score, trial.reached) == (-200, False)


def test_a_thinned_curve_keeps_its_ends():
    curve = results.thin([[step, step / 10, -step] for step in range(1000)])
    assert (len(curve), curve[0], curve[-1]) == (50, [0, 0, 0], [999, 99.9, -999])


@pytest.mark.parametrize("name", results.stored())
def test_the_docs_show_the_stored_results(name):
    table = importlib.import_module(f"benchmarks.{name}").report(results.load(name))
    assert table in (Path(__file__).parents[1] / "docs" / "benchmarks.md").read_text(encoding="utf-8")

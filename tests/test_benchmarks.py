"""The benchmarks' own logic, at a tiny size. Nothing here is timed."""

import ctypes
import importlib
import os
from dataclasses import replace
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
    sides,
    sparse,
    throughput,
    time_to_score,
)
from benchmarks.results import Arm, Trial
from benchmarks.trials import PEER, REVERIE
from reverie.hub import recorded

PEER_PPO = {"steps": 64, "num_envs": 1, "threads": 1, "eval_every": 32, "n_steps": 32, "batch_size": 32}


@pytest.mark.parametrize(("target", "reached", "steps"), [(1, True, 32), (501, False, 64)])
@pytest.mark.matrix(every=2)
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


TINY = {"width": 8, "batch_size": 50, "untimed_steps": 200, "lap": 100, "steps": 400, "seconds": 600}
TINY_SAC = replace(throughput.PENDULUM, **TINY | {"lap": 10, "steps": 220}, warmup_steps=190)
TINY_PPO = replace(throughput.ROWS["ppo"], **TINY, env="Pendulum-v1", rollout_steps=100, epochs=3)


@pytest.mark.parametrize("library", [REVERIE, PEER])
@pytest.mark.parametrize(("work", "steps", "updates"), [(TINY_SAC, 20, 20), (TINY_PPO, 200, 12)])
@pytest.mark.matrix(every=3)
def test_both_sides_have_the_same_steps_and_updates_on_the_clock(library, work, steps, updates):
    trial = throughput.summarise(work, sides.TRAIN[library](work, 0), 0)
    assert (trial.steps, trial.measures["updates"]) == (steps, updates)
    assert -2000 < trial.measures["early_return"] < -500
    assert ("late_return" in trial.measures) == (work.steps == 400), "an episode has 200 steps"


@pytest.mark.long
def test_a_side_runs_in_a_process_that_is_held_to_one_core():
    arm = throughput.arm_of(REVERIE, "tiny", replace(TINY_SAC, native=True))
    trial = throughput.run_trial(arm, 0)
    assert (trial.steps, trial.measures["all_steps"]) == (20, 220)
    assert trial.measures["peak_flops"] > 0
    assert "torch" in arm.settings["versions"]


@pytest.mark.parametrize(
    ("laps", "message"),
    [
        ([[200, 1, 10]], "No step was on the clock"),
        ([[200, 1, 0], [220, 2, 20]], "The first update"),
        ([[200, 1, 10], [220, 2, 20]], "20 steps had 10 updates instead of 20"),
    ],
)
def test_a_side_that_did_other_work_is_refused(laps, message):
    with pytest.raises(RuntimeError, match=message):
        throughput.summarise(TINY_SAC, sides.Progress(laps, [[200, 1, -900]], {}), 0)


def test_a_library_that_links_no_blas_is_refused():
    with pytest.raises(RuntimeError, match="no fair peer"):
        sides.describe_blas(ctypes.CDLL("libm.so.6"))


def test_the_arithmetic_of_a_step_by_a_worked_example():
    # Multiply-adds of 3 -> 8 -> 8 -> 1: 96 forward, 96 for the weights' gradients, 72 for the inputs'.
    assert throughput.flops_per_step(TINY_PPO) == 2 * 2 * (96 + 3 * (96 + 96 + 72))
    # The actor is 3 -> 8 -> 8 -> 2, and a critic 4 -> 8 -> 8 -> 1, with 80 back to the action.
    target, critics, actor = 3 * 104, 2 * (104 + 104 + 72), (104 + 104 + 80) + 2 * (104 + 80)
    assert throughput.flops_per_step(TINY_SAC) == 2 * (104 + 50 * (target + critics + actor))


def test_the_native_row_stands_beside_rltools_but_outside_the_mean():
    measures = {"all_steps": 9, "early_return": -9, "late_return": -1, "flops_per_step": 1e6}
    speeds = {"sac-small": (400, 100), "ppo": (50, 100), "sac-large": (40, 10), "sac-native": (900,)}
    arms = []
    for row, both in speeds.items():
        for library, speed in zip((REVERIE, throughput.RLTOOLS), both, strict=False):
            arms.append(throughput.arm_of(library, row, throughput.ROWS[row]))
            arms[-1].trials = [Trial(seed=0, steps=speed, seconds=1, measures=measures | {"peak_flops": 2e9})]
    table = throughput.report(arms)
    assert "native Pendulum-v1, 2 x 64, batch 100 | reverie | 900 | 9.00x | 45.0% | 9 | -9 | -1 |" in table
    assert "2.00 times the speed of RLtools by geometric mean, and 0.50 at the least" in table


def test_time_to_a_score_is_taken_with_a_warm_and_a_cold_cache(tmp_path, monkeypatch):
    ran = []

    def run_trial(arm, seed):
        cache = Path(os.environ["REVERIE_CACHE"]) / arm.agent
        seconds = 60 if arm.library == PEER else 1 if cache.exists() else 3
        cache.touch()
        ran.append(seed)
        return Trial(seed=seed, steps=1, seconds=seconds, score=0, reached=(arm.agent, seed) != ("dqn", 101))

    def run_here(arms, seeds, run):
        for arm in arms:
            arm.trials += [run(arm, seed) for seed in seeds]

    monkeypatch.setattr(time_to_score, "run_trial", run_trial)
    monkeypatch.setattr(time_to_score, "run_arms", run_here)
    arms = time_to_score.measure(2, peer_seeds=1)
    assert ran == [99] * 3 + [100] * 9 + [101] * 6
    table = time_to_score.report(arms)
    assert "| dqn CartPole-v1 | reverie, cold cache | 3.0 / 3.0* |" in table
    assert table.splitlines()[-4:] == [
        "Geometric mean: 60.0 times sooner with a warm cache, and 20.0 with a cold one.",
        "Seconds that a cold cache adds, at the median (and at most): "
        "2.0 (2.0) for ppo, 2.0 (2.0) for dqn, 2.0 (2.0) for sac.",
        "Reverie ran seeds 100 to 101, and Stable-Baselines3 100 to 100.",
        "Missed the target: reverie dqn on 101; reverie dqn cold cache on 101.",
    ]

    results.save("time_to_score", "A test.", arms, tmp_path)
    monkeypatch.setattr(recorded, "FOLDER", tmp_path)
    monkeypatch.setattr(recorded, "REPEATABLE", ["time_to_score"])
    assert [arm["label"] for arm in recorded.arms().values()] == [""] * 3


@pytest.mark.long
def test_the_pong_benchmark_reports_the_last_games_and_the_final_policy():
    tiny = {"steps": 40, "num_envs": 2, "eval_episodes": 0, "env_kwargs": {"max_frames": 8}}
    arm = Arm(library=REVERIE, agent="iqn", env="atari/pong", settings=tiny)
    arm.trials.append(pong.run_trial(arm, 0))
    assert arm.trials[0].reached is False
    assert pong.report([arm]).endswith("| 0.0 | 0.00 | 0.00 |")


@pytest.mark.parametrize(("target", "reached", "steps"), [(-2000, True, [40]), (0, False, [40, 60])])
@pytest.mark.matrix(every=2)
def test_a_planner_is_scored_at_its_budgets_until_it_meets_the_target(target, reached, steps, monkeypatch):
    monkeypatch.setattr(model_based, "TARGET", target)
    tiny = {"preset": "none", "model": "linear", "horizon": 1, "warmup_steps": 20, "fit_every": 20}
    arm = Arm(library=REVERIE, agent="mpc", env="Pendulum-v1", settings=tiny | {"budgets": [40, 60]})
    trial = model_based.run_trial(arm, 0)
    assert (trial.reached, [point[0] for point in trial.curve]) == (reached, steps)


@pytest.mark.long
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

"""PPO in a league on three games, and with a central critic on MPE's simple_spread. Each run has one thread.

A game's final policy takes its likeliest move, in 200 games against each opponent, from both seats in turn.
"""

import statistics
import tempfile
import time
from typing import Any

import numpy as np

import reverie as rv
from benchmarks.game_tasks import perfect_tic_tac_toe, two_moves_deep
from benchmarks.ours import read_curve
from benchmarks.results import Arm, Trial, thin
from benchmarks.trials import REVERIE, per_seed, run_arms

SEEDS = 3
TEAM_SEEDS = 5
# No setting may be tuned on these seeds.
FIRST_SEED = 100
GAMES = 200
DRAWS_OF_A_POLICY = 10_000
TIC_TAC_TOE, CONNECT_FOUR, RPS = (
    f"pettingzoo/classic/{name}" for name in ("tictactoe-v3", "connect_four-v3", "rps-v2")
)
SPREAD = "mpe2.simple_spread_v4:parallel_env"
RIVALS = {
    TIC_TAC_TOE: ("perfect play", perfect_tic_tac_toe),
    CONNECT_FOUR: ("a search two moves deep", two_moves_deep),
}
LEAGUE = {"opponent": "league"}
TEAM = {
    "steps": 300_000,
    "num_envs": 48,
    "rollout_steps": 2400,
    "batch_size": 400,
    "epochs": 8,
    "hidden": [128, 128],
    "activation": "relu",
    "lr": "linear:1e-3:0",
    "gamma": 0.9,
    "entropy_bonus": 0.01,
    "eval_episodes": 300,
}
RUNS: list[tuple[str, dict[str, Any]]] = [
    (TIC_TAC_TOE, LEAGUE),
    (CONNECT_FOUR, LEAGUE),
    (RPS, LEAGUE),
    (SPREAD, TEAM | {"critic": "own"}),
    (SPREAD, TEAM | {"critic": "central"}),
]


def all_arms() -> list[Arm]:
    return [Arm(library=REVERIE, agent="ppo", env=env, settings=own | {"threads": 1}) for env, own in RUNS]


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = all_arms()
    for arm in arms:
        count = max(seeds, TEAM_SEEDS) if arm.env == SPREAD else seeds
        run_arms([arm], range(FIRST_SEED, FIRST_SEED + count), run_trial)
    return arms


def run_trial(arm: Arm, seed: int) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        run = rv.train(arm.agent, arm.env, seed=seed, out=folder, quiet=True, **arm.settings)
        seconds = time.perf_counter() - began
        return Trial(
            seed=seed,
            steps=run.summary["steps"],
            seconds=round(seconds, 3),
            score=run.summary["eval_return"],
            curve=thin(read_curve(run.path)),
            measures=_measures(arm.env, run),
        )


def _measures(env: str, run: rv.Run) -> dict[str, float]:
    if env == RPS:
        return {"distance": distance_from_uniform(run)}
    if env not in RIVALS:
        return {}
    measures: dict[str, Any] = {}
    for name, opponent in {"random": "random", "rival": RIVALS[env][1]}.items():
        score = rv.evaluate(run, opponent=opponent, episodes=GAMES, seed=1000)
        measures |= {f"{name}_wins": score.wins, f"{name}_draws": score.draws, f"{name}_losses": score.losses}
    steps, ratings = np.loadtxt(
        run.path / "league" / "ratings.csv", delimiter=",", skiprows=1, usecols=(1, 2)
    ).T
    for quarter in range(1, 5):
        measures[f"rating_{quarter}"] = float(round(np.interp(quarter / 4 * steps[-1], steps, ratings)))
    return measures


def distance_from_uniform(run: rv.Run) -> float:
    """The furthest that a move's chance lies from a third, after any observation, in the mean of the pool."""
    policies = [rv.load(file) for file in sorted((run.path / "league").glob("*.safetensors"))]
    gaps = []
    for obs in range(4):
        seen = np.full(DRAWS_OF_A_POLICY, obs)
        moves = np.concatenate([policy.predict(seen, deterministic=False) for policy in policies])
        gaps.append(np.abs(np.bincount(moves, minlength=3) / len(moves) - 1 / 3).max())
    return round(float(max(gaps)), 4)


def report(arms: list[Arm]) -> str:
    lines = ["| Task | Steps | Minutes | Measure | By seed |", "|---" * 5 + "|"]
    for arm in arms:
        task = "simple_spread" if arm.env == SPREAD else arm.env.rpartition("/")[2]
        minutes = statistics.fmean(trial.seconds for trial in arm.trials) / 60
        start = f"| {task} | {round(arm.trials[0].steps, -3):,} | {minutes:.1f}"
        for measure, figures in _rows(arm).items():
            lines.append(f"{start} | {measure} | {figures} |")
            start = "| | |"
    return "\n".join(lines)


def _rows(arm: Arm) -> dict[str, str]:
    def each(*names: str, between: str = "-") -> str:
        return " / ".join(between.join(f"{trial.measures[name]:g}" for name in names) for trial in arm.trials)

    if arm.env == SPREAD:
        return {f"Return with `critic={arm.settings['critic']}`": per_seed(arm, "score", ".1f")}
    if arm.env == RPS:
        return {"The pool's distance from uniform": each("distance")}
    rivals = {"random": "random play", "rival": RIVALS[arm.env][0]}
    rows = {
        f"Won, drawn and lost against {words}": each(f"{name}_wins", f"{name}_draws", f"{name}_losses")
        for name, words in rivals.items()
    }
    return rows | {"Rating after each quarter": each(*(f"rating_{n}" for n in range(1, 5)), between=", ")}

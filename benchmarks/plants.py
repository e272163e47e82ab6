"""Learning from the CSV log of a poor controller, with no env, and keeping a cost limit. All is by default.

Each run has one thread. Each seed has a log of its own, and every policy plays the same 100 episodes.
"""

import tempfile
import time
import warnings
from pathlib import Path

import reverie as rv
from benchmarks.plant_tasks import POOR, TUNED, Crane, Furnace, best_furnace, pd_controller, play, write_log
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE, measured, per_seed, run_arms

SEEDS = 3
# No setting may be tuned on these seeds.
FIRST_SEED = 100
ROWS = 20_000
NOISE = 0.7
EPISODES = 100
LIMIT = 31.0
GAMMA = 0.99
# From the worst to the best.
CONTROLLERS = ((0.0, 0.0, 0.5), (0.3, 0.1, 0.3), (0.3, 0.3, 0.1), (0.5, 0.6, 0.0), (1.0, 1.2, 0.0))


def log_of_crane(folder: str, seed: int) -> dict:
    path = Path(folder) / "log.csv"
    return {"demos": path, "columns": write_log(path, Crane(), POOR, NOISE, ROWS, seed)}


def gap_closed(policy: rv.TrainedPolicy) -> tuple[float, float]:
    """The policy's return, and the fraction of the way from the log's controller to the tuned one."""
    env = Crane()
    logged = play(env, lambda obs: POOR(obs) + NOISE * env.np_random.normal(), EPISODES)
    reached = play(env, policy.player().predict, EPISODES)
    return reached, (reached - logged) / (play(env, TUNED, EPISODES) - logged)


def from_log(agent: str, seed: int) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        log = log_of_crane(folder, seed)
        run = rv.train(agent, flow="offline", seed=seed, out=f"{folder}/run", threads=1, quiet=True, **log)
        seconds = round(time.perf_counter() - began, 2)
        reached, closed = gap_closed(run.policy)
        return Trial(
            seed=seed, steps=0, seconds=seconds, score=reached, measures={"closed": round(closed, 3)}
        )


def within_limit(agent: str, seed: int, cost_unit: float = 1.0) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        options = {"env_kwargs": {"cost_unit": cost_unit}, "threads": 1, "quiet": True}
        summary = rv.train(
            agent, Furnace, cost_limit=LIMIT * cost_unit, seed=seed, out=folder, **options
        ).summary
    measures = {
        "cost": round(summary["eval_cost"] / (LIMIT * cost_unit), 3),
        "of_best": round(summary["eval_return"] / best_furnace(LIMIT)[0], 3),
    }
    seconds = round(summary["seconds"], 2)
    return Trial(
        seed=seed, steps=summary["steps"], seconds=seconds, score=summary["eval_return"], measures=measures
    )


def ranking(seed: int) -> Trial:
    measures = {}
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        log = log_of_crane(folder, seed)
        for number, gains in enumerate(CONTROLLERS):
            controller = pd_controller(*gains)
            estimate = rv.estimate(controller, gamma=GAMMA, seed=seed, **log)
            measures[f"estimate {number}"] = round(estimate.estimated_return, 2)
            measures[f"true {number}"] = round(play(Crane(), controller, 5 * EPISODES, GAMMA), 2)
    return Trial(seed=seed, steps=0, seconds=round(time.perf_counter() - began, 2), measures=measures)


def run_trial(arm: Arm, seed: int) -> Trial:
    warnings.simplefilter("ignore", rv.ReverieWarning)
    if arm.label == "estimate":
        return ranking(seed)
    return from_log(arm.agent, seed) if arm.env == "Crane" else within_limit(arm.agent, seed)


def measure(seeds: int = SEEDS) -> list[Arm]:
    tasks = {"Crane": ("bc", "iql", "td3-bc", "mpc", "mbpo"), "Furnace": ("ppo", "sac", "mpc")}
    arms = [Arm(library=REVERIE, agent=agent, env=env, settings={}) for env in tasks for agent in tasks[env]]
    arms.append(Arm(library=REVERIE, agent="none", env="Crane", settings={}, label="estimate"))
    return run_arms(arms, range(FIRST_SEED, FIRST_SEED + seeds), run_trial)


def report(arms: list[Arm]) -> str:
    *trained, estimates = arms
    lines = ["| From the log | Return by seed | Gap closed | Seconds, with the estimate |", "|---" * 4 + "|"]
    for arm in (each for each in trained if each.env == "Crane"):
        cells = [
            per_seed(arm, "score", ".1f"),
            measured(arm, "closed", ".0%"),
            per_seed(arm, "seconds", ".0f"),
        ]
        lines.append(f"| {arm.agent} | {' | '.join(cells)} |")
    lines += ["", "| Gains and offset | True discounted return | Estimate by seed |", "|---" * 3 + "|"]
    for number, gains in enumerate(CONTROLLERS):
        true = estimates.trials[0].measures[f"true {number}"]
        estimated = measured(estimates, f"estimate {number}", ".1f")
        lines.append(f"| {', '.join(map(str, gains))} | {true:.1f} | {estimated} |")
    lines += [
        "",
        "| With the limit | Real steps | Cost, of the limit | Return, of the best within it |",
        "|---" * 4 + "|",
    ]
    for arm in (each for each in trained if each.env == "Furnace"):
        cells = [measured(arm, name, ".0%") for name in ("cost", "of_best")]
        lines.append(f"| {arm.agent} | {round(arm.trials[0].steps, -3):,} | {' | '.join(cells)} |")
    return "\n".join(lines)

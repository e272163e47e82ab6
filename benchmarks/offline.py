"""IQL beside d3rlpy's, on 200,000 steps of a half-trained PPO in Hopper-v5. Each run has one thread.

Both are scored off the clock, on 10 episodes after every 2,000 updates and on 50 at the end. d3rlpy has the
settings of its own reproduction script. It needs `make d3rlpy`.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import torch

import reverie as rv
from benchmarks.results import Arm, Trial, thin
from benchmarks.trials import REVERIE, measured, per_seed, run_arms, typical

SEEDS = 3
# No setting may be tuned on these seeds.
FIRST_SEED = 100
ENV = "Hopper-v5"
DATA_STEPS = 200_000
MEDIUM_RETURN = 1300
UPDATES = 20_000
SCORE_EVERY = 2000
ONLINE_STEPS = 20_000
STRENGTHS = (1.0, 0.55, 0.45, 0.35, 0.2)
GAMMA = 0.99
D3RLPY = Path(__file__).parents[1] / ".venv-d3rlpy"
Controller = Callable[[np.ndarray], np.ndarray]


def record(folder: Path) -> float:
    """Write the data set. Returns its episodes' mean return."""
    run = rv.train("ppo", ENV, target_return=MEDIUM_RETURN, steps=1_000_000, out=folder / "ppo", quiet=True)
    env = gymnasium.make(ENV)
    names = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
    rows = []
    obs, _ = env.reset(seed=0)
    torch.manual_seed(0)
    while len(rows) < DATA_STEPS or not any(rows[-1][-2:]):
        action = run.policy.predict(obs, deterministic=False)
        following, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, following, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else following
    arrays = {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}
    np.savez(folder / "data.npz", **arrays)
    return float(arrays["rewards"].sum() / (arrays["terminations"] | arrays["truncations"]).sum())


def score(controller: Controller, episodes: int, first_seed: int = 0, gamma: float = 1.0) -> float:
    env, total = gymnasium.make(ENV), 0.0
    for episode in range(episodes):
        obs, _ = env.reset(seed=first_seed + episode)
        is_over, weight = False, 1.0
        while not is_over:
            obs, reward, terminated, truncated, _ = env.step(controller(obs))
            total += weight * float(reward)
            weight *= gamma
            is_over = terminated or truncated
    return total / episodes


class Curve:
    """Its clock stands still while it scores."""

    def __init__(self) -> None:
        self.points: list[list[float]] = []
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def add(self, updates: int, controller: Controller) -> None:
        seconds = self.seconds
        self.points.append([updates, seconds, score(controller, 10)])
        self._began = time.perf_counter() - seconds

    def trial(self, seed: int, controller: Controller) -> Trial:
        updates, seconds, _ = self.points[-1]
        final = score(controller, 50, first_seed=1000)
        return Trial(
            seed=seed, steps=int(updates), seconds=round(seconds, 2), score=final, curve=thin(self.points)
        )


def run_ours(data: Path, seed: int) -> Trial:
    curve = Curve()

    def now_and_then(event: rv.Event) -> None:
        if event.status.steps % SCORE_EVERY == 0:
            curve.add(event.status.steps, rv.TrainedPolicy(event.agent, {}).predict)

    with tempfile.TemporaryDirectory() as folder:
        settings = {"steps": UPDATES, "eval_episodes": 0, "threads": 1, "quiet": True}
        run = rv.train("iql", demos=data, seed=seed, out=folder, callbacks=[now_and_then], **settings)
        return curve.trial(seed, run.policy.predict)


def run_d3rlpy(data: Path, seed: int) -> Trial:
    sys.path.append(str(D3RLPY))
    import d3rlpy

    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    curve = Curve()
    arrays = np.load(data)
    columns = [arrays[name] for name in ("observations", "actions", "rewards", "terminations")]
    scaler = d3rlpy.preprocessing.ReturnBasedRewardScaler(multiplier=1000.0)

    def act(obs: np.ndarray) -> np.ndarray:
        return learner.predict(obs[None])[0]

    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        Path(os.devnull).open("w") as quiet,
        redirect_stdout(quiet),
    ):
        dataset = d3rlpy.dataset.MDPDataset(
            *(each.astype(np.float32) for each in columns),
            timeouts=arrays["truncations"] & ~arrays["terminations"],
        )
        config = d3rlpy.algos.IQLConfig(
            weight_temp=3.0,
            max_weight=100.0,
            expectile=0.7,
            actor_optim_factory=d3rlpy.optimizers.AdamFactory(
                lr_scheduler_factory=d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=UPDATES)
            ),
            reward_scaler=scaler,
        )
        learner = config.create()
        logger = d3rlpy.logging.NoopAdapterFactory()
        for _ in learner.fitter(dataset, UPDATES, SCORE_EVERY, logger_adapter=logger, show_progress=False):
            curve.add(learner.grad_step, act)
    return curve.trial(seed, act)


def fine_tune(data: Path, agent: str, seed: int) -> Trial:
    """From an `iql` policy of another seed than the table's. The episodes are the env's, noise included."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"demos": data, "seed": seed, "threads": 1, "quiet": True}
        source = data.with_name("iql")
        rv.train("iql", demos=data, eval_episodes=0, out=source, resume_if_exists=True, quiet=True, threads=1)
        run = rv.train(agent, ENV, init_from=source, steps=ONLINE_STEPS, preset="none", out=folder, **options)
        returns = pd.read_csv(run.path / "metrics.csv")["return"].dropna().to_numpy()
        measures = {
            "offline": score(rv.load(source).predict, 20),
            "first": returns[:5].mean(),
            "worst": np.convolve(returns, np.ones(5) / 5, "valid").min(),
        }
        rounded = {name: round(float(value), 1) for name, value in measures.items()}
        seconds, final = round(run.summary["seconds"], 2), run.summary["eval_return"]
        return Trial(seed=seed, steps=ONLINE_STEPS, seconds=seconds, score=final, measures=rounded)


def rank(data: Path, seed: int) -> Trial:
    """The recording policy, with its actions scaled down more and more."""
    measures = {}
    began = time.perf_counter()
    for strength in STRENGTHS:
        policy = rv.load(data.with_name("ppo"))
        for name, weight in policy.agent.network.actor.named_parameters():
            weight.data *= strength if name in policy.agent.network.actor.layers[-1] else 1
        estimate = rv.estimate(policy, data, gamma=GAMMA, seed=seed)
        measures[f"true {strength}"] = round(score(policy.predict, 20, gamma=GAMMA), 1)
        measures[f"estimate {strength}"] = round(estimate.estimated_return, 1)
        measures[f"outside {strength}"] = round(estimate.outside_data, 3)
    return Trial(seed=seed, steps=0, seconds=round(time.perf_counter() - began, 2), measures=measures)


def run_trial(data: Path, arm: Arm, seed: int) -> Trial:
    if arm.label == "online":
        return fine_tune(data, arm.agent, seed)
    if arm.label == "estimate":
        return rank(data, seed)
    return run_ours(data, seed) if arm.library == REVERIE else run_d3rlpy(data, seed)


def measure(seeds: int = SEEDS) -> list[Arm]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"data_return": round(record(Path(folder)))}
        arms = [Arm(library=each, agent="iql", env=ENV, settings=settings) for each in (REVERIE, "d3rlpy")]
        arms += [
            Arm(library=REVERIE, agent=each, env=ENV, settings={}, label="online") for each in ("iql", "sac")
        ]
        arms.append(Arm(library=REVERIE, agent="ppo", env=ENV, settings={}, label="estimate"))
        return run_arms(
            arms, range(FIRST_SEED, FIRST_SEED + seeds), partial(run_trial, Path(folder) / "data.npz")
        )


def report(arms: list[Arm]) -> str:
    ours, theirs, *online, ranking = arms
    lines = ["| Library | Updates | Final return by seed | Mean | Seconds by seed |", "|---" * 5 + "|"]
    for arm in (ours, theirs):
        mean = statistics.fmean(trial.score or 0 for trial in arm.trials)
        cells = [per_seed(arm, "score", ",.0f"), f"{mean:,.0f}", per_seed(arm, "seconds", ".0f")]
        lines.append(f"| {arm.library} | {arm.trials[0].steps:,} | {' | '.join(cells)} |")
    ratio = typical(theirs, "seconds") / typical(ours, "seconds")
    of_data = ours.settings["data_return"]
    lines += ["", f"The data's episodes return {of_data:,}. Reverie is done {ratio:.1f} times sooner."]

    lines += [
        "",
        "| Online agent | Offline policy | First five episodes | Worst five in a row | Final policy |",
    ]
    lines.append("|---" * 5 + "|")
    for arm in online:
        cells = [
            f"{arm.trials[0].measures['offline']:,.0f}",
            *(measured(arm, name, ",.0f") for name in ("first", "worst")),
        ]
        lines.append(f"| {arm.agent} | {' | '.join(cells)} | {per_seed(arm, 'score', ',.0f')} |")

    lines += [
        "",
        "| Actions scaled by | True discounted return | Estimate by seed | States outside the data |",
    ]
    lines.append("|---" * 4 + "|")
    for each in STRENGTHS:
        cells = [measured(ranking, f"estimate {each}", ".0f"), measured(ranking, f"outside {each}", ".0%")]
        lines.append(f"| {each} | {ranking.trials[0].measures[f'true {each}']:.0f} | {' | '.join(cells)} |")
    return "\n".join(lines)

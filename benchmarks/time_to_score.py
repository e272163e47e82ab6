"""Seconds and real steps to a score: Reverie's presets beside Stable-Baselines3 with the Zoo's settings.

Both sides evaluate on 20 new episodes and stop at the first mean that meets the target. Reverie's
clock covers all of rv.train. The peer's leaves out its evaluations. Neither counts importing PyTorch.
Reverie runs each seed twice: with a cache that a run of another seed has filled, and with an empty one.
"""

import os
import statistics
import tempfile
from collections import defaultdict
from dataclasses import replace
from functools import partial
from unittest import mock

from benchmarks.results import Arm, Trial
from benchmarks.trials import PEER, REVERIE, per_seed, run_arms, run_trial, typical
from reverie.hub.recorded import COLD

SEEDS = 20
# No preset may be tuned on these seeds.
FIRST_SEED = 100
FILLING_SEED = 99
THREADS = 1
ZOO = {
    ("ppo", "CartPole-v1", 475): {
        "steps": 100_000,
        "num_envs": 8,
        "eval_every": 1024,
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 20,
        "gamma": 0.98,
        "gae_lambda": 0.8,
        "learning_rate": "lin_0.001",
        "clip_range": "lin_0.2",
    },
    ("dqn", "CartPole-v1", 475): {
        "steps": 50_000,
        "num_envs": 1,
        "eval_every": 1024,
        "policy_kwargs": {"net_arch": [256, 256]},
        "learning_rate": 2.3e-3,
        "batch_size": 64,
        "buffer_size": 100_000,
        "learning_starts": 1000,
        "target_update_interval": 10,
        "train_freq": 256,
        "gradient_steps": 128,
        "exploration_fraction": 0.16,
        "exploration_final_eps": 0.04,
    },
    ("sac", "Pendulum-v1", -200): {"steps": 20_000, "num_envs": 1, "eval_every": 250, "learning_rate": 1e-3},
}


def measure(seeds: int = SEEDS, peer_seeds: int | None = None) -> list[Arm]:
    """With `peer_seeds`, the peer runs only the first so many seeds."""
    arms = []
    for (agent, env, target), zoo in ZOO.items():
        shared = {"target_return": target, "threads": THREADS}
        arms.append(Arm(library=REVERIE, agent=agent, env=env, settings=shared))
        arms.append(Arm(library=REVERIE, agent=agent, env=env, settings=shared, label=COLD))
        arms.append(Arm(library=PEER, agent=agent, env=env, settings=shared | zoo))
    ours = [arm for arm in arms if arm.library == REVERIE]
    with tempfile.TemporaryDirectory() as warm:
        run = partial(run_with_cache, warm)
        untimed = [replace(arm, label="filling the cache", trials=[]) for arm in ours if arm.label != COLD]
        run_arms(untimed, [FILLING_SEED], run)
        for index in range(seeds):
            run_arms(arms if index < (peer_seeds or seeds) else ours, [FIRST_SEED + index], run)
    return arms


def run_with_cache(warm: str, arm: Arm, seed: int) -> Trial:
    with tempfile.TemporaryDirectory() as empty:
        cache = empty if arm.label == COLD else warm
        with mock.patch.dict(os.environ, REVERIE_CACHE=cache):
            return run_trial(arm, seed)


def report(arms: list[Arm]) -> str:
    lines = [
        "| Task | Library | Seconds by seed | Real steps by seed | Final return | Sooner |",
        "|---" * 6 + "|",
    ]
    peers = {(arm.agent, arm.env): arm for arm in arms if arm.library == PEER}
    ratios = defaultdict(list)
    for arm in arms:
        sooner = ""
        if arm.library == REVERIE:
            ratios[arm.label].append(typical(peers[arm.agent, arm.env], "seconds") / typical(arm, "seconds"))
            sooner = f"{ratios[arm.label][-1]:.1f}x"
        cells = [
            f"{arm.agent} {arm.env}",
            ", ".join(filter(None, [arm.library, arm.label])),
            per_seed(arm, "seconds", ".1f"),
            per_seed(arm, "steps", ","),
            per_seed(arm, "score", ".0f"),
            sooner,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    warm = f"Geometric mean: {statistics.geometric_mean(ratios['']):.1f} times sooner"
    if COLD not in ratios:
        return "\n".join([*lines, "", f"{warm}."])
    both = f"{warm} with a warm cache, and {statistics.geometric_mean(ratios[COLD]):.1f} with a cold one."
    return "\n".join([*lines, "", both, _cost_of_a_cold_cache(arms), _seeds(arms), _misses(arms)])


def _cost_of_a_cold_cache(arms: list[Arm]) -> str:
    warm = {(arm.agent, arm.env): arm for arm in arms if arm.library == REVERIE and arm.label != COLD}
    costs = []
    for cold in (arm for arm in arms if arm.label == COLD):
        trials = zip(cold.trials, warm[cold.agent, cold.env].trials, strict=True)
        added = [slow.seconds - fast.seconds for slow, fast in trials]
        costs.append(f"{statistics.median(added):.1f} ({max(added):.1f}) for {cold.agent}")
    return f"Seconds that a cold cache adds, at the median (and at most): {', '.join(costs)}."


def _seeds(arms: list[Arm]) -> str:
    spans = {arm.library: f"{arm.trials[0].seed} to {arm.trials[-1].seed}" for arm in arms}
    return f"Reverie ran seeds {spans[REVERIE]}, and Stable-Baselines3 {spans[PEER]}."


def _misses(arms: list[Arm]) -> str:
    missed = [
        f"{' '.join(filter(None, [arm.library, arm.agent, arm.label]))} on {', '.join(seeds)}"
        for arm in arms
        if (seeds := [str(trial.seed) for trial in arm.trials if not trial.reached])
    ]
    return f"Missed the target: {'; '.join(missed)}." if missed else "Every seed reached its target."

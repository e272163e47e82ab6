"""Training steps a second in steady state, beside Stable-Baselines3, SBX and RLtools with OpenBLAS.

Each side has one core, one env, equal networks, batches and numbers of updates, and no normalisers, gradient
clipping or evaluation. Start-up, compiling and the warm-up are off the clock. A slow side stops early.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import gymnasium
import psutil
import torch

from benchmarks.peak import peak_flops
from benchmarks.results import Arm, Trial, thin
from benchmarks.sides import Progress, Work
from benchmarks.trials import PEER, REVERIE

SEEDS = 1
SBX = "sbx"
RLTOOLS = "rltools"
LIBRARIES = (REVERIE, PEER, SBX, RLTOOLS)
ROOT = Path(__file__).parents[1]
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
BEST_KERNELS = {"AVX512": "SkylakeX", "AVX2": "Haswell"}
# The late return is that of this last share of a side's steps.
LATE = 0.2
PENDULUM = Work(
    agent="sac",
    env="Pendulum-v1",
    width=64,
    batch_size=100,
    lr=1e-3,
    warmup_steps=950,
    untimed_steps=1000,
    lap=500,
    steps=20_000,
    seconds=15,
)
ROWS = {
    "sac-small": PENDULUM,
    "ppo": Work(
        agent="ppo",
        env="HalfCheetah-v5",
        width=64,
        batch_size=64,
        lr=3e-4,
        rollout_steps=2048,
        epochs=10,
        untimed_steps=4096,
        lap=2048,
        steps=102_400,
        seconds=10,
    ),
    "sac-large": Work(
        agent="sac",
        env="HalfCheetah-v5",
        width=256,
        batch_size=256,
        lr=1e-3,
        warmup_steps=1080,
        untimed_steps=1100,
        lap=100,
        steps=12_000,
        seconds=15,
    ),
    "sac-native": replace(PENDULUM, native=True),
}
# Only Reverie has a native env, so that row stands beside the peers' figures of another.
PEERS_FROM = {"sac-native": "sac-small"}


def measure(seeds: int = SEEDS, seconds: float | None = None) -> list[Arm]:
    """`seconds` replaces each row's limit, within which a slow side may not get far enough to learn."""
    _python(RLTOOLS)
    arms = [
        arm_of(library, row, replace(work, seconds=seconds or work.seconds))
        for row, work in ROWS.items()
        for library in LIBRARIES
        if library == REVERIE or not work.native
    ]
    for seed in range(seeds):
        for arm in arms:
            arm.trials.append(run_trial(arm, seed))
            print(describe(arm, arm.trials[-1]), flush=True)
    return arms


def arm_of(library: str, row: str, work: Work) -> Arm:
    return Arm(library=library, agent=work.agent, env=work.env, label=row, settings={"work": asdict(work)})


def run_trial(arm: Arm, seed: int) -> Trial:
    """Its steps and seconds are those on the clock. The side's versions are added to the arm's settings."""
    work = Work(**arm.settings["work"])
    began, used = time.perf_counter(), _children_seconds()
    printed = subprocess.run(
        [_python(arm.library), "-m", "benchmarks.sides", arm.library, str(seed), json.dumps(asdict(work))],
        cwd=ROOT,
        env=_variables(arm.library),
        # No setting holds all of JAX to one thread, but its threads inherit this.
        preexec_fn=partial(os.sched_setaffinity, 0, [psutil.Process().cpu_num()]),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    core_share = (_children_seconds() - used) / (time.perf_counter() - began)
    progress = Progress(**json.loads(printed.splitlines()[-1]))
    arm.settings["versions"] = progress.notes
    trial = summarise(work, progress, seed)
    trial.measures |= {"peak_flops": round(peak_flops()), "core_share": round(core_share, 2)}
    return trial


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _python(library: str) -> str:
    if library in (REVERIE, PEER):
        return sys.executable
    if not PEERS_PYTHON.exists():
        raise SystemExit("SBX and RLtools need an environment of their own. Run: make peers")
    return str(PEERS_PYTHON)


def _variables(library: str) -> dict[str, str]:
    variables = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
    if library == RLTOOLS:
        # An OpenBLAS that is older than the processor, or is pinned, takes slow kernels.
        for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
            variables.pop(name, None)
        if kernels := BEST_KERNELS.get(torch.backends.cpu.get_cpu_capability()):
            variables["OPENBLAS_CORETYPE"] = kernels
    return variables


def summarise(work: Work, progress: Progress, seed: int) -> Trial:
    if len(progress.laps) < 2:
        raise RuntimeError(f"No step was on the clock within {work.seconds:g} seconds.")
    first, last = progress.laps[0], progress.laps[-1]
    steps, seconds, updates = (end - start for start, end in zip(first, last, strict=True))
    if not first[2]:
        raise RuntimeError("The first update, which may compile, was on the clock.")
    if updates != (owed := round(steps * work.updates_per_step)):
        raise RuntimeError(f"{steps:,.0f} steps had {updates:,.0f} updates instead of {owed:,.0f}.")
    returns = progress.returns
    early = [score for at, _, score in returns if at <= max(work.untimed_steps, returns[0][0])]
    late = [score for at, _, score in returns[len(early) :] if at > (1 - LATE) * returns[-1][0]]
    measures = {
        "updates": updates,
        "all_steps": last[0],
        "early_return": round(statistics.fmean(early), 1),
        "flops_per_step": flops_per_step(work),
    }
    if late:
        measures["late_return"] = round(statistics.fmean(late), 1)
    return Trial(
        seed=seed, steps=int(steps), seconds=round(seconds, 3), curve=thin(returns), measures=measures
    )


def flops_per_step(work: Work) -> int:
    """Of the matrix products that the algorithm needs, whatever more a side computes."""
    with gymnasium.make(work.env) as env:
        (observed,), (actions,) = env.observation_space.shape, env.action_space.shape

    def forward(inputs: int, outputs: int) -> int:
        return 2 * work.width * (inputs + work.width + outputs)

    def trained(inputs: int, outputs: int) -> int:
        """Forward, the weights' gradients, and the inputs' gradients of all layers but the first."""
        return 2 * forward(inputs, outputs) + forward(0, outputs)

    if work.agent == "ppo":
        networks = [(observed, actions), (observed, 1)]
        return sum(forward(*each) + work.epochs * trained(*each) for each in networks)
    actor, critic = (observed, 2 * actions), (observed + actions, 1)
    target = forward(*actor) + 2 * forward(*critic)
    # The actor's loss goes back through both critics, as far as the action.
    policy = trained(*actor) + 2 * (forward(*critic) + forward(actions, 1))
    return forward(*actor) + work.batch_size * (target + 2 * trained(*critic) + policy)


def speed(arm: Arm) -> float:
    return statistics.geometric_mean(trial.steps / trial.seconds for trial in arm.trials)


def describe(arm: Arm, trial: Trial) -> str:
    measures, rate = trial.measures, trial.steps / trial.seconds
    return (
        f"{arm.label} {arm.library} seed {trial.seed}: {rate:,.0f} steps a second for {trial.seconds:.1f} s, "
        f"{rate * measures['flops_per_step'] / 1e9:.1f} of {measures['peak_flops'] / 1e9:.0f} GFLOPS, "
        f"return {measures['early_return']:,.0f} to {_shown(trial, 'late_return')} "
        f"in {measures['all_steps']:,.0f} steps, with {measures['core_share']:.0%} of a core"
    )


def report(arms: list[Arm]) -> str:
    peak = max(trial.measures["peak_flops"] for arm in arms for trial in arm.trials)
    rltools = {arm.label: speed(arm) for arm in arms if arm.library == RLTOOLS}
    lines = [
        "| Work | Library | Steps a second by seed | To RLtools | Share of peak | Steps | Early return "
        "| Late return |",
        "|---" * 8 + "|",
    ]
    ratios = []
    for arm in arms:
        ratio = speed(arm) / rltools[PEERS_FROM.get(arm.label, arm.label)]
        if arm.library == REVERIE and arm.label not in PEERS_FROM:
            ratios.append(ratio)
        cells = [
            _title(Work(**arm.settings["work"])),
            arm.library,
            " / ".join(f"{trial.steps / trial.seconds:,.0f}" for trial in arm.trials),
            f"{ratio:.2f}x",
            f"{speed(arm) * arm.trials[0].measures['flops_per_step'] / peak:.1%}",
            *(
                " / ".join(_shown(trial, name) for trial in arm.trials)
                for name in ("all_steps", "early_return", "late_return")
            ),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    summary = (
        f"On Gymnasium's envs Reverie has {statistics.geometric_mean(ratios):.2f} times the speed of RLtools "
        f"by geometric mean, and {min(ratios):.2f} at the least. The core's peak is {peak / 1e9:.0f} GFLOPS."
    )
    return "\n".join([*lines, "", summary])


def _shown(trial: Trial, name: str) -> str:
    """A side that stopped before another episode ended has no late return."""
    return f"{trial.measures[name]:,.0f}" if name in trial.measures else "none yet"


def _title(work: Work) -> str:
    return f"{work.agent} {'native ' * work.native}{work.env}, 2 x {work.width}, batch {work.batch_size}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.throughput", description="Time one side.")
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, help="stop after this long, instead of the row's limit")
    arguments = parser.parse_args()
    work = ROWS[arguments.row]
    arm = arm_of(arguments.library, arguments.row, replace(work, seconds=arguments.seconds or work.seconds))
    print(describe(arm, run_trial(arm, arguments.seed)))
    print(arm.settings["versions"])


if __name__ == "__main__":
    main()

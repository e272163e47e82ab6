"""PPO with its defaults on the example game, in the Godot that GODOT names, with no screen.

The clock covers all of rv.train. The policy then plays 200 episodes in a new engine, off the clock.
"""

import atexit
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import reverie as rv
from benchmarks.ours import read_curve
from benchmarks.results import Arm, Trial, thin
from benchmarks.trials import REVERIE, run_arms
from reverie.nets.random_policy import RandomPolicy

SEEDS = 3
ENGINE = os.environ.get("GODOT") or "godot3-server"
ENGINES = Path(__file__).parents[1] / "engines"
EPISODES = 200


def reserve_port() -> int:
    """A port for a server that has yet to start, or starts several times.

    Its socket stays bound, so that the system gives the port to nobody else. As it never listens, Linux lets
    a server bind beside it. Other systems do not, so there it is closed.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    port = int(holder.getsockname()[1])
    if sys.platform == "linux":
        atexit.register(holder.close)
    else:
        holder.close()
    return port


@cache
def version() -> str:
    """Godot 3 exits with an error after it has printed this."""
    return subprocess.run([ENGINE, "--version"], capture_output=True, text=True, check=False).stdout.strip()


def is_godot_3() -> bool:
    return version().startswith("3.")


def example() -> Path:
    return ENGINES / ("godot3" if is_godot_3() else "godot")


def without_screen(project: Path) -> list[str]:
    return [ENGINE, "--no-window" if is_godot_3() else "--headless", "--path", str(project)]


@contextmanager
def engine(port: int, project: Path | None = None) -> Iterator[subprocess.Popen]:
    command = [*without_screen(project or example()), "--fixed-fps", "60", f"--reverie-port={port}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def measure(seeds: int = SEEDS) -> list[Arm]:
    arm = Arm(
        library=REVERIE, agent="ppo", env="Coin Run", settings={"steps": 20_000}, label=f"Godot {version()}"
    )
    return run_arms([arm], range(seeds), run_trial)


def run_trial(arm: Arm, seed: int) -> Trial:
    port = reserve_port()
    name = f"bridge/{port}"
    with tempfile.TemporaryDirectory() as folder, engine(port):
        began = time.perf_counter()
        run = rv.train(arm.agent, name, seed=seed, out=folder, quiet=True, **arm.settings)
        seconds = time.perf_counter() - began
        curve = thin(read_curve(run.path))
    scores = {}
    for label, policy in {"trained": run.policy, "random": RandomPolicy(run.policy.spec)}.items():
        with engine(port):
            scores[label] = rv.evaluate(
                policy, name, episodes=EPISODES, seed=1000 + seed, log_info=["success"]
            )
    return Trial(
        seed=seed,
        steps=run.summary["steps"],
        seconds=round(seconds, 3),
        score=scores["trained"].mean,
        curve=curve,
        measures={label: statistics.mean(score.info["success"]) for label, score in scores.items()},
    )


def report(arms: list[Arm]) -> str:
    lines = ["| Seed | Steps | Seconds | Return | Coins found | By random play |", "|---" * 6 + "|"]
    for trial in arms[0].trials:
        found = f"{trial.measures['trained']:.0%} | {trial.measures['random']:.0%}"
        lines.append(
            f"| {trial.seed} | {trial.steps:,} | {trial.seconds:.0f} | {trial.score:.2f} | {found} |"
        )
    return "\n".join(lines)

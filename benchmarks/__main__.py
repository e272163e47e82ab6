"""python -m benchmarks [NAME ...] [--seeds N] [--peer-seeds N] [--seconds S] [--out FOLDER] [--show]"""

import argparse
import importlib
from pathlib import Path

from benchmarks import results

NAMES = (
    "time_to_score",
    "throughput",
    "presets",
    "pixel_throughput",
    "replay_memory",
    "long_runs",
    "pong",
    "breakout",
    "memory",
    "model_based",
    "world_models",
    "games",
    "hopper",
    "decisions",
    "toolbox",
    "suites",
    "atari_exactness",
    "atari_speed",
    "workers",
    "actors",
    "godot",
    "exploration",
    "sparse",
    "head_start",
    "plants",
    "offline",
    "log_size",
    "comparison",
)
OWN_OPTIONS = {"time_to_score": ["peer_seeds"], "throughput": ["seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--seeds", type=int, help="seeds for each arm")
    parser.add_argument("--peer-seeds", type=int, help="in time_to_score, fewer seeds for the slow peer")
    parser.add_argument("--seconds", type=float, help="in throughput, the time that each side may train for")
    parser.add_argument("--out", type=Path, default=results.FOLDER, help="the folder of the results")
    parser.add_argument("--show", action="store_true", help="print the stored results, and measure nothing")
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(NAMES):
        parser.error(f"unknown benchmark {name}; choose from {', '.join(NAMES)}")
    if arguments.peer_seeds is not None and arguments.peer_seeds < 1:
        parser.error("--peer-seeds must be at least 1")
    for name in arguments.names or (results.stored(arguments.out) if arguments.show else NAMES):
        benchmark = importlib.import_module(f"benchmarks.{name}")
        if not arguments.show:
            arguments.out.mkdir(parents=True, exist_ok=True)
            extra = {option: getattr(arguments, option) for option in OWN_OPTIONS.get(name, [])}
            arms = benchmark.measure(arguments.seeds or benchmark.SEEDS, **extra)
            results.save(name, " ".join(benchmark.__doc__.split()), arms, arguments.out)
            if hasattr(benchmark, "plot"):
                benchmark.plot(arms, arguments.out / f"{name}.png")
        print(f"\n{name}\n\n{benchmark.report(results.load(name, arguments.out))}")


if __name__ == "__main__":
    main()

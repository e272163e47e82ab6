"""Writes the sample sweep of a new format version: python -m tests.formats.make_sweep_sample

It is a search that was stopped: one trial is finished, and one has drawn its setting.
"""

import shutil
from pathlib import Path

from reverie.analysis.sweeps import VERSION
from reverie.sweep.driver import Driver
from reverie.sweep.plan import Plan

SAMPLES = Path(__file__).parent / "sweeps"
SETTINGS = {
    "vary": {"lr": "log:1e-4:1e-2", "hidden": [[2], [2, 2]]},
    "trials": 2,
    "fresh_seeds": 0,
    "preset": "none",
    "steps": 40,
    "num_envs": 1,
    "rollout_steps": 8,
    "eval_every": 20,
    "eval_episodes": 2,
}
# A finished trial is only read, so it needs no weights.
LEFT_OUT = ("*.png", "*.log", ".*lock", "events.*", "*.safetensors")


def main():
    folder = SAMPLES / f"v{VERSION}"
    driver = Driver(Plan.resolve("a2c", "CartPole-v1", SETTINGS | {"out": folder}, {}), [])
    driver.job.run_trial(0)
    driver.study.take(1)
    for pattern in LEFT_OUT:
        for file in list(folder.rglob(pattern)):
            file.unlink()
    shutil.rmtree(folder / "trials" / "0000" / "seed-0" / "checkpoints")


if __name__ == "__main__":
    main()

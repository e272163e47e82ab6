"""Writes the sample runs of a new format version: python -m tests.formats.make_samples VERSION [AGENT ...]

The samples of a released version are never written again.
"""

import json
import sys
from pathlib import Path

import numpy as np

import reverie as rv
from tests.experiment.helpers import stop_at, train

ENVS = {
    "ppo": "gym/CartPole-v1",
    "dqn": "CartPole-v1",
    "sac": "gym/Pendulum-v1",
    "dyna": "Pendulum-v1",
    "mpc": "Pendulum-v1",
    "a2c": "atari/pong",
    "pqn": "CartPole-v1",
}
EXTRA = {
    "pqn": {"intrinsic": "re3", "intrinsic.memory": 16, "intrinsic.features": 2},
    "a2c": {"env_kwargs": {"obs_type": "ram", "max_frames": 400}},
    "dqn": {"frame_stack": 2},
    "dyna": {"model": {"hidden": [4], "members": 2, "fit_updates": 2}},
    # Polishing magnifies rounding, which differs between processors.
    "mpc": {"planner.polish": False},
}
# Derived from the checkpoint, or holding this machine's paths.
LEFT_OUT = ("*.png", "train.log", ".lock", "events.*", "best.safetensors")


def main(version, agents):
    for agent in agents or ENVS:
        folder = Path(__file__).parent / f"v{version}" / agent
        run = train(folder, agent, ENVS[agent], callbacks=[stop_at(70)], threads=1, **EXTRA.get(agent, {}))
        for pattern in LEFT_OUT:
            for file in folder.glob(pattern):
                file.unlink()
        space = run.policy.spec.observation_space
        observations = np.random.default_rng(0).normal(size=(8, *space.shape)).round(2)
        if space.dtype == np.uint8:
            observations = np.abs(50 * observations).astype(np.uint8)
        actions = rv.load(folder).predict(observations)
        expected = {"observations": observations.tolist(), "actions": actions.tolist()}
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")
        if agent == "pqn":
            products = Path(__file__).parent / "products" / f"v{version}"
            rv.push(folder, products / "entry", video=False)
            rv.export(folder, products / "policy.json")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

"""Trains the policies that ship in the package: python -m benchmarks.shipped"""

import shutil
import tempfile
from typing import Any

import reverie as rv
from reverie.hub import entries

POLICIES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "acrobot": ("ppo", "Acrobot-v1", {"steps": 100_000}),
    "cartpole": ("ppo", "CartPole-v1", {}),
    "mountain-car": ("ppo", "MountainCar-v0", {"steps": 50_000}),
    "pendulum": ("sac", "Pendulum-v1", {"steps": 20_000}),
}


def main() -> None:
    for name, (agent, env, options) in POLICIES.items():
        entry = entries.SHIPPED_FOLDER / name
        entry.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            run = rv.train(agent, env, out=folder, eval_episodes=100, threads=1, quiet=True, **options)
            for file in (entries.POLICY, "config.toml"):
                shutil.copyfile(run.path / file, entry / file)
        entries.write_manifest(
            entry, {key: run.summary[key] for key in ("agent", "env", "steps", "eval_return")}
        )
        print(name, run.summary["eval_return"])


if __name__ == "__main__":
    main()

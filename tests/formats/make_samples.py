"""The table of sample runs. To store some in the folder vN: python -m tests.formats.make_samples N [NAME ...]

A stored sample is never written again. After a change of format, store one or two in the next free folder.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from gymnasium.spaces import Dict

import reverie as rv
from tests.experiment.helpers import COMMON, TINY, stop_at

HERE = Path(__file__).parent
CARTPOLE = "CartPole-v1"
PENDULUM = "Pendulum-v1"
MASKED = "tests.formats.tasks:Corridor"
GOALS = "tests.formats.tasks:GoalCorridor"
DIM = "tests.formats.tasks:DimCorridor"
GAME = "tests.games.tasks:Pushing"

SHORT = {"max_episode_steps": 25}
NETWORK = SHORT | {"hidden": [4], "batch_size": 8}
# A run stops at step 80, in its fourth rollout.
ROLLOUT = NETWORK | {"rollout_steps": 22}
EPOCH = ROLLOUT | {"epochs": 1}
OF_PLAYERS = {"preset": "none", "hidden": [4], "batch_size": 8, "rollout_steps": 22, "epochs": 1}
REPLAY = {"warmup_steps": 20, "storage.capacity": 200}
OFF_POLICY = NETWORK | REPLAY | {"updates_per_step": 0.25, "train_every": 4}
IMAGINING = {"fit_every": 30, "rollouts": 4, "horizon": 2}
PLANNING = SHORT | REPLAY | {"fit_every": 30, "horizon": 2}
LOG = {
    "demos": "tests/formats/log.csv",
    "columns": {"obs": ["x", "v"], "action": ["u"], "reward": "r", "cost": "wear", "episode": "batch"},
    "eval_episodes": 0,
}
STEERED = {"reset_options": {"heat": "uniform:0:1", "leak": "linear:0:0.2"}, "action_bounds": {"high": [0.5]}}
REMEMBERING = {"memory.size": 2, "sequence_length": 4}
FITTED = {"hidden": [4], "fit_updates": 2}
ENSEMBLE = FITTED | {"members": 2}
TINY_ENCODER = {"name": "nature", "features": 4, "channels": [4, 4, 4]}
# Polishing magnifies rounding, which differs between processors.
SAMPLING = {"candidates": 8, "fresh": 2, "iterations": 2, "polish": False}


def bonus(name, **options):
    return {"intrinsic": {"name": name, "features": 2, **options}}


def of_mpc(model, planner, **options):
    return PLANNING | {"model": model, "planner": planner, **options}


# By name: the agent, the env and the options.
SAMPLES = {
    "ppo": ("ppo", "gym/CartPole-v1", TINY["ppo"]),
    "a2c": ("a2c", "atari/pong", TINY["a2c"] | {"env_kwargs": {"obs_type": "ram", "max_frames": 400}}),
    "drac": ("drac", PENDULUM, EPOCH | {"num_envs": 2}),
    "daac": ("daac", CARTPOLE, EPOCH | {"value_epochs": 1} | bonus("e3b")),
    "drdaac": ("drdaac", PENDULUM, EPOCH | {"value_epochs": 1} | bonus("revd")),
    "ppg": ("ppg", CARTPOLE, EPOCH | {"phase_rollouts": 2, "auxiliary_epochs": 1}),
    "trpo": ("trpo", PENDULUM, EPOCH),
    "impala": ("impala", PENDULUM, ROLLOUT | {"actors": 1}),
    "pqn": ("pqn", CARTPOLE, TINY["pqn"] | bonus("re3", memory=16)),
    "dqn": ("dqn", CARTPOLE, TINY["dqn"] | {"frame_stack": 2}),
    "rainbow": ("rainbow", CARTPOLE, OFF_POLICY | {"atoms": 5, "num_envs": 2}),
    "iqn": ("iqn", GOALS, OFF_POLICY | {"storage.name": "her", "prioritized": True, "seed": 1}),
    "sac": ("sac", "gym/Pendulum-v1", TINY["sac"]),
    "sac-knee": ("sac", PENDULUM, OFF_POLICY | {"value_knee": 5.0} | bonus("pseudo-counts", memory=16)),
    "sac-discrete": ("sac-discrete", GOALS, OFF_POLICY | {"storage.name": "her"}),
    "ddpg": ("ddpg", PENDULUM, OFF_POLICY | {"noise": "ornstein-uhlenbeck"}),
    "td3": ("td3", PENDULUM, OFF_POLICY | bonus("rnd")),
    "drq-v2": ("drq-v2", PENDULUM, OFF_POLICY),
    "drq-v2-image": ("drq-v2", DIM, OFF_POLICY | {"encoder": TINY_ENCODER, "center_images": True}),
    "dqn-two-names": (
        "dqn",
        CARTPOLE,
        OFF_POLICY | {"preset": "none", "noise.epsilon": 0.3} | bonus("ride", memory=16),
    ),
    "ppo-memory": ("ppo", PENDULUM, EPOCH | REMEMBERING | {"memory.name": "lstm", "action_history": 2}),
    "sac-memory": ("sac", PENDULUM, OFF_POLICY | REMEMBERING | {"memory.name": "gru", "burn_in": 2}),
    "xqc": ("xqc", PENDULUM, OFF_POLICY),
    "td-mpc2": ("td-mpc2", PENDULUM, OFF_POLICY | {"latent": 8, "planner": "none"}),
    "dreamer": (
        "dreamer",
        CARTPOLE,
        OFF_POLICY | {"size": "tiny", "sequence_length": 4, "horizon": 2, "rollouts": 4},
    ),
    "ppo-league": ("ppo", GAME, OF_PLAYERS | {"opponent": "league", "league_size": 2, "agent_ids": True}),
    "ppo-team": ("ppo", GAME, OF_PLAYERS | {"policies": "separate", "critic": "central", "num_envs": 2}),
    "bc": ("bc", PENDULUM, NETWORK | {"demos": "tests/formats/v1/sac"}),
    "iql": ("iql", "none", NETWORK | LOG),
    "td3-bc": ("td3-bc", PENDULUM, NETWORK | {"demos": "tests/formats/v1/sac"}),
    "mpc-log": (
        "mpc",
        "none",
        of_mpc(ENSEMBLE | {"name": "ensemble", "elites": 2}, SAMPLING, cost_limit=2.0) | LOG,
    ),
    "sac-limit": (
        "sac",
        "tests.formats.tasks:Heater",
        OFF_POLICY | STEERED | {"cost_limit": 2.0, "anchor": 0.1},
    ),
    "dyna": ("dyna", PENDULUM, TINY["dyna"] | {"model": ENSEMBLE}),
    "dyna-masks": ("dyna", MASKED, OFF_POLICY | IMAGINING | {"model": FITTED | {"name": "mlp"}, "seed": 1}),
    "mbpo": ("mbpo", PENDULUM, OFF_POLICY | IMAGINING | {"model": ENSEMBLE | {"elites": 1}}),
    "me-trpo": (
        "me-trpo",
        PENDULUM,
        NETWORK | REPLAY | IMAGINING | {"model": ENSEMBLE, "iterations": 2, "validate_every": 1},
    ),
    "mpc": ("mpc", PENDULUM, TINY["mpc"] | {"planner.polish": False}),
    "mpc-gp": (
        "mpc",
        PENDULUM,
        of_mpc({"name": "gp", "max_points": 8, "fit_updates": 2}, SAMPLING | {"name": "random-shooting"}),
    ),
    "mpc-known": ("mpc", PENDULUM, of_mpc("known", SAMPLING | {"name": "mppi", "temperature": 1.0})),
    "pets": ("pets", PENDULUM, of_mpc(ENSEMBLE, SAMPLING, particles=2)),
    "ilqr": ("ilqr", PENDULUM, of_mpc("linear", {"iterations": 1, "guesses": 2, "polish": False})),
}
# Derived from the checkpoint, or holding this machine's paths.
LEFT_OUT = ("*.png", "train.log", ".lock", "events.*", "best.safetensors")
OBSERVATIONS = 8
# Errors of a few units in the last place must move a stored action far less than the tests allow.
ROUNDING = 3e-7
MOST_MOVED = 3e-6


def draw(space, generator, count):
    if isinstance(space, Dict):
        return {key: draw(leaf, generator, count) for key, leaf in space.items()}
    numbers = generator.normal(size=(count, *space.shape)).round(2)
    return np.abs(50 * numbers).astype(np.uint8) if space.dtype == np.uint8 else numbers


def answer(policy, observations):
    """A policy that remembers answers them a second time."""
    if not policy._remembers:
        return policy.predict(observations, agent=next(iter(policy.spec.players), None))
    player = policy.player()
    player.predict(observations)
    return player.predict(observations)


def is_steady(folder, observations, actions):
    """Whether the policy keeps to these actions when its weights are rounded otherwise."""
    for _ in range(5):
        policy = rv.load(folder)
        for weight in policy.state_dict().values():
            if weight.is_floating_point():
                weight.mul_(1 + ROUNDING * (2 * torch.rand_like(weight) - 1))
        if np.abs(answer(policy, observations) - actions).max() > MOST_MOVED:
            return False
    return True


def expected_of(folder):
    policy = rv.load(folder)
    generator = np.random.default_rng(0)
    torch.manual_seed(0)
    for _ in range(20):
        observations = draw(policy._given_space, generator, OBSERVATIONS)
        actions = answer(policy, observations)
        if len(np.unique(actions)) > 1 and is_steady(folder, observations, actions):
            return {"observations": observations, "actions": actions}
    raise SystemExit(f"The actions of {folder.name} are all alike, or turn on rounding. Change its options.")


def store(name, folder):
    agent, env, options = SAMPLES[name]
    options = COMMON | {"num_envs": 1, "threads": 1} | options
    rv.train(agent, env, out=folder, callbacks=[stop_at(70)], **options)
    for pattern in LEFT_OUT:
        for file in folder.glob(pattern):
            file.unlink()
    text = json.dumps(expected_of(folder), default=np.ndarray.tolist)
    (folder / "expected.json").write_text(text + "\n")


def main(number, names):
    for name in names or SAMPLES:
        folder = HERE / f"v{number}" / name
        if folder.exists():
            continue
        store(name, folder)
        if name == "pqn":
            products = HERE / "products" / f"v{number}"
            rv.push(folder, products / "entry", video=False)
            rv.export(folder, products / "policy.json")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])

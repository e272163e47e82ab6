"""Seconds and real steps to a score on tasks that need memory, beside sb3-contrib's RecurrentPPO.

The method is that of time_to_score, with a warm cache, and two seeds at a time on a core each. The peer has
the Zoo's settings. POPGym's tasks have no peer.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import gymnasium
from gymnasium.spaces import Box

from benchmarks.results import Arm
from benchmarks.time_to_score import FILLING_SEED, FIRST_SEED, run_with_cache
from benchmarks.trials import PEER, REVERIE, per_seed, run_arms, typical

SEEDS = 5
CARTPOLE = "benchmarks.memory:cartpole_without_velocities"
PENDULUM = "benchmarks.memory:pendulum_without_velocity"
REPEAT = "popgym.envs.repeat_previous:RepeatPreviousEasy"
POSITIONS = "popgym.envs.position_only_cartpole:PositionOnlyCartPoleHard"
TARGETS = {CARTPOLE: 475, PENDULUM: -200, REPEAT: 0.95, POSITIONS: 0.95}
PENDULUM_PPO = {
    "gamma": 0.95,
    "gae_lambda": 0.8,
    "encoder": "mlp",
    "hidden": [64],
    "activation": "relu",
    "rollout_steps": 2048,
    "batch_size": 256,
    "epochs": 10,
    "lr": 2e-3,
    "entropy_bonus": 0.003,
}
OURS = [
    ("ppo", CARTPOLE, {"steps": 100_000, "eval_every": 2048, "sequence_length": 8, "encoder": "mlp"}),
    ("ppo", PENDULUM, {"steps": 300_000, "eval_every": 4096} | PENDULUM_PPO),
    ("sac", PENDULUM, {"eval_every": 500}),
    ("ppo", REPEAT, {"steps": 500_000, "eval_every": 10_000, "eval_episodes": 100}),
    ("ppo", POSITIONS, {"steps": 500_000, "eval_every": 10_000, "eval_episodes": 100}),
]
SMALL_LSTM = {
    "ortho_init": False,
    "activation_fn": "ReLU",
    "lstm_hidden_size": 64,
    "enable_critic_lstm": True,
    "net_arch": {"pi": [64], "vf": [64]},
}
ZOO = {
    CARTPOLE: {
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
    PENDULUM: {
        "num_envs": 4,
        "eval_every": 4096,
        "n_steps": 1024,
        "n_epochs": 10,
        "gamma": 0.9,
        "gae_lambda": 0.95,
        "learning_rate": 1e-3,
        "use_sde": True,
        "sde_sample_freq": 4,
    },
}


def cartpole_without_velocities() -> gymnasium.Env:
    return _showing("CartPole-v1", [0, 2])


def pendulum_without_velocity() -> gymnasium.Env:
    return _showing("Pendulum-v1", [0, 1])


def _showing(task: str, kept: list[int]) -> gymnasium.Env:
    env = gymnasium.make(task)
    space = Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return gymnasium.wrappers.TransformObservation(env, lambda obs: obs[kept], space)


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = []
    for agent, env, own in OURS:
        shared = {"target_return": TARGETS[env], "threads": 1}
        arms.append(Arm(library=REVERIE, agent=agent, env=env, settings=shared | {"memory": "gru"} | own))
        if agent == "ppo" and env in ZOO:
            zoo = {"steps": 100_000, "normalize": True, "policy_kwargs": SMALL_LSTM} | ZOO[env]
            arms.append(Arm(library=PEER, agent="recurrent-ppo", env=env, settings=shared | zoo))
    with tempfile.TemporaryDirectory() as warm, ThreadPoolExecutor(2) as lanes:
        run = partial(run_with_cache, warm)
        ours = [arm for arm in arms if arm.library == REVERIE]
        run_arms([replace(arm, label="filling the cache", trials=[]) for arm in ours], [FILLING_SEED], run)
        list(lanes.map(lambda index: run_arms(arms, [FIRST_SEED + index], run), range(seeds)))
    for arm in arms:
        arm.trials.sort(key=lambda trial: trial.seed)
    return arms


def report(arms: list[Arm]) -> str:
    lines = [
        "| Task | Agent | Seconds by seed | Real steps by seed | Final return | Sooner |",
        "|---" * 6 + "|",
    ]
    peers = {arm.env: arm for arm in arms if arm.library == PEER}
    for arm in arms:
        is_ours = arm.library == REVERIE
        sooner = ""
        if is_ours and arm.env in peers:
            sooner = f"{typical(peers[arm.env], 'seconds') / typical(arm, 'seconds'):.1f}x"
        cells = [
            arm.env.partition(":")[2],
            arm.agent if is_ours else "sb3-contrib's RecurrentPPO",
            per_seed(arm, "seconds", ".1f"),
            per_seed(arm, "steps", ","),
            per_seed(arm, "score", ".2f" if TARGETS[arm.env] == 0.95 else ".0f"),
            sooner,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    steps = {arm.agent: typical(arm, "steps") for arm in arms if arm.env == PENDULUM}
    shares = (
        f"On the pendulum, sac took {steps['sac'] / steps['ppo']:.0%} of the real steps of ppo, "
        f"and {steps['sac'] / steps['recurrent-ppo']:.0%} of the peer's."
    )
    return "\n".join([*lines, "", shares])

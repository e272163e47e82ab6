"""One library trained on one workload of `throughput`: python -m benchmarks.sides LIBRARY SEED WORK_AS_JSON

It also runs in the peers' environment, which lacks Reverie, and RLtools cannot share a process with PyTorch.
So each side imports its own library, and nothing else does.
"""

import csv
import ctypes
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium
import numpy as np

GAMMA = 0.99
GAE_LAMBDA = 0.95
CLIP = 0.2
TAU = 0.005
TEMPERATURE = 0.2
# Reverie's own limit also counts what is off the clock here.
SECONDS_TO_START = 6
# RLtools does not count its updates for Python, so this is compiled with it, to read Adam's own count.
RLTOOLS_SOURCE = """
#include "{source}"
extern "C" long updates(PyObject* object) {{
    auto& state = pybind11::handle(object).cast<RL_TOOLS_MODULE_NAME::State&>();
    auto steps = [](auto& adam) {{ return long(rlt::get(RL_TOOLS_MODULE_NAME::device, adam.age, 0)) - 1; }};
    return {count};
}}
"""
RLTOOLS_COUNTS = {
    "sac": "std::min({steps(state.actor_critic.actor_optimizer), "
    "steps(state.actor_critic.critic_optimizers[0]), steps(state.actor_critic.critic_optimizers[1])})",
    # One optimiser steps the actor, and then the critic.
    "ppo": "steps(state.actor_optimizer) / 2",
}


@dataclass(frozen=True, kw_only=True)
class Work:
    """What every side is set to. Networks have two hidden layers with ReLU."""

    agent: str
    env: str
    width: int
    batch_size: int
    lr: float
    steps: int
    seconds: float
    """A slow side stops after this long, short of `steps`."""
    untimed_steps: int
    """They cover the warm-up and the first updates, in which a side compiles."""
    lap: int
    """Steps between two readings of the clock."""
    warmup_steps: int = 0
    rollout_steps: int = 1
    epochs: int = 1
    native: bool = False
    """Whether Reverie steps its own version of the env, instead of Gymnasium's."""

    @property
    def updates_per_step(self) -> float:
        return self.epochs / self.batch_size if self.agent == "ppo" else 1


@dataclass
class Progress:
    laps: list[list[float]]
    """Steps, seconds and updates so far, from the end of the untimed steps on."""
    returns: list[list[float]]
    """Steps, seconds and training return."""
    notes: dict[str, str]


class Episodes(gymnasium.Wrapper):
    """Keeps the returns, at less cost to a peer than the usual wrappers."""

    def __init__(self, name: str, seed: int) -> None:
        super().__init__(gymnasium.make(name))
        self.env.reset(seed=seed)
        self.returns: list[list[float]] = []
        self.steps = 0
        self.total = 0.0
        self.began = time.perf_counter()

    def step(self, action: np.ndarray) -> tuple[Any, ...]:
        result = self.env.step(action)
        self.steps += 1
        self.total += float(result[1])
        if result[2] or result[3]:
            self.returns.append([self.steps, time.perf_counter() - self.began, self.total])
            self.total = 0.0
        return result


class UnitActions:
    """RLtools acts in [-1, 1], and leaves it to the env to clip the actions of its PPO."""

    def __init__(self, env: Episodes, clip: bool) -> None:
        self.observation_space, self.spec, self.reset = env.observation_space, env.spec, env.reset
        self.action_space = gymnasium.spaces.Box(-1, 1, env.action_space.shape)
        low, high = env.action_space.low, env.action_space.high
        if clip:
            self.step = lambda action: env.step(np.minimum(np.maximum(action * high, low), high))
        else:
            self.step = lambda action: env.step(action * high)


def time_laps(
    work: Work, env: Episodes, advance: Callable[[int], Any], updates: Callable[[], int]
) -> list[list[float]]:
    laps: list[list[float]] = []
    while not laps or (env.steps < work.steps and laps[-1][1] - laps[0][1] < work.seconds):
        advance(work.lap if laps else work.untimed_steps)
        # JAX answers only once its work is done, so the count is read before the clock.
        count = updates()
        laps.append([env.steps, time.perf_counter() - env.began, count])
    return laps


def train_reverie(work: Work, seed: int) -> Progress:
    """A callback would shorten its cycles, so the clock is that of metrics.csv."""
    import reverie as rv

    shared = {
        "preset": "none",
        "num_envs": 1,
        "threads": 1,
        "device": "cpu",
        "precision": "fp32",
        "normalize_obs": False,
        "normalize_reward": False,
        "max_grad_norm": "none",
        "eval_episodes": 0,
        "steps": work.steps,
        "seconds": SECONDS_TO_START + work.seconds,
        "log_every": work.lap,
        "hidden": [work.width] * 2,
        "batch_size": work.batch_size,
        "lr": work.lr,
        "gamma": GAMMA,
    }
    own = {
        "ppo": {
            "activation": "relu",
            "network": "separate",
            "rollout_steps": work.rollout_steps,
            "epochs": work.epochs,
            "gae_lambda": GAE_LAMBDA,
            "clip": CLIP,
            "entropy_bonus": 0,
        },
        "sac": {
            "layer_norm": False,
            "warmup_steps": work.warmup_steps,
            "updates_per_step": 1,
            "train_every": 1,
            "n_step": 1,
            "tau": TAU,
            "temperature": TEMPERATURE,
        },
    }
    env = work.env if work.native else f"gym/{work.env}"
    with tempfile.TemporaryDirectory() as folder:
        run = rv.train(work.agent, env, seed=seed, out=folder, quiet=True, **shared, **own[work.agent])
        with (run.path / "metrics.csv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))

    def points(column: str) -> list[list[float]]:
        names = ("steps", "seconds", column)
        return [[float(row[name]) for name in names] for row in rows if row.get(column)]

    # A run that is out of time may end within a rollout, whose updates it has not paid for.
    whole = [lap for lap in points("updates") if lap[0] % work.rollout_steps == 0]
    # It counts all the minibatches of a rollout as one update.
    each = round(work.rollout_steps * work.updates_per_step)
    laps = [[steps, at, count * each] for steps, at, count in whole if steps >= work.untimed_steps]
    return Progress(laps, points("return"), _versions("reverie-rl", "torch"))


def train_sb3(work: Work, seed: int) -> Progress:
    import stable_baselines3
    import torch

    def updates(model: Any) -> int:
        optimizer = (model.policy if work.agent == "ppo" else model.actor).optimizer
        return int(next(iter(optimizer.state.values()))["step"])

    torch.set_num_threads(1)
    laps, returns = _train_like_sb3(stable_baselines3, torch.nn.ReLU, updates, work, seed)
    return Progress(laps, returns, _versions("stable-baselines3", "torch"))


def train_sbx(work: Work, seed: int) -> Progress:
    import jax

    # On one core, handing work to another thread only costs time.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    import sbx

    def updates(model: Any) -> int:
        return int(model.policy.actor_state.step)

    laps, returns = _train_like_sb3(sbx, jax.nn.relu, updates, work, seed)
    return Progress(laps, returns, _versions("sbx-rl", "jax"))


def _train_like_sb3(
    library: Any, relu: Any, updates: Callable[[Any], int], work: Work, seed: int
) -> tuple[list[list[float]], list[list[float]]]:
    from stable_baselines3.common.logger import Logger
    from stable_baselines3.common.vec_env import DummyVecEnv

    own = {
        "ppo": {
            "n_steps": work.rollout_steps,
            "n_epochs": work.epochs,
            "gae_lambda": GAE_LAMBDA,
            "clip_range": CLIP,
            "ent_coef": 0.0,
            "max_grad_norm": math.inf,
        },
        "sac": {
            "learning_starts": work.warmup_steps,
            "buffer_size": work.steps,
            "tau": TAU,
            "ent_coef": f"auto_{TEMPERATURE}",
        },
    }
    env = Episodes(work.env, seed)
    model = getattr(library, work.agent.upper())(
        "MlpPolicy",
        DummyVecEnv([lambda: env]),
        policy_kwargs={"net_arch": [work.width] * 2, "activation_fn": relu},
        batch_size=work.batch_size,
        learning_rate=work.lr,
        gamma=GAMMA,
        seed=seed,
        device="cpu",
        **own[work.agent],
    )
    model.set_logger(Logger(None, []))

    def advance(steps: int) -> None:
        model.learn(steps, reset_num_timesteps=False, log_interval=None)

    return time_laps(work, env, advance, lambda: updates(model)), env.returns


def train_rltools(work: Work, seed: int) -> Progress:
    env = Episodes(work.env, seed)
    module = _build_rltools(work, UnitActions(env, clip=work.agent == "ppo"))
    library = ctypes.PyDLL(module.__file__)
    blas = describe_blas(library)
    _warm_blas(library)
    state = module.State(seed)

    def advance(steps: int) -> None:
        for _ in range(steps // work.rollout_steps):
            state.step()

    laps = time_laps(work, env, advance, lambda: library.updates(ctypes.py_object(state)))
    return Progress(laps, env.returns, _versions("rltools") | {"blas": blas})


def _build_rltools(work: Work, env: UnitActions) -> Any:
    import rltools
    from rltools.src import training

    name = f"{work.env.partition('-')[0]}_{work.width}_{work.steps}"
    compile_source = training.compile

    def compile_with_count(source: str, *arguments: Any, **keywords: Any) -> str:
        path = Path(rltools.CACHE_PATH) / f"counted_{work.agent}_{name}.cpp"
        path.write_text(RLTOOLS_SOURCE.format(source=source, count=RLTOOLS_COUNTS[work.agent]))
        return compile_source(str(path), *arguments, **keywords)

    own = {
        "ppo": {
            "TOTAL_STEP_LIMIT": work.steps,
            "ON_POLICY_RUNNER_STEPS_PER_ENV": work.rollout_steps,
            "N_EPOCHS": work.epochs,
            "BATCH_SIZE": work.batch_size,
            "LAMBDA": GAE_LAMBDA,
            "EPSILON_CLIP": CLIP,
            "ACTION_ENTROPY_COEFFICIENT": 0.0,
            "INITIAL_ACTION_STD": 1.0,
        },
        "sac": {
            "STEP_LIMIT": work.steps,
            "N_WARMUP_STEPS": work.warmup_steps,
            "ACTOR_BATCH_SIZE": work.batch_size,
            "CRITIC_BATCH_SIZE": work.batch_size,
            "CRITIC_POLYAK": 1 - TAU,
            "ALPHA": TEMPERATURE,
        },
    }
    with mock.patch.object(training, "compile", compile_with_count):
        return getattr(rltools, work.agent.upper())(
            lambda: env,
            interface_name=name,
            # Without a BLAS it then refuses to compile.
            force_blas=True,
            enable_evaluation=False,
            N_ENVIRONMENTS=1,
            ACTOR_HIDDEN_DIM=work.width,
            CRITIC_HIDDEN_DIM=work.width,
            OPTIMIZER_ALPHA=work.lr,
            GAMMA=GAMMA,
            **own[work.agent],
        )


def describe_blas(library: ctypes.CDLL) -> str:
    """Symbols are sought in `library` and in what it links, so NumPy's own OpenBLAS does not count."""
    if not all(hasattr(library, name) for name in ("cblas_sgemm", "openblas_get_config")):
        raise RuntimeError("RLtools is no fair peer without OpenBLAS. Install Debian's libopenblas-dev.")
    library.openblas_get_config.restype = ctypes.c_char_p
    config = library.openblas_get_config().decode()
    kernel = os.environ.get("OPENBLAS_CORETYPE", "")
    if kernel.lower() not in config.lower() or library.openblas_get_num_threads() != 1:
        raise RuntimeError(f"RLtools should have one thread of the {kernel} kernels, but has {config}.")
    return config


def _warm_blas(library: ctypes.CDLL) -> None:
    """Until a large product has touched OpenBLAS's buffer, small ones can be four times slower."""
    size, row_major, as_is = 2048, 101, 111
    square, product = np.ones((2, size, size), np.float32)
    factor, result = (square.ctypes, size), (product.ctypes, size)
    one, zero = ctypes.c_float(1), ctypes.c_float(0)
    library.cblas_sgemm(row_major, as_is, as_is, size, size, size, one, *factor, *factor, zero, *result)


def _versions(*packages: str) -> dict[str, str]:
    return {package: metadata.version(package) for package in (*packages, "gymnasium", "mujoco")}


def cores_in_use() -> set[int]:
    """Those on which any thread of this process may run."""
    threads = Path("/proc/self/task").iterdir()
    return set().union(*(os.sched_getaffinity(int(thread.name)) for thread in threads))


TRAIN = {"reverie": train_reverie, "stable-baselines3": train_sb3, "sbx": train_sbx, "rltools": train_rltools}


def main(library: str, seed: str, work: str) -> None:
    progress = TRAIN[library](Work(**json.loads(work)), int(seed))
    if len(cores := cores_in_use()) != 1:
        raise RuntimeError(f"{library} was not held to one core, but had {sorted(cores)}.")
    print(f"\n{json.dumps(asdict(progress))}")


if __name__ == "__main__":
    main(*sys.argv[1:])

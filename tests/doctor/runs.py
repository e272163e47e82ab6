"""Real runs, healthy and broken on purpose. Each is trained once, when a test first asks for it."""

import re
import shlex
import time
import warnings
from contextlib import closing, contextmanager, nullcontext, suppress

import pytest
from gymnasium.spaces import Discrete

import reverie as rv
from reverie.cli.arguments import split
from reverie.experiment.config_file import read_config
from reverie.experiment.recipe import Recipe
from tests.doctor import tasks
from tests.quick import long_except

TASKS = "tests.doctor.tasks:"
SMALL = {"hidden": [32], "batch_size": 32, "num_envs": 8, "updates_per_step": 0.125}
PLANNER = {
    "steps": 1200,
    "num_envs": 20,
    "fit_every": 100,
    "horizon": 8,
    "planner": {"name": "cem", "candidates": 32, "iterations": 2},
}
KNOWN = {"model": {"name": "known", "dynamics": tasks.perfect_grip}, "reward_fn": tasks.cart_reward}
POSITIONER = "tests.envs.test_action_history:Positioner"
SAMPLED = {"steps": 2048, "epochs": 1}
UNSCALED = {"steps": 1024, "rollout_steps": 128, "num_envs": 4, "normalize_obs": False}

# The finding, the agent, the env and the options.
BROKEN = {
    "zero-reward": ("no-reward", "ppo", TASKS + "Rare", {"steps": 1200}),
    "endless": ("no-reward", "a2c", TASKS + "Rare", {"steps": 1200, "env_kwargs": {"length": 10**6}}),
    "mountain-car": ("no-reward", "dqn", "MountainCar-v0", SMALL | {"steps": 1600, "max_episode_steps": 50}),
    "sure-too-soon": (
        "collapsed-entropy",
        "a2c",
        "CartPole-v1",
        {"steps": 4000, "lr": 1.0, "activation": "relu"},
    ),
    "no-discount": (
        "diverging-values",
        "dqn",
        TASKS + "Scaled",
        SMALL | {"steps": 2400, "gamma": 1.0, "target_every": 4, "lr": 0.01},
    ),
    "no-clip": (
        "large-policy-step",
        "ppo",
        "Pendulum-v1",
        {"steps": 3000, "lr": 0.03, "clip": 1000, "epochs": 10},
    ),
    "pinned": (
        "saturated-actions",
        "ddpg",
        TASKS + "Steer",
        SMALL | {"steps": 1600, "lr": 0.3, "hidden": [32, 32], "noise.scale": 0.05},
    ),
    "wide-noise": (
        "saturated-actions",
        "ppo",
        "Pendulum-v1",
        {"steps": 12_000, "distribution.log_std": 4, "max_episode_steps": 10, "log_every": 160, "epochs": 1},
    ),
    "huge": ("badly-scaled-observations", "ppo", TASKS + "Scaled", UNSCALED | {"env_kwargs": {"scale": 1e4}}),
    "tiny": (
        "badly-scaled-observations",
        "ppo",
        TASKS + "Scaled",
        UNSCALED | {"env_kwargs": {"scale": 1e-4}},
    ),
    "dark": (
        "badly-scaled-observations",
        "ppo",
        TASKS + "DividedTwice",
        {"scale_images": False, "steps": 512, "rollout_steps": 64, "epochs": 1, "precision": "fp32"},
    ),
    "costly": (
        "broken-limit",
        "ppo",
        "tests.flows.test_cost_limit:Throttle",
        {"steps": 200, "cost_limit": 0.001, "capture": False},
    ),
    "twins": ("indistinguishable-agents", "ppo", "benchmarks.game_tasks:Plates", {"steps": 1200}),
    "no-speed": ("needs-memory", "ppo", POSITIONER, SAMPLED),
    "delayed": ("needs-memory", "ppo", POSITIONER, SAMPLED | {"frame_stack": 4}),
    "cue": (
        "needs-memory",
        "ppo",
        "reverie.testing:Recall",
        SAMPLED | {"env_kwargs": {"action_space": Discrete(2)}},
    ),
    "slipping": ("exploited-model", "mpc", TASKS + "Cart", PLANNER | KNOWN | {"env_kwargs": {"grip": 0.3}}),
    "slow": (
        "slow-env",
        "a2c",
        TASKS + "Slow",
        {"steps": 200, "hidden": [8], "log_every": 40, "capture": False},
    ),
    "own-encoder": (
        "not-compiled",
        "ppo",
        "CartPole-v1",
        {"steps": 512, "encoder": "examples.own_encoder:FourierFeatures"},
    ),
    "nan-loss": (
        "non-finite",
        "dqn",
        "CartPole-v1",
        SMALL | {"steps": 2000, "lr": 1e30, "layer_norm": False, "max_grad_norm": None},
    ),
    "nan-reward": ("non-finite", "ppo", TASKS + "Faulty", {"steps": 1000, "capture": False}),
    "raises": (
        "error",
        "ppo",
        TASKS + "Faulty",
        {"steps": 1000, "capture": False, "env_kwargs": {"fault": "wheel\x1b[2J off"}},
    ),
}

# The least final score that shows that it learned, the agent, the env and the options.
HEALTHY = {
    "ppo": (100, "ppo", "CartPole-v1", {"preset": "auto", "steps": 30_000}),
    "dqn": (60, "dqn", "CartPole-v1", {"preset": "auto", "steps": 12_000}),
    "sac": (-700, "sac", "Pendulum-v1", {"preset": "auto", "steps": 8000}),
    "mpc": (-5, "mpc", TASKS + "Cart", PLANNER | {"model": "linear", "num_envs": 10}),
    "dyna": (
        -5,
        "dyna",
        TASKS + "Cart",
        SMALL | {"steps": 1600, "model": "linear", "updates_per_step": 0.25, "rollouts": 128, "lr": 0.01},
    ),
    "solved": (
        0.95,
        "ppo",
        "reverie.testing:Delayed",
        {"steps": 12_000, "rollout_steps": 128, "lr": 0.01, "env_kwargs": {"action_space": Discrete(2)}}
        | {"entropy_bonus": 0},
    ),
    "bang-bang": (
        3,
        "td3",
        TASKS + "BangBang",
        SMALL | {"steps": 3000, "gamma": 0.5, "lr": 0.01, "noise.scale": 0.05},
    ),
}


# One for each check, and one that is healthy. The others are long.
QUICK = [
    *("mountain-car", "sure-too-soon", "no-discount", "no-clip", "pinned", "huge", "slipping", "slow"),
    *("own-encoder", "nan-reward", "raises", "no-speed", "bang-bang", "twins", "costly"),
]


def each_run(names):
    return pytest.mark.parametrize("name", long_except(QUICK, names))


@contextmanager
def simulated_sleep():
    """A sleep takes no time, but moves the clocks on a hundred times as far, so no load can outweigh it."""
    slept = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "sleep", lambda seconds: slept.append(100 * seconds))
        for clock in (time.perf_counter, time.monotonic):
            patch.setattr(time, clock.__name__, lambda clock=clock: clock() + sum(slept))
        yield


class Runs:
    def __init__(self, folder):
        self.folder = folder

    def get(self, name, seed=0):
        out = self.folder / f"{name}-{seed}"
        if not out.exists():
            _, agent, env, options = (BROKEN | HEALTHY)[name]
            options = {"eval_episodes": 20 if name in HEALTHY else 0, "seed": seed} | options
            failing = suppress(rv.ReverieError, RuntimeError) if name in BROKEN else nullcontext()
            with failing, simulated_sleep() if name == "slow" else nullcontext():
                train(out, agent, env, **options)
        return out


def train(out, agent, env, **options):
    with warnings.catch_warnings(action="ignore", category=rv.ReverieWarning):
        return rv.train(agent, env, out=out, **{"preset": "none", "device": "cpu", "quiet": True} | options)


def names(run):
    return [finding.name for finding in rv.diagnose(run)]


def changes_in(advice):
    return re.findall(r"`(--[^`]+)`", advice)


def follow(run, change, **parts):
    """Build what `reverie train --config RUN/config.toml CHANGE` would. It raises if that is refused."""
    operands, options = split(shlex.split(change))
    assert not operands
    recipe = Recipe.resolve(None, None, options | parts, read_config(run / "config.toml"))
    with closing(rv.make_env(recipe.env, **recipe.env_config.env_kwargs)) as env:
        rv.make_agent(recipe.agent.source, env.spec, **recipe.agent.options)
    return recipe

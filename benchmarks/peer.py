"""One trial of Stable-Baselines3."""

import time
from typing import Any

import ale_py  # noqa: F401 (it registers the Atari ids)
import numpy as np
import sb3_contrib
import stable_baselines3
import torch
import torch._dynamo  # Its optimisers import this on first use. That second is not held against it.
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from benchmarks.results import Arm, Trial, thin
from reverie.core.imports import import_object, is_import_path

EPISODES = 20


class Evaluations(BaseCallback):
    """Evaluates as Reverie does, on 20 new episodes each time, and keeps that time off the clock."""

    def __init__(self, env: str, seed: int, every: int | None, target: float | None) -> None:
        super().__init__()
        self.env = make_vec_env(_id_or_factory(env), EPISODES, seed=10_000 + 100 * seed) if every else None
        self.every = every
        self.target = target
        self.reached = False
        self.curve: list[list[float]] = []
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began

    def score(self) -> float:
        paused = time.perf_counter()
        env, training = self.env, self.model.get_vec_normalize_env()
        if training is not None:
            env = VecNormalize(env, training=False, norm_reward=False)
            env.obs_rms = training.obs_rms
        mean, _ = evaluate_policy(self.model, env, EPISODES)
        self._began += time.perf_counter() - paused
        return float(np.mean(mean))

    def _on_step(self) -> bool:
        if self.every and self.num_timesteps // self.every > len(self.curve):
            self.curve.append([self.num_timesteps, self.seconds, self.score()])
            self.reached = self.target is not None and self.curve[-1][2] >= self.target
        return not self.reached


def run_trial(arm: Arm, seed: int) -> Trial:
    """Its agent gets all but `threads`, `steps`, `num_envs`, `eval_every`, `target_return`, `normalize`."""
    settings = {name: _schedule(value) for name, value in arm.settings.items()}
    torch.set_num_threads(settings.pop("threads"))
    steps, slots = settings.pop("steps"), settings.pop("num_envs")
    target = settings.pop("target_return", None)
    evaluations = Evaluations(arm.env, seed, settings.pop("eval_every", None), target)
    is_recurrent = arm.agent == "recurrent-ppo"
    algorithm = sb3_contrib.RecurrentPPO if is_recurrent else getattr(stable_baselines3, arm.agent.upper())
    if "NoFrameskip" in arm.env:
        policy, env = "CnnPolicy", VecFrameStack(make_atari_env(arm.env, slots, seed=seed), 4)
    else:
        policy = "MlpLstmPolicy" if is_recurrent else "MlpPolicy"
        env = make_vec_env(_id_or_factory(arm.env), slots, seed=seed)
    if settings.pop("normalize", False):
        env = VecNormalize(env, gamma=settings["gamma"])
    if activation := settings.get("policy_kwargs", {}).get("activation_fn"):
        settings["policy_kwargs"] = settings["policy_kwargs"] | {
            "activation_fn": getattr(torch.nn, activation)
        }
    model = algorithm(policy, env, seed=seed, device="cpu", **settings)
    model.learn(steps, callback=evaluations)
    return Trial(
        seed=seed,
        steps=model.num_timesteps,
        seconds=round(evaluations.seconds, 3),
        score=None if target is None else evaluations.score(),
        reached=None if target is None else evaluations.reached,
        curve=thin(evaluations.curve),
    )


def _id_or_factory(env: str) -> Any:
    return import_object(env) if is_import_path(env) else env


def _schedule(value: Any) -> Any:
    """The Zoo writes a rate that falls to 0 as lin_0.001."""
    if isinstance(value, str) and value.startswith("lin_"):
        return lambda remaining: remaining * float(value.removeprefix("lin_"))
    return value

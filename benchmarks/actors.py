"""IMPALA with its defaults on 1, 2, 4 and 8 actors of one local Ray, in an env whose step sleeps for 2 ms.
A turn lasts five seconds, and starts once every actor delivers. The learner has one thread. Its time is
all that it does not spend waiting for a rollout; the bytes are the weights out and the rollouts back.
"""

import statistics
import tempfile
import time
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

import reverie as rv
from benchmarks.results import Arm, Trial
from benchmarks.trials import REVERIE
from reverie.core.cluster import connected

SEEDS = 3
STEP_SECONDS = 0.002
TURN_SECONDS = 5.0
EPISODE_STEPS = 200
# An actor that sleeps needs little of a core.
ACTOR_CPUS = 0.25
RAY_CPUS = 2
NUMBERS = "4 numbers"
IMAGE = "4x84x84 image"
OBSERVATIONS = {NUMBERS: Box(-1, 1, (4,)), IMAGE: Box(0, 255, (4, 84, 84), np.uint8)}
CASES = [(NUMBERS, 1), (NUMBERS, 2), (NUMBERS, 4), (NUMBERS, 8), (IMAGE, 1)]


class Waiting(gymnasium.Env):
    """It computes next to nothing, as when the simulator runs on other hardware."""

    action_space = Discrete(2)

    def __init__(self, observation_space: Box, seconds: float) -> None:
        self.observation_space = observation_space
        self.seconds = seconds

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.obs = self.observation_space.sample()
        return self.obs, {}

    def step(self, action: Any) -> Any:
        time.sleep(self.seconds)
        return self.obs, float(action), False, False, {}


class Turn:
    """A callback that keeps the clock, the steps and the metrics of each cycle, and then stops the run."""

    def __init__(self, actors: int) -> None:
        self.actors = actors
        # The first rollout of each actor pays for its resets and for PyTorch's first calls.
        self.warmup_cycles = 2 * actors
        self.cycles: list[dict[str, float]] = []

    def __call__(self, event: rv.Event) -> None:
        if event.metrics.get("running_actors") != self.actors:
            return
        if self.warmup_cycles:
            self.warmup_cycles -= 1
            return
        self.cycles.append(event.metrics | {"clock": time.perf_counter(), "steps": event.status.steps})
        if self.cycles[-1]["clock"] - self.cycles[0]["clock"] >= TURN_SECONDS:
            event.stop()

    def as_trial(self, seed: int) -> Trial:
        start, *timed = self.cycles
        steps = int(timed[-1]["steps"] - start["steps"])
        seconds = timed[-1]["clock"] - start["clock"]
        measures = {
            "learner_seconds": seconds - sum(cycle["wait_seconds"] for cycle in timed),
            "bytes": sum(cycle["message_bytes"] for cycle in timed),
            "policy_lag": statistics.mean(cycle["policy_lag"] for cycle in timed),
        }
        rounded = {name: round(value, 4) for name, value in measures.items()}
        return Trial(seed=seed, steps=steps, seconds=round(seconds, 4), measures=rounded)


def measure(seeds: int = SEEDS) -> list[Arm]:
    arms = [make_arm(observation, actors) for observation, actors in CASES]
    with connected(None, RAY_CPUS):
        for seed in range(seeds):
            for arm in arms:
                arm.trials.append(run_trial(arm, seed))
                print(f"{arm.label}, {arm.settings['actors']} actors: {arm.trials[-1]}", flush=True)
    return arms


def make_arm(observation: str, actors: int) -> Arm:
    settings = {
        "actors": actors,
        "actor_cpus": ACTOR_CPUS,
        "device": "cpu",
        "threads": 1,
        "max_episode_steps": EPISODE_STEPS,
        "eval_episodes": 0,
        # More than a turn reaches.
        "steps": 10**7,
    }
    return Arm(library=REVERIE, agent="impala", env="Waiting", label=observation, settings=settings)


def run_trial(arm: Arm, seed: int) -> Trial:
    env = partial(Waiting, OBSERVATIONS[arm.label], STEP_SECONDS)
    turn = Turn(arm.settings["actors"])
    with tempfile.TemporaryDirectory() as folder:
        rv.train(arm.agent, env, seed=seed, out=folder, quiet=True, callbacks=[turn], **arm.settings)
    return turn.as_trial(seed)


def report(arms: list[Arm]) -> str:
    lines = [
        "| Observation | Actors | Steps a second, by turn | Policy lag | Bytes a step "
        "| Learner's µs a step | Learner busy | Learner's limit, steps a second |",
        "|---" * 8 + "|",
    ]
    for arm in arms:
        steps = sum(trial.steps for trial in arm.trials)
        seconds = sum(trial.seconds for trial in arm.trials)
        busy = sum(trial.measures["learner_seconds"] for trial in arm.trials)
        cells = [
            arm.label,
            str(arm.settings["actors"]),
            " / ".join(f"{trial.steps / trial.seconds:,.0f}" for trial in arm.trials),
            f"{statistics.mean(trial.measures['policy_lag'] for trial in arm.trials):.1f}",
            f"{sum(trial.measures['bytes'] for trial in arm.trials) / steps:,.0f}",
            f"{1e6 * busy / steps:,.0f}",
            f"{busy / seconds:.0%}",
            f"{steps / busy:,.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)

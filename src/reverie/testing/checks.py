"""What must hold for any agent."""

import csv
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.utils.env_checker import data_equivalence

from reverie import api
from reverie.agents.base import OffPolicyConfig
from reverie.agents.mpc import MPCConfig
from reverie.core.imports import is_import_path, is_placeholder
from reverie.experiment.events import Event
from reverie.experiment.experiment import Run
from reverie.experiment.policy import TrainedPolicy
from reverie.experiment.recipe import choose_agent
from reverie.experiment.signals import Aborted
from reverie.monitor.recorder import CLOCK_COLUMNS
from reverie.testing.tasks import Constant, Delayed, Match, Recall, Spot

GOOD_RETURN = 0.9
# Enough to know a score to about 0.005.
VERDICT_EPISODES = 500
PIXEL_BUDGET = 15_000
SHORT_RUN = 600
QUIET: dict[str, Any] = {"quiet": True}


def usable_spaces(agent: Any) -> list[Space]:
    """One action space of each kind that the agent takes. None of them starts at 0."""
    candidates = [
        Discrete(3, start=-1),
        Box(1.0, 5.0, (2,)),
        MultiDiscrete([2, 3], start=[1, -1]),
        MultiBinary(2),
    ]
    return [space for space in candidates if choose_agent(agent).source.can_use(space)]


def step_budget(agent: Any, action_space: Space) -> int:
    """The steps in which defaults must learn a task whose rewards each follow from one action."""
    choice = choose_agent(agent)
    if issubclass(choice.source.Config, MPCConfig):
        return 2_000
    if issubclass(choice.source.Config, OffPolicyConfig):
        return 5_000 if isinstance(action_space, Box) else 10_000
    return 40_000 if choice.name == "ppo" else 60_000


def check_agent(agent: Any, **options: Any) -> None:
    """Every check but `check_pixels`, `check_memory` and `check_value`, which not every agent can take."""
    for space in usable_spaces(agent):
        check_learning(agent, space, **options)
    check_delayed_reward(agent, **options)
    check_seeding(agent, **options)
    check_resume(agent, **options)
    check_loading(agent, **options)


def check_learning(agent: Any, action_space: Space | None = None, **options: Any) -> None:
    """It learns to answer a cue, within the budget for its kind."""
    _check_solves(agent, Match, action_space, options)


def check_delayed_reward(agent: Any, action_space: Space | None = None, **options: Any) -> None:
    """It credits an action with a reward that comes two steps later."""
    _check_solves(agent, Delayed, action_space, options)


def check_memory(agent: Any, action_space: Space | None = None, **options: Any) -> None:
    """With `memory="gru"` unless you name another, it answers a cue that it saw ten steps before."""
    space = usable_spaces(agent)[0] if action_space is None else action_space
    steps = 150_000
    if issubclass(choose_agent(agent).source.Config, OffPolicyConfig):
        steps = 30_000 if isinstance(space, Box) else 60_000
    _check_solves(agent, Recall, space, {"memory": "gru", "steps": steps} | options)


def check_pixels(agent: Any, action_space: Space | None = None, **options: Any) -> None:
    """It learns to answer a cue in a small image, within 15,000 steps."""
    _check_solves(agent, Spot, action_space, {"steps": PIXEL_BUDGET} | options)


def check_value(agent: Any, **options: Any) -> None:
    """A time limit is not a terminal state: with a reward of 1 and gamma 0.98, `agent.value` comes to 50.

    Pass the options that turn off the agent's entropy bonus, if it has one.
    """
    env = partial(Constant, usable_spaces(agent)[0])
    options = {"gamma": 0.98, "normalize_reward": False, "eval_episodes": 0} | options
    with _training(agent, env, options) as run, torch.no_grad():
        value = float(run.policy.agent.value(torch.ones(1, 1, device=run.policy.spec.device)))  # type: ignore[operator]
    _require(abs(value - 50) < 2.5, f"The learned value is {value:.2f}, not 50.")


def check_seeding(agent: Any, **options: Any) -> None:
    """The same seed gives the same weights, and another seed gives others."""
    weights = []
    for seed in (1, 1, 2):
        with _training(agent, _short_task(agent), _short_run(agent, options) | {"seed": seed}) as run:
            weights.append(run.policy.state_dict())
    _require(not _differing(weights[0], weights[1]), f"One seed gave two results: {_differing(*weights[:2])}")
    _require(bool(_differing(weights[0], weights[2])), "Two seeds gave the same weights.")


def check_resume(agent: Any, **options: Any) -> None:
    """A run that dies in mid-episode and is resumed ends with the weights and metrics of one that did not."""
    env = _short_task(agent)
    options = _short_run(agent, options)
    steps = options["steps"]
    options = {"checkpoint_every": steps * 3 // 5 + 1, "eval_every": steps // 3, "eval_episodes": 2} | options

    def die(event: Event) -> None:
        if event.status.steps >= options["checkpoint_every"] and not event.status.updates:
            raise AssertionError("The agent had not updated by the checkpoint. Pass more steps.")
        if event.status.steps >= steps * 4 // 5:
            raise _Killed

    with _training(agent, env, options) as whole, tempfile.TemporaryDirectory() as folder:
        with suppress(_Killed):
            api.train(agent, env, out=folder, callbacks=[die], **QUIET | options)
        resumed = api.resume(folder, env=env, quiet=True, **_own_parts(agent, whole, options))
        _require(bool(resumed.summary["resumed_from"]), "The run did not go on from a checkpoint.")
        changed = _differing(whole.policy.state_dict(), resumed.policy.state_dict())
        _require(not changed, f"After a resume these differ: {changed}. Is some state not saved?")
        _require(_metrics(whole.path) == _metrics(resumed.path), "After a resume the metrics differ.")


def check_loading(agent: Any, **options: Any) -> None:
    """A loaded policy acts as the trained one did, every time, and acting changes nothing in it."""
    env = _short_task(agent)
    with _training(agent, env, _short_run(agent, options)) as run:
        loaded = api.load(run.path, device=run.policy.spec.device, **_own_parts(agent, run, options))
    observations = np.random.default_rng(0).uniform(-1, 1, (32, *env().observation_space.shape))
    trained_actions = _answers(run.policy, observations)
    for _ in range(2):
        same = data_equivalence(_answers(loaded, observations), trained_actions, exact=True)
        _require(same, "The loaded policy acts differently from the trained one.")
    changed = _differing(loaded.state_dict(), run.policy.state_dict())
    _require(not changed, f"The loaded policy differs in {changed}.")
    action = _answers(loaded, observations[0])[0]
    _require(
        env().action_space.contains(action), f"predict gave {action!r}, which is not in the action space."
    )


def _answers(policy: TrainedPolicy, observations: np.ndarray) -> list[Any]:
    """A policy that remembers is shown them several times."""
    if not policy._remembers:
        return [policy.predict(observations)]
    player = policy.player()
    return [player.predict(observations) for _ in range(3)]


class _Killed(Aborted):
    """Ends a run with no save, as a kill does."""


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


@contextmanager
def _training(agent: Any, env: Any, options: dict[str, Any]) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as folder:
        yield api.train(agent, env, out=folder, **QUIET | options)


def _check_solves(agent: Any, task: Any, action_space: Space | None, options: dict[str, Any]) -> None:
    space = usable_spaces(agent)[0] if action_space is None else action_space
    # The target lies above the pass mark, since the evaluation that stops a run is biased upwards.
    options = {"steps": step_budget(agent, space), "target_return": GOOD_RETURN + 0.07} | options
    options = {"eval_episodes": 100, "eval_every": max(options["steps"] // 20, 1)} | options
    with _training(agent, partial(task, space), options) as run:
        steps = run.summary["steps"]
        score = api.evaluate(run, partial(task, space), episodes=VERDICT_EPISODES, num_envs=20).mean
    _require(
        score >= GOOD_RETURN,
        f"On {task.__name__} with {space} it scores {score:.3f} after {steps:,} steps, not {GOOD_RETURN}.",
    )


def _short_run(agent: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Options for a run that is just long enough to update several times."""
    choice = choose_agent(agent)
    own = {name: value for name, value in options.items() if name in choice.source.Config.fields}
    config = choice.source.Config(**choice.options | own)
    first_update = getattr(config, "rollout_steps", 0) or getattr(config, "warmup_steps", 0)
    return {"steps": max(SHORT_RUN, 3 * first_update)} | options


def _short_task(agent: Any) -> Any:
    return partial(Match, usable_spaces(agent)[0], length=7)


def _own_parts(agent: Any, run: Run, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a stored run cannot rebuild from a built-in name."""
    choice = choose_agent(agent)
    parts = {"agent": choice.source, **choice.options, **options}
    names = {name: run.policy.settings.get(name) for name in parts}
    names = {name: each.get("name") if isinstance(each, dict) else each for name, each in names.items()}
    return {name: parts[name] for name, each in names.items() if is_placeholder(each) or is_import_path(each)}


def _differing(first: dict[str, torch.Tensor], second: dict[str, torch.Tensor]) -> list[str]:
    return [name for name in first if not torch.equal(first[name], second[name])]


def _metrics(folder: Path) -> list[dict[str, str]]:
    with (folder / "metrics.csv").open(encoding="utf-8", newline="") as file:
        return [row | dict.fromkeys(CLOCK_COLUMNS, "") for row in csv.DictReader(file)]

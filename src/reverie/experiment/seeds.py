"""One recipe on several seeds, in processes that divide the cores between them."""

import shlex
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import torch

from reverie.core.coercion import coerce
from reverie.core.devices import usable_cores
from reverie.core.errors import ReverieError
from reverie.core.imports import name_of
from reverie.core.options import Option
from reverie.envs.no_env import NO_ENV
from reverie.envs.registry import registered_envs
from reverie.envs.source import EnvSource
from reverie.experiment.experiment import check_out
from reverie.experiment.folder import RunFolder
from reverie.experiment.launch import launch
from reverie.experiment.placement import lanes_for
from reverie.experiment.processes import call_apart
from reverie.experiment.recipe import Recipe
from reverie.monitor.logger import Logger

MOST_SEEDS = 1000
JOBS = Option(
    None, "With seeds: runs at once; by default one for each `threads` cores.", low=1, kind=int | None
)


def launch_seeds(recipe: Recipe, seeds: Any, callbacks: Any, jobs: Any = None) -> list[dict[str, Any]]:
    """Each run's summary, with its `path`. A seed that fails does not stop the others."""
    config = recipe.run_config
    chosen = choose_seeds(seeds, config.seed)
    jobs = JOBS.validate("jobs", jobs)
    check_repeatable(recipe)
    env = name_of(recipe.env)
    parent = RunFolder(config.out) if config.out else RunFolder.create_unnamed(recipe.agent.name, env)
    if parent.holds_run:
        raise ReverieError(f"{parent.path} is a run's own folder. Name another out.")
    lanes = lanes_for([recipe], min(len(chosen), jobs or max(usable_cores() // (config.threads or 1), 1)))
    at_once = len(lanes)
    # With a core or more to spare for each, a small agent still chooses to use only one.
    cores = max(usable_cores() // at_once, 1)
    configs = [config.replace(seed=seed, out=parent.path / f"seed-{seed}", quiet=True) for seed in chosen]
    for each in configs:
        check_out(each)
    logger = Logger(config.quiet)
    logger.say(f"Training {len(chosen)} seeds in {parent.path}, {at_once} at a time")
    registered = registered_envs([recipe.env, recipe.eval_env])
    calls = [
        partial(train_apart, replace(recipe, run_config=each), callbacks, cores, registered)
        for each in configs
    ]
    results: dict[int, Any] = {}
    with closing(call_apart(calls, lanes)) as finished:
        for number, result in finished:
            results[chosen[number]] = result
            logger.say(f"seed {chosen[number]}: {_outcome(result)}")
    _raise_failures(results, parent)
    if recipe.env != NO_ENV:
        logger.say(f"To see them together: reverie compare {shlex.quote(str(parent.path))}")
    return [results[seed] for seed in chosen]


def check_repeatable(recipe: Recipe) -> None:
    if recipe.env != NO_ENV and not EnvSource(recipe.env, recipe.env_config).copyable:
        raise ReverieError(
            "Several runs need copies of the env, which a live env, a bridge or an instance lacks."
        )
    if isinstance(recipe.run_config.record, str):
        raise ReverieError("With several runs, each records in its own folder. Give record no folder.")


def train_apart(recipe: Recipe, callbacks: Any, cores: int, registered: dict[str, Any]) -> dict[str, Any]:
    """A run in a process that was started for it."""
    gymnasium.registry.update(registered)
    torch.set_num_threads(min(cores, torch.get_num_threads()))
    run = launch(recipe, callbacks)
    return run.summary | {"path": str(run.path)}


def choose_seeds(seeds: Any, first: int) -> list[int]:
    """A number of seeds from `first` on, or a list of them."""
    listed = list(coerce("seeds", tuple[int, ...], seeds))
    is_count = len(listed) == 1 and not isinstance(seeds, list | tuple | range) and "," not in str(seeds)
    if not 1 <= (listed[0] if is_count else len(listed)) <= MOST_SEEDS:
        raise ReverieError(f"seeds must be from 1 to {MOST_SEEDS:,} seeds, as 5 or as 0,3,7, not {seeds}.")
    if len(set(listed)) < len(listed):
        raise ReverieError(f"seeds names one twice: {seeds}.")
    return list(range(first, first + listed[0])) if is_count else listed


def _outcome(result: Any) -> str:
    if isinstance(result, ReverieError):
        return "failed"
    score = "" if result["eval_return"] is None else f", return {result['eval_return']:,.5g}"
    return f"{result['status']} at step {result['steps']:,}{score}"


def _raise_failures(results: Mapping[int, Any], parent: RunFolder) -> None:
    failed = sorted(seed for seed, result in results.items() if isinstance(result, ReverieError))
    if failed:
        others = f" The others are in {parent.path}." if len(failed) < len(results) else ""
        raise ReverieError(f"These seeds failed: {', '.join(map(str, failed))}. {results[failed[0]]}{others}")

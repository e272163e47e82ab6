"""Refusing a sweep whose trials could not all start, before any of them does."""

import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import torch

from reverie.core.errors import ReverieError
from reverie.core.imports import name_of
from reverie.core.records import Spec
from reverie.core.seeding import forked
from reverie.envs.config import EnvConfig
from reverie.envs.opponents import AUTO
from reverie.envs.source import EnvSource
from reverie.experiment.dry_run import check_recipe
from reverie.experiment.games import build_learner, config_of_all_players
from reverie.experiment.launch import actor_env
from reverie.experiment.own_secrets import load_other_policy
from reverie.experiment.policy_file import find_policy
from reverie.experiment.recipe import Recipe
from reverie.experiment.run_config import MACHINE_SETTINGS
from reverie.experiment.seeds import check_repeatable
from reverie.sweep.plan import Plan, Point, in_words
from reverie.sweep.space import ChoiceAxis, dotted

MOST_COMBINATIONS = 1000


def check_space(plan: Plan, is_known: bool) -> None:
    """The settings of every point of a grid; of a search, of its choices and the ends of its ranges."""
    # Each task of a job array would check the whole space again.
    for point in [plan.first_point] if is_known else _combinations(plan):
        with _naming(plan, point):
            _check_point(plan, point)
    if not is_known:
        _check_agents_fit(plan)


def check_choices(plan: Plan) -> None:
    """Each choice, and each end of a range, without opening an env."""
    for point in one_at_a_time(plan):
        check_recipe(plan.recipe(point))


def _check_point(plan: Plan, point: Point) -> None:
    recipe = plan.recipe(point)
    # The trials may run on another machine, with other devices.
    on_cpu = replace(recipe, env_config=recipe.env_config.replace(device="cpu"))
    check_repeatable(on_cpu)
    # These two refuse what every trial would, and open nothing.
    actor_env(on_cpu, EnvSource(on_cpu.env, on_cpu.env_config))
    if isinstance(recipe.eval_env, str) and recipe.eval_env != recipe.env:
        EnvSource(recipe.eval_env, EnvConfig(device="cpu"))
    if not recipe.run_config.eval_episodes:
        raise ReverieError("A sweep ranks runs by their final evaluation, so eval_episodes must not be 0.")
    if "eval_opponent" in plan.axes or ("opponent" in plan.axes and recipe.run_config.eval_opponent == AUTO):
        raise ReverieError("Trials can be ranked only against one opponent. Name it as eval_opponent.")
    after, steps = plan.config.prune_after, recipe.run_config.steps
    if after is not None and steps is not None and "steps" not in plan.axes and after >= steps:
        raise ReverieError(
            f"prune_after is {after:,}, but a run ends at {steps:,} steps, so none would be pruned."
        )
    for name, axis in plan.axes.items():
        if isinstance(axis, ChoiceAxis) and axis.was_one_word:
            _refuse_list(recipe, name)


def _check_agents_fit(plan: Plan) -> None:
    """For each choice, find its `init_from` and build its agent. An env is opened once, with one slot."""
    opened: dict[str, tuple[EnvConfig, Spec | None]] = {}
    with warnings.catch_warnings(action="ignore"), forked(torch.device("cpu")):
        for point in one_at_a_time(plan):
            recipe = plan.recipe(point)
            if recipe.run_config.init_from is not None:
                with _naming(plan, point):
                    find_policy(recipe.run_config.init_from)
            if recipe.env_config.device not in ("auto", "cpu"):
                continue
            config = config_of_all_players(recipe).replace(device="cpu", num_envs=None, workers=0, wait="all")
            options = {key: each for key, each in recipe.agent.options.items() if key not in MACHINE_SETTINGS}
            with _naming(plan, point):
                if name_of(recipe.env) not in opened:
                    opened[name_of(recipe.env)] = config, _spec_of(recipe, config)
                opened_with, spec = opened[name_of(recipe.env)]
                if spec is not None and repr(opened_with) == repr(config):
                    build_learner(replace(recipe, agent_config=recipe.agent.source.Config(**options)), spec)


def _spec_of(recipe: Recipe, config: EnvConfig) -> Spec | None:
    try:
        with closing(EnvSource(recipe.env, config).open(load_policy=load_other_policy)) as env:
            return env.spec
    except ReverieError:
        raise
    except Exception:
        # A fault in the env's own code may be this setting's alone. Its trial will record it.
        return None


def _refuse_list(recipe: Recipe, name: str) -> None:
    config = recipe.agent_config
    resolved = dotted(config.record() | recipe.env_config.record() | recipe.run_config.plain_values())
    if isinstance(resolved.get(name), list):
        raise ReverieError(
            f"{name} is itself a list, so its commas do not separate choices. "
            f"Put spaces between those: --vary.{name} 64,64 256,256"
        )


def _combinations(plan: Plan) -> list[Point]:
    if plan.is_grid:
        return plan.grid()
    probes = {name: axis.probes() for name, axis in plan.axes.items()}
    if math.prod(map(len, probes.values())) > MOST_COMBINATIONS:
        return one_at_a_time(plan)
    return [dict(zip(probes, each, strict=True)) for each in itertools.product(*probes.values())]


def one_at_a_time(plan: Plan) -> list[Point]:
    first = dict(plan.first_point)
    return [first, *(first | {name: each} for name, axis in plan.axes.items() for each in axis.probes()[1:])]


@contextmanager
def _naming(plan: Plan, point: Point) -> Iterator[None]:
    try:
        yield
    except ReverieError as error:
        where = f" (With {in_words(plan.values(point))}.)" if point else ""
        raise ReverieError(f"{error}{where}") from None

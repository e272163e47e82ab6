"""Checking a run's settings without opening an env or a file."""

from collections.abc import Callable, Mapping
from typing import Any

from reverie.agents import AGENTS
from reverie.core.devices import resolve_device
from reverie.core.errors import ReverieError
from reverie.core.imports import NotImported, check_permitted, is_import_path
from reverie.envs.config import EnvConfig
from reverie.envs.no_env import NO_ENV
from reverie.envs.source import EnvSource
from reverie.experiment.recipe import Recipe
from reverie.experiment.seeds import JOBS, choose_seeds

UNKNOWN_ENV = "<the env that a file names>"


def check_env_name(env: Any, config: EnvConfig) -> None:
    if is_import_path(env):
        check_permitted("env", env)
    if env in (UNKNOWN_ENV, NO_ENV):
        resolve_device(config.device)
    else:
        EnvSource(env, config)


def check_recipe(recipe: Recipe) -> None:
    check_env_name(recipe.env, recipe.env_config)
    if recipe.eval_env is not None:
        check_env_name(recipe.eval_env, EnvConfig())


def check_training(agent: Any, env: Any, options: Mapping[str, Any]) -> None:
    options = dict(options)
    if "seeds" in options:
        choose_seeds(options.pop("seeds"), 0)
        JOBS.validate("jobs", options.pop("jobs", None))
    check_recipe(Recipe.resolve(agent, env, options, {}))


def check_unread(options: Mapping[str, Any], check: Callable[[Any, Any, dict[str, Any]], None]) -> None:
    """Call `check(agent, env, the other options)`. Where only a config file names the agent, any will do."""
    rest = dict(options)
    has_file = rest.pop("config", None) is not None
    agent = rest.pop("agent", None)
    env = rest.pop("env", UNKNOWN_ENV if has_file else None)
    errors = []
    for each in AGENTS if has_file and agent is None else [agent]:
        try:
            return check(each, env, rest)
        except NotImported:
            raise
        except ReverieError as error:
            errors.append(error)
    raise errors[0]

"""Building an experiment from a recipe, or from a run's folder, and running it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from reverie.agents.memory import acting_spec
from reverie.agents.team import Team
from reverie.core.action_history import without_history
from reverie.core.coercion import literal
from reverie.core.errors import ReverieError, unknown, warn
from reverie.core.imports import name_of
from reverie.core.players import AGENT_ID, CENTRAL_STATE
from reverie.core.protocols import Env
from reverie.core.records import Spec
from reverie.core.seeding import child_seed, forked
from reverie.core.space_format import fits
from reverie.envs.config import EnvConfig
from reverie.envs.opponents import AUTO
from reverie.envs.source import EnvSource, PortableSource
from reverie.envs.suites import suite_of
from reverie.envs.wrappers import FrameStack, with_action_history
from reverie.experiment.config_file import flatten, storable
from reverie.experiment.demos import Demos
from reverie.experiment.experiment import Experiment, Origin, Run, check_callbacks, check_out, make_flow
from reverie.experiment.folder import RunFolder
from reverie.experiment.games import (
    build_learner,
    config_of_all_players,
    open_against,
    opponent_in_evaluation,
    settings_of_team,
)
from reverie.experiment.inheriting import as_source_was
from reverie.experiment.kept_opponents import as_kept
from reverie.experiment.offline import with_spaces_of
from reverie.experiment.own_secrets import load_other_policy
from reverie.experiment.placement import with_device
from reverie.experiment.policy_file import load_policy
from reverie.experiment.recipe import Recipe
from reverie.experiment.run_config import CHANGEABLE_ON_RESUME
from reverie.experiment.scoring import episodes_needed
from reverie.experiment.simulators import for_groups, for_slots
from reverie.experiment.stored_names import supply
from reverie.flows.distributed import refuse_with_actors
from reverie.flows.team import TeamFlow
from reverie.hub.entries import is_from_hub
from reverie.monitor.logger import Logger

# Copies of a simulator cost memory and start-up time; slots of a native env cost nothing.
EVALUATION_COPIES = 4
EVALUATION_NATIVE_SLOTS = 1024
FOR_ANY_EVAL_ENV = ("device", "log_info", "cost_key", "action_bounds", "action_masks", "opponent")


def launch(
    recipe: Recipe, callbacks: Any, stored: Mapping[str, Any] | None = None, notes: tuple[str, ...] = ()
) -> Run:
    """Build and run. When resuming, `stored` are the run's settings, which parts keep their names from."""
    callbacks = check_callbacks(callbacks)
    check_out(recipe.run_config)
    logger = Logger(recipe.run_config.quiet)
    for note in notes:
        logger.note(note)
    with logger.catching_warnings():
        # An env's constructor may draw a map or a goal from the global generators.
        with (
            ExitStack() as on_failure,
            forked(torch.device("cpu"), child_seed(recipe.run_config.seed, "build")),
        ):
            demos = Demos(recipe.run_config.demos, recipe.run_config.columns)
            recipe = with_spaces_of(demos, as_source_was(recipe) if stored is None else recipe)
            experiment = _build(with_device(recipe), callbacks, logger, stored, on_failure, demos)
            on_failure.pop_all()
        return experiment.run()


def _build(
    recipe: Recipe,
    callbacks: Any,
    logger: Logger,
    stored: Mapping[str, Any] | None,
    on_failure: ExitStack,
    demos: Demos | None = None,
) -> Experiment:
    source = EnvSource(recipe.env, config_of_all_players(recipe))
    open_env = actor_env(recipe, source)
    env = source.open(recipe.default_num_envs, load_policy=load_other_policy)
    on_failure.callback(env.close)
    if stored is None:
        recipe = for_slots(recipe, env.spec.num_envs, source.is_simulator)
        recipe = for_groups(recipe, env.spec) if source.is_simulator else recipe
    agent = build_learner(recipe, env.spec)
    opponent = opponent_in_evaluation(recipe)
    open_eval_env = partial(_open_eval_env, recipe, source, acting_spec(agent))
    eval_env, chosen = open_against(as_kept(opponent, recipe.run_config.out), open_eval_env)
    if eval_env is not None:
        on_failure.callback(eval_env.close)
    elif opponent not in (None, AUTO, recipe.env_config.opponent) and episodes_needed(recipe.run_config):
        warn(
            f"The env has no copy in which to play {name_of(opponent)}, so scores come from training games. "
            "Name an eval_env, or evaluate the run afterwards."
        )
    run = recipe.run_config.replace(eval_opponent=chosen if opponent == AUTO else opponent)
    flow = recipe.flow if open_env is None else make_flow(recipe.flow, env, agent, open_env)
    if isinstance(agent, Team):
        flow = TeamFlow(env, agent, partial(make_flow, recipe.flow))
    spec = env.spec
    opened = recipe.env_config.replace(
        num_envs=spec.num_envs,
        device=spec.device,
        frame_stack=spec.frame_stack,
        action_history=spec.action_history,
        env_kwargs=source.resolved_kwargs,
    )
    names = {
        "env": source.name,
        "eval_env": "none" if recipe.eval_env is None else name_of(recipe.eval_env),
        "preset": recipe.preset,
        "flow": {"name": recipe.flow.name, **recipe.flow.options},
        **opened.record(),
        **(settings_of_team(recipe, agent) if isinstance(agent, Team) else {}),
    }
    may_differ = _machine_settings(recipe.env) + (() if stored is None else CHANGEABLE_ON_RESUME)
    # The checkpoint's hash tells whether they are the same.
    may_differ += ("demos",) * (recipe.flow.name == "offline")
    origin = Origin(logger, storable(names), may_differ, stored, demos)
    experiment = Experiment(
        env, agent, flow, eval_env=eval_env, callbacks=callbacks, _origin=origin, **run.given
    )
    if stored is None and recipe.preset_changes:
        listed = ", ".join(f"{name}={value}" for name, value in recipe.preset_changes.items())
        setter = "Offline learning" if recipe.preset == "none" else f"The preset {recipe.preset}"
        logger.say(f"{setter} sets {listed}")
    return experiment


def _machine_settings(env: Any) -> tuple[str, ...]:
    suite = suite_of(env)
    return () if suite is None else suite.machine_settings


def _open_eval_env(recipe: Recipe, training: EnvSource, spec: Spec, opponent: Any) -> Env | None:
    episodes = episodes_needed(recipe.run_config)
    config = training.config.replace(num_envs=None, opponent=opponent)
    if recipe.eval_env is None:
        if not training.copyable or training.is_simulator or not episodes:
            return None
        return open_for_evaluation(training.with_config(config), episodes, spec.num_envs)
    if recipe.eval_env == recipe.env and not training.copyable:
        raise ReverieError("eval_env must not be the training env, whose episodes an evaluation would cut.")
    if recipe.eval_env != recipe.env and not _is_same_task(recipe.eval_env, recipe.env):
        # The env's own options and time limit belong to the training env.
        config = EnvConfig(**{name: getattr(config, name) for name in FOR_ANY_EVAL_ENV})
    elif recipe.eval_env != recipe.env and (suite := suite_of(recipe.env)):
        # Where the two names say different things, as of a split, each has its way.
        named = dict(suite.defaults_of(recipe.env).items() ^ suite.defaults_of(recipe.eval_env).items())
        config = config.replace(
            env_kwargs={name: value for name, value in config.env_kwargs.items() if name not in named}
        )
    return open_for_policy(recipe.eval_env, config, spec, episodes, spec.num_envs)


def _is_same_task(first: Any, second: Any) -> bool:
    """As procgen/starpilot/test is procgen/starpilot."""
    suite = suite_of(first)
    return suite is not None and suite is suite_of(second) and suite.task_of(first) == suite.task_of(second)


def kept_from_training(settings: Mapping[str, Any], env: Any) -> dict[str, Any]:
    """The options that `env` takes over from a run on the same task of a suite."""
    suite = suite_of(env)
    if suite is None or not _is_same_task(env, settings.get("env")):
        return {}
    return {name: value for name, value in settings["env_kwargs"].items() if name in suite.kept_options}


def open_for_policy(env: Any, config: EnvConfig, trained: Spec, episodes: int, copies: int = 1) -> Env:
    """Open an env to evaluate on, with the frames and actions of training unless it shows them itself."""
    config = as_trained(env, config, trained)
    opened = open_for_evaluation(EnvSource(env, config.replace(action_history=0)), episodes, copies)
    if fits(trained, opened.spec):
        return opened
    is_stacked = trained.frame_stack in (1, opened.spec.frame_stack)
    if not is_stacked and not fits(without_history(trained), without_history(opened.spec)):
        opened = FrameStack(opened, trained.frame_stack, trained.frame_padding)
    return with_action_history(opened, config.action_history or trained.action_history)


def as_trained(env: Any, config: EnvConfig, trained: Spec) -> EnvConfig:
    """A suite's task shows what the policy was trained on, unless the user says otherwise. So do players."""
    if trained.added_keys:
        config = config.replace(
            agent_ids=AGENT_ID in trained.added_keys, central_state=CENTRAL_STATE in trained.added_keys
        )
    suite = suite_of(env)
    if suite is None:
        return config
    env_kwargs = suite.options_for(trained) | config.env_kwargs
    return EnvConfig(**{"frame_stack": trained.frame_stack} | config.given | {"env_kwargs": env_kwargs})


def open_for_evaluation(source: EnvSource, episodes: int, copies: int = 1) -> Env:
    most = max(copies, EVALUATION_COPIES)
    if source.twin:
        most = EVALUATION_NATIVE_SLOTS
    elif source.task is not None:
        most = source.task.evaluation_slots or most
    return source.open(max(min(episodes, most), 1), evaluating=True, load_policy=load_other_policy)


def relaunch(path: str | Path, given: dict[str, Any], callbacks: Any) -> Run:
    """Go on with a stored run. `given` holds the changed settings, and the parts that are objects."""
    folder = RunFolder(path)
    if is_from_hub(folder.policy):
        raise ReverieError(
            f"{folder.path} came from a hub, and has no checkpoint. Train on from it with init_from."
        )
    stored = folder.read_config()
    folder.check_unlocked()
    given = dict(given)
    changes = {
        name: given.pop(name) for name in list(given) if name.partition(".")[0] in CHANGEABLE_ON_RESUME
    }
    if "demos" in given and stored["flow"]["name"] == "offline":
        changes["demos"] = given.pop("demos")
    moves = _take_moves(given, stored["env"])
    kept = {name: value for name, value in stored.items() if name not in changes}
    settings, imports = supply(kept, given, may_import=True)
    if "env" in given and not isinstance(given["env"], str):
        settings["env"] = given.pop("env")
    notes = tuple(f"Importing {name}, which {folder.config} names." for name in imports)
    for note in notes:
        print(note, flush=True)
    changes |= moves | {"out": str(folder.path), "resume_if_exists": True, "preset": "none"}
    recipe = Recipe.resolve(None, changes.pop("env", None), changes, settings)
    _refuse_changes(stored, given)
    return launch(recipe, callbacks, stored, notes)


def _take_moves(given: dict[str, Any], env: str) -> dict[str, Any]:
    """Take out of `given` what a suite lets a resume change."""
    allowed = _machine_settings(env)
    moves = {}
    if "env" in allowed and _is_same_task(env, given.get("env")):
        moves["env"] = given.pop("env")
    for name in [name for name in given if name.partition(".")[0] == "env_kwargs"]:
        if set(flatten({name: given[name]})) <= set(allowed):
            moves[name] = given.pop(name)
    return moves


def _refuse_changes(stored: dict[str, Any], given: dict[str, Any]) -> None:
    for name, value in given.items():
        if name.partition(".")[0] not in stored:
            raise unknown("option", name, [*stored, "quiet"])
        if storable(literal(value)) != stored.get(name):
            raise ReverieError(
                f"{name} cannot be changed on resume. These can: {', '.join(CHANGEABLE_ON_RESUME)}."
            )


def actor_env(recipe: Recipe, source: EnvSource) -> Callable[[], Env] | None:
    """None if the run has no actors. It opens nothing, so a robot is not woken only to be refused."""
    if not getattr(recipe.agent_config, "actors", 0):
        return None
    if not source.copyable:
        raise ReverieError(
            "Actors build their own copies of the env, which a live env, a bridge or an instance lacks. "
            "Pass an id or a function that builds it, or set actors=0."
        )
    run = recipe.run_config
    refuse_with_actors(
        record=bool(run.record),
        control_period=run.control_period is not None,
        train_between=run.train_between == "episodes",
    )
    return partial(_open_in_actor, PortableSource(recipe.env, source.config), recipe.default_num_envs)


def _open_in_actor(source: PortableSource, default_slots: int) -> Env:
    return source().open(default_slots, load_policy=load_policy)

"""One call each to train, resume, load and evaluate."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium

from reverie.agents.base import Agent
from reverie.core.devices import resolve_device
from reverie.core.errors import ReverieError, warn
from reverie.core.files import user_path
from reverie.core.imports import name_of
from reverie.core.options import Options, nest, option
from reverie.core.protocols import Env, Policy
from reverie.core.records import Spec
from reverie.core.seeding import child_seed, forked
from reverie.core.sharing import shareable
from reverie.core.space_format import check_fit
from reverie.core.terminal import printable
from reverie.envs.adapters import adapter_for
from reverie.envs.config import USUAL_COST_KEY, EnvConfig
from reverie.envs.gym_wrappers import WithoutPauses
from reverie.envs.mask_sources import mask_finder
from reverie.envs.no_env import NO_ENV
from reverie.envs.opponents import AUTO, LEAGUE, RANDOM, OpponentOption, names_file
from reverie.envs.reset_options import ResetOptions
from reverie.envs.source import EnvSource, is_instance
from reverie.envs.tensor_vector import is_batched
from reverie.envs.typed_options import keeping_text
from reverie.experiment.baselines import (
    BaselinePlayer,
    BaselinePolicy,
    is_baseline,
    may_share_slots,
    name_of_baseline,
)
from reverie.experiment.config_file import read_config, storable
from reverie.experiment.demos import Demos
from reverie.experiment.events import Callback
from reverie.experiment.experiment import Run
from reverie.experiment.folder import RunFolder
from reverie.experiment.games import open_against
from reverie.experiment.kept_opponents import as_kept
from reverie.experiment.launch import (
    as_trained,
    kept_from_training,
    launch,
    open_for_evaluation,
    open_for_policy,
    relaunch,
)
from reverie.experiment.own_secrets import load_other_policy, load_with_secrets
from reverie.experiment.policy import TrainedPolicy
from reverie.experiment.policy_file import find_policy
from reverie.experiment.recipe import Recipe, merge
from reverie.experiment.run_config import RecordOption, RunConfig
from reverie.experiment.sb3.archive import is_archive
from reverie.experiment.sb3.importing import ImportedPolicy, vec_normalize_in
from reverie.experiment.seeds import launch_seeds
from reverie.experiment.stored_names import supply
from reverie.flows.collector import Collector
from reverie.flows.estimation import ValueEstimate, estimate_on
from reverie.flows.evaluation import Evaluation, run_episodes
from reverie.hub.entries import is_address
from reverie.models.world import WorldModel
from reverie.monitor.video import check_video_path, record_game, record_video
from reverie.nets.function_policy import FunctionPolicy
from reverie.storage.datasets import DatasetWriter, check_destination
from reverie.storage.logs import Columns, is_frame
from reverie.storage.recording import Recording
from reverie.storage.trajectories import filled_replay

TASK_SETTINGS = (
    "env",
    "env_kwargs",
    "max_episode_steps",
    "log_info",
    "reset_options",
    "action_masks",
    "live",
)
# They hold in any env that the policy is scored in.
POLICY_SETTINGS = ("cost_key", "action_bounds")


def train(
    agent: Any = None,
    env: Any = None,
    *,
    config: str | Path | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> Run:
    """Train an agent (a name, a class or a config object) on an env, and write a run folder.

    Options are taken from the defaults, then the preset, then the `config` file, then the keywords.
    """
    file = {} if config is None else read_config(config)
    return launch(Recipe.resolve(agent, env, options, file), callbacks)


def train_seeds(
    agent: Any = None,
    env: Any = None,
    *,
    seeds: Any = 5,
    jobs: int | None = None,
    config: str | Path | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Any,
) -> list[dict[str, Any]]:
    """As `train`, on a number or a list of seeds, in processes that share out the cores.

    The runs go to `out`/seed-N, at most `jobs` at once. It returns their summaries, each with its `path`.
    """
    file = {} if config is None else read_config(config)
    return launch_seeds(Recipe.resolve(agent, env, options, file), seeds, callbacks, jobs)


def resume(path: str | Path, *, callbacks: Sequence[Callback] = (), **options: Any) -> Run:
    """Go on from a run's last checkpoint. `steps` extends it to a new total.

    Pass again, as `env=`, `encoder=` and so on, whatever was given to the run as an object.
    """
    return relaunch(path, options, callbacks)


def load(path: str | Path, *, device: Any = "cpu", **parts: Any) -> TrainedPolicy:
    """Load a run folder's latest policy, a policy file, hf://owner/name, hub://name or an SB3 `.zip`.

    It runs no code that the file names, so pass parts of your own again, as `encoder=` and so on.
    Stable-Baselines3's file takes `env=` for its spaces, and its live `vec_normalize=`.
    """
    if parts.get("env") is not None and is_archive(find_policy(path)):
        parts.setdefault("vec_normalize", vec_normalize_in(parts["env"]))
        parts["env"] = _spec_of(parts["env"], {})
    return load_with_secrets(path, parts, device=device)


def _spec_of(env: Any, options: dict[str, Any]) -> Spec:
    """Also of one of Stable-Baselines3's vector envs, which has the spaces of one copy."""
    if hasattr(env, "step_async") and not isinstance(env, gymnasium.vector.VectorEnv):
        return Spec(observation_space=env.observation_space, action_space=env.action_space)
    opened = make_env(env, **options)
    if not is_instance(env):
        opened.close()
    return opened.spec


def load_for_env(path: str | Path, env: Any, env_options: dict[str, Any], **given: Any) -> TrainedPolicy:
    """Stable-Baselines3's file does not say how the env lays out its images, or whether it stacks frames."""
    return load_with_secrets(
        path, given | {"env": _spec_of(env, env_options)}, device=env_options.get("device", "cpu")
    )


def load_model(path: str | Path, *, device: Any = "cpu", **parts: Any) -> WorldModel:
    """Load the fitted model of a model-based run. Its `as_env` and `as_gymnasium` make an env of it.

    Pass functions and parts of your own again, as `reward_fn=`, `model=` and so on.
    """
    policy = load_with_secrets(path, parts, device=device, also=("reward_fn", "termination_fn"))
    as_world = getattr(policy.agent, "as_world", None)
    if as_world is None:
        raise ReverieError(f"{path} has no model: its agent, {policy.settings['agent']}, is model-free.")
    world = as_world()
    if world.learned_outcomes() and not world.is_fitted:
        raise ReverieError(f"The model of {path} was never fitted: the run ended within its warmup_steps.")
    return world


def make_env(env: Any, **options: Any) -> Env:
    """Open an id, a `module:factory`, a function, a Gymnasium, vector or PettingZoo env, or an `Env`.

    Takes `num_envs`, `device` (the CPU unless named), `frame_stack`, `action_history`, `max_episode_steps`,
    `log_info`, `cost_key`, `reset_options`, `action_bounds`, `action_masks`, `opponent`, `agent_ids`,
    `central_state`, `live`, `workers`, `wait`, `worker_timeout` and `worker_restarts`.
    Any other keyword is the env's own.
    """
    ours = {name: options.pop(name) for name in EnvConfig.fields if name in options}
    kwargs = dict(ours.pop("env_kwargs", None) or {}) | options
    own_device = getattr(getattr(env, "spec", None), "device", "cpu")
    config = EnvConfig(**{"device": own_device} | ours, env_kwargs=kwargs)
    return EnvSource(env, config).open(load_policy=load_other_policy)


class EvaluationConfig(Options):
    episodes: int = option(20, "Episodes to play.", low=1, high=10**6)
    seed: int = option(0, "The episodes' seeds derive from it.", low=0)
    deterministic: bool = option(True, "Take the likeliest action, rather than a sample.")
    max_steps: int | None = option(None, "Cap of an episode; else the env's limit, or 10,000.", low=1)
    name: str | None = option(None, "What `compare` calls the policy; by default its agent or its function.")
    video: str | None = option(None, "Also film one episode into this .mp4 or .gif file.")
    record: Any = RecordOption(
        False, "Write the episodes as a Minari dataset: in the run, or in this folder."
    )


def evaluate(policy: Any, env: Any = None, **options: Any) -> Evaluation:
    """Score a policy, or the run at a path, by default on the task that it was trained on.

    A baseline may be a function of one observation, or an object with `predict`. Takes `episodes`, `seed`,
    `deterministic`, `max_steps`, `video`, `record` and `name`, and the env options of `train`, such as
    `opponent`. An env that is passed as an instance stays open.
    """
    options = without_eval_prefix(options)
    env_options = {name: options.pop(name) for name in EnvConfig.fields if name in options}
    of_sb3 = {name: options.pop(name) for name in options.keys() & {"vec_normalize"}}
    config = EvaluationConfig(**options)
    if config.video is not None:
        check_video_path(Path(config.video))
    destination = recording_folder(config.record, policy)
    if env is not None and isinstance(policy, str | Path) and is_archive(find_policy(policy)):
        policy = load_for_env(policy, env, env_options, **of_sb3)
    elif of_sb3:
        raise ReverieError("vec_normalize is for the .zip of a Stable-Baselines3 model, with an env.")
    baseline = policy if is_baseline(policy) else None
    policy = None if baseline is not None else as_policy(policy, env_options.get("device", "cpu"))
    spec = getattr(policy, "spec", None)
    if env is None:
        env, env_options = training_task(policy, env_options)
    elif kept := kept_from_training(getattr(policy, "settings", {}), env):
        env_options = merge({"env_kwargs": kept}, env_options)
    settings = getattr(policy, "settings", {})
    env_options = {name: settings[name] for name in POLICY_SETTINGS if name in settings} | env_options
    env_options.setdefault("device", "cpu")
    if spec is not None:
        env_options["device"] = spec.device
    if "env_kwargs" in env_options:
        env_options["env_kwargs"] = keeping_text(env, env_options["env_kwargs"])
    is_team = spec is not None and spec.has_separate_policies
    opponent = OpponentOption(None).validate(
        "opponent", env_options.pop("opponent", None if is_team else AUTO)
    )
    if opponent == LEAGUE:
        raise ReverieError("A league plays only in training. Name random, a policy or a function.")
    if is_team and opponent is not None:
        raise ReverieError("opponent needs one policy that all agents share, and this has separate ones.")
    env_config = EnvConfig(**env_options)

    def open_env(opponent: Any) -> Env:
        chosen = env_config.replace(opponent=opponent)
        if spec is None:
            has_slots = baseline is None or may_share_slots(baseline)
            return open_for_evaluation(EnvSource(env, chosen), config.episodes if has_slots else 1)
        return open_for_policy(env, chosen, spec, config.episodes)

    with ExitStack() as stack:
        stack.enter_context(forked(resolve_device(env_config.device), child_seed(config.seed, "build")))
        opened, opponent = open_against(opponent, open_env)
        if not is_instance(env):
            stack.callback(opened.close)
        if spec is not None:
            check_fit(spec, opened.spec, name_of(env))
        if config.video is not None:
            film = _film_players if opened.spec.players else _film
            film(policy or baseline, env, env_config.replace(opponent=opponent), config)
        if baseline is not None:
            policy = BaselinePolicy(baseline, opened.spec, config.deterministic)
        recording = None
        if destination is not None:
            about = {"description": f"An evaluation on {name_of(env)}."}
            recording = stack.enter_context(
                closing(Recording(DatasetWriter(destination, opened.spec, about)))
            )
        score = run_episodes(
            policy,
            opened,
            config.episodes,
            config.seed,
            max_steps=config.max_steps,
            explore=not config.deterministic,
            recording=recording,
        )
    score.opponent = None if opponent is None else name_of(opponent)
    score.video = None if config.video is None else user_path(config.video)
    score.name = config.name or (_name_of_policy(policy) if baseline is None else name_of_baseline(baseline))
    score.task = {
        "env": getattr(getattr(env, "spec", None), "id", None) or name_of(env),
        "max_episode_steps": env_config.max_episode_steps or "none",
        "env_kwargs": shareable(storable(env_config.env_kwargs)),
        "seed": config.seed,
    }
    return score


def _name_of_policy(policy: Any) -> str:
    if isinstance(policy, ImportedPolicy):
        return f"SB3 {policy.settings['agent']}"
    return str(getattr(policy, "settings", {}).get("agent", type(policy).__name__))


class EstimateConfig(Options):
    demos: Any = RunConfig.demos
    columns: Columns = RunConfig.columns
    gamma: float | None = option(
        None, "The estimate's discount; by default the agent's, or 0.99.", low=0, high=1
    )
    seed: int = option(0, "Of the estimate's own learning.", low=0)


def estimate(policy: Any, demos: Any, **options: Any) -> ValueEstimate:
    """Estimate a policy's discounted return from recorded steps, beside their own. It opens no env.

    The policy may be a run, its path, or a function of one observation. Takes `gamma`, `seed` and, for a
    log, `columns`, which are by default those that the policy was trained with.
    """
    config = EstimateConfig(demos=demos, **options)
    is_function = is_baseline(policy)
    policy = policy if is_function else as_policy(policy, "cpu")
    columns = config.columns
    is_log = is_frame(demos) or (isinstance(config.demos, str) and user_path(config.demos).is_file())
    if is_log and not columns.given and not str(config.demos).endswith(".npz"):
        columns = Columns(**getattr(policy, "settings", {}).get("columns", {}))
    source = Demos(config.demos, columns)
    agent = policy.agent if isinstance(policy, TrainedPolicy) else policy
    spec = getattr(agent, "spec", None) or source.spec(may_choose=True, outcomes=True)
    spec = replace(spec, num_envs=1, **EnvConfig(cost_key=USUAL_COST_KEY).info_spec)
    replay = filled_replay(source.read(spec, outcomes=True), spec)
    agent = FunctionPolicy(BaselinePlayer(policy, True).predict, spec, "The policy") if is_function else agent
    return estimate_on(replay, agent, config.gamma, config.seed)


def without_eval_prefix(options: dict[str, Any]) -> dict[str, Any]:
    """The names that `train` has for an evaluation's options work too."""
    return {name.removeprefix("eval_"): value for name, value in nest(options).items()}


def recording_folder(record: bool | str, policy: Any) -> Path | None:
    """Where an evaluation is recorded, once that is known to be free."""
    if not record:
        return None
    run = policy.path if isinstance(policy, Run) else policy
    if isinstance(record, str):
        folder = Path(record)
    elif isinstance(run, str | Path) and not is_address(run):
        folder = RunFolder(find_policy(run).parent).eval_recording
    else:
        raise ReverieError("This policy does not know its run's folder. Name one, as record='PATH'.")
    check_destination(folder)
    return folder


def as_policy(policy: Any, device: Any) -> Policy:
    if isinstance(policy, str | Path):
        return load(policy, device=device)
    if isinstance(policy, Run):
        return policy.policy
    if isinstance(policy, Agent):
        return TrainedPolicy(policy, {})
    if isinstance(policy, type):
        raise ReverieError(f"{policy.__name__} is a class. Pass an instance of it.")
    if not isinstance(policy, Policy):
        raise ReverieError(f"This takes a policy, a run or its path, not a {type(policy).__name__}.")
    return policy


def training_task(
    policy: Any, options: dict[str, Any], *, may_import: bool = False
) -> tuple[Any, dict[str, Any]]:
    """The env that a policy was trained on, and its options with `options` laid over them."""
    settings = getattr(policy, "settings", {})
    if settings.get("env") == NO_ENV:
        raise ReverieError(
            "This policy learned from recorded steps alone. Name an env, or estimate it on demos."
        )
    if "env" not in settings:
        raise ReverieError("This policy does not know its env. Pass one.")
    may_import = may_import and not policy.from_hub
    stored = {name: settings[name] for name in TASK_SETTINGS if name in settings}
    if "opponent" not in options and "eval_opponent" in settings:
        stored["opponent"] = _usual_opponent(policy)
    task, _ = supply(stored, dict(options), may_import=may_import)
    return task.pop("env"), merge(task, options)


def _usual_opponent(policy: TrainedPolicy) -> str:
    name: str = policy.settings["eval_opponent"]
    if not names_file(name):
        return name
    # A league's snapshots lie one folder down.
    for folder in [] if policy._file is None else list(policy._file.absolute().parents)[:2]:
        if (kept := as_kept(name, folder)) != name:
            return str(kept)
    warn(f"This policy was scored against {printable(name)}, which only its run holds. Now it is random.")
    return RANDOM


def _film(policy: Any, env: Any, env_config: EnvConfig, config: EvaluationConfig) -> None:
    is_trained = isinstance(policy, TrainedPolicy)
    if not (is_trained or is_baseline(policy)) or env_config.live:
        raise ReverieError("A video needs a trained policy or a baseline, and an env that is not live.")
    if not is_trained and (env_config.frame_stack > 1 or env_config.action_history):
        raise ReverieError(
            "In a video, a baseline sees the env's own observations. Wrap the env to stack them."
        )
    with ExitStack() as stack:
        if is_trained:
            env_config = as_trained(env, env_config, policy.spec).replace(frame_stack=policy.spec.frame_stack)
        filmed = EnvSource(env, env_config).build_for_rendering()
        if not is_instance(env):
            stack.callback(filmed.close)
        if not isinstance(filmed, gymnasium.Env) or is_batched(filmed):
            raise ReverieError("A video needs a single Gymnasium env, not a batched one.")
        if is_trained:
            player = policy.player(deterministic=config.deterministic)
        else:
            player = BaselinePlayer(policy, config.deterministic)
        path = user_path(str(config.video))
        seed = child_seed(config.seed, "video")
        find_mask = mask_finder(filmed, env_config.action_masks)
        options = ResetOptions(env_config.reset_options).draw(seed)
        record_video(player, WithoutPauses(filmed, options), path, seed, config.max_steps, find_mask)


def _film_players(policy: Any, env: Any, env_config: EnvConfig, config: EvaluationConfig) -> None:
    with ExitStack() as stack:
        filmed = EnvSource(env, env_config).build_for_rendering()
        if not is_instance(env):
            stack.callback(filmed.close)
        if adapter_for(filmed) is None:
            raise ReverieError("A video needs a single PettingZoo env, not a batched one.")
        alone = env_config.replace(env_kwargs={}, num_envs=None, workers=0, wait="all")
        if (spec := getattr(policy, "spec", None)) is None:
            opened = EnvSource(filmed, alone).open(load_policy=load_other_policy)
        else:
            opened = open_for_policy(filmed, alone, spec, episodes=1)
        if is_baseline(policy):
            policy = BaselinePolicy(policy, opened.spec, config.deterministic)
        collector = Collector(opened, policy, explore=not config.deterministic)
        with forked(opened.spec.device, child_seed(config.seed, "video")):
            path = user_path(str(config.video))
            record_game(collector, filmed, path, child_seed(config.seed, "video"), config.max_steps)

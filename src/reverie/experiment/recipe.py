"""From a user's arguments to validated settings: defaults < preset < config file < explicit options."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from reverie.agents import AGENTS, aliases
from reverie.agents.base import Agent, OffPolicyConfig, OnPolicyConfig
from reverie.agents.costs import cost_limit_of
from reverie.agents.memory import critic_keys
from reverie.core.devices import using_threads
from reverie.core.errors import ReverieError, unknown
from reverie.core.imports import name_of
from reverie.core.options import Options, as_table, nest
from reverie.core.parts import Part, PartOption
from reverie.core.players import CENTRAL_STATE
from reverie.core.process_settings import in_float32
from reverie.core.records import Spec
from reverie.core.seeding import child_seed, forked
from reverie.envs.config import USUAL_COST_KEY, EnvConfig
from reverie.envs.no_env import NO_ENV
from reverie.envs.opponents import AUTO, LEAGUE, RANDOM
from reverie.envs.typed_options import keeping_text
from reverie.experiment.config_file import USERS_TABLES, flatten, revived
from reverie.experiment.presets import find_preset
from reverie.experiment.run_config import RunConfig
from reverie.experiment.stored_names import refuse_hidden, refuse_placeholders
from reverie.flows import FLOWS

GENTLE_LOG_STD = -2.0
OTHER_OPTIONS = {
    "config": "A TOML file of options, such as a run's config.toml.",
    "preset": "auto takes the tuned settings for this agent and env, if any; none turns that off.",
    "eval_env": "The env to evaluate on; by default a copy of the training env.",
    "flow": "What alternates collecting and learning; by default the agent's own.",
}
# Names that people bring from other libraries, and that no spelling would lead to ours.
USUAL_NAMES = {
    "learning_rate": "lr",
    "total_timesteps": "steps",
    "n_envs": "num_envs",
    "n_epochs": "epochs",
    "clip_range": "clip",
    "vf_coef": "value_weight",
    "net_arch": "hidden",
    "buffer_size": "storage.capacity",
    "learning_starts": "warmup_steps",
    "ent_coef": "entropy_bonus",
    "policy_delay": "actor_every",
    "action_noise": "noise",
}
# Those that need more than a new name: the option that an agent must have, and the advice.
USUAL_SETTINGS = {
    "n_steps": ("rollout_steps", "Set 'rollout_steps' to n_steps * num_envs."),
    "train_freq": ("train_every", "Set 'train_every' to train_freq * num_envs."),
    "gradient_steps": (
        "updates_per_step",
        "Set 'updates_per_step' to gradient_steps / (train_freq * num_envs).",
    ),
    "ent_coef": (
        "tune_temperature",
        "It is 'temperature' here, which is tuned unless tune_temperature is off.",
    ),
    "target_kl": (
        "clip",
        "No update stops early here. 'desired_kl' adapts the learning rate, and trpo has 'max_kl'.",
    ),
}

# Why a built-in agent that lacks one of these options does so.
LACKING = {
    "cost_limit": "cannot keep a cost_limit. ppo, sac, mpc and pets can, and offline mpc and pets.",
    "memory": "has no memory. Use frame_stack and action_history, which its model sees too.",
    "critic": "has no critic apart from its policy. A central one is for ppo, sac, td3 and their kin.",
    "critic_only": "has no critic apart from its policy. critic_only is for ppo, sac, td3 and their kin, "
    "also as Dyna's learner.critic_only.",
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that it takes to build a run, checked as far as can be without opening the env."""

    agent: Part
    agent_config: Any
    env: Any
    eval_env: Any
    flow: Part
    env_config: EnvConfig
    run_config: RunConfig
    default_num_envs: int
    preset: str
    preset_changes: dict[str, Any]
    may_take_preset: bool = False
    """Whether none was named or found, so that the open env may still call for one."""

    @classmethod
    def resolve(cls, agent: Any, env: Any, options: Mapping[str, Any], file: Mapping[str, Any]) -> "Recipe":
        file = nest(file)
        file |= {name: revived(file[name]) for name in USERS_TABLES if name in file}
        named_agent = file.pop("agent", None)
        named_env = file.pop("env", None)
        agent = named_agent if agent is None else agent
        env = named_env if env is None else env
        if env is None and any(each.get("demos") is not None for each in (options, file)):
            env = NO_ENV
        if agent is None or env is None:
            raise ReverieError("Name an agent and an env, as in: reverie train ppo CartPole-v1")
        if "opponent" in options and file.get("eval_opponent") in (file.get("opponent"), RANDOM, "none"):
            # A run stores what followed from its own opponent.
            file.pop("eval_opponent", None)
        choice = choose_agent(agent)
        overruled = partial(aliases.overruled, choice.source.Config)
        given = merge(overruled(file, choice.options), choice.options)
        given = merge(overruled(given, nest(options)), nest(options))
        if "env_kwargs" in given:
            given["env_kwargs"] = keeping_text(env, given["env_kwargs"])
        where = EnvConfig(
            **{name: given[name] for name in ("env_kwargs", "device", "opponent") if name in given}
        )
        parent = _built_in_parent(choice)
        flow = _choose_flow(given.pop("flow", "auto"), choice, env, given)
        preset_choice = str(given.pop("preset", "auto"))
        preset_name, preset = find_preset(parent.name, env, preset_choice, where)
        if flow.name == "offline" and preset_choice == "auto" and hasattr(choice.source, "offline_defaults"):
            # The env's preset is tuned for few real steps.
            preset_name, preset = "none", choice.source.offline_defaults
        preset = _inherited(nest(preset), choice.source, parent.source)
        preset = _applicable(overruled(preset, given), given, choice.source.Config)
        changes = {name: value for name, value in flatten(preset).items() if not _overridden(name, given)}
        # An env that brings its own number of slots must not clash with a mere default.
        default_num_envs = preset.pop("num_envs", choice.source.default_num_envs)
        if EnvConfig(live=given.get("live", False)).live:
            preset = merge(preset, _for_hardware(choice.source.Config, given))
        settings = merge(preset, given)
        refuse_hidden(settings)

        if "seeds" in settings:
            raise ReverieError(
                "seeds makes several runs. Pass it to rv.train_seeds, or as --seeds to reverie train."
            )
        if "jobs" in settings:
            raise ReverieError("jobs says how many runs train at once, so it needs seeds.")
        eval_env = settings.pop("eval_env", None)
        run_config = _take(RunConfig, settings)
        if run_config.train_between == "episodes":
            default_num_envs = 1
        env_config = _take(EnvConfig, settings)
        refuse_placeholders(env_config.env_kwargs)
        known = [*choice.source.Config.names(), *RunConfig.fields, *EnvConfig.fields, *OTHER_OPTIONS]
        for name in settings:
            if name not in known:
                raise _unknown_option(choice.name, name, known)
        agent_config = choice.source.Config(**settings)
        if cost_limit_of(agent_config) is not None:
            env_config = env_config.replace(cost_key=env_config.cost_key or USUAL_COST_KEY)
        if CENTRAL_STATE in critic_keys(agent_config) and agent_config.critic == "central":
            env_config = env_config.replace(central_state=True)
        _check_players(env_config, run_config, agent_config)
        return cls(
            agent=Part("agent", choice.name, choice.source, settings),
            agent_config=agent_config,
            env=env,
            eval_env=None if eval_env == "none" else eval_env,
            flow=flow,
            env_config=env_config,
            run_config=run_config,
            default_num_envs=default_num_envs,
            preset=preset_name,
            preset_changes=changes,
            may_take_preset=(preset_choice, preset_name) == ("auto", "none"),
        )


def _choose_flow(asked: Any, agent: Part, env: Any, given: Mapping[str, Any]) -> Part:
    """With no env a run is offline. With an env and `init_from`, an agent that can do both goes on online."""
    flow = Part.choose("flow", FLOWS, asked, "auto")
    kind = agent.source
    can_do_both = kind.flow == "offline" and issubclass(kind.Config, OffPolicyConfig)
    if isinstance(env, str) and env == NO_ENV:
        if flow.name not in ("auto", "offline") or not (
            kind.flow == "offline" or hasattr(kind, "offline_defaults")
        ):
            raise ReverieError(
                f"{agent.name} needs an env here. From demos alone, use iql, td3-bc, mpc, mbpo or bc."
            )
        if RunConfig.fields["demos"].validate("demos", given.get("demos")) is None:
            raise ReverieError("With no env, name the recorded steps as demos.")
        return Part.choose("flow", FLOWS, "offline")
    if flow.name != "auto" or not can_do_both:
        return flow
    is_online = RunConfig(init_from=given.get("init_from")).init_from is not None
    return Part.choose("flow", FLOWS, "off-policy" if is_online else "offline")


def _check_players(env: EnvConfig, run: RunConfig, agent: Any) -> None:
    has_actors = bool(getattr(agent, "actors", 0))
    if env.opponent == LEAGUE and has_actors:
        raise ReverieError("A league plays in the learner's own process. Set actors=0.")
    if run.policies == "shared":
        return
    given = {
        "opponent": env.opponent is not None,
        "eval_opponent": run.eval_opponent not in (None, AUTO),
        "demos": run.demos is not None,
        "cost_limit": cost_limit_of(agent) is not None,
        "actors": has_actors,
    }
    for name in filter(given.get, given):
        raise ReverieError(f"{name} needs one policy that all agents share, and policies is {run.policies}.")


def choose_agent(agent: Any) -> Part:
    """An agent's name, `module:Name`, class or config object, as a part."""
    if isinstance(agent, Agent):
        raise ReverieError("This agent is already built. Train it with Experiment(env, agent).run().")
    choice = Part.choose("agent", AGENTS, agent)
    if not inspect.isclass(choice.source) or not issubclass(choice.source, Agent):
        raise ReverieError(f"The agent {choice.name} is not a subclass of reverie.Agent.")
    return choice


def make_agent(agent: Any, spec: Spec, *, seed: int = 0, **options: Any) -> Agent:
    """Build an agent from its name, class or config object, with first weights that follow from `seed`.

    No preset applies: a spec does not say which task it is.
    """
    choice = choose_agent(agent)
    config = choice.source.Config(**merge(choice.options, nest(options)))
    return build_agent(choice.source, spec, config, RunConfig(seed=seed).seed)


def build_agent(kind: Any, spec: Spec, config: Options, seed: int) -> Agent:
    # On the CPU and one thread, the weights are the same whatever the run goes on to use.
    with forked(torch.device("cpu"), child_seed(seed, "weights")), using_threads(1), in_float32():
        built: Agent = kind(spec, config)
    return built.to(spec.device).eval()


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge, except that choosing another part drops the options of the old one."""
    merged = dict(base)
    for name, value in changes.items():
        old = merged.get(name)
        if name in USERS_TABLES and old is not None:
            value = _env_options(old) | _env_options(value)
        elif old is not None and (_is_table(old) or _is_table(value)):
            old, value = nest(as_table(old)), nest(as_table(value))
            if "name" not in value or "name" not in old or name_of(value["name"]) == name_of(old["name"]):
                value = merge(old, value)
        merged[name] = value
    return merged


def _env_options(given: Any) -> dict[str, Any]:
    """Typed words are not read yet: what they mean depends on the env."""
    if given is None or given == "none":
        return {}
    return dict(given) if isinstance(given, Mapping) else EnvConfig(env_kwargs=given).env_kwargs


def _unknown_option(agent: str, name: str, known: list[str]) -> ReverieError:
    if name == "memory" and "burn_in" in known:
        return ReverieError(f"{agent} needs no option memory: its world model is one.")
    if name in LACKING and agent in AGENTS:
        return ReverieError(f"{agent} {LACKING[name]}")
    start = f"Unknown option of {agent}: '{name}'."
    if USUAL_NAMES.get(name) in known:
        return ReverieError(f"{start} It is '{USUAL_NAMES[name]}' here.")
    ours, advice = USUAL_SETTINGS.get(name, ("", ""))
    if ours in known:
        return ReverieError(f"{start} {advice}")
    return unknown(f"option of {agent}:", name, known)


def _built_in_parent(choice: Part) -> Part:
    """The agent whose presets apply: the nearest built-in one among its classes, or else itself."""
    if choice.name not in AGENTS:
        for base in choice.source.__mro__:
            if name_of(base) in AGENTS.values():
                return choose_agent(base)
    return choice


def _inherited(preset: dict[str, Any], agent: Any, parent: Any) -> dict[str, Any]:
    """The parent's preset, without what the subclass has a default of its own for, or no option."""
    kinds = [(agent, parent), (agent.Config, parent.Config)]
    added = [base for own, theirs in kinds for base in own.__mro__ if base not in theirs.__mro__]
    declared = {name for base in added for name in vars(base)}
    own = {name for name in ("steps", "num_envs") if f"default_{name}" in declared}
    own |= {name for name in parent.Config.fields if name in declared or name not in agent.Config.fields}
    kept = {name: value for name, value in preset.items() if name not in own}
    for name in own & set(preset):
        field = agent.Config.fields.get(name)
        if isinstance(field, PartOption) and isinstance(theirs := parent.Config.fields[name], PartOption):
            # Of the same part, the options that the subclass leaves open are still tuned.
            default, tuned = nest(as_table(field.default)), nest(as_table(preset[name]))
            if name_of(default["name"]) == name_of(tuned.get("name", as_table(theirs.default)["name"])):
                kept[name] = merge(tuned, default)
    return kept


def _applicable(preset: dict[str, Any], given: Mapping[str, Any], config: type[Options]) -> dict[str, Any]:
    """The preset without the settings that the user's choices make pointless."""
    dropped = set()
    if RunConfig(seconds=given.get("seconds")).seconds is not None:
        dropped.add("steps")
    if str(given.get("eval_episodes")) == "0":
        dropped.add("eval_every")
    for kind, field in config.fields.items():
        if isinstance(field, PartOption) and kind in preset and kind in given:
            tuned = as_table(preset[kind]).get("name", as_table(field.default)["name"])
            chosen = as_table(given[kind]).get("name", tuned)
            if name_of(chosen) != name_of(tuned):
                dropped.add(kind)
    return {name: value for name, value in preset.items() if name not in dropped}


def _for_hardware(config: type[Options], given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults under which a robot neither jerks nor waits in mid-episode."""
    defaults: dict[str, Any] = {"train_between": "auto"}
    if "warmup_policy" in config.fields:
        defaults["warmup_policy"] = "gentle"
    elif issubclass(config, OnPolicyConfig) and "distribution" in config.fields:
        defaults["distribution"] = {"log_std": GENTLE_LOG_STD}
        if as_table(given.get("distribution", {})).get("name", "auto") in ("auto", "gaussian"):
            return defaults
    return {name: value for name, value in defaults.items() if name not in given}


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping | Part | Options)


def _overridden(dotted: str, given: Mapping[str, Any]) -> bool:
    head, _, rest = dotted.partition(".")
    if head not in given:
        return False
    return not rest or _overridden(rest, nest(as_table(given[head])))


def _take(kind: Any, settings: dict[str, Any]) -> Any:
    return kind(**{name: settings.pop(name) for name in kind.fields if name in settings})

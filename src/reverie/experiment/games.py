"""What a run settles about an env with several players: its policies, and whom it is scored against."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

from reverie.agents.base import Agent
from reverie.agents.team import Team
from reverie.core import players
from reverie.core.errors import ReverieError
from reverie.core.protocols import Env
from reverie.core.records import Spec
from reverie.core.seeding import child_seed, forked
from reverie.envs.config import EnvConfig
from reverie.envs.opponents import AUTO, LEAGUE, RANDOM
from reverie.envs.source import as_shown
from reverie.envs.teams import Role, RoleEnv, roles_in
from reverie.envs.versus import take_early_rewards
from reverie.envs.wrappers import is_unrepeatable
from reverie.experiment.kept_opponents import as_kept
from reverie.experiment.recipe import Recipe, build_agent
from reverie.flows.collector import Collector
from reverie.nets.random_policy import RandomPolicy

Opened = TypeVar("Opened", bound=Env | None)
PROBED_TICKS = 2000
PROBED_REWARDS = 10


def config_of_all_players(recipe: Recipe) -> EnvConfig:
    """Separate policies each stack their own frames and actions, from one plain env."""
    config = recipe.env_config
    if recipe.run_config.policies == "shared":
        return config.replace(opponent=as_kept(config.opponent, recipe.run_config.out))
    return config.replace(agent_ids=False, frame_stack=1, action_history=0)


def build_learner(recipe: Recipe, spec: Spec) -> Agent:
    """The recipe's agent, or a team of them."""
    run, config = recipe.run_config, recipe.env_config
    if run.policies == "shared":
        if spec.kinds:
            raise ReverieError(_unequal_spaces(spec, spec.players, "one policy"))
        return build_agent(recipe.agent.source, spec, recipe.agent_config, run.seed)
    players.check_has_players(spec, "policies")
    members = {}
    for name, names in roles_in(spec.players, by_name=run.policies == "roles").items():
        if len(_kinds_of(spec, names)) > 1:
            raise ReverieError(_unequal_spaces(spec, names, f"the role {name}"))
        env = as_shown(
            RoleEnv(Role(spec, names).spec), config.agent_ids, config.frame_stack, config.action_history
        )
        try:
            members[name] = build_agent(
                recipe.agent.source, env.spec, recipe.agent_config, child_seed(run.seed, name)
            )
        except ReverieError as error:
            raise ReverieError(f"For {name}: {error}") from error
    return Team(spec, members).to(spec.device).eval()


def _kinds_of(spec: Spec, names: tuple[str, ...]) -> list[str]:
    return list(
        dict.fromkeys(kind for name, kind in zip(spec.players, spec.kinds, strict=False) if name in names)
    )


def _unequal_spaces(spec: Spec, names: tuple[str, ...], shared: str) -> str:
    own = players.without_keys(spec)
    first, second = _kinds_of(spec, names)[:2]
    role = "observation" if own.observation_space[first] != own.observation_space[second] else "action"  # type: ignore[index]
    spaces = getattr(own, f"{role}_space")
    return (
        f"The agents share {shared}, but {first} has the {role} space {spaces[first]} and {second} has "
        f"{spaces[second]}. Set policies to separate, or pad them to one space."
    )


def settings_of_team(recipe: Recipe, team: Team) -> dict[str, Any]:
    """An option that the members have settled in different ways is stored as it was given."""
    first, *others = (member.config.record() for member in team.members.values())
    given = recipe.agent_config.record()
    agreed = {name: value for name, value in first.items() if all(each[name] == value for each in others)}
    shown = {
        name: getattr(recipe.env_config, name) for name in ("agent_ids", "frame_stack", "action_history")
    }
    return {"agent": recipe.agent.name} | shown | given | agreed


def opponent_in_evaluation(recipe: Recipe) -> Any:
    """It is still `auto` if that depends on the game."""
    chosen, in_training = recipe.run_config.eval_opponent, recipe.env_config.opponent
    if recipe.run_config.policies != "shared":
        return None
    if chosen != AUTO or in_training is None:
        return chosen
    return RANDOM if in_training == LEAGUE else in_training


def open_against(opponent: Any, open_env: Callable[[Any], Opened]) -> tuple[Opened, Any]:
    """An env to evaluate on, and its opponent. For `auto`, that is random in a zero-sum game."""
    if opponent != AUTO:
        return open_env(opponent), opponent
    env = open_env(None)
    if env is None:
        return env, AUTO
    with ExitStack() as unless_kept:
        unless_kept.callback(env.close)
        if is_unrepeatable(env) or not is_zero_sum(env):
            unless_kept.pop_all()
            return env, None
    return open_env(RANDOM), RANDOM


def is_zero_sum(env: Env) -> bool:
    """Whether it has two players with equal spaces, whose rewards cancel in some games of random play."""
    spec = env.spec
    if len(spec.players) != 2 or spec.kinds:
        return False
    collector = Collector(env, RandomPolicy(spec))
    sums, sizes = np.zeros((2, spec.num_envs // 2))
    rewards = 0
    with forked(spec.device, seed=0):
        collector.begin(seed=0)
        for _ in range(PROBED_TICKS):
            step = collector.tick()
            ready, paid = (each.numpy(force=True).reshape(-1, 2) for each in (step.ready, step.reward))
            early_reward, is_walkover = take_early_rewards(env, ready)
            paid = paid + early_reward
            sums += paid.sum(1)
            sizes += np.abs(paid).sum(1)
            # In a game of turns, a player is paid only when it is next asked.
            is_settled = (ready | is_walkover).all(1)
            if (is_settled & (np.abs(sums) > 1e-5 * sizes)).any():
                return False
            rewards += int((is_settled & paid.any(1)).sum())
            if rewards >= PROBED_REWARDS:
                break
    return rewards > 0

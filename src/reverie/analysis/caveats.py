"""Checks of a comparison: errors for what makes it wrong, and warnings for what weakens it."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from reverie.analysis.scores import BUDGET_TOLERANCE, Score
from reverie.core.errors import ReverieError
from reverie.envs.atari.games import game_of
from reverie.experiment.run_config import MACHINE_SETTINGS, RunConfig

ENOUGH_SEEDS = 3
MOST_NAMED = 5
PROTOCOL = ("sticky", "noop_max", "fire_reset", "life_loss", "max_frames", "full_action_space")
SHAPE_THE_LEARNING = {"init_from", "demos", "init_parts", "actors", "queue_depth"}
# What two seeds of one arm may differ in.
NO_PART_OF_AN_ARM = {*RunConfig.fields, *MACHINE_SETTINGS, "preset"} - SHAPE_THE_LEARNING


def refuse_faults(scores: list[Score]) -> None:
    if offline := [score.origin for score in scores if score.score is None and score.status == "unscored"]:
        raise ReverieError(
            f"These runs were never scored in an env: {named(offline)}. "
            "Compare the results of reverie.evaluate for them, or leave them out."
        )
    if unscored := [score.origin for score in scores if score.score is None]:
        raise ReverieError(
            f"These runs have no score yet: {named(unscored)}. Finish them, or leave them out."
        )
    for (agent, env, seed), same in grouped(scores, lambda each: (each.agent, each.env, each.seed)).items():
        if len(same) > 1:
            options = _differing(same)
            fix = f"To keep them apart, pass --by {','.join(options)}." if options else "Leave one out."
            raise ReverieError(
                f"Seed {seed} of {agent} on {env} is there twice: "
                f"{same[0].origin} and {same[1].origin}. {fix}"
            )
    for kind in ("agent", "env"):
        firsts = {getattr(score, kind): score for score in reversed(scores)}
        for alike in grouped(firsts, _folded).values():
            if len(alike) > 1:
                both = " and ".join(f"'{name}' ({firsts[name].origin})" for name in alike[:2])
                raise ReverieError(
                    f"The {kind}s {both} differ only in letter case or width. Write them alike, or apart."
                )


def caveats(scores: list[Score]) -> Iterator[str]:
    arms = grouped(scores, lambda each: (each.agent, each.env))
    yield from _of_seeds(arms)
    if unfinished := [f"{each.origin} ({each.status})" for each in scores if each.status != "finished"]:
        yield (
            "These runs are unfinished or lack a final evaluation, so their latest return counts: "
            f"{named(unfinished)}."
        )
    for (agent, env), own in arms.items():
        if options := _differing(own):
            yield (
                f"The runs of {agent} on {env} differ in {named(options)}, and are pooled. "
                "--by keeps them apart."
            )
    if over := [f"{each.origin} ({each.cost:,.4g})" for each in scores if _breaks_its_limit(each)]:
        yield f"These runs cost more than their cost_limit, so their returns flatter them: {named(over)}."
    yield from _of_budgets(scores)
    yield from _of_protocols(scores)
    yield from _of_tasks(scores)


def _breaks_its_limit(score: Score) -> bool:
    limit = score.settings.get("cost_limit")
    return score.cost is not None and isinstance(limit, int | float) and score.cost > limit


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _of_seeds(arms: dict[Any, list[Score]]) -> Iterator[str]:
    fewest = min(map(len, arms.values()))
    if fewest == 1:
        yield "Too few seeds: with 1 seed on a task, the variance is unknown, so the intervals are unbounded."
    elif fewest < ENOUGH_SEEDS:
        yield f"Too few seeds: with {fewest} on a task, the intervals say little. Use {ENOUGH_SEEDS} or more."
    most = {
        agent: max(len(arms[key]) for key in keys)
        for agent, keys in grouped(arms, lambda key: key[0]).items()
    }
    seeds_of = grouped((score for own in arms.values() for score in own), lambda each: each.agent)
    short: list[str] = []
    for (agent, env), own in arms.items():
        if len(own) < most[agent] and len(short) <= MOST_NAMED:
            lacking = sorted({each.seed for each in seeds_of[agent]} - {each.seed for each in own})
            short.append(f"{agent} on {env} (no seed {named(lacking)})")
    if short:
        listed = ", ".join(short[:MOST_NAMED]) + " and more" * (len(short) > MOST_NAMED)
        yield f"Scores are missing, beside the same agent's other tasks: {listed}."
    elif len(set(most.values())) > 1:
        counts = named(f"{name} {count}" for name, count in most.items())
        yield f"The agents have unequal numbers of seeds: {counts}."


def _of_budgets(scores: list[Score]) -> Iterator[str]:
    unequal = []
    for env, own in grouped(scores, lambda each: each.env).items():
        steps = [score.steps for score in own if score.steps is not None]
        if steps and max(steps) > BUDGET_TOLERANCE * min(steps):
            unequal.append(f"{env} ({min(steps):,} to {max(steps):,} steps)")
    if unequal:
        yield f"The budgets are unequal on {named(unequal)}. --at-steps compares at one."


def _of_protocols(scores: list[Score]) -> Iterator[str]:
    atari = [
        score.settings for score in scores if game_of(score.env) and "env_kwargs.sticky" in score.settings
    ]
    values = {name: sorted({str(each.get(f"env_kwargs.{name}")) for each in atari}) for name in PROTOCOL}
    if differing := [f"{name} is {' or '.join(found)}" for name, found in values.items() if len(found) > 1]:
        yield f"The Atari protocols differ, so the scores are not comparable: {'; '.join(differing)}."


def _of_tasks(scores: list[Score]) -> Iterator[str]:
    runs = [score for score in scores if "agent" in score.settings]
    for env, own in grouped(runs, lambda each: each.env).items():
        if env.startswith("<object"):
            yield f"{env} is only the type of an env instance, so these runs may be on different tasks."
        if options := [name for name in _differing(own) if _is_of_the_task(name, env)]:
            yield f"The runs on {env} are not on the same task: they differ in {named(options)}."
        if len(sources := {score.source for score in own} - {None}) > 1:
            kinds = "; ".join(sorted(map(str, sources)))
            yield f"The scores on {env} come from different kinds of episode: {kinds}."


def _is_of_the_task(option: str, env: str) -> bool:
    """Atari's options have a warning of their own."""
    return option in ("max_episode_steps", "eval_env") or (
        option.startswith("env_kwargs.") and not game_of(env)
    )


def _differing(scores: list[Score]) -> list[str]:
    settings = [score.settings for score in scores if "agent" in score.settings]
    names = dict.fromkeys(name for each in settings for name in each)
    own = [name for name in names if name.partition(".")[0] not in NO_PART_OF_AN_ARM]
    return [name.removesuffix(".name") for name in own if len({str(each.get(name)) for each in settings}) > 1]


def grouped(items: Iterable[Any], key: Callable[[Any], Hashable]) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def named(names: Iterable[str]) -> str:
    listed = list(names)
    more = f" and {len(listed) - MOST_NAMED:,} more" if len(listed) > MOST_NAMED else ""
    return ", ".join(listed[:MOST_NAMED]) + more

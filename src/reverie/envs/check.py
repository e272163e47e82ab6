"""Finding what is wrong with an env, by random play, before a run is spent on it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.utils.env_checker import data_equivalence

from reverie.core import spaces, tree
from reverie.core.errors import ReverieError, ReverieWarning
from reverie.core.masks import Choices, mask_of
from reverie.core.options import Options, nest, option
from reverie.core.protocols import Env, State
from reverie.core.records import Spec
from reverie.core.seeding import child_seed, forked
from reverie.core.terminal import without_colours
from reverie.core.tree import find_non_finite
from reverie.envs.config import EnvConfig
from reverie.envs.faults import describe_exception
from reverie.envs.source import EnvSource, is_instance
from reverie.envs.typed_options import keeping_text
from reverie.envs.wrappers import can_restore, count_faults, layer_with
from reverie.nets.actions import bounded
from reverie.nets.features import is_image
from reverie.nets.random_policy import RandomPolicy

REPEATED_STEPS = 200


class CheckConfig(Options):
    live: bool = option(False, "The env is real hardware: look at its spaces, and move nothing.")
    steps: int = option(1500, "Random steps to take.", low=1, high=10**7)
    seed: int = option(0, "Seed of the episodes and of the random actions.", low=0)
    max_episode_steps: int | None = option(None, "Truncate episodes here, as in training.", low=1)
    env_kwargs: dict[str, Any] = option({}, "The env's own options: --env-kwargs.NAME VALUE.")


@dataclass
class CheckReport:
    """Errors break training. Warnings cost something, such as an exact resume."""

    env: str
    facts: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.errors

    def __str__(self) -> str:
        verdict = f"{self.env} is ready for training." if self.ok else f"{self.env} cannot be trained on yet."
        findings = [f"error: {text}" for text in self.errors] + [f"warning: {text}" for text in self.warnings]
        return "\n".join([*self.facts, *findings, verdict])


def check_env(env: Any, **options: Any) -> CheckReport:
    """Inspect an env's spaces and play random episodes in it. With `live=True` nothing is moved.

    The report has `ok`, `errors`, `warnings` and `facts`.
    """
    options = nest(options)
    if "env_kwargs" in options:
        options["env_kwargs"] = keeping_text(env, options["env_kwargs"])
    config = CheckConfig(**options)
    opening = {name: getattr(config, name) for name in ("max_episode_steps", "live", "env_kwargs")}
    source = EnvSource(env, EnvConfig(device="cpu", **opening))
    report = CheckReport(source.name)
    with _reporting(report), forked(torch.device("cpu"), config.seed):
        _probe(source, config, report)
    report.errors = list(dict.fromkeys(report.errors))
    report.warnings = list(dict.fromkeys(report.warnings))
    return report


def _probe(source: EnvSource, config: CheckConfig, report: CheckReport) -> None:
    """The env is opened as a run opens it, so the two agree on what is a fault."""
    with _opened(source) as env:
        _inspect_spaces(env.spec, report)
        if config.live:
            report.facts.append("Live: the env was neither reset nor stepped.")
            return
        history = play_at_random(env, config.steps, config.seed, report)
        if report.errors or layer_with(env, "sub_envs") is None:
            return
        if not source.copyable:
            check_repeats(env, history, config.seed, report)
            return
        state = env.state_dict()  # type: ignore[attr-defined]
    with _opened(source) as copy:
        check_repeats(copy, history, config.seed, report)
    with _opened(source) as copy:
        check_resumes(copy, state, report)


@contextmanager
def _opened(source: EnvSource) -> Iterator[Env]:
    env = source.open()
    try:
        yield env
    finally:
        if not is_instance(source.env):
            env.close()


@contextmanager
def _reporting(report: CheckReport) -> Iterator[None]:
    """Whatever the env raises or warns of is a finding."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except ReverieError as error:
            report.errors.append(str(error))
        except Exception as error:
            report.errors.append(describe_exception(error))
    report.warnings += [
        without_colours(str(each.message)) for each in caught if issubclass(each.category, UserWarning)
    ]


def _inspect_spaces(spec: Spec, report: CheckReport) -> None:
    report.facts += [f"observations: {spec.observation_space}", f"actions: {spec.action_space}"]
    for path, leaf in spaces.leaves(spec.action_space):
        if isinstance(leaf, Box) and not bounded(leaf).all():
            report.warnings.append(
                f"{spaces.label('The action', path)} has no finite bounds, which SAC needs."
            )
    for path, leaf in spaces.leaves(spec.observation_space):
        if is_image(leaf, spec.frame_stack) and leaf.dtype != np.uint8:
            report.warnings.append(
                f"{spaces.label('The observation', path)} is an image of {leaf.dtype}. It takes "
                "more memory than uint8."
            )


def check_repeats(env: Env, history: list[Any], seed: int, report: CheckReport) -> None:
    repeated = _play(env, len(history) - 1, seed)
    if not data_equivalence(history, repeated, exact=True):
        report.warnings.append(
            "The same seed and actions gave other results, so runs cannot be repeated. Call "
            "super().reset(seed=seed), and draw from self.np_random. Only the first reset gets a seed."
        )


def check_resumes(env: Any, state: State, report: CheckReport) -> None:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ReverieWarning)
        env.load_state_dict(state)
    report.warnings += [
        f"A resume would say: {each.message}" for each in caught if each.category is ReverieWarning
    ]


def play_at_random(env: Env, steps: int, seed: int, report: CheckReport) -> list[Any]:
    """Returns the first steps, as arrays."""
    stats = _PlayStats()
    history = _play(env, steps, seed, stats)
    report.facts.append(f"{stats.decisions:,} random steps ended {stats.endings:,} episodes.")
    if not stats.decisions:
        report.errors.append(f"No slot gave the result of a decision in {steps:,} ticks.")
        return history
    if not stats.endings and (faults := count_faults(env)) > 1:
        report.errors.append(f"The env failed {faults:,} times, and ended no episode in good order.")
    elif not stats.endings and (env.spec.max_episode_steps or steps + 1) > steps:
        report.warnings.append(
            f"No episode ended in {steps:,} steps. If none ever does, set max_episode_steps."
        )
    if not stats.rewarded:
        report.warnings.append("Every reward was 0. An agent learns nothing until it finds one that is not.")
    if not stats.moved:
        report.warnings.append("The observation never changed.")
    report.warnings += stats.out_of_bounds.values()
    if not can_restore(env):
        report.facts.append("It has no state_dict, so a resumed run starts new episodes.")
    return history


class _PlayStats:
    decisions = 0
    endings = 0
    rewarded = False
    moved = False
    _first_seen: list[np.ndarray] | None = None

    def __init__(self) -> None:
        self.out_of_bounds: dict[spaces.Path, str] = {}

    def check_bounds(self, space: Any, obs: Any) -> None:
        for path, leaf in spaces.leaves(space):
            if not isinstance(leaf, Box) or path in self.out_of_bounds:
                continue
            values = spaces.at(obs, path).numpy()
            with np.errstate(over="ignore"):
                outside = (values < leaf.low.astype(values.dtype)) | (values > leaf.high.astype(values.dtype))
            if outside.any():
                self.out_of_bounds[path] = (
                    f"{spaces.label('The observation', path)} holds {values[outside].flat[0]:.6g}, outside "
                    f"the bounds of {leaf}. Training takes it as it is."
                )

    def note_motion(self, leaves: list[np.ndarray]) -> None:
        """Compare the ready slots' observations with the first one that any slot showed."""
        if not len(leaves[0]):
            return
        if self._first_seen is None:
            self._first_seen = [rows[0] for rows in leaves]
        self.moved |= any((rows != seen).any() for rows, seen in zip(leaves, self._first_seen, strict=True))


def _play(env: Env, ticks: int, seed: int, stats: _PlayStats | None = None) -> list[Any]:
    stats = stats or _PlayStats()
    spec = env.spec
    # Gymnasium's own draws overflow on the widest bounds.
    policy = RandomPolicy(spec)
    history = []
    step = env.reset(seed)
    for tick in range(ticks + 1):
        step = tree.map_leaves(lambda leaf: leaf.cpu().clone(), step)
        ready = step.ready
        shown = tree.take(
            {"observation": step.obs, "reward": step.reward, "cont": step.cont}, ready.nonzero().squeeze(1)
        )
        if fault := find_non_finite(shown, ""):
            raise ReverieError(f"The {fault[0]} held {fault[2]} after {tick} steps.")
        arrays = [leaf.numpy() for _, leaf in tree.named_leaves(shown["observation"])]
        if tick <= REPEATED_STEPS:
            history.append((arrays, shown["reward"].numpy(), step.last.numpy()))
        stats.decisions += int((ready & ~step.first).sum())
        stats.endings += int((ready & step.last).sum())
        stats.rewarded |= bool(shown["reward"].any())
        if (mask := mask_of(step)) is not None and (choices := Choices(spec.action_space)).width:
            choices.checked(mask, ready & ~step.last)
        stats.note_motion(arrays)
        stats.check_bounds(spec.observation_space, shown["observation"])
        if tick < ticks:
            with forked(spec.device, child_seed(seed, tick)):
                decision, _ = policy.act(step, {}, explore=True)
            step = env.step(decision.action)
    return history

"""Finding what is wrong with an env before a run is spent on it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.options import Options, nest, option
from reverie.core.protocols import Env
from reverie.core.records import Spec
from reverie.core.seeding import forked
from reverie.core.terminal import without_colours
from reverie.envs import probes
from reverie.envs.config import EnvConfig
from reverie.envs.faults import describe_exception
from reverie.envs.source import EnvSource, is_instance
from reverie.envs.typed_options import keeping_text
from reverie.envs.wrappers import layer_with
from reverie.nets.actions import bounded
from reverie.nets.features import is_image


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
        history = probes.play_at_random(env, config.steps, config.seed, report)
        if report.errors or layer_with(env, "simulators") is None:
            return
        if not source.copyable:
            probes.check_repeats(env, history, config.seed, report)
            return
        state = env.state_dict()  # type: ignore[attr-defined]
    with _opened(source) as copy:
        probes.check_repeats(copy, history, config.seed, report)
    with _opened(source) as copy:
        probes.check_resumes(copy, state, report)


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

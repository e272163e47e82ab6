"""Finding what is wrong with an env before a run is spent on it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.options import Options, nest, option
from reverie.core.records import Spec
from reverie.core.seeding import forked
from reverie.core.terminal import without_colours
from reverie.envs import probes
from reverie.envs.config import EnvConfig
from reverie.envs.source import EnvSource, is_instance
from reverie.envs.typed_options import keeping_text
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
    limited = EnvConfig(device="cpu", max_episode_steps=config.max_episode_steps)
    source = EnvSource(env, limited.replace(live=config.live, env_kwargs=config.env_kwargs))
    report = CheckReport(source.name)
    with _reporting(report), forked(torch.device("cpu"), config.seed):
        built = source.build_one()
        # Opening closes the env if it fails.
        opened = EnvSource(built, limited).open()
        try:
            _inspect_spaces(opened.spec, report)
            if config.live:
                report.facts.append("Live: the env was neither reset nor stepped.")
            elif isinstance(built, gymnasium.Env):
                probes.probe_gymnasium(built, config.steps, config.seed, report)
            else:
                probes.probe_batched(opened, config.steps, config.seed, report)
        finally:
            if not is_instance(env):
                built.close()
    report.errors = list(dict.fromkeys(report.errors))
    report.warnings = list(dict.fromkeys(report.warnings))
    return report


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
            report.errors.append(probes.describe_exception(error))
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

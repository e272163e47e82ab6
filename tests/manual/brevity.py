"""Cuts all training short, whoever asks for it. An option is lowered after its real value is checked."""

import math
from dataclasses import replace

from reverie.core import parts
from reverie.core.options import Option
from reverie.experiment import seeds
from reverie.experiment.recipe import Recipe
from reverie.sweep import executors, plan

MOST = {
    "seconds": 2.0,
    "num_envs": 4,
    "workers": 1,
    "actors": 1,
    "warmup_steps": 32,
    "rollout_steps": 64,
    "batch_size": 16,
    "epochs": 1,
    "updates_per_step": 0.25,
    "demo_updates": 4,
    "fit_updates": 4,
    "rollouts": 8,
    "iterations": 1,
    "candidates": 8,
    "capacity": 1000,
    "episodes": 2,
    "eval_episodes": 2,
    "trials": 2,
    "fresh_seeds": 1,
}
EPISODE_CAPS = ("max_steps", "eval_max_steps")
EPISODE_STEPS = 10
FEW_STEPS = 250
SEEDS = 2


def lowered(name, value):
    if name in EPISODE_CAPS:
        return EPISODE_STEPS
    if not isinstance(value, int | float):
        return value
    if name == "steps" and value > FEW_STEPS:
        # A larger budget stays larger, so that a resume has work to do.
        return min(round(6 * math.log2(value)), FEW_STEPS)
    return min(value, MOST.get(name, value))


def cut_short(monkeypatch):
    real_validate = Option.validate
    real_coerce = parts.coerce
    real_resolve = Recipe.resolve
    real_choose_seeds = seeds.choose_seeds

    def validate(option, name, value):
        return lowered(name, real_validate(option, name, value))

    def coerce(name, kind, value):
        return lowered(name, real_coerce(name, kind, value))

    def resolve(*given):
        recipe = real_resolve(*given)
        return replace(recipe, default_num_envs=lowered("num_envs", recipe.default_num_envs))

    def choose_seeds(given, first):
        return real_choose_seeds(given, first)[:SEEDS]

    monkeypatch.setattr(Option, "validate", validate)
    monkeypatch.setattr(parts, "coerce", coerce)
    monkeypatch.setattr(Recipe, "resolve", resolve)
    for module in (seeds, plan):
        monkeypatch.setattr(module, "choose_seeds", choose_seeds)
    for module in (seeds, executors):
        monkeypatch.setattr(module, "call_apart", _call_here)


def _call_here(calls, lanes):
    """Another process would not be cut short, and would take seconds to start."""
    for number, call in enumerate(calls):
        yield number, call()

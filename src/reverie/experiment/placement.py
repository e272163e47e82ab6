"""Where runs go: what `device="auto"` stands for, and how several runs share the GPUs."""

import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import torch
from gymnasium.vector import VectorEnv

from reverie.agents.base import Agent, OnPolicyConfig
from reverie.agents.preprocessing import has_images
from reverie.agents.team import Team
from reverie.core.devices import free_memory, resolve_device
from reverie.core.records import Spec
from reverie.core.seeding import forked
from reverie.envs.adapters import adapter_for, check_spaces
from reverie.envs.no_env import NO_ENV
from reverie.envs.source import EnvSource, is_instance
from reverie.envs.suites import suite_of
from reverie.envs.tensor_vector import is_batched
from reverie.experiment.experiment import count_weights
from reverie.experiment.games import build_learner, config_of_all_players
from reverie.experiment.own_secrets import load_other_policy
from reverie.experiment.recipe import Recipe
from reverie.storage.replay import DEFAULT_BYTES, DEFAULT_CAPACITY
from reverie.storage.table import row_template, size_of

# Below both, native code on a CPU should be done before a GPU's kernels are launched.
LEAST_WEIGHTS = 250_000
LEAST_SLOTS = 1024
# A process can hold only one of their envs, so none is opened for a look.
SIMULATORS = {"isaaclab", "mani_skill"}
# CUDA's context, and the workspaces of its libraries.
BYTES_OF_A_PROCESS = 2 * 10**9
# Of a weight: itself, a gradient, two moments, a target, and their copies in graphs.
BYTES_FOR_A_WEIGHT = 32
# Of an observation's byte in a batch: floats, activations and their gradients.
BYTES_FOR_AN_INPUT_BYTE = 64
# A rollout has twice its rows, and is copied when it is drained and again for the update's graph.
COPIES_OF_A_ROLLOUT = 8


def with_device(recipe: Recipe) -> Recipe:
    """The recipe with `auto` replaced by the CPU, if the GPU would be slower."""
    is_open = recipe.env_config.device.lower() == "auto" and resolve_device("auto").type == "cuda"
    if not is_open or _gains_from_a_gpu(recipe):
        return recipe
    return replace(recipe, env_config=recipe.env_config.replace(device="cpu"))


def lanes_for(recipes: Sequence[Recipe], most: int) -> list[dict[str, str]]:
    """For each run that may be under way at once, the environment variables that give it its GPU."""
    asked = [with_device(recipe) for recipe in recipes]
    on_gpus = [each for each in asked if resolve_device(each.env_config.device).type == "cuda"]
    if not on_gpus:
        return [{}] * most
    named = {
        resolve_device(each.env_config.device).index for each in on_gpus if ":" in each.env_config.device
    }
    size = max(map(_bytes_needed, on_gpus))
    gpus = sorted(named) or range(torch.cuda.device_count())
    room = {gpu: free_memory(torch.device("cuda", gpu)) for gpu in gpus}
    # If not even one fits, it is tried, and says what it lacks.
    chosen = _deal(room, size, most) or [max(room, key=room.__getitem__)]
    return [{} if named else {"CUDA_VISIBLE_DEVICES": _name_of(gpu)} for gpu in chosen]


def _deal(room: dict[int, int], size: int, most: int) -> list[int]:
    """A run for each GPU in turn, while its memory lasts."""
    return [gpu for runs in range(1, most + 1) for gpu, free in room.items() if runs * size <= free][:most]


def _name_of(gpu: int) -> str:
    """A scheduler may have chosen this process's GPUs among the machine's."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[gpu] if visible else str(gpu)


def _gains_from_a_gpu(recipe: Recipe) -> bool:
    suite, options = suite_of(recipe.env), recipe.env_config.env_kwargs
    if suite is not None and suite.suits_presets(options) and suite.runs_on_cuda(recipe.env, options):
        return True
    spec = _survey(recipe)
    if spec is None or spec.device.type != "cpu" or has_images(spec) or spec.num_envs >= LEAST_SLOTS:
        return True
    return count_weights(_sample_agent(recipe, spec)) >= LEAST_WEIGHTS


def _survey(recipe: Recipe) -> Spec | None:
    """The spec that the run will have. None if the env must not be opened for a look, or takes a device."""
    env, config = recipe.env, config_of_all_players(recipe)
    if isinstance(env, str) and env == NO_ENV:
        return None
    if is_batched(env) or (not is_instance(env) and sys.modules.keys() & SIMULATORS):
        return None
    if isinstance(env, VectorEnv):
        check_spaces(env, "single_")
        return Spec(
            observation_space=env.single_observation_space,
            action_space=env.single_action_space,
            num_envs=env.num_envs,
            device=torch.device(getattr(env, "device", None) or "cpu"),
        )
    if is_instance(env):
        adapter = adapter_for(env)
        spec = getattr(env, "spec", None) if adapter is None else adapter.spec_of(env)
        if config.central_state or config.agent_ids:
            return None
        return spec if isinstance(spec, Spec) else None
    source = EnvSource(env, config.replace(device="cpu", num_envs=None, workers=0, wait="all"))
    if not source.copyable or source.takes_device:
        return None
    with (
        warnings.catch_warnings(action="ignore"),
        forked(torch.device("cpu")),
        closing(source.open(load_policy=load_other_policy)) as opened,
    ):
        slots = config.num_envs or max(recipe.default_num_envs, opened.spec.num_envs)
        return replace(opened.spec, num_envs=slots)


def _sample_agent(recipe: Recipe, spec: Spec) -> Agent:
    with warnings.catch_warnings(action="ignore"):
        agent = build_learner(recipe, spec)
    return next(iter(agent.members.values())) if isinstance(agent, Team) else agent


def _bytes_needed(recipe: Recipe) -> int:
    """A generous guess at the GPU memory of one run."""
    spec = _survey(recipe)
    if spec is None:
        return BYTES_OF_A_PROCESS + DEFAULT_BYTES
    agent = _sample_agent(recipe, spec)
    config, template = agent.unwrapped.config, row_template(spec)
    row = size_of(template)
    is_split = getattr(config, "storage_device", None) == "cpu"
    if isinstance(config, OnPolicyConfig):
        stored = COPIES_OF_A_ROLLOUT * config.rollout_steps * row
    else:
        observation = size_of(template["obs"])
        kept = row - observation + (0 if is_split else observation // spec.frame_stack)
        capacity = config.storage.keywords().get("capacity") if "storage" in config.fields else None
        stored = capacity * kept if capacity else min(DEFAULT_CAPACITY * kept, DEFAULT_BYTES)
    batch = BYTES_FOR_AN_INPUT_BYTE * row * max(getattr(config, "batch_size", None) or 0, spec.num_envs)
    return BYTES_OF_A_PROCESS + BYTES_FOR_A_WEIGHT * count_weights(agent) + stored + batch

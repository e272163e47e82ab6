"""`export`: write the file, check it against `predict`, and only then give it its name."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box

from reverie.agents.memory import has_memory
from reverie.api import as_policy
from reverie.core import action_history, masks, spaces, tree
from reverie.core.coercion import coerce
from reverie.core.errors import ReverieError
from reverie.core.files import check_replaceable, replacing, user_path, writing
from reverie.core.records import Spec
from reverie.core.seeding import forked
from reverie.core.tree import Tree
from reverie.deploy.godot import JSON_START, write_json
from reverie.deploy.header import HEADER_START, Footprint, header_of
from reverie.deploy.program import Runner, input_names, output_names, state_size, write_onnx, write_torch
from reverie.experiment.player import Player
from reverie.experiment.policy import TrainedPolicy
from reverie.nets.features import LARGEST_BOUND, Numbers

WRITERS = {".onnx": write_onnx, ".pt2": write_torch, ".json": write_json}
# Users keep files of their own with these endings, so only one that begins as ours do is replaced.
STARTS = {".json": JSON_START, ".h": HEADER_START}
CHECKED_ROWS = 64
CHECKED_STEPS = 4
# As a fraction of half a Box's range.
TOLERANCE = 1e-3
TIMED_CALLS = 30


@dataclass(kw_only=True)
class Exported:
    """What `export` wrote, with the names of its inputs and outputs."""

    path: Path
    inputs: list[str]
    outputs: list[str]
    state_size: int
    """The floats of the state that the file takes and gives, for a policy that remembers; else 0."""
    error: float
    """The largest difference from `predict` of any float action that was checked."""
    milliseconds: float | None
    """The median time for one observation. That of a .json file or a header depends on where it runs."""
    footprint: Footprint | None = None
    """Of a C header."""


def export(policy: Any, out: str | Path, *, with_mask: bool | None = None, agent: Any = None) -> Exported:
    """Write a policy, a run or its path as .onnx, .pt2 for torch.export, .json for Godot, or .h for C.

    `with_mask` adds an input for the action mask. By default there is one if training obeyed masks that the
    observation does not hold. With `agent_ids` or separate policies, `agent` names the one to export.
    """
    path = export_path(out)
    suffix = path.suffix.lower()
    if suffix in STARTS:
        check_replaceable(path, STARTS[suffix])
    trained = as_policy(policy, "cpu")
    with_mask = coerce("with_mask", bool | None, with_mask)
    if not isinstance(trained, TrainedPolicy):
        raise ReverieError(f"export takes a trained policy, not a {type(trained).__name__}.")
    trained = trained._of_agent(agent)
    if with_mask is None:
        with_mask = trained._needs_mask
    with forked(torch.device("cpu"), 0):
        obs = _observations(trained)
        _refuse_unexportable(trained, obs, with_mask)
        mask = _masks(trained.spec) if with_mask else None
        header = header_of(trained, with_mask, path.stem) if suffix == ".h" else None
        write = WRITERS[suffix] if header is None else header.write
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            run = _write(write, trained, obs, mask, partial)
            error = max(_check(run, trained, *_rows((obs, mask), count)) for count in (1, 7, CHECKED_ROWS))
    inputs = input_names(trained, with_mask)
    return Exported(
        path=path,
        inputs=inputs,
        outputs=output_names(trained, inputs),
        state_size=state_size(trained),
        error=error,
        milliseconds=None if suffix in STARTS else _latency(run, trained, *_rows((obs, mask), 1)),
        footprint=None if header is None else header.footprint,
    )


def export_path(out: str | Path) -> Path:
    path = user_path(coerce("out", str, out))
    if path.suffix.lower() not in {*WRITERS, *STARTS}:
        raise ReverieError(f"out must end in .onnx, .pt2, .json or .h, not '{path.name}'.")
    return path


def _refuse_unexportable(policy: TrainedPolicy, obs: Tree, with_mask: bool) -> None:
    if policy.agent.is_planner and getattr(policy.agent, "can_act_without_planner", False):
        raise ReverieError(
            "This policy plans at every step, which a file cannot. Its policy network alone can be exported: "
            "pass --planner none, or load it with planner='none'. Score that first, as it may be weaker."
        )
    if policy.agent.is_planner:
        raise ReverieError(
            "A planner cannot be exported: it has no policy network, and searches its model at every step. "
            "Record it with `reverie eval RUN --record`, and export a bc clone of that."
        )
    if with_mask and not masks.choice_counts(policy.spec.action_space):
        raise ReverieError(
            f"with_mask needs discrete actions, but this policy's are {policy.spec.action_space}."
        )
    player = Player(policy, deterministic=True, takes_stacks=True)
    player.predict(obs, action_mask=None)
    carries = (player._carry, policy.initial(CHECKED_ROWS))
    if has_memory(policy.agent.unwrapped.config):
        carries = tuple(carry["noise"] for carry in carries)
    if not all(map(torch.equal, *map(tree.leaves, carries))):
        raise ReverieError(
            "This policy cannot be exported: it remembers earlier steps in a carry of its own, and a file "
            "keeps only what memory and action_history do."
        )


def _write(
    write: Callable[..., Runner], policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None, path: Path
) -> Runner:
    try:
        return write(policy, _rows(obs, 3), _rows(mask, 3), path)
    except (ReverieError, OSError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise ReverieError(
            "This policy cannot be exported. A part of your own may branch on a tensor, or call len() on a "
            f"batch where shape[0] is needed. PyTorch says: {cause}"
        ) from error


def _check(run: Runner, policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None) -> float:
    """A policy that remembers plays several steps, with the observations moved on by a row in each."""
    player = Player(policy, deterministic=True, takes_stacks=True)
    state = _first_state(policy, obs)
    errors = []
    for _ in range(1 if state is None else CHECKED_STEPS):
        found = run(obs, state, mask)
        state = None if state is None else found.pop()
        errors.append(_compare(policy.spec.action_space, found, player.predict(obs, action_mask=mask)))
        obs = spaces.map_space(lambda _, rows: np.roll(rows, 1, axis=0), policy._given_space, obs)
    return max(errors)


def _first_state(policy: TrainedPolicy, obs: Tree) -> np.ndarray | None:
    path, _ = next(spaces.leaves(policy._given_space))
    return (
        np.zeros((len(spaces.at(obs, path)), state_size(policy)), np.float32) if policy._remembers else None
    )


def _compare(space: Space, actions: list[np.ndarray], predicted: Any) -> float:
    expected = spaces.to_arrays(space, predicted)
    largest = 0.0
    for (path, leaf), found in zip(spaces.leaves(space), actions, strict=True):
        wanted = spaces.at(expected, path)
        gaps = np.abs(found.reshape(wanted.shape).astype(float) - wanted).reshape(len(wanted), -1)
        if isinstance(leaf, Box):
            half_range = (leaf.high.astype(float) - leaf.low).ravel() / 2
            allowed = TOLERANCE * np.where(half_range < LARGEST_BOUND, half_range, 1)
            # A narrow range far from 0 has few floats in it.
            rounding = np.spacing(
                np.abs(wanted).astype(np.float16 if leaf.dtype == np.float16 else np.float32)
            )
            wrong = ~(gaps <= np.maximum(allowed, rounding.reshape(gaps.shape)))
            if leaf.dtype.kind == "f":
                largest = max(largest, float(gaps.max()))
        else:
            wrong = gaps > 0
        # Rounding may settle one near tie the other way.
        if wrong.any(1).sum() > 1:
            raise ReverieError(
                f"The exported file was not kept: it acts unlike predict on {wrong.any(1).sum()} of "
                f"{len(wanted)} observations."
            )
    return largest


def _observations(policy: TrainedPolicy) -> Tree:
    """Near those that it was trained on, where its normalisers know them, and in the space's own types."""
    generator = np.random.default_rng(0)
    leaves = dict(spaces.leaves(policy._given_space))
    inputs = getattr(policy.agent.unwrapped, "inputs", None)
    converters = {} if inputs is None else dict(zip(inputs.paths, inputs.converters, strict=True))
    within = (action_history.OWN_KEY,) if policy.spec.history_made_dict or policy.spec.keys_made_dict else ()
    arrays = []
    for index, (path, leaf) in enumerate(leaves.items()):
        shape = (CHECKED_ROWS, *leaf.shape)
        if isinstance(leaf, Box) and np.issubdtype(leaf.dtype, np.floating):
            values = generator.normal(size=shape)
            converter = converters.get((*within, *path))
            if isinstance(converter, Numbers) and converter.normalizer is not None:
                scale, mean = (
                    each.numpy(force=True) for each in (converter.normalizer.scale, converter.normalizer.mean)
                )
                values = values / scale.reshape(leaf.shape) + mean.reshape(leaf.shape)
            arrays.append(np.clip(values, leaf.low, leaf.high).astype(leaf.dtype))
        else:
            sampler = copy.deepcopy(leaf)
            sampler.seed(index)
            arrays.append(np.array([sampler.sample() for _ in range(CHECKED_ROWS)], leaf.dtype))
    return spaces.assemble(list(leaves), arrays)


def _masks(spec: Spec) -> np.ndarray:
    """Each allows the choices that drew above a half, and the highest of each component."""
    choices = masks.Choices(spec.action_space)
    drawn = torch.rand(CHECKED_ROWS, choices.width)
    return ((drawn > 0.5) | (drawn == choices.highest(drawn))).numpy()


def _rows(arrays: Any, count: int) -> Any:
    if isinstance(arrays, tuple):
        return tuple(_rows(each, count) for each in arrays)
    if isinstance(arrays, dict):
        return {key: _rows(each, count) for key, each in arrays.items()}
    return None if arrays is None else arrays[:count]


def _latency(run: Runner, policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None) -> float:
    state = _first_state(policy, obs)
    seconds = []
    for _ in range(TIMED_CALLS):
        began = time.perf_counter()
        run(obs, state, mask)
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds)

"""A policy's description as JSON, for the Godot add-on's reverie_policy.gd. docs/export.md has the format."""

import json
from pathlib import Path

import numpy as np

from reverie.core.tree import Tree
from reverie.deploy.description import describe, refusal
from reverie.deploy.program import Runner
from reverie.deploy.reference import run_described
from reverie.experiment.policy import TrainedPolicy

VERSION = 1
# A runner of the first version would ignore the key `mask`, so it must refuse such a file.
VERSION_WITH_MASK = 2
JSON_START = b'{"format": "reverie-mlp"'
KIND = "A .json file"


def write_json(policy: TrainedPolicy, obs: Tree, mask: np.ndarray | None, path: Path) -> Runner:
    if policy._remembers:
        raise refusal(KIND, "it remembers earlier steps")
    described = describe(policy, KIND)
    del described["state"]
    # The runner obeys any mask that it is given, so the file says only what to do without one.
    if mask is not None and policy._needs_mask:
        described["mask"] = "required"
    head = {"format": "reverie-mlp", "version": VERSION_WITH_MASK if "mask" in described else VERSION}
    path.write_text(json.dumps(head | described, allow_nan=False), encoding="utf-8")
    stored = json.loads(path.read_bytes())
    return lambda obs, state, mask: run_described(stored, obs, state, mask)

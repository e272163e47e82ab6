"""Runs stored in every format version still load, resume with all their state, and serve as a config file."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import reverie as rv
from reverie.agents import AGENTS
from reverie.agents.base import Agent
from reverie.core.state import load_attribute_state
from reverie.experiment import folder, tensor_file
from reverie.experiment.migrations import MIGRATIONS, newest_version
from reverie.experiment.run_state import RunState
from reverie.explore.intrinsic import BONUSES
from reverie.models import MODELS
from tests.experiment.helpers import checkpoints, rows, settings, summary
from tests.formats.make_samples import SAMPLES, answer
from tests.quick import long, long_except

HERE = Path(__file__).parent
STORED = sorted(HERE.glob("v*/*"))
# Its env is the emulator, which takes minutes to compile.
ATARI = HERE / "v1" / "a2c"
# Other samples, which are resumed by default, hold the same kinds of state in the same version.
ALIKE = {
    HERE / "v1" / name for name in ("drac", "drdaac", "drq-v2", "dyna", "dqn", "mpc", "mpc-known", "sac")
}
ALIKE |= {HERE / "v1" / "sac-discrete", HERE / "v2" / "ppo", HERE / "v2" / "sac", HERE / "v3" / "td3"}
CLOCK = "/flow/status/seconds"
# What some samples are too old to hold, and may start afresh. Other new state needs a migration.
MAY_BE_LACKING = re.compile(r"/settings/.*|/flow/(attached_hooks/diagnostics/.*|collector/env/logs/\d+/idle)")
# Version 1 kept neither an env's attributes nor its faults.
STARTS_AFRESH = re.compile(r"/flow/collector/(env_faults|env/logs/\d+/own)|/scorer/env_attributes")


def samples(quick=STORED):
    ids = [f"{path.parent.name}-{path.name}" for path in STORED]
    return pytest.mark.parametrize("sample", long_except(quick, STORED), ids=ids)


def version_of(file):
    with safe_open(file, framework="pt") as opened:
        return json.loads(opened.metadata()[tensor_file.HEADER_KEY])["version"]


def here_alone(sample):
    """Actors take seconds to start, and a run may go on without them."""
    return {"actors": 0} if settings(sample).get("actors") else {}


def leaves(value, path=""):
    """By path. A tensor of one number is that number."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        return {at: leaf for key, item in value.items() for at, leaf in leaves(item, f"{path}/{key}").items()}
    if isinstance(value, torch.Tensor | np.ndarray):
        # As bytes, so that NaN equals NaN.
        array = torch.as_tensor(value).detach().contiguous()
        return {path: (array.dtype, array.shape, array.numpy().tobytes()) if array.ndim else array.item()}
    return {path: value}


def unequal_leaves(first, second):
    first, second = leaves(first), leaves(second)
    shared = first.keys() & second.keys()
    unequal = {at for at in shared if first[at] != second[at] and repr(first[at]) != repr(second[at])}
    return sorted((first.keys() ^ second.keys()) | unequal)


def test_every_version_of_every_format_has_a_sample():
    stored = {
        "checkpoint": {version_of(checkpoints(sample)[-1]) for sample in STORED},
        "policy": {version_of(sample / "policy.safetensors") for sample in STORED},
        "config": {settings(sample)["version"] for sample in STORED},
    }
    assert stored == {kind: set(range(1, newest_version(kind) + 1)) for kind in MIGRATIONS}
    assert {summary(sample)["version"] for sample in STORED} == set(range(1, folder.SUMMARY_VERSION + 1))


def test_every_agent_model_and_family_of_bonuses_has_a_sample():
    def chosen(kind):
        return {settings(sample).get(kind, {}).get("name") for sample in STORED} - {None, "none"}

    def modules(names):
        return {BONUSES[name].partition(":")[0] for name in names}

    assert {sample.name for sample in STORED} == set(SAMPLES)
    assert {settings(sample)["agent"] for sample in STORED} == set(AGENTS)
    assert chosen("model") == set(MODELS)
    assert modules(chosen("intrinsic")) == modules(set(BONUSES) - {"none"})


@samples()
def test_a_stored_policy_acts_as_it_did(sample):
    expected = json.loads((sample / "expected.json").read_text())
    policy = rv.load(sample)
    if isinstance(policy.agent, rv.MPC):
        # Its decisions are compiled, and a search magnifies the rounding of nearly equal returns.
        np.testing.assert_allclose(answer(policy, expected["observations"]), expected["actions"], atol=1e-3)
        policy = rv.load(sample, capture=False)
    np.testing.assert_allclose(answer(policy, expected["observations"]), expected["actions"], atol=1e-5)


@samples()
def test_no_stored_attribute_of_an_agent_has_been_renamed(sample, monkeypatch):
    """An agent takes any attribute, as a callback may have set it. The samples had no such callback."""
    monkeypatch.setattr(Agent, "set_extra_state", load_attribute_state)
    agent, stored = rv.load(sample).agent, tensor_file.load(sample / "policy.safetensors", "policy")
    pairs = [(agent.members[role], own) for role, own in stored.get("members", {}).items()]
    for each, own in pairs or [(agent, stored)]:
        assert each.get_extra_state().keys() >= own["weights"]["_extra_state"].keys()


@samples(set(STORED) - {ATARI} - ALIKE)
@pytest.mark.parametrize("compiled", [False, long(True)])
def test_a_stored_run_resumes_with_all_of_its_state(sample, compiled, tmp_path, monkeypatch):
    restore = RunState.load_state_dict
    live = tmp_path / "live.safetensors"

    def restore_and_save(run_state, state):
        restore(run_state, state)
        tensor_file.save(live, "checkpoint", run_state.state_dict())

    monkeypatch.setattr(RunState, "load_state_dict", restore_and_save)
    # Demos are named from the repository's root.
    monkeypatch.chdir(HERE.parent.parent)
    copy = shutil.copytree(sample, tmp_path / "run")
    changes = here_alone(sample) | ({} if compiled else {"capture": False})
    run = rv.resume(copy, **changes)

    stored, restored = (tensor_file.load(file, "checkpoint") for file in (checkpoints(sample)[-1], live))
    stored["settings"] |= changes
    added = set(filter(MAY_BE_LACKING.fullmatch, leaves(restored).keys() - leaves(stored).keys()))
    afresh = [at for at, leaf in leaves(stored).items() if leaf is None and STARTS_AFRESH.fullmatch(at)]
    if not stored["flow"]["attached_hooks"]:
        # An empty table is a leaf, and the oldest samples have no diagnostics to put in it.
        afresh.append("/flow/attached_hooks")
    unequal = [at for at in unequal_leaves(stored, restored) if not at.startswith(tuple(afresh))]
    assert [at for at in unequal if at not in {CLOCK, *added}] == []
    assert leaves(restored)[CLOCK] >= leaves(stored)[CLOCK]
    assert run.summary["resumed_from"] == summary(sample)["steps"] < 120
    assert (run.summary["status"], run.summary["steps"]) == ("finished", 120)
    assert rows(copy)[:3] == rows(sample)[:3]


def test_leaves_are_compared_by_value():
    first = {"count": 3, "flag": True, "nan": float("nan"), "rows": [torch.ones(2)], "old": {}}
    second = {"count": torch.tensor(3), "flag": torch.tensor(True), "nan": torch.tensor(torch.nan)}
    assert unequal_leaves(first, second | {"rows": [torch.zeros(2)], "new": 0}) == ["/new", "/old", "/rows/0"]


def test_a_stored_entry_of_a_hub_is_pulled(tmp_path):
    expected = json.loads((HERE / "v1" / "pqn" / "expected.json").read_text())
    pulled = rv.pull(HERE / "products" / "v1" / "entry", tmp_path / "pulled")
    assert rv.load(pulled).predict(expected["observations"]).tolist() == expected["actions"]


@samples([HERE / "v1" / "ppo"])
def test_stored_settings_train(sample, tmp_path, monkeypatch):
    # Demos are named from the repository's root.
    monkeypatch.chdir(HERE.parent.parent)
    run = rv.train(config=sample / "config.toml", out=tmp_path, **here_alone(sample))
    assert (run.summary["agent"], run.summary["steps"]) == (SAMPLES[sample.name][0], 120)

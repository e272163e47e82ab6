"""A stored key that nothing takes is refused by name, wherever it lies."""

import shutil
from functools import reduce
from pathlib import Path

import pytest
import torch

import reverie as rv
from reverie.experiment import tensor_file
from tests.experiment.helpers import checkpoints, contents, stop_at
from tests.quick import tiny, train

SAMPLES = Path(__file__).parent / "v1"


def copy_of(name, tmp_path):
    return shutil.copytree(SAMPLES / name, tmp_path / "run")


def add_key(file, kind, path, key="stray"):
    state = tensor_file.load(file, kind)
    steps = [int(step) if step.isdigit() else step for step in path.split("/") if step]
    reduce(lambda value, step: value[step], steps, state)[key] = torch.zeros(1)
    tensor_file.save(file, kind, state)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        *(("ppg", path) for path in ("", "spec", "recorder", "recorder/recent/0", "scorer", "done_at")),
        *(("ppg", path) for path in ("generators", "agent", "flow", "flow/status")),
        *(("ppg", f"flow/{path}") for path in ("attached_hooks", "attached_hooks/diagnostics")),
        *(("ppg", f"flow/{path}") for path in ("storage", "collector", "collector/episodes")),
        *(("ppg", f"flow/collector/{path}") for path in ("step", "pending", "env")),
        *(
            ("td3", f"flow/attached_hooks/{path}")
            for path in ("bonuses", "bonuses/explorer/_extra_state", "warmup")
        ),
        ("td3", "flow/storage"),
        ("daac", "flow/attached_hooks/bonuses/novelty"),
        ("rainbow", "flow/storage"),
        ("mbpo", "agent/world.model._extra_state"),
        *(("mbpo", path) for path in ("flow/model_trainer", "flow/imagined")),
    ],
)
def test_a_checkpoint_is_refused_and_left_as_it_is(name, path, tmp_path):
    run = copy_of(name, tmp_path)
    add_key(checkpoints(run)[-1], "checkpoint", path)
    before = contents(run / "checkpoints")
    with pytest.raises(rv.ReverieError, match=r"checkpoints.*stray['\"]"):
        rv.resume(run)
    assert contents(run / "checkpoints") == before


@pytest.mark.parametrize("path", ["", "spec", "weights", "weights/world.model._extra_state"])
def test_a_policy_file_is_refused(path, tmp_path):
    run = copy_of("mbpo", tmp_path)
    add_key(run / "policy.safetensors", "policy", path)
    with pytest.raises(rv.ReverieError, match=r"policy\.safetensors.*stray"):
        rv.load(run)


def test_the_generator_of_another_device_is_let_go(tmp_path):
    run = copy_of("ppg", tmp_path)
    add_key(checkpoints(run)[-1], "checkpoint", "generators", "cuda")
    assert rv.resume(run, capture=False).summary["status"] == "finished"


class LateAgent(rv.PPO):
    def update(self, batch):
        self.rounds = getattr(self, "rounds", 0) + 1
        return super().update(batch)


class LateFlow(rv.OnPolicy):
    def advance(self):
        self.seen = [*getattr(self, "seen", []), self.status.steps]
        return super().advance()


def test_attributes_that_a_users_parts_assign_late_are_restored(tmp_path):
    whole = train(tmp_path / "whole").summary
    cut = tmp_path / "cut"
    rv.train(LateAgent, "CartPole-v1", flow=LateFlow, out=cut, callbacks=[stop_at(70)], **tiny())
    run = rv.resume(cut, agent=LateAgent, flow=LateFlow)
    assert run.policy.agent.rounds == rv.load(cut, agent=LateAgent).agent.rounds == whole["updates"]
    assert tensor_file.load(checkpoints(cut)[-1], "checkpoint")["flow"]["seen"][0] == 0


def test_what_a_callback_notes_on_the_agent_is_taken_up(tmp_path):
    def note(event):
        event.agent.best_so_far = 3

    train(tmp_path, callbacks=[note, stop_at(40)])
    assert rv.load(tmp_path).agent.best_so_far == 3
    assert rv.resume(tmp_path).policy.agent.best_so_far == 3

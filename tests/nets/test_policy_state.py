"""Which weights are an encoder's, a critic's, a model's, or no weights at all."""

from pathlib import Path

import pytest
import torch
from torch import nn

import reverie as rv
from reverie.experiment import tensor_file
from reverie.nets.policy_state import policy_state_dict, roles_of
from tests.agents.batches import spec_of

STORED = sorted((Path(__file__).parent.parent / "formats" / "v1").iterdir())


def weights_by_role(roles, names):
    found = {
        role: {name for name in names if f"{name}.".startswith(tuple(f"{path}." for path in paths))}
        for role, paths in roles.items()
    }
    # A model comes whole.
    model = found.pop("model", set())
    return {role: each - model for role, each in found.items() if each - model} | {"model": model}


@pytest.mark.parametrize("sample", STORED, ids=lambda path: path.name)
def test_declared_roles_are_those_that_the_first_releases_names_imply(sample):
    stored = tensor_file.load(sample / "policy.safetensors", "policy")
    names = stored["weights"]
    assert weights_by_role(roles_of(rv.load(sample).agent), names) == weights_by_role(stored["roles"], names)


class Own(rv.Agent):
    weight_roles = {"critic": ("judge",)}  # noqa: RUF012

    def __init__(self, spec, config=None):
        super().__init__(spec, config)
        self.judge = nn.Linear(1, 1, bias=False)
        self.parts = nn.ModuleDict({"encoder": nn.Linear(1, 1, bias=False)})
        self.critic_scale = nn.Parameter(torch.ones(()))
        self.head = nn.Linear(1, 1, bias=False)


def test_a_users_agent_declares_roles_or_has_them_by_name():
    agent = Own(spec_of())
    assert weights_by_role(roles_of(agent), policy_state_dict(agent)) == {
        "critic": {"judge.weight", "critic_scale"},
        "encoder": {"parts.encoder.weight"},
        "setting": {"rewards.running"},
        "model": set(),
    }

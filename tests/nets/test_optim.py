import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from reverie.core.counters import Counters
from reverie.core.schedules import Schedule
from reverie.core.status import Status
from reverie.nets import optim
from reverie.nets.optim import Adam


def loss_of(weights, inputs):
    """Its gradients come transposed, expanded and plain."""
    matrix, summed, bias = weights
    return (inputs @ matrix.T + bias).square().mean() + summed.sum()


def some_weights():
    return [nn.Parameter(torch.randn(shape)) for shape in [(3, 5), (2, 4), (3,)]]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("max_grad_norm", [None, 0.5, 8.0])
@pytest.mark.parametrize("weight_decay", [0.0, 0.3])
def test_steps_equal_pytorchs_under_a_schedule(monkeypatch, fused, max_grad_norm, weight_decay):
    if not fused:
        monkeypatch.setattr(optim, "FUSED_DEVICES", ())
    weights = some_weights()
    expected = copy.deepcopy(weights)
    settings = {"betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": weight_decay}
    ours = Adam(weights, Schedule.parse("linear:0.1:0:20"), max_grad_norm=max_grad_norm, **settings)
    theirs = (torch.optim.AdamW if weight_decay else torch.optim.Adam)(expected, **settings)
    for step in range(15):
        inputs = torch.randn(8, 5) * (1 + step % 3)
        ours.lr.step_schedules(Counters(Status(steps=step)))
        ours.minimize(loss_of(weights, inputs))
        theirs.param_groups[0]["lr"] = 0.1 * (1 - step / 20)
        theirs.zero_grad()
        loss_of(expected, inputs).backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(expected, max_grad_norm)
        theirs.step()
    assert_close(weights, expected)


def test_a_restored_optimiser_takes_the_same_step():
    weights = some_weights()
    inputs = torch.randn(8, 5)
    original = Adam(weights, 0.1)
    for _ in range(3):
        original.minimize(loss_of(weights, inputs))
    copies = copy.deepcopy(weights)
    restored = Adam(copies, 0.1)
    restored.load_state_dict(original.state_dict())
    original.minimize(loss_of(weights, inputs))
    restored.minimize(loss_of(copies, inputs))
    assert_close(copies, weights, rtol=0, atol=0)


def test_only_its_own_used_weights_move_and_each_once():
    listed_twice, unused, foreign = (nn.Parameter(torch.ones(1)) for _ in range(3))
    Adam([listed_twice, unused, listed_twice], 0.25).minimize((listed_twice * foreign).sum())
    assert [listed_twice.item(), unused.item(), foreign.item()] == pytest.approx([0.75, 1, 1])
    assert foreign.grad is None

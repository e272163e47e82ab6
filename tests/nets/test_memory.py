"""The cells against PyTorch's own, and their compiled gradients against autograd's."""

import pytest
import torch
from torch import nn

import reverie as rv
from reverie.compile.recurrence import unroll
from reverie.core.parts import Part
from reverie.core.records import History
from reverie.nets.memory import GRU, LSTM, MEMORIES, Recurrent
from tests.compile.helpers import check


def recurrent(memory, features=3, **options):
    choice = Part.choose("memory", MEMORIES, {"name": memory, **options})
    return Recurrent("policy", nn.Identity(), features, choice, action_size=2)


def copied_into(theirs, ours):
    theirs.weight_ih_l0.data = ours.input_weight.T
    theirs.weight_hh_l0.data = ours.state_weight.T
    theirs.bias_ih_l0.data = ours.bias
    theirs.bias_hh_l0.data.zero_()
    return theirs


@pytest.mark.parametrize(("ours", "theirs"), [(GRU, nn.GRU), (LSTM, nn.LSTM)])
def test_a_cell_equals_pytorchs_within_each_episode(ours, theirs):
    encoder = recurrent(ours, size=5)
    reference = copied_into(theirs(5, 5), encoder.memory)
    obs, actions = torch.randn(9, 3), torch.randn(9, 2)
    restarts = torch.tensor([[1, 0, 0, 0, 1, 0, 0, 1, 1]]).bool()
    found = encoder(History(obs=obs, previous_action=actions, restarts=restarts))
    episodes = torch.cat([obs, actions], dim=1).split([4, 3, 1, 1])
    expected = torch.cat([reference(episode)[0] for episode in episodes])
    torch.testing.assert_close(found, torch.cat([obs, expected], dim=1))


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_neither_state_nor_gradient_crosses_a_restart(memory):
    encoder = recurrent(memory, size=4)
    obs = torch.randn(6, 3)
    obs[:2] = torch.nan
    obs.requires_grad_()
    restarts = torch.tensor([[1, 0, 1, 0, 0, 0]]).bool()
    last = encoder(History(obs=obs, previous_action=torch.zeros(6, 2), restarts=restarts))[-1]
    assert last.isfinite().all()
    clean = obs.detach().nan_to_num().requires_grad_()
    last = encoder(History(obs=clean, previous_action=torch.zeros(6, 2), restarts=restarts))[-1]
    (gradient,) = torch.autograd.grad(last.sum(), clean)
    assert (gradient.abs().sum(1) > 0).tolist() == [False, False, True, True, True, True]


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_compiled_gradients_through_time_equal_autograds(memory):
    encoder = recurrent(memory, size=8)
    weights = list(encoder.parameters())
    restarts = torch.rand(3, 7) < 0.3

    def gradients(obs, actions, stored, slopes):
        history = History(obs=obs, previous_action=actions, restarts=restarts, states={"policy": stored})
        features = encoder(history)
        return features.detach(), torch.autograd.grad(features, [obs, *weights], slopes)

    stored = torch.randn(21, encoder.memory.state_size)
    obs = torch.randn(21, 3, requires_grad=True)
    check(gradients, obs, torch.randn(21, 2), stored, torch.randn(21, 11), atol=1e-5, runs=2)


def test_a_recording_does_not_grow_with_the_sequence_and_keeps_its_random_draws():
    def gradients(state, inputs, weight, unused):
        def step(state, row):
            state = (state @ weight + row * torch.randn_like(row)).tanh()
            return state.square(), state

        outputs, last = unroll(step, state, [inputs], [weight, unused])
        return last, torch.autograd.grad(outputs.sum(), [state, inputs, weight])

    sizes = []
    for length in (3, 40):
        tensors = [0.3 * torch.randn(shape) for shape in [(2, 4), (length, 2, 4), (4, 4), (1,)]]
        program = check(gradients, *[each.requires_grad_() for each in tensors], atol=1e-5)
        sizes.append(len(program.instructions))
    assert abs(sizes[1] - sizes[0]) <= 2


class Sizeless(rv.Memory):
    def __init__(self, inputs):
        super().__init__()


class Forgetful(rv.Memory):
    state_size = 4

    def __init__(self, inputs):
        super().__init__()

    def forward(self, inputs, state):
        return inputs


@pytest.mark.parametrize(
    ("memory", "options", "message"),
    [
        (Sizeless, {}, "must set state_size"),
        (
            Forgetful,
            {},
            r"an output of \[batch, features\] and a state of \[batch, 4\], but gave \[\[2, 5\]\]",
        ),
        (lambda inputs: nn.GRUCell(inputs, 4), {}, "not a subclass of reverie.Memory"),
        ("gru", {"size": 0}, "memory.size must be at least 1"),
    ],
)
def test_a_wrong_memory_is_refused_when_it_is_built(memory, options, message):
    with pytest.raises(rv.ReverieError, match=message):
        recurrent(memory, **options)

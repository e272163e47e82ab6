import pytest
import torch
from torch import nn
from torch.testing import assert_close

from reverie.nets.layers import MLP, Target


@pytest.mark.parametrize("layer_norm", [False, True])
def test_each_member_of_a_stack_is_a_perceptron_of_its_own(layer_norm):
    stack = MLP(3, (5,), 2, activation="tanh", layer_norm=layer_norm, members=2)
    inputs = torch.randn(4, 3)
    outputs = stack(inputs)
    for member in range(2):
        hidden = inputs @ stack.weight0[member] + stack.bias0[member]
        hidden = nn.LayerNorm(5)(hidden) if layer_norm else hidden
        assert_close(outputs[member], hidden.tanh() @ stack.weight1[member] + stack.bias1[member])
    assert not torch.allclose(outputs[0], outputs[1])


def test_a_target_follows_weights_slowly_and_batch_statistics_at_once():
    online = nn.BatchNorm1d(1, momentum=1.0)
    target = Target(online).train()
    online(torch.tensor([[1.0], [5]]))
    online.weight.data.fill_(5)
    target.soft_update(0.25)
    target(torch.randn(4, 1))
    network = target.network
    assert (network.weight, network.running_mean, network.running_var) == (2, 3, 8)

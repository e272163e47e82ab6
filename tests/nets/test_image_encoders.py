import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import reverie as rv
from reverie.nets.encoders import IMAGE_ENCODERS, Combined


def image_space(*shape):
    return Box(0, 1, shape)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 40), (4, 36, 36), (3, 43, 90), (1, 200, 300)])
@pytest.mark.parametrize("name", IMAGE_ENCODERS)
def test_any_size_works_with_a_bounded_number_of_weights(name, shape):
    encoder = IMAGE_ENCODERS[name](image_space(*shape), features=8)
    assert encoder(torch.rand(2, *shape)).shape == (2, 8)
    assert sum(weight.numel() for weight in encoder.parameters()) < 600_000


@pytest.mark.parametrize(
    ("name", "layers", "flat"),
    [
        ("nature", [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 64 * 7 * 7),
        ("impala", [(16, 3, 1)] * 5 + [(32, 3, 1)] * 10, 32 * 11 * 11),
        ("tassa", [(32, 3, 2)] + [(32, 3, 1)] * 3, 32 * 35 * 35),
        ("pathak", [(32, 3, 2)] * 4, 32 * 6 * 6),
    ],
)
def test_the_layers_are_the_published_ones(name, layers, flat):
    encoder = IMAGE_ENCODERS[name](image_space(4, 84, 84))
    found = [layer for layer in encoder.modules() if isinstance(layer, nn.Conv2d)]
    assert [(layer.out_channels, layer.kernel_size[0], layer.stride[0]) for layer in found] == layers
    assert encoder.projection[0].in_features == flat


@pytest.mark.parametrize("side", [9, 39, 64])
def test_nature_sees_every_pixel(side):
    image = torch.rand(4, 1, side, side, requires_grad=True)
    IMAGE_ENCODERS["nature"](image_space(1, side, side))(image).sum().backward()
    assert (image.grad.abs().sum(0) > 0).all()


def test_combined_passes_vectors_through_beside_any_image_encoder():
    encoder = Combined(Dict(arm=Box(-9, 9, (2,)), view=image_space(3, 20, 20)), features=5, image="pathak")
    arm = torch.randn(3, 2)
    features = encoder({"view": torch.rand(3, 3, 20, 20), "arm": arm})
    assert features.shape == (3, 7)
    assert torch.equal(features[:, :2], arm)


def test_adam_is_right_on_channels_last_weights():
    encoders = []
    for _ in range(2):
        torch.manual_seed(0)
        encoders.append(IMAGE_ENCODERS["nature"](image_space(3, 36, 36), features=4))
    ours, theirs = rv.Adam(encoders[0].parameters(), 1e-3), torch.optim.Adam(encoders[1].parameters(), 1e-3)
    for image in torch.rand(3, 2, 3, 36, 36):
        ours.minimize(encoders[0](image).square().sum())
        theirs.zero_grad()
        encoders[1](image).square().sum().backward()
        theirs.step()
    torch.testing.assert_close(encoders[0].state_dict(), encoders[1].state_dict(), atol=1e-4, rtol=0)


def test_an_image_encoder_refuses_vectors():
    spec = rv.Spec(observation_space=Box(0, 1, (4,)), action_space=Discrete(2))
    with pytest.raises(rv.ReverieError, match="'impala' needs one image"):
        rv.make_agent("ppo", spec, encoder="impala")

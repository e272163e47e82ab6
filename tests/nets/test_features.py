import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, flatten

from reverie.core import spaces
from reverie.nets.actions import ActionFeatures
from reverie.nets.encoders import Identity, Nature
from reverie.nets.features import Inputs
from tests.core.example_spaces import SPACES


def batch_of(space, member):
    arrays = spaces.to_arrays(space, member)
    return spaces.map_space(lambda _, array: torch.from_numpy(array).unsqueeze(0), space, arrays)


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_networks_see_the_floats_of_gymnasiums_flatten(space):
    space.seed(0)
    inputs = Inputs(space)
    for _ in range(10):
        batch = batch_of(space, space.sample())
        features = Identity(inputs.space)(inputs(batch))
        parts = [flatten(leaf, spaces.at(batch, path)[0].numpy()) for path, leaf in spaces.leaves(space)]
        assert features.dtype == torch.float32
        np.testing.assert_array_equal(features[0], np.concatenate(parts))


def test_the_last_choice_of_an_offset_space_has_the_last_column():
    assert Inputs(Discrete(19, start=2))(torch.tensor([20, 2])).argmax(1).tolist() == [18, 0]


@pytest.mark.parametrize(
    ("shape", "options", "axes", "layout"),
    [
        ((20, 40, 3), {}, (2, 0, 1), "channels-last"),
        ((3, 20, 40), {}, (0, 1, 2), "channels-first"),
        ((3, 40, 20), {}, (0, 1, 2), "channels-first"),
        ((20, 40), {}, (0, 1), "channels-first"),
        ((4, 40, 50), {"frame_stack": 4}, (0, 1, 2), "channels-first"),
        ((16, 12, 10), {"frame_stack": 16}, (0, 1, 2), "channels-first"),
        ((2, 20, 40, 3), {"frame_stack": 2}, (0, 3, 1, 2), "channels-last"),
        ((2, 3, 20, 40), {"frame_stack": 2}, (0, 1, 2, 3), "channels-first"),
        ((7, 7, 20), {"layout": "channels-last"}, (2, 0, 1), "channels-last"),
        ((20, 7, 7), {"layout": "channels-first"}, (0, 1, 2), "channels-first"),
    ],
)
def test_images_become_scaled_channels(shape, options, axes, layout):
    space = Box(0, 255, shape, np.uint8, seed=0)
    image = space.sample()
    inputs = Inputs(space, normalize=True, **options)
    expected = image.transpose(axes)
    expected = expected.reshape(1, -1, *expected.shape[-2:]) / 255
    pixels = inputs(batch_of(space, image))
    np.testing.assert_allclose(pixels, expected, rtol=1e-6)
    assert inputs.layouts == {layout}
    assert Nature(inputs.space, features=5)(pixels).shape == (1, 5)


def test_a_critic_sees_boxes_from_minus_one_to_one_and_choices_one_hot():
    space = Dict([("push", Box(0, 10, (2,))), ("gear", Discrete(3, start=-1))])
    action = batch_of(space, {"gear": 1, "push": [0, 7.5]})
    assert ActionFeatures(space)(action).tolist() == [[0, 0, 1, -1, 0.5]]

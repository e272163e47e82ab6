from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, flatten

from reverie.core import spaces
from reverie.nets.actions import ActionFeatures
from reverie.nets.encoders import Identity, Nature
from reverie.nets.features import Inputs
from reverie.nets.normalizers import BACKGROUND_IMAGES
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
        ((8, 8, 12), {}, (2, 0, 1), "channels-last"),
        ((12, 8, 8), {}, (0, 1, 2), "channels-first"),
        ((7, 9, 20), {"layout": "channels-last"}, (2, 0, 1), "channels-last"),
        ((20, 9, 7), {"layout": "channels-first"}, (0, 1, 2), "channels-first"),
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


@pytest.mark.parametrize("rows", [1, 3])
def test_four_planes_laid_out_for_convolutions_keep_their_values(rows):
    images = torch.randint(256, (rows, 4, 9, 11), dtype=torch.uint8)
    inputs = Inputs(Box(0, 255, (4, 9, 11), np.uint8))
    inputs.lay_out_for_convolutions()
    assert torch.equal(inputs(images), images / 255)
    assert inputs(images).is_contiguous(memory_format=torch.channels_last)


def test_centred_images_lose_the_mean_of_the_ready_ones_and_keep_it_when_saved():
    space = Box(0, 255, (3, 9, 11), np.uint8)
    inputs = Inputs(space, center_images=True)
    images = torch.randint(100, (6, 5, 3, 9, 11), dtype=torch.uint8) + torch.arange(11, dtype=torch.uint8)
    ready = torch.rand(6, 5) < 0.7
    for ticks in torch.arange(6).split([1, 2, 3]):
        inputs.observe(SimpleNamespace(obs=images[ticks], ready=ready[ticks]))
    seen = images[ready].double().numpy() / 255
    expected = (seen - seen.mean(0)) / np.sqrt(seen.var(0).mean())
    loaded = Inputs(space, center_images=True)
    loaded.load_state_dict(inputs.state_dict())
    np.testing.assert_allclose(loaded(images[ready]), expected, atol=1e-4)


def test_the_background_stands_still_after_the_first_images():
    inputs = Inputs(Box(0, 255, (8, 8), np.uint8), center_images=True)
    for level in (51, 255):
        images = torch.full((1, BACKGROUND_IMAGES, 8, 8), level, dtype=torch.uint8)
        inputs.observe(SimpleNamespace(obs=images, ready=torch.ones(1, BACKGROUND_IMAGES, dtype=torch.bool)))
    assert inputs(torch.full((1, 8, 8), 51, dtype=torch.uint8)).abs().max() < 1e-4


def test_a_critic_sees_boxes_from_minus_one_to_one_and_choices_one_hot():
    space = Dict([("push", Box(0, 10, (2,))), ("gear", Discrete(3, start=-1))])
    action = batch_of(space, {"gear": 1, "push": [0, 7.5]})
    assert ActionFeatures(space)(action).tolist() == [[0, 0, 1, -1, 0.5]]

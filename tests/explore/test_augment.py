import colorsys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.ndimage
import torch
from gymnasium.spaces import Box, Dict, Discrete
from PIL import Image
from torch.nn import functional

import reverie as rv
from examples.own_agent import Reinforce
from reverie.agents.modes import eval_mode, train_mode
from reverie.cli.main import main
from reverie.explore.augment import AUGMENTATIONS
from reverie.testing import Match, Spot
from tests.agents.batches import spec_of
from tests.agents.test_parts import differs, showing, trained
from tests.experiment.helpers import assert_same_run, settings, stop_at
from tests.quick import long_except, train, train_words

NAMES = [name for name, kind in AUGMENTATIONS.items() if kind]
SHAPE = (2, 3, 12, 16)
PICTURE = Box(0, 255, (12, 16, 3), np.uint8)
# The options at which each changes nothing, but draws as much as ever.
IDLE = {
    "gaussian-noise": {"scale": 0.0},
    "amplitude-scaling": {"low": 1.0, "high": 1.0},
    "grayscale": {"share": 0.0},
    "color-jitter": {"brightness": 0.0, "contrast": 0.0, "saturation": 0.0, "hue": 0.0},
    "convolution": {"strength": 0.0},
    "crop": {"least": 1.0},
    "cutout": {"size": 0.0},
    "cutout-color": {"size": 0.0},
    "flip": {"share": 0.0},
    "rotate": {"degrees": 0.0},
    "shift": {"pixels": 0},
    "translate": {"pixels": 0},
}
each = pytest.mark.parametrize("name", NAMES)


def build(name, shape=SHAPE, **options):
    return AUGMENTATIONS[name](shape, AUGMENTATIONS[name].Config(**options))


def copies(count=64, shape=SHAPE):
    """One random frame, as every frame of every row."""
    return (0.1 + 0.8 * torch.rand(1, *shape[1:])).repeat(count, shape[0], 1, 1)


@each
def test_it_draws_for_each_row_and_treats_its_frames_alike(name):
    images = copies()
    before = images.clone()
    result = build(name)(images)
    assert torch.equal(images, before)
    assert result.shape == images.shape
    torch.testing.assert_close(result[:, :3], result[:, 3:])
    assert len(result.unique(dim=0)) >= (2 if name in ("flip", "grayscale") else 9)


@each
def test_at_zero_strength_it_changes_nothing(name):
    images = torch.rand(4, 6, 12, 16)
    torch.testing.assert_close(build(name, **IDLE[name])(images), images, atol=1e-5, rtol=0)


@each
def test_it_reads_nothing_back_from_the_device(name):
    assert build(name).to("meta")(copies().to("meta")).is_meta


@pytest.mark.parametrize("name", long_except(["shift"], NAMES))
def test_it_changes_what_is_learned(name):
    def run(options):
        return trained("a2c", showing(PICTURE, Discrete(2)), augment={"name": name, **options})[0]

    idle, full = run(IDLE[name]), run({})
    gaps = [(a - b).abs().max() for a, b in zip(idle.parameters(), full.parameters(), strict=True)]
    assert max(gaps) > 1e-4


@pytest.mark.parametrize(("name", "padding"), [("shift", "replicate"), ("translate", "constant")])
def test_a_move_is_a_window_of_the_padded_image_and_every_move_occurs(name, padding):
    images = copies(500)
    padded = functional.pad(images[0], (2, 2, 2, 2), mode=padding)
    windows = torch.stack(
        [padded[:, top : top + 12, left : left + 16] for top in range(5) for left in range(5)]
    )
    assert torch.equal(build(name, pixels=2)(images).unique(dim=0), windows.unique(dim=0))


def test_the_usual_shift_is_4_pixels_of_84():
    rows, _ = build("shift", (1, 1, 84, 84)).sources(torch.zeros(200, 1, 84, 84))
    assert (rows.min(), rows.max()) == (-4, 87)


def test_a_crop_enlarges_a_window_that_lies_inside():
    ramps = torch.stack(torch.meshgrid(torch.arange(40.0), torch.arange(40.0), indexing="ij")).repeat(
        300, 1, 1, 1
    )
    result = build("crop", (2, 1, 40, 40), least=0.5)(ramps)
    down, across = result[:, 0, 2:-2, 0].diff(), result[:, 1, 0, 2:-2].diff()
    torch.testing.assert_close(down, down[:, :1].expand_as(down), atol=1e-4, rtol=0)
    torch.testing.assert_close(down, across, atol=1e-4, rtol=0)
    assert [down.min().item(), down.max().item()] == pytest.approx([0.5, 1], abs=0.02)


def test_a_rotation_of_an_oblong_image_is_scipys():
    rotate = build("rotate", (1, 1, 20, 30), degrees=40)
    rotate.uniform = lambda images, low, high: torch.full((1, 1, 1, 1, 1), high)
    image = torch.rand(1, 1, 20, 30)
    expected = scipy.ndimage.rotate(image[0, 0].numpy(), 40, reshape=False, order=1, mode="grid-constant")
    np.testing.assert_allclose(rotate(image)[0, 0], expected, atol=1e-4)


def test_flip_mirrors_half_of_the_images():
    images = copies(2000, (1, 1, 2, 3))
    result = build("flip", (1, 1, 2, 3))(images)
    mirrored = (result == images.flip(3)).flatten(1).all(1)
    assert torch.equal(result[~mirrored], images[~mirrored])
    assert mirrored.float().mean().item() == pytest.approx(0.5, abs=0.04)


def test_grayscale_is_pillows():
    pixels = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    result = build("grayscale", (1, 3, 12, 16), share=1.0)(
        torch.tensor(pixels).permute(2, 0, 1)[None].float()
    )
    expected = np.asarray(Image.fromarray(pixels).convert("L"))
    np.testing.assert_allclose(result[0], np.stack([expected] * 3), atol=0.51)


def test_jitter_turns_the_hue_as_far_as_asked_and_leaves_grey_alone():
    jitter = build("color-jitter", (1, 3, 1, 2), **IDLE["color-jitter"] | {"hue": 1 / 6})
    result = jitter(torch.tensor([[0.6, 0.4], [0.3, 0.4], [0.3, 0.4]]).view(1, 3, 1, 2).repeat(500, 1, 1, 1))
    hues = [(colorsys.rgb_to_hsv(*colour)[0] + 0.5) % 1 - 0.5 for colour in result[:, :, 0, 0].tolist()]
    assert [min(hues), max(hues)] == pytest.approx([-1 / 6, 1 / 6], abs=0.01)
    torch.testing.assert_close(result[..., 1], torch.full((500, 3, 1), 0.4))


@pytest.mark.parametrize("name", ["cutout", "cutout-color"])
def test_a_cutout_is_one_box_of_one_colour(name):
    images = copies()
    for image, result in zip(images, build(name, size=0.5)(images), strict=True):
        box = (result != image).any(0)
        rows, columns = box.any(1), box.any(0)
        assert torch.equal(box, rows[:, None] & columns)
        assert 2 <= rows.sum() <= 6 and 3 <= columns.sum() <= 8
        (colour,) = result[:, box].T.unique(dim=0)
        assert bool(colour.any()) == (name == "cutout-color")


def test_a_convolution_mixes_no_two_rows_and_reaches_one_pixel():
    images = torch.zeros(3, 6, 12, 16)
    images[1, 0, 5, 7] = 1
    expected = torch.zeros_like(images, dtype=torch.bool)
    expected[1, :3, 4:7, 6:9] = True
    assert torch.equal(build("convolution")(images) != 0, expected)


def test_state_augmentations_have_their_stated_sizes():
    ones = torch.ones(20_000, 2)
    assert build("gaussian-noise", (1, 2), scale=0.3)(ones).std(0).tolist() == pytest.approx(
        [0.3] * 2, rel=0.03
    )
    scaled = build("amplitude-scaling", (1, 2))(ones)
    assert [scaled.min().item(), scaled.max().item()] == pytest.approx([0.6, 1.2], abs=0.01)
    assert torch.equal(scaled[:, 0], scaled[:, 1])


@pytest.mark.parametrize(
    ("shape", "depth", "expected"),
    [
        ((3, 20, 20), 3, (3, 1, 20, 20)),
        ((3, 20, 20), 1, (1, 3, 20, 20)),
        ((2, 20, 20, 3), 2, (2, 3, 20, 20)),
        ((4, 20, 20), 1, (4, 1, 20, 20)),
        ((20, 20, 9), 1, (3, 3, 20, 20)),
    ],
)
def test_frames_are_told_from_colours(shape, depth, expected):
    spec = replace(spec_of(observation_space=Box(0, 255, shape, np.uint8)), frame_stack=depth)
    assert rv.make_agent("ppo", spec, augment="shift").inputs.augment.parts[0].shape == expected


def test_only_updates_see_augmented_observations_and_each_leaf_gets_what_fits():
    space = Dict(view=PICTURE, arm=Box(0, 1, (2,)))
    agent = rv.make_agent("dqn", spec_of(observation_space=space), augment="cutout")
    obs = {"view": torch.full((8, 12, 16, 3), 200, dtype=torch.uint8), "arm": torch.rand(8, 2)}
    clean = agent.inputs(obs)
    with train_mode(agent):
        augmented = agent.inputs(obs)
        with eval_mode(agent):
            torch.testing.assert_close(agent.inputs(obs), clean)
    assert clean["view"].min() > 0 and augmented["view"].min() == 0
    assert torch.equal(augmented["arm"], clean["arm"])


@pytest.mark.parametrize(
    ("space", "usual"),
    [
        (PICTURE, "shift"),
        (Box(0, 1, (2,)), "gaussian-noise"),
        (Dict(arm=Box(0, 1, (2,))), "gaussian-noise"),
        (Dict(view=PICTURE, arm=Box(0, 1, (2,))), "shift,gaussian-noise"),
    ],
)
def test_the_usual_augmentations(space, usual):
    spec = spec_of(Box(0, 1, (1,)), space)
    names = [
        rv.make_agent(name, spec).config.augment.name for name in ("drac", "drdaac", "drq-v2", "ppo", "td3")
    ]
    assert names == [usual] * 3 + ["none"] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"augment": "Shift, cutout_color", "augment.shift.pixels": 2},
        {"augment": [{"name": "shift", "pixels": 2}, "cutout-color"]},
        {
            "augment": {
                "name": ["shift", "cutout-color"],
                "shift": {"pixels": 2},
                "cutout-color": {"size": 0.3},
            }
        },
    ],
)
def test_the_ways_to_name_several(options):
    record = rv.PPOConfig(**options).record()
    assert record["augment"] == {
        "name": "shift,cutout-color",
        "shift": {"pixels": 2},
        "cutout_color": {"size": 0.3},
    }
    assert rv.PPOConfig(**record) == rv.PPOConfig(**options)


def test_several_from_the_command_line_are_recorded_and_can_be_reused(tmp_path):
    options = {"augment": "gaussian-noise,amplitude-scaling", "augment.gaussian-noise.scale": 0.5}
    assert main(train_words(tmp_path / "first", **options)) == 0
    assert settings(tmp_path / "first")["augment"]["gaussian_noise"] == {"scale": 0.5}
    rv.train(config=tmp_path / "first" / "config.toml", out=tmp_path / "again")
    assert_same_run(tmp_path / "first", tmp_path / "again")


def test_ones_own_need_passing_again_to_resume_but_not_to_load(tmp_path):
    augment = ["gaussian-noise", torch.nn.Dropout(0.2), lambda batch: batch.roll(1, dims=1)]
    train(tmp_path / "whole", augment=augment)
    train(tmp_path / "cut", augment=augment, callbacks=[stop_at(70)])
    assert rv.load(tmp_path / "cut").predict([0.0] * 4) in (0, 1)
    with pytest.raises(rv.ReverieError, match="augment="):
        rv.resume(tmp_path / "cut")
    rv.resume(tmp_path / "cut", augment=augment)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_an_agent_of_ones_own_is_augmented_unaided(tmp_path):
    def run(scale):
        options = {"steps": 300, "eval_episodes": 0, "augment": {"name": "gaussian-noise", "scale": scale}}
        return rv.train(
            Reinforce, partial(Match, Discrete(2)), out=tmp_path / str(scale), **options
        ).policy.agent

    assert differs(run(0.0), run(1.0))


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (Match, {"augment": "shift"}, "'shift' needs an image"),
        (partial(Spot, shape=(12, 16, 1)), {"augment": "grayscale"}, "needs a colour image"),
        (Spot, {"augment": "shfit,crop"}, "Did you mean 'shift'"),
        (Spot, {"augment": "shift,shift"}, "twice"),
        (Spot, {"augment": "shift,none"}, "'none' among several"),
        (Spot, {"augment": "shift,crop", "augment.pixels": 2}, "augment.shift.pixels"),
        (Spot, {"augment": lambda images: images[:, :, 1:]}, "must keep the shape"),
        (Spot, {"augment": "none", "invariance": 0.1}, "needs an augmentation"),
    ],
)
def test_what_does_not_fit_is_refused(env, options, words):
    with pytest.raises(rv.ReverieError, match=words):
        trained("ppo", partial(env, Discrete(2)), **options)

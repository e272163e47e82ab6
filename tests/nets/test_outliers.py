"""One odd number spoils no running statistic, and a real change of scale is followed."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import reverie as rv
from reverie.core import tree
from reverie.explore.intrinsic.base import Centred
from reverie.flows.model_trainer import without_outliers
from reverie.nets.features import Inputs
from reverie.nets.normalizers import Normalizer, Rewards
from tests.envs.toy_envs import step_of
from tests.models.plants import Plant, transitions
from tests.storage.test_prioritized import filled

HUGE = 3.4e38
OUTLIERS = [9999.0, -9999.0, HUGE, -HUGE]
outliers = pytest.mark.parametrize("outlier", OUTLIERS)
batches = pytest.mark.parametrize("batch", [4, 500])


def observed(rows, batch):
    normalizer = Normalizer(rows.shape[1])
    for part in rows.split(batch):
        normalizer.observe(part, torch.ones(len(part), dtype=torch.bool))
        assert normalizer.variance.isfinite().all()
    return normalizer


def columns(count):
    """Normal, tiny, off centre, a cue, and sparse."""
    normal = torch.randn(count, 3) * torch.tensor([1, 1e-6, 1]) + torch.tensor([0, 0, 300])
    return torch.cat([normal, torch.rand(count, 2) < torch.tensor([0.5, 0.05])], dim=1)


def assert_standardised(normalizer, rows):
    """Within what the rows that were left out can account for."""
    standard = (rows - rows.mean(0)) / rows.std(0)
    torch.testing.assert_close(normalizer(rows), standard.clamp(-10, 10), atol=0.15, rtol=0.15)


@batches
@pytest.mark.parametrize("places", [[0], [1], [0, 1, 2, 3], [1500], range(7, 3000, 600)], ids=str)
@pytest.mark.matrix(every=7)
def test_outliers_among_observations_are_left_out(places, batch):
    clean = columns(3000).repeat(1, len(OUTLIERS))
    rows = clean.clone()
    rows[list(places)] = torch.tensor(OUTLIERS).repeat_interleave(5)
    assert_standardised(observed(rows, batch), clean)


@batches
def test_outliers_of_two_sizes_in_one_reading_of_a_hundred(batch):
    clean = columns(3000)[:, :4]
    rows = clean.clone()
    rows[::200] = HUGE
    rows[100::200] = 9999
    assert_standardised(observed(rows, batch), clean)


@batches
@outliers
@pytest.mark.matrix(every=3)
def test_a_constant_column_that_had_an_outlier_is_seen_once_it_varies(outlier, batch):
    rows = torch.cat([torch.zeros(1000, 1), torch.randn(1000, 1)])
    rows[500] = outlier
    assert 0.9 < observed(rows, batch).scale < 1.5


@batches
@pytest.mark.parametrize(("scale", "shift"), [(1e3, 0), (1e6, 0), (1, 1e4)])
@pytest.mark.matrix(every=5)
def test_a_lasting_change_of_observations_is_followed(scale, shift, batch):
    rows = torch.cat([torch.randn(1000, 1), shift + scale * torch.randn(5000, 1)])
    assert observed(rows, batch).variance.sqrt() == pytest.approx(rows.std().item(), rel=0.2)


def test_transients_still_count_after_a_long_calm():
    rows = torch.cat([torch.randn(500, 1), 1e-4 * torch.randn(20_000, 1), torch.randn(20, 1)])
    assert observed(rows, 100).variance == pytest.approx(rows.var().item(), rel=1e-3)


def rewarded(paid, batch):
    """With gamma 0, the scale is one over the root mean square reward."""
    rewards = Rewards(1, 0.0, normalize=True, clip=False)
    for part in paid.split(batch):
        steps = tree.map_leaves(lambda leaf, ticks=part: leaf.expand(len(ticks), *leaf.shape), step_of("m"))
        steps.reward = part.unsqueeze(1)
        rewards.observe(steps)
    return rewards


@batches
@outliers
@pytest.mark.parametrize("place", [0, 1200])
@pytest.mark.matrix(every=5)
def test_one_outlying_reward_is_clipped_to_thirty_times_the_usual(place, outlier, batch):
    paid = torch.ones(2000)
    paid[place] = outlier
    rewards = rewarded(paid, batch)
    # One that was taken in whole, before the usual size was known, is forgotten altogether.
    is_forgotten = place == 0 and (batch < 128 or abs(outlier) < HUGE)
    scale = 1.0 if is_forgotten else ((1999 + 30**2) / 2000) ** -0.5
    assert rewards(torch.tensor([1.0, outlier])).tolist() == pytest.approx(
        [scale, 30 * scale * np.sign(outlier)], rel=1e-4
    )


@batches
@pytest.mark.parametrize(("usual", "rare"), [(0.0, 1.0), (-0.01, 100.0), (1.0, -1000.0)])
@pytest.mark.matrix(every=3)
def test_a_rare_reward_that_recurs_keeps_its_full_size(usual, rare, batch):
    paid = torch.full((3000,), usual)
    paid[700::600] = rare
    rewards = rewarded(paid, batch)
    assert rewards(torch.tensor(rare)) == pytest.approx(rare * rewards.scale.item())
    assert rewards.scale == pytest.approx(paid.square().mean().rsqrt().item(), rel=0.01)


def test_the_largest_float_is_never_a_real_reward():
    paid = torch.ones(5000)
    paid[700::700] = HUGE
    assert rewarded(paid, 500).scale == pytest.approx(((4993 + 7 * 30**2) / 5000) ** -0.5, rel=1e-4)


def test_a_lasting_change_of_rewards_is_followed():
    paid = torch.cat([torch.ones(1000), torch.full((4000,), 1e6)])
    assert rewarded(paid, 50).scale == pytest.approx(paid.square().mean().rsqrt().item(), rel=0.1)


def shown(space, images, batch=100, **options):
    inputs = Inputs(space, **options)
    for part in images.split(batch):
        inputs.observe(SimpleNamespace(obs=part[None], ready=torch.ones(1, len(part), dtype=torch.bool)))
    return inputs


def grids(count):
    return (torch.rand(count, 1, 16, 16) < 0.1).float()


@pytest.mark.parametrize("batch", [1, 100])
@pytest.mark.parametrize(
    ("high", "dtype", "peak", "seen"),
    [
        (np.inf, np.float32, 1, 1),
        (255, np.float32, 1, 1),
        (1e9, np.float32, 1, 1),
        (255, np.uint8, 1, 1),
        (2**31 - 1, np.int32, 4, 1),
        (np.inf, np.float32, 255, 255 / 256),
        (1, np.float32, 255, 255 / 256),
        (255, np.uint8, 147, 147 / 255),
    ],
)
def test_an_image_is_scaled_by_its_data_unless_that_fills_its_bound(high, dtype, peak, seen, batch):
    images = torch.from_numpy((peak * grids(100)).numpy().astype(dtype))
    assert shown(Box(0, high, (1, 16, 16), dtype), images, batch)(images).max() == pytest.approx(seen)


def test_images_that_grow_brighter_are_followed():
    images = torch.cat([grids(300), 200 * grids(900)]).byte()
    assert shown(Box(0, 255, (1, 16, 16), np.uint8), images)(images).max() == pytest.approx(200 / 255)


@outliers
@pytest.mark.parametrize("place", [0, 1, 600])
@pytest.mark.matrix(every=7)
def test_an_outlying_image_moves_neither_the_brightness_nor_the_background(place, outlier):
    clean = grids(1000)
    images = clean.clone()
    images[place] = outlier
    inputs = shown(Box(-np.inf, np.inf, (1, 16, 16)), images, batch=4, center_images=True)
    expected = (clean - clean.mean(0)) / clean.var(0).mean().sqrt()
    torch.testing.assert_close(inputs(clean), expected, atol=0.05, rtol=0)
    assert inputs(images).abs().max() < 40


@pytest.mark.parametrize("outlier", [1e6, 1e15])
def test_an_outlying_bonus_does_not_silence_the_others(outlier):
    moments = Centred()
    values = torch.rand(8, 512)
    values[0, 0] = outlier
    assert [moments(batch) for batch in values][-1].std() == pytest.approx(1, abs=0.25)


@outliers
def test_a_model_is_not_fitted_to_outliers_but_is_to_a_crash(outlier):
    data = Plant.data(200)
    data.obs[3, 0] = data.next_obs[4, 1] = data.reward[5] = data.reward[6] = outlier
    data.next_obs[6] = 500.0
    data.reward[7:10] = -10.0
    data.cont[6] = 0.0
    kept = without_outliers(data, Plant().observation_space)
    assert torch.equal(kept.action, torch.cat([data.action[:3], data.action[6:]]))
    assert kept.reward.abs().max() == 300


def test_a_few_far_states_do_not_bend_a_models_trend():
    data = Plant.data(2000)
    obs = torch.cat([25 * data.obs[:10], data.obs[10:]])
    following = Plant.dynamics(obs, data.action)
    reward = Plant.reward(obs, data.action, following)
    model = rv.make_agent("mpc", Plant.spec_of(), model={"name": "mlp", "fit_updates": 1}).model
    model.fit(transitions(obs, data.action, following, reward, torch.ones(2000)))
    torch.testing.assert_close(model.predict(obs, data.action).reward[10:], reward[10:], atol=0.01, rtol=0)


@outliers
def test_an_outlying_error_does_not_raise_the_priority_of_new_transitions(outlier):
    replay = filled(9, capacity=100)
    index = replay.sample(200).index.unique()[:2]
    replay.reprioritize(index, torch.tensor([4.0, outlier]))
    assert replay.highest == 2
    assert replay.tree.weights[index].tolist() == [2, 60]
    replay.reprioritize(index, torch.tensor([1e6, 4e6]))
    assert replay.highest == 2000


def test_the_transients_of_an_expert_that_mostly_holds_still_are_no_outliers():
    ages = torch.arange(200.0).repeat(50).unsqueeze(1)
    rows = torch.randn(len(ages), 3) * torch.where(ages < 40, 1.0, 1e-4)
    rows[777] = 9999
    normalizer = Normalizer(3)
    normalizer.observe(rows, torch.ones(len(rows), dtype=torch.bool), ticks=200)
    assert normalizer.variance.tolist() == pytest.approx([40 / 200] * 3, rel=0.1)

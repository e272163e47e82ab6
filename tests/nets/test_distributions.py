import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from scipy import stats
from torch import distributions as reference
from torch.testing import assert_close

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.nets.distributions import (
    Bernoulli,
    Categorical,
    Gaussian,
    Joint,
    MultiCategorical,
    SquashedNormal,
    usual_distribution,
)
from tests.core.example_spaces import SPACES


@pytest.mark.parametrize("counts", [[4], [3, 3], [2, 5, 1, 3]])
def test_multi_categorical_equals_independent_categoricals(counts):
    ours = MultiCategorical(MultiDiscrete(counts))
    params = (3 * torch.randn(20, sum(counts))).requires_grad_()
    parts = [reference.Categorical(logits=logits) for logits in params.split(counts, dim=1)]
    sample = ours.sample(params)
    expected = sum(part.log_prob(sample[:, index]) for index, part in enumerate(parts))
    assert_close(ours.log_prob(params, sample), expected)
    assert_close(ours.mode(params).long(), torch.stack([part.mode for part in parts], dim=1))
    entropies = [ours.entropy(params), sum(part.entropy() for part in parts)]
    assert_close(*entropies)
    assert_close(*[torch.autograd.grad(entropy.sum(), params) for entropy in entropies])


def test_categorical_draws_follow_the_softmax():
    probabilities = np.array([0.7, 0.25, 0.05])
    ours = Categorical(Discrete(3, start=-1))
    actions = ours.action(ours.sample(torch.tensor(probabilities).log().float().expand(20_000, 3)))
    choices, counts = np.unique(actions, return_counts=True)
    assert choices.tolist() == [-1, 0, 1]
    assert stats.chisquare(counts, 20_000 * probabilities).pvalue > 0.001


def test_bernoulli_equals_pytorchs():
    ours = Bernoulli(MultiBinary((2, 3)))
    params = torch.tensor([-90.0, -2, -0.1, 0.5, 3, 90]).expand(5000, 6)
    theirs = reference.Independent(reference.Bernoulli(logits=params), 1)
    sample = ours.sample(params)
    assert_close(ours.log_prob(params, sample), theirs.log_prob(sample))
    assert_close(ours.entropy(params), theirs.entropy())
    assert_close(ours.mode(params), theirs.mode)
    assert_close(sample.mean(0), theirs.mean[0], rtol=0, atol=0.03)


def test_gaussian_equals_pytorchs():
    ours = Gaussian(Box(-1, 1, (3,)))
    ours.log_std.data = torch.tensor([-2.0, 0, 1])
    params = torch.randn(20, 3)
    theirs = reference.Independent(reference.Normal(params, ours.log_std.exp()), 1)
    sample = ours.sample(params)
    assert_close(ours.log_prob(params, sample), theirs.log_prob(sample))
    assert_close(ours.entropy(params), theirs.entropy())


def test_noise_is_centred_scaled_by_the_half_range_and_independent():
    ours = Gaussian(Box(np.float32([0, -1]), np.float32([10, 1])), log_std=float(np.log(0.1)))
    actions = ours.action(ours.sample(torch.zeros(5000, 2))).detach().numpy()
    assert stats.kstest(actions[:, 0], stats.norm(5, 0.5).cdf).pvalue > 0.001
    assert stats.kstest(actions[:, 1], stats.norm(0, 0.1).cdf).pvalue > 0.001
    assert stats.pearsonr(*actions.T).pvalue > 0.001


def test_squashed_normal_and_its_gradient_equal_a_tanh_transform():
    ours = SquashedNormal(Box(0, 10, (3,)))
    params = (0.5 * torch.randn(20, 6, dtype=torch.float64)).requires_grad_()
    normal = reference.Normal(params[:, :3], params[:, 3:].exp())
    theirs = reference.TransformedDistribution(normal, reference.TanhTransform(cache_size=1))
    torch.manual_seed(1)
    unit, log_prob = ours.rsample(params)
    torch.manual_seed(1)
    expected_unit = theirs.rsample()
    expected = theirs.log_prob(expected_unit).sum(1)
    assert_close(unit, expected_unit)
    assert_close(log_prob, expected)
    assert_close(ours.log_prob(params, unit.atanh()), expected)
    assert_close(torch.autograd.grad(log_prob.sum(), params), torch.autograd.grad(expected.sum(), params))


def test_a_squashed_unit_normal_gives_one_log_probability_a_row():
    log_prob = SquashedNormal(Box(-1, 1, (6,))).log_prob(torch.zeros(2, 12), torch.zeros(2, 6))
    assert log_prob.tolist() == pytest.approx([-5.514] * 2, abs=1e-3)


def test_a_saturated_squash_keeps_its_log_probability_and_gradient():
    params = torch.tensor([[12.0, 0]], requires_grad=True)
    log_prob = SquashedNormal(Box(-1, 1)).log_prob(params, params[:, :1])
    assert log_prob.item() == pytest.approx(21.695, abs=1e-3)
    assert_close(torch.autograd.grad(log_prob, params)[0], torch.tensor([[2.0, -1]]))


@pytest.mark.parametrize("high", [np.inf, np.finfo(np.float32).max])
def test_a_squashed_normal_refuses_a_missing_bound(high):
    with pytest.raises(ReverieError, match=r"dimension 1 goes from low=0\.0 to high="):
        SquashedNormal(Box(np.float32([0, 0]), np.float32([1, high])))


def test_a_joint_distribution_adds_its_parts():
    parts = [Categorical(Discrete(3)), Gaussian(Box(-1, 1, (2,)), log_std=0.0)]
    ours = Joint([("gear",), ("pedals",)], parts)
    params = torch.randn(20, 5)
    gear = reference.Categorical(logits=params[:, :3])
    pedals = reference.Independent(reference.Normal(params[:, 3:], 1), 1)
    sample = ours.sample(params)
    assert_close(ours.log_prob(params, sample), gear.log_prob(sample[:, 0]) + pedals.log_prob(sample[:, 1:]))
    assert_close(ours.entropy(params), gear.entropy() + pedals.entropy())


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_extreme_parameters_still_give_members(space):
    for _, leaf in spaces.leaves(space):
        ours = usual_distribution(leaf)
        for action in ours.action(ours.sample(50 * torch.randn(10, ours.inputs))).detach().numpy():
            assert spaces.from_arrays(leaf, action) in leaf

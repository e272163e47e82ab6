from functools import partial

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import distributions

import reverie as rv
from reverie.agents.trpo import conjugate_gradient
from reverie.testing import Match
from reverie.testing.checks import usable_spaces
from tests.agents.batches import rollout_of


def test_conjugate_gradient_solves_a_linear_system():
    root = torch.randn(6, 6, dtype=torch.float64)
    matrix, target = root @ root.T + torch.eye(6), torch.randn(6, dtype=torch.float64)
    torch.testing.assert_close(conjugate_gradient(matrix.mv, target, 8), torch.linalg.solve(matrix, target))


@torch.no_grad()
def as_pytorchs(agent, obs):
    """The policy as a list of PyTorch's own distributions, with a column for each component."""
    params = agent.network.policy(agent.inputs(obs))
    space = agent.spec.action_space
    if isinstance(space, Box):
        return [distributions.Normal(params, agent.distribution.log_std.exp())]
    if isinstance(space, Discrete) or hasattr(space, "nvec"):
        counts = [space.n] if isinstance(space, Discrete) else space.nvec.tolist()
        return [distributions.Categorical(logits=own[:, None]) for own in params.split(counts, dim=1)]
    return [distributions.Bernoulli(logits=params)]


@pytest.mark.parametrize("limit", [1e-3, 0.01, 0.5])
@pytest.mark.parametrize("space", usable_spaces("trpo"), ids=str)
@pytest.mark.matrix(every=7)
def test_each_step_uses_its_kl_limit_and_keeps_within_it(space, limit):
    env = rv.make_env(partial(Match, space), num_envs=8)
    agent = rv.make_agent("trpo", env.spec, max_kl=limit, cg_damping=0.01)
    for _ in range(3):
        rollout = rollout_of(agent, env, 256)
        obs = rollout.steps.obs[:-1][rollout.valid[1:]]
        before = as_pytorchs(agent, obs)
        reported = agent.update(rollout)["kl"]
        pairs = zip(before, as_pytorchs(agent, obs), strict=True)
        moved = sum(distributions.kl_divergence(*pair).sum(1).mean() for pair in pairs)
        assert 0.2 * limit < moved <= limit + 1e-6
        assert reported == pytest.approx(moved.item(), abs=1e-5)


def test_a_rollout_with_nothing_to_gain_leaves_the_policy_alone():
    env = rv.make_env(partial(Match, Discrete(2), reward_scale=0.0), num_envs=4)
    agent = rv.make_agent("trpo", env.spec)
    with torch.no_grad():
        for weight in agent.optimizer.weights:
            weight.zero_()
    before = [weight.clone() for weight in agent.network.actor.parameters()]
    assert agent.update(rollout_of(agent, env, 64))["step_share"] == 0
    torch.testing.assert_close(list(agent.network.actor.parameters()), before, rtol=0, atol=0)

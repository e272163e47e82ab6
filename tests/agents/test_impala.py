import math

import pytest
import torch

import reverie as rv
from reverie.storage.rollout import RolloutRows
from reverie.testing import Match, Pauses
from tests.agents.batches import RAW, rollout_of
from tests.agents.test_layouts import linear_policy
from tests.agents.test_suite import MIXED
from tests.agents.test_updates import ppo_rollout

NOW = 1 / (1 + math.exp(-2))


@pytest.mark.parametrize(("then", "rho"), [(NOW, 1.0), (0.5, 1.0), (1.0, NOW)])
def test_the_losses_weigh_a_step_by_its_capped_ratio(then, rho):
    metrics = linear_policy("impala").update(ppo_rollout(then))
    assert metrics["policy_loss"].item() == pytest.approx(-rho * 3.5 * math.log(NOW))
    assert metrics["value_loss"].item() == pytest.approx((rho * 3.5) ** 2)


def test_with_fresh_weights_every_ratio_is_one_although_slots_pause():
    env = Pauses([rv.make_env(Match(MIXED)) for _ in range(3)])
    agent = rv.make_agent("impala", env.spec, **RAW)
    for weight in agent.parameters():
        weight.data.normal_(std=0.3)
    rollout = rollout_of(agent, env, 60)
    rows = RolloutRows(rollout)
    columns = agent.corrected(rows, rollout.decisions.extras)
    lam = agent.config.gae_lambda
    by_gae = rows.advantages(agent.value, agent.rewards, 0.99, lam, standardize=False)
    advantage, target = by_gae["advantage"], by_gae["target"]
    torch.testing.assert_close(columns["log_ratio"], torch.zeros_like(target), rtol=0, atol=1e-4)
    torch.testing.assert_close(columns["target"], target, rtol=0, atol=1e-3)
    torch.testing.assert_close(columns["advantage"], advantage, rtol=0, atol=1e-3)


def test_standardising_gives_no_advantage_to_a_step_that_the_policy_would_never_take():
    env = rv.make_env(Match(MIXED))
    agent = rv.make_agent("impala", env.spec, normalize_advantage=True)
    rollout = rollout_of(agent, env, 20)
    rollout.decisions.extras["log_prob"][2] += 100
    advantage = agent.corrected(RolloutRows(rollout), rollout.decisions.extras)["advantage"]
    assert advantage[0].item() == pytest.approx(0, abs=1e-6)
    assert advantage.mean().item() == pytest.approx(0, abs=1e-6)
    assert advantage.std().item() == pytest.approx(1, abs=1e-4)

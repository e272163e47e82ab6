"""Each layout and distribution can be swapped in, and the actor-critic losses match worked examples."""

import math
from functools import partial

import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

import reverie as rv
from reverie import testing
from reverie.agents.modes import train_mode
from reverie.nets.policy_state import policy_state_dict
from reverie.testing import Match
from tests.agents.batches import RAW, set_output, spec_of, step_of, transition
from tests.agents.tasks import Homing
from tests.agents.test_parts import trained, unmoved
from tests.agents.test_updates import ppo_rollout

LINE = Box(-1, 1, (1,))
POLICY_GRADIENTS = ["ppo", "a2c", "impala", "drac", "daac", "drdaac", "ppg", "trpo"]
CRITIC_LAYOUTS = {"single-critic": (1, 1), "twin-critics": (1, 2), "twin-actors": (2, 2)}


def encoders_of(agent):
    return sum(
        name.endswith("encoder") and bool(list(part.parameters()))
        for name, part in agent.network.named_modules()
    )


@pytest.mark.parametrize(("network", "encoders"), [("shared", 1), ("separate", 2)])
@pytest.mark.parametrize("name", ["ppo", "a2c", "impala", "drac"])
@pytest.mark.matrix(every=3)
def test_on_policy_layouts(name, network, encoders, cheaply):
    agent, first = trained(name, encoder="mlp", network=network, **cheaply)
    assert (encoders_of(agent), unmoved(agent, first)) == (encoders, [])


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("name", "network"),
    [(name, network) for name in ("ddpg", "td3", "drq-v2") for network in CRITIC_LAYOUTS]
    + [(name, network) for name in ("sac", "sac-discrete") for network in ("single-critic", "twin-critics")],
)
@pytest.mark.matrix(every=5)
def test_off_policy_layouts(name, network, shared, cheaply):
    agent, first = trained(name, encoder="mlp", network=network, shared_encoder=shared, **cheaply)
    stacks = [part.head.members or 1 for part in (agent.network.actor, agent.network.critics)]
    assert (tuple(stacks), encoders_of(agent)) == (CRITIC_LAYOUTS[network], 1 if shared else 2)
    assert unmoved(agent, first) == []


@pytest.mark.parametrize(
    ("name", "network", "words"),
    [
        ("sac", "twin-actors", "deterministic actors"),
        ("ppg", "shared", "apart"),
        ("dqn", "shared", "double-q"),
    ],
)
def test_a_layout_that_does_not_suit_is_refused(name, network, words):
    with pytest.raises(rv.ReverieError, match=words):
        trained(name, network=network)


@pytest.mark.long
def test_twin_actors_learn():
    testing.check_learning("td3", network="twin-actors")


def test_a_layout_of_ones_own(cheaply):
    class FiveCritics(rv.TwinCritics):
        critic_count = 5

    agent, first = trained("td3", network=FiveCritics, **cheaply)
    assert (len(agent.network.critics.head.bias0), unmoved(agent, first)) == (5, [])


@pytest.mark.parametrize(
    ("distribution", "space"),
    [
        ("gaussian", Box(0, 1, (2,))),
        ("squashed-normal", Box(0, 1, (2,))),
        ("categorical", Discrete(3)),
        ("multi-categorical", MultiDiscrete([2, 3])),
        ("bernoulli", MultiBinary(2)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("name", POLICY_GRADIENTS)
@pytest.mark.matrix(every=9)
def test_distributions(name, distribution, space, cheaply):
    agent, first = trained(name, partial(Match, space), distribution=distribution, **cheaply)
    assert type(agent.distribution).__name__.lower() == distribution.replace("-", "")
    assert unmoved(agent, first) == []


@torch.no_grad()
def deterministic(name, actions, slopes, offsets, **options):
    """Its actors propose `actions`, and critic i values an action a at offsets[i] + slopes[i] * a."""
    agent = rv.make_agent(name, spec_of(LINE), gamma=0.9, hidden=(), **RAW | options)
    set_output(agent.network.actor.head, [math.atanh(action) for action in actions])
    set_output(agent.network.critics.head, offsets)
    agent.network.critics.head.weight0[:, 1, 0] = torch.tensor(slopes)
    agent.target.hard_update()
    return agent


BATCH = transition([1.0], [1.0], torch.zeros(1, 1))


def test_ddpg_values_the_slow_actors_action():
    agent = deterministic("ddpg", [0.5], [2.0], [4.0])
    set_output(agent.network.actor.head, [-3.0])
    assert agent.target_values(BATCH).item() == pytest.approx(1 + 0.9 * (4 + 2 * 0.5))


def test_td3_takes_the_lower_critic_of_an_action_with_clipped_noise():
    agent = deterministic("td3", [0.8], [2.0, 0.0], [4.0, 100.0], target_noise=50.0, target_noise_clip=0.5)
    targets = torch.cat([agent.target_values(BATCH) for _ in range(100)])
    # 0.8 - 0.5, and 0.8 + 0.5 cut at the bound.
    assert [targets.min().item(), targets.max().item()] == pytest.approx([1 + 0.9 * 4.6, 1 + 0.9 * 6])


def test_td3_moves_its_actor_and_targets_in_every_second_update():
    agent = deterministic("td3", [0.5], [2.0, 2.0], [4.0, 4.0])
    moved = []
    for _ in range(4):
        watched = [agent.network.actor.head.bias0, agent.target.network.critics.head.bias0]
        before = [weight.clone() for weight in watched]
        agent.update(BATCH)
        moved.append([not torch.equal(*pair) for pair in zip(watched, before, strict=True)])
    assert moved == [[False, False], [True, True]] * 2


def test_the_better_of_twin_actors_counts():
    agent = deterministic("ddpg", [-0.5, 0.25], [2.0, -1.0], [4.0, 5.0], network="twin-actors")
    # The lower critic gives them 3 and 4.5.
    assert agent.target_values(BATCH).item() == pytest.approx(1 + 0.9 * 4.5)
    assert agent.act(step_of(torch.zeros(1, 1)), {}, explore=False)[0].action.item() == pytest.approx(0.25)
    before = agent.network.actor.head.bias0.clone()
    agent.update(BATCH)
    assert (agent.network.actor.head.bias0 - before).sign().flatten().tolist() == [1, -1]


def test_the_actor_does_not_train_a_shared_encoder():
    agent = rv.make_agent("drq-v2", spec_of(LINE), encoder="mlp")
    agent.network.actor_forward(torch.ones(3, 1)).sum().backward()
    assert all(weight.grad is None for weight in agent.network.critics.parameters())
    assert all(weight.grad is not None for weight in agent.network.actor.parameters())


@pytest.mark.long
def test_drq_v2_steers_from_pixels(tmp_path):
    # Standing still earns about 0.25, and flying straight to the middle about 0.92.
    options = {"steps": 4000, "target_return": 0.8, "eval_every": 250, "eval_episodes": 50}
    assert rv.train("drq-v2", Homing, out=tmp_path, **options).summary["eval_return"] > 0.75


def test_sac_discrete_takes_the_exact_mean_of_the_lower_critic():
    agent = rv.make_agent("sac-discrete", spec_of(), gamma=0.9, hidden=(), **RAW)
    set_output(agent.network.actor.head, [0.0, math.log(3)])
    set_output(agent.target.network.head, [10.0, 2.0, 6.0, 4.0])
    entropy = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    target = agent.target_values(transition([1.0], [1.0], torch.tensor([0])), torch.tensor(0.5))
    assert target.item() == pytest.approx(1 + 0.9 * (0.25 * 6 + 0.75 * 2 + 0.5 * entropy))


@pytest.mark.parametrize(("share", "rises"), [(0.9, True), (0.7, False)])
def test_sac_discrete_tunes_towards_a_share_of_the_most_entropy(share, rises):
    agent = rv.make_agent("sac-discrete", spec_of(), hidden=(), temperature=0.1, entropy_share=share)
    # The entropy of (1/4, 3/4) is 0.81 of ln 2.
    set_output(agent.network.actor.head, [0.0, math.log(3)])
    agent.update(transition([1.0], [1.0], torch.tensor([0])))
    assert (agent.log_temperature.exp().item() > 0.1) == rises


def linear_policy(name, **options):
    """Its logits are (x, 0) and its value is x, so the rollout's advantage is 1 + 0.9 * 5 - 2."""
    agent = rv.make_agent(name, spec_of(), gamma=0.9, hidden=(), **RAW | options)
    agent.network.actor.weight0.data.copy_(torch.tensor([[1.0, 0.0]]))
    agent.network.critic.weight0.data.fill_(1.0)
    return agent


def test_a2c_weighs_the_log_probability_by_the_advantage():
    metrics = linear_policy("a2c").update(ppo_rollout(0.5))
    assert metrics["policy_loss"].item() == pytest.approx(3.5 * math.log(1 + math.exp(-2)))
    assert metrics["value_loss"].item() == pytest.approx(3.5**2)


@pytest.mark.parametrize(("name", "value_term"), [("drac", 0.5 * (2 - 0) ** 2), ("drdaac", 0.0)])
def test_invariance_compares_the_augmented_outputs_with_the_clean_ones(name, value_term):
    agent = linear_policy(name, augment=torch.zeros_like, epochs=1)
    clean = 1 / (1 + math.exp(-2))
    with train_mode(agent):
        metrics = agent.update(ppo_rollout(clean))
    divergence = clean * math.log(clean / 0.5) + (1 - clean) * math.log((1 - clean) / 0.5)
    assert metrics["invariance_loss"].item() == pytest.approx(divergence + value_term)
    # The clipped loss sees the clean observation, so its ratio is 1.
    assert metrics["policy_loss"].item() == pytest.approx(-3.5)


def test_daac_predicts_the_advantage():
    agent = linear_policy("daac")
    agent.advantage_head.weight1.data.zero_()
    agent.advantage_head.bias1.data.fill_(1.0)
    assert agent.update(ppo_rollout(0.5))["advantage_loss"].item() == pytest.approx((3.5 - 1) ** 2)
    assert (agent.actor_optimizer.count, agent.critic_optimizer.count) == (1, 9)


def test_ppg_has_an_auxiliary_phase_after_each_run_of_rollouts():
    agent = linear_policy("ppg", phase_rollouts=3, auxiliary_epochs=1, lr=0.0)
    agent.value_head.weight0.data.fill_(1.0)
    reports = [agent.update(ppo_rollout(0.5)) for _ in range(7)]
    assert [index for index, report in enumerate(reports) if "auxiliary_kl" in report] == [2, 5]
    assert reports[2]["auxiliary_value_loss"].item() == pytest.approx((5.5 - 2) ** 2)
    assert not any(name.startswith("kept") for name in policy_state_dict(agent))


def test_ppgs_clone_weight_holds_the_policy_still():
    def drift(weight):
        options = {"phase_rollouts": 1, "auxiliary_epochs": 40, "lr": 1e-2, "clone_weight": weight}
        agent = rv.make_agent("ppg", spec_of(), **RAW | options)
        agent.network.actor.weight2.data.normal_(generator=torch.Generator().manual_seed(0))
        return agent.update(ppo_rollout(0.5))["auxiliary_kl"].item()

    assert drift(30.0) < drift(0.0) / 10

"""Every option and part changes what is learned, and a user's parts are treated with care."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.wrappers import TransformObservation, TransformReward
from torch import nn

import reverie as rv
from reverie.agents import MODEL_BASED, OFFLINE, ONLINE
from reverie.core.counters import Counters
from reverie.testing import Match
from reverie.testing.checks import usable_spaces
from tests.agents.tasks import random_demos
from tests.agents.test_suite import PLANNING_AGENTS, QUICK, WITH_NETWORKS

STEPS = 130
WITH_REPLAY = ["dqn", "rainbow", "iqn", "sac", "sac-discrete", "ddpg", "td3", "drq-v2", "dyna", "mbpo"]
WITH_REPLAY += ["xqc", "td-mpc2", "dreamer"]
OFF_POLICY = {"warmup_steps": 20, "updates_per_step": 0.1, "batch_size": 16, "n_step": 1}
BASE = {name: QUICK[name] | (OFF_POLICY if name in WITH_REPLAY else {}) for name in ONLINE}
BASE |= {name: BASE[name] | {"warmup_steps": 40} for name in ["me-trpo", *PLANNING_AGENTS]}
BASE["td-mpc2"] |= {"n_step": 2}
BASE |= {name: {"hidden": (16,), "batch_size": 16} for name in OFFLINE}
COMMON = [
    {"gamma": 0.5},
    {"lr": "linear:1e-3:0"},
    {"batch_size": 8},
    {"normalize_obs": False},
    {"normalize_reward": False},
    {"clip_reward": True},
    {"max_grad_norm": 1e-7},
]
OWN = {
    "ppo": [
        {"epochs": 1},
        {"gae_lambda": 0.1},
        {"clip": 1e-4},
        {"entropy_bonus": 0.5},
        {"value_weight": 0.01},
        {"normalize_advantage": False},
        {"activation": "relu"},
    ],
    "a2c": [
        {"gae_lambda": 0.1},
        {"entropy_bonus": 0.5},
        {"value_weight": 0.01},
        {"normalize_advantage": False},
    ],
    "impala": [
        {"gae_lambda": 0.1},
        {"entropy_bonus": 0.5},
        {"value_weight": 0.01},
        {"normalize_advantage": True},
        {"max_rho": 0.5},
        {"max_trace": 0.5},
    ],
    "drac": [{"invariance": 1.0}, {"augment.scale": 0.0}],
    "daac": [
        {"epochs": 2},
        {"value_epochs": 1},
        {"advantage_weight": 0.0},
        {"clip": 1e-4},
        {"entropy_bonus": 0.5},
    ],
    "drdaac": [{"invariance": 1.0}, {"augment.scale": 0.0}],
    "ppg": [
        {"epochs": 2},
        {"phase_rollouts": 2},
        {"auxiliary_epochs": 1},
        {"clone_weight": 0.0},
        {"clip": 1e-4},
        {"entropy_bonus": 0.5},
    ],
    "dqn": [
        {"n_step": 2},
        {"epsilon": 1.0},
        {"target_every": 10},
        {"network": "single-q"},
        {"train_every": 50},
    ],
    "rainbow": [
        {"dueling": False},
        {"noisy": False},
        {"categorical": False},
        {"prioritized": False},
        {"priority_alpha": 0.0},
        {"priority_beta": 0.0},
        {"v_max": 1.0},
    ],
    "iqn": [
        {"cvar": 0.1},
        {"kappa": 1.0},
        {"network": "single-q"},
        {"priority_alpha": 0.0},
        {"adam_eps": 1.0},
    ],
    "pqn": [{"q_lambda": 0.0}, {"epochs": 1}, {"epsilon": 1.0}],
    "sac": [
        {"prioritized": True},
        {"n_step": 2},
        {"tau": 0.5},
        {"temperature": 0.9},
        {"tune_temperature": False},
        {"target_entropy": 5.0},
        {"value_knee": 0.1},
    ],
    "sac-discrete": [
        {"n_step": 2},
        {"tau": 0.5},
        {"temperature": 0.9},
        {"tune_temperature": False},
        {"entropy_share": 1.0},
        {"layer_norm": False},
    ],
    "ddpg": [
        {"n_step": 2},
        {"tau": 0.5},
        {"noise.theta": 0.9},
        {"target_actor": False},
        {"layer_norm": True},
    ],
    "td3": [{"actor_every": 3}, {"target_noise": 0.5}, {"target_noise_clip": 0.0}, {"cautious_actor": True}],
    "drq-v2": [
        {"augment.scale": 0.0},
        {"cautious_actor": False},
        {"target_actor": True},
        {"noise.scale": 0.0},
    ],
    "xqc": [
        {"prioritized": True},
        {"n_step": 2},
        {"tau": 0.5},
        {"temperature": 0.9},
        {"tune_temperature": False},
        {"target_entropy": 5.0},
    ],
    "td-mpc2": [
        {"prioritized": True},
        {"rho": 1.0},
        {"consistency_weight": 1.0},
        {"reward_weight": 1.0},
        {"value_weight": 1.0},
        {"entropy_bonus": 0.1},
        {"tau": 0.5},
        {"horizon": 2},
        {"planner.candidates": 16},
    ],
    "dreamer": [
        {"prioritized": True},
        {"horizon": 2},
        {"gae_lambda": 0.1},
        {"entropy_bonus": 0.5},
        {"free_nats": 100.0},
        {"representation_weight": 1.0},
        {"replay_value_weight": 0.0},
        {"tau": 0.5},
    ],
    "dyna": [
        {"prioritized": True},
        {"horizon": 1},
        {"real_share": 1.0},
        {"first_share": 1.0},
        {"fit_every": 20},
        {"model.lr": 0.0},
        {"learner.epsilon": 1.0},
    ],
    "trpo": [{"max_kl": 0.1}, {"cg_iterations": 1}, {"cg_damping": 5.0}, {"entropy_bonus": 0.5}],
    "mbpo": [{"keep_fits": 1}, {"divergence_margin": 1e-3}, {"fit_limit": 10}],
    "me-trpo": [{"iterations": 1}, {"learner.max_kl": 0.1}, {"model.bootstrap": False}],
    "mpc": [
        {"horizon": 3},
        {"planner.candidates": 8},
        {"planner.iterations": 4},
        {"planner.polish": False},
        {"model.held_out": 0.4},
    ],
    "pets": [{"particles": 0}, {"model.elites": 1}, {"model.probabilistic": False}],
    "ilqr": [{"planner.guesses": 0}, {"planner.damping": 100.0}, {"planner.iterations": 2}],
}
CHANGES = [(name, change) for name in ONLINE for change in OWN[name]]
# These named configurations run their algorithm's code for the common options.
CONFIGURATIONS = ["drac", "drdaac", "td3", "drq-v2"]
CHANGES += [(name, change) for name in WITH_NETWORKS if name not in CONFIGURATIONS for change in COMMON]
# How many random numbers a run takes follows from these. test_directions.py pins several by other means.
DECIDE_THE_DRAWS = {
    "batch_size",
    "epochs",
    "value_epochs",
    "auxiliary_epochs",
    "phase_rollouts",
    "train_every",
}
DECIDE_THE_DRAWS |= {"dueling", "noisy", "categorical", "prioritized", "cautious_actor"}
DECIDE_THE_DRAWS |= {"horizon", "first_share", "fit_every", "fit_limit", "particles", "model.probabilistic"}
DECIDE_THE_DRAWS |= {f"planner.{name}" for name in ("candidates", "iterations", "polish", "guesses")}
OBSERVATION_SPACES = [
    Discrete(19, start=2),
    Box(-5, 5, (2, 3), np.float64),
    Box(0, 9, (), np.int32),
    Dict(
        [
            ("b", MultiDiscrete([[2, 3]], start=[[1, -1]])),
            ("a", Tuple([MultiBinary((2, 2)), Box(0, 1, (1,))])),
        ]
    ),
]
IMAGES = [
    Box(0, 255, (12, 20, 3), np.uint8),
    Dict(view=Box(0, 255, (3, 40, 50), np.uint8), arm=Box(0, 1, (2,))),
]


def match_with_costs(space):
    """Its rewards are not a multiple of their clipped selves, which normalising would hide."""
    return TransformReward(Match(space), lambda reward: 20 * reward - 3)


def trained(name, env=None, base=None, demos=None, num_envs=None, **options):
    """An agent after a short run of its own flow."""
    build = env or partial(match_with_costs, usable_spaces(name)[0])
    if name in OFFLINE and demos is None:
        demos = random_demos(build())
    env = rv.make_env(build, num_envs=num_envs)
    agent = rv.make_agent(name, env.spec, **(base or BASE[name]) | options)
    first = {key: weight.clone() for key, weight in agent.named_parameters()}
    experiment = rv.Experiment(env, agent, demos=demos)
    flow = experiment.flow
    experiment._warm_start()
    flow.status.total_steps = flow.status.pause_at = STEPS
    torch.manual_seed(0)
    while flow.status.steps < STEPS:
        flow.advance()
    return agent, first


def differs(first, second, prefix=""):
    theirs = dict(second.named_parameters())
    mine = {key: weight for key, weight in first.named_parameters() if key.startswith(prefix)}
    return any(not torch.equal(weight, theirs[key]) for key, weight in mine.items() if key in theirs)


def unmoved(agent, first):
    """The trainable weights in which some member of a stack, or else the whole, is as it was."""
    still = []
    for key, weight in agent.named_parameters():
        if key.startswith("model.allowed.") and not agent.took_masks:
            # Dreamer's model of the masks has nothing to learn from an env that gives none.
            continue
        members = weight.flatten(1) if weight.dim() == 3 else weight.reshape(1, -1)
        if weight.requires_grad and (members == first[key].reshape_as(members)).all(1).any():
            still.append(key)
    return still


def trained_and_drawn(name, **options):
    """With it, the state in which the run left the random generator."""
    return trained(name, **options)[0], torch.get_rng_state().tolist()


plain = cache(trained_and_drawn)


@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.matrix(every=12)
def test_no_change_gives_no_difference(name, cheaply):
    (agent, drawn), (usual, usually_drawn) = trained_and_drawn(name, **cheaply), plain(name, **cheaply)
    assert not differs(agent, usual)
    assert drawn == usually_drawn


@pytest.mark.parametrize(("name", "change"), CHANGES, ids=str)
@pytest.mark.matrix(every=29)
def test_each_option_changes_the_weights(name, change, cheaply):
    # A planner's only weights are its model's, which follow the data that its plans collect.
    prefix = "learner." if name in MODEL_BASED and name in WITH_NETWORKS else ""
    (agent, drawn), (usual, usually_drawn) = (
        trained_and_drawn(name, **change | cheaply),
        plain(name, **cheaply),
    )
    assert differs(agent, usual, prefix)
    # Other random numbers would give other weights too. ME-TRPO draws for as long as its policy gains.
    if name != "me-trpo" and DECIDE_THE_DRAWS.isdisjoint(change):
        assert drawn == usually_drawn


@pytest.mark.parametrize(
    ("name", "change", "prefix"),
    [
        ("daac", {"advantage_weight": 0.0}, "network.actor."),
        ("drdaac", {"augment.scale": 0.0}, "network.actor."),
        ("drdaac", {"augment.scale": 0.0}, "network.critic."),
        ("ppg", {"lr": 1e-3, "auxiliary_epochs": 0}, "network.actor."),
    ],
    ids=str,
)
def test_a_further_loss_reaches_the_network_that_it_is_for(name, change, prefix, cheaply):
    # With one rollout and no clipping of the gradient, nothing else links the networks.
    options = {"rollout_steps": 128, "max_grad_norm": None, "lr": 1e-3} | cheaply
    options |= {"phase_rollouts": 1} if name == "ppg" else {}
    assert differs(trained(name, **options | change)[0], trained(name, **options)[0], prefix)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {"encoder": "mlp"}) for name in WITH_NETWORKS],
        *[(name, {}) for name in PLANNING_AGENTS],
        ("iqn", {"noisy": True, "dueling": True}),
        ("dyna", {"learner": "rainbow"}),
        ("dyna", {"env": partial(Match, Box(0, 1, (2,))), "learner": rv.SACConfig(tau=0.5)}),
    ],
    ids=str,
)
@pytest.mark.matrix(every=5)
def test_every_trainable_weight_moves(name, options, cheaply):
    assert unmoved(*trained(name, **options | cheaply)) == []


def showing(space, action_space):
    space.seed(0)
    return TransformObservation(Match(action_space), lambda _: space.sample(), space)


@pytest.mark.parametrize("space", OBSERVATION_SPACES + IMAGES, ids=lambda space: str(space)[:30])
@pytest.mark.parametrize("name", ONLINE)
@pytest.mark.matrix(every=25)
def test_any_observation_space_trains(name, space, cheaply):
    action_space = usable_spaces(name)[0]
    env = partial(showing, space, action_space)
    has_steps = name == "ilqr" and space != OBSERVATION_SPACES[1]
    if name in MODEL_BASED and (space in IMAGES or has_steps):
        with pytest.raises(rv.ReverieError, match="pixels" if space in IMAGES else "changes in steps"):
            trained(name, env)
        return
    agent, first = trained(name, env, **cheaply)
    assert any(not torch.equal(weight, first[key]) for key, weight in agent.named_parameters())
    assert action_space.contains(rv.TrainedPolicy(agent, {}).player().predict(space.sample()))


class Pretrained(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.frozen = nn.Linear(space.shape[0], 4).requires_grad_(False)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        nn.init.constant_(self.frozen.weight, 0.25)
        nn.init.constant_(self.layers[0].weight, 0.5)

    def forward(self, inputs):
        return self.layers(self.frozen(inputs))


@pytest.mark.parametrize("as_instance", [False, True])
@pytest.mark.parametrize("name", WITH_NETWORKS)
@pytest.mark.matrix(every=13)
def test_a_users_encoder_keeps_its_weights_and_rests_while_acting(name, as_instance, cheaply):
    observation_space = Match(usable_spaces(name)[0]).observation_space
    encoder = Pretrained(observation_space) if as_instance else Pretrained
    agent, first = trained(name, encoder=encoder, **cheaply)
    assert all((weight == 0.5).all() for key, weight in first.items() if key.endswith("layers.0.weight"))
    encoders = [module for module in agent.modules() if isinstance(module, Pretrained)]
    assert all((encoder.frozen.weight == 0.25).all() for encoder in encoders)
    assert encoders[0].layers[1].num_batches_tracked > 0

    policy = rv.TrainedPolicy(agent, {})
    before = {key: value.clone() for key, value in policy.state_dict().items()}
    observations = np.random.default_rng(0).normal(size=(50, *observation_space.shape))
    np.testing.assert_array_equal(
        policy.player().predict(observations), policy.player().predict(observations)
    )
    assert all(torch.equal(value, before[key]) for key, value in policy.state_dict().items())


def test_the_target_gets_batch_norm_statistics(cheaply):
    agent, _ = trained("dqn", encoder=Pretrained, **cheaply)
    agent.step_schedules(Counters(rv.Status(steps=10**6)))
    online, target = (network.encoder.layers[1] for network in (agent.network, agent.target.network))
    assert online.running_mean.abs().sum() > 0
    assert torch.equal(target.running_mean, online.running_mean)
    assert torch.equal(target.running_var, online.running_var)

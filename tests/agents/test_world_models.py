"""TD-MPC2, Dreamer and XQC: their losses by worked examples, and what only a world model can do."""

import math
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from PIL import Image
from torch import nn

import reverie as rv
from benchmarks.pixel_tasks import Catch
from reverie import testing
from reverie.core import spaces, tree
from reverie.core.records import Moves, Prediction, Transitions
from reverie.doctor.records import Records
from reverie.doctor.values import diverging_values
from reverie.doctor.verdicts import Passed
from reverie.models.rssm import Sizes, TraceRecall, divergences
from reverie.nets.batch_norm import EPSILON, MOMENTUM, BatchNorm
from reverie.nets.decoders import Decoder, restore
from reverie.nets.distributions.continuous import SquashedNormal
from reverie.nets.features import Inputs
from reverie.nets.normalizers import Spread, percentiles
from reverie.planners.lookahead import Guide, Lookahead
from reverie.planners.sampling import CEM, CEMConfig
from reverie.testing import Match, Recall, Spot
from tests.agents.tasks import Gated, Strict
from tests.agents.test_suite import QUICK
from tests.experiment.helpers import rows
from tests.quick import long

LINE = rv.Spec(observation_space=Box(-9, 9, (1,)), action_space=Box(-1, 1, (1,)))
RAW = {"normalize_obs": False, "normalize_reward": False, "capture": False}


def predicting(codec, value):
    """Logits whose value is this, for a last layer's bias."""
    return codec.encode(torch.tensor(value)).clamp(min=1e-30).log()


def last_bias(mlp):
    return mlp.get_parameter(mlp.layers[-1][1]).data


def test_the_kl_floor_applies_to_the_sum_over_variables_and_each_side_has_its_own_gradient():
    def mixed(chance):
        return 0.99 * chance + 0.005

    # Two rows of three variables with two classes. A variable alone lies below the floor.
    posterior = torch.tensor([[[0.95] * 3, [0.05] * 3], [[0.6] * 3, [0.4] * 3]]).log().requires_grad_()
    prior = torch.zeros(2, 2, 3, requires_grad=True)
    one = sum(mixed(chance) * math.log(mixed(chance) / 0.5) for chance in (0.95, 0.05))
    assert one < 1 < 3 * one
    dynamics, representation = divergences(posterior, prior, free_nats=1.0)
    assert dynamics.tolist() == representation.tolist() == pytest.approx([3 * one, 1.0])
    for loss, moved, still in [(dynamics, prior, posterior), (representation, posterior, prior)]:
        gradient, other = torch.autograd.grad(
            loss.sum(), [moved, still], allow_unused=True, retain_graph=True
        )
        assert other is None
        assert gradient[0].abs().min() > 0
        assert gradient[1].abs().max() == 0


def test_dreamers_imagined_returns_and_losses_by_a_worked_example():
    spec = replace(LINE, action_space=Discrete(2))
    agent = rv.make_agent("dreamer", spec, horizon=2, gamma=0.9, gae_lambda=0.5, entropy_bonus=0.1, **RAW)
    codec = agent.codec
    # Everywhere the reward is 2, the chance of going on 0.5, and the policy 0.8 to 0.2.
    last_bias(agent.model.outcomes).copy_(torch.cat([predicting(codec, 2.0), torch.tensor([-5.0])]))
    agent.actor.get_parameter(agent.actor.layers[-1][0]).data.zero_()
    last_bias(agent.actor).copy_(torch.tensor([0.8, 0.2]).log())
    # Each of the two rollouts has one action and one value throughout.
    chances, values = np.array([0.8, 0.2]), np.array([10.0, 4.0])
    logits = torch.stack([predicting(codec, float(value - 3)) for value in values])
    agent.critic.register_forward_hook(lambda *_: logits.repeat(3, 1))
    agent.distribution.sample = lambda _: agent.distribution.mode(torch.eye(2))
    agent.level.fill_(3)
    _, metrics = agent._behaviour_loss(torch.zeros(2, agent.model.rssm.state_size))
    second = 2 + 0.45 * values
    first = 2 + 0.45 * (0.5 * values + 0.5 * second)
    assert metrics["q"].item() == pytest.approx(first.mean(), rel=1e-4)
    surplus = np.stack([first, second]) - values
    advantage = (surplus - surplus.mean(1, keepdims=True)) / (second[0] - first[1])
    gains = (np.log(chances) * advantage - 0.1 * chances @ np.log(chances)).mean(1)
    gains -= 3e-4 * np.square(np.log(chances)).sum()
    # The second step has the weight 0.45.
    assert agent.level.item() == pytest.approx(
        3 + (surplus[0].mean() + 0.45 * surplus[1].mean()) / 2, rel=1e-4
    )
    assert metrics["actor_loss"].item() == pytest.approx(-(gains[0] + 0.45 * gains[1]) / 2, rel=1e-4)


def test_a_state_recalls_a_fading_trace_of_its_own_episode():
    recall = TraceRecall(Sizes(deterministic=2, blocks=1, variables=1, classes=2, hidden=(4,)), features=1)
    features = torch.tensor([1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]).unsqueeze(1)
    restarts = torch.tensor([[True, False, False, False], [True, False, True, False]])
    errors = recall.errors(torch.zeros(8, 4), features, restarts)
    assert errors.sqrt().tolist() == pytest.approx([0, 1, 2.9, 3 + 0.9 * 2.9, 0, 5, 0, 7])


def sequences(reward, cont, valid):
    count, length = len(reward), len(reward[0])
    obs, action = torch.randn(count, length + 1, 1), torch.rand(count, length, 1)
    window = Moves(
        obs=obs[:, :-1].flatten(0, 1), action=action.flatten(0, 1), next_obs=obs[:, 1:].flatten(0, 1)
    )
    given = {"reward": torch.tensor(reward), "cont": torch.tensor(cont), "valid": torch.tensor(valid)}
    return Transitions(obs=obs[:, 0], action=action[:, 0], next_obs=obs[:, -1], window=window, **given)


def test_td_mpc2s_losses_by_a_worked_example():
    agent = rv.make_agent("td-mpc2", LINE, gamma=0.9, rho=0.5, lr=0, **RAW)
    codec, model = agent.codec, agent.model
    last_bias(agent.target.network).copy_(
        torch.stack([predicting(codec, 7.0), predicting(codec, 4.0)])[:, None]
    )
    # The second sequence terminates in its second step, and what follows is garbage.
    nan = math.nan
    batch = sequences(
        [[1.0, 2.0, 3.0], [5.0, 6.0, nan]], [[1.0] * 3, [1.0, 0.0, nan]], [[True] * 3, [True, True, False]]
    )
    latents = model.encode(batch.window.next_obs).detach()
    targets = agent.target_values(torch.tensor([5.0, 6.0]), torch.tensor([1.0, 0.0]), latents[:2])
    assert targets.tolist() == pytest.approx([5 + 0.9 * 4, 6], rel=1e-4)

    errors, latent = [], model.encode(batch.obs)
    for step in range(3):
        latent = model.step(latent, batch.window.action[step::3])
        errors.append((latent - latents[step::3]).square().mean(1).tolist())
    metrics = agent.update(batch)
    consistency = (sum(errors[0]) + 0.5 * sum(errors[1]) + 0.25 * errors[2][0]) / 3 / 2
    assert metrics["consistency_loss"].item() == pytest.approx(consistency, rel=1e-4)
    # Their logits start out even, over 101 atoms.
    even = math.log(101) * (1.75 + 1.5) / 3 / 2
    assert [metrics["reward_loss"].item(), metrics["critic_loss"].item()] == pytest.approx([even, even])
    going_on = math.log1p(math.exp(-5))
    assert metrics["termination_loss"].item() == pytest.approx((3.25 * going_on + 0.5 * 5) / 3 / 2, rel=1e-4)


def test_xqcs_target_is_the_lower_critics_distribution_moved_by_the_soft_reward():
    agent = rv.make_agent("xqc", LINE, gamma=0.9, temperature=0.5, **RAW)
    codec = agent.codec
    gamble = (0.5 * codec.encode(torch.tensor(0.0)) + 0.5 * codec.encode(torch.tensor(8.0))).log()
    logits = torch.stack([predicting(codec, 5.0), gamble])[:, None].expand(-1, 2, -1)
    batch = sequences([[1.0], [1.0]], [[1.0], [0.0]], [[True], [True]])
    target = agent.target_distribution(batch, logits, torch.tensor([2.0, 2.0]))
    assert codec.mean(target).tolist() == pytest.approx([1 + 0.9 * (4 - 0.5 * 2), 1], rel=1e-4)
    assert target[0, codec.atoms < 1].sum().item() == pytest.approx(0.5)


def test_batch_norm_equals_pytorchs_with_its_gradient():
    ours, theirs = BatchNorm((1, 3)), nn.BatchNorm1d(3, EPSILON, MOMENTUM)
    x, slopes = (2 + 3 * torch.randn(500, 3)).requires_grad_(), torch.randn(500, 3)
    found = [(y, *torch.autograd.grad((y * slopes).sum(), x)) for y in (ours(x, by_batch=True), theirs(x))]
    torch.testing.assert_close(*found)
    torch.testing.assert_close(ours(x, by_batch=False), theirs.eval()(x), rtol=1e-3, atol=1e-3)


def test_xqcs_weights_keep_their_unit_length():
    agent = rv.make_agent("xqc", LINE, lr=0.1, actor_every=1, hidden=[8], **RAW)
    before = tree.clone(tuple(agent.network.critics.head.weights))
    agent.update(sequences([[1.0]] * 4, [[1.0]] * 4, [[True]] * 4))
    assert not any(map(torch.equal, before, agent.network.critics.head.weights))
    for weight in (*agent.network.critics.head.weights, *agent.network.actor.head.weights):
        torch.testing.assert_close(weight.norm(dim=-2), torch.ones_like(weight.norm(dim=-2)))


def test_the_spread_follows_numpys_percentiles_and_has_a_floor():
    numbers = torch.randn(200)
    expected = np.percentile(numbers, [5, 95], method="inverted_cdf")
    assert [each.item() for each in percentiles(numbers, (0.05, 0.95))] == pytest.approx(expected)
    assert Spread(least=1.0)(10 * numbers).item() == pytest.approx(10 * np.diff(expected).item())
    assert Spread(least=1.0)(0.01 * numbers).item() == 1


class Walking(rv.Model):
    """Each step pays 1, and the episode ends past 2.5."""

    forfeit = 0.0

    def predict(self, state, action):
        return Prediction(
            state=state + action, reward=torch.ones(len(state)), cont=(state + action < 2.5)[:, 0].float()
        )


def test_a_plan_ends_with_the_guides_value_unless_the_episode_has():
    guide = Guide(value=lambda state: 10 * state[:, 0], action=lambda state, noise: state * 0)
    lookahead = Lookahead(Walking(LINE), horizon=2, gamma=0.5, particles=0, guide=guide)
    returns = lookahead.returns(torch.tensor([[0.0], [1.0], [2.0]]), torch.ones(3, 1, 2, 1))
    assert returns[:, 0].tolist() == [1 + 0.5 + 0.25 * 20, 1 + 0.5, 1]


def test_a_planner_finds_through_the_policy_what_its_noise_would_miss():
    wanted = -0.7373

    def value(state):
        return 100.0 * ((state[:, 0] - 2 * wanted).abs() < 1e-5)

    guide = Guide(value=value, action=lambda state, noise: wanted + noise)
    lookahead = Lookahead(Walking(LINE), horizon=2, gamma=1.0, particles=0, guide=guide)
    plans = [
        CEM(lookahead, CEMConfig(from_policy=count)).plan(torch.zeros(1, 1), torch.zeros(1, 2, 1))
        for count in (0, 4)
    ]
    assert [lookahead.returns(torch.zeros(1, 1), plan[:, None]).item() for plan in plans] == [2, 102]


@pytest.mark.parametrize("frame_stack", [1, 2])
@pytest.mark.parametrize("center", [False, True])
def test_restoring_undoes_the_inputs(center, frame_stack):
    space = Dict(
        last=Box(0, 255, (16, 20, 3), np.uint8),
        first=Box(0, 255, (3, 16, 16), np.uint8),
        numbers=Box(-50, 900, (2, 2)),
        whole=Box(0, 9, (2,), np.int32),
        choice=Discrete(3, start=-1),
        choices=MultiDiscrete([2, 3], start=[4, 0]),
        bits=MultiBinary(3),
    )
    space = spaces.stacked(space, frame_stack) if frame_stack > 1 else space
    space.seed(0)
    samples = [spaces.to_arrays(space, space.sample()) for _ in range(30)]
    obs = spaces.map_space(lambda _, *each: torch.tensor(np.stack(each)), space, *samples)
    inputs = Inputs(space, normalize=True, center_images=center, frame_stack=frame_stack)
    ready = torch.ones(1, 30, dtype=torch.bool)
    steps = tree.map_leaves(lambda leaf: leaf[None], obs)
    inputs.observe(rv.Step(obs=steps, reward=None, cont=None, first=None, last=None, ready=ready))
    torch.testing.assert_close(restore(inputs, inputs(obs), space), obs, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("agent", ["dreamer", long("td-mpc2")])
def test_a_run_shows_what_its_model_imagines(agent, tmp_path):
    space = Box(-1, 1, (1,))
    options = QUICK[agent] | {"steps": 60, "warmup_steps": 40, "eval_episodes": 0, "capture": False}
    rv.train(agent, partial(Spot, space, (16, 24, 3)), out=tmp_path, **{"encoder.features": 8} | options)
    last = rows(tmp_path)[-1]
    assert all(
        float(last[f"{name}_{ahead}"]) > 0
        for name in ("model_error", "model_reward_error")
        for ahead in (1, 3)
    )
    assert Image.open(tmp_path / "model.png").height > 500
    assert (tmp_path / "dream.gif").exists() == (agent == "dreamer")
    if agent == "dreamer":
        # An episode has four steps.
        assert Image.open(tmp_path / "dream.gif").n_frames == 4


def test_a_decoder_takes_bits_as_bits_and_weighs_numbers_tenfold():
    space = Dict(bits=Box(0, 1, (3,), bool), number=Box(-9, 9, (1,)))
    inputs = Inputs(space)
    decoder = Decoder(2, (4,), inputs, space)
    for head, output in zip(decoder.heads, (math.log(3), 0.5), strict=True):
        head.weight0.data.zero_()
        last_bias(head).fill_(output)
    obs = {"bits": torch.tensor([[True, False, False]]), "number": torch.tensor([[2.0]])}
    loss = decoder.losses(torch.zeros(1, 2), inputs(obs), obs)
    assert loss.item() == pytest.approx(-math.log(0.75) - 2 * math.log(0.25) + 10 * 1.5**2)
    assert decoder(torch.zeros(1, 2))["bits"].tolist() == [pytest.approx([0.75] * 3)]


def test_dreamer_names_the_inputs_that_it_foresees_by_their_keys():
    spec = replace(LINE, observation_space=Dict(speed=Box(-1, 1, (2,)), gear=Discrete(3)))
    agent = rv.make_agent("dreamer", spec, size="tiny", capture=False)
    obs, action, flags = (
        spaces.blank(spec.observation_space, 2, "cpu"),
        torch.zeros(2, 1, 1),
        torch.ones(2, 1) > 0,
    )
    obs = tree.map_leaves(lambda leaf: leaf.unsqueeze(1), obs | {"speed": torch.full((2, 2), 0.5)})
    steps = rv.Step(obs=obs, reward=None, cont=None, first=flags, last=None, ready=flags)
    seen = agent.foresee(rv.Rollout(steps=steps, decisions=rv.Decision(action), valid=flags), context=0)
    columns = {seen.name_of(column): value for column, value in enumerate(seen.real[0, 0].tolist())}
    assert columns == {"gear 0": 1, "gear 1": 0, "gear 2": 0, "speed 0": 0.5, "speed 1": 0.5}


class Shifted(SquashedNormal):
    def __init__(self, leaf):
        super().__init__(leaf)
        self.shift = nn.Parameter(torch.zeros(self.inputs))

    def rsample(self, params):
        return super().rsample(params + self.shift)


@pytest.mark.parametrize("name", ["sac", "xqc", "td-mpc2"])
def test_the_weights_of_a_users_distribution_are_trained(name):
    agent = rv.make_agent(name, LINE, distribution=Shifted, hidden=[8], **RAW)
    for _ in range(3):
        agent.update(sequences([[1.0] * 3] * 4, [[1.0] * 3] * 4, [[True] * 3] * 4))
    assert agent.distribution.shift.abs().min() > 0


@pytest.mark.long
def test_dreamer_catches_a_falling_dot_and_another_agent_learns_that_inside_its_model(tmp_path):
    options = {"steps": 15_000, "eval_episodes": 100}
    run = rv.train("dreamer", Catch, out=tmp_path / "dreamer", **options)
    assert run.summary["eval_return"] >= 0.9
    model = rv.load_model(run.path)
    inside = rv.train("ppo", model.as_env(num_envs=16), steps=60_000, out=tmp_path / "ppo")
    # Random play scores -0.75.
    assert rv.evaluate(inside, Catch, episodes=200).mean >= 0.6


@pytest.mark.long
@pytest.mark.parametrize("space", [Discrete(3, start=-1), Box(1.0, 5.0, (2,))], ids=str)
def test_dreamer_recalls_a_cue(space, tmp_path):
    options = {"steps": 30_000, "eval_every": 1000, "target_return": 0.95}
    assert rv.train("dreamer", partial(Recall, space), out=tmp_path, **options).summary["eval_return"] >= 0.9


@pytest.mark.long
def test_dreamer_learns_the_masks_that_it_imagines_with(tmp_path):
    def env():
        return Strict(Gated(Discrete(3, start=-1)))

    run = rv.train("dreamer", env, steps=4000, eval_episodes=500, out=tmp_path)
    # The mask forbids the right answer to two cues in three. Random play scores half of what is left.
    assert run.summary["eval_return"] == pytest.approx(1 / 3, abs=0.04)
    agent = run.policy.agent
    states = agent.as_model().encode(torch.tensor([[-0.8], [0.8]]))
    assert agent.model.mask(states).tolist() == [[False, True, True], [True, True, False]]


def test_a_dreamer_model_is_an_env_in_the_tasks_own_spaces(tmp_path):
    env = partial(Match, Discrete(3, start=-1), offset=100.0)
    options = QUICK["dreamer"] | {"steps": 60, "warmup_steps": 40, "eval_episodes": 0, "capture": False}
    rv.train("dreamer", env, out=tmp_path, **options)
    dreamed = rv.load_model(tmp_path).as_gymnasium(horizon=3)
    assert dreamed.action_space == env().action_space
    seen = [dreamed.reset(seed=0)[0], *(dreamed.step(1)[0] for _ in range(3))]
    assert np.abs(np.array(seen) - 100).max() < 3


def test_td_mpc2_is_exported_by_its_policy_alone(tmp_path):
    options = QUICK["td-mpc2"] | {"steps": 60, "warmup_steps": 40, "eval_episodes": 0, "capture": False}
    run = rv.train("td-mpc2", "Pendulum-v1", preset="none", out=tmp_path / "run", **options)
    with pytest.raises(rv.ReverieError, match="--planner none"):
        rv.export(run, tmp_path / "policy.pt2")
    with pytest.raises(rv.ReverieError, match="td-mpc2 has no decoder"):
        rv.load_model(run.path)
    alone = rv.load(run.path, planner="none")
    module = torch.export.load(rv.export(alone, tmp_path / "policy.pt2").path).module()
    obs = torch.randn(5, 3)
    np.testing.assert_allclose(module(obs), alone.predict(obs), atol=1e-5)
    assert not np.allclose(alone.predict(obs), run.policy.predict(obs), atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2"])
def test_dreamer_is_exported_with_its_state(name, tmp_path):
    policy = rv.TrainedPolicy(rv.make_agent("dreamer", rv.make_env("Pendulum-v1").spec), {})
    exported = rv.export(policy, tmp_path / name)
    assert (exported.outputs, exported.state_size) == (["action", "next_state"], 1 + 128 + 16 * 8)


@pytest.mark.long
def test_td_mpc2_learns_by_its_policy_alone():
    testing.check_learning("td-mpc2", planner="none")


@pytest.mark.parametrize(("agent", "least", "most"), [("td-mpc2", 4.5e6, 5.5e6), ("dreamer", 7e6, 13e6)])
def test_the_paper_size_has_about_the_published_weights(agent, least, most):
    spec = rv.Spec(observation_space=Box(-1, 1, (24,)), action_space=Box(-1, 1, (6,)))
    weights = rv.make_agent(agent, spec, size="paper").parameters()
    assert least < sum(each.numel() for each in weights if each.requires_grad) < most


def huge_images():
    return Spot(Box(-1, 1, (1,)), (2048, 2048, 3))


@pytest.mark.parametrize(
    ("agent", "env", "options", "message"),
    [
        (
            "dreamer",
            "CartPole-v1",
            {"sequence_length": 600},
            "no episode has over 500 steps. Lower it to 500",
        ),
        (
            "td-mpc2",
            "Pendulum-v1",
            {"n_step": 9, "max_episode_steps": 5},
            "n_step is 9, but no episode has over 5",
        ),
        ("dreamer", "CartPole-v1", {"storage.capacity": 10}, "no sequence of 16. Raise storage.capacity"),
        ("dreamer", huge_images, {"batch_size": 8192}, "Make the images smaller"),
        ("td-mpc2", huge_images, {"batch_size": 8192}, "Make the images smaller"),
        ("td-mpc2", "CartPole-v1", {}, "needs Box actions"),
        ("td-mpc2", "Pendulum-v1", {"latent": 20}, "a multiple of 8"),
        ("dreamer", "CartPole-v1", {"memory": "gru"}, "its world model is one"),
        ("mpc", "Pendulum-v1", {"planner.from_policy": 4}, "needs an agent that learns a policy too"),
    ],
)
def test_bad_input_is_refused_before_training_with_the_fix(agent, env, options, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        rv.train(agent, env, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


class PaysFive(gymnasium.Env):
    observation_space = Box(-1, 1, (1,))
    action_space = Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), 5.0, False, False, {}


def dreamt_on_fives(folder, **options):
    small = {"size": "tiny", "warmup_steps": 100, "batch_size": 32, "horizon": 2, "rollouts": 8}
    cheap = {"updates_per_step": 1, "lr": 2e-2, "eval_episodes": 0, "capture": False, "max_episode_steps": 20}
    return rv.train("dreamer", PaysFive, out=folder, **small | cheap | options).path


@pytest.mark.parametrize(
    "options",
    [
        {"intrinsic": "rnd", "reward_free": True},
        long({"intrinsic": {"name": "rnd", "weight": 1.0}}),
        long({"clip_reward": True}),
    ],
    ids=str,
)
def test_dreamers_model_pays_the_tasks_own_reward(options, tmp_path):
    steps = 600 if "clip_reward" in options else 200
    env = rv.load_model(dreamt_on_fives(tmp_path / "run", steps=steps, **options)).as_gymnasium()
    env.reset(seed=0)
    assert np.mean([env.step(np.zeros(1, np.float32))[1] for _ in range(10)]) == pytest.approx(5, abs=0.5)


def test_a_model_that_dreamer_never_trained_is_refused(tmp_path):
    with pytest.raises(rv.ReverieError, match="never fitted"):
        rv.load_model(dreamt_on_fives(tmp_path / "run", steps=50))


@pytest.mark.parametrize("agent", ["td-mpc2", long("dreamer")])
def test_the_doctor_checks_the_values(agent, tmp_path):
    options = QUICK[agent] | {"steps": 240, "warmup_steps": 200, "eval_episodes": 0, "capture": False}
    run = rv.train(agent, "Pendulum-v1", preset="none", log_every=10, out=tmp_path / "run", **options)
    assert isinstance(diverging_values(Records(run.path)), Passed)


def test_td_mpc2_keeps_the_units_of_its_values_while_its_rewards_grow():
    agent = rv.make_agent("td-mpc2", LINE, size="tiny")

    def earn(reward, steps):
        step = rv.make_env(PaysFive).reset(seed=0)
        step = replace(step, first=~step.first, reward=torch.full_like(step.reward, reward))
        agent.update_normalizers(tree.map_leaves(lambda leaf: leaf.expand(steps, *leaf.shape), step))
        return float(agent.rewards.scale)

    returns = 0.1 * (1 - 0.99 ** np.arange(1, 501)) / (1 - 0.99)
    assert earn(0.1, 500) == pytest.approx(np.mean(returns**2) ** -0.5, rel=1e-3)
    assert earn(2.0, 2000) == pytest.approx(np.mean(returns**2) ** -0.5, rel=1e-3)


def test_td_mpc2_acts_at_random_until_its_first_reward():
    spec = rv.Spec(observation_space=Box(-1, 1, (1,)), action_space=Box(-1, 1, (1,)), num_envs=200)
    agent = rv.make_agent("td-mpc2", spec, size="tiny", planner="none", capture=False)
    yes = torch.ones(200, dtype=torch.bool)
    step = rv.Step(
        obs=torch.zeros(200, 1), reward=0.0 * yes, cont=1.0 * yes, first=~yes, last=~yes, ready=yes
    )

    def spread():
        agent.update_normalizers(tree.map_leaves(lambda leaf: leaf.unsqueeze(0), step))
        return float(agent.act(step, agent.initial(200), explore=True)[0].action.detach().std())

    assert spread() == pytest.approx(3**-0.5, abs=0.08)
    step.reward[0] = 1
    assert spread() < 0.4

"""Agents with a memory: what they learn from is what they acted on, and they recall a cue."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import reverie as rv
from reverie import testing
from reverie.agents import MODEL_FREE
from reverie.core.records import History
from reverie.experiment.experiment import make_flow
from reverie.testing import Match, Pauses, Recall, Spot
from reverie.testing.checks import usable_spaces
from tests.agents.tasks import Gated, Strict, Walk, random_demos
from tests.agents.test_suite import MIXED, QUICK
from tests.flows import test_compiled
from tests.quick import long, long_except

SMALL = {"memory": {"name": "gru", "size": 8}, "sequence_length": 4}
ON_POLICY = test_compiled.ON_POLICY


class Ragged(Match):
    """Episodes of one to nine steps, which terminate or are truncated."""

    def reset(self, **keywords):
        obs, info = super().reset(**keywords)
        self.length = self.np_random.integers(1, 10)
        return obs, info

    def step(self, action):
        obs, reward, _, over, info = super().step(action)
        terminated = over and self.np_random.random() < 0.5
        return obs, reward, terminated, over and not terminated, info


class Checking(rv.PPO):
    """Notes the ratios of each whole pass over a rollout, before anything is learned from it."""

    def update(self, batch):
        self.noted = []
        rows = self.rows_of(batch)
        rows.run_epochs(self.note_ratios, self._estimate_advantages(batch), 3, self.config.batch_size)
        return super().update(batch)

    def note_ratios(self, minibatch):
        params, value = self.network(self.inputs(minibatch["obs"]))
        log_ratio = self.distribution.log_prob(params, minibatch["sample"]) - minibatch["log_prob"]
        self.noted += zip(log_ratio.exp().tolist(), (value - minibatch["value"]).tolist(), strict=True)


def flow_of(kind, env, **options):
    agent = rv.make_agent(kind, env.spec, **options)
    with torch.no_grad():
        # As built, its policy is so flat that any state would give a ratio near 1.
        agent.network.actor.get_parameter(agent.network.actor.layers[-1][0]).mul_(200)
    flow = make_flow("auto", env, agent)
    flow.collector.stepper.seed = 0
    flow.status.total_steps = 10_000
    return flow


def learn_once(flow):
    before = flow.status.updates
    while flow.status.updates == before:
        flow.status.pause_at = flow.status.steps + 1
        flow.advance()


@pytest.mark.parametrize("network", ["separate", "shared"])
@pytest.mark.parametrize("memory", ["gru", "lstm"])
@pytest.mark.parametrize("space", [Discrete(3, start=-1), MIXED], ids=["choice", "mixed"])
@pytest.mark.parametrize("idle", [0.0, 0.5])
@pytest.mark.matrix(every=5)
def test_before_an_update_every_ratio_is_one(idle, space, memory, network):
    task = partial(Ragged, space, observation_scale=3, offset=1)
    env = Pauses([rv.make_env(task) for _ in range(3)], idle)
    # A decision that waits through an update was made by older weights, so idle slots take no step here.
    still = {"lr": 0, "normalize_obs": False} if idle else {}
    sizes = {"rollout_steps": 60, "batch_size": 20, "sequence_length": 5}
    flow = flow_of(Checking, env, memory=memory, network=network, capture=False, **sizes, **still)
    for _ in range(3):
        learn_once(flow)
        ratios, value_gaps = np.transpose(flow.agent.noted)
        assert len(ratios) >= 120
        assert ratios == pytest.approx(1, abs=1e-4)
        assert value_gaps == pytest.approx(0, abs=1e-4)


def test_with_defaults_the_compiled_update_starts_from_ratios_of_one():
    env = Pauses([rv.make_env(partial(Ragged, Discrete(3), offset=5)) for _ in range(3)])
    flow = flow_of("ppo", env, memory="gru", lr=0, rollout_steps=128)
    learn_once(flow)
    assert flow.row_sums.means()["kl"] < 1e-9
    assert flow.agent.inputs.converters[0].normalizer.mean.item() == pytest.approx(5, abs=0.3)
    assert not test_compiled.causes(flow)


class Keeping(rv.PPO):
    def update(self, batch):
        self.before = [copy.deepcopy(self)]
        self.rollout = [batch]
        return super().update(batch)


def test_a_truncation_bootstraps_from_the_state_before_the_reset():
    env = rv.make_env(partial(Match, Box(-1, 1, (1,)), length=5))
    options = {"rollout_steps": 20, "batch_size": 4, "gae_lambda": 0, "normalize_reward": False}
    flow = flow_of(Keeping, env, capture=False, **SMALL, **options)
    learn_once(flow)
    (agent,), (rollout,) = flow.agent.before, flow.agent.rollout
    targets = agent._estimate_advantages(rollout)["target"]
    # Row 1 is an episode's first, and it is truncated in row 6. The second has rows 7 to 12.
    for first, transition in [(1, 4), (7, 9)]:
        rows = slice(first, first + 6)
        assert rollout.steps.first[first] and rollout.steps.last[first + 5]
        actions = rollout.decisions.action[rows, 0].clone()
        actions[0] = 0
        restarts = (torch.arange(6) == 0).unsqueeze(0)
        values = agent.value(
            History(obs=rollout.steps.obs[rows, 0], previous_action=actions, restarts=restarts)
        )
        expected = rollout.steps.reward[first + 5, 0] + 0.99 * values[-1]
        assert targets[transition].item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("agent", ["dqn", "sac"])
def test_what_is_replayed_gives_the_features_that_it_acted_on_also_after_the_warm_up(agent):
    env = Pauses([rv.make_env(partial(Ragged, usable_spaces(agent)[0])) for _ in range(2)])
    options = {"lr": 0, "normalize_obs": False, "warmup_steps": 13, "burn_in": 10, "updates_per_step": 0}
    flow = make_flow("auto", env, rv.make_agent(agent, env.spec, capture=False, **SMALL, **options))
    encoder = flow.agent._memories["policy"]
    acted = []
    hook = encoder.register_forward_hook(lambda _, __, features: acted.append(features))
    flow.status.pause_at = 60
    flow.advance()
    hook.remove()
    replayed = encoder(flow.agent.inputs(flow.sample().obs))
    gaps = torch.cdist(replayed, torch.cat(acted), compute_mode="donot_use_mm_for_euclid_dist")
    assert gaps.amin(1).max() < 1e-5


@pytest.mark.parametrize("agent", long_except(["ppo", "dqn"], MODEL_FREE))
def test_defaults_recall_a_cue(agent):
    testing.check_memory(agent)


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("memory", ["gru", "lstm"])
@pytest.mark.parametrize("agent", ["ppo", "dqn", "sac"])
def test_defaults_recall_a_cue_on_any_seed(agent, memory, seed):
    testing.check_memory(agent, memory=memory, seed=seed)


@pytest.mark.long
@pytest.mark.parametrize(("agent", "steps"), [("ppo", 150_000), ("dqn", 60_000), ("sac", 30_000)])
def test_without_memory_it_stays_at_chance(agent, steps, tmp_path):
    space = usable_spaces(agent)[0]
    run = rv.train(agent, partial(Recall, space), steps=steps, eval_episodes=0, out=tmp_path)
    # Any action between the two right ones is 0.63 from them on average.
    chance = 0.37 if isinstance(space, Box) else 0.5
    score = rv.evaluate(run, partial(Recall, space), episodes=1000, num_envs=50).mean
    assert score == pytest.approx(chance, abs=0.06)


class Glimpse(Spot):
    """The picture is shown once, and the third action is paid for answering it."""

    def step(self, action):
        self.elapsed += 1
        reward = testing.tasks.agreement(self.action_space, action, self.cue) * (self.elapsed == 3)
        return np.zeros(self.shape, np.uint8), reward, self.elapsed == 3, False, {}


@pytest.mark.long
@pytest.mark.parametrize("agent", ["ppo", "dqn", "sac"])
def test_it_recalls_a_picture(agent, tmp_path):
    env = partial(Glimpse, usable_spaces(agent)[0])
    options = {"steps": 30_000, "eval_every": 1000, "eval_episodes": 50, "target_return": 0.95}
    assert rv.train(agent, env, memory="gru", out=tmp_path, **options).summary["eval_return"] >= 0.85


@pytest.mark.parametrize("agent", long_except(["ppo"], MODEL_FREE))
def test_resume_is_exact(agent):
    testing.check_resume(agent, **QUICK[agent] | SMALL)


@pytest.mark.parametrize("agent", long_except(["td3"], MODEL_FREE))
def test_loaded_policy_acts_alike(agent):
    testing.check_loading(agent, steps=300, capture=False, **QUICK[agent] | SMALL)


@pytest.mark.parametrize("agent", long_except(["rainbow"], MODEL_FREE))
def test_a_compiled_run_equals_the_eager_one_within_rounding(agent):
    flow, eager = (test_compiled.build(agent, capture=capture, **SMALL) for capture in (None, False))
    test_compiled.assert_alike(test_compiled.run(flow), test_compiled.run(eager))
    assert len(test_compiled.causes(flow)) == (agent in ("ppg", "trpo"))
    programs = [each.program for each in flow.graphs.recordings.values() if each.program]
    assert {name for program in programs for name in program.left_to_pytorch} == set()


def gated(space):
    return Strict(Gated(space))


@pytest.mark.parametrize("task", ["masks", "pixels"])
@pytest.mark.parametrize("agent", MODEL_FREE)
@pytest.mark.matrix(every=5)
def test_every_agent_trains_with_masks_and_pixels_while_slots_pause(agent, task):
    space = usable_spaces(agent)[0]
    make = partial(Spot, space, (16, 16, 3))
    if task == "masks":
        make = partial(gated if isinstance(space, Discrete) else Match, space)
    env = Pauses([rv.make_env(make) for _ in range(4)])
    options = {"encoder.features": 8, "augment": "shift,color-jitter"} if task == "pixels" else {}
    flow = test_compiled.build(agent, env, capture=False, **SMALL, **options)
    before = {name: each.clone() for name, each in flow.agent.network.named_parameters() if "memory" in name}
    test_compiled.run(flow, 96)
    after = dict(flow.agent.network.named_parameters())
    assert before
    assert all(after[name].isfinite().all() and not torch.equal(after[name], before[name]) for name in before)


def test_the_steps_of_a_sequence_share_one_augmentation():
    spec = rv.Spec(observation_space=Box(0, 255, (3, 16, 16), np.uint8), action_space=Discrete(2))
    agent = rv.make_agent("dqn", spec, augment="shift,cutout-color,convolution,grayscale", **SMALL).train()
    obs = torch.randint(255, (1, 3, 16, 16), dtype=torch.uint8).expand(24, -1, -1, -1)
    history = History(obs=obs, previous_action=torch.zeros(24, 2), restarts=torch.zeros(6, 4).bool())
    images = agent.inputs(history).obs.unflatten(0, (6, 4))
    torch.testing.assert_close(images, images[:, :1].expand_as(images))
    assert len(images[:, 0].flatten(1).unique(dim=0)) == 6


class Leaky(rv.Memory):
    def __init__(self, inputs, *, rate: float = 0.5):
        super().__init__()
        self.state_size = 16
        self.rate = rate
        self.layer = torch.nn.Linear(inputs, 16)

    def forward(self, inputs, state):
        state = (1 - self.rate) * state + self.layer(inputs).tanh()
        return state, state


@pytest.mark.parametrize("capture", [long(None), True])
def test_a_memory_of_your_own_recalls_a_cue(capture):
    testing.check_memory("ppo", memory={"name": Leaky, "rate": 0.05}, capture=capture, steps=40_000)


@pytest.mark.long
def test_a_clone_recalls_what_its_teacher_did(tmp_path):
    env = partial(Recall, Discrete(3, start=-1))
    demos = random_demos(env(), episodes=40)
    for episode in demos:
        episode["actions"][-1] = np.sign(episode["observations"][0, 0])
    run = rv.train("bc", env, demos=demos, memory="gru", steps=500, out=tmp_path)
    assert run.summary["eval_return"] == 1


@pytest.mark.parametrize("agent", ["ppo", long("dqn")])
def test_a_bonus_reaches_an_agent_with_memory(agent):
    flow = test_compiled.build(agent, capture=False, intrinsic="rnd", **SMALL)
    assert test_compiled.run(flow)[1][-1]["bonus"] != 0


class OwnSamples(rv.Replay):
    def sample(self, n, n_step=1):
        return super().sample(n, n_step)


class OwnEncoders(rv.ActorCritic):
    def __init__(self, encoder, space, *sizes):
        super().__init__(encoder, space, *sizes)
        self.encoder = self.critic_encoder = encoder.build(space)


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("dqn", {"storage": "her"}, "memory does not work with hindsight replay"),
        ("dqn", {"storage": OwnSamples}, "not from OwnSamples.sample"),
        ("ppo", {"network": OwnEncoders}, "memory needs the encoders that OwnEncoders replaces"),
        ("td3", {"actor_trunk": True}, "actor_trunk does not work with memory"),
        ("mpc", {}, "mpc has no memory. Use frame_stack and action_history"),
        ("dyna", {}, "dyna has no memory. Use frame_stack and action_history"),
        (
            "dyna",
            {"memory": ..., "learner": {"name": "dqn", "memory": "gru"}},
            "learner cannot have a memory",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(agent, options, message, tmp_path):
    options = {name: value for name, value in ({"memory": "gru"} | options).items() if value is not ...}
    with pytest.raises(rv.ReverieError, match=message):
        rv.train(agent, partial(Walk, usable_spaces(agent)[0]), steps=10, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_single_observations_are_refused_and_not_taken_for_episode_starts():
    agent = rv.make_agent("dqn", rv.make_env("CartPole-v1").spec, memory="gru")
    with pytest.raises(rv.ReverieError, match="needs each observation's history"):
        agent.value(torch.zeros(1, 4))


def test_a_rollout_that_was_not_sized_grows_with_the_slots():
    agent = rv.make_agent("ppo", rv.make_env("CartPole-v1", num_envs=256).spec, memory="lstm")
    assert agent.config.rollout_steps == 256 * agent.config.sequence_length


@pytest.mark.parametrize(
    ("agent", "options", "name", "message"),
    [
        (
            "ppo",
            {"sequence_length": 17},
            "rollout_steps",
            "raised from 1,024 to 1,088, to hold a sequence for each of 64",
        ),
        ("dqn", {"batch_size": 8}, "batch_size", "raised from 8 to 16, to hold a sequence"),
    ],
)
def test_a_size_that_was_set_too_small_grows_with_a_warning(agent, options, name, message, tmp_path):
    with pytest.warns(rv.ReverieWarning, match=message):
        run = rv.train(
            agent,
            "CartPole-v1",
            memory="gru",
            steps=1,
            eval_episodes=0,
            capture=False,
            out=tmp_path,
            **options,
        )
    assert f"to {run.policy.settings[name]:,}," in message


def test_a_sequence_length_without_a_memory_is_warned_of():
    with pytest.warns(rv.ReverieWarning, match="burn_in does nothing without a memory"):
        rv.make_agent("dqn", rv.make_env("CartPole-v1").spec, burn_in=3)

"""Past actions in the observation: in the env, the replay, demos and models, and for a delayed plant."""

import itertools
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import reverie as rv
from reverie import testing
from reverie.core import tree
from reverie.envs.wrappers import ActionHistory
from reverie.testing import Match, Pauses
from tests.agents.tasks import Walk, random_demos
from tests.agents.test_memory import Ragged
from tests.agents.test_suite import QUICK
from tests.experiment.helpers import rows
from tests.quick import long, long_except, read_demos

VALVE = Box(0.0, 100.0, (1,))


class Positioner(gymnasium.Env):
    """A mass whose force arrives two steps late. Only its position is measured."""

    DELAY, LENGTH, TICK = 2, 50, 0.1
    observation_space = Box(-np.inf, np.inf, (1,))
    action_space = Box(-1.0, 1.0, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.velocity = self.np_random.uniform(-1.5, 1.5), 0.0
        self.under_way = [0.0] * self.DELAY
        self.elapsed = 0
        return np.float32([self.position]), {}

    def step(self, action):
        self.under_way.append(float(action[0]))
        self.velocity += self.TICK * (4 * self.under_way.pop(0) - 0.2 * self.velocity)
        self.position += self.TICK * self.velocity
        self.elapsed += 1
        cost = self.position**2 + 0.01 * float(action[0]) ** 2
        return np.float32([self.position]), -cost, False, self.elapsed == self.LENGTH, {}


def cost_of(controller, episodes=20):
    """`controller()` gives the function that decides in one episode."""
    env, total = Positioner(), 0.0
    for seed in range(episodes):
        decide = controller()
        obs, _ = env.reset(seed=seed)
        for _ in range(env.LENGTH):
            obs, reward, *_ = env.step(decide(obs))
            total -= reward
    return total / episodes


def pd_controller(proportional, derivative):
    seen = []

    def decide(obs):
        seen.append(obs[0])
        speed = (seen[-1] - seen[-2:][0]) / Positioner.TICK
        return [np.clip(-proportional * obs[0] - derivative * speed, -1, 1)]

    return decide


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_mpc_controls_a_delayed_plant_as_well_as_a_tuned_pd_controller(seed, tmp_path):
    gains = itertools.product(np.geomspace(0.2, 3, 14), np.geomspace(0.1, 1.5, 14))
    tuned = min(cost_of(partial(pd_controller, *each)) for each in gains)
    options = {"frame_stack": 3, "action_history": 3, "steps": 2000, "eval_episodes": 0}
    policy = rv.train("mpc", Positioner, seed=seed, out=tmp_path, **options).policy
    found = cost_of(lambda: policy.player().predict)
    print(f"PD {tuned:.2f}, mpc {found:.2f}, nothing {cost_of(partial(pd_controller, 0, 0)):.2f}")
    assert found <= 1.2 * tuned


def test_each_slot_shows_its_own_episodes_actions_while_slots_pause():
    env = ActionHistory(Pauses([rv.make_env(partial(Ragged, VALVE)) for _ in range(3)]), 3)
    assert env.spec.observation_space["action_history"].shape == (3, 1)
    generator = np.random.default_rng(0)
    step = env.reset(0)
    taken = [[] for _ in range(3)]
    for _ in range(120):
        action = torch.full((3, 1), torch.nan)
        for slot in np.flatnonzero(step.ready):
            taken[slot] = [0.0] * 3 if step.first[slot] else taken[slot]
            shown = 50 * (step.obs["action_history"][slot, :, 0] + 1)
            assert shown.tolist() == pytest.approx(taken[slot][-3:], abs=1e-4)
            action[slot] = generator.uniform(0, 100)
            taken[slot].append(action[slot].item())
        step = env.step(action)


def test_a_dict_keeps_its_keys_and_choices_are_one_hot():
    env = rv.make_env(partial(Walk, Discrete(3, start=5)), action_history=2)
    env.reset(0)
    obs = env.step(torch.tensor([7])).obs
    assert set(obs) == {"observation", "achieved_goal", "desired_goal", "action_history"}
    assert obs["action_history"].tolist() == [[[1, 0, 0], [0, 0, 1]]]


@pytest.mark.parametrize("frame_stack", [1, 3])
def test_a_replay_gives_back_what_was_shown(frame_stack):
    env = rv.make_env(partial(Ragged, VALVE), frame_stack=frame_stack, action_history=2)
    replay = rv.Replay(env.spec, capacity=100)
    collector = rv.Collector(env, rv.make_agent("sac", env.spec), replay)
    steps = tree.concatenate(*[collector.tick() for _ in range(40)])
    ends = (~steps.first).nonzero().squeeze(1)
    batch = replay.everything()
    torch.testing.assert_close(
        (batch.obs, batch.next_obs), (tree.take(steps.obs, ends - 1), tree.take(steps.obs, ends))
    )


def test_demos_get_the_history_of_their_own_actions():
    (episode,) = random_demos(Match(VALVE), episodes=1)
    spec = rv.make_env(partial(Match, VALVE), action_history=2, frame_stack=2).spec
    (found,) = read_demos([episode], spec, outcomes=True)
    units = [-1, -1, *(episode["actions"][:, 0] / 50 - 1)]
    expected = [units[step : step + 2] for step in range(5)]
    assert found.obs["action_history"][..., 0].numpy() == pytest.approx(np.array(expected), abs=1e-6)


@pytest.mark.parametrize("record", [False, long(True)])
def test_a_run_with_one_history_gives_demos_to_a_run_with_another(record, tmp_path):
    env = partial(Match, VALVE)
    options = {"steps": 40, "eval_episodes": 0, "capture": False, "record": record}
    rv.train("sac", env, action_history=3, out=tmp_path, **options)
    for length in (0, 1):
        found = read_demos(str(tmp_path), rv.make_env(env, action_history=length).spec, outcomes=True)
        assert sum(map(len, found)) == 40
    torch.testing.assert_close(found[0].obs["action_history"][1:, 0], found[0].action / 50 - 1)


class Drifting(rv.Model):
    def fit(self, data):
        return {}

    def predict(self, state, action):
        ones = torch.ones(len(action))
        return rv.Prediction(state=tree.map_leaves(lambda leaf: leaf + 1, state), reward=ones, cont=ones)


@pytest.mark.parametrize("action_history", [0, 2])
@pytest.mark.parametrize("model", ["ensemble", "linear", Drifting, long("gp")])
def test_a_model_shifts_frames_and_actions_exactly(model, action_history):
    spec = rv.make_env(Positioner, frame_stack=3, action_history=action_history).spec
    world = rv.make_agent("mpc", spec, model=model).world
    frames, history, action = torch.randn(6, 3, 1), torch.rand(6, 2, 1), torch.rand(6, 1)
    obs = {"observation": frames, "action_history": history} if action_history else frames
    for predict in (world.predict, partial(world.predict_members, draws=2)):
        after = world.decode(predict(world.encode(obs), action).state)
        assert torch.equal((after["observation"] if action_history else after)[:, :2], frames[:, 1:])
        if action_history:
            assert torch.equal(after["action_history"], torch.stack([history[:, 1], action], dim=1))


@pytest.mark.parametrize(
    "agent", long_except(["dqn"], ["ppo", "dqn", "drq-v2", "dyna", "me-trpo", "mpc", "ilqr"])
)
def test_resume_is_exact(agent):
    testing.check_resume(agent, action_history=2, frame_stack=3, **QUICK[agent])


def test_evaluation_adds_the_history_that_the_policy_was_trained_with(tmp_path):
    options = {"steps": 64, "rollout_steps": 32, "capture": False, "eval_episodes": 0}
    rv.train("ppo", "CartPole-v1", action_history=2, frame_stack=2, out=tmp_path, **options)
    explicit = rv.evaluate(tmp_path, rv.make_env("CartPole-v1", action_history=2, frame_stack=2, num_envs=20))
    assert np.array_equal(rv.evaluate(tmp_path).returns, explicit.returns)
    with pytest.raises(rv.ReverieError, match="observation space"):
        rv.evaluate(tmp_path, action_history=3)


def test_what_would_show_another_history_is_refused():
    with pytest.raises(rv.ReverieError, match="action_history is 3, but the env already shows 2"):
        rv.make_env(rv.make_env("CartPole-v1", action_history=2), action_history=3)
    with pytest.raises(rv.ReverieError, match="would stack the env's action history"):
        rv.make_env(rv.make_env("CartPole-v1", action_history=2), frame_stack=3)
    taken = gymnasium.wrappers.TransformObservation(
        Positioner(), lambda obs: {"action_history": obs}, Dict(action_history=Positioner.observation_space)
    )
    with pytest.raises(rv.ReverieError, match="which the env's observation has already"):
        rv.make_env(taken, action_history=1)


BRIEFLY = {"steps": 60, "warmup_steps": 30, "eval_episodes": 0, "capture": False, "action_history": 2}


@pytest.mark.parametrize("agent", ["ppo", "sac", long("dyna")])
def test_a_bonus_does_not_see_the_history(agent, tmp_path):
    """An inverse model would read its answer there."""
    seen = []

    class Peeking(rv.Bonus):
        def lifelong(self, moves):
            seen.append(moves.next_obs)
            return torch.zeros(len(moves))

    options = {name: value for name, value in BRIEFLY.items() if agent != "ppo" or name != "warmup_steps"}
    rv.train(agent, Positioner, intrinsic=[Peeking, "e3b"], out=tmp_path, **QUICK[agent] | options)
    assert seen
    assert all(torch.is_tensor(obs) for obs in seen)


@pytest.mark.parametrize("kind", ["function", "policy"])
def test_a_controller_that_knows_no_history_warms_up(kind, tmp_path):
    policy = rv.TrainedPolicy(rv.make_agent("td3", rv.make_env(Positioner).spec), {})
    controller = policy if kind == "policy" else policy.predict
    rv.train("sac", Positioner, warmup_policy=controller, out=tmp_path, **BRIEFLY | {"steps": 30})
    (episode,) = read_demos(str(tmp_path), policy.spec, outcomes=True)
    np.testing.assert_allclose(episode.action, policy.predict(episode.obs[:-1]), atol=1e-6)


@pytest.mark.filterwarnings("error::reverie.ReverieWarning")
def test_known_dynamics_need_not_shift_the_history_and_the_policy_plays_in_its_model(tmp_path):
    def dynamics(obs, action):
        return {"observation": obs["observation"]}

    model = {"name": "known", "dynamics": dynamics}
    env = partial(testing.Constant, VALVE)
    run = rv.train("mpc", env, model=model, horizon=2, out=tmp_path, **BRIEFLY)
    assert {row["dynamics_mismatch"] for row in rows(tmp_path) if "dynamics_mismatch" in row} == {0}
    world = run.policy.agent.world
    for dreamed in (world.as_env(2, horizon=3), world.as_gymnasium(horizon=3)):
        assert rv.evaluate(run, dreamed, episodes=2).mean == pytest.approx(3, abs=0.1)

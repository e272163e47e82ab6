import pytest
import torch
from gymnasium.spaces import Box, MultiBinary

import reverie as rv
from reverie import testing
from reverie.flows.model_flow import DynaFlow
from tests.agents.batches import spec_of
from tests.experiment.helpers import rows
from tests.models.plants import Plant
from tests.quick import long


def pendulum_flow(steps, **options):
    env = rv.make_env("Pendulum-v1")
    small = {
        "warmup_steps": 20,
        "updates_per_step": 0.1,
        "rollouts": 30,
        "horizon": 2,
        "model.fit_updates": 2,
        "capture": False,
    }
    flow = DynaFlow(env, rv.make_agent("dyna", env.spec, **small | options))
    flow.status.pause_at = steps
    while flow.status.steps < steps:
        flow.advance()
    return flow


def test_imagined_steps_are_neither_counted_nor_normalised():
    flow = pendulum_flow(60, fit_every=20)
    assert len(flow.imagined) == 2 * 30 * 2
    assert flow.status.steps == len(flow.storage) == 60
    real = flow.storage.everything()
    seen = torch.cat([real.obs[:1], real.next_obs])
    normalizer = flow.agent.learner.inputs.converters[0].normalizer
    flow.finish()
    assert normalizer.count == 61
    torch.testing.assert_close(normalizer.mean, seen.mean(0))


def test_a_batch_holds_its_share_of_real_steps():
    flow = pendulum_flow(40, real_share=0.25, batch_size=40)
    assert torch.isin(flow.sample().reward, flow.storage.everything().reward).sum() == 10


def test_mbpos_rollouts_grow_by_their_schedule(tmp_path):
    options = {"horizon": "linear:1:5:100steps", "fit_every": 25, "warmup_steps": 24, "log_every": 25}
    quick = {"model": "linear", "rollouts": 10, "updates_per_step": 1, "hidden": [8], "eval_episodes": 0}
    rv.train("mbpo", Plant, steps=125, out=tmp_path, capture=False, **options | quick)
    assert [row["horizon"] for row in rows(tmp_path)] == [2, 3, 4, 5, 5]


class Split(rv.Model):
    """Of four members, `doubters` pay for pushing left, and the others for pushing right."""

    members = 4

    def __init__(self, spec, *, doubters: int = 0):
        super().__init__(spec)
        self.doubters = doubters

    def fit(self, data):
        return {}

    def predict(self, state, action):
        return rv.Prediction(state=state, reward=action[:, 0].clone(), cont=torch.ones(len(state)))

    def predict_members(self, state, action, draws=0):
        prediction = self.predict(state, action)
        prediction.reward[: self.doubters * len(state) // 4] *= -1
        return prediction


@pytest.mark.parametrize(("doubters", "iterations"), [long(0, 6), (1, 6), (2, 2)])
def test_me_trpo_stops_once_under_70_percent_of_the_members_see_a_gain(doubters, iterations, tmp_path):
    options = {"iterations": 6, "validate_every": 2, "horizon": 2, "warmup_steps": 40, "gamma": 0}
    model = {"name": Split, "doubters": doubters}
    rv.train("me-trpo", Plant, model=model, steps=40, eval_episodes=0, out=tmp_path, capture=False, **options)
    assert rows(tmp_path)[-1]["members_improved"] == 1 - doubters / 4
    assert rows(tmp_path)[-1]["iterations"] == iterations


@pytest.mark.long
@pytest.mark.parametrize(("learner", "space"), [("ppo", MultiBinary(2)), ("pqn", None)])
def test_on_policy_learners_learn_in_imagination(learner, space):
    testing.check_learning("dyna", space, learner=learner, steps=2000)


def test_the_learner_follows_from_the_actions_and_takes_the_shared_options():
    assert isinstance(rv.make_agent("dyna", spec_of()).learner, rv.DQN)
    assert isinstance(rv.make_agent("dyna", spec_of(MultiBinary(2))).learner, rv.PPO)
    agent = rv.make_agent("dyna", spec_of(Box(-1, 1, (1,))), gamma=0.5, learner={"lr": 0.2, "tau": 0.3})
    config = agent.learner.config
    assert isinstance(agent.learner, rv.SAC)
    assert (config.gamma, config.lr.start, config.tau) == (0.5, 0.2, 0.3)


@pytest.mark.parametrize(
    ("space", "options", "words"),
    [
        (MultiBinary(2), {"learner": "sac"}, "SAC needs Box actions"),
        (None, {"learner": rv.MPC}, "model-free"),
        (None, {"learner": "ppo", "real_share": 0.5}, "real_share would do nothing"),
        (None, {"iterations": 3}, "iterations would do nothing"),
        (None, {"learner.tua": 0.1}, "tua"),
    ],
)
def test_a_learner_that_cannot_work_is_refused(space, options, words):
    with pytest.raises(rv.ReverieError, match=words):
        rv.make_agent("dyna", spec_of(space), **options)


@pytest.mark.parametrize("first_share", [0.0, 0.25, 1.0])
def test_first_share_of_the_imagined_episodes_start_as_real_ones_did(first_share):
    env = rv.make_env(Plant)
    agent = rv.make_agent("dyna", env.spec, warmup_steps=1000)
    flow = rv.Experiment(env, agent).flow
    flow.status.total_steps = flow.status.pause_at = 200
    flow.advance()
    data = flow.storage.everything()
    firsts = data.obs[:: Plant.length]
    starts = flow.model_trainer.starts(2000, first_share)
    share = (starts[:, None] == firsts).all(2).any(1).float().mean()
    assert share == pytest.approx(first_share + (1 - first_share) / Plant.length, abs=0.015)


def test_a_fit_widens_an_on_policy_learners_noise_and_leaves_its_normalisers_alone(tmp_path):
    narrow = {"name": "trpo", "max_kl": 0.0, "distribution": {"name": "gaussian", "log_std": -9.0}}
    options = {"model": "linear", "learner": narrow, "least_noise": 0.3, "iterations": 1, "horizon": 2}
    options |= {"warmup_steps": 40, "fit_every": 40, "steps": 120, "eval_episodes": 0, "capture": False}
    learner = rv.train("me-trpo", Plant, out=tmp_path, **options).policy.agent.learner
    assert learner.distribution.log_std.exp().item() == pytest.approx(0.3)
    assert learner.rewards.count == 40


def test_a_request_to_stop_costs_an_on_policy_learner_none_of_its_rounds():
    env = rv.make_env(Plant)
    options = {"model": "linear", "warmup_steps": 20, "horizon": 2, "iterations": 3, "validate_every": None}
    flow = rv.Experiment(env, rv.make_agent("me-trpo", env.spec, capture=False, **options)).flow
    flow.status.total_steps = flow.status.pause_at = 20
    flow.advance()
    flow.status.stop_reason = "interrupted"
    assert flow.use_model()["iterations"] == 3

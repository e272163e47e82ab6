"""What a model-based run logs and draws."""

import numpy as np
import pytest
import torch
from PIL import Image

import reverie as rv
from reverie.agents import MODEL_BASED
from reverie.models.audit import audit
from tests.agents.batches import rollout_of
from tests.experiment.helpers import rows
from tests.models.plants import Plant
from tests.quick import long, long_except

DIAGNOSIS = {"model_held_out_error", "model_disagreement", "imagined_return", "real_return", "model_diverged"}
SHORT = {"steps": 80, "warmup_steps": 40, "fit_every": 20, "horizon": 3, "eval_episodes": 0, "log_every": 20}


class Biased(rv.Model):
    """Two members that push the position on by 0.1 and 0.3 too much, and pay 1 too much."""

    members = 2

    def predict_members(self, state, action, draws=0):
        bias = torch.tensor([[0.1, 0], [0.3, 0]]).repeat_interleave(len(state) // 2, dim=0)
        following = Plant.dynamics(state, action) + bias
        return rv.Prediction(state=following, reward=torch.ones(len(state)), cont=torch.ones(len(state)))


def test_the_audit_measures_a_known_bias():
    env = rv.make_env(Plant)
    rollout = rollout_of(rv.make_agent("ppo", env.spec), env, 4)
    rollout.steps.reward.zero_()
    found = audit(Biased(env.spec), rollout, torch.tensor([0.5, 1.0]))
    one_step = 0.2 / 0.5 / 2**0.5
    assert found.trace["errors"] == pytest.approx([one_step * ahead for ahead in (1, 2, 3, 4)], rel=1e-4)
    expected = {
        "model_held_out_error": one_step,
        "model_disagreement": one_step / 2,
        "model_reward_error": 1,
        "model_termination_error": 0,
        "imagined_return": (4 + 3 + 2 + 1) / 4,
        "real_return": 0,
    }
    assert found.metrics == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("agent", long_except(["mpc"], MODEL_BASED))
def test_every_run_logs_its_diagnosis_and_draws_the_model(agent, tmp_path):
    few = (
        {"rollouts": 8, "hidden": [8]}
        if issubclass(rv.make_agent(agent, Plant.spec_of()).Config, rv.DynaConfig)
        else {}
    )
    rv.train(agent, Plant, out=tmp_path, model={"fit_updates": 10}, **SHORT | few)
    assert {name for row in rows(tmp_path) for name in row} >= DIAGNOSIS
    with Image.open(tmp_path / "model.png") as picture:
        red, _, blue = np.array(picture).astype(int)[120:].reshape(-1, 3).T
    assert (red > blue + 150).sum() > 100
    assert (blue > red + 100).sum() > 100


def test_an_exact_model_imagines_the_real_return(tmp_path):
    last = rows(rv.train("mpc", Plant, model="linear", out=tmp_path, **SHORT).path)[-1]
    assert last["model_held_out_error"] < 1e-4
    assert last["imagined_return"] == pytest.approx(last["real_return"], rel=1e-3)


class Hazard(Plant):
    """Pays 1 for each step, and ends one in five."""

    def step(self, action):
        obs, *_ = super().step(action)
        return obs, 1.0, self.np_random.random() < 0.2, False, {}


class Survival(rv.Model):
    def __init__(self, spec, chance):
        super().__init__(spec)
        self.chance = chance

    def predict(self, state, action):
        ones = torch.ones(len(state))
        return rv.Prediction(state=Plant.dynamics(state, action), reward=ones, cont=self.chance * ones)


@pytest.mark.parametrize(("chance", "error"), [(0.8, 0.16**0.5), (0.5, 0.5), (0.0, 0.8**0.5)])
def test_the_risk_of_ending_has_its_own_error_and_leaves_the_returns_alone(chance, error):
    env = rv.make_env(Hazard, num_envs=8)
    found = audit(
        Survival(env.spec, chance), rollout_of(rv.make_agent("ppo", env.spec), env, 20), torch.ones(2)
    )
    assert found.metrics["imagined_return"] == found.metrics["real_return"]
    assert found.metrics["model_termination_error"] == pytest.approx(error, abs=0.05)


class Exploding(rv.Model):
    """Right, except that a push to the right throws the mass a long way."""

    def fit(self, data):
        return {}

    def predict(self, state, action):
        following = Plant.dynamics(state, action) + 1e4 * (action > 0)
        return rv.Prediction(state=following, reward=-state[:, 0].abs(), cont=torch.ones(len(state)))


@pytest.mark.parametrize("learner", ["sac", long("trpo")])
def test_rollouts_that_leave_the_data_are_counted_and_never_learned_from(learner, tmp_path):
    farthest = []

    class Watching(torch.nn.Identity):
        def forward(self, inputs):
            farthest.append(inputs.abs().max())
            return inputs

    options = {"model": Exploding, "learner": learner, "rollouts": 50, "normalize_obs": False}
    rv.train("dyna", Plant, encoder=Watching(), out=tmp_path, **SHORT | options)
    assert sum(row.get("model_diverged", 0) for row in rows(tmp_path)) > 10
    assert 0 < max(farthest) < 100

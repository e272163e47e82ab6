"""What a user wrote and stored by the first release's manual."""

import shutil
from pathlib import Path

import pytest
from gymnasium.spaces import Box

import reverie as rv
from examples.own_batched_env import Homing
from reverie.testing import Match
from tests.formats.own_flow import build


def test_a_stored_experiment_with_a_flow_of_its_own_goes_on(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "own" / "v1", tmp_path / "run")
    experiment = build(run, resume_if_exists=True)
    summary = experiment.run().summary
    flow = experiment.flow
    assert (summary["resumed_from"], summary["steps"]) == (70, 120)
    # Each episode also has a tick for its reset.
    ticks = 120 + summary["episodes"] + 1
    assert (flow.demo_steps, flow.hooks) == (ticks, [ticks])


@pytest.mark.parametrize(
    ("env", "options", "name"),
    [
        ("CartPole-v1", {}, "ControlEnv"),
        ("gym/CartPole-v1", {}, "SyncEnv"),
        ("gym/CartPole-v1", {"frame_stack": 2}, "FrameStack"),
        (Homing, {}, "SandboxedEnv"),
    ],
)
def test_the_classes_that_settings_record_keep_their_names(env, options, name):
    assert type(rv.make_env(env, **options)).__name__ == name, "Add it to RENAMED_ENVS in migrations.py."


def test_an_env_is_given_the_status_by_its_follow(tmp_path):
    class Curriculum(Homing):
        statuses = []  # noqa: RUF012

        def follow(self, status):
            self.statuses.append(status)

    run = rv.train("a2c", Curriculum, steps=64, num_envs=2, eval_episodes=0, capture=False, out=tmp_path)
    assert [status.steps for status in Curriculum.statuses] == [run.summary["steps"]]


def test_a_model_flow_may_set_its_own_config():
    class Own(rv.ModelFlow):
        def __init__(self, env, agent):
            super().__init__(env, agent)
            self.config = "mine"

        def use_model(self):
            return {"used": 1}

    env = rv.make_env(Match, action_space=Box(-1, 1, (1,)))
    agent = rv.make_agent("mpc", env.spec, model="linear", warmup_steps=10, capture=False)
    assert Own(env, agent).advance()["used"] == 1

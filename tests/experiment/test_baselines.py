"""A user's own controller is scored, filmed, recorded and compared as a policy is."""

import json

import gymnasium
import numpy as np
import pytest
from PIL import Image

import reverie as rv
from reverie.cli.main import main
from tests.quick import read_demos, train

ENV = "CartPole-v1"


def pd_controller(obs):
    return int(obs[2] + 0.3 * obs[3] > 0)


class Counter:
    """Pushes left for an episode's first steps, and then right."""

    def reset(self):
        self.steps = 0

    def predict(self, obs):
        self.steps += 1
        return int(self.steps > 2)


class Recurrent:
    """The same, in the manner of Stable-Baselines3."""

    def predict(self, obs, state=None, deterministic=False):
        assert deterministic
        steps = (state or 0) + 1
        return np.array(int(steps > 2)), steps


class Tally(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), float(action), self.steps == 7, False, {}


@pytest.mark.parametrize("slots", [{}, {"num_envs": 3}])
@pytest.mark.parametrize("controller", [Counter, Recurrent])
def test_a_controllers_state_is_its_slots_own_and_starts_anew(controller, slots):
    assert rv.evaluate(controller(), Tally, episodes=6, **slots).returns == [5] * 6


def test_a_function_is_filmed_and_recorded(tmp_path):
    files = {"video": tmp_path / "pd.gif", "record": tmp_path / "data"}
    score = rv.evaluate(pd_controller, ENV, episodes=2, max_episode_steps=20, **files)
    assert (score.returns, score.name) == ([20, 20], "pd_controller")
    assert Image.open(score.video).n_frames > 5
    for episode in read_demos(str(files["record"]), rv.make_env(ENV).spec):
        assert episode.action.tolist() == [pd_controller(obs) for obs in episode.obs[:-1]]


def test_a_baseline_stands_in_a_comparison(tmp_path):
    runs = [train(tmp_path / str(seed), "ppo", ENV, seed=seed, eval_episodes=2) for seed in range(3)]
    scores = [rv.evaluate(pd_controller, ENV, episodes=2, seed=seed, name="PD") for seed in range(3)]
    comparison = rv.compare([*runs, *scores])
    assert comparison.agents["PD"]["mean"].value == pytest.approx(np.mean([each.mean for each in scores]))
    assert "<td>PD</td>" in comparison._repr_html_()


def test_the_command_takes_a_function(capsys):
    assert main(["eval", f"{__name__}:pd_controller", ENV, "--episodes", "2", "--json"]) == 0
    assert (
        json.loads(capsys.readouterr().out)["returns"] == rv.evaluate(pd_controller, ENV, episodes=2).returns
    )


@pytest.mark.parametrize(
    ("controller", "env", "message"),
    [
        (lambda obs: 7, ENV, "7"),
        (lambda obs: None, ENV, "None"),
        (pd_controller, None, "env"),
        (3, ENV, "not a int"),
    ],
)
def test_what_is_no_controller_is_refused(controller, env, message):
    with pytest.raises(rv.ReverieError, match=message):
        rv.evaluate(controller, env, episodes=1)


class Forwarder:
    def predict(self, obs, **keywords):
        return Recurrent().predict(obs, state=9, **keywords)[0], None


class Engineer:
    def predict(self, state):
        return 1


@pytest.mark.parametrize(
    ("controller", "expected"),
    [(Recurrent().predict, 5), (lambda obs: (1, None), 7), (Forwarder(), 7), (Engineer(), 7)],
)
def test_controllers_of_other_shapes(controller, expected):
    assert rv.evaluate(controller, Tally, episodes=2).returns == [expected] * 2


def test_a_comparison_keeps_apart_what_differs():
    short = rv.evaluate(lambda obs: 0, ENV, episodes=1, max_episode_steps=5)
    whole = rv.evaluate(lambda obs: 1, gymnasium.make(ENV), episodes=1)
    with pytest.warns(rv.ReverieWarning):
        comparison = rv.compare([short, whole])
    assert len(comparison.agents) == 2
    assert any("differ in max_episode_steps" in each for each in comparison.warnings)

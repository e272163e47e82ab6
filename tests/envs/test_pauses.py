"""Python envs that give None while they reset, or want no decision."""

from contextlib import closing

import gymnasium
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from PIL import Image

import reverie as rv
from reverie import testing
from reverie.flows import stepper
from tests.envs.toy_envs import Announcer, Counter, Hesitant, Scripted, step_of
from tests.experiment.helpers import assert_same_run, stop_at, train


class Leaning:
    """A policy for CartPole whose action depends on the observation alone."""

    def initial(self, n):
        return {}

    def act(self, step, carry, *, explore):
        return rv.Decision((step.obs.flatten(1)[:, -2] > 0.05).long()), carry


class NanWhenIdle:
    def __init__(self, env):
        self.env = env
        self.spec = env.spec

    def reset(self, seed):
        return self._spoiled(self.env.reset(seed))

    def step(self, action):
        return self._spoiled(self.env.step(action))

    def _spoiled(self, step):
        step.obs = step.obs.clone()
        for values in (step.obs, step.reward, step.cont):
            values[~step.ready] = torch.nan
        return step


def cartpole():
    return gymnasium.make("CartPole-v1")


def hesitant_cartpole():
    return Hesitant(cartpole())


def transitions_by_slot(factory, count=80, **options):
    with closing(rv.make_env(factory, num_envs=3, **options)) as env:
        replay = rv.Replay(env.spec, capacity=30_000)
        stepping = rv.Collector(NanWhenIdle(env), Leaning(), replay)
        stepping.reset(5)
        while replay.transitions.min() < count:
            stepping.tick()
    batch = replay.everything()
    columns = [batch.obs.flatten(1), batch.action, batch.reward, batch.cont, batch.next_obs.flatten(1)]
    return [rows[:count].tolist() for rows in torch.column_stack(columns).split(replay.transitions.tolist())]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_episode_steps": 7},
        {"frame_stack": 3},
        pytest.param({"max_episode_steps": 9, "workers": 2, "wait": "any"}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_each_slot_stores_what_it_would_without_pauses(options):
    plain = {name: value for name, value in options.items() if name not in ("workers", "wait")}
    paused = transitions_by_slot(lambda: Hesitant(cartpole(), repeatable=False), **options)
    assert paused == transitions_by_slot(cartpole, **plain)


@pytest.mark.long
@pytest.mark.parametrize(
    ("agent", "space", "steps"),
    [
        ("ppo", Discrete(3), 20_000),
        ("dqn", Discrete(3), 10_000),
        ("sac", Box(-1.0, 1.0, (1,)), 5000),
        ("dyna", Box(-1.0, 1.0, (1,)), 2000),
    ],
    ids=["ppo", "dqn", "sac", "dyna"],
)
def test_agents_learn_under_pauses(agent, space, steps, tmp_path):
    def paused():
        return Hesitant(testing.Match(space), longest=2)

    run = rv.train(
        agent, paused, num_envs=4, steps=steps, target_return=0.96, eval_episodes=100, out=tmp_path
    )
    assert run.summary["eval_return"] >= 0.9


@pytest.mark.matrix(every=2)
@pytest.mark.parametrize("stop", [31, 70])
def test_a_resume_in_a_pause_is_exact(stop, tmp_path):
    train(tmp_path / "whole", "dqn", hesitant_cartpole, num_envs=3)
    train(tmp_path / "cut", "dqn", hesitant_cartpole, num_envs=3, callbacks=[stop_at(stop)])
    rv.resume(tmp_path / "cut", env=hesitant_cartpole)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_a_pausing_env_passes_the_check_and_is_filmed(tmp_path):
    assert rv.check_env(hesitant_cartpole, steps=300).errors == []

    def filmed(render_mode=None):
        return Hesitant(gymnasium.make("CartPole-v1", render_mode=render_mode))

    run = train(tmp_path / "run", "ppo", filmed, steps=8, capture=False)
    rv.evaluate(run, filmed, episodes=1, max_steps=3, video=tmp_path / "film.gif")
    with Image.open(tmp_path / "film.gif") as film:
        assert film.n_frames > 1


def test_an_ending_without_an_observation_is_refused():
    class Vanishing(Counter):
        def step(self, action):
            return None, 1.0, True, False, {}

    env = rv.make_env(Vanishing)
    env.reset(0)
    with pytest.raises(rv.ReverieError, match="needs its final observation"):
        env.step(torch.tensor([0]))


def test_a_pause_that_never_ends_is_reported_once(monkeypatch):
    class Asleep(Counter):
        def observation(self):
            return None

    monkeypatch.setattr(stepper, "LONG_PAUSE_SECONDS", 0)
    stepping = rv.Collector(rv.make_env(Asleep, length=10**6), Announcer())
    with pytest.warns(rv.ReverieWarning, match="No slot has been ready") as caught:
        for _ in range(10):
            stepping.tick()
    assert len(caught) == 1


def test_rollouts_that_idle_slots_cut_short_are_reported_once(tmp_path):
    def uneven():
        return Scripted([step_of("f-------"), *[step_of("m-------")] * 200])

    with pytest.warns(rv.ReverieWarning, match="A rollout ended at 7 of its 32 steps") as caught:
        train(tmp_path, "ppo", uneven, num_envs=8, eval_episodes=0)
    assert len([each for each in caught if "A rollout" in str(each.message)]) == 1

"""The options for real hardware: learning between episodes, a safe warm-up, and late decisions."""

import numpy as np
import pytest

import reverie as rv
from reverie import testing
from tests.experiment.helpers import checkpoint_steps, rows, summary, train
from tests.models.plants import Plant
from tests.quick import long, long_except, train_briefly

AGENTS = ["ppo", "sac", "dyna", "mpc"]


class Logged(Plant):
    length = 25

    def __init__(self, watch=lambda: None):
        super().__init__()
        self.watch = watch
        self.log = []

    def step(self, action):
        self.log.append((self.age, self.state.astype(np.float32), action, self.watch()))
        return super().step(action)


@pytest.mark.parametrize("agent", long_except(["sac"], AGENTS))
def test_nothing_is_learned_or_saved_in_mid_episode(agent, tmp_path):
    seen = {}

    def watch():
        return (seen["status"].updates if seen else 0), checkpoint_steps(tmp_path)

    env = Logged(watch)
    options = {"train_between": "episodes", "checkpoint_every": 10, "steps": 100, "eval_episodes": 0}
    train(tmp_path, agent, env, callbacks=[lambda event: seen.update(status=event.status)], **options)
    changes = [now[0] for before, now in zip(env.log, env.log[1:], strict=False) if before[3] != now[3]]
    assert changes == [0, 0, 0]
    assert env.log[-1][3][0] > 0


def test_updates_that_were_put_off_are_all_paid(tmp_path):
    train(tmp_path, "sac", Logged, train_between="episodes", steps=112)
    assert summary(tmp_path)["updates"] == (112 - 20) * 0.25


@pytest.mark.long
@pytest.mark.parametrize("agent", ["ppo", "mpc"])
def test_a_run_that_learns_between_episodes_resumes_exactly(agent):
    quick = {"rollout_steps": 5, "epochs": 1} if agent == "ppo" else {"model": "linear", "horizon": 2}
    quick |= {} if agent == "ppo" else {"warmup_steps": 20}
    testing.check_resume(agent, train_between="episodes", steps=100, **quick)


def test_learning_between_episodes_needs_one_slot(tmp_path):
    with pytest.raises(rv.ReverieError, match="needs one slot"):
        train(tmp_path, train_between="episodes", num_envs=2)


@pytest.mark.parametrize("agent", ["sac", long("dyna"), long("mpc")])
def test_a_warmup_policy_takes_the_first_decisions_and_is_not_needed_for_loading(agent, tmp_path):
    env = Logged()
    train(tmp_path, agent, env, warmup_policy=lambda obs: 100 * obs[:1], steps=30, eval_episodes=0)
    followed = [np.allclose(action, np.clip(100 * obs[:1], -4, 4)) for _, obs, action, _ in env.log]
    assert all(followed[:20])
    assert not all(followed[20:])
    assert rv.load(tmp_path).predict([0, 0]) in env.action_space


def test_a_trained_policy_can_warm_up_another_agent(tmp_path):
    teacher = train_briefly(tmp_path / "teacher", "ppo", Plant).policy
    env = Logged()
    train(tmp_path / "pupil", "sac", env, warmup_policy=teacher, steps=20, eval_episodes=0)
    _, obs, actions, _ = zip(*env.log, strict=True)
    np.testing.assert_allclose(actions, teacher.predict(np.stack(obs)), atol=1e-5)
    with pytest.raises(rv.ReverieError, match="warm up in"):
        train(tmp_path / "other", "sac", "Pendulum-v1", warmup_policy=teacher)


def test_a_warmup_action_of_the_wrong_shape_never_reaches_the_env(tmp_path):
    env = Logged()
    with pytest.raises(rv.ReverieError, match="warmup_policy"):
        train(tmp_path, "sac", env, warmup_policy=lambda obs: obs)
    assert not env.log


def test_late_decisions_are_counted_and_the_envs_own_time_is_not(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("reverie.flows.deadline.time", type("Clock", (), {"perf_counter": lambda: clock[0]}))

    def wait(seconds):
        clock[0] += seconds

    def warm_up(obs):
        wait(0.08 if len(env.log) in (3, 7) else 0.01)
        return [0.0]

    env = Logged(lambda: wait(1.0))
    with pytest.warns(rv.ReverieWarning, match="after step 3 took 80.0 ms, and control_period is 50 ms"):
        train(tmp_path, "sac", env, warmup_policy=warm_up, control_period=0.05, steps=20, eval_episodes=0)
    assert summary(tmp_path)["late_decisions"] == rows(tmp_path)[-1]["late_decisions"] == 2
    assert rows(tmp_path)[-1]["slowest_decision_ms"] == pytest.approx(80)


def test_a_warmup_policy_that_never_varies_its_answer_is_warned_of(tmp_path):
    with pytest.warns(rv.ReverieWarning, match="Add a little noise"):
        train(
            tmp_path,
            "mpc",
            Plant,
            warmup_policy=lambda obs: -0.2 * obs[1:],
            steps=20,
            eval_episodes=0,
            capture=False,
        )


def test_a_warmup_policy_is_obeyed_where_there_is_nothing_to_learn(tmp_path):
    env = Logged()
    options = Plant.known() | {"warmup_policy": lambda obs: [0.25], "steps": 3, "eval_episodes": 0}
    rv.train("mpc", env, out=tmp_path, capture=False, **options)
    assert [action.item() for _, _, action, _ in env.log] == [0.25] * 3


def test_an_episode_that_holds_up_all_learning_is_warned_of(tmp_path):
    class Endless(Plant):
        length = None

    with pytest.warns(rv.ReverieWarning, match="No episode has ended"):
        train(tmp_path, "sac", Endless, train_between="episodes", eval_episodes=0)

"""Bonuses reach the loss of every kind of agent, and nothing else."""

from functools import partial

import gymnasium
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformReward

import reverie as rv
from reverie import testing
from reverie.nets.policy_state import policy_state_dict
from reverie.testing import Constant
from tests.agents.tasks import Walk
from tests.agents.test_parts import IMAGES, OBSERVATION_SPACES, differs, showing, trained
from tests.agents.test_suite import MIXED, QUICK
from tests.experiment.helpers import assert_same_weights, rows, train
from tests.explore.test_bonuses import NAMES
from tests.quick import long

ALL = ",".join(NAMES)


class Position(rv.Bonus):
    """In `Walk`: where a move ends, times the number of that step in its episode."""

    def initial(self, slots, longest):
        return {"steps": torch.zeros(slots)}

    def episodic(self, step, memory):
        return memory["steps"].add_(step.ready).masked_fill_(step.first, 0).clone()

    def lifelong(self, moves):
        return moves.next_obs["observation"][:, 0]


def given_to_update(name, **options):
    """The batches that an agent gets in `Walk`, with bonuses that are not standardised."""
    env = rv.make_env(Walk)
    agent = rv.make_agent(name, env.spec, intrinsic={"name": Position, "weight": 2.0}, **options)
    batches = []
    agent.update = batches.append
    flow = rv.Experiment(env, agent).flow
    flow.attached_hooks.get("bonuses").explorer.moments[0].forward = lambda values: values / 1e4
    flow.advance()
    return agent, batches[0]


def test_each_step_of_an_n_step_window_gets_its_own_bonus_after_the_clipping():
    agent, batch = given_to_update("dqn", n_step=3, warmup_steps=12, clip_reward=True, normalize_reward=False)
    places = batch.obs["observation"] + torch.arange(1, 4)
    expected = -1 + 2 * places * (places % 100) / 1e4
    torch.testing.assert_close(agent.rewards(batch.reward)[batch.valid], expected[batch.valid])
    assert batch.valid.all(1).any()
    assert not batch.valid.all()
    assert batch.extras == {}


def test_each_row_of_a_rollout_gets_its_bonus():
    agent, rollout = given_to_update("ppo", rollout_steps=12, reward_free=True)
    places = rollout.steps.obs["observation"].squeeze(2)[rollout.valid]
    torch.testing.assert_close(
        agent.rewards(rollout.steps.reward)[rollout.valid], 2 * places * (places % 100) / 1e4
    )


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.matrix(every=7)
def test_a_bonus_changes_the_weights(name, agent, cheaply):
    without, full = (
        trained(agent, intrinsic={"name": name, "weight": weight}, **cheaply)[0] for weight in (0, None)
    )
    assert differs(without, full)


@pytest.mark.parametrize("agent", ["dyna", long("me-trpo")])
def test_an_episodic_bonus_reaches_imagined_steps(agent, cheaply):
    options = {"real_share": 0.0} if agent == "dyna" else {}
    without, full = (
        trained(agent, intrinsic={"name": "e3b", "weight": w}, **options | cheaply)[0] for w in (0, 1)
    )
    assert differs(without, full, "learner.")


@pytest.mark.long
@pytest.mark.parametrize("agent", ["ppo", "rainbow", "dyna"])
def test_all_ten_together_resume_exactly(agent):
    testing.check_resume(agent, intrinsic=ALL, **QUICK[agent] | {"batch_size": 16})


@pytest.mark.parametrize("space", [*OBSERVATION_SPACES, *IMAGES], ids=str)
@pytest.mark.matrix(every=5)
def test_every_network_of_every_bonus_learns_on_any_spaces(space):
    env = rv.make_env(partial(showing, space, MIXED), num_envs=2)
    agent = rv.make_agent("ppo", env.spec, intrinsic=ALL, rollout_steps=64, epochs=1, capture=False)
    flow = rv.Experiment(env, agent).flow
    weights = {
        name: each
        for name, each in flow.attached_hooks.get("bonuses").explorer.named_parameters()
        if each.requires_grad
    }
    first = {name: weight.clone() for name, weight in weights.items()}
    metrics = flow.advance()
    assert [name for name in first if torch.equal(first[name], weights[name])] == []
    paying = {name for name in NAMES if metrics[f"bonus/{name.replace('-', '_')}"] > 0}
    # In a space of a few points, each has k neighbours at no distance.
    few_points = (
        len(
            torch.unique(
                flow.attached_hooks.get("bonuses").explorer.bonuses[NAMES.index("re3")].archive.held(), dim=0
            )
        )
        <= 12
    )
    assert paying >= set(NAMES) - ({"re3", "rise", "revd"} if few_points else set())


def test_returns_and_evaluations_hold_no_bonus(tmp_path):
    run = train(tmp_path, env=Constant, intrinsic={"name": "e3b", "weight": 100}, eval_every=60)
    logged = rows(tmp_path)
    assert {row[name] for row in logged for name in ("return", "eval_return") if name in row} == {8}
    assert run.summary["eval_return"] == 8
    assert any(row.get("bonus", 0) > 1 and row["bonus/e3b"] > 0 for row in logged)
    plain = rv.make_agent("ppo", run.policy.spec, hidden=[8])
    assert set(policy_state_dict(rv.load(tmp_path).agent)) == set(policy_state_dict(plain))


def test_the_weight_follows_its_schedule(tmp_path):
    train(tmp_path, intrinsic={"name": "rnd", "weight": "linear:1:0:60steps"})
    assert [row["bonus"] > 0 for row in rows(tmp_path) if "bonus" in row] == [True, False, False, False]


@pytest.mark.parametrize("agent", ["ppo", long("dqn")])
def test_a_reward_free_run_is_blind_to_the_reward(agent, tmp_path):
    for sign in (1, -3):
        env = TransformReward(gymnasium.make("CartPole-v1"), lambda reward, sign=sign: sign * reward)
        run = train(tmp_path / str(sign), agent, env, intrinsic="rnd", reward_free=True)
        assert run.summary["train_return"] * sign > 0
    assert_same_weights(tmp_path / "1", tmp_path / "-3")


def test_a_model_is_fitted_on_the_tasks_reward_alone(tmp_path):
    env = partial(Constant, Box(-1.0, 1.0, (1,)))
    train(
        tmp_path,
        "dyna",
        env,
        model="linear",
        intrinsic={"name": "e3b", "weight": 50},
        reward_free=True,
        capture=False,
    )
    assert rv.load_model(tmp_path).predict(
        torch.ones(1, 1), torch.zeros(1, 1)
    ).reward.item() == pytest.approx(1, abs=0.01)


@pytest.mark.long
@pytest.mark.parametrize(("agent", "name"), [("ppo", "ngu"), ("dqn", "icm")])
def test_the_default_weight_still_lets_a_dense_task_be_learned(agent, name):
    testing.check_learning(agent, Discrete(3), intrinsic=name)


@pytest.mark.long
@pytest.mark.parametrize("agent", ["ppo", "dqn", "sac"])
@pytest.mark.parametrize("name", NAMES)
def test_every_default_weight_does(agent, name):
    testing.check_learning(agent, intrinsic=name)


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("ppo", {"reward_free": True}, "reward_free needs a bonus"),
        ("ppo", {"intrinsic": "rdn"}, "Did you mean 'rnd'"),
        ("ppo", {"intrinsic": "rnd,icm", "intrinsic.weight": 1}, r"intrinsic\.rnd\.weight"),
        ("ppo", {"intrinsic": {"name": "rnd", "weight": -1}}, "weight must be at least 0"),
        ("ppo", {"intrinsic": lambda senses: None}, "not a subclass of reverie.Bonus"),
        ("mpc", {"intrinsic": "rnd"}, "Unknown option of mpc: 'intrinsic'"),
    ],
)
def test_mistakes_are_named(agent, options, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        train(tmp_path, agent, **options)

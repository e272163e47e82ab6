"""Action masks: through every kind of env, in acting, in targets and in `predict`."""

import math
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import reverie as rv
from reverie import testing
from reverie.agents import ONLINE
from reverie.core import masks
from reverie.experiment.recipe import choose_agent
from reverie.flows.model_flow import DynaFlow
from tests.agents.batches import RAW, rollout_of, set_output, spec_of, step_of, transition
from tests.agents.tasks import Gated, Strict, chosen_columns
from tests.agents.test_parts import BASE, differs, trained
from tests.experiment.helpers import assert_same_weights, stop_at
from tests.quick import long_except

CHOOSERS = [name for name in ONLINE if choose_agent(name).source.can_use(Discrete(2))]
MIXED = Dict(steer=Box(-1, 1, (1,)), tools=Tuple([Discrete(3, start=1), MultiBinary(2)]))
ONLY_SECOND = torch.tensor([[False, True]])


def strict_taxi(**keywords):
    return Strict(gymnasium.make("Taxi-v4", max_episode_steps=20, **keywords))


@pytest.mark.parametrize("name", long_except(["dqn"], CHOOSERS))
def test_no_illegal_action_on_taxi(name, tmp_path):
    run = rv.train(name, strict_taxi, steps=130, eval_episodes=2, out=tmp_path, **BASE[name])
    policy = rv.load(run.path)
    env = strict_taxi()
    with pytest.raises(rv.ReverieError, match="Pass the mask"):
        policy.player().predict(0)
    for actor in [policy.player(deterministic=False), *[policy] * (name != "dreamer")]:
        obs, info = env.reset(seed=0)
        for _ in range(5):
            action = actor.predict(obs, action_mask=info["action_mask"])
            assert info["action_mask"][action] == 1
            obs, _, _, _, info = env.step(action)
    only = np.eye(6, dtype=bool)
    assert policy.player().predict(np.zeros(6, int), action_mask=only).tolist() == list(range(6))


def test_a_video_obeys_the_masks(tmp_path):
    agent = rv.make_agent("dqn", rv.make_env(strict_taxi).spec)
    rv.evaluate(agent, strict_taxi, episodes=1, max_steps=20, video=tmp_path / "taxi.gif")
    assert (tmp_path / "taxi.gif").stat().st_size > 0


@pytest.mark.parametrize("space", [MultiDiscrete([2, 4], start=[1, -1]), MultiBinary((2, 1)), MIXED], ids=str)
@pytest.mark.parametrize("name", ["ppo", "ppg", "trpo", "dyna", "mpc"])
@pytest.mark.matrix(every=7)
def test_every_component_obeys(name, space, cheaply):
    unused = (
        {"warmup_steps": 40, "n_step": 1, "updates_per_step": 4.0, "iterations": 1} if name == "dyna" else {}
    )
    agent, _ = trained(name, lambda: Strict(Gated(space)), **unused | cheaply)
    obs, info = Gated(space).reset(seed=0)
    for deterministic in (True, False):
        action = rv.TrainedPolicy(agent, {}).predict(obs, deterministic=deterministic, **info)
        assert info["action_mask"][chosen_columns(space, action)].all()


def second_is_legal(**changes):
    return replace(transition([1.0], [1.0], torch.tensor([0])), next_action_mask=ONLY_SECOND, **changes)


@pytest.mark.parametrize("network", ["double-q", "single-q"])
@pytest.mark.parametrize("name", ["dqn", "iqn"])
def test_a_target_values_only_the_legal_action(name, network):
    agent = rv.make_agent(name, spec_of(), gamma=0.9, hidden=(), network=network, **RAW)
    set_output(getattr(agent.network, "scorer", agent.network).head, [10.0, 2.0])
    agent.target.hard_update()
    assert agent.target_values(second_is_legal()).unique().tolist() == pytest.approx([2.8])


def test_a_categorical_target_values_only_the_legal_action():
    atoms = {"atoms": 11, "v_min": 0, "v_max": 10, "even_atoms": True}
    agent = rv.make_agent("dqn", spec_of(), gamma=0.9, hidden=(), categorical=True, **atoms, **RAW)
    set_output(agent.network.head, (50 * torch.eye(11)[[10, 2]]).flatten().tolist())
    agent.target.hard_update()
    assert (agent.target_values(second_is_legal()) @ agent.atoms).item() == pytest.approx(2.8)


def test_sac_discrete_values_only_the_legal_action():
    agent = rv.make_agent("sac-discrete", spec_of(), gamma=0.9, hidden=(), **RAW)
    set_output(agent.target.network.head, [10.0, 2.0] * 2)
    assert agent.target_values(second_is_legal(), torch.tensor(0.5)).item() == pytest.approx(2.8)


class SecondAfterwards(testing.Constant):
    def step(self, action):
        return *super().step(action)[:4], {"action_mask": [0, 1]}


def test_pqn_values_only_the_legal_action():
    env = rv.make_env(SecondAfterwards(limit=1))
    agent = rv.make_agent("pqn", env.spec, gamma=0.9, hidden=(), epochs=1, epsilon=0.0, **RAW)
    set_output(agent.network.head, [10.0, 2.0])
    assert agent.update(rollout_of(agent, env, 1))["q_loss"].item() == pytest.approx((10 - 2.8) ** 2)


@pytest.mark.parametrize("name", ["ppo", "a2c", "impala", "daac", "ppg", "trpo"])
def test_an_update_scores_the_masked_policy(name):
    env = rv.make_env(Gated(Discrete(3)))
    still = {"max_kl": 0.0} if name == "trpo" else {"lr": 0.0}
    agent = rv.make_agent(name, env.spec, hidden=(), **still)
    set_output(agent.network.actor, [0.0, 0.0, 0.0])
    metrics = agent.update(rollout_of(agent, env, 32))
    assert metrics["entropy"].item() == pytest.approx(math.log(2))
    assert float(metrics.get("kl", 0.0)) == pytest.approx(0, abs=1e-6)


def test_a_planner_ranks_its_plans_by_their_legal_first_action():
    def dynamics(obs, action):
        return action.float().unsqueeze(1)

    def reward(obs, action, next_obs):
        return torch.tensor([9.0, 1.0, 5.0, 2.0])[action]

    def never(obs, action, next_obs):
        return next_obs[:, 0] > 99

    known = {"name": "known", "dynamics": dynamics}
    agent = rv.make_agent(
        "mpc", spec_of(Discrete(4)), model=known, reward_fn=reward, termination_fn=never, horizon=1
    )
    allowed = [[1, 1, 1, 1], [0, 1, 1, 1], [0, 1, 0, 1]]
    assert rv.TrainedPolicy(agent, {}).predict(np.zeros((3, 1)), action_mask=allowed).tolist() == [0, 2, 3]


def test_imagined_episodes_have_the_masks_of_their_states():
    env = rv.make_env(Gated(Discrete(3)))
    agent = rv.make_agent("dyna", env.spec, **BASE["dyna"] | {"warmup_steps": 200, "rollouts": 200})
    flow = DynaFlow(env, agent)
    flow.status.pause_at = 1000
    metrics = flow.advance()
    imagined = flow.imagined.everything()
    clear = imagined.obs[:, 0].abs() > 0.1
    assert metrics["model_mask_error"] < 0.05
    assert torch.equal(imagined.action_mask[clear, 0], imagined.obs[clear, 0] > 0)
    assert imagined.action_mask.gather(1, imagined.action.unsqueeze(1)).all()


def vector(mode):
    return SyncVectorEnv([partial(Gated, Discrete(3), length) for length in (3, 4)], autoreset_mode=mode)


@pytest.mark.parametrize(
    "build",
    [
        *[partial(vector, mode) for mode in AutoresetMode],
        lambda: testing.Pauses([rv.make_env(Strict(Gated(Discrete(3)))) for _ in range(2)]),
    ],
    ids=[*[mode.name for mode in AutoresetMode], "pauses"],
)
def test_a_replay_holds_the_masks_of_both_observations(build):
    env = rv.make_env(build)
    replay = rv.Replay(env.spec, capacity=20)
    collector = rv.Collector(env, rv.make_agent("dqn", env.spec), replay)
    for _ in range(60):
        collector.tick()
    batch = replay.everything(n_step=2)
    for obs, mask in [(batch.obs, batch.action_mask), (batch.next_obs, batch.next_action_mask)]:
        assert torch.equal(mask, torch.cat([obs >= 0, obs == obs, obs < 0], dim=1))


def test_a_step_without_a_mask_allows_everything():
    env = rv.make_env(SecondAfterwards(limit=1))
    replay = rv.Replay(env.spec)
    collector = rv.Collector(env, rv.make_agent("dqn", env.spec), replay)
    for _ in range(4):
        collector.tick()
    batch = replay.everything()
    assert (batch.action_mask.tolist(), batch.next_action_mask.tolist()) == ([[1, 1]] * 2, [[0, 1]] * 2)


def test_masks_can_be_turned_off():
    obeying, ignoring = (
        trained("dqn", rv.make_env(partial(Gated, Discrete(3)), num_envs=8, action_masks=on), capture=False)[
            0
        ]
        for on in (True, False)
    )
    assert differs(obeying, ignoring)
    with pytest.raises(AssertionError, match="forbidden"):
        trained("dqn", rv.make_env(strict_taxi, action_masks=False), capture=False)


@pytest.mark.long
@pytest.mark.parametrize("name", ["dqn", "ppg", "dyna"])
def test_a_masked_run_resumes_exactly(name, tmp_path):
    options = BASE[name] | {"steps": 240, "eval_episodes": 0}
    env = partial(Gated, Discrete(3))
    rv.train(name, env, out=tmp_path / "whole", **options)
    rv.train(name, env, out=tmp_path / "cut", callbacks=[stop_at(140)], **options)
    rv.resume(tmp_path / "cut", env=env)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def test_a_warmup_function_is_given_the_mask(cheaply):
    def last_allowed(obs, action_mask=None):
        return np.flatnonzero(action_mask)[-1]

    agent, first = trained("dqn", lambda: Strict(Gated(Discrete(3))), warmup_policy=last_allowed, **cheaply)
    assert not torch.equal(agent.network.head.bias0, first["network.head.bias0"])


@pytest.mark.parametrize(
    ("space", "given", "flat"),
    [
        (Discrete(3), (1, 0, 1), [1, 0, 1]),
        (Discrete(3), torch.tensor([1.0, 0.0, 1.0]), [1, 0, 1]),
        (MultiDiscrete([2, 3]), (np.int8([1, 0]), np.int8([0, 1, 1])), [1, 0, 0, 1, 1]),
        (MultiBinary(2), [[1, 0], [1, 1]], [1, 0, 1, 1]),
        (MIXED, {"tools": ([0, 0, 1], [1, 0, 1, 1]), "steer": None}, [0, 0, 1, 1, 0, 1, 1]),
        (MIXED, [0, 0, 1, 1, 0, 1, 1], [0, 0, 1, 1, 0, 1, 1]),
    ],
)
def test_the_forms_of_a_mask(space, given, flat):
    assert masks.flat_mask(space, given).tolist() == flat


@pytest.mark.parametrize(
    ("space", "mask", "words"),
    [
        (Discrete(3), [1, 1], "has 3 zeros or ones"),
        (Discrete(3), [0, 1, 2], "zeros or ones"),
        (Discrete(3), "all", "zeros or ones"),
        (MultiBinary(2), [1, 0], "two for each bit"),
        (Discrete(3), [0, 0, 0], "allows no action"),
        (MultiDiscrete([2, 2]), [1, 1, 0, 0], "allows no action"),
    ],
)
def test_a_wrong_mask_is_refused(space, mask, words):
    class Wrong(Gated):
        def masked(self):
            return {"action_mask": mask}

    with pytest.raises(rv.ReverieError, match=words):
        trained("ppo", partial(Wrong, space), capture=False)
    with pytest.raises(rv.ReverieError, match=words):
        rv.TrainedPolicy(rv.make_agent("ppo", spec_of(space)), {}).predict([0.0], action_mask=mask)


def test_the_only_legal_choice_is_drawn_even_at_the_lowest_random_number(monkeypatch):
    monkeypatch.setattr(torch, "rand_like", torch.zeros_like)
    step = replace(step_of(torch.zeros(1, 1)), info={"action_mask": ONLY_SECOND})
    assert rv.make_agent("ppo", spec_of()).act(step, {}, explore=True)[0].action.item() == 1

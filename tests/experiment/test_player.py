"""A policy that remembers acts after training as it did in it: in a player, and in an exported file."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import reverie as rv
from reverie.core import spaces, tree
from reverie.experiment.policy import TrainedPolicy
from reverie.testing import Recall
from reverie.testing.checks import usable_spaces
from tests.agents.tasks import Gated
from tests.agents.test_memory import Ragged
from tests.agents.test_suite import MIXED
from tests.quick import long

CASES = [
    ("ppo", Box(1.0, 5.0, (2,)), {"memory": "lstm"}, {"action_history": 2, "frame_stack": 2}),
    ("dqn", Discrete(3, start=-1), {"memory": "gru"}, {}),
    ("ppo", MIXED, {}, {"action_history": 3}),
]


def untrained(agent, env, **options):
    built = rv.make_agent(agent, env.spec, **options)
    with torch.no_grad():
        for name, weight in built.network.named_parameters():
            # So that its actions turn on all that it is given.
            weight.mul_(50 if name.endswith(("actor.weight2", "head.weight2")) else 1)
    return TrainedPolicy(built, {})


@pytest.mark.parametrize(("agent", "space", "options", "shown"), CASES)
def test_a_player_of_a_batch_acts_as_the_collector_does(agent, space, options, shown):
    env = rv.make_env(partial(Ragged, space), num_envs=3, **shown)
    policy = untrained(agent, env, **options)
    collector = rv.Collector(env, policy, explore=False)
    player = policy.player()
    step = collector.reset(0)
    for _ in range(40):
        frames = step.obs["observation"] if "action_history" in shown else step.obs
        player.reset(step.first.numpy())
        played = player.predict(frames[:, -1] if "frame_stack" in shown else frames)
        decides = ~step.last
        step = collector.tick()
        expected = tree.map_leaves(lambda leaf, rows=decides: leaf[rows].float(), collector.pending.action)
        arrays = spaces.to_arrays(space, played)
        found = spaces.map_space(
            lambda _, leaf, rows=decides: torch.tensor(leaf)[rows].float(), space, arrays
        )
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("agent", "space", "options", "shown"), CASES[1:])
def test_predict_is_refused_with_a_pointer_to_the_player(agent, space, options, shown):
    policy = untrained(agent, rv.make_env(partial(Ragged, space), **shown), **options)
    with pytest.raises(rv.ReverieError, match=r"policy\.player\(\)"):
        policy.predict(Ragged(space).observation_space.sample())


@pytest.mark.parametrize("where", [[0, 1], [True], [[True, False]], "all"])
def test_reset_takes_only_a_flag_for_each_env(where):
    player = untrained("dqn", rv.make_env("CartPole-v1"), memory="gru").player()
    player.predict(np.zeros((2, 4)))
    with pytest.raises(rv.ReverieError, match="a true or false for each of the 2 envs"):
        player.reset(where)


def test_a_refused_observation_leaves_the_players_memory_as_it_was():
    policy = untrained("ppo", rv.make_env("Pendulum-v1", action_history=2), memory="gru")
    troubled, plain = policy.player(), policy.player()
    for obs in np.random.default_rng(0).normal(size=(3, 3)):
        with pytest.raises(rv.ReverieError):
            troubled.predict([np.nan, 0, 0])
        assert troubled.predict(obs) == plain.predict(obs)


def test_a_player_gives_the_distribution_of_returns_with_its_memory():
    player = untrained("rainbow", rv.make_env("CartPole-v1"), memory="gru").player()
    chances = []
    for _ in range(2):
        player.predict(np.ones(4))
        chances.append(player.return_distribution()[1])
    assert chances[0].sum() == pytest.approx(1)
    assert not np.allclose(*chances)


def runner_of(path):
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()
        return lambda *given: [each.numpy() for each in module(*map(torch.tensor, given))]
    session = onnxruntime.InferenceSession(path)
    return lambda *given: session.run(None, dict(zip(["obs", "state", "action_mask"], given, strict=False)))


@pytest.mark.parametrize("name", ["policy.onnx", long("policy.pt2")])
@pytest.mark.parametrize("agent", ["ppo", long("dqn"), long("sac")])
def test_an_exported_file_recalls_the_cue_through_its_state(agent, name, tmp_path):
    env = Recall(usable_spaces(agent)[0])
    options = {"eval_every": 1000, "eval_episodes": 20, "target_return": 0.95}
    run = rv.train(agent, partial(Recall, env.action_space), memory="gru", out=tmp_path / "run", **options)
    exported = rv.export(run, tmp_path / name)
    assert (exported.inputs, exported.outputs) == (["obs", "state"], ["action", "next_state"])
    act = runner_of(exported.path)
    for seed in range(10):
        obs, _ = env.reset(seed=seed)
        state = np.zeros((1, exported.state_size), np.float32)
        over = False
        while not over:
            action, state = act(obs[None], state)
            obs, reward, over, _, _ = env.step(action[0])
        assert reward > 0.8


@pytest.mark.parametrize("name", [long("policy.onnx"), "policy.pt2"])
@pytest.mark.parametrize(
    ("agent", "options", "shown"),
    [
        ("ppo", {"memory": "lstm"}, {"action_history": 2}),
        long("ppo", {}, {"action_history": 3}),
        *(
            long(agent, {"memory": "gru"}, {})
            for agent in ("rainbow", "iqn", "pqn", "sac-discrete", "impala")
        ),
    ],
)
def test_an_exported_file_acts_as_the_player_with_masks_and_past_actions(
    agent, options, shown, name, tmp_path
):
    policy = untrained(agent, rv.make_env(partial(Gated, Discrete(4, start=2)), **shown), **options)
    exported = rv.export(policy, tmp_path / name, with_mask=True)
    act, player = runner_of(exported.path), policy.player()
    generator = np.random.default_rng(0)
    state = np.zeros((5, exported.state_size), np.float32)
    for _ in range(12):
        obs = generator.normal(size=(5, 1)).astype(np.float32)
        mask = generator.permuted(np.tile([True, True, False, False], (5, 1)), axis=1)
        action, state = act(obs, state, mask)
        assert action.tolist() == player.predict(obs, action_mask=mask).tolist()


def test_a_json_file_is_refused_for_a_policy_that_remembers(tmp_path):
    policy = untrained("ppo", rv.make_env("CartPole-v1", action_history=1))
    with pytest.raises(rv.ReverieError, match=r"it remembers earlier steps. Export it as .onnx"):
        rv.export(policy, tmp_path / "policy.json")

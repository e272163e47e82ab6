import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import reverie as rv
from tests.envs.marks import eager_and_compiled
from tests.envs.toy_envs import Announcer
from tests.experiment.helpers import assert_same_run, stop_at, train

TIC_TAC_TOE = "pettingzoo/classic/tictactoe-v3"


class Relay(pettingzoo.ParallelEnv):
    """On ticks 0 to 4, `early` dies at 2, `late` joins at 2, and `dozy` acts on even ones. A tick pays 1."""

    possible_agents = ("early", "late", "dozy")

    def observation_space(self, agent):
        return Box(0, 10, (1,))

    def action_space(self, agent):
        return Discrete(100)

    def reset(self, seed=None, options=None):
        self.tick = 0
        self.agents = ["early", "dozy"]
        return self._observations(self.agents), {}

    def step(self, actions):
        assert actions == dict.fromkeys(set(self._observations(self.agents)), self.tick + 10)
        self.tick += 1
        present = self.agents + ["late"] * (self.tick == 2)
        terminated = {agent: (agent, self.tick) == ("early", 2) for agent in present}
        truncated = dict.fromkeys(present, self.tick == 4)
        self.agents = [agent for agent in present if not terminated[agent] and not truncated[agent]]
        return self._observations(present), dict.fromkeys(present, 1.0), terminated, truncated, {}

    def _observations(self, agents):
        return {agent: [self.tick] for agent in agents if agent != "dozy" or self.tick % 2 == 0}


def test_agents_join_pause_and_die_in_their_own_slots():
    env = rv.make_env(Relay)
    replay = rv.Replay(env.spec, capacity=60)
    collector = rv.Collector(env, Announcer(), replay)
    for _ in range(5):
        collector.tick()
    batch = replay.everything()
    rows = torch.column_stack([batch.obs, batch.action, batch.reward, batch.next_obs, batch.cont]).tolist()
    early = [[0, 10, 1, 1, 1], [1, 11, 1, 2, 0]]
    late = [[2, 12, 1, 3, 1], [3, 13, 1, 4, 1]]
    dozy = [[0, 10, 2, 2, 1], [2, 12, 2, 4, 1]]
    assert rows == early + late + dozy
    assert collector.tick().first.tolist() == [True, False, True]


def test_each_player_is_ready_on_its_turn_and_both_see_the_end():
    env = rv.make_env(TIC_TAC_TOE)
    steps = [env.reset(0)]
    steps += [env.step(torch.tensor([square, square])) for square in (0, 3, 1, 4, 2)]
    assert [step.ready.tolist() for step in steps] == [
        *[[True, False], [False, True]] * 2,
        [True, False],
        [True, True],
    ]
    assert (steps[0].first[0], steps[1].first[1], steps[2].first[0]) == (True, True, False)
    assert steps[2].info["action_mask"][0].tolist() == [0, 1, 1, 0, 1, 1, 1, 1, 1]
    end = steps[-1]
    assert (end.reward.tolist(), end.last.tolist(), end.cont.tolist()) == ([1, -1], [True, True], [0, 0])


@eager_and_compiled
def test_a_resume_in_mid_game_is_exact(capture, tmp_path):
    train(tmp_path / "whole", "dqn", TIC_TAC_TOE, num_envs=4, capture=capture)
    train(tmp_path / "cut", "dqn", TIC_TAC_TOE, num_envs=4, capture=capture, callbacks=[stop_at(50)])
    rv.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def wins_after_self_play(out, seed):
    policy = rv.train("ppo", TIC_TAC_TOE, steps=20_000, eval_episodes=0, out=out, seed=seed).policy
    game = pettingzoo.make("aec", "classic/tictactoe-v3")
    generator = np.random.default_rng(0)
    wins = 0
    for number in range(200):
        game.reset()
        learner = game.possible_agents[number % 2]
        for player in game.agent_iter():
            obs, reward, over, _, _ = game.last()
            if over:
                wins += player == learner and reward > 0
                game.step(None)
            elif player == learner:
                game.step(policy.predict(obs, action_mask=obs["action_mask"]))
            else:
                game.step(generator.choice(np.flatnonzero(obs["action_mask"])))
    return wins


@pytest.mark.long
def test_ppo_learns_tic_tac_toe_by_self_play(tmp_path):
    """A random player, taking each side in turn, wins 88 of 200. About one seed in five stays near 130."""
    assert np.median([wins_after_self_play(tmp_path / str(seed), seed) for seed in range(3)]) >= 140


@pytest.mark.parametrize("dropped", [0, 3], ids=["observation", "truncation"])
def test_an_agent_that_leaves_without_an_ending_is_named(dropped):
    class Careless(Relay):
        def step(self, actions):
            result = super().step(actions)
            if self.tick == 4:
                del result[dropped]["late"]
            return result

    collector = rv.Collector(rv.make_env(Careless), Announcer())
    with pytest.raises(rv.ReverieError, match="'late' left the env without an ending"):
        for _ in range(5):
            collector.tick()


def test_an_env_ends_with_its_agents_even_if_it_still_lists_them():
    class Untidy(Relay):
        def step(self, actions):
            result = super().step(actions)
            self.agents = self.agents or ["late", "dozy"]
            return result

    collector = rv.Collector(rv.make_env(Untidy), Announcer())
    for _ in range(10):
        collector.tick()
    assert collector.status.episodes == 6


class Unequal(Relay):
    def action_space(self, agent):
        return Discrete(3 if agent == "late" else 2)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Relay, {"num_envs": 4}, "multiple of 3"),
        (Relay, {"max_episode_steps": 4}, "Limit it inside"),
        (Relay(), {"num_envs": 6}, "needs copies"),
        ("pettingzoo/classic/tictactoe", {}, "Did you mean 'pettingzoo/classic/tictactoe-v3'"),
    ],
)
def test_what_cannot_work_is_refused_by_name(env, options, message):
    with pytest.raises(rv.ReverieError, match=message):
        rv.make_env(env, **options)


def test_one_policy_is_refused_for_unequal_spaces(tmp_path):
    with pytest.raises(
        rv.ReverieError, match=r"early has the action space Discrete\(2\) and late has Discrete\(3\)"
    ):
        rv.train("ppo", Unequal, out=tmp_path)
    env = rv.make_env(Unequal)
    with pytest.raises(rv.ReverieError, match="unequal spaces, use train"):
        rv.Experiment(env, rv.make_agent("ppo", env.spec), out=tmp_path)


def test_a_turn_based_env_passes_the_check():
    report = rv.check_env(TIC_TAC_TOE, steps=100)
    assert (report.errors, report.warnings) == ([], [])

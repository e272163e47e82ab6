"""Playing against an opponent, and what is then scored."""

import random
import re
import shutil
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from PIL import Image

import reverie as rv
from benchmarks.game_tasks import Plates, perfect_tic_tac_toe, two_moves_deep
from reverie.agents import ONLINE
from reverie.api import training_task
from reverie.cli.main import main
from reverie.core import masks
from reverie.experiment.recipe import choose_agent
from reverie.nets.encoders import Board
from reverie.nets.function_policy import FunctionPolicy
from reverie.nets.random_policy import RandomPolicy
from tests.agents.test_suite import QUICK
from tests.experiment.helpers import assert_same_run, settings, stop_at
from tests.games.tasks import SMALL, TIC_TAC_TOE, Crew, Nim, Opposites, Pushing, Seats, perfect_nim, takes_one
from tests.quick import long, long_except

NIM = rv.Spec(observation_space=Discrete(12), action_space=Discrete(3, start=1))
BRIEF = SMALL | {"steps": 64, "capture": False}


def playing(function):
    policy = FunctionPolicy(function, NIM, "the test")
    return type("Plain", (), {"initial": policy.initial, "act": policy.act})()


def results(score):
    return score.wins, score.draws, score.losses


def test_the_learner_gets_only_its_own_moves_and_a_loss_falls_on_its_last():
    with closing(rv.make_env(partial(Nim, 5), opponent=perfect_nim)) as env:
        replay = rv.Replay(env.spec, capacity=50)
        collector = rv.Collector(env, playing(takes_one), replay)
        while collector.status.episodes < 2:
            collector.tick()
    batch = replay.everything()
    rows = torch.column_stack([batch.obs, batch.reward, batch.cont, batch.next_obs]).tolist()
    # It begins at 5, and the other is lost at 4 but is let off. Then the other begins, and leaves it 4.
    assert rows == [[5, 0, 1, 3], [3, -1, 0, 0], [4, -1, 0, 0]]


@pytest.mark.parametrize("for_losing", [-1.0, 0.0])
@pytest.mark.parametrize("options", [{}, {"num_envs": 3}, long({"num_envs": 2, "workers": 2})])
def test_seats_alternate_and_the_higher_return_wins(for_losing, options):
    env = partial(Nim, for_losing=for_losing)
    score = rv.evaluate(playing(perfect_nim), env, opponent=perfect_nim, episodes=12, **options)
    assert results(score) == (6, 0, 6)
    assert score.mean == (1 + for_losing) / 2


@pytest.mark.parametrize("options", [{}, long({"num_envs": 2, "workers": 2})])
def test_a_game_that_is_over_before_a_players_first_turn_counts(options):
    env = partial(Nim, 3)
    score = rv.evaluate(playing(perfect_nim), env, opponent=perfect_nim, episodes=12, **options)
    assert (results(score), score.mean, sum(score.lengths)) == ((6, 0, 6), 0, 6)
    assert rv.evaluate(playing(takes_one), env, episodes=2).opponent == "random"


def test_an_empty_seat_wins_nothing():
    score = rv.evaluate(playing(takes_one), Seats, opponent=lambda _: 2, episodes=6)
    assert results(score) == (6, 0, 0)


def test_a_run_keeps_its_own_copy_of_an_opponents_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rv.train("ppo", Nim, out="rival", **BRIEF)
    options = BRIEF | {"opponent": "rival", "steps": 200}
    rv.train("ppo", Nim, out="whole", **options)
    rv.train("ppo", Nim, out="cut", callbacks=[stop_at(64)], **options)
    shutil.rmtree("rival")
    run = rv.resume("cut", quiet=True)
    assert_same_run("whole", "cut")
    assert settings("cut")["opponent"] == settings("cut")["eval_opponent"] == "rival"
    assert training_task(run.policy, {"env": Nim})[1]["opponent"].startswith(str(tmp_path / "cut"))
    rv.push("cut", "entry", video=False)
    assert re.search(
        r"Against rival it had \d+ wins, 0 draws", (tmp_path / "entry" / "README.md").read_text()
    )
    with pytest.warns(rv.ReverieWarning, match="rival, which only its run holds"):
        assert training_task(rv.load("entry"), {"env": Nim})[1]["opponent"] == "random"


def test_scores_against_different_opponents_are_never_compared(tmp_path):
    env, out = {"env": "tests.games.tasks:Nim", "env_kwargs": {"heap": 11}}, tmp_path / "run"
    first = rv.train("ppo", opponent=takes_one, out=out, **env, **BRIEF)
    with pytest.warns(rv.ReverieWarning, match="kept as best-until-"):
        later = rv.resume(out, steps=128, eval_opponent=perfect_nim, quiet=True)
    assert later.summary["best_return"] == later.summary["eval_return"] < first.summary["best_return"]
    assert len(list(out.glob("best*"))) == 2
    with pytest.raises(rv.ReverieError, match="only against one opponent"):
        rv.run_sweep("ppo", env["env"], vary={"opponent": ["random", "league"]}, out=tmp_path / "sweep")


def test_a_stored_config_with_another_opponent_is_scored_against_what_suits_that(tmp_path):
    rv.train("ppo", "tests.games.tasks:Nim", opponent=takes_one, out=tmp_path / "a", **BRIEF)
    rv.train(config=tmp_path / "a" / "config.toml", opponent="league", out=tmp_path / "b", quiet=True)
    assert settings(tmp_path / "b")["eval_opponent"] == "random"
    with pytest.warns(rv.ReverieWarning, match="no copy in which to play random"):
        rv.train("ppo", Nim(), opponent="league", out=tmp_path / "c", **BRIEF)


def test_the_reference_players_score_as_theory_says():
    spec = rv.make_env(TIC_TAC_TOE).spec
    score = rv.evaluate(RandomPolicy(spec), TIC_TAC_TOE, opponent="random", episodes=600)
    # Of games between random players, 12.7% are drawn.
    assert score.draws / 600 == pytest.approx(0.127, abs=0.04)
    assert rv.match([perfect_tic_tac_toe] * 2, TIC_TAC_TOE, games=10).draws[0][1] == 10
    board = np.zeros((6, 7, 2), np.int8)
    board[3:, 0, 1] = 1
    assert {two_moves_deep({"observation": board}) for _ in range(9)} == {0}
    board[5, 4:, 0] = 1
    assert {two_moves_deep({"observation": board}) for _ in range(9)} == {3}


def test_a_zero_sum_game_is_scored_against_random_play_by_default(tmp_path):
    run = rv.train("ppo", Nim, out=tmp_path, eval_every=32, **BRIEF)
    summary = run.summary
    assert summary["eval_wins"] + summary["eval_losses"] == 20
    assert summary["eval_return"] == pytest.approx((summary["eval_wins"] - summary["eval_losses"]) / 20)
    assert summary["best_return"] >= summary["eval_return"]
    assert settings(tmp_path)["eval_opponent"] == "random"
    assert rv.evaluate(run, Nim).wins is not None
    assert results(rv.evaluate(run, Nim, opponent="none")) == (None, None, None)


@pytest.mark.parametrize("env", [Plates, Opposites, partial(Nim, for_losing=0.0)])
def test_other_envs_are_scored_as_they_are(env):
    assert rv.evaluate(RandomPolicy(rv.make_env(env).spec), env, episodes=4).wins is None


def test_a_saved_opponent_plays_as_its_player_does_with_its_frames_actions_id_and_memory(tmp_path):
    shown = {"frame_stack": 2, "action_history": 2, "agent_ids": True, "memory": "gru", "sequence_length": 4}
    run = rv.train("ppo", Nim, out=tmp_path, num_envs=2, eval_episodes=0, **shown, **BRIEF)
    for weight in run.policy.agent.network.parameters():
        weight.data.normal_(0, 1)
    env = rv.make_env(partial(Nim, 11), opponent=run.policy)
    env.matchmaker.opponents[0].explore = False
    collector, heaps = rv.Collector(env, playing(takes_one)), []
    while collector.status.episodes < 4:
        if (step := collector.tick()).ready and not step.last:
            heaps.append(int(step.obs))
    expected = []
    for name in ["second", "first"] * 2:
        player, heap, is_its_turn = run.policy.player(agent=name), 11, name == "first"
        while heap:
            expected += [] if is_its_turn else [heap]
            heap -= player.predict(heap, action_mask=np.arange(1, 4) <= heap) if is_its_turn else 1
            is_its_turn = not is_its_turn
    assert heaps == expected


def at_random(heap, action_mask):
    return random.choice(np.flatnonzero(action_mask)) + 1


def test_a_function_with_random_numbers_resumes_exactly_and_its_name_is_not_imported_by_loading(tmp_path):
    options = SMALL | {"steps": 300, "opponent": at_random, "num_envs": 3, "eval_every": 100}
    rv.train("ppo", Nim, out=tmp_path / "whole", **options)
    rv.train("ppo", Nim, out=tmp_path / "cut", callbacks=[stop_at(100)], **options)
    rv.resume(tmp_path / "cut", quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    with pytest.raises(rv.ReverieError, match=r"opponent is '.*:at_random', which loading never imports"):
        training_task(rv.load(tmp_path / "cut"), {"env": Nim})


@pytest.mark.parametrize("agent", long_except(["dqn"], ONLINE))
def test_every_agent_plays_in_a_league(agent, tmp_path):
    is_discrete = choose_agent(agent).source.can_use(Discrete(2))
    env = Nim if is_discrete and agent != "ilqr" else Pushing
    options = {"preset": "none", "steps": 300, "eval_episodes": 4, "quiet": True} | QUICK[agent]
    run = rv.train(agent, env, opponent="league", out=tmp_path, **options)
    assert run.summary["updates"] or agent in ("mpc", "pets", "ilqr")
    assert sum(run.summary[f"eval_{name}"] for name in ("wins", "draws", "losses")) == 4


def test_a_mask_allows_an_action_only_if_it_allows_each_choice():
    space = Dict(a=MultiDiscrete([2, 3], start=[1, -1]), b=Box(0, 1), c=MultiBinary(1))
    mask = torch.tensor([[1, 0, 0, 1, 1, 1, 0]] * 4)
    action = {"a": torch.tensor([[1, 0], [2, 0], [1, -1], [1, 1]]), "c": torch.tensor([[0], [0], [0], [1]])}
    assert masks.allows(space, mask, action).tolist() == [True, False, False, False]


def raises(heap):
    return {}["no move"]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Nim, {"opponent": raises}, r"opponent .*raises failed: raises raised KeyError: 'no move' \(.*line"),
        (
            partial(Nim, 2),
            {"opponent": lambda _: 3},
            r"opponent .*illegal move 3. The action mask was \[1, \d, 0\]",
        ),
        (Nim, {"opponent": lambda _: 7}, r"opponent .* gave the action 7, which is not in Discrete"),
        (Nim, {"opponent": lambda _: None}, r"opponent .* gave None. The action does not fit"),
        (Pushing, {"opponent": lambda _: [np.nan]}, r"opponent .* chose \[nan\]"),
        (
            Nim,
            {"opponent": "hub://cartpole"},
            r"opponent hub://cartpole cannot play here. .*observation space",
        ),
        (
            Nim,
            {"opponent": "randm"},
            r"opponent .*randm cannot be loaded. There is no run.* Did you mean random",
        ),
        (Nim, {"opponent": 3}, "opponent must be random, a run"),
        (Nim, {"eval_opponent": "league"}, "eval_opponent must stay the same"),
        ("CartPole-v1", {"opponent": "random"}, "opponent needs several players"),
        ("CartPole-v1", {"eval_opponent": "random"}, "opponent needs several players"),
        (Crew, {"opponent": "random"}, "need equal spaces"),
        (
            Nim,
            {"opponent": "random", "policies": "separate"},
            "opponent needs one policy that all agents share",
        ),
    ],
)
def test_bad_input_is_named(env, options, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        rv.train("ppo", env, out=tmp_path, **BRIEF | options)


def test_the_command_scores_a_run_against_a_function_and_films_the_game(tmp_path, capsys):
    env, opponent = "tests.games.tasks:Nim", "tests.games.tasks:perfect_nim"
    rv.train("ppo", env, env_kwargs={"heap": 8}, out=tmp_path / "run", opponent=opponent, **BRIEF)
    assert (
        main(["eval", str(tmp_path / "run"), "--episodes", "1", "--video", str(tmp_path / "game.gif")]) == 0
    )
    printed = capsys.readouterr().out
    assert f"Importing {env} and {opponent}" in printed
    assert f"over 1 episodes against {opponent}: 0 won, 0 drawn, 1 lost" in printed
    # The start, and then two moves each.
    assert Image.open(tmp_path / "game.gif").n_frames == 5


@pytest.mark.parametrize("shape", [(6, 7, 2), (2, 6, 7)])
def test_the_board_encoder_sees_a_pattern_alike_wherever_it_lies(shape):
    encoder = Board(Dict(board=Box(0, 1, shape), turn=Box(0, 1, (1,))), channels=(4,))
    boards = torch.zeros(2, 6, 7, 2)
    boards[0, 1, 1, 0] = boards[1, 3, 4, 0] = 1
    boards = boards if shape[0] == 6 else boards.permute(0, 3, 1, 2)
    features = encoder({"board": boards, "turn": torch.ones(2, 1)})
    assert features[:, 0].tolist() == [1, 1]
    here, there = features[:, 1:].view(2, 6, 7, 4)
    assert here.any()
    torch.testing.assert_close(here.roll((2, 3), (0, 1)), there)

"""The league, its ratings, and matches."""

import csv
import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import optimize

import reverie as rv
from benchmarks import games
from benchmarks.game_tasks import perfect_tic_tac_toe
from reverie.analysis.match import rate
from reverie.cli.main import main
from reverie.core.ratings import ratings
from reverie.experiment.league import League, Snapshot
from reverie.experiment.run_config import RunConfig
from tests.experiment.helpers import assert_same_run, rows, stop_at, weights
from tests.games.tasks import SMALL, TIC_TAC_TOE, Lottery, Nim, perfect_nim, takes_one


def test_ratings_by_a_worked_example_and_by_scipys_maximum_likelihood():
    assert ratings(np.array([[0.0, 10], [1, 0]])) == pytest.approx([200, -200])
    scores = np.random.default_rng(0).integers(1, 400, (6, 6)) ** 2 * (1 - np.eye(6))

    def surprise(points):
        return (scores * np.log1p(10 ** ((points - points[:, None]) / 400))).sum()

    likeliest = optimize.minimize(surprise, np.zeros(6), method="Powell", options={"ftol": 1e-14}).x
    assert ratings(scores) == pytest.approx(likeliest - likeliest.mean(), abs=0.01)


def test_intervals_cover_the_true_ratings():
    true, generator, covered = np.array([150.0, 0.0, -150.0]), np.random.default_rng(0), []
    chances = 1 / (1 + 10 ** ((true - true[:, None]) / 400))
    for seed in range(60):
        won = np.triu(generator.binomial(60, chances), 1)
        _, intervals = rate(won + np.triu(60 - won, 1).T, np.zeros((3, 3), int), seed)
        covered += list((intervals[:, 0] < true) & (true < intervals[:, 1]))
    assert 0.9 <= np.mean(covered) <= 0.99


def league_of(**options):
    spec = rv.make_env(Nim).spec
    status = rv.Status()
    learner = rv.make_agent("ppo", spec, hidden=[4], capture=False)
    return League(learner, spec, RunConfig(league_every=10, **options), status), status


def test_those_that_it_loses_to_are_met_more_often():
    league, _ = league_of(league_self_play=0.25)
    league.draw(set())
    held = league.pool[0].weights
    league.pool = [Snapshot(steps, held, games=99, score=score) for steps, score in enumerate([9.5, 69.5])]
    met = [league.holds[league.draw(set())] for _ in range(1200)]
    shares = [met.count(each) / 1200 for each in (-1, 0, 1)]
    assert shares == pytest.approx([0.25, 0.75 * 0.82 / 0.92, 0.75 * 0.1 / 0.92], abs=0.05)


def test_an_opponent_stays_as_it_is_while_a_game_needs_it():
    league, _ = league_of()
    league.draw(set())
    rounds = league.rounds
    assert {league.draw({0, 1, 2, 3}) for _ in range(9)} == {0}
    assert league.rounds == rounds
    assert league.draw({0, 1, 3}) == 2


def test_the_pool_is_bounded_and_spread_and_its_ratings_find_the_true_strengths():
    league, status = league_of(league_size=6, league_self_play=0)
    generator = np.random.default_rng(0)
    for status.steps in range(0, 200, 10):
        league.draw(set())
        for snapshot in league.pool:
            # A snapshot's rating is three times its steps, and the learner is half a period further on.
            chance = 1 / (1 + 10 ** (3 * (snapshot.steps - status.steps - 5) / 400))
            league.holds[0] = snapshot.steps
            for has_won in generator.random(300) < chance:
                league.note(0, 1 if has_won else -1)
    steps = [snapshot.steps for snapshot in league.pool]
    assert (len(steps), steps[0], steps[-1]) == (6, 0, 190)
    assert np.diff(steps).max() <= 60
    assert league.ratings() == pytest.approx({each: 3 * each for each in steps}, abs=45)


def test_a_league_resumes_exactly_and_leaves_rated_policy_files(tmp_path):
    options = SMALL | {
        "steps": 500,
        "opponent": "league",
        "num_envs": 3,
        "league_size": 4,
        "league_every": 50,
    }
    rv.train("ppo", Nim, out=tmp_path / "whole", **options)
    rv.train("ppo", Nim, out=tmp_path / "cut", callbacks=[stop_at(250)], **options)
    rv.resume(tmp_path / "cut", quiet=True)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    whole, cut = (sorted((tmp_path / name / "league").iterdir()) for name in ("whole", "cut"))
    assert whole[0].read_text() == cut[0].read_text()
    for one, other in zip(whole[1:], cut[1:], strict=True):
        torch.testing.assert_close(
            weights(one.parent, one.name), weights(other.parent, one.name), rtol=0, atol=0
        )
    listed = list(csv.DictReader((tmp_path / "cut" / "league" / "ratings.csv").read_text().splitlines()))
    assert {row["file"] for row in listed} | {"ratings.csv"} == {file.name for file in cut}
    assert (len(listed), listed[0]["rating"]) == (4, "0")
    easy = tmp_path / "cut" / "league" / listed[0]["file"]
    assert rv.export(easy, tmp_path / "easy.json").inputs == ["obs", "action_mask"]


def test_the_pool_outlives_an_error(tmp_path):
    def fail(event):
        if event.status.steps >= 200:
            raise RuntimeError("The power went")

    options = SMALL | {"steps": 300, "opponent": "league", "league_every": 50, "capture": False}
    with pytest.raises(RuntimeError, match="power"):
        rv.train("ppo", Nim, out=tmp_path, callbacks=[fail], **options)
    before = {file.name for file in (tmp_path / "league").iterdir()}
    rv.resume(tmp_path, quiet=True)
    assert len(before) > 4
    assert before < {file.name for file in (tmp_path / "league").iterdir()}


def test_a_league_learns_nim_and_a_match_ranks_it(tmp_path, capsys):
    env, out = "tests.games.tasks:Nim", tmp_path / "run"
    options = {"steps": 8000, "rollout_steps": 256, "batch_size": 64, "hidden": [32], "lr": "linear:1e-2:0"}
    run = rv.train("ppo", env, opponent="league", out=out, quiet=True, **options)
    score = rv.evaluate(run, env, opponent=perfect_nim, episodes=20)
    assert (score.wins, score.losses) == (10, 10)
    assert rows(out)[-1]["rating"] > 100
    words = ["random", str(out), "tests.games.tasks:perfect_nim", "--env", env, "--games", "60"]
    assert main(["match", *words, "--json", "--video", str(tmp_path / "final.gif")]) == 0
    played = rv.Match(**json.loads(capsys.readouterr().out))
    assert played.players[2] == "random"
    assert played.intervals[2][1] < min(played.intervals[0][0], played.intervals[1][0])
    assert (np.add(played.wins, np.transpose(played.wins)) + played.draws == 60 * (1 - np.eye(3))).all()
    assert Image.open(tmp_path / "final.gif").n_frames > 2


def test_with_three_seats_the_order_of_the_players_does_not_matter():
    played = rv.match(["random", "random"], Lottery, games=400)
    assert played.wins[0][1] + played.wins[1][0] == 400
    # Three standard deviations. The one with two seats throughout would win 267.
    assert played.wins[0][1] < 230


def test_a_matchs_table():
    played = rv.match([takes_one, perfect_nim], Nim, games=10, env_kwargs={"heap": 7})
    points = round(200 * math.log10(10.5 / 0.5))
    assert played.ratings == pytest.approx([points, -points], abs=0.5)
    head, first, second = (line.split() for line in str(played).splitlines()[:3])
    assert head[:2] == ["Player", "Rating"]
    assert [first[index] for index in (0, 1, 2, -1)] == [
        "1",
        "tests.games.tasks:perfect_nim",
        f"{points}",
        "10-0-0",
    ]
    assert second[-1] == "0-0-10"


@pytest.mark.parametrize(
    ("players", "env", "message"),
    [
        (["random"], Nim, "2 to 32 players, not 1"),
        (["random", "league"], Nim, "A player is random, a run"),
        (["random", "random"], None, "Name it as env"),
        (["random", "random"], "CartPole-v1", "A match needs several players"),
        (["random", "hub://cartpole"], Nim, "The player hub://cartpole cannot play here"),
        ([lambda _: 1 / 0, "random"], Nim, "The player .*lambda.* raised ZeroDivisionError"),
    ],
)
def test_a_match_names_bad_input(players, env, message):
    with pytest.raises(rv.ReverieError, match=message):
        rv.match(players, env)


@pytest.mark.long
def test_the_defaults_hold_perfect_tic_tac_toe_to_a_draw(tmp_path):
    run = rv.train("ppo", TIC_TAC_TOE, opponent="league", out=tmp_path)
    assert rv.evaluate(run, opponent=perfect_tic_tac_toe, episodes=200).losses <= 2
    assert rv.evaluate(run, episodes=400).wins >= 0.85 * 400


@pytest.mark.long
def test_in_rock_paper_scissors_the_leagues_average_policy_is_uniform(tmp_path):
    run = rv.train("ppo", games.RPS, opponent="league", out=tmp_path)
    assert games.distance_from_uniform(run) <= 0.05

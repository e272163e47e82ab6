"""Agents that know who they are, separate policies, and a central critic."""

import re
from contextlib import closing

import numpy as np
import pytest
import torch

import reverie as rv
from benchmarks.game_tasks import Plates
from reverie.agents import ONLINE
from reverie.cli.main import main
from reverie.doctor.examination import examine
from reverie.envs.teams import roles_in
from reverie.experiment.recipe import choose_agent
from tests.agents.test_suite import QUICK
from tests.experiment.helpers import rows, settings, stop_at
from tests.games.tasks import SMALL, Agreeing, Crew, Nim, Opposites, Pushing, WithState
from tests.quick import long, long_except

BRIEF = SMALL | {"steps": 100, "capture": False, "eval_episodes": 2}
LEARNING = {"rollout_steps": 256, "batch_size": 64, "hidden": [16], "lr": "linear:1e-2:0", "quiet": True}
ORIGIN = np.zeros(1, np.float32)


@pytest.mark.parametrize("options", [{"agent_ids": True}, {"policies": "separate"}])
def test_two_heroes_find_their_own_plates(options, tmp_path):
    run = rv.train("ppo", Plates, steps=10_000, out=tmp_path, **LEARNING, **options)
    assert run.summary["eval_return"] == 9
    policy = rv.load(tmp_path)
    moves = [policy.predict(ORIGIN, agent=name) for name in ("hero_0", "hero_1")]
    assert sorted(moves) == [-1, 1]
    assert [policy.player(agent=name).predict(ORIGIN) for name in ("hero_0", "hero_1")] == moves
    with pytest.raises(rv.ReverieError, match="Name one as agent: hero_0, hero_1"):
        policy.predict(ORIGIN)
    with pytest.raises(rv.ReverieError, match=r"Unknown agent.*hero0.*hero_0"):
        policy.predict(ORIGIN, agent="hero0")


def test_roles_with_unequal_spaces_each_learn_their_own_task(tmp_path):
    run = rv.train("ppo", Crew, policies="roles", steps=9000, num_envs=12, out=tmp_path, **LEARNING)
    assert list(run.policy.agent.members) == ["pilot", "gunner"]
    assert rv.evaluate(tmp_path, Crew, episodes=60).mean > 2.8
    policy = rv.load(tmp_path)
    assert policy.predict(np.array([0.5]), agent="pilot") == pytest.approx([0.5], abs=0.2)
    assert [policy.predict(lamp, agent="gunner_1", action_mask=[0, 1, 1, 1]) for lamp in (1, 2, 3)] == [
        1,
        2,
        3,
    ]
    assert {"pilot/return", "gunner/return", "pilot/entropy"} <= {
        name for row in rows(tmp_path) for name in row
    }
    # It suits a choice, and not a Box, so the members differ in it.
    assert settings(tmp_path)["entropy_bonus"] == "none"


def test_a_role_is_a_name_without_its_number():
    names = ("adversary_0", "adversary_1", "agent 10", "player2", "1", "10")
    assert list(roles_in(names, by_name=True)) == ["adversary", "agent", "player", "1", "10"]


def assert_resumes_exactly(folder, agent, env, options):
    whole = rv.train(agent, env, out=folder / "whole", **options)
    rv.train(agent, env, out=folder / "cut", callbacks=[stop_at(options["steps"] * 2 // 3)], **options)
    resumed = rv.resume(folder / "cut", quiet=True)
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(rv.load(whole.path).state_dict(), whole.policy.state_dict(), rtol=0, atol=0)
    assert rows(folder / "cut") == rows(folder / "whole")
    return whole


@pytest.mark.parametrize("agent", long_except(["dqn"], ONLINE))
def test_separate_policies_of_every_agent_resume_exactly(agent, tmp_path):
    env = (
        Nim
        if choose_agent(agent).source.can_use(Nim().action_space("first")) and agent != "ilqr"
        else Pushing
    )
    options = {"policies": "separate", "steps": 750, "eval_episodes": 2, "quiet": True} | QUICK[agent]
    assert assert_resumes_exactly(tmp_path, agent, env, options).summary["steps"] >= 750


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (
            Crew,
            {"policies": "roles", "agent_ids": True, "frame_stack": 2, "action_history": 1, "capture": False},
        ),
        long(
            Crew, {"policies": "separate", "memory": "gru", "sequence_length": 4, "workers": 2, "num_envs": 6}
        ),
        long(WithState, {"agent_ids": True, "frame_stack": 2, "workers": 2}),
        long(Nim, {"opponent": "league", "agent_ids": True, "memory": "gru", "sequence_length": 4}),
    ],
)
def test_a_central_critic_resumes_exactly_among_other_options(env, options, tmp_path):
    run = assert_resumes_exactly(tmp_path, "ppo", env, SMALL | options | {"steps": 450, "critic": "central"})
    assert len(rv.evaluate(run.path, env, episodes=3).returns) == 3


def test_the_central_state_is_the_envs_own_or_else_all_observations():
    with closing(rv.make_env(WithState, central_state=True, num_envs=4)) as env:
        assert env.reset(0).obs["central_state"].tolist() == [[5]] * 4
        assert env.step(torch.zeros(4, dtype=torch.int64)).obs["central_state"].tolist() == [[6]] * 4
    with closing(rv.make_env(Opposites, central_state=True, agent_ids=True, num_envs=4)) as env:
        obs = env.reset(0).obs
    own = obs["observation"][:, 0].tolist()
    assert len(set(own)) == 4
    assert obs["agent_id"].tolist() == [0, 1, 0, 1]
    assert obs["central_state"]["0"][:, 0].tolist() == [own[0], own[0], own[2], own[2]]
    assert obs["central_state"]["1"][:, 0].tolist() == [own[1], own[1], own[3], own[3]]


def test_only_the_critic_reads_the_central_state(tmp_path):
    policy = rv.train("ppo", WithState, critic="central", out=tmp_path, **BRIEF).policy
    obs = {"observation": torch.zeros(2, 1), "central_state": torch.tensor([[5.0], [7.0]])}
    low, high = policy.agent.value(obs).tolist()
    assert low != high
    assert policy.predict(ORIGIN) in (0, 1)


@pytest.mark.parametrize("suffix", [".json", long(".pt2"), long(".onnx")])
@pytest.mark.parametrize(
    "options",
    [
        {"agent_ids": True, "critic": "central", "frame_stack": 2},
        long({"policies": "separate"}),
        long({"agent_ids": True}),
    ],
)
def test_an_export_takes_one_agents_own_observation(options, suffix, tmp_path, capsys):
    run = rv.train("ppo", Pushing, out=tmp_path / "run", **BRIEF, **options)
    for weight in run.policy.agent.parameters():
        weight.data.normal_(0, 0.3)
    seen = np.zeros((2, 1) if "frame_stack" in options else 1, np.float32)
    assert run.policy.predict(seen, agent="left") != run.policy.predict(seen, agent="right")
    # It checks the file against predict.
    assert rv.export(run, tmp_path / f"right{suffix}", agent="right").inputs == ["obs"]
    words = ["export", str(run.path), "--out", str(tmp_path / f"left{suffix}")]
    assert main(words) == 2
    assert "Name one as agent: left, right" in capsys.readouterr().err
    assert main([*words, "--agent", "left"]) == 0


def test_separate_policies_start_from_a_shared_one_or_from_their_own(tmp_path):
    frozen = BRIEF | {"lr": 0, "normalize_obs": False, "normalize_reward": False}
    shared = rv.train("ppo", Pushing, out=tmp_path / "shared", **frozen)
    team = rv.train(
        "ppo", Pushing, policies="separate", init_from=shared, seed=1, out=tmp_path / "team", **frozen
    )
    again = rv.train(
        "ppo", Pushing, policies="separate", init_from=team, seed=2, out=tmp_path / "again", **frozen
    )
    assert again.policy.predict(ORIGIN + 1, agent="right") == shared.policy.predict(ORIGIN + 1)
    with pytest.raises(rv.ReverieError, match="init_from has separate policies, for left, right"):
        rv.train("ppo", Pushing, init_from=team, out=tmp_path / "no", **frozen)


class Stateless(Opposites):
    def state(self):
        return ORIGIN


@pytest.mark.parametrize(
    ("agent", "env", "options", "message"),
    [
        (
            "ppo",
            Crew,
            {},
            "pilot has the observation space Box.* and gunner_0 has Discrete.*policies to separate",
        ),
        ("dqn", Crew, {"policies": "separate"}, "For pilot: DQN needs Discrete actions"),
        ("ppo", "CartPole-v1", {"policies": "separate"}, "policies needs several players"),
        ("ppo", "CartPole-v1", {"agent_ids": True}, "agent_ids needs several players"),
        ("ppo", "CartPole-v1", {"critic": "central"}, "A central critic needs several players"),
        ("dqn", Plates, {"critic": "central"}, "dqn has no critic apart from its policy"),
        ("ppo", Stateless, {"critic": "central"}, "has a state.. but no state_space"),
    ],
)
def test_bad_input_is_named(agent, env, options, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        rv.train(agent, env, out=tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("env", "options", "verdict", "words"),
    [
        (Plates, {}, "findings", "saw the very same"),
        (Opposites, {}, "findings", "with who it was only"),
        (Agreeing, {}, "passed", "paid alike"),
        (Plates, {"agent_ids": True}, "not_applicable", "have ids"),
        (Nim, {}, "not_applicable", "against each other"),
    ],
)
def test_the_doctor_notices_agents_that_cannot_be_told_apart(env, options, verdict, words, tmp_path):
    rv.train("ppo", env, out=tmp_path, **BRIEF | {"steps": 1500, "rollout_steps": 2000}, **options)
    examination = examine(tmp_path)
    examination.findings = {each.name: str(each) for each in examination.findings}
    said = getattr(examination, verdict)["indistinguishable-agents"]
    assert words in said
    assert ("--agent-ids" in said) == (verdict == "findings")


def test_the_doctor_examines_each_separate_policy(tmp_path):
    options = {"steps": 4000, "lr": 0.1, "clip": 1000, "epochs": 10, "rollout_steps": 128, "eval_episodes": 0}
    rv.train("ppo", Pushing, policies="separate", out=tmp_path, quiet=True, **options)
    examination = examine(tmp_path)
    assert re.match("For left: .* For right: ", examination.passed["badly-scaled-observations"])
    assert any(each.evidence.startswith(("For left:", "For right:")) for each in examination.findings)

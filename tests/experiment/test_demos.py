"""`demos` and `bc`."""

import json
import shutil
from functools import partial

import minari
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import reverie as rv
from reverie.core import tree
from reverie.nets.distributions import SquashedNormal
from reverie.testing import Match
from tests.agents.tasks import Gated, Strict, Walk, random_demos
from tests.agents.test_suite import MIXED
from tests.experiment.helpers import assert_same_run, rows, stop_at, tiny, train
from tests.quick import long, read_demos, train_briefly

LINE = partial(Match, Discrete(2))
# Two episodes: 0, 1, 2 ends in a terminal state, and 10, 11 at a time limit.
FLAT = {
    "observations": [[0], [1], [10]],
    "actions": [1, 0, 1],
    "rewards": [5, 6, 7],
    "next_observations": [[1], [2], [11]],
    "terminations": [False, True, False],
    "truncations": [False, False, True],
}
EPISODES = [
    {"observations": [0, 1, 2], "actions": [1, 0], "rewards": [5, 6], "terminations": [0, 1]},
    {"observations": [10, 11], "actions": [1], "rewards": [7], "terminations": [0]},
]
D4RL = {"terminations": "Terminals", "truncations": "timeouts", "next_observations": "next_obs"}
EXPECTED = [[0, 1, 5, 1, 1], [1, 0, 6, 0, 2], [10, 1, 7, 1, 11]]


def replay_of(demos, env=LINE, agent="dqn", **options):
    env = rv.make_env(env, **options)
    flow = rv.OffPolicy(env, rv.make_agent(agent, env.spec))
    flow.take_demos(read_demos(demos, env.spec, outcomes=True))
    return flow.storage.everything()


def table(held):
    columns = (held.obs, held.action, held.reward, held.cont, held.next_obs)
    return sorted(tree.flatten_rows(columns).tolist())


@pytest.mark.parametrize("num_envs", [1, 4])
@pytest.mark.parametrize(
    "demos",
    [FLAT, EPISODES, {D4RL.get(name, name): value for name, value in FLAT.items()}],
    ids=["flat", "episodes", "other names"],
)
def test_arrays_fill_the_replay(demos, num_envs):
    assert table(replay_of(demos, num_envs=num_envs)) == EXPECTED


def test_shuffled_rows_are_never_joined():
    shuffled = {name: [FLAT[name][row] for row in (0, 2, 1)] for name in FLAT if name != "truncations"}
    assert table(replay_of(shuffled)) == EXPECTED


def test_no_final_observation_is_invented():
    demos = {name: FLAT[name] for name in ("observations", "actions", "rewards")} | {"truncations": [0, 1, 0]}
    assert table(replay_of(demos)) == EXPECTED[:1]


def test_an_npz_file_and_a_dataset_of_minaris_own_making_give_the_same(tmp_path):
    np.savez(tmp_path / "demos.npz", **FLAT)
    env = LINE()
    storage = MinariStorage.new(tmp_path / "data", env.observation_space, env.action_space)
    for episode in EPISODES:
        arrays = episode | {"observations": np.float32(episode["observations"])[:, None]}
        storage.update_episodes([EpisodeBuffer(**arrays, truncations=[0] * len(episode["actions"]))])
    for source in (tmp_path / "demos.npz", tmp_path, tmp_path / "data"):
        assert table(replay_of(str(source))) == EXPECTED


def test_single_frames_are_stacked_in_small_blocks_too(monkeypatch):
    monkeypatch.setattr("reverie.storage.trajectories.NUMBERS_AT_ONCE", 20)
    held = replay_of(EPISODES, frame_stack=2)
    assert held.next_obs.squeeze(2).tolist() == [[0, 1], [1, 2], [10, 11]]


@pytest.mark.parametrize("capacity", [long(500), 50])
def test_a_runs_replay_serves_also_after_it_has_wrapped(capacity, tmp_path):
    env = rv.make_env(Walk, num_envs=2)
    agent = rv.make_agent(
        "dqn", env.spec, hidden=[4], capture=False, warmup_steps=90, **{"storage.capacity": capacity}
    )
    experiment = rv.Experiment(env, agent, steps=100, eval_episodes=0, out=tmp_path)
    experiment.run()
    assert table(replay_of(str(tmp_path), Walk)) == table(experiment.flow.storage.everything())


@pytest.mark.parametrize("agent", ["sac", "dyna", "mpc"])
def test_learning_begins_before_the_first_real_step(agent, tmp_path):
    env = partial(Match, Box(-1.0, 1.0, (1,)))
    seen = []

    def note(event):
        seen.append((event.status.steps, event.status.updates, event.agent.state_dict()))
        if event.status.updates:
            event.stop()

    run = train(tmp_path, agent, env, demos=random_demos(env()), callbacks=[note], capture=False)
    assert seen[-1][:2] == (0, 1 if agent == "mpc" else 12)
    assert agent == "sac" or run.policy.agent.world.is_fitted


@pytest.mark.long
def test_a_model_from_demos_controls_at_once(tmp_path):
    env = partial(Match, Box(-1.0, 1.0, (1,)))
    demos = random_demos(env(), episodes=100)
    run = rv.train("mpc", env, demos=demos, steps=20, horizon=1, eval_episodes=0, out=tmp_path)
    assert run.summary["train_return"] > 0.85


@pytest.mark.parametrize("agent", ["dqn", long("dyna")])
def test_a_resume_is_exact_and_needs_the_demos_no_more(agent, tmp_path):
    source = train(tmp_path / "source", record=True).path
    options = {"demos": source, "intrinsic": "e3b", "prioritized": True}
    train(tmp_path / "whole", agent, **options)
    train(tmp_path / "cut", agent, callbacks=[stop_at(50)], **options)
    shutil.rmtree(source)
    rv.resume(tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.long
def test_demos_are_relabelled_in_hindsight(tmp_path):
    run = train(
        tmp_path, "dqn", Walk, demos=random_demos(Walk()), storage="her", frame_stack=2, capture=False
    )
    assert run.summary["updates"] == 9 + 30


def expert_demos(space):
    cues = np.random.default_rng(0).uniform(-1, 1, (1000, *Match(space).observation_space.shape))
    if isinstance(space, Box):
        actions = 3 + 2 * 0.7 * cues
    elif isinstance(space, MultiBinary):
        actions = cues > 0
    else:
        actions = (
            np.floor((cues + 1) / 2 * (space.n if isinstance(space, Discrete) else space.nvec)) + space.start
        )
    return {"observations": cues, "actions": actions}


@pytest.mark.parametrize(
    "space",
    [Discrete(3, start=-1), Box(1.0, 5.0, (2,)), MultiDiscrete([2, 3], start=[1, -1]), MultiBinary(2)],
    ids=str,
)
@pytest.mark.matrix(every=4)
def test_bc_clones_an_expert(space, tmp_path):
    run = rv.train("bc", partial(Match, space), demos=expert_demos(space), steps=400, out=tmp_path)
    assert run.summary["eval_return"] > 0.95
    assert (run.summary["updates"], run.summary["episodes"]) == (400, 0)


@pytest.mark.parametrize("distribution", ["auto", "squashed-normal"])
def test_a_distribution_finds_the_way_back_from_an_action(distribution):
    spec = rv.make_env(Match(MIXED)).spec
    built = rv.make_agent("bc", spec, distribution=distribution).distribution
    sample = built.sample(torch.randn(50, built.inputs) / 4)
    sample[:, 0].clamp_(-1, 1)
    torch.testing.assert_close(built.sample_of(built.action(sample)), sample)
    assert isinstance(built.parts[0], SquashedNormal) == (distribution != "auto")


@pytest.mark.long
def test_bc_comes_within_a_tenth_of_a_recorded_pendulum_expert(tmp_path):
    expert = rv.train("sac", "Pendulum-v1", steps=8000, eval_episodes=0, out=tmp_path / "expert")
    rv.evaluate(expert, episodes=50, record=True)
    clone = rv.train("bc", "Pendulum-v1", demos=expert.path, out=tmp_path / "clone")
    original, cloned = (rv.evaluate(run, episodes=100, seed=1).mean for run in (expert, clone))
    assert original > -200
    assert cloned > 1.1 * original


@pytest.mark.long
def test_bc_resumes_exactly_and_obeys_masks(tmp_path):
    def env():
        return Strict(Gated(Discrete(3)))

    source = train(tmp_path / "source", env=env, record=True).path
    options = {"demos": source, "steps": 130, "log_every": 30, "eval_every": 60, "eval_episodes": 3}
    rv.train("bc", env, out=tmp_path / "whole", **options)
    rv.train("bc", env, out=tmp_path / "cut", callbacks=[stop_at(70)], **options)
    rv.resume(tmp_path / "cut", env=env)
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert rows(tmp_path / "whole")[0]["policy_loss"] < np.log(2) + 0.02


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({name: [] for name in FLAT}, "it is empty"),
        (
            {"observations": np.zeros((3, 2))},
            r"observations have the shape \(2,\), but the env's space is Box",
        ),
        ({"actions": [1, 2, 1]}, r"row 1 of its actions is 2, outside the env's space Discrete\(2\)"),
        ({"actions": [1, 0.5, 1]}, "0.5 cannot be held as int64"),
        ({"rewards": [1, np.nan, 1]}, "row 1 of its rewards holds nan"),
        ({"rewards": [1, 1]}, "3 actions, but 2 rewards"),
        ({"rewards": None}, "it has no rewards"),
        ({"next_observations": None}, "needs next_observations"),
        ({"obs": [0, 1, 10]}, "both observations and obs"),
        ({"terminations": None, "truncations": None, "dones": [0, 1, 1]}, "do not say how episodes ended"),
    ],
)
def test_bad_arrays_are_named(changes, message, tmp_path):
    demos = {name: value for name, value in (FLAT | changes).items() if value is not None}
    with pytest.raises(rv.ReverieError, match=f"Cannot take demos from the arrays: .*{message}"):
        train(tmp_path / "run", "dqn", LINE, demos=demos)
    assert not (tmp_path / "run").exists()


def test_bad_sources_are_named(tmp_path):
    run = train_briefly(tmp_path / "ppo").path
    rv.evaluate(run, episodes=2, record=tmp_path / "cartpole")
    env = LINE()
    (tmp_path / "hollow").mkdir()
    MinariStorage.new(tmp_path / "hollow" / "data", env.observation_space, env.action_space)
    (tmp_path / "text.npz").write_text("0,1")
    np.savez(tmp_path / "pickled.npz", observations=np.array([{}]))
    shutil.copytree(tmp_path / "hollow", tmp_path / "spaceless")
    (tmp_path / "spaceless" / "data" / "metadata.json").write_text(json.dumps({"env_spec": "{}"}))
    messages = {
        "ppo": "no recording and no replay",
        "cartpole": "its observation space is Box",
        "hollow": "it is empty",
        "text.npz": "must be a NumPy .npz",
        "pickled.npz": "its array .observations. holds Python objects",
        "spaceless": "does not state its spaces",
        "missing": "no such file",
    }
    for name, message in messages.items():
        with pytest.raises(rv.ReverieError, match=f"{name}: .*{message}"):
            train(tmp_path / "run", "dqn", LINE, demos=tmp_path / name)
    with pytest.raises(rv.ReverieError, match=r"its action space is Discrete\(2\)"):
        train(tmp_path / "run", "sac", "Pendulum-v1", demos=tmp_path / "cartpole")


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("ppo", tiny(demos=FLAT), "Clone them with bc"),
        (
            "dqn",
            tiny("dqn", demos=FLAT, **{"storage.capacity": 3}),
            "Raise storage.capacity from 3 to at least 5",
        ),
        ("bc", {}, "Name a dataset"),
        ("bc", {"demos": FLAT, "gamma": 0.5}, "gamma would do nothing"),
        ("bc", {"demos": FLAT, "record": True}, "nothing to record"),
    ],
)
def test_what_cannot_be_done_is_refused(agent, options, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        rv.train(agent, LINE, out=tmp_path, **options)


@pytest.mark.parametrize("replaced", ["terminations", "truncations"])
def test_dones_give_the_other_kind_of_ending(replaced):
    demos = {name: value for name, value in FLAT.items() if name != replaced} | {"dones": [0, 1, 1]}
    assert table(replay_of(demos)) == EXPECTED


def test_a_filtered_dataset_gives_only_its_own_episodes(tmp_path):
    score = rv.evaluate("hub://pendulum", episodes=3, max_episode_steps=5, record=tmp_path / "all")
    best = minari.MinariDataset(tmp_path / "all" / "data").filter_episodes(lambda episode: episode.id == 1)
    run = rv.train(
        "bc", "Pendulum-v1", demos=best, steps=1, capture=False, eval_episodes=0, out=tmp_path / "run"
    )
    assert sum(score.lengths) == 15
    assert "Took 5 steps in 1 episodes" in (run.path / "train.log").read_text()


def test_shuffled_stacks_are_refused():
    stacks = {"observations": [[[4], [5]], [[1], [2]]], "next_observations": [[[5], [6]], [[2], [3]]]}
    with pytest.raises(rv.ReverieError, match="must be in time order"):
        replay_of(stacks | {"actions": [0, 1], "rewards": [0, 0]}, frame_stack=2)


def test_an_action_that_broke_its_mask_counts_as_allowed():
    with pytest.warns(rv.ReverieWarning, match="1 actions of the demos break"):
        held = replay_of(EPISODES[0] | {"infos": {"action_mask": [[1, 0]] * 3}})
    assert held.action_mask.tolist() == [[True, True], [True, False]]


def test_a_full_replay_of_stacks_fits_one_of_its_own_size_and_no_other_space(tmp_path):
    options = {"frame_stack": 4, "storage.capacity": 50, "capture": False, "eval_episodes": 0}
    source = train(tmp_path / "source", "dqn", "FrozenLake-v1", **options)
    train(tmp_path / "again", "dqn", "FrozenLake-v1", demos=source, steps=4, **options)
    with pytest.raises(rv.ReverieError, match="its observation space is"):
        train(tmp_path / "larger", "dqn", "FrozenLake8x8-v1", demos=source, **options)

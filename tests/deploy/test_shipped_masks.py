"""What training obeyed, the shipped policy obeys."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo.classic import tictactoe_v3

import reverie as rv
from reverie.core import spaces
from reverie.deploy.reference import run_described
from tests.quick import long, train

FORMATS = Path(__file__).parents[1] / "formats"
BOARD = Box(-1, 1, (2,))
ONLY = np.eye(4, dtype=np.int8)


def policy_of(agent, mask, actions, frame_stack=1, settings=None, **options):
    observations = Dict(board=BOARD, action_mask=mask)
    if frame_stack > 1:
        observations = spaces.stacked(observations, frame_stack)
    spec = rv.Spec(observation_space=observations, action_space=actions, frame_stack=frame_stack)
    return rv.TrainedPolicy(rv.make_agent(agent, spec, **options), settings or {})


def exported(policy, path):
    """The default export, as a function of a batch of observations."""
    file = rv.export(policy, path)
    if path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(path)
        return lambda obs: session.run(None, {name: obs[name] for name in file.inputs})[0]
    if path.suffix == ".json":
        return lambda obs: run_described(json.loads(path.read_text()), obs, None, None)[0].ravel()
    module = torch.export.load(path).module()
    return lambda obs: module({name: torch.tensor(obs[name]) for name in file.inputs}).numpy()


def positions():
    """Of 20 random games, as one batch."""
    generator = np.random.default_rng(0)
    game = tictactoe_v3.env()
    seen = []
    for _ in range(20):
        game.reset()
        while not any(game.terminations.values()):
            seen.append(game.last()[0])
            game.step(generator.choice(np.flatnonzero(seen[-1]["action_mask"])))
    return {key: np.stack([obs[key] for obs in seen]) for key in seen[0]}


def illegal_moves(act):
    obs = positions()
    moves = act(obs)
    return int((obs["action_mask"][np.arange(len(moves)), moves] == 0).sum())


@pytest.mark.parametrize("way", ["predict", "player", long(".onnx"), long(".pt2"), ".json"])
def test_a_policy_of_the_first_release_makes_no_illegal_move(way, tmp_path):
    policy = rv.load(FORMATS / "products" / "v1" / "tictactoe.safetensors")
    ways = {"predict": policy.predict, "player": policy.player(deterministic=False).predict}
    assert illegal_moves(ways.get(way) or exported(policy, tmp_path / f"policy{way}")) == 0


@pytest.mark.parametrize("action_masks", [True, False])
def test_masks_are_obeyed_unless_training_ignored_them(action_masks, tmp_path):
    run = train(tmp_path, "dqn", tictactoe_v3.env, num_envs=2, steps=40, action_masks=action_masks)
    for policy in (run.policy, rv.load(run.path)):
        assert (illegal_moves(policy.predict) == 0) == action_masks


def test_the_newest_frame_of_a_stack_has_the_mask(tmp_path):
    policy = policy_of("dqn", MultiBinary(4), Discrete(4, start=2), frame_stack=3)
    player = policy.player()
    assert [player.predict({"board": [0, 0], "action_mask": mask}) for mask in ONLY] == [2, 3, 4, 5]
    stacks = {
        "board": np.zeros((4, 3, 2), np.float32),
        "action_mask": np.stack([1 - ONLY, 1 - ONLY, ONLY], 1),
    }
    for act in (policy.predict, exported(policy, tmp_path / "a.pt2"), exported(policy, tmp_path / "a.json")):
        assert act(stacks).tolist() == [2, 3, 4, 5]


def test_a_planner_obeys():
    policy = policy_of("mpc", Box(0, 1, (2, 2)), Discrete(4), horizon=2, capture=False)
    obs = {"board": np.zeros((4, 2)), "action_mask": ONLY.reshape(4, 2, 2)}
    assert policy.predict(obs).tolist() == [0, 1, 2, 3]


def test_a_nested_mask_is_read_as_training_reads_it():
    actions = Dict(z=Discrete(2), steer=BOARD, a=MultiDiscrete([2] * 11))
    policy = policy_of("ppo", Dict(z=MultiBinary(2), a=Tuple([MultiBinary(2)] * 11)), actions)
    wanted = [0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1]
    mask = {"z": [0, 1], "a": tuple(np.eye(2, dtype=np.int8)[wanted])}
    action = policy.predict({"board": [0, 0], "action_mask": mask})
    assert (action["z"], action["a"].tolist()) == (1, wanted)


def test_a_given_mask_goes_first_and_a_final_state_allows_anything():
    policy = policy_of("ppo", MultiBinary(4), Discrete(4))
    assert policy.predict({"board": [0, 0], "action_mask": ONLY[0]}, action_mask=ONLY[3]) == 3
    final = {"board": [0, 0], "action_mask": [0] * 4}
    assert policy.predict(final) == policy.predict(final, action_mask=[1] * 4)


def test_a_key_of_another_size_is_no_mask():
    policy = policy_of("ppo", MultiBinary(3), Discrete(4))
    obs = {"board": np.zeros((3, 2)), "action_mask": np.eye(3)}
    assert policy.predict(obs).tolist() == policy.predict(obs, action_mask=np.ones((3, 4))).tolist()


def test_a_policy_that_took_masks_from_elsewhere_asks_for_them(tmp_path):
    spec = rv.Spec(observation_space=BOARD, action_space=Discrete(4))
    agent = rv.make_agent("dqn", spec)
    agent.took_masks = True
    policy = rv.TrainedPolicy(agent, {})
    for actor in (policy, policy.player()):
        with pytest.raises(rv.ReverieError, match="Pass the mask as action_mask="):
            actor.predict([0, 0])
        assert actor.predict([0, 0], action_mask=ONLY[2]) == 2
        assert actor.predict([0, 0], action_mask=None) == actor.predict([0, 0], action_mask=[1] * 4)
    assert rv.export(policy, tmp_path / "a.pt2").inputs == ["obs", "action_mask"]
    assert rv.export(policy, tmp_path / "a.pt2", with_mask=False).inputs == ["obs"]
    assert json.loads(rv.export(policy, tmp_path / "a.json").path.read_text())["mask"] == "required"


def test_the_checkpoint_of_a_run_of_the_first_release_tells_of_its_masks(tmp_path):
    policy = rv.load(shutil.copytree(FORMATS / "v1" / "dyna-masks", tmp_path / "run"))
    with pytest.warns(rv.ReverieWarning, match="Pass the mask"):
        policy.predict([0.0])
    assert rv.export(policy, tmp_path / "a.pt2").inputs == ["obs", "action_mask"]
    assert rv.export(FORMATS / "v1" / "pqn", tmp_path / "a.pt2").inputs == ["obs"]

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space, iterate

import reverie as rv
from tests.experiment.own_parts import Spaces
from tests.quick import train

SPACES = {
    "box": Box(-2, 3, (2, 3)),
    "scalar": Box(-1, 1, ()),
    "float64": Box(-0.1, 0.1, (2,), np.float64),
    "discrete": Discrete(3, start=-1),
    "multi-discrete": MultiDiscrete([[2, 3], [4, 2]]),
    "multi-binary": MultiBinary((2, 3)),
    "dict": Dict([("b", Discrete(19, start=2)), ("a", Box(0, 10, (2,)))]),
    "tuple": Tuple([MultiBinary(2), Dict({"inner": Discrete(2)})]),
}
PAIRS = {name: (space, space) for name, space in SPACES.items()}
PAIRS["image"] = (Box(0, 255, (16, 20, 3), np.uint8), Discrete(2))


def assert_same_action(space, first, second):
    flat = [gymnasium.spaces.flatten(space, action) for action in (first, second)]
    np.testing.assert_allclose(*flat, rtol=0, atol=1e-5)


@pytest.mark.parametrize("frames", [1, 3])
@pytest.mark.parametrize(("observations", "actions"), PAIRS.values(), ids=PAIRS)
def test_predict_and_player_take_every_kind_of_space(tmp_path, observations, actions, frames):
    run = train(
        tmp_path, env=lambda: Spaces(observations, actions), steps=8, eval_episodes=0, frame_stack=frames
    )
    policy = rv.load(tmp_path)
    batched = batch_space(policy.spec.observation_space, 4)
    batched.seed(0)
    batch = batched.sample()
    chosen = policy.predict(batch)
    assert chosen in batch_space(actions, 4)
    for obs, action in zip(iterate(batched, batch), iterate(batch_space(actions, 4), chosen), strict=True):
        assert policy.predict(obs) in actions
        assert policy.predict(obs, deterministic=False) in actions
        assert_same_action(actions, policy.predict(obs), action)
        np.testing.assert_equal(policy.predict(obs), run.policy.predict(obs))

    plain = Spaces(observations, actions)
    stacked = Spaces(observations, actions)
    if frames > 1:
        stacked = gymnasium.wrappers.FrameStackObservation(stacked, frames)
    player = policy.player()
    for seed in range(2):
        expected = [policy.predict(obs) for obs in episode(stacked, seed)]
        player.reset()
        np.testing.assert_equal([player.predict(obs) for obs in episode(plain, seed)], expected)


def episode(env, seed):
    yield env.reset(seed=seed)[0]
    for _ in range(4):
        yield env.step(env.action_space.sample())[0]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(out, env="Pendulum-v1", frame_stack=2, normalize_obs=True, steps=32, eval_episodes=0)
    return rv.load(out)


def test_predicting_and_evaluating_move_nothing(policy):
    obs = np.ones((2, 3))
    state = {name: value.clone() for name, value in policy.state_dict().items()}
    generator = torch.get_rng_state()
    action = policy.predict(obs)
    rv.evaluate(policy, episodes=2, deterministic=False)
    assert policy.predict(obs.tolist()) == policy.predict(torch.ones(2, 3)) == action
    torch.testing.assert_close(policy.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert policy.predict(obs, deterministic=False) != action


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (np.ones(3), r"player\(\) takes single ones"),
        (np.ones((0, 2, 3)), "shape"),
        (np.full((2, 3), np.nan), "holds nan"),
        ("left", "not made of numbers"),
        ((np.ones((2, 3)), {}), "does not fit"),
    ],
)
def test_a_wrong_observation_is_explained(policy, obs, message):
    with pytest.raises(rv.ReverieError, match=message):
        policy.predict(obs)

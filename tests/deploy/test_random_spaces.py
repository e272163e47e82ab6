"""On random Gymnasium spaces, `check` agrees with `train`, and what trains is saved, loaded and exported."""

import copy

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, OneOf, Sequence, Text, Tuple

import reverie as rv
from reverie.core import spaces
from reverie.experiment.recipe import choose_agent
from reverie.nets.actions import bounded
from tests.quick import long_except

pytestmark = pytest.mark.filterwarnings("ignore")

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, np.float32, np.float64]
SHAPES = [(), (1,), (3,), (2, 2), (1, 2, 1)]
IMAGES = [(1, 1, 1), (3, 3, 3), (2, 5, 3), (1, 8, 8), (8, 9), (4, 1, 7), (16, 16, 1)]
KEYS = ["b", "a", "10", "2", "a.b", "two words", "obs", "action", "values", "é"]
UNSUPPORTED = [Text(4), Sequence(Discrete(2)), OneOf([Discrete(2), Box(0, 1)])]
BRIEF = {"preset": "none", "steps": 24, "num_envs": 1, "eval_episodes": 1, "hidden": [4], "quiet": True}
ROLLOUT = {"rollout_steps": 8, "batch_size": 8, "epochs": 1}
REPLAY = {"warmup_steps": 16, "batch_size": 4, "updates_per_step": 0.25, "storage.capacity": 100}
OPTIONS = {"ppo": ROLLOUT, "pqn": ROLLOUT, "dqn": REPLAY, "sac": REPLAY, "td3": REPLAY}


def pick(generator, items):
    return items[generator.integers(len(items))]


def random_box(generator):
    dtype = pick(generator, [*INTEGERS, *FLOATS, *FLOATS, np.bool_])
    shape = pick(generator, SHAPES)
    if dtype == np.bool_:
        return Box(0, 1, shape, dtype)
    if dtype in FLOATS:
        most = float(np.finfo(dtype).max)
        large = min(most, 1e20)
        bounds = [(-1, 1), (0.1, 0.7), (-most, most), (0, large), (-np.inf, np.inf), (0.3, np.inf)]
        bounds += [(-np.inf, -2.1), (0.1, 0.1), (0, 0), (1e-30, 2e-30)]
    else:
        least, most = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
        bounds = [
            (0, 1),
            (2, 9),
            (5, 5),
            (least, np.iinfo(dtype).max),
            (most - 3, most - 1),
            (least, least + 2),
        ]
    # Each number has bounds of its own.
    pairs = [pick(generator, bounds) for _ in range(int(np.prod(shape)))]
    low, high = (np.array(ends, dtype).reshape(shape) for ends in zip(*pairs, strict=True))
    return Box(low, high, shape, dtype)


def random_leaf(generator, images):
    dtype = pick(generator, INTEGERS)
    starts = [0, 1, 100, *([-3] if np.iinfo(dtype).min else [])]
    match pick(generator, ["box", "box", "box", "discrete", "multi", "bits", *["image"] * images]):
        case "box":
            return random_box(generator)
        case "discrete":
            return Discrete(pick(generator, [1, 2, 5]), start=pick(generator, starts), dtype=dtype)
        case "multi":
            shape = pick(generator, SHAPES[1:])
            return MultiDiscrete(
                generator.integers(1, 4, shape), dtype, start=generator.choice(starts, shape)
            )
        case "bits":
            return MultiBinary(pick(generator, [1, 3, (2, 2), (1, 3, 1)]))
    return Box(0, 255, pick(generator, IMAGES), np.uint8)


def random_space(generator, images, depth=2):
    if generator.random() < 0.02:
        return pick(generator, UNSUPPORTED)
    if not depth or generator.random() < 0.4:
        return random_leaf(generator, images)
    parts = [random_space(generator, images, depth - 1) for _ in range(generator.integers(1, 4))]
    if generator.random() < 0.5:
        return Tuple(parts)
    return Dict(list(zip(map(str, generator.permutation(KEYS)), parts, strict=False)))


def member(space, generator):
    """Of a Box, a modest one: Gymnasium's own draws overflow on huge bounds."""
    if isinstance(space, Dict):
        return {key: member(part, generator) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(member(part, generator) for part in space)
    if isinstance(space, Box):
        drawn = (
            generator.normal(size=space.shape)
            if space.dtype.kind == "f"
            else generator.integers(100, size=space.shape)
        )
        return np.asarray(np.clip(np.asarray(drawn).astype(space.dtype), space.low, space.high))
    space = copy.deepcopy(space)
    space.seed(int(generator.integers(2**31)))
    return space.sample()


class Anything(gymnasium.Env):
    """It takes only members of its action space."""

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = copy.deepcopy((observations, actions))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.elapsed = 0
        return member(self.observation_space, self.np_random), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        self.elapsed += 1
        obs = member(self.observation_space, self.np_random)
        return obs, self.np_random.normal(), self.elapsed == 5, False, {}


def is_supported(space):
    return all(isinstance(leaf, spaces.LEAF_SPACES) for _, leaf in spaces.leaves(space))


def able_agents(actions):
    is_bounded = all(bounded(leaf).all() for _, leaf in spaces.leaves(actions) if isinstance(leaf, Box))
    return [
        name
        for name in OPTIONS
        if choose_agent(name).source.can_use(actions) and (is_bounded or name == "ppo")
    ]


def as_member(space, rows):
    """The first row of each leaf, exactly as the file gave it."""
    if isinstance(space, Dict):
        return {key: as_member(part, rows[key]) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(as_member(part, rows[str(index)]) for index, part in enumerate(space))
    return np.asarray(rows)[0, ...]


def exported_action(file, observations, actions, obs):
    """It is given a batch of one, in the spaces' own types."""
    held = spaces.to_arrays(observations, obs)
    leaves = dict(spaces.leaves(observations))
    arrays = [spaces.at(held, path).astype(leaf.dtype)[None] for path, leaf in leaves.items()]
    if file.path.suffix == ".pt2":
        module = torch.export.load(file.path).module()
        return as_member(actions, module(spaces.assemble(list(leaves), list(map(torch.tensor, arrays)))))
    found = onnxruntime.InferenceSession(file.path).run(None, dict(zip(file.inputs, arrays, strict=True)))
    return as_member(actions, spaces.assemble([path for path, _ in spaces.leaves(actions)], found))


def try_spaces(seed, folder, suffixes, **options):
    generator = np.random.default_rng(seed)
    observations, actions = random_space(generator, images=True), random_space(generator, images=False)
    print(observations, actions, sep="\n")

    def env():
        return Anything(observations, actions)

    report = rv.check_env(env, steps=12)
    assert report.ok == (is_supported(observations) and is_supported(actions)), report
    if not report.ok:
        with pytest.raises(rv.ReverieError, match="Reverie takes Box") as refusal:
            rv.train("ppo", env, out=folder / "run", **BRIEF)
        assert report.errors == [str(refusal.value)]
        return
    agent = pick(generator, able_agents(actions))
    run = rv.train(agent, env, out=folder / "run", **BRIEF | OPTIONS[agent] | options)
    assert run.summary["updates"] > 0
    policy = rv.load(run.path)
    assert (policy.spec.observation_space, policy.spec.action_space) == (observations, actions)
    obs = member(observations, generator)
    # Large weights drive the actions onto their bounds.
    for growth in (1, 1000):
        for weight in policy.agent.parameters():
            weight.data *= growth if weight.ndim > 1 else 1
        for action in (policy.predict(obs), policy.player(deterministic=False).predict(obs)):
            assert actions.contains(action), action
    for suffix in suffixes:
        file = rv.export(rv.load(run.path), folder / f"policy{suffix}")
        action = exported_action(file, observations, actions, obs)
        assert actions.contains(action), action


@pytest.mark.parametrize("seed", long_except([1, 2, 6], range(24)))
def test_random_spaces(seed, tmp_path):
    try_spaces(seed, tmp_path, {0: [".onnx"], 3: [".pt2"]}.get(seed % 12, []), capture=False)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(24, 224))
def test_many_random_spaces(seed, tmp_path):
    try_spaces(seed, tmp_path, [".onnx", ".pt2"], capture=False if seed % 4 else None)

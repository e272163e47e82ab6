"""Exported files give the actions of `predict`, in runtimes that know nothing of Reverie."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import reverie as rv
from benchmarks import godot
from reverie.agents import AGENTS, WORLD_MODELS
from reverie.cli.main import main
from reverie.core import masks, spaces
from reverie.deploy.godot import JSON_START
from reverie.testing.checks import usable_spaces
from tests.agents.tasks import batched
from tests.agents.test_parts import IMAGES, OBSERVATION_SPACES
from tests.agents.test_suite import MIXED, PLANNING_AGENTS, SHAPED
from tests.quick import long, train

ROOT = Path(__file__).parents[2]
VECTOR = Box(-50, 90, (3,))
ATARI = Box(0, 255, (4, 84, 84), np.uint8)
EXPORTABLE = [name for name in AGENTS if name not in (*PLANNING_AGENTS, *WORLD_MODELS)]
EVERY_LEAF = Dict({str(index): space for index, space in enumerate([*OBSERVATION_SPACES, *IMAGES])})
EVERY_ACTION = Tuple(
    [Discrete(3, start=-1), Box(0.1, 0.7, (2,), np.float64), Box(0, 9, (), np.int32), *SHAPED]
)


def policy_of(agent, observations=VECTOR, actions=None, frame_stack=1, **options):
    """With weights large enough that each observation gets an action of its own, and moved normalisers."""
    actions = usable_spaces(agent)[0] if actions is None else actions
    spec = rv.Spec(observation_space=observations, action_space=actions, frame_stack=frame_stack)
    built = rv.make_agent(agent, spec, hidden=(8,), **options)
    for name, weight in built.unwrapped.named_parameters():
        weight.data += torch.randn_like(weight) * (0.5 if weight.numel() < 1000 else 0.01)
        if observations == ATARI and "bias" in name:
            weight.data *= 0.01
    obs = spaces.to_arrays(observations, batched(observations, samples(observations, 20)))
    obs = spaces.map_space(lambda _, array: torch.from_numpy(array)[:, None], observations, obs)
    yes = torch.ones(20, 1, dtype=torch.bool)
    built.update_normalizers(
        rv.Step(obs=obs, reward=yes.float(), cont=yes.float(), first=~yes, last=~yes, ready=yes)
    )
    return rv.TrainedPolicy(built, {})


def varied_policy_of(agent, observations, actions):
    """A random network often takes one choice everywhere, which any export would match."""
    obs = batched(observations, samples(observations, 40))
    for _ in range(200):
        policy = policy_of(agent, observations, actions, center_images=True)
        first_leaf = next(iter(flat(actions, policy.predict(obs)).values()))
        if len(np.unique(first_leaf)) > 1:
            return policy
    pytest.fail("Every draw of the weights gave one action.")


def samples(space, count):
    space.seed(count)
    return [space.sample() for _ in range(count)]


def flat(space, members):
    """A batch's leaves by their dotted keys, in the space's own types."""
    arrays = spaces.to_arrays(space, members)
    return {".".join(path): spaces.at(arrays, path).astype(leaf.dtype) for path, leaf in spaces.leaves(space)}


def random_masks(space, count):
    generator = np.random.default_rng(count)
    parts = [
        generator.permuted(np.tile(np.arange(size) > 0, (count, 1)), axis=1)
        for size in masks.choice_counts(space)
    ]
    return np.concatenate(parts, axis=1)


def assert_onnx_acts_alike(policy, folder, with_mask=False):
    spec = policy.spec
    session = onnxruntime.InferenceSession(
        rv.export(policy, folder / "policy.onnx", with_mask=with_mask).path
    )
    for count in (1, 7, 40):
        obs = batched(spec.observation_space, samples(spec.observation_space, count))
        mask = {"action_mask": random_masks(spec.action_space, count)} if with_mask else {}
        inputs = {name or "obs": array for name, array in flat(spec.observation_space, obs).items()}
        expected = flat(spec.action_space, policy.predict(obs, **mask)).values()
        for found, wanted in zip(session.run(None, inputs | mask), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-3, strict=True)
    assert len(np.unique(next(iter(expected)))) > 1


@pytest.mark.parametrize("agent", EXPORTABLE)
@pytest.mark.long
def test_every_agent(agent, tmp_path):
    assert_onnx_acts_alike(
        policy_of(agent), tmp_path, with_mask=isinstance(usable_spaces(agent)[0], Discrete)
    )


@pytest.mark.parametrize("agent", ["dqn", long("td3")])
def test_keys_may_be_named_like_operations(agent, tmp_path):
    observations = Dict(view=Box(0, 1, (2, 2)), cat=VECTOR, linear=VECTOR)
    assert_onnx_acts_alike(policy_of(agent, observations), tmp_path, with_mask=agent == "dqn")


@pytest.mark.long
def test_every_kind_of_space(tmp_path):
    assert_onnx_acts_alike(policy_of("ppo", EVERY_LEAF, EVERY_ACTION), tmp_path, with_mask=True)


@pytest.mark.parametrize(
    ("agent", "observations", "options"),
    [
        ("iqn", ATARI, {"actions": Discrete(200), "frame_stack": 4, "center_images": True, "cvar": 0.5}),
        ("drq-v2", IMAGES[0], {}),
        ("ppo", IMAGES[0], {"encoder": "impala", "actions": Box(-1e3, 1e3, (2,))}),
        ("td3", VECTOR, {"network": "twin-actors"}),
    ],
)
@pytest.mark.long
def test_images_and_layouts(agent, observations, options, tmp_path):
    assert_onnx_acts_alike(policy_of(agent, observations, **options), tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("observations", [*OBSERVATION_SPACES, *IMAGES], ids=str)
@pytest.mark.parametrize("agent", [name for name in EXPORTABLE if name not in ("dyna", "mbpo", "me-trpo")])
def test_every_agent_on_every_space(agent, observations, tmp_path):
    assert_onnx_acts_alike(varied_policy_of(agent, observations, usable_spaces(agent)[-1]), tmp_path)


def test_images_are_exported(tmp_path):
    policy = policy_of("drq-v2", IMAGES[0])
    module = torch.export.load(rv.export(policy, tmp_path / "policy.pt2").path).module()
    obs = batched(IMAGES[0], samples(IMAGES[0], 5))
    np.testing.assert_allclose(module(torch.from_numpy(obs)), policy.predict(obs), atol=1e-3)


def test_torch_export_takes_and_gives_dicts(tmp_path):
    space = Dict(b=VECTOR, a=Discrete(4, start=2))
    policy = policy_of("ppo", space, MIXED)
    module = torch.export.load(rv.export(policy, tmp_path / "policy.pt2").path).module()
    obs = batched(space, samples(space, 5))
    action = module({name: torch.from_numpy(array) for name, array in obs.items()})
    torch.testing.assert_close(
        action,
        spaces.map_space(
            lambda _, array: torch.from_numpy(array), MIXED, spaces.to_arrays(MIXED, policy.predict(obs))
        ),
    )


def test_the_example_plays_an_episode_without_pytorch(tmp_path, capsys):
    assert main(["export", "hub://cartpole", "--out", str(tmp_path / "policy.onnx")]) == 0
    assert "Latency" in capsys.readouterr().out
    assert str(ROOT).encode() not in (tmp_path / "policy.onnx").read_bytes()
    script = (
        "import runpy, sys; sys.modules.update(torch=None, reverie=None); "
        f"runpy.run_path({str(ROOT / 'examples' / 'play_onnx.py')!r}, run_name='__main__')"
    )
    command = [sys.executable, "-c", script, tmp_path / "policy.onnx", "CartPole-v1"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "500.0\n"


def as_json(space, member):
    arrays = spaces.to_arrays(space, member)
    return spaces.map_space(
        lambda leaf, array: array.ravel().tolist() if leaf.shape else array.item(), space, arrays
    )


def test_godot_gives_the_actions_of_predict(tmp_path):
    if shutil.which(godot.ENGINE) is None:
        pytest.skip("needs: apt-get install godot3-server, or a Godot 4 that GODOT names")
    vectors = Dict({str(index): space for index, space in enumerate(OBSERVATION_SPACES)})
    policies = [
        policy_of("ppo", vectors, EVERY_ACTION),
        policy_of(
            "ppo", actions=MultiDiscrete([2, 3]), encoder="mlp", activation="silu", normalize_obs=False
        ),
        policy_of("bc", actions=MultiBinary(3)),
        policy_of("dqn", dueling=True, noisy=True),
        policy_of("dqn", Dict(board=VECTOR, action_mask=MultiBinary(12)), Discrete(12)),
        *map(policy_of, ["sac", "td3", "sac-discrete", "pqn", "dyna"]),
    ]
    cases, expected = [], []
    for index, policy in enumerate(policies):
        spec = policy.spec
        rv.export(policy, tmp_path / f"{index}.json")
        for turn, obs in enumerate(samples(spec.observation_space, 10)):
            is_masked = turn % 2 and masks.choice_counts(spec.action_space)
            mask = random_masks(spec.action_space, turn)[0].tolist() if is_masked else None
            cases.append({"policy": index, "obs": as_json(spec.observation_space, obs), "mask": mask})
            expected.append(flat(spec.action_space, policy.predict(obs, action_mask=mask)))
    stored = ROOT / "tests" / "formats"
    shutil.copy(stored / "products" / "v1" / "policy.json", tmp_path / f"{len(policies)}.json")
    then = json.loads((stored / "v1" / "pqn" / "expected.json").read_text())
    cases += [{"policy": len(policies), "obs": obs, "mask": None} for obs in then["observations"]]
    expected += [flat(Discrete(2), action) for action in then["actions"]]
    policies.append(rv.load(stored / "v1" / "pqn"))
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    (tmp_path / "project.godot").touch()
    shutil.copy(godot.ENGINES / "godot" / "addons" / "reverie" / "reverie_policy.gd", tmp_path)
    script = Path(__file__).with_name("play_cases.gd").read_text()
    if godot.is_godot_3():
        reading = (
            "var file = File.new()\n\tfile.open(path, File.READ)\n\treturn parse_json(file.get_as_text())\n"
        )
        script = script.replace("JSON.stringify", "to_json").partition("return JSON")[0] + reading
    (tmp_path / "play_cases.gd").write_text(script)
    command = [*godot.without_screen(tmp_path), "--script", "play_cases.gd"]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    actions = [json.loads(line[7:]) for line in printed.stdout.splitlines() if line.startswith("action ")]
    assert len(actions) == len(cases), printed.stderr
    for case, action, wanted in zip(cases, actions, expected, strict=True):
        for key, found in flat(policies[case["policy"]].spec.action_space, action).items():
            np.testing.assert_allclose(found.ravel(), wanted[key].ravel(), atol=1e-3)


class Branching(torch.nn.Module):
    def __init__(self, space):
        super().__init__()

    def forward(self, inputs):
        return inputs if inputs.sum() > 0 else -inputs


class Shifty(Branching):
    def forward(self, inputs):
        return -inputs if torch.compiler.is_exporting() else inputs


@pytest.mark.parametrize(
    ("agent", "options", "name", "message"),
    [
        ("ppo", {"encoder": Branching}, "policy.onnx", "may branch on a tensor"),
        ("sac", {"encoder": Shifty}, "policy.pt2", "acts unlike predict"),
        ("ppo", {}, "policy.txt", "must end in .onnx"),
        ("iqn", {}, "policy.json", "IQN does not choose by one pass"),
        ("ppo", {"observations": IMAGES[0]}, "policy.json", "it looks at images"),
    ],
)
def test_what_cannot_be_exported_says_why_and_spares_the_old_file(agent, options, name, message, tmp_path):
    (tmp_path / name).write_bytes(JSON_START)
    with pytest.raises(rv.ReverieError, match=message):
        rv.export(policy_of(agent, **options), tmp_path / name)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [JSON_START]


def test_a_planner_and_a_needless_mask_are_refused(tmp_path):
    with pytest.raises(rv.ReverieError, match="A planner cannot be exported"):
        rv.export(train(tmp_path, "mpc", "Pendulum-v1", steps=5, eval_episodes=0), tmp_path / "policy.onnx")
    with pytest.raises(rv.ReverieError, match="with_mask needs discrete actions"):
        rv.export(policy_of("sac"), tmp_path / "policy.onnx", with_mask=True)


@pytest.mark.parametrize("name", ["policy.pt2", long("policy.onnx")])
def test_a_mask_in_the_observation_leaves_the_other_a_name(name, tmp_path):
    policy = policy_of("dqn", Dict(observation=VECTOR, action_mask=MultiBinary(3)), Discrete(3))
    inputs = rv.export(policy, tmp_path / name, with_mask=True).inputs
    assert inputs == ["action_mask", "observation", "allowed_action_mask"]


def test_only_a_policys_json_is_overwritten(tmp_path):
    rv.export(policy_of("dqn"), tmp_path / "policy.json")
    rv.export(policy_of("dqn"), tmp_path / "policy.json")
    (tmp_path / "level.json").write_text("{}")
    with pytest.raises(rv.ReverieError, match="never overwritten"):
        rv.export(policy_of("dqn"), tmp_path / "level.json")

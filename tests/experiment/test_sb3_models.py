"""Models that Stable-Baselines3 trained and saved act here as they do there, and go on learning."""

import base64
import io
import json
import pickle
import zipfile
from functools import partial

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.wrappers import FlattenObservation, FrameStackObservation
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import reverie as rv
from reverie.cli.main import main
from tests.quick import long

ALGORITHMS = ["ppo", "a2c", "sac", "td3", "ddpg", "dqn"]
IMAGE = Box(0, 255, (40, 44, 3), np.uint8)
OBSERVATIONS = {
    "Mlp": Box(-30, 30, (3,)),
    "Cnn": IMAGE,
    "MultiInput": Dict([("z", Box(-30, 30, (2,))), ("camera", IMAGE), ("gear", Discrete(3))]),
}
PUSH = Box(np.float32([-1, 0]), np.float32([3, 0.5]))
STEPS = 5


def cases(*quick):
    every = [(name, kind) for name in ALGORITHMS for kind in OBSERVATIONS]
    return [case if case in quick else long(*case) for case in every]


class Signal(gymnasium.Env):
    """The first number, or the brightness, says which of two actions earns 1. The other earns 0."""

    def __init__(self, observations, actions=PUSH):
        self.observation_space, self.action_space = observations, actions

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        self.steps = 0
        return self._show(), {}

    def _show(self):
        self.side = int(self.np_random.integers(2))
        obs = self.observation_space.sample()
        for leaf in (obs["z"], obs["camera"]) if isinstance(obs, dict) else [obs]:
            if leaf.dtype == np.uint8:
                leaf[...] = leaf // 8 + 200 * self.side
            else:
                leaf /= 100
                leaf[0] = 2 * self.side - 1
        return obs

    def step(self, action):
        choice = np.ravel(action)[0]
        reward = 1 - abs(choice / (2 if self.action_space == PUSH else 1) - self.side)
        self.steps += 1
        return self._show(), float(reward), self.steps == STEPS, False, {}


def task(name, kind):
    return partial(Signal, OBSERVATIONS[kind], Discrete(2) if name == "dqn" else PUSH)


def trained(name, kind, env, path, steps=16, **options):
    if name in ("ppo", "a2c"):
        usual = {"n_steps": 8, "batch_size": 8} if name == "ppo" else {}
    else:
        usual = {"learning_starts": 8, "batch_size": 16, "buffer_size": 2000}
    model = getattr(sb3, name.upper())(f"{kind}Policy", env, device="cpu", **{"seed": 0} | usual | options)
    model.learn(steps).save(path)
    return model


def assert_acts_alike(model, policy, space, normalize=lambda obs: obs):
    space.seed(0)
    for _ in range(20):
        obs = space.sample()
        expected, _ = model.predict(normalize(obs), deterministic=True)
        np.testing.assert_allclose(policy.predict(obs), expected, atol=1e-5)


@pytest.mark.parametrize(("name", "kind"), cases(("ppo", "MultiInput"), ("sac", "Mlp"), ("dqn", "Cnn")))
def test_it_gives_the_models_own_actions(name, kind, tmp_path):
    env = task(name, kind)
    model = trained(name, kind, env(), tmp_path / "model.zip")
    # A young network would act alike on every observation.
    for weight in model.policy.parameters():
        weight.data += torch.randn_like(weight) * (
            0.5 / weight[0].numel() ** 0.5 if weight.ndim > 1 else 0.05
        )
    model.save(tmp_path / "model.zip")
    for options in ({}, {"env": env}):
        assert_acts_alike(model, rv.load(tmp_path / "model.zip", **options), OBSERVATIONS[kind])


@pytest.mark.parametrize(("name", "kind"), cases(("a2c", "Mlp")))
def test_it_goes_on_training_without_losing_its_score(name, kind, tmp_path):
    env, path = task(name, kind), tmp_path / "model.zip"
    options = {"gamma": 0.5, "policy_kwargs": {"net_arch": [32]}}
    options["learning_rate"] = 3e-3 if kind == "Mlp" else 3e-4
    if name == "ppo":
        options |= {"n_steps": 64, "batch_size": 64, "n_epochs": 4}
    if name == "a2c":
        # With its usual noise, rollouts and rate, the score wanders by a tenth in either library.
        options |= {"n_steps": 40, "learning_rate": options["learning_rate"] / 3}
        options["policy_kwargs"]["log_std_init"] = -1
    if name == "dqn":
        options |= {"train_freq": 1, "target_update_interval": 50}
    if name == "sac":
        options["ent_coef"] = "auto_0.1"
    if name in ("td3", "ddpg"):
        noise = NormalActionNoise(np.zeros(2), np.full(2, 0.5))
        options |= {"learning_starts": 400, "learning_rate": 2e-4, "tau": 0.05, "action_noise": noise}
        options["policy_kwargs"] = {"net_arch": [64, 64]}
    # On images, its deterministic actors often saturate and never learn.
    for seed in range(4):
        trained(
            name, kind, env(), path, steps={"ppo": 1500, "a2c": 4000}.get(name, 1200), seed=seed, **options
        )
        if (before := rv.evaluate(path, env, episodes=100).mean) > 0.6 * STEPS:
            break
    steps = 1000 if name in ("ppo", "a2c") else 2600
    run = rv.train(
        name, env, init_from=path, steps=steps, eval_episodes=100, out=tmp_path / "run", quiet=True
    )
    assert before > 0.6 * STEPS
    assert run.summary["eval_return"] > before - 0.05 * STEPS


@pytest.mark.parametrize(("name", "kind"), cases(("ppo", "Mlp"), ("td3", "Mlp")))
def test_the_critic_comes_too(name, kind, tmp_path):
    env = task(name, kind)
    model = trained(name, kind, env(), tmp_path / "model.zip")
    options = {"steps": 1, "eval_episodes": 0, "capture": False, "out": tmp_path / "run"}
    run = rv.train(name, env, init_from=tmp_path / "model.zip", lr=0.0, **options)
    assert_acts_alike(model, rv.load(run), OBSERVATIONS[kind])
    theirs = model.policy.value_net if name in ("ppo", "a2c") else None
    theirs = theirs or (model.q_net.q_net if name == "dqn" else model.critic.qf0)[-1]
    last = theirs.weight.flatten().sort().values
    ours = torch.cat([weight.flatten() for weight in run.policy.agent.network.parameters()])
    assert torch.isin(last, ours).all()


@pytest.mark.parametrize("actions", [Discrete(3), MultiDiscrete([2, 3]), long(MultiBinary(3))], ids=str)
def test_other_actions_and_networks(actions, tmp_path):
    keywords = {"net_arch": {"pi": [9], "vf": [5, 5]}, "activation_fn": torch.nn.ReLU}
    model = trained(
        "ppo", "Mlp", Signal(OBSERVATIONS["Mlp"], actions), tmp_path / "m.zip", policy_kwargs=keywords
    )
    assert_acts_alike(model, rv.load(tmp_path / "m.zip"), OBSERVATIONS["Mlp"])


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_vec_normalize_comes_as_a_live_object(name, tmp_path):
    live, path = VecNormalize(make_vec_env("Pendulum-v1", 2)), tmp_path / "model.zip"
    model = trained(name, "Mlp", live, path, steps=64)
    live.save(str(tmp_path / "rl_model_vecnormalize_64_steps.pkl"))
    with pytest.raises(rv.ReverieError, match="VecNormalize, whose statistics it lacks"):
        rv.load(path)
    with pytest.raises(rv.ReverieError, match="Its file is a pickle"):
        rv.load(path, vec_normalize=str(tmp_path / "vec_normalize.pkl"))
    space = gymnasium.make("Pendulum-v1").observation_space
    assert_acts_alike(model, rv.load(path, vec_normalize=live), space, live.normalize_obs)
    assert_acts_alike(model, rv.load(path, env=live), space, live.normalize_obs)
    options = {"steps": 1, "eval_episodes": 0, "capture": False, "lr": 0.0, "out": tmp_path / "run"}
    run = rv.train(name, "Pendulum-v1", init_from=path, vec_normalize=live, **options)
    assert rv.resume(run.path, steps=20).summary["status"] == "finished"


def test_it_goes_on_with_its_own_settings_or_says_which_not(tmp_path):
    path, options = tmp_path / "model.zip", {"steps": 1, "eval_episodes": 0, "capture": False}
    odd = {"gamma": np.float32(0.9), "ent_coef": -0.01, "clip_range": lambda left: left}
    model = trained("ppo", "Mlp", make_vec_env("CartPole-v1", 3), path, **odd)
    assert_acts_alike(model, rv.load(tmp_path / "model"), Box(-1, 1, (4,)))
    with pytest.warns(rv.ReverieWarning, match=r"yourself: gamma, clip_range, entropy_bonus=-0\.01"):
        run = rv.train("ppo", "CartPole-v1", init_from=path, out=tmp_path / "ppo", **options)
    assert (run.policy.settings["num_envs"], run.policy.settings["rollout_steps"]) == (3, 24)

    trained("dqn", "Mlp", "CartPole-v1", path, steps=48, train_freq=8, gradient_steps=2)
    run = rv.train("dqn", "CartPole-v1", init_from=path, out=tmp_path / "dqn", **options)
    assert run.policy.settings["updates_per_step"] == 0.25
    assert rv.evaluate(path, "CartPole-v1", episodes=1).name == "SB3 dqn"


def test_a_stack_of_vectors_is_the_one_that_the_manual_builds(tmp_path):
    theirs = VecFrameStack(make_vec_env("CartPole-v1", 1, seed=5), 4)
    model = trained("ppo", "Mlp", theirs, tmp_path / "model.zip")
    ours = FlattenObservation(FrameStackObservation(gymnasium.make("CartPole-v1"), 4, padding_type="zero"))
    theirs.seed(5)
    np.testing.assert_array_equal(ours.reset(seed=5)[0], theirs.reset()[0])
    np.testing.assert_array_equal(ours.step(1)[0], theirs.step([1])[0][0])
    assert_acts_alike(model, rv.load(tmp_path / "model.zip", env=ours), Box(-1, 1, (16,)))


def test_a_start_that_it_ignored_and_a_cut_file_are_refused(tmp_path):
    path = tmp_path / "model.zip"
    trained("ppo", "Mlp", Signal(OBSERVATIONS["Mlp"], Discrete(3, start=-1)), path, steps=0)
    with pytest.raises(rv.ReverieError, match="ignores the start of Discrete"):
        rv.load(path)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(rv.ReverieError, match="is damaged: File is not a zip file"):
        rv.load(path)


def test_the_commands_take_it(tmp_path, capsys):
    path = tmp_path / "model.zip"
    model = trained("dqn", "Mlp", "CartPole-v1", path)
    assert main(["eval", str(path), "CartPole-v1", "--episodes", "3", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["returns"] == rv.evaluate(model, "CartPole-v1", episodes=3).returns
    assert main(["export", str(path), "--out", str(tmp_path / "policy.h")]) == 0
    assert main(["eval", str(path)]) != 0
    assert "env" in capsys.readouterr().err


class Own(FlattenExtractor):
    pass


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_sde": True}, "it has use_sde"),
        ({"policy_kwargs": {"activation_fn": torch.nn.ELU}}, "its activation_fn is ELU"),
        ({"policy_kwargs": {"features_extractor_class": Own}}, "its features extractor is Own"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(options, cause, tmp_path):
    trained("ppo", "Mlp", "Pendulum-v1", tmp_path / "model.zip", steps=0, **options)
    with pytest.raises(rv.ReverieError, match=cause):
        rv.load(tmp_path / "model.zip")


def test_another_env_is_refused(tmp_path):
    trained("ppo", "Mlp", "Pendulum-v1", tmp_path / "model.zip", steps=0)
    with pytest.raises(rv.ReverieError, match="Give the env the wrappers that it was trained with"):
        rv.evaluate(tmp_path / "model.zip", "CartPole-v1")


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_in_the_file_is_unpickled(tmp_path):
    model = trained("ppo", "Mlp", "Pendulum-v1", tmp_path / "model.zip", steps=0)
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    marker = LeavesAMark(tmp_path / "mark")

    def with_member(name, data):
        with zipfile.ZipFile(tmp_path / "other.zip", "w") as archive:
            for member, content in (members | {name: data}).items():
                archive.writestr(member, content)
        return tmp_path / "other.zip"

    fields = json.loads(members["data"])
    for field in fields.values():
        if isinstance(field, dict) and ":serialized:" in field:
            field[":serialized:"] = base64.b64encode(pickle.dumps(marker)).decode()
    assert_acts_alike(model, rv.load(with_member("data", json.dumps(fields))), model.observation_space)
    torch.save({"weight": marker}, weights := io.BytesIO())
    with pytest.raises(rv.ReverieError, match="never unpickled"):
        rv.load(with_member("policy.pth", weights.getvalue()))
    assert not marker.path.exists()

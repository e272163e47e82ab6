"""Keys that only the critics see."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import reverie as rv
from reverie.core.records import step_of
from reverie.experiment.transfer import start_from
from reverie.testing import Match
from reverie.testing.checks import usable_spaces
from tests.agents.test_suite import QUICK
from tests.quick import long, long_except, train

WITH_CRITICS = [
    "ppo",
    "a2c",
    "drac",
    "daac",
    "ppg",
    "trpo",
    "impala",
    "sac",
    "sac-discrete",
    "td3",
    "drq-v2",
    "xqc",
]
NUMBER = Box(-np.inf, np.inf, (1,))


class Lottery(Match):
    """`Match`, with a prize on each step that no action changes, and that only the simulator knows of."""

    def __init__(self, action_space, shows_prize=True):
        super().__init__(action_space, length=1)
        parts = {"observation": self.observation_space}
        self.observation_space = Dict(parts | {"prize": NUMBER} if shows_prize else parts)

    def _next_cue(self):
        self.prize = self.np_random.normal(size=1).astype(np.float32)
        obs = {"observation": super()._next_cue(), "prize": self.prize}
        return {key: obs[key] for key in self.observation_space}

    def step(self, action):
        prize = float(self.prize[0])
        obs, reward, _, over, info = super().step(action)
        return obs, reward + prize, over, False, info


@pytest.mark.parametrize("agent", long_except(["ppo", "sac"], WITH_CRITICS))
def test_the_value_follows_the_key_and_the_action_does_not(agent, tmp_path):
    env = partial(Lottery, usable_spaces(agent)[0])
    steps = 1000 if "warmup_steps" in rv.make_agent(agent, rv.make_env(env).spec).config.fields else 8000
    options = {"steps": steps, "normalize_reward": False, "eval_episodes": 0}
    policy = rv.train(agent, env, critic_only=["prize"], out=tmp_path, **options).policy
    cues = torch.full((3, *env().observation_space["observation"].shape), 0.5)
    obs = {"observation": cues, "prize": torch.tensor([[-1.0], [0.0], [1.0]])}
    with torch.no_grad():
        assert policy.agent.value(obs).diff().tolist() == pytest.approx([1, 1], abs=0.25)
        decision, _ = policy.act(step_of(obs, torch.ones(3).bool(), {}), policy.initial(3), explore=False)
    assert (decision.action == decision.action[0]).all()
    assert np.array_equal(policy.predict({"observation": cues}), decision.action)
    assert np.array_equal(policy.predict(obs), decision.action)


@pytest.mark.parametrize("more", [{}, {"memory": "gru", "action_history": 2, "frame_stack": 2}], ids=str)
@pytest.mark.parametrize("agent", ["ppo", long("td3"), long("dyna")])
def test_a_loaded_policy_plays_and_is_scored_where_the_key_is_missing(agent, more, tmp_path):
    space = Box(-1.0, 1.0, (1,))
    options = {"critic_only": "prize"} | more
    if agent == "dyna":
        options.pop("memory", None)
        options["learner.critic_only"] = options.pop("critic_only")
    options = QUICK[agent] | options | {"steps": 300, "num_envs": 2, "capture": False}
    rv.train(agent, partial(Lottery, space), out=tmp_path, **options)
    policy = rv.load(tmp_path)
    for deterministic in (True, False):
        scores = [
            rv.evaluate(policy, partial(Lottery, space, shows), deterministic=deterministic).returns
            for shows in (True, False)
        ]
        assert np.array_equal(*scores)
    assert space.contains(policy.player(deterministic=False).predict({"observation": [0.3]}))


@pytest.mark.parametrize("name", ["policy.json", long("policy.onnx"), long("policy.pt2")])
def test_an_exported_file_does_not_take_the_key(name, tmp_path):
    run = train(tmp_path / "run", "ppo", partial(Lottery, Discrete(3)), critic_only=["prize"])
    assert rv.export(run, tmp_path / name).inputs == ["observation"]
    if name == "policy.json":
        assert [each["path"] for each in json.loads((tmp_path / name).read_text())["inputs"]] == [
            ["observation"]
        ]


@pytest.mark.parametrize("agent", ["ppo", "sac"])
@pytest.mark.parametrize(("hidden", "shown"), [("camera", "joints"), ("joints", "camera")])
def test_with_images_actor_and_critics_get_an_encoder_each(agent, hidden, shown):
    space = Dict(camera=Box(0, 255, (16, 16, 3), np.uint8), joints=NUMBER)
    spec = rv.Spec(observation_space=space, action_space=Box(-1, 1, (1,)))
    policy = rv.TrainedPolicy(rv.make_agent(agent, spec, critic_only=[hidden]), {})
    assert policy.predict({shown: space[shown].sample()}).shape == (1,)


@pytest.mark.parametrize(
    ("agent", "env", "options", "message"),
    [
        ("ppo", "CartPole-v1", {}, "keys of a Dict observation"),
        ("ppo", "CartPole-v1", {"action_history": 1}, "keys of the env's own Dict"),
        ("ppo", None, {"critic_only": "Prize"}, "'Prize'.*prize"),
        ("ppo", None, {"critic_only": "prize,observation"}, "leaves the policy none"),
        ("ppo", None, {"network": "shared"}, "network='separate'"),
        ("sac-discrete", None, {"shared_encoder": True}, "shared_encoder=false"),
        ("dqn", None, {}, "dqn has no critic apart from its policy"),
    ],
)
def test_what_cannot_work_is_refused(agent, env, options, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        rv.train(
            agent, env or partial(Lottery, Discrete(3)), out=tmp_path, **{"critic_only": "prize"} | options
        )


def test_an_env_with_other_keys_is_still_refused():
    spec = rv.make_env(partial(Lottery, Discrete(3))).spec
    policy = rv.TrainedPolicy(rv.make_agent("ppo", spec, critic_only=["prize"]), {})
    renamed = gymnasium.wrappers.TransformObservation(
        Lottery(Discrete(3)), lambda obs: {"cue": obs["observation"]}, Dict(cue=NUMBER)
    )
    with pytest.raises(rv.ReverieError, match="observation space"):
        rv.evaluate(policy, renamed)


BRIEFLY = {"steps": 32, "rollout_steps": 16, "capture": False, "eval_episodes": 2}


@pytest.mark.parametrize("encoder", ["identity", "mlp"])
def test_a_policy_is_validated_and_fine_tuned_where_the_key_is_missing(encoder, tmp_path):
    space = Box(-1.0, 1.0, (1,))
    blind = partial(Lottery, space, shows_prize=False)
    options = BRIEFLY | {"encoder": encoder}
    source = rv.train(
        "ppo", partial(Lottery, space), critic_only="prize", eval_env=blind, out=tmp_path / "a", **options
    )
    agent = rv.make_agent("ppo", rv.make_env(blind).spec, encoder=encoder, seed=1)
    assert start_from(str(source.path), (), agent, agent.config.record()).loaded[-1] == "policy"
    obs = {"observation": np.linspace(-1, 1, 5)[:, None]}
    assert np.array_equal(rv.TrainedPolicy(agent, {}).predict(obs), source.policy.predict(obs))


def test_a_policy_is_not_loaded_onto_other_keys(tmp_path):
    env = partial(Lottery, Discrete(3))
    source = rv.train("ppo", env, critic_only="prize", out=tmp_path / "a", **BRIEFLY)
    with pytest.raises(rv.ReverieError, match="that policy read other keys"):
        rv.train("ppo", env, critic_only="observation", init_from=source.path, out=tmp_path / "b", **BRIEFLY)
    again = rv.train("ppo", env, config=source.path / "config.toml", critic_only="none", out=tmp_path / "c")
    assert again.policy.settings["critic_only"] == []

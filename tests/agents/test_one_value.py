"""A setting that has two names has one value."""

import pytest

import reverie as rv
from reverie.agents.aliases import overruled
from reverie.experiment.recipe import Recipe
from tests.experiment.helpers import settings, stop_at

PRIORITIZED = {"prioritized": True, "storage.name": rv.PrioritizedReplay}
PAIRS = [
    ("dqn", {}, "epsilon", "noise.epsilon"),
    ("pqn", {}, "epsilon", "noise.epsilon"),
    ("dqn", PRIORITIZED, "priority_alpha", "storage.alpha"),
    ("dqn", PRIORITIZED, "priority_beta", "storage.beta"),
    ("dyna", {}, "gamma", "learner.gamma"),
    ("dyna", {}, "lr", "learner.lr"),
    ("me-trpo", {}, "gamma", "learner.gamma"),
    ("dyna", {}, "learner.epsilon", "learner.noise.epsilon"),
]
pairs = pytest.mark.parametrize(("agent", "options", "name", "second_name"), PAIRS)


def flow_of(agent, options):
    env = rv.make_env("CartPole-v1")
    return rv.Experiment(env, rv.make_agent(agent, env.spec, **options)).flow


def in_effect(flow, name):
    learner = flow.agent.unwrapped
    if name.endswith("epsilon"):
        return learner.noise.epsilon.value.item()
    if name == "priority_beta":
        for _ in range(5):
            flow.collect()
        flow.sample()
    found = {
        "priority_alpha": lambda: flow.storage.alpha,
        "priority_beta": lambda: flow.storage.beta.item(),
        "gamma": lambda: learner.rewards.gamma,
        "lr": lambda: learner.optimizer.lr.value.item(),
    }
    return found[name]()


@pairs
@pytest.mark.matrix(every=2)
def test_whichever_name_was_set_holds_and_is_recorded(agent, options, name, second_name):
    for given in ({name: 0.75}, {second_name: 0.75}, {name: 0.75, second_name: 0.75}):
        flow = flow_of(agent, options | given | {"capture": False})
        assert in_effect(flow, name) == 0.75
        assert in_effect(flow_of(agent, flow.agent.config.record()), name) == 0.75


@pairs
@pytest.mark.parametrize("value", [0.5, 0.99], ids=["alpha's default", "gamma's default"])
def test_a_contradiction_is_refused(agent, options, name, second_name, value):
    with pytest.raises(rv.ReverieError, match="are one setting"):
        flow_of(agent, options | {name: value, second_name: 0.75})


def test_priority_options_reach_a_prioritised_storage_without_prioritized():
    flow = flow_of("dqn", {"storage": rv.PrioritizedReplay, "priority_alpha": 0.25, "priority_beta": 0.75})
    assert (in_effect(flow, "priority_alpha"), in_effect(flow, "priority_beta")) == (0.25, 0.75)


def test_a_replay_that_was_built_keeps_its_beta_or_is_refused():
    env = rv.make_env("CartPole-v1")
    replay = rv.PrioritizedReplay(env.spec, beta=0.75)
    assert in_effect(rv.OffPolicy(env, rv.make_agent("rainbow", env.spec), replay), "priority_beta") == 0.75
    with pytest.raises(rv.ReverieError, match="are one setting"):
        rv.OffPolicy(env, rv.make_agent("rainbow", env.spec, priority_beta=0.5), replay)


class Steep(rv.PrioritizedReplay):
    def __init__(self, spec, *, alpha: float = 0.75):
        super().__init__(spec, capacity=100, alpha=alpha)


@pytest.mark.parametrize(("given", "alpha"), [({}, 0.75), ({"priority_alpha": 0.25}, 0.25)])
def test_a_subclasss_default_holds_unless_the_option_is_set(given, alpha):
    flow = flow_of("rainbow", {"storage": Steep} | given)
    assert flow.storage.alpha == flow_of("rainbow", flow.agent.config.record()).storage.alpha == alpha


def test_a_resume_keeps_priority_alpha(tmp_path):
    options = {"preset": "none", "steps": 40, "priority_alpha": 0.25, "eval_episodes": 0, "capture": False}
    rv.train("dqn", "CartPole-v1", out=tmp_path, callbacks=[stop_at(20)], **PRIORITIZED | options)
    assert rv.resume(tmp_path, storage=rv.PrioritizedReplay).summary["steps"] == 40
    assert (settings(tmp_path)["priority_alpha"], settings(tmp_path)["storage"]["alpha"]) == (0.25, "none")


def test_a_later_layer_of_settings_overrules_the_other_name():
    tuned = {"epsilon": 0.5, "lr": 0.1}
    assert overruled(rv.DQNConfig, tuned, {"noise": {"epsilon": 0.1}}) == {"lr": 0.1}
    assert overruled(rv.DQNConfig, tuned, {"noise": {"epsilon": "none"}}) == tuned
    assert overruled(rv.DQNConfig, {"noise": {"epsilon": 0.1}}, tuned) == {"noise": {}}


@pytest.mark.parametrize(
    ("agent", "env", "options", "file", "name"),
    [
        ("dqn", "CartPole-v1", {"noise.epsilon": 0.25}, {}, "epsilon"),
        ("mbpo", "Pendulum-v1", {"learner.gamma": 0.25}, {}, "gamma"),
        ("dqn", "CartPole-v1", {"epsilon": 0.25}, {"epsilon": 0.5, "noise": {"epsilon": 0.5}}, "epsilon"),
    ],
)
def test_an_option_overrules_a_preset_or_a_file_under_either_name(agent, env, options, file, name):
    chosen = Recipe.resolve(agent, env, options, file).agent
    assert chosen.source.Config(**chosen.options).record()[name] == 0.25

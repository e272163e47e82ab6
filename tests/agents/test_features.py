"""The manual's table of agents: each tick is shown to work, and each blank to be refused."""

from functools import partial
from pathlib import Path

import pytest
from gymnasium.spaces import Discrete

import reverie as rv
from manual.feature_table import feature_table
from reverie.agents import AGENTS, MODEL_BASED
from reverie.experiment.features import ACTION_SPACES, FEATURES, features_of
from reverie.experiment.recipe import choose_agent
from reverie.testing import Match, Spot
from reverie.testing.checks import usable_spaces
from tests.agents.batches import spec_of
from tests.agents.tasks import Gated, Strict, Walk, random_demos
from tests.agents.test_parts import BASE, WITH_NETWORKS, differs, trained, unmoved

# The feature at zero strength, which takes the same random draws, and at full strength.
STRENGTHS = {
    "augment": [{"augment": {"name": "gaussian-noise", "scale": scale}} for scale in (0.0, 0.5)],
    "noise": [{"noise": {"name": "normal", "scale": scale}} for scale in (0.0, 5.0)],
    "prioritized": [{"prioritized": True, "priority_alpha": alpha} for alpha in (0.0, 1.0)],
    "her": [{"storage": {"name": "her", "share": share}} for share in (0.0, 1.0)],
    "intrinsic": [{"intrinsic": {"name": "rnd", "weight": weight}} for weight in (0.0, 1.0)],
}
MEMORY = {"memory": "gru", "sequence_length": 4}
CELLS = [(name, feature) for name in AGENTS for feature in FEATURES]
TICKS = [(name, feature) for name, feature in CELLS if feature in features_of(choose_agent(name).source)]
BLANKS = [cell for cell in CELLS if cell not in TICKS]

# For each feature, the words of its refusals.
REFUSALS = {
    **dict.fromkeys(ACTION_SPACES, "needs .* actions, but the env's action space is"),
    "pixels": "cannot predict pixels",
    "memory": "Unknown option 'memory'",
    "augment": "Unknown option 'augment'",
    "noise": "Unknown option 'noise'|noise would do nothing",
    "prioritized": "Unknown option 'prioritized'|prioritized would do nothing",
    "her": "Unknown storage 'her'|Unknown option 'storage'|plain reverie.Replay|not work with hindsight"
    "|storage would do nothing",
    "intrinsic": "Unknown option 'intrinsic'|intrinsic would do nothing",
    "demos": "takes no demos",
}


def env_for(name, feature):
    space = usable_spaces(name)[0]
    if feature in ACTION_SPACES:
        return partial(Match, ACTION_SPACES[feature])
    special = {
        "pixels": partial(Spot, space, (12, 12, 3)),
        "masks": lambda: Strict(Gated(Discrete(3, start=-1))),
        "her": partial(Walk, space),
    }
    return special.get(feature, partial(Match, space))


def test_the_manual_shows_the_table():
    manual = Path(__file__).parents[2] / "docs" / "agents.md"
    assert feature_table() in manual.read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "feature"), TICKS)
@pytest.mark.matrix(every=29)
def test_a_tick_works(name, feature, cheaply):
    env = env_for(name, feature)
    if feature == "demos":
        first, second = (trained(name, env, demos=random_demos(env(), seed), **cheaply)[0] for seed in (0, 1))
        assert differs(first, second)
    elif feature == "memory" and name != "dreamer":
        agent, first = trained(name, env, **MEMORY | cheaply)
        assert any(".memory." in key for key in first)
        assert unmoved(agent, first) == []
    elif feature in STRENGTHS:
        without, full = (trained(name, env, **options | cheaply)[0] for options in STRENGTHS[feature])
        assert differs(full, without, "learner." if name in set(MODEL_BASED) & set(WITH_NETWORKS) else "")
    else:
        # These envs raise on an action that is outside their space or their mask.
        learns_by_ppo = name == "dyna" and feature in ("MultiDiscrete", "MultiBinary", "mixed")
        agent, first = trained(name, env, BASE["me-trpo"] if learns_by_ppo else None, **cheaply)
        assert [key for key in unmoved(agent, first) if not key.startswith("world.")] == []
        assert len(unmoved(agent, first)) < len(first)


@pytest.mark.parametrize(("name", "feature"), [cell for cell in BLANKS if cell[1] != "masks"])
def test_a_blank_is_refused(name, feature):
    env = env_for(name, feature)
    options = {"demos": random_demos(env())} if feature == "demos" else STRENGTHS.get(feature, [{}])[-1]
    options = MEMORY if feature == "memory" else options
    with pytest.raises(rv.ReverieError, match=REFUSALS[feature]):
        trained(name, env, **options)


@pytest.mark.parametrize("name", [name for name, feature in BLANKS if feature == "masks"])
def test_an_agent_that_makes_no_choices_refuses_a_mask(name):
    policy = rv.TrainedPolicy(rv.make_agent(name, spec_of(ACTION_SPACES["Box"])), {})
    with pytest.raises(rv.ReverieError, match="action_mask"):
        policy.predict([0.0], action_mask=[1, 0])

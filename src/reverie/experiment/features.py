"""What each agent can do, as its code declares it. `reverie list` and the manual show this."""

from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Tuple

from reverie.agents import AGENTS
from reverie.agents.base import Agent
from reverie.agents.bc import BCConfig
from reverie.agents.configs import OffPolicyConfig, ReplayConfig
from reverie.agents.model_based import ModelBasedAgent
from reverie.experiment.recipe import choose_agent

ACTION_SPACES = {
    "Discrete": Discrete(2),
    "Box": Box(-1, 1, (1,)),
    "MultiDiscrete": MultiDiscrete([2, 2]),
    "MultiBinary": MultiBinary(2),
    "mixed": Tuple([Discrete(2), Box(-1, 1, (1,))]),
}
FEATURES = (*ACTION_SPACES, "pixels", "masks", "augment", "noise", "prioritized", "her", "intrinsic", "demos")


def features_of(agent: type[Agent]) -> list[str]:
    config = agent.Config()
    has = {name: agent.can_use(space) for name, space in ACTION_SPACES.items()}
    has["pixels"] = not issubclass(agent, ModelBasedAgent)
    has["masks"] = has["Discrete"]
    has["augment"] = "augment" in config.fields
    has["noise"] = "noise" in config.fields
    has["prioritized"] = isinstance(config, OffPolicyConfig) and not getattr(config, "is_on_policy", False)
    has["her"] = isinstance(config, ReplayConfig)
    has["intrinsic"] = "intrinsic" in config.fields and not isinstance(config, BCConfig)
    has["demos"] = isinstance(config, ReplayConfig | BCConfig)
    return [name for name in FEATURES if has[name]]


def feature_table() -> str:
    """In Markdown."""
    lines = [f"| Agent | {' | '.join(FEATURES)} |", "|---" + "|:-:" * len(FEATURES) + "|"]
    for name in AGENTS:
        own = features_of(choose_agent(name).source)
        ticks = ["✓" if feature in own else "" for feature in FEATURES]
        lines.append(f"| `{name}` | {' | '.join(ticks)} |")
    return "\n".join(lines)

"""What each agent can do, as its code declares it. `reverie list` and the manual show this."""

from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Tuple

from reverie.agents.base import Agent, OffPolicyConfig

ACTION_SPACES = {
    "Discrete": Discrete(2),
    "Box": Box(-1, 1, (1,)),
    "MultiDiscrete": MultiDiscrete([2, 2]),
    "MultiBinary": MultiBinary(2),
    "mixed": Tuple([Discrete(2), Box(-1, 1, (1,))]),
}
FEATURES = (
    *ACTION_SPACES,
    "pixels",
    "masks",
    "memory",
    "augment",
    "noise",
    "prioritized",
    "her",
    "intrinsic",
    "demos",
)


def features_of(agent: type[Agent]) -> list[str]:
    config = agent.Config()
    is_offline = agent.flow == "offline"
    has = {name: agent.can_use(space) for name, space in ACTION_SPACES.items()}
    has["pixels"] = agent.takes_images
    has["masks"] = has["Discrete"]
    has["memory"] = "sequence_length" in config.fields
    has["augment"] = "augment" in config.fields
    has["noise"] = "noise" in config.fields and not is_offline
    has_replay = "warmup_steps" in config.fields and not is_offline
    is_off_policy = isinstance(config, OffPolicyConfig) and not getattr(config, "is_on_policy", False)
    has["prioritized"] = has_replay and is_off_policy
    has["her"] = has_replay and agent.flow != "world-model"
    has["intrinsic"] = "intrinsic" in config.fields and not is_offline
    has["demos"] = has_replay or is_offline
    return [name for name in FEATURES if has[name]]

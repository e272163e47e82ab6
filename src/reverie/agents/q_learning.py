"""What DQN and IQN share."""

from typing import Any, ClassVar

from gymnasium.spaces import Discrete
from torch import nn

from reverie.agents.base import Agent
from reverie.agents.configs import QLearningConfig
from reverie.core.counters import Counters
from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.core.tree import Tree
from reverie.explore.noise import build_noise
from reverie.nets.action_values import Chooser, QNetwork
from reverie.nets.layers import Target


class QLearner(Agent):
    """Scores each choice of a Discrete space, and copies its network to a `target` at intervals."""

    Config: ClassVar[Any] = QLearningConfig
    action_spaces = (Discrete,)
    joint_actions = False
    default_num_envs = 4
    target: Target

    def __init__(self, spec: Spec, config: QLearningConfig | None = None) -> None:
        super().__init__(spec, config)
        self.noise = build_noise(self.config.noise, spec.action_space, self.config.epsilon)
        self.chooser = Chooser(spec.action_space)

    def build_q_network(self, encoder: nn.Module, features: int, width: int = 1) -> QNetwork:
        config = self.config
        noise_scale = config.noise_scale if config.noisy else None
        sizes = (features, config.hidden, self.chooser.choices, width)
        network = config.network.build(encoder, *sizes, config.dueling, noise_scale, config.layer_norm)
        if not isinstance(network, QNetwork):
            raise ReverieError(f"The network {config.network.name} is not a subclass of reverie.QNetwork.")
        return network

    def initial(self, n: int) -> Tree:
        return self.noise.initial(n)

    def step_schedules(self, counters: Counters) -> None:
        super().step_schedules(counters)
        self.target.copy_on_crossing(counters.steps, self.config.target_every)

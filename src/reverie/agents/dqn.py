"""Deep Q-learning (Mnih et al. 2015) with double Q targets (van Hasselt et al. 2016)."""

import torch
from gymnasium.spaces import Discrete
from torch import Tensor
from torch.nn import functional

from reverie.agents.base import Agent
from reverie.agents.configs import OffPolicyConfig
from reverie.core import spaces
from reverie.core.options import option
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.returns import bootstrap, n_step_return
from reverie.core.schedules import Schedule
from reverie.core.status import Status
from reverie.core.tree import Tree
from reverie.nets.layers import MLP, Target
from reverie.nets.networks import Network
from reverie.nets.optim import Adam, Rate


class DQNConfig(OffPolicyConfig):
    batch_size: int = option(128)
    hidden: tuple[int, ...] = option((128, 128))
    n_step: int = option(3)
    updates_per_step: float = option(0.25)
    max_grad_norm: float | None = option(10.0)
    epsilon: Schedule = option("linear:1:0.05:20%", "Share of actions that are random.", low=0, high=1)
    target_every: int = option(100, "Real steps between copies to the target network.", low=1)
    double_q: bool = option(True, "Choose the next action with the online network.")
    layer_norm: bool = option(True, "Normalise the hidden layers, which keeps values from running away.")


class DQN(Agent):
    """Off-policy, for Discrete actions."""

    Config = DQNConfig
    config: DQNConfig
    action_spaces = (Discrete,)
    joint_actions = False
    default_num_envs = 4

    def __init__(self, spec: Spec, config: DQNConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        (self.choices,), (self.first_choice,) = spaces.categories(spec.action_space)  # type: ignore[arg-type]
        (encoder,), features = self.build_encoders()
        head = MLP(features, config.hidden, self.choices, layer_norm=config.layer_norm, output_gain=0.01)
        self.network = Network(encoder, head)
        self.target = Target(self.network)
        self.target_copies = 0
        self.epsilon = Rate(config.epsilon)
        self.optimizer = Adam(self.network.parameters(), config.lr, max_grad_norm=config.max_grad_norm)

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        choice = self.network(self.inputs(step.obs)).argmax(1)
        if explore:
            strays = torch.rand(choice.shape, device=choice.device) < self.epsilon.value
            choice = torch.where(strays, torch.randint_like(choice, self.choices), choice)
        return Decision(choice + self.first_choice), carry

    def follow(self, status: Status) -> None:
        super().follow(status)
        # Steps arrive many at a time, so look for a crossing rather than for a multiple.
        due = status.steps // self.config.target_every
        if due > self.target_copies:
            self.target_copies = due
            self.target.follow()

    def update(self, batch: Transitions) -> Metrics:
        target = self.target_values(batch)
        choice = (batch.action - self.first_choice).unsqueeze(1)
        q = self.network(self.inputs(batch.obs)).gather(1, choice).squeeze(1)
        # Squared error, because its minimum is the mean return. Huber's is biased by a rare large reward.
        loss = functional.mse_loss(q, target)
        self.optimizer.minimize(loss)
        return {"q_loss": loss.detach(), "q": q.detach().mean(), "epsilon": self.epsilon.value}

    @torch.no_grad()
    def target_values(self, batch: Transitions) -> Tensor:
        following = self.inputs(batch.next_obs)
        next_q = self.target(following)
        with self.acting():
            judge = self.network(following) if self.config.double_q else next_q
        next_value = next_q.gather(1, judge.argmax(1, keepdim=True)).squeeze(1)
        rewards, discount = n_step_return(
            self.rewards(batch.reward), batch.cont, batch.valid, self.config.gamma
        )
        return bootstrap(rewards, discount, next_value)

    def value(self, obs: Tree) -> Tensor:
        """The best action's value for raw observations, in the units of the rewards that it learns from."""
        return self.network(self.inputs(obs)).amax(1)

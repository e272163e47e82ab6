"""Parallelised Q-learning (Gallici et al. 2025): layer norm in place of a replay and a target network."""

from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.nn import functional

from reverie.agents.base import OnPolicyConfig
from reverie.agents.dqn import DQNConfig
from reverie.agents.memory import MemoryOptions, RememberingAgent
from reverie.agents.modes import eval_mode
from reverie.core.masks import masked
from reverie.core.options import option
from reverie.core.parts import Part
from reverie.core.records import Decision, Metrics, Rollout, Spec, Step
from reverie.core.returns import lambda_returns
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.explore.noise import build_noise
from reverie.nets.action_values import Chooser, QNetwork, pick
from reverie.nets.optim import build_adam


class PQNConfig(MemoryOptions, OnPolicyConfig):
    lr: Schedule = option("linear:1e-3:1e-4")
    batch_size: int = option(64)
    hidden: tuple[int, ...] = option((128, 128))
    rollout_steps: int = option(256)
    max_grad_norm: float | None = option(10.0)
    epochs: int = option(4, "Passes over each rollout.", low=1, high=1000)
    q_lambda: float = option(0.65, "The lambda of its Q(lambda) returns.", low=0, high=1)
    noise: Part = DQNConfig.noise
    epsilon: Schedule = DQNConfig.epsilon


class PQN(RememberingAgent):
    """Q-learning on fresh rollouts, for Discrete actions. It suits many slots, and needs little memory."""

    Config = PQNConfig
    config: PQNConfig
    action_spaces = (Discrete,)
    joint_actions = False
    takes_padded_rollouts = True
    default_steps = 200_000
    default_num_envs = 16

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        config = super().resolve_config(spec, config)
        if config.encoder.name == "nature":
            return config.replace(encoder={"norm": "all"} | config.encoder.as_table())
        return config

    def __init__(self, spec: Spec, config: PQNConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.chooser = Chooser(spec.action_space)
        self.noise = build_noise(config.noise, spec.action_space, config.epsilon)
        (encoder,), features = self.build_encoders()
        if not config.hidden and not any(isinstance(layer, nn.LayerNorm) for layer in encoder.modules()):
            # With no target network, normalised features are all that keeps the values from running away.
            encoder = nn.Sequential(encoder, nn.LayerNorm(features))
        sizes = (features, config.hidden, self.chooser.choices)
        self.network = QNetwork(encoder, *sizes, width=1, dueling=False, noise_scale=None, layer_norm=True)
        self.optimizer = build_adam(config, self.network.parameters())

    def initial_noise(self, n: int) -> Tree:
        return self.noise.initial(n)

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        values = self.network(self.inputs(step.obs)).squeeze(2)
        if explore:
            values, carry = self.noise(values, step, carry)
        return self.chooser.best(values, step), carry

    def update(self, batch: Rollout) -> Metrics:
        config = self.config
        rows = self.rows_of(batch, self.graphs)
        if not rows.size:
            return {}
        with torch.no_grad(), eval_mode(self):
            rewards = self.rewards(batch.steps.reward)
            best = rows.values(self.value)
            targets = lambda_returns(
                rewards, batch.steps.cont, best, batch.valid, config.gamma, config.q_lambda
            )
        columns = rows.at_ends({"index": self.chooser.index(batch.decisions.action), "target": targets})
        loss, q = rows.run_epochs(self._update_minibatch, columns, config.epochs, config.batch_size)
        self.finish_rollout(batch)
        return {"q_loss": loss, "q": q.mean(), **self.noise.metrics()}

    def _update_minibatch(self, minibatch: dict[str, Tree]) -> tuple[Tensor, Tensor]:
        q = pick(self.network(self.inputs(minibatch["obs"])), minibatch["index"]).squeeze(1)
        loss = functional.mse_loss(q, minibatch["target"])
        self.optimizer.minimize(loss)
        return loss.detach(), q.detach()

    def value(self, obs: Tree, mask: Tensor | None = None) -> Tensor:
        """The best action's value for raw observations, in the units of the rewards that it learns from."""
        return masked(self.network(self.inputs(obs)).squeeze(2), mask).amax(1)

"""Deep Q-learning (Mnih et al. 2015), with the switches that make up Rainbow (Hessel et al. 2018)."""

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from reverie.agents.base import OffPolicyConfig
from reverie.agents.capturing import captured
from reverie.agents.memory import RememberingAgent, ReplayedMemoryOptions
from reverie.agents.modes import eval_mode
from reverie.core.counters import Counters
from reverie.core.errors import ReverieError
from reverie.core.losses import categorical_projection, spread_atoms
from reverie.core.masks import masked
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.returns import bootstrap, n_step_return
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.explore.noise import NOISES, build_noise
from reverie.nets.action_values import Q_NETWORKS, Chooser, build_q_network, pick
from reverie.nets.layers import Target
from reverie.nets.optim import build_adam


class DQNConfig(ReplayedMemoryOptions, OffPolicyConfig):
    batch_size: int = option(128)
    hidden: tuple[int, ...] = option((128, 128))
    n_step: int = option(3)
    updates_per_step: float = option(0.25)
    max_grad_norm: float | None = option(10.0)
    noise: Part = part("epsilon-greedy", NOISES, "How it explores.")
    epsilon: Schedule = option(
        "linear:1:0.05:20%", "For epsilon-greedy: the chance of a random action.", low=0, high=1
    )
    target_every: int = option(100, "Real steps between copies to the target network.", low=1)
    network: Part = part(
        "double-q", Q_NETWORKS, "double-q: the online network picks the next action; single-q: the target."
    )
    dueling: bool = option(False, "A dueling head: a state's value apart from its actions' advantages.")
    noisy: bool = option(False, "Noisy nets: explore through learned noise on the head's weights.")
    noise_scale: float = option(
        0.1, "With noisy: sigma_0, the noise's first size. It is not noise.scale.", low=0
    )
    layer_norm: bool = option(True, "Layer normalisation, which keeps values from diverging.")
    adam_eps: float = option(1e-8, "Adam's epsilon. A larger one damps the steps of tiny gradients.", above=0)
    categorical: bool = option(False, "Learn the distribution of returns on a grid of atoms (C51).")
    atoms: int = option(51, "Atoms of the categorical head.", low=2, high=1001)
    v_min: float = option(-100.0, "The lowest atom, in the units of the rewards that it learns from.")
    v_max: float = option(100.0, "The highest atom.")
    even_atoms: bool = option(False, "Space the atoms evenly, as C51 does, not more densely near 0.")

    def check(self) -> None:
        if self.v_min >= self.v_max:
            raise ReverieError(f"v_min must lie below v_max, but they are {self.v_min} and {self.v_max}.")


class DQN(RememberingAgent):
    """Deep Q-learning: off-policy, for Discrete actions."""

    Config = DQNConfig
    config: DQNConfig
    action_spaces = (Discrete,)
    joint_actions = False
    default_num_envs = 4

    def __init__(self, spec: Spec, config: DQNConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.noise = build_noise(config.noise, spec.action_space, config.epsilon)
        self.chooser = Chooser(spec.action_space)
        (encoder,), features = self.build_encoders()
        width = config.atoms if config.categorical else 1
        self.network = build_q_network(config, encoder, features, self.chooser.choices, width)
        self.target = Target(self.network)
        atoms = spread_atoms(config.v_min, config.v_max, config.atoms, config.even_atoms)
        self.atoms = nn.Buffer(atoms, persistent=False)
        self.optimizer = build_adam(config, self.network.parameters(), eps=config.adam_eps)

    def initial_noise(self, n: int) -> Tree:
        return self.noise.initial(n)

    def step_schedules(self, counters: Counters) -> None:
        super().step_schedules(counters)
        self.target.copy_on_crossing(counters.steps, self.config.target_every)

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        values = self._means(self.network(self.inputs(step.obs), explore))
        if explore:
            values, carry = self.noise(values, step, carry)
        return self.chooser.best(values, step), carry

    @captured
    def update(self, batch: Transitions) -> Metrics:
        target = self.target_values(batch)
        scores = pick(self.network(self.inputs(batch.obs), True), self.chooser.index(batch.action))
        metrics: Metrics = {"q": self._means(scores.detach()).mean()} | self.noise.metrics()
        if self.config.categorical:
            metrics["edge_mass"] = (target[:, 0] + target[:, -1]).mean()
            loss = self.compute_categorical_loss(batch, scores, target)
        else:
            loss = self.compute_q_loss(batch, scores.squeeze(1) - target)
        self.optimizer.minimize(loss)
        return {"q_loss": loss.detach()} | metrics

    def compute_q_loss(self, batch: Transitions, td_errors: Tensor) -> Tensor:
        """The mean square of the `[B]` values less their targets. It is not used with `categorical`."""
        # Its minimum is the mean return. That of Huber's loss is biased by a rare large reward.
        return batch.weighted_mean(td_errors.square(), td_errors)

    def compute_categorical_loss(self, batch: Transitions, logits: Tensor, target: Tensor) -> Tensor:
        """With `categorical`: the KL divergence of `[B, atoms]` logits from their target probabilities."""
        # It has cross-entropy's gradient, and is 0 for a transition that is fully learned.
        divergences = (torch.xlogy(target, target) - target * logits.log_softmax(1)).sum(1)
        return batch.weighted_mean(divergences, divergences)

    @torch.no_grad()
    def target_values(self, batch: Transitions) -> Tensor:
        """The `[B]` targets r + gamma * Q'(s', best a'); with the categorical head, `[B, atoms]` masses."""
        next_obs = self.inputs(batch.next_obs)
        scores = self.target(next_obs)
        with eval_mode(self):
            ranking = self.network(next_obs) if self.network.picks_next_action else scores
        best = pick(scores, masked(self._means(ranking), batch.next_action_mask).argmax(1))
        rewards = self.rewards(batch.reward)
        reward, discount = n_step_return(rewards, batch.cont, batch.valid, self.config.gamma)
        if self.config.categorical:
            return categorical_projection(best.softmax(1), self.atoms, reward, discount)
        return bootstrap(reward, discount, best.squeeze(1))

    def value(self, obs: Tree) -> Tensor:
        """The best action's value for raw observations, in the units of the rewards that it learns from."""
        return self._means(self.network(self.inputs(obs))).amax(1)

    def return_distribution(self, obs: Tree, mask: Tensor | None = None) -> tuple[Tensor, Tensor] | None:
        if not self.config.categorical:
            return None
        scores = self.network(self.inputs(obs))
        probabilities = pick(scores, masked(self._means(scores), mask).argmax(1)).softmax(1)
        return (self.atoms / self.rewards.scale).expand_as(probabilities), probabilities

    def _means(self, scores: Tensor) -> Tensor:
        return (scores.softmax(-1) * self.atoms).sum(-1) if self.config.categorical else scores.squeeze(-1)


class RainbowConfig(DQNConfig):
    batch_size: int = option(64)
    categorical: bool = option(True)
    dueling: bool = option(True)
    noisy: bool = option(True)
    prioritized: bool = option(True)
    epsilon: Schedule = option(0.0)


class Rainbow(DQN):
    """DQN with every switch on: dueling, noisy nets, the categorical head and priorities."""

    Config = RainbowConfig

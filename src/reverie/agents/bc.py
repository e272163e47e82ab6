"""Behaviour cloning (Pomerleau 1988): the recorded actions are made as likely as can be."""

from torch import Tensor

from reverie.agents.base import AgentConfig
from reverie.agents.capturing import captured
from reverie.agents.memory import RememberingAgent, ReplayedMemoryOptions
from reverie.core.errors import ReverieError
from reverie.core.masks import mask_of
from reverie.core.options import option
from reverie.core.parts import Part, part
from reverie.core.records import Decision, Metrics, Spec, Step, Transitions
from reverie.core.schedules import Schedule
from reverie.core.tree import Tree
from reverie.nets.distributions import DISTRIBUTIONS
from reverie.nets.layers import MLP, Activation
from reverie.nets.networks import Actor
from reverie.nets.optim import build_adam

REWARD_OPTIONS = ("gamma", "normalize_reward", "clip_reward", "intrinsic", "reward_free")


class BCConfig(ReplayedMemoryOptions, AgentConfig):
    lr: Schedule = option("linear:3e-3:0")
    max_grad_norm: float | None = option(1.0)
    activation: Activation = option("tanh", "Activation of the hidden layers.")
    distribution: Part = part("auto", DISTRIBUTIONS, "The policy's distribution over actions.")
    weight_decay: float = option(0.0, "Weight decay, against overfitting a few demos.", low=0)

    def check(self) -> None:
        for name in REWARD_OPTIONS:
            field = self.fields[name]
            if getattr(self, name) != field.validate(name, field.default):
                raise ReverieError(f"{name} would do nothing, since bc learns from no reward.")


class BC(RememberingAgent):
    """Behaviour cloning: it imitates `demos`, for every kind of action, and takes no real step."""

    Config = BCConfig
    config: BCConfig
    flow = "offline"
    default_steps = 5000

    def __init__(self, spec: Spec, config: BCConfig | None = None) -> None:
        super().__init__(spec, config)
        config = self.config
        self.distribution = self.build_distribution()
        (encoder,), features = self.build_encoders()
        self.network = Actor()
        self.network.encoder = encoder
        self.network.actor = MLP(
            features, config.hidden, self.distribution.inputs, activation=config.activation, output_gain=0.01
        )
        self.optimizer = build_adam(config, self.parameters(), weight_decay=config.weight_decay)

    def decide(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        return self.distribution.decide(self.policy(step.obs, mask_of(step)), explore), carry

    def policy(self, obs: Tree, mask: Tensor | None) -> Tensor:
        return self.distribution.apply_mask(self.network.policy(self.inputs(obs)), mask)

    def update_normalizers(self, steps: Step) -> None:
        self.inputs.observe(steps)

    @captured
    def update(self, batch: Transitions) -> Metrics:
        params = self.policy(batch.obs, batch.action_mask)
        loss = -self.distribution.log_prob(params, self.distribution.sample_of(batch.action)).mean()
        self.optimizer.minimize(loss)
        return {"policy_loss": loss.detach()}

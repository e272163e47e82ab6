"""All of Dreamer's world model: its encoder, RSSM and heads, and the `Model` that steps them."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from reverie.core import masks, spaces, tree
from reverie.core.records import History, Prediction, Rollout, Spec
from reverie.core.tree import Tree
from reverie.models.audit import Foresight
from reverie.models.base import Model
from reverie.models.latent import CONT_BIAS
from reverie.models.rssm import RSSM, Sizes, perceptron
from reverie.nets.actions import ActionFeatures
from reverie.nets.decoders import Decoder, restore, uncentered
from reverie.nets.features import Inputs, Pixels
from reverie.nets.normalizers import Rewards
from reverie.nets.value_codecs import TwoHot


class DreamNetworks(nn.Module):
    weight_roles: ClassVar = {"encoder": ("encoder",)}

    def __init__(
        self, spec: Spec, inputs: Inputs, encoder: nn.Module, features: int, sizes: Sizes, codec: TwoHot
    ) -> None:
        super().__init__()
        self.actions = ActionFeatures(spec.action_space)
        self.encoder = encoder
        self.rssm = RSSM(features, self.actions.size, sizes)
        size = self.rssm.state_size
        self.decoder = Decoder(size, sizes.hidden, inputs, spec.observation_space)
        self.outcomes = perceptron(size, sizes.hidden[:1], codec.width + 1, output_gain=0)
        self.choices = masks.Choices(spec.action_space)
        if self.choices.width:
            self.allowed = perceptron(size, sizes.hidden[:1], self.choices.width, output_gain=0)

    def observe(self, history: History, draws: bool) -> tuple[Tensor, Tensor]:
        """Of a history of inputs: each step's state, and its posterior's logits."""
        return self.rssm.observe(self.encoder(history.obs), history, draws)

    def outcome(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the reward for arriving in each state, and the logit of going on from it."""
        outputs = self.outcomes(states)
        return outputs[:, :-1], outputs[:, -1] + CONT_BIAS

    def mask(self, states: Tensor) -> Tensor:
        """The choices that are likely to be allowed, and at least the likeliest of each component."""
        logits = self.allowed(states)
        return (logits > 0) | (logits == self.choices.highest(logits))


class TaskReward(nn.Module):
    """Predicts the env's own reward, which is not the agent's if that is clipped or holds a bonus."""

    def __init__(self, state_size: int, sizes: Sizes, rewards: Rewards) -> None:
        super().__init__()
        # The scale of clipped rewards says nothing of the size of whole ones.
        self.codec = TwoHot.for_rewards(rewards.normalize and not rewards.clip)
        self.head = perceptron(state_size, sizes.hidden[:1], self.codec.width, output_gain=0)
        self.is_fitted = nn.Buffer(torch.tensor(False))

    def forward(self, states: Tensor, scale: Tensor) -> Tensor:
        return self.codec.values(self.head(states)) / scale

    def loss(self, states: Tensor, reward: Tensor, scale: Tensor) -> Tensor:
        """It leaves the states alone, so a reward-free agent stays so."""
        self.is_fitted.fill_(True)
        return self.codec.losses(self.head(states.detach()), reward * scale).mean()


class Dream(Model):
    """In the env's own units. An episode starts from the posterior of a real first observation."""

    def __init__(
        self, spec: Spec, networks: DreamNetworks, task_reward: TaskReward, inputs: Inputs, rewards: Rewards
    ) -> None:
        super().__init__(spec)
        self.task_reward = task_reward
        self.networks = networks
        self.inputs = inputs
        self.rewards = rewards

    def encode(self, obs: Tree) -> Tensor:
        first = torch.ones(tree.count_rows(obs), 1, dtype=torch.bool, device=tree.leaves(obs)[0].device)
        no_action = torch.zeros(len(first), self.networks.actions.size, device=first.device)
        history = History(obs=obs, previous_action=no_action, restarts=first)
        return self.networks.observe(self.inputs(history), draws=False)[0]

    def decode(self, state: Tensor) -> Tree:
        return restore(self.inputs, self.networks.decoder(state), self.spec.observation_space)

    def predict(self, state: Tensor, action: Tree) -> Prediction:
        return self._predict(state, action, draws=True)

    def predict_members(self, state: Tensor, action: Tree, draws: int = 0) -> Prediction:
        return self._predict(state, action, draws > 0)

    def _predict(self, state: Tensor, action: Tree, draws: bool) -> Prediction:
        networks = self.networks
        state = networks.rssm.imagine(state, networks.actions(action), draws)
        _, cont_logit = networks.outcome(state)
        reward = self.task_reward(state, self.rewards.scale)
        return Prediction(state=state, reward=reward, cont=cont_logit.sigmoid())

    def foresee(self, rollout: Rollout, context: int) -> Foresight:
        """It sees the rows up to `context`, and then only the actions."""
        steps, actions = rollout.steps, rollout.decisions.action
        obs, action, first = tree.map_leaves(
            lambda leaf: leaf[: context + 1].transpose(0, 1).flatten(0, 1), (steps.obs, actions, steps.first)
        )
        previous_action = torch.where(first.unsqueeze(1), 0.0, self.networks.actions(action))
        history = History(obs=obs, previous_action=previous_action, restarts=first.view(-1, context + 1))
        state = self.networks.observe(self.inputs(history), draws=False)[0][context :: context + 1]
        predictions = []
        for row in range(context + 1, len(steps.first)):
            predictions.append(
                self.predict_members(state, tree.map_leaves(lambda leaf, at=row: leaf[at], actions))
            )
            state = predictions[-1].state
        ahead = tree.concatenate(*predictions)
        real = self.inputs(tree.map_leaves(lambda leaf: leaf[context + 1 :].flatten(0, 1), steps.obs))
        decoded = self.networks.decoder(ahead.state)
        found: Any = (
            tree.flatten_rows(real),
            tree.flatten_rows(decoded),
            ahead.reward,
            self._images(real, decoded),
        )
        real, decoded, reward, images = tree.map_leaves(
            lambda rows: rows.unflatten(0, (len(predictions), -1)), found
        )
        names = [".".join(map(str, path)) or "input" for path in self.inputs.paths]
        sizes = [math.prod(shape) for shape in self.networks.decoder.shapes]
        parts = dict(zip(names, sizes, strict=True))
        return Foresight(parts=parts, real=real, predicted=decoded, reward=reward, images=images)

    def _images(self, *batches: Tree) -> tuple[Tensor, ...] | None:
        """The newest frame of the first image among the inputs."""
        for path, converter in zip(self.inputs.paths, self.inputs.converters, strict=True):
            if isinstance(converter, Pixels):
                channels = converter.frame_shape[1]
                return tuple(uncentered(converter, spaces.at(each, path))[:, -channels:] for each in batches)
        return None

"""Writing a Stable-Baselines3 model's weights into one of our agents."""

import math
from typing import Any

import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict
from torch import Tensor
from torch.nn import functional

from reverie.core import spaces
from reverie.experiment.sb3.archive import Archive
from reverie.experiment.sb3.options import ON_POLICY, actor_layers, layers_under, widths_of
from reverie.nets.actions import BoxScale
from reverie.nets.encoders import Combined, Identity
from reverie.nets.image_encoders import Nature
from reverie.nets.layers import MLP

Layer = tuple[Tensor, Tensor]
"""A weight of `[inputs, outputs]`, and a bias."""


class Weights:
    """`stored` is the observation space as the file has it, with a Dict in its network's order."""

    def __init__(self, archive: Archive, agent: Any, stored: Space) -> None:
        self.archive = archive
        self.agent = agent
        self.stored = stored

    @torch.no_grad()
    def write(self) -> bool:
        """Returns whether the critics were written too. Ours have the actor's widths, and theirs may not."""
        network, name = self.agent.network, self.archive.agent
        actor = actor_layers(self.archive)
        if name == "dqn":
            self._write_mlp(
                network.head, [self._layers(actor, self._write_encoder(network.encoder, "q_net."))]
            )
            return True
        if name in ON_POLICY:
            layers = self._layers(actor, self._write_encoder(network.encoder, self._prefix("pi_")))
            self._write_mlp(network.actor, [self._in_action_units(layers)])
            critics = [[*layers_under(self.archive, "mlp_extractor.value_net"), "value_net"]]
            encoder, head, prefix = (
                network.critic_encoder or network.encoder,
                network.critic,
                self._prefix("vf_"),
            )
        else:
            layers = self._layers(actor, self._write_encoder(network.actor.encoder, "actor."))
            if name == "sac":
                (spread,) = self._layers(
                    ["actor.log_std"], self._columns(network.actor.encoder) if len(layers) == 1 else None
                )
                layers[-1] = (
                    torch.cat([layers[-1][0], spread[0]], dim=1),
                    torch.cat([layers[-1][1], spread[1]]),
                )
            self._write_mlp(network.actor.head, [layers])
            critics = [
                layers_under(self.archive, f"critic.qf{number}") for number in range(network.critic_count)
            ]
            encoder, head, prefix = network.critics.encoder, network.critics.head, "critic."
        if widths_of(self.archive, critics[0]) != widths_of(self.archive, actor):
            return False
        columns = self._write_encoder(encoder, prefix)
        self._write_mlp(head, [self._layers(each, columns) for each in critics])
        return True

    def _prefix(self, own: str) -> str:
        """Files from before Stable-Baselines3 1.7 have only the extractor that is shared."""
        return (
            own if any(name.startswith(f"{own}features_extractor.") for name in self.archive.weights) else ""
        )

    def _layers(self, names: list[str], columns: Tensor | None) -> list[Layer]:
        """The first one takes our features' order. A critic's action comes after them in both."""
        layers = [
            (self.archive.weights[f"{name}.weight"].T, self.archive.weights[f"{name}.bias"]) for name in names
        ]
        weight, bias = layers[0]
        if columns is not None:
            layers[0] = (torch.cat([weight[columns], weight[len(columns) :]]), bias)
        return layers

    def _in_action_units(self, layers: list[Layer]) -> list[Layer]:
        """Their Gaussian is over the env's own units, and ours over -1 to 1."""
        space = self.agent.spec.action_space
        if not isinstance(space, Box):
            return layers
        scale = BoxScale(space)
        weight, bias = layers[-1]
        self.agent.distribution.log_std.copy_(self.archive.weights["log_std"] - scale.half_range.log())
        return [*layers[:-1], (weight / scale.half_range, (bias - scale.center) / scale.half_range)]

    def _write_mlp(self, mlp: MLP, members: list[list[Layer]]) -> None:
        for names, *layers in zip(mlp.layers, *members, strict=True):
            for name, values in zip(names, zip(*layers, strict=True), strict=True):
                ours = mlp.get_parameter(name)
                ours.copy_(torch.stack(values).reshape(ours.shape))

    def _write_encoder(self, encoder: Any, owner: str) -> Tensor | None:
        """Returns, for each of our features, its place among theirs."""
        prefix = f"{owner}features_extractor"
        if isinstance(encoder, Nature):
            self._write_nature(encoder, prefix, spaces.shape_of(self.stored))
        elif isinstance(encoder, Combined):
            for (key,), part in zip(encoder.paths, encoder.encoders, strict=True):
                if isinstance(part, Nature):
                    self._write_nature(part, f"{prefix}.extractors.{key}", self.stored[key].shape)  # type: ignore[index]
        return self._columns(encoder)

    def _columns(self, encoder: Any) -> Tensor | None:
        if not isinstance(self.stored, Dict):
            return None
        sizes = {key: math.prod(leaf.shape) for (key,), leaf in spaces.leaves(self.agent.inputs.space)}
        if not isinstance(encoder, Identity):
            images = [
                key for key, part in zip(sizes, encoder.encoders, strict=True) if isinstance(part, Nature)
            ]
            sizes |= dict.fromkeys(images, self.agent.config.encoder.keywords()["features"])
        theirs = torch.arange(sum(sizes.values())).split([sizes[key] for key in self.stored])
        by_key = dict(zip(self.stored, theirs, strict=True))
        return torch.cat([by_key[key] for key in sizes])

    def _write_nature(self, encoder: Any, prefix: str, shape: tuple[int, ...]) -> None:
        """Ours pads an image until the strides meet all of it. The cells that this adds get no weight."""
        weights = self.archive.weights
        convolutions = [
            layer for layer in encoder.convolutions.modules() if isinstance(layer, torch.nn.Conv2d)
        ]
        if [layer.kernel_size[0] for layer in convolutions] != [8, 4, 3]:
            raise self.archive.refusal(f"its image of {shape} is too large for our encoder nature")
        sides = list(shape[1:])
        padded = [sides[0] + encoder.padding[3], sides[1] + encoder.padding[1]]
        for number, layer in enumerate(convolutions):
            layer.load_state_dict(
                {part: weights[f"{prefix}.cnn.{2 * number}.{part}"] for part in ("weight", "bias")}
            )
            sides, padded = (
                [(side - layer.kernel_size[0]) // layer.stride[0] + 1 for side in each]
                for each in (sides, padded)
            )
        maps = weights[f"{prefix}.linear.0.weight"].unflatten(1, (-1, *sides))
        maps = functional.pad(maps, (0, padded[1] - sides[1], 0, padded[0] - sides[0]))
        linear = encoder.projection[0]
        linear.weight.copy_(maps.permute(0, 2, 3, 1).flatten(1))
        linear.bias.copy_(weights[f"{prefix}.linear.0.bias"])

"""What lies between raw data and an agent's networks: the choices that follow from the env, and the parts."""

from typing import Any

from reverie.core import spaces
from reverie.core.devices import has_bf16
from reverie.core.errors import warn
from reverie.core.imports import is_built_in
from reverie.core.parts import if_auto
from reverie.core.protocols import declares
from reverie.core.records import Spec
from reverie.explore.augment import Augment, usual_augmentation
from reverie.nets.encoders import IMAGE_ENCODERS, usual_encoder
from reverie.nets.features import Inputs, is_image
from reverie.nets.normalizers import Rewards

# A smaller image gains nothing, and an encoder of a user's soon narrows it to the maps that bf16 gets wrong.
SMALLEST_BF16_SIDE = 16


def has_images(spec: Spec) -> bool:
    return any(is_image(leaf, spec.frame_stack) for _, leaf in spaces.leaves(spec.observation_space))


def with_shared_encoder(spec: Spec, config: Any) -> Any:
    """Convolutions are too costly to run for the actor and again for its critics."""
    if config.critic_only and config.given.get("shared_encoder") is None:
        return config.replace(shared_encoder=False)
    return config.replace(shared_encoder=has_images(spec)) if config.shared_encoder is None else config


def resolve_config(spec: Spec, config: Any, image_encoder: str) -> Any:
    """What is inferred here goes into the settings, so that a saved policy never infers it again."""
    inputs = Inputs(spec.observation_space, layout=config.image_layout, frame_stack=spec.frame_stack)
    augmentation = usual_augmentation(inputs.frame_shapes(spec.frame_stack)) if config.augments else "none"
    chosen: dict[str, Any] = if_auto(
        config, encoder=usual_encoder(inputs.space, image_encoder), augment=augmentation
    )
    if len(inputs.layouts) == 1:
        (chosen["image_layout"],) = inputs.layouts
    if config.precision == "auto":
        chosen["precision"] = _usual_precision(spec, inputs)
    return config.replace(**chosen)


def build(spec: Spec, config: Any, agent: type) -> tuple[Inputs, Rewards]:
    if config.precision == "bf16" and not has_bf16(spec.device):
        warn(f"This {spec.device.type} has no bf16, so it is emulated. precision='fp32' will be faster.")
    inputs = Inputs(
        spec.observation_space,
        normalize=config.normalize_obs,
        center_images=config.center_images,
        scale_images=config.scale_images,
        layout=config.image_layout,
        frame_stack=spec.frame_stack,
    )
    convolves = is_built_in(agent) and config.encoder.name in (*IMAGE_ENCODERS, "combined")
    if convolves:
        inputs.lay_out_for_convolutions()
    if config.augment.members:
        inputs.augment = Augment(config.augment, inputs.frame_shapes(spec.frame_stack), keep_layout=convolves)
    rewards = Rewards(
        spec.num_envs,
        config.gamma,
        normalize=config.normalize_reward and not config.reward_free,
        clip=config.clip_reward,
        # Real steps seldom reach a goal and relabelled ones often do, so rare rewards are not small ones.
        magnify=not ("storage" in config.fields and declares(config.storage.source, "relabels_goals")),
    )
    return inputs, rewards


def _usual_precision(spec: Spec, inputs: Inputs) -> str:
    """Small networks are bound by the cost of each call, and casting only adds calls."""
    sides = [min(each.shape[1:]) for each in inputs.pixels()]
    if min(sides, default=0) >= SMALLEST_BF16_SIDE and has_bf16(spec.device):
        return "bf16"
    return "tf32" if spec.device.type == "cuda" else "fp32"

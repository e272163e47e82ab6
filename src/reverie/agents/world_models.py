"""What TD-MPC2 and Dreamer both settle before training."""

import math
from typing import Any

from reverie.agents.base import Agent
from reverie.core.devices import check_fits
from reverie.core.errors import ReverieError
from reverie.core.parts import if_auto
from reverie.core.records import Spec
from reverie.nets.features import Inputs

# DrQ shifts an image of 84 pixels by up to 4.
SIDES_IN_A_SHIFT = 21
# Of each number of an image in a batch: its floats, the activations that follow from it, and their gradients.
BYTES_FOR_A_PIXEL = 64


def fitted_to_episodes(spec: Spec, config: Any, name: str) -> Any:
    """The option `name` is a sequence's length. Its default shrinks to the env's time limit."""
    length, limit = getattr(config, name), spec.max_episode_steps
    if limit is None or length <= limit:
        return config
    least = config.fields[name].low
    if name in config.given and length > least:
        raise ReverieError(
            f"{name} is {length}, but no episode has over {limit} steps. Lower it to {max(limit, least)}."
        )
    return config.replace(**{name: max(limit, least)})


def with_small_shifts(spec: Spec, config: Any) -> Any:
    """`augment="auto"` shifts images, by about a twentieth of their side."""
    images = Inputs(spec.observation_space, layout=config.image_layout, frame_stack=spec.frame_stack).pixels()
    if not images or config.augment.name != "auto":
        return config
    pixels = math.ceil(min(min(each.shape[1:]) for each in images) / SIDES_IN_A_SHIFT)
    return config.replace(augment={"pixels": pixels} | if_auto(config, augment="shift")["augment"])


def check_images_fit(agent: Agent, images_in_a_batch: int) -> None:
    numbers = sum(math.prod(each.shape) for each in agent.inputs.pixels())
    check_fits(
        BYTES_FOR_A_PIXEL * numbers * images_in_a_batch,
        agent.spec.device,
        f"An update on {images_in_a_batch:,} observations of {numbers:,} pixel values",
        "Make the images smaller, such as 64 x 64, or lower batch_size.",
    )

"""The settings that agents have in common, and that the flows read."""

from reverie.core.options import Options, option
from reverie.core.parts import Part, part
from reverie.core.schedules import Schedule
from reverie.nets.encoders import ENCODERS
from reverie.nets.features import ImageLayout
from reverie.storage.replay import Replay
from reverie.storage.rollout import RolloutStorage


class AgentConfig(Options):
    gamma: float = option(0.99, "Discount for each step.", low=0, high=1)
    lr: Schedule = option(1e-3, "Learning rate.", low=0)
    batch_size: int = option(256, "Transitions in each optimiser step.", low=1, high=2**20)
    hidden: tuple[int, ...] = option((64, 64), "Widths of the layers after the encoder.", low=1, high=8192)
    encoder: Part = part("auto", ENCODERS, "Turns observations into features.")
    image_layout: ImageLayout = option("auto", "Where an image's channels are.")
    normalize_obs: bool = option(True, "Standardise Box observations by running statistics.")
    normalize_reward: bool = option(True, "Divide rewards by the running size of the return.")
    clip_reward: bool = option(False, "Learn from rewards clipped to -1..1. Reported returns stay whole.")
    max_grad_norm: float | None = option(None, "Longest gradient that a step may take.", above=0)


class OnPolicyConfig(AgentConfig):
    rollout_steps: int = option(1024, "Decisions in each rollout, over all slots.", low=1)
    storage: Part = part("rollout", {"rollout": RolloutStorage}, "Holds a rollout.")


class OffPolicyConfig(AgentConfig):
    n_step: int = option(1, "Rewards summed before bootstrapping.", low=1, high=1000)
    updates_per_step: float = option(1.0, "Updates owed for each real decision.", low=0, high=10_000)
    train_every: int = option(1, "Steps between bouts of the updates that are owed.", low=1)
    warmup_steps: int = option(200, "Random decisions before the first update.", low=0)
    storage: Part = part("replay", {"replay": Replay}, "Holds past experience.")

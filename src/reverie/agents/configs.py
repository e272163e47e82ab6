"""The settings that agents have in common, and that the flows read."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from reverie.core.errors import ReverieError
from reverie.core.options import Options, as_table, nest, option, plain
from reverie.core.parts import Part, part
from reverie.core.schedules import Schedule
from reverie.explore.augment import AUGMENTATIONS
from reverie.explore.intrinsic import BONUSES
from reverie.explore.noise import NOISES, EpsilonGreedy
from reverie.nets.action_values import Q_NETWORKS
from reverie.nets.encoders import ENCODERS
from reverie.nets.features import ImageLayout
from reverie.nets.networks import ACTOR_WITH_CRITICS
from reverie.storage.hindsight import Hindsight
from reverie.storage.prioritized import PrioritizedReplay
from reverie.storage.replay import Replay
from reverie.storage.rollout import RolloutStorage


def contradiction(name: str, value: Any, other_name: str, other_value: Any) -> ReverieError:
    return ReverieError(
        f"{name} and {other_name} are one setting, but one is {value} and the other {other_value}. "
        "Set only one of them."
    )


def _shares_options(choice: Part) -> bool:
    """Another part may mean something else by the same word."""
    return isinstance(choice.source, type) and issubclass(choice.source, EpsilonGreedy | PrioritizedReplay)


class DeviceConfig(Options):
    capture: bool | None = option(
        None, "Run steps as native code or CUDA graphs; by default those with no Python of yours."
    )
    compile: bool = option(False, "Pass the update through torch.compile, which takes a minute to start.")
    storage_device: Literal["auto", "cpu"] = option(
        "auto", "cpu keeps stored observations in the host's memory, if the device's is too small."
    )


class AgentConfig(DeviceConfig):
    """The options of every agent that learns a policy."""

    second_names: ClassVar[dict[str, str]] = {
        "epsilon": "noise.epsilon",
        "priority_alpha": "storage.alpha",
        "priority_beta": "storage.beta",
    }
    """The options that a part has too. Either name sets both."""

    gamma: float = option(0.99, "Discount for each step.", low=0, high=1)
    lr: Schedule = option(1e-3, "Learning rate.", low=0)
    batch_size: int = option(256, "Transitions in each optimiser step.", low=1, high=2**20)
    hidden: tuple[int, ...] = option((64, 64), "Widths of the layers after the encoder.", low=1, high=8192)
    encoder: Part = part("auto", ENCODERS, "Turns observations into features.")
    image_layout: ImageLayout = option("auto", "Where an image's channels are.")
    normalize_obs: bool = option(True, "Standardise Box observations by running statistics.")
    scale_images: bool = option(
        True, "Divide images by their real brightness, if it is far from their bound."
    )
    center_images: bool = option(False, "Subtract the mean of the first images, and scale what is left.")
    normalize_reward: bool = option(True, "Divide rewards by the running size of the return.")
    clip_reward: bool = option(False, "Learn from rewards clipped to -1..1. Reported returns stay whole.")
    max_grad_norm: float | None = option(None, "Longest gradient that a step may take.", above=0)
    precision: Literal["auto", "fp32", "tf32", "bf16"] = option(
        "auto", "Of the updates. auto takes bf16 for images, where the processor has it, else tf32 on CUDA."
    )
    augment: Part = part(
        "auto", AUGMENTATIONS, "Random changes to what it learns from: one, or several as a,b.", several=True
    )
    intrinsic: Part = part("none", BONUSES, "A bonus for what is new: one, or several as a,b.", several=True)
    reward_free: bool = option(False, "Learn from the bonus alone. The task's return is still logged.")

    def __init__(self, /, **given: Any) -> None:
        super().__init__(**given)
        for name, value in self.set_in_parts().items():
            self._agree(name, value)

    @classmethod
    def overruled(cls, settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """A preset's or a file's `settings`, without those that `changes` set under their other name."""
        kept = dict(settings)
        for name, second_name in cls.second_names.items():
            kind, inner = second_name.split(".")
            if nest(as_table(changes.get(kind, {}))).get(inner) not in (None, "none"):
                kept.pop(name, None)
            if name in changes and inner in (table := nest(as_table(kept.get(kind, {})))):
                kept[kind] = {key: value for key, value in table.items() if key != inner}
        return kept

    def set_in_parts(self) -> dict[str, Any]:
        """The values that options have under their second names."""
        found = {}
        for name, second_name in self.second_names.items():
            kind, inner = second_name.split(".")
            choice = getattr(self, kind, None)
            if name not in self.fields or choice is None or not _shares_options(choice):
                continue
            value = choice.resolved().get(inner, "none")
            if value != "none" and name in self.given and inner not in choice.options:
                # The option that was set holds over a subclass's own default.
                table = choice.as_table() | {inner: plain(self.given[name])}
                vars(self)[kind] = self.fields[kind].validate(kind, table)
            elif value != "none":
                found[name] = value
        return found

    def _agree(self, name: str, value: Any) -> None:
        field, second_name = self.fields[name], self.second_names[name]
        value = field.validate(second_name, value)
        if name in self.given and field.record(self.given[name]) != field.record(value):
            raise contradiction(name, field.record(self.given[name]), second_name, field.record(value))
        vars(self)[name] = value

    @property
    def augments(self) -> bool:
        """Whether `augment="auto"` means a mild augmentation, rather than none."""
        return False


class OnPolicyConfig(AgentConfig):
    """Adds the options that the flow `OnPolicy` reads."""

    rollout_steps: int = option(1024, "Decisions in each rollout, over all slots.", low=1)
    storage: Part = part("rollout", {"rollout": RolloutStorage}, "Holds a rollout.")


class ReplayConfig(DeviceConfig):
    warmup_steps: int = option(200, "Decisions of `warmup_policy` before the first update.", low=0)
    warmup_policy: Part = part(
        "random",
        {"random": None, "gentle": None},
        "Also a policy, or a function of one observation. gentle is the default for a live env.",
    )
    storage: Part = part("replay", {"replay": Replay, "her": Hindsight}, "Holds past experience.")


class OffPolicyConfig(AgentConfig, ReplayConfig):
    """Adds the options that the flow `OffPolicy` reads."""

    n_step: int = option(1, "Rewards summed before bootstrapping.", low=1, high=1000)
    updates_per_step: float = option(1.0, "Updates owed for each real decision.", low=0, high=10_000)
    train_every: int = option(1, "Steps between bouts of the updates that are owed.", low=1)
    demo_updates: int = option(1000, "With demos: the most updates before the first real step.", low=0)
    prioritized: bool = option(False, "Draw transitions with larger errors more often.")
    priority_alpha: float = option(0.5, "How strongly errors count; 0 draws evenly.", low=0, high=1)
    priority_beta: Schedule = option("linear:0.4:1", "How fully that bias is corrected.", low=0, high=1)


class CriticConfig(OffPolicyConfig):
    """For an actor that learns from critics of its actions."""

    batch_size: int = option(128)
    hidden: tuple[int, ...] = option((128, 128))
    network: Part = part("twin-critics", ACTOR_WITH_CRITICS, "How many critics and actors there are.")
    shared_encoder: bool | None = option(
        None, "The actor reads the critics' features, and does not train them; by default for images."
    )
    noise: Part = part("none", NOISES, "Is added to its actions while it explores.")
    tau: float = option(0.01, "Share of the way that the targets follow in each update.", above=0, high=1)
    layer_norm: bool = option(False, "Normalise the critics' hidden layers.")


class QLearningConfig(OffPolicyConfig):
    batch_size: int = option(128)
    hidden: tuple[int, ...] = option((128, 128))
    n_step: int = option(3)
    updates_per_step: float = option(0.25)
    max_grad_norm: float | None = option(10.0)
    noise: Part = part("epsilon-greedy", NOISES, "How it strays from the best action while it explores.")
    epsilon: Schedule = option(
        "linear:1:0.05:20%", "For epsilon-greedy: share of random actions.", low=0, high=1
    )
    target_every: int = option(100, "Real steps between copies to the target network.", low=1)
    network: Part = part(
        "double-q",
        Q_NETWORKS,
        "double-q: the online network picks the next action; single-q: the target does.",
    )
    dueling: bool = option(False, "Learn a state's value apart from its actions' advantages.")
    noisy: bool = option(False, "Explore through learned noise on the weights after the encoder.")
    noise_scale: float = option(
        0.1, "With noisy: its first size, times the root of a layer's inputs. It is not noise.scale.", low=0
    )
    layer_norm: bool = option(True, "Normalise the hidden layers, which keeps values from running away.")
    adam_eps: float = option(1e-8, "Adam's epsilon. A larger one damps the steps of tiny gradients.", above=0)


class SoftConfig(CriticConfig):
    """For an actor that is also paid for its entropy."""

    temperature: float = option(0.02, "Weight of the policy's entropy, or its first value if tuned.", low=0)
    tune_temperature: bool = option(True, "Tune the temperature towards the target entropy.")

    def check(self) -> None:
        if self.tune_temperature and self.temperature == 0:
            raise ReverieError("A temperature of 0 cannot be tuned. Set tune_temperature to false as well.")

"""What every agent has: the options that flows read, and the methods that they call."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

import torch
from gymnasium import Space
from torch import Tensor, nn

from reverie.agents import preprocessing
from reverie.agents.aliases import IN_PARTS, reconcile
from reverie.core import spaces
from reverie.core.counters import Counters
from reverie.core.errors import ReverieError
from reverie.core.graphs import Capturing
from reverie.core.options import Configurable, Options, option
from reverie.core.parts import Part, part
from reverie.core.protocols import State
from reverie.core.records import Decision, Metrics, Spec, Step
from reverie.core.schedules import Schedule
from reverie.core.state import attribute_state, load_attribute_state
from reverie.core.tree import Tree
from reverie.explore.augment import AUGMENTATIONS
from reverie.explore.intrinsic import BONUSES
from reverie.nets.distributions import DISTRIBUTIONS, Distribution, build_distribution
from reverie.nets.encoders import ENCODERS, build_encoders
from reverie.nets.features import ImageLayout
from reverie.nets.optim import Rate
from reverie.storage.hindsight import Hindsight
from reverie.storage.replay import Replay
from reverie.storage.rollout import RolloutStorage


class AgentConfig(Options):
    """The options of every agent that learns a policy."""

    aliases: ClassVar[dict[str, tuple[str, str]]] = IN_PARTS

    gamma: float = option(0.99, "Discount factor. It also sets the rewards' scale.", low=0, high=1)
    lr: Schedule = option(1e-3, "Learning rate.", low=0)
    batch_size: int = option(256, "Transitions in each gradient step.", low=1, high=2**20)
    hidden: tuple[int, ...] = option((64, 64), "Widths of the layers after the encoder.", low=1, high=8192)
    encoder: Part = part("auto", ENCODERS, "The feature extractor: it turns observations into features.")
    image_layout: ImageLayout = option("auto", "Where an image's channels are.")
    normalize_obs: bool = option(True, "Standardise Box observations by running statistics.")
    scale_images: bool = option(True, "Divide images by their real brightness, if far from their bound.")
    center_images: bool = option(False, "Subtract the mean of the first images, and scale what is left.")
    normalize_reward: bool = option(True, "Divide rewards by the running root mean square of the return.")
    clip_reward: bool = option(False, "Learn from rewards clipped to -1..1. Reported returns stay whole.")
    max_grad_norm: float | None = option(None, "Clip the gradient's norm to this.", above=0)
    augment: Part = part("auto", AUGMENTATIONS, "Data augmentation: one, or several as a,b.", several=True)
    intrinsic: Part = part("none", BONUSES, "An exploration bonus: one, or several as a,b.", several=True)
    reward_free: bool = option(False, "Learn from the bonus alone. The task's return is still logged.")
    precision: Literal["auto", "fp32", "tf32", "bf16"] = option(
        "auto", "Of the updates. auto takes bf16 for images, where the processor has it, else tf32 on CUDA."
    )
    capture: bool | None = option(
        None, "Run steps as native code or CUDA graphs; by default those with no Python of yours."
    )
    compile: bool = option(False, "Pass the update through torch.compile, which takes a minute to start.")
    storage_device: Literal["auto", "cpu"] = option(
        "auto", "cpu keeps stored observations in the host's memory, if the GPU's is too small."
    )

    def __init__(self, /, **given: Any) -> None:
        super().__init__(**given)
        reconcile(self)

    @property
    def augments(self) -> bool:
        """Whether `augment="auto"` means a mild augmentation, rather than none."""
        return False


class OnPolicyConfig(AgentConfig):
    """Adds the options that the flow `OnPolicy` reads."""

    rollout_steps: int = option(1024, "Steps in each rollout, summed over all slots.", low=1)
    storage: Part = part("rollout", {"rollout": RolloutStorage}, "The rollout buffer.")


class OffPolicyConfig(AgentConfig):
    """Adds the options that the flow `OffPolicy` reads."""

    storage: Part = part("replay", {"replay": Replay, "her": Hindsight}, "The replay buffer.")
    warmup_steps: int = option(200, "Steps of `warmup_policy` before the first update.", low=0)
    warmup_policy: Part = part(
        "random",
        {"random": None, "gentle": None},
        "Also a policy, or a function of one observation. gentle is the default for a live env.",
    )
    n_step: int = option(1, "Rewards summed before bootstrapping: n-step returns.", low=1, high=1000)
    updates_per_step: float = option(1.0, "Update-to-data ratio: updates a real step.", low=0, high=10_000)
    train_every: int = option(1, "Run the updates that are due every so many steps.", low=1)
    demo_updates: int = option(1000, "With demos: the most updates before the first real step.", low=0)
    prioritized: bool = option(False, "Prioritised replay: draw transitions with larger errors more often.")
    priority_alpha: float = option(0.5, "How strongly errors count; 0 draws uniformly.", low=0, high=1)
    priority_beta: Schedule = option("linear:0.4:1", "How fully that bias is corrected.", low=0, high=1)


class Agent(Configurable, Capturing, nn.Module):
    """A policy that learns. A subclass builds its networks, and writes `act` and `update`.

    Envs and storages hold raw data, so pass observations through `self.inputs` and rewards through
    `self.rewards`. Modules, optimisers, tensors and plain values that are public attributes are saved.
    """

    Config: ClassVar[Any] = AgentConfig
    """The class of its options."""
    flow: ClassVar[Any] = None
    """The name or class of the flow that trains it. By default its `Config` decides."""
    action_spaces: ClassVar[tuple[type[Space], ...]] = spaces.LEAF_SPACES
    """The kinds of action that it takes. Others are refused before training."""
    joint_actions: ClassVar[bool] = True
    """Whether it takes a Dict or Tuple of its `action_spaces`."""
    acting_options: ClassVar[tuple[str, ...]] = ()
    """The options that `load` may change, since the weights do not depend on them."""
    training_parts: ClassVar[tuple[str, ...]] = ("storage", "warmup_policy", "augment", "intrinsic")
    """The parts that it can act without, so that `load` does not ask for them."""
    image_encoder: ClassVar[str] = "nature"
    takes_images: ClassVar[bool] = True
    takes_padded_rollouts: ClassVar[bool] = False
    has_normalizers: ClassVar[bool] = True
    is_planner: ClassVar[bool] = False
    default_steps: ClassVar[int] = 100_000
    default_num_envs: ClassVar[int] = 1
    took_masks = False
    """Whether it has trained with action masks. It is saved, so that the policy asks for them too."""
    inputs: preprocessing.Inputs
    """Called with raw observations, it gives floats, which `inputs.space` describes."""
    rewards: preprocessing.Rewards
    """Called with raw rewards, it scales and clips them as the config says."""

    def __init__(self, spec: Spec, config: AgentConfig | None = None) -> None:
        super().__init__()
        config = self.Config() if config is None else config
        if not isinstance(config, self.Config):
            raise ReverieError(f"{type(self).__name__} takes a {self.Config.__name__}, not {config!r}.")
        if not self.can_use(spec.action_space):
            kinds = " or ".join(kind.__name__ for kind in self.action_spaces)
            raise ReverieError(
                f"{type(self).__name__} needs {kinds} actions, but the env's action space is "
                f"{spec.action_space}. ppo takes every kind; `reverie list` shows the others."
            )
        self.spec = spec
        self.config: Any = self.resolve_config(spec, config)
        self._weights_seed = torch.initial_seed()
        if self.has_normalizers:
            self.inputs, self.rewards = preprocessing.build(spec, self.config, type(self))

    @classmethod
    def can_use(cls, space: Space) -> bool:
        if spaces.children(space) is not None and not cls.joint_actions:
            return False
        return all(isinstance(leaf, cls.action_spaces) for _, leaf in spaces.leaves(space))

    @classmethod
    def resolve_config(cls, spec: Spec, config: Any) -> Any:
        """The config with a value for each option that was left to the env. A run records the result."""
        return preprocessing.resolve_config(spec, config, cls.image_encoder)

    @property
    def unwrapped(self) -> "Agent":
        """The agent that takes the updates: itself, unless it hands them on."""
        return self

    def build_encoders(self, count: int = 1) -> tuple[Sequence[nn.Module], int]:
        """`count` of the configured encoder, for what `self.inputs` gives, and their number of features."""
        return build_encoders(self.config.encoder, self.inputs.space, count)

    def build_distribution(self) -> Distribution:
        """The distribution that the config's `distribution` names, or else the usual one for the actions."""
        usual = Part.choose("distribution", DISTRIBUTIONS, "auto")
        return build_distribution(getattr(self.config, "distribution", usual), self.spec.action_space)

    def initial(self, n: int) -> Tree:
        """The memory of `n` new slots. `act` clears a slot's memory where `step.first` holds."""
        return {}

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        """A `Decision` for every slot, and the carry. With `explore=False`, draw nothing at random."""
        raise NotImplementedError

    def update(self, batch: Any) -> Metrics:
        """Learn from a `Rollout` (on-policy) or from `Transitions` (off-policy)."""
        raise NotImplementedError

    def return_distribution(self, obs: Tree, mask: Tensor | None = None) -> tuple[Tensor, Tensor] | None:
        """If it learns them: `[B, K]` discounted returns of its best action, and their probabilities."""
        return None

    def update_normalizers(self, steps: Step) -> None:
        """The flow passes each real step once, among `[T, N]` steps."""
        self.inputs.observe(steps)
        self.rewards.observe(steps)

    def step_schedules(self, counters: Counters) -> None:
        for rate in self.changing_rates:
            rate.step_schedules(counters)

    @cached_property
    def changing_rates(self) -> list[Rate]:
        return [module for module in self.modules() if isinstance(module, Rate) and module.schedule.changes]

    def get_extra_state(self) -> State:
        return attribute_state(self, skip=("training",))

    def set_extra_state(self, state: State) -> None:
        # A callback may have noted something on the agent.
        load_attribute_state(self, state, is_open=True)

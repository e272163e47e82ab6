"""What every agent has."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn

from reverie.agents.configs import AgentConfig
from reverie.core import spaces
from reverie.core.counters import Counters
from reverie.core.devices import allowing_tf32, has_bf16
from reverie.core.errors import ReverieError, warn
from reverie.core.graphs import Capturing
from reverie.core.imports import is_built_in
from reverie.core.options import Configurable
from reverie.core.parts import Part
from reverie.core.protocols import State
from reverie.core.records import Decision, Metrics, Spec, Step
from reverie.core.state import attribute_state, load_attribute_state
from reverie.core.tree import Tree
from reverie.explore.augment import Augment, usual_augmentation
from reverie.nets.distributions import DISTRIBUTIONS, Distribution, build_distribution
from reverie.nets.encoders import IMAGE_ENCODERS, build_encoders, usual_encoder
from reverie.nets.features import Inputs
from reverie.nets.layers import Target, TrainingOnly
from reverie.nets.normalizers import Rewards
from reverie.nets.optim import Rate

MODELESS = (nn.ModuleList, nn.Sequential, nn.Linear, nn.Conv2d, nn.ReLU, nn.LayerNorm, nn.GroupNorm)
# A smaller image gains nothing, and an encoder of a user's soon narrows it to the maps that bf16 gets wrong.
SMALLEST_BF16_SIDE = 16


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
    """What `encoder="auto"` takes for an image."""
    takes_padded_rollouts: ClassVar[bool] = False
    """Whether its rollouts are to have fixed shapes, at the price of rows that are not valid."""
    default_steps: ClassVar[int] = 100_000
    default_num_envs: ClassVar[int] = 1
    inputs: Inputs
    """Called with raw observations, it gives floats, which `inputs.space` describes."""
    rewards: Rewards
    """Called with raw rewards, it scales and clips them as the config says."""

    def __init__(self, spec: Spec, config: AgentConfig | None = None) -> None:
        super().__init__()
        config = self.Config() if config is None else config
        if not isinstance(config, self.Config):
            raise ReverieError(f"{type(self).__name__} takes a {self.Config.__name__}, not {config!r}.")
        self.check_actions(spec.action_space)
        self.spec = spec
        self.config: Any = config
        self._seed = torch.initial_seed()
        self._build_scaling()

    @property
    def weights_seed(self) -> int:
        """What its first weights came from, for the networks that a flow builds beside them."""
        return self._seed

    @property
    def unwrapped(self) -> "Agent":
        """The agent that takes the updates: itself, unless it hands them on."""
        return self

    def _build_scaling(self) -> None:
        spec, config = self.spec, self.config
        self.inputs = Inputs(
            spec.observation_space,
            normalize=config.normalize_obs,
            center_images=config.center_images,
            scale_images=config.scale_images,
            layout=config.image_layout,
            frame_stack=spec.frame_stack,
        )
        storage = getattr(config, "storage", None)
        self.rewards = Rewards(
            spec.num_envs,
            config.gamma,
            normalize=config.normalize_reward and not config.reward_free,
            clip=config.clip_reward,
            # Real steps seldom reach a goal and relabelled ones often do, so rare rewards are not small ones.
            magnify=storage is None or storage.name != "her",
        )
        # What was inferred goes into the settings, so that a saved policy never infers it again.
        if len(self.inputs.layouts) == 1:
            self.config = config.replace(image_layout=next(iter(self.inputs.layouts)))
        if config.precision == "auto":
            # Small networks are bound by the cost of each call, and casting only adds calls.
            sides = [min(each.shape[1:]) for each in self.inputs.pixels()]
            worthwhile = min(sides, default=0) >= SMALLEST_BF16_SIDE and has_bf16(spec.device)
            otherwise = "tf32" if spec.device.type == "cuda" else "fp32"
            self.config = self.config.replace(precision="bf16" if worthwhile else otherwise)
        elif config.precision == "bf16" and not has_bf16(spec.device):
            warn(f"This {spec.device.type} has no bf16, so it is emulated. precision='fp32' will be faster.")
        self.settle("encoder", usual_encoder(self.inputs.space, self.image_encoder))
        convolves = is_built_in(type(self)) and self.config.encoder.name in (*IMAGE_ENCODERS, "combined")
        if convolves:
            self.inputs.lay_out_for_convolutions()
        shapes = self.inputs.frame_shapes(spec.frame_stack)
        self.settle("augment", usual_augmentation(shapes) if config.augments else "none")
        if self.config.augment.members:
            self.inputs.augment = Augment(self.config.augment, shapes, keep_layout=convolves)

    @classmethod
    def can_use(cls, space: Space) -> bool:
        if spaces.children(space) is not None and not cls.joint_actions:
            return False
        return all(isinstance(leaf, cls.action_spaces) for _, leaf in spaces.leaves(space))

    @classmethod
    def check_actions(cls, space: Space) -> None:
        if not cls.can_use(space):
            kinds = " or ".join(kind.__name__ for kind in cls.action_spaces)
            raise ReverieError(
                f"{cls.__name__} needs {kinds} actions, but the env's action space is {space}. "
                "ppo takes every kind; `reverie list` shows the others."
            )

    def settle(self, kind: str, name: str) -> None:
        """Choose `name` for a part that was left at `auto`."""
        choice = getattr(self.config, kind)
        if choice.name == "auto":
            self.config = self.config.replace(**{kind: {"name": name, **choice.options}})

    def build_encoders(self, count: int = 1) -> tuple[Sequence[nn.Module], int]:
        """`count` of the configured encoder, for what `self.inputs` gives, and their number of features."""
        return build_encoders(self.config.encoder, self.inputs.space, count)

    def build_distribution(self) -> Distribution:
        """The distribution that the config's `distribution` names, or else the usual one for the actions."""
        choice = getattr(self.config, "distribution", None) or Part.choose(
            "distribution", DISTRIBUTIONS, "auto"
        )
        return build_distribution(choice, self.spec.action_space)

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

    def observe(self, steps: Step) -> None:
        """Move the normalisers by real `[T, N]` steps. The flow shows each of them once."""
        self.inputs.observe(steps)
        self.rewards.observe(steps)

    def step_schedules(self, counters: Counters) -> None:
        """Bring what depends on the run's progress up to date."""
        for rate in self._changing_rates:
            rate.step_schedules(counters)

    def learning(self) -> AbstractContextManager[None]:
        """Training mode, for updates only. At other times augmentations, dropout and batch norm rest."""
        return self._mode(True) if self._has_modes else nullcontext()

    def in_precision(self) -> AbstractContextManager[Any]:
        """For updates only: acting is always in fp32."""
        if self.spec.device.type == "cpu" and self.config.precision != "bf16":
            return nullcontext()
        return self._in_precision(self.config.precision, self.spec.device)

    @contextmanager
    def _in_precision(self, precision: str, device: torch.device) -> Iterator[None]:
        with allowing_tf32(device, precision != "fp32"), ExitStack() as stack:
            if precision == "bf16":
                # Weights change between the passes of one update, so their casts must not be kept.
                stack.enter_context(torch.autocast(device.type, torch.bfloat16, cache_enabled=False))
            yield

    def acting(self) -> AbstractContextManager[None]:
        """Evaluation mode, for the parts of an update that only look something up."""
        return self._mode(False) if self._has_modes else nullcontext()

    @contextmanager
    def _mode(self, training: bool) -> Iterator[None]:
        before = self.training
        self.train(training)
        try:
            yield
        finally:
            self.train(before)

    @cached_property
    def _changing_rates(self) -> list[Rate]:
        return [module for module in self.modules() if isinstance(module, Rate) and module.schedule.changes]

    @cached_property
    def _has_modes(self) -> bool:
        """Switching modes costs as much as a small layer, and of Reverie's modules only one needs it."""
        kinds = {type(module) for module in self.modules()}
        foreign = [kind for kind in kinds if kind not in MODELESS and not is_built_in(kind)]
        return bool(foreign) or Augment in kinds

    def policy_state_dict(self) -> State:
        """What a policy file holds: the state without what only training needs."""
        passing = tuple(f"{name}." for name, part in self.named_modules() if isinstance(part, TrainingOnly))
        state = {name: value for name, value in self.state_dict().items() if not name.startswith(passing)}
        for prefix, part in self.named_modules():
            key = f"{prefix}._extra_state".lstrip(".")
            if isinstance(state.get(key), dict):
                optimizers = [name for name, value in vars(part).items() if hasattr(value, "param_groups")]
                state[key] = {name: value for name, value in state[key].items() if name not in optimizers}
        return state

    def load_policy_state_dict(self, state: State) -> None:
        unfilled = set(self.policy_state_dict()) ^ set(state)
        if unfilled:
            raise RuntimeError(f"only one of the two has {', '.join(sorted(unfilled)[:3])}")
        self.load_state_dict(state, strict=False)
        for part in self.modules():
            if isinstance(part, Target):
                part.hard_update()

    def get_extra_state(self) -> State:
        return attribute_state(self, skip=("training",))

    def set_extra_state(self, state: State) -> None:
        # A callback may have noted something on the agent.
        load_attribute_state(self, state, is_open=True)

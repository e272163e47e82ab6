"""Training mode and reduced precision. Both are for updates only: an agent acts in eval mode and fp32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from weakref import WeakKeyDictionary

import torch
from torch import nn

from reverie.core.devices import allowing_tf32
from reverie.core.imports import is_built_in
from reverie.explore.augment import Augment

MODELESS = (
    nn.ModuleList,
    nn.ParameterList,
    nn.Sequential,
    nn.Linear,
    nn.Conv2d,
    nn.ReLU,
    nn.LayerNorm,
    nn.GroupNorm,
)
_HAS_MODES: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def train_mode(agent: nn.Module) -> AbstractContextManager[None]:
    """Augmentations, dropout and batch norm are active only in here."""
    return _in_mode(agent, True) if _has_modes(agent) else nullcontext()


def eval_mode(agent: nn.Module) -> AbstractContextManager[None]:
    """For the parts of an update that only look something up, such as a target."""
    return _in_mode(agent, False) if _has_modes(agent) else nullcontext()


def in_precision(precision: str, device: torch.device) -> AbstractContextManager[None]:
    return nullcontext() if device.type == "cpu" and precision != "bf16" else _in_precision(precision, device)


@contextmanager
def _in_precision(precision: str, device: torch.device) -> Iterator[None]:
    with allowing_tf32(device, precision != "fp32"), ExitStack() as stack:
        if precision == "bf16":
            # Weights change between the passes of one update, so their casts must not be kept.
            stack.enter_context(torch.autocast(device.type, torch.bfloat16, cache_enabled=False))
        yield


@contextmanager
def _in_mode(agent: nn.Module, training: bool) -> Iterator[None]:
    before = agent.training
    agent.train(training)
    try:
        yield
    finally:
        agent.train(before)


def _has_modes(agent: nn.Module) -> bool:
    """Switching modes costs as much as a small layer, and of Reverie's modules only one needs it."""
    if agent not in _HAS_MODES:
        kinds = {type(module) for module in agent.modules()}
        has_foreign = any(kind not in MODELESS and not is_built_in(kind) for kind in kinds)
        _HAS_MODES[agent] = has_foreign or Augment in kinds
    return _HAS_MODES[agent]

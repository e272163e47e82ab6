"""Where a storage keeps its rows, and whether a graph can do its work."""

from dataclasses import replace
from typing import Any

import torch

from reverie.core.records import Spec
from reverie.storage.prioritized import PrioritizedReplay
from reverie.storage.replay import Replay
from reverie.storage.rollout import RolloutStorage

# Not their subclasses, whose Python a replay would skip.
FIXED_STORAGES = (Replay, PrioritizedReplay, RolloutStorage)


def spec_for_storage(spec: Spec, config: Any) -> Spec:
    on_host = config.storage_device == "cpu"
    return replace(spec, storage_device=torch.device("cpu")) if on_host else spec


def can_capture(storage: Any) -> bool:
    return type(storage) in FIXED_STORAGES and not storage.table.is_split

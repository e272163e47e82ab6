"""Where a storage keeps its rows."""

from dataclasses import replace
from typing import Any

import torch

from reverie.core.records import Spec


def spec_for_storage(spec: Spec, config: Any) -> Spec:
    on_host = config.storage_device == "cpu"
    return replace(spec, storage_device=torch.device("cpu")) if on_host else spec

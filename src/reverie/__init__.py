"""Reverie: model-based and model-free reinforcement learning on one small core."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
_FROM_API = ("train", "train_seeds", "resume", "load", "load_model", "evaluate", "make_env")

if TYPE_CHECKING:
    from reverie.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        # PyTorch is imported on first use, so that `reverie --help` answers at once.
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        if name in _FROM_API:
            # Training then imports nothing that only comparisons, sweeps or the doctor need.
            return getattr(importlib.import_module(f"{__name__}.api"), name)
        if name == "__all__" or not name.startswith("_"):
            public = importlib.import_module(f"{__name__}.public")
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]

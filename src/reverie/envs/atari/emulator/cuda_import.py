"""numba-cuda, made importable beside NumPy 2.5, which dropped an alias that numba-cuda 0.30 still names."""

import numpy as np

vars(np).setdefault("row_stack", np.vstack)

from numba import cuda  # noqa: E402
from numba.cuda.extending import intrinsic, overload  # noqa: E402

__all__ = ["cuda", "intrinsic", "overload"]

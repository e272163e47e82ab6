"""One of every kind of space that is easy to get wrong."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

SPACES = {
    "offset-discrete": Discrete(3, start=-1),
    "discrete-without-zero": Discrete(19, start=2),
    "2d-multi-discrete": MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-2, 3]]),
    "2d-multi-binary": MultiBinary((2, 3)),
    "2d-box": Box(np.float32([[0, 1], [2, -3]]), np.float32([[10, 2], [3, -1]])),
    "scalar-box": Box(1, 2, ()),
    "float64-box": Box(-0.1, 0.1, (2,), np.float64),
    "integer-box": Box(-3, 300, (2,), np.int32),
    "byte-box": Box(0, 255, (3,), np.uint8),
    "unbounded-box": Box(-np.inf, np.inf, (2,)),
    "unsorted-dict": Dict([("b", Discrete(2)), ("a", Box(0, 1, (2,)))]),
    "long-tuple": Tuple([Discrete(2, start=10 * index) for index in range(12)]),
    "nested": Dict({"arm": Tuple([Box(0, 1, (1,)), MultiBinary(2)]), "mode": Discrete(3)}),
}

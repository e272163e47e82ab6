"""A user's own controller as a policy: a function of one observation, or an object with `predict`."""

import copy
import inspect
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Tuple

from reverie.core import masks
from reverie.core.errors import ReverieError
from reverie.core.protocols import Policy
from reverie.core.records import Decision, Spec, Step
from reverie.core.tree import Tree
from reverie.nets.function_policy import FunctionPolicy


def is_baseline(thing: Any) -> bool:
    is_usable = callable(thing) or callable(getattr(thing, "predict", None))
    return is_usable and not isinstance(thing, Policy | type)


def name_of_baseline(controller: Any) -> str:
    return str(getattr(controller, "__name__", type(controller).__name__))


class BaselinePlayer:
    """Plays one env. It gives the controller whichever of the usual keywords that takes."""

    def __init__(self, controller: Any, action_space: Space, deterministic: bool) -> None:
        self._controller = controller
        self._function = getattr(controller, "predict", controller)
        self._deterministic = deterministic
        try:
            self._parameters = set(inspect.signature(self._function).parameters)
        except ValueError:
            # Some functions that are written in C have no signature.
            self._parameters = set()
        # Stable-Baselines3 gives the action and a state. A Tuple's action may be a pair too.
        self._may_give_state = "state" in list(self._parameters) or not isinstance(action_space, Tuple)
        self._may_give_state &= self._function is not controller
        self._state: Any = None

    def reset(self) -> None:
        self._state = None
        if callable(reset := getattr(self._controller, "reset", None)):
            reset()

    def predict(self, obs: Any, action_mask: Any = None) -> Any:
        offered = {"deterministic": self._deterministic, "state": self._state}
        if action_mask is not None:
            offered |= {masks.KEY: action_mask, "action_masks": action_mask}
        keywords = {
            name: value for name, value in offered.items() if name in self._parameters and value is not None
        }
        answer = self._function(obs, **keywords)
        has_state = (
            isinstance(answer, tuple)
            and len(answer) == 2
            and (answer[1] is None or "state" in self._parameters)
        )
        if self._may_give_state and has_state:
            answer, self._state = answer
        return answer

    def return_distribution(self) -> None:
        """It has none to show in a video."""


class BaselinePolicy:
    """Each slot has a player of its own and, if the controller can be reset, a copy of that."""

    def __init__(self, controller: Any, spec: Spec, deterministic: bool) -> None:
        name = name_of_baseline(controller)
        try:
            remembers = hasattr(controller, "reset")
            others = [
                copy.deepcopy(controller) if remembers else controller for _ in range(spec.num_envs - 1)
            ]
        except TypeError as error:
            raise ReverieError(
                f"Each slot needs a copy of {name}, which has none ({error}). Set num_envs=1."
            ) from error
        self._players = [
            BaselinePlayer(each, spec.action_space, deterministic) for each in (controller, *others)
        ]
        self._slots = FunctionPolicy([player.predict for player in self._players], spec, name)

    def initial(self, n: int) -> Tree:
        return {}

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        for slot in (step.first & step.ready).nonzero().flatten().tolist():
            self._players[slot].reset()
        return self._slots.act(step, carry, explore=explore)

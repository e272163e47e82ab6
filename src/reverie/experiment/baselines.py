"""A user's own controller as a policy: a function of one observation, or an object with `predict`."""

import copy
import inspect
from typing import Any

import numpy as np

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
    if getattr(controller, "__name__", None) == "<lambda>":
        # Two of them must not pass for seeds of one.
        return f"lambda of line {controller.__code__.co_firstlineno}"
    return str(getattr(controller, "__name__", type(controller).__name__))


def keywords_of(controller: Any) -> set[str]:
    """The names of its parameters after the observation."""
    try:
        parameters = list(inspect.signature(getattr(controller, "predict", controller)).parameters.values())
    except ValueError:
        # Some functions that are written in C have no signature.
        return set()
    # What passes its keywords on to a Stable-Baselines3 model would otherwise sample.
    return {"deterministic" if each.kind is each.VAR_KEYWORD else each.name for each in parameters[1:]}


def may_share_slots(controller: Any) -> bool:
    """Whether it hands its state over. Any other may keep one that it does not declare."""
    return "state" in keywords_of(controller) and not hasattr(controller, "reset")


class BaselinePlayer:
    """Plays one env. It gives the controller whichever of the usual keywords that takes."""

    def __init__(self, controller: Any, deterministic: bool) -> None:
        self._controller = controller
        self._function = getattr(controller, "predict", controller)
        self._deterministic = deterministic
        self._keywords = keywords_of(controller)
        self._state: Any = None
        self._is_first = True

    def reset(self) -> None:
        self._state = None
        self._is_first = True
        if callable(reset := getattr(self._controller, "reset", None)):
            reset()

    def predict(self, obs: Any, action_mask: Any = None) -> Any:
        offered = {"deterministic": self._deterministic, "state": self._state}
        offered["episode_start"] = np.array([self._is_first])
        if action_mask is not None:
            offered |= {masks.KEY: action_mask, "action_masks": action_mask}
        answer = self._function(obs, **{name: offered[name] for name in offered.keys() & self._keywords})
        self._is_first = False
        # Stable-Baselines3 gives the action and a state.
        if (
            isinstance(answer, tuple)
            and len(answer) == 2
            and (answer[1] is None or "state" in self._keywords)
        ):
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
        self._players = [BaselinePlayer(each, deterministic) for each in (controller, *others)]
        self._slots = FunctionPolicy([player.predict for player in self._players], spec, name)

    def initial(self, n: int) -> Tree:
        return {}

    def act(self, step: Step, carry: Tree, *, explore: bool) -> tuple[Decision, Tree]:
        for slot in (step.first & step.ready).nonzero().flatten().tolist():
            self._players[slot].reset()
        return self._slots.act(step, carry, explore=explore)

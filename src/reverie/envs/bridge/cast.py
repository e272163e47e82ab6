"""Who plays which behaviour: the learner one, and saved policies the others."""

import os
from collections.abc import Callable
from typing import Any

from reverie.core import spaces
from reverie.core.errors import ReverieError, unknown, warn
from reverie.core.records import Spec
from reverie.core.space_format import check_fit
from reverie.envs.bridge.behaviours import Behaviour
from reverie.envs.bridge.config import BridgeConfig


class Cast:
    def __init__(self, config: BridgeConfig, load_policy: Callable[[str], Any] | None) -> None:
        self._asked = config.behaviour
        self.trained: Behaviour | None = None
        self.policies = {name: _as_policy(name, each, load_policy) for name, each in config.policies.items()}
        if self._asked in self.policies:
            raise ReverieError(f"{self._asked} is the behaviour to train, so it cannot also be in policies.")

    def admit(self, behaviours: dict[str, Behaviour]) -> Behaviour:
        """The behaviour to train among an engine's. The first engine decides its spaces."""
        name = self._choose(behaviours) if self.trained is None else self.trained.name
        if name not in behaviours:
            raise unknown("behaviour", name, behaviours)
        if self.trained not in (None, behaviours[name]):
            raise ReverieError(f"Its {name} has other observations or actions than the first engine's.")
        for other, behaviour in behaviours.items():
            if other in self.policies:
                _check_policy(self.policies[other], behaviour)
            elif other != name:
                warn(f"No policy drives the behaviour {other}, so its agents get no actions.")
        self.trained = behaviours[name]
        return self.trained

    def _choose(self, behaviours: dict[str, Behaviour]) -> str:
        for name in self.policies:
            if name not in behaviours:
                raise unknown("behaviour in policies:", name, behaviours)
        candidates = [name for name in behaviours if name not in self.policies]
        if self._asked is None and len(candidates) != 1:
            raise ReverieError(
                f"The engine has the behaviours {', '.join(behaviours)}, and a run trains one that has no "
                "policy. Name it, as in --env-kwargs.behaviour NAME."
            )
        return self._asked or candidates[0]


def _as_policy(name: str, given: Any, load_policy: Callable[[str], Any] | None) -> Any:
    if isinstance(given, str | os.PathLike) and load_policy is not None:
        return load_policy(str(given))
    if not hasattr(given, "player"):
        raise ReverieError(f"policies.{name} must be a run, a policy file or a loaded policy, not {given!r}.")
    return given


def _check_policy(policy: Any, behaviour: Behaviour) -> None:
    seen = behaviour.observation_space
    if policy.spec.frame_stack > 1:
        seen = spaces.stacked(seen, policy.spec.frame_stack)
    offered = Spec(observation_space=seen, action_space=behaviour.action_space)
    check_fit(policy.spec, offered, f"the behaviour {behaviour.name}")

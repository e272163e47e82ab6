"""What players are shown of themselves and of each other, and the slots of one role as an env."""

import re
from dataclasses import replace
from typing import Any

import torch
from gymnasium.spaces import Dict, Discrete

from reverie.core import masks, players, spaces, tree
from reverie.core.devices import on_this_thread
from reverie.core.players import AGENT_ID, CENTRAL_STATE
from reverie.core.protocols import Env, State
from reverie.core.records import Spec, Step
from reverie.core.tree import Tree
from reverie.envs.wrappers import Wrapper, layer_with

NUMBER_AT_END = re.compile(r"(?<=[^\W\d])[_\- ]?\d+$")


class AddsKey(Wrapper):
    """A subclass writes `_entry`."""

    def __init__(self, env: Env, key: str, space: Any) -> None:
        super().__init__(env)
        self.spec = players.with_key(env.spec, key, space)
        self._key = key

    def reset(self, seed: int) -> Step:
        return self._shown(self.env.reset(seed))

    def step(self, action: Tree) -> Step:
        return self._shown(self.env.step(action))

    def _shown(self, step: Step) -> Step:
        with on_this_thread():
            added = {self._key: self._entry(step)}
        is_joined = bool(self.env.spec.added_keys)
        return replace(step, obs=step.obs | added if is_joined else players.join(self.spec, step.obs, added))

    def _entry(self, step: Step) -> Tree:
        raise NotImplementedError


class AgentIds(AddsKey):
    """Tells each slot which of the players it is."""

    def __init__(self, env: Env) -> None:
        super().__init__(env, AGENT_ID, Discrete(len(env.spec.players)))
        self._versus = layer_with(env, "seats")
        self._seats = players.seats_of(env.spec)

    def _entry(self, step: Step) -> Tree:
        return self._seats if self._versus is None else self._versus.seats


class AllObservations(AddsKey):
    """The central state of an env that has none: each player's latest observation, blank once it ends."""

    def __init__(self, env: Env) -> None:
        spec = env.spec
        seen = {str(seat): spec_of_player(spec, seat).observation_space for seat in range(len(spec.players))}
        super().__init__(env, CENTRAL_STATE, Dict(seen))
        self._blank = spaces.blank(spec.observation_space, spec.num_envs, spec.device)
        self._first_slots = torch.arange(spec.num_envs, device=spec.device) - players.seats_of(spec)
        self.latest = self._blank

    def reset(self, seed: int) -> Step:
        self.latest = self._blank
        return super().reset(seed)

    def _entry(self, step: Step) -> Tree:
        spec = self.env.spec
        latest = tree.select(step.ready, step.obs, self.latest)
        self.latest = tree.select(step.ready & step.last, self._blank, latest)
        return {
            str(seat): tree.take(_of_kind(spec, seat, latest), self._first_slots + seat)
            for seat in range(len(spec.players))
        }

    def state_dict(self) -> State:
        return super().state_dict() | {"latest": self.latest}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.latest = tree.to_device(state["latest"], self.spec.device)


def _of_kind(spec: Spec, seat: int, parts: Any) -> Any:
    return parts[spec.kinds[seat]] if spec.kinds else parts


def spec_of_player(spec: Spec, seat: int) -> Spec:
    """With that player's own spaces."""
    own = players.without_keys(spec)
    return replace(
        own,
        observation_space=_of_kind(spec, seat, own.observation_space),
        action_space=_of_kind(spec, seat, own.action_space),
        kinds=(),
        has_separate_policies=False,
    )


def roles_in(names: tuple[str, ...], by_name: bool) -> dict[str, tuple[str, ...]]:
    """Each role's players. `by_name`, adversary_0 and adversary_1 have the role adversary."""
    roles: dict[str, tuple[str, ...]] = {}
    for name in names:
        role = NUMBER_AT_END.sub("", name) if by_name else name
        roles[role] = (*roles.get(role, ()), name)
    return roles


class Role:
    """Takes some players' part out of the steps of all, and puts their actions among those of all."""

    def __init__(self, spec: Spec, names: tuple[str, ...]) -> None:
        self.joint = spec
        seats = [spec.players.index(name) for name in names]
        self._seat = seats[0]
        slots = [slot for slot in range(spec.num_envs) if slot % len(spec.players) in seats]
        self.slots = torch.tensor(slots, device=spec.device)
        self.spec = replace(spec_of_player(spec, self._seat), num_envs=len(slots), players=names)
        if CENTRAL_STATE in spec.added_keys:
            self.spec = players.with_key(self.spec, CENTRAL_STATE, spec.observation_space[CENTRAL_STATE])  # type: ignore[index]
        parts = spaces.children(spec.action_space) or {}
        earlier = [kind for kind in set(spec.kinds) if kind < spec.kinds[self._seat]]
        start = sum(sum(masks.choice_counts(parts[kind])) for kind in earlier)
        self._choices = slice(start, start + sum(masks.choice_counts(self.spec.action_space)))

    def step_of(self, step: Step) -> Step:
        own = _of_kind(self.joint, self._seat, players.own_part(self.joint, step.obs))
        obs = players.join(self.spec, own, {key: step.obs[key] for key in self.spec.added_keys})
        info = {key: step.info[key] for key in self.joint.info_keys}
        if (mask := masks.mask_of(step)) is not None and self._choices.stop > self._choices.start:
            info[masks.KEY] = mask[:, self._choices]
        return tree.take(replace(step, obs=obs, info=info), self.slots)

    def put(self, action: Tree, joint_action: Tree) -> None:
        place = _of_kind(self.joint, self._seat, joint_action)
        tree.map_leaves(lambda rows, own: rows.index_copy_(0, self.slots, own.to(rows.dtype)), place, action)


class RoleEnv:
    """What one role's learner takes for its env. Whoever steps the real one gives it each `next_step`."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.next_step: Step | None = None

    def reset(self, seed: int) -> Step:
        return self.step(None)

    def step(self, action: Tree) -> Step:
        step, self.next_step = self.next_step, None
        assert step is not None, "A paused flow takes one tick."
        return step

    def close(self) -> None:
        """It holds nothing."""

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        """The real env has the state."""

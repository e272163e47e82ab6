"""Envs with several players: what is added to a player's observation, and the way back.

A Dict gains keys. Any other observation becomes the entry "observation" of a new Dict.
"""

from dataclasses import replace

import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from torch import Tensor

from reverie.core import spaces, tree
from reverie.core.action_history import OWN_KEY, with_entry, without_history
from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.core.tree import Tree

AGENT_ID = "agent_id"
CENTRAL_STATE = "central_state"
# In the info of a game's last step: 1 for a win, 0 for a draw and -1 for a loss.
OUTCOME = "game_outcome"


def check_has_players(spec: Spec, needer: str, advice: str = "") -> None:
    if len(spec.players) < 2:
        raise ReverieError(
            f"{needer} needs several players, and this env has one. Take a PettingZoo env, or an engine "
            f"whose behaviour declares its players. {advice}".strip()
        )


def with_key(spec: Spec, key: str, space: Space) -> Spec:
    own = spec.observation_space
    if_taken = f"Reverie would add '{key}' to the observation, which has that key already."
    return replace(
        spec,
        observation_space=with_entry(own, key, space, if_taken),
        added_keys=(*spec.added_keys, key),
        keys_made_dict=spec.keys_made_dict or not isinstance(own, Dict),
    )


def without_keys(spec: Spec) -> Spec:
    own = spaces.without(spec.observation_space, spec.added_keys)
    own = own[OWN_KEY] if spec.keys_made_dict else own
    return replace(spec, observation_space=own, added_keys=(), keys_made_dict=False)


def as_given(trained: Spec) -> Spec:
    """A policy's spec with the observations that its caller passes: no added keys, and no past actions."""
    return without_keys(without_history(trained))


def join(spec: Spec, own: Tree, added: dict[str, Tree]) -> Tree:
    """The observation of `spec`, from the env's own and the added entries."""
    if not spec.added_keys:
        return own
    return ({OWN_KEY: own} if spec.keys_made_dict else dict(own)) | added


def own_part(spec: Spec, obs: Tree) -> Tree:
    if spec.keys_made_dict:
        return obs[OWN_KEY]
    return {key: each for key, each in obs.items() if key not in spec.added_keys} if spec.added_keys else obs


def as_acting(spec: Spec, own: Tree, seats: Tensor) -> Tree:
    """What a policy of `spec` reads. `seats` has each row's place among the players, or one for all."""
    if AGENT_ID not in spec.added_keys:
        return join(spec, own, {})
    rows = tree.leaves(own)[0].shape[0]
    ids = seats.expand(rows) if spec.frame_stack == 1 else seats.view(-1, 1).expand(rows, spec.frame_stack)
    return join(spec, own, {AGENT_ID: ids})


def seats_of(spec: Spec) -> Tensor:
    return torch.arange(spec.num_envs, device=spec.device) % max(len(spec.players), 1)

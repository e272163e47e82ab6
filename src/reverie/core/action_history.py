"""Where `action_history` puts an env's latest actions in its observation, and the way back.

A Dict gains a key. Any other observation becomes the entry "observation" of a new Dict.
"""

from dataclasses import replace

from gymnasium import Space
from gymnasium.spaces import Dict

from reverie.core import spaces
from reverie.core.errors import ReverieError
from reverie.core.records import Spec
from reverie.core.tree import Tree

KEY = "action_history"
OWN_KEY = "observation"


def with_entry(own: Space, key: str, entry: Space, if_taken: str) -> Dict:
    """The observation space with one more key. `if_taken` is the message for one that has it already."""
    parts = dict(own.spaces) if isinstance(own, Dict) else {OWN_KEY: own}
    if key in parts:
        raise ReverieError(if_taken)
    return Dict([*parts.items(), (key, entry)])


def with_history(spec: Spec, history: Space) -> Spec:
    own = spec.observation_space
    if_taken = f"action_history needs the key '{KEY}', which the env's observation has already."
    return replace(
        spec,
        observation_space=with_entry(own, KEY, history, if_taken),
        action_history=spaces.shape_of(history)[0],
        history_made_dict=not isinstance(own, Dict),
    )


def without_history(spec: Spec) -> Spec:
    if not spec.action_history:
        return spec
    own = spaces.without(spec.observation_space, [KEY])
    own = own[OWN_KEY] if spec.history_made_dict else own
    return replace(spec, observation_space=own, action_history=0, history_made_dict=False)


def join(spec: Spec, own: Tree, history: Tree) -> Tree:
    """The observation of `spec`, from the env's own and the history."""
    if not spec.action_history:
        return own
    return ({OWN_KEY: own} if spec.history_made_dict else own) | {KEY: history}


def split(spec: Spec, obs: Tree) -> tuple[Tree, Tree]:
    """The env's own observation, and the history or None."""
    if not spec.action_history:
        return obs, None
    own = {key: value for key, value in obs.items() if key != KEY}
    return own[OWN_KEY] if spec.history_made_dict else own, obs[KEY]

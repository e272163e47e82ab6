"""Reading what an engine says: its behaviours and steps. A message is checked whole before it is used."""

import base64
import hmac
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from reverie.core import masks
from reverie.core.records import Spec
from reverie.envs.bridge.wire import Malformed, Message, expect, name_in, only, quoted, whole

MAX_AGENTS = 4096
MAX_OBSERVATIONS = 32
MAX_VALUES = 2**22
MAX_AXES = 4
MAX_ACTIONS = 4096
DTYPES: dict[str, np.dtype] = {"float32": np.dtype("<f4"), "uint8": np.dtype("u1")}
PROTOCOL = 1
TOKEN_VARIABLE = "REVERIE_BRIDGE_TOKEN"
ENDS = ("terminated", "truncated")
AGENT_FIELDS = ("id", "behaviour", "observation", "reward", "end", "mask", "info", "seat")
LARGEST_NUMBER = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Behaviour:
    """A kind of agent, with its spaces. Two are equal if one policy can play both."""

    name: str
    observations: dict[str, tuple[tuple[int, ...], str]]
    """The shape and the dtype of each."""
    continuous: int
    discrete: tuple[int, ...]
    agents: int = field(compare=False)
    """The most that the engine has in an episode at once."""
    players: int = 1
    """How many of them meet in a game. Their seats are so many numbers in a row."""

    @classmethod
    def parse(cls, name: str, given: Any) -> "Behaviour":
        what = f"the behaviour {name_in(name, 'the name of a behaviour')}"
        given = only(given, ("agents", "players", "observations", "continuous", "discrete"), what)
        declared = expect(given.get("observations"), dict, f"the observations of {what}")
        whole(len(declared), 1, MAX_OBSERVATIONS, f"the number of observations of {what}")
        observations = {
            key: _layout(name_in(key, "an observation's name"), declared[key]) for key in declared
        }
        values = sum(math.prod(shape) for shape, _ in observations.values())
        whole(values, 1, MAX_VALUES, f"the number of values that {what} observes")
        continuous = whole(given.get("continuous", 0), 0, MAX_ACTIONS, f"continuous, in {what},")
        branches = expect(given.get("discrete", []), list, f"discrete, in {what},")
        discrete = tuple(
            whole(count, 1, MAX_ACTIONS, f"a branch's choices, in {what},") for count in branches
        )
        whole(continuous + sum(discrete), 1, MAX_ACTIONS, f"the actions and choices of {what}")
        agents = whole(given.get("agents"), 1, MAX_AGENTS, f"agents, in {what},")
        players = whole(given.get("players", 1), 1, agents, f"players, in {what},")
        if agents % players:
            raise Malformed(f"{what} has {agents} agents, which do not make whole games of {players} players")
        return cls(name, observations, continuous, discrete, agents, players)

    def spec(self, slots: int, **details: Any) -> Spec:
        names = tuple(f"{self.name}_{seat}" for seat in range(self.players)) if self.players > 1 else ()
        spaces: dict[str, Any] = {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
        }
        return Spec(**spaces, num_envs=slots, players=names, **details)

    @property
    def observation_space(self) -> Space:
        boxes: dict[str, Space] = {
            key: Box(0, 255, shape, np.uint8) if dtype == "uint8" else Box(-np.inf, np.inf, shape, np.float32)
            for key, (shape, dtype) in self.observations.items()
        }
        return Dict(boxes) if len(boxes) > 1 else next(iter(boxes.values()))

    @property
    def action_space(self) -> Space:
        parts: dict[str, Space] = {}
        if self.continuous:
            parts["continuous"] = Box(-1, 1, (self.continuous,), np.float32)
        if self.discrete:
            several = len(self.discrete) > 1
            parts["discrete"] = MultiDiscrete(list(self.discrete)) if several else Discrete(self.discrete[0])
        return Dict(parts) if len(parts) > 1 else next(iter(parts.values()))

    def read_observation(self, given: Any, agent: str) -> Any:
        given = only(given, tuple(self.observations), f"the observation of {agent}")
        arrays = {
            key: _array(given.get(key), shape, DTYPES[dtype], f"the observation {key} of {agent}")
            for key, (shape, dtype) in self.observations.items()
        }
        return arrays if len(arrays) > 1 else next(iter(arrays.values()))

    def read_mask(self, given: Any, agent: str) -> np.ndarray:
        what = f"the mask of {agent}"
        mask = _array(expect(given, list, what), (sum(self.discrete),), DTYPES["uint8"], what) != 0
        if not all(branch.any() for branch in np.split(mask, np.cumsum(self.discrete)[:-1])):
            raise Malformed(f"{what} allows no choice in some branch")
        return mask

    def write_action(self, action: Any) -> Message:
        kinds = [kind for kind in ("continuous", "discrete") if getattr(self, kind)]
        parts = action if len(kinds) > 1 else {kinds[0]: action}
        return {kind: np.ravel(parts.get(kind, [])).tolist() for kind in ("continuous", "discrete")}


def _layout(key: str, given: Any) -> tuple[tuple[int, ...], str]:
    what = f"the observation {key}"
    given = only(given, ("shape", "dtype"), what)
    sides = expect(given.get("shape"), list, f"the shape of {what}")
    whole(len(sides), 1, MAX_AXES, f"the number of axes of {what}")
    dtype = expect(given.get("dtype", "float32"), str, f"the dtype of {what}")
    if dtype not in DTYPES:
        raise Malformed(f"the dtype of {what} must be {' or '.join(DTYPES)}, not {quoted(dtype)}")
    return tuple(whole(side, 1, MAX_VALUES, f"a side of {what}") for side in sides), dtype


def _array(given: Any, shape: tuple[int, ...], dtype: np.dtype, what: str) -> np.ndarray:
    """From a flat list of numbers, or from raw bytes in Base64."""
    size = math.prod(shape)
    if isinstance(given, str):
        try:
            values = np.frombuffer(base64.b64decode(given, validate=True), dtype)
        except ValueError:
            raise Malformed(f"{what} is a string, but not {dtype.name} values in Base64") from None
    elif isinstance(given, list) and set(map(type, given)) <= {int, float, bool}:
        values = _from_numbers(given, dtype, what)
    else:
        raise Malformed(f"{what} must be a flat list of numbers or a Base64 string, not {quoted(given)}")
    if values.size != size:
        raise Malformed(f"{what} has {values.size:,} values, where {size:,} were declared")
    if not np.isfinite(values).all():
        raise Malformed(f"{what} holds NaN or infinity")
    return values.reshape(shape)


def _from_numbers(numbers: list[Any], dtype: np.dtype, what: str) -> np.ndarray:
    try:
        exact = np.array(numbers, np.float64)
    except OverflowError:
        raise Malformed(f"{what} holds a number that is too large") from None
    with np.errstate(over="ignore", invalid="ignore"):
        values = exact.astype(dtype)
    if dtype.kind == "u" and (values != exact).any():
        raise Malformed(f"{what} must hold whole numbers from 0 to 255")
    return values


@dataclass(frozen=True)
class AgentStep:
    """An agent asks for a decision or, with `end`, shows its final observation."""

    id: str
    behaviour: str
    obs: Any
    reward: float
    end: str | None
    info: dict[str, Any]
    seat: int | None
    """Only in a behaviour with several players."""


@dataclass(frozen=True)
class Frame:
    left: list[str]
    endings: list[AgentStep]
    decisions: list[AgentStep]


def read_hello(message: Message, token: str) -> dict[str, Behaviour]:
    if message.get("type") != "hello":
        raise Malformed(f"its first message must have the type 'hello', not {quoted(message.get('type'))}")
    if message.get("protocol") != PROTOCOL:
        raise Malformed(f"it speaks protocol {quoted(message.get('protocol'))}, and this is {PROTOCOL}")
    offered = expect(message.get("token", ""), str, "the token")
    if token and not hmac.compare_digest(_as_bytes(offered), _as_bytes(token)):
        raise Malformed(f"its token is not the one in {TOKEN_VARIABLE}")
    only(message, ("type", "protocol", "token", "behaviours"), "the hello")
    declared = expect(message.get("behaviours"), dict, "the hello's behaviours")
    behaviours = {name: Behaviour.parse(name, given) for name, given in declared.items()}
    whole(sum(each.agents for each in behaviours.values()), 1, MAX_AGENTS, "the number of its agents")
    return behaviours


def read_step(message: Message, behaviours: dict[str, Behaviour]) -> Frame:
    if message.get("type") != "step":
        raise Malformed(f"a message must have the type 'step' or 'wait', not {quoted(message.get('type'))}")
    only(message, ("type", "agents", "left"), "a step")
    agents = expect(message.get("agents", []), list, "a step's agents")
    left = expect(message.get("left", []), list, "a step's left")
    # An agent may end one episode and begin the next in one step.
    whole(len(agents), 0, 2 * MAX_AGENTS, "the number of agents in a step")
    whole(len(left), 0, MAX_AGENTS, "the number of agents that left")
    steps = [_read_agent(each, behaviours) for each in agents]
    decisions = [agent for agent in steps if agent.end is None]
    if len({agent.id for agent in decisions}) < len(decisions):
        raise Malformed("two agents with one id ask for a decision in the same step")
    endings = [agent for agent in steps if agent.end is not None]
    return Frame([name_in(each, "an id in left") for each in left], endings, decisions)


def _read_agent(given: Any, behaviours: dict[str, Behaviour]) -> AgentStep:
    given = only(given, AGENT_FIELDS, "an agent")
    identity = name_in(given.get("id"), "an agent's id")
    agent = f"agent {identity}"
    name = name_in(given.get("behaviour"), f"the behaviour of {agent}")
    if name not in behaviours:
        raise Malformed(f"{agent} has the behaviour {name}, which the hello did not declare")
    end = given.get("end")
    if end is not None and end not in ENDS:
        raise Malformed(f"the end of {agent} must be {' or '.join(ENDS)}, not {quoted(end)}")
    reported = expect(given.get("info", {}), dict, f"the info of {agent}")
    info: dict[str, Any] = {
        key: _number(value, f"the info {quoted(key)} of {agent}") for key, value in reported.items()
    }
    info.pop(masks.KEY, None)
    if end is None and given.get("mask") not in (None, []):
        info[masks.KEY] = behaviours[name].read_mask(given["mask"], agent)
    obs = behaviours[name].read_observation(given.get("observation"), agent)
    reward = _number(given.get("reward", 0), f"the reward of {agent}")
    seat = None
    if behaviours[name].players > 1:
        seat = whole(given.get("seat"), 0, behaviours[name].agents - 1, f"the seat of {agent}")
    elif "seat" in given:
        raise Malformed(f"{agent} has a seat, but the behaviour {name} declares no players")
    return AgentStep(identity, name, obs, reward, end, info, seat)


def _number(value: Any, what: str) -> float:
    if not isinstance(value, int | float) or not -LARGEST_NUMBER <= value <= LARGEST_NUMBER:
        raise Malformed(f"{what} must be a finite number, not {quoted(value)}")
    return float(value)


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")

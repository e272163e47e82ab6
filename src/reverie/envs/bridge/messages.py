"""Reading what an engine says. A message is checked whole before any of it is used."""

import hmac
from dataclasses import dataclass
from typing import Any

import numpy as np

from reverie.core import masks
from reverie.envs.bridge.behaviours import MAX_AGENTS, Behaviour
from reverie.envs.bridge.wire import Malformed, Message, expect, name_in, only, quoted, whole

PROTOCOL = 1
TOKEN_VARIABLE = "REVERIE_BRIDGE_TOKEN"
ENDS = ("terminated", "truncated")
AGENT_FIELDS = ("id", "behaviour", "observation", "reward", "end", "mask", "info")
LARGEST_NUMBER = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Report:
    """An agent asks for a decision or, with `end`, shows its final observation."""

    id: str
    behaviour: str
    obs: Any
    reward: float
    end: str | None
    info: dict[str, Any]


@dataclass(frozen=True)
class Frame:
    left: list[str]
    endings: list[Report]
    decisions: list[Report]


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
    reports = [_read_report(each, behaviours) for each in agents]
    decisions = [report for report in reports if report.end is None]
    if len({report.id for report in decisions}) < len(decisions):
        raise Malformed("two agents with one id ask for a decision in the same step")
    endings = [report for report in reports if report.end is not None]
    return Frame([name_in(each, "an id in left") for each in left], endings, decisions)


def _read_report(given: Any, behaviours: dict[str, Behaviour]) -> Report:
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
    return Report(identity, name, obs, _number(given.get("reward", 0), f"the reward of {agent}"), end, info)


def _number(value: Any, what: str) -> float:
    if not isinstance(value, int | float) or not -LARGEST_NUMBER <= value <= LARGEST_NUMBER:
        raise Malformed(f"{what} must be a finite number, not {quoted(value)}")
    return float(value)


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")

"""Passing Unity's steps to Reverie, and the actions back."""

import os
import sys
from collections import defaultdict

from reverie_unity.client import Client, Message, RelayError
from reverie_unity.translation import Behaviour
from reverie_unity.unity import Unity

PROTOCOL = 1


def survey(unity: Unity, steps: int) -> dict[str, int]:
    """Unity shows an agent only once it asks. Returns the most that each behaviour had in an episode."""
    living: dict[str, set[int]] = defaultdict(set)
    most: dict[str, int] = defaultdict(int)
    unity.reset()
    for _ in range(steps):
        for name in unity.behavior_specs:
            decisions, endings = unity.get_steps(name)
            living[name] = (living[name] - set(endings.agent_id)) | set(decisions.agent_id)
            most[name] = max(most[name], len(living[name]), 1)
        unity.step()
    if not most:
        raise RelayError(f"No agent asked for a decision in {steps} steps. Set a Behavior Type to Default.")
    return most


class Relay:
    def __init__(self, unity: Unity, behaviours: list[Behaviour]) -> None:
        self.unity = unity
        self.behaviours = behaviours
        self._known = {each.name for each in behaviours}

    def run(self, client: Client) -> None:
        """Until Reverie closes the bridge."""
        reply = client.exchange(self._hello())
        while reply["type"] != "close":
            with client.keeping_alive():
                self._obey(reply)
            reply = client.exchange(self._step())

    def _hello(self) -> Message:
        return {
            "type": "hello",
            "protocol": PROTOCOL,
            "token": os.environ.get("REVERIE_BRIDGE_TOKEN", ""),
            "behaviours": {each.name: each.declaration() for each in self.behaviours},
        }

    def _obey(self, reply: Message) -> None:
        unity = self.unity
        if reply["type"] == "reset":
            unity.engine.set_configuration_parameters(time_scale=reply["time_scale"])
            unity.pass_on(reply)
            unity.reset()
            return
        if reply["resets"]:
            unity.pass_on(reply["resets"][-1])
        answers = {answer["id"]: answer for answer in reply["actions"]}
        for each in self.behaviours:
            unity.set_actions(each.name, each.actions(unity.get_steps(each.name)[0], answers))
        unity.step()

    def _step(self) -> Message:
        for name in set(self.unity.behavior_specs) - self._known:
            self._known.add(name)
            print(f"{name} came too late to be relayed, and gets zeros. Raise --survey.", file=sys.stderr)
        agents = [
            report for each in self.behaviours for report in each.reports(*self.unity.get_steps(each.name))
        ]
        return {"type": "step", "agents": agents}

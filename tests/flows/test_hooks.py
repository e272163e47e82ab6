"""What a hook is told, and when."""

import pytest
import torch
from gymnasium.spaces import Discrete

import reverie as rv
from reverie.core.state import UnknownKeyError
from reverie.flows.hooks import Hook
from reverie.testing import Match


class Witness(Hook):
    def __init__(self):
        self.events = []

    def on_decision(self):
        self.events.append("decision")

    def on_arrival(self):
        self.events.append("arrival")

    def on_tick(self, collector):
        self.events.append("tick")

    def before_storing(self, decision, step):
        return rv.Decision(decision.action, {"mark": torch.full_like(step.reward, 7.0)})

    def on_steps(self, steps, graphs):
        self.events.append("steps")

    def around_update(self, update, batch):
        return update(batch) | {"mark": batch.extras["mark"].mean()}

    def state_dict(self):
        return {"events": self.events}

    def load_state_dict(self, state):
        self.events = state["events"]


def flow_with(hook, **options):
    env = rv.make_env(Match, action_space=Discrete(2))
    options = {"hidden": [4], "warmup_steps": 4, "batch_size": 4, "storage.capacity": 64} | options
    flow = rv.OffPolicy(env, rv.make_agent("dqn", env.spec, **options))
    flow.attached_hooks.set("witness", hook)
    return flow


def test_a_hook_sees_each_part_of_a_tick_in_order():
    flow = flow_with(witness := Witness(), capture=False)
    for _ in range(2):
        flow.observe(flow.collect())
    assert witness.events == ["arrival", "tick", "steps", "decision", "arrival", "tick", "steps"]


def test_what_a_hook_stores_comes_back_around_the_update():
    assert flow_with(Witness(), capture=False).advance()["mark"] == 7


def test_a_hook_that_is_added_later_is_not_left_out_of_a_recording():
    flow = flow_with(None)
    flow.advance()
    flow.attached_hooks.set("witness", witness := Witness())
    before = flow.status.steps
    flow.advance()
    assert witness.events.count("decision") == flow.status.steps - before > 0


def test_a_hooks_state_is_restored_or_else_refused():
    flow = flow_with(witness := Witness(), capture=False)
    flow.collect()
    flow_with(other := Witness(), capture=False).load_state_dict(flow.state_dict())
    assert other.events == witness.events == ["arrival", "tick"]
    with pytest.raises(UnknownKeyError, match="'witness'"):
        flow_with(None, capture=False).load_state_dict(flow.state_dict())

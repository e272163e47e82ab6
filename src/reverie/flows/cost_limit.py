"""Keeping a `cost_limit`: the check that costs come, and the price that the multiplier puts on them."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reverie.agents.base import Agent
from reverie.agents.costs import cost_limit_of
from reverie.compile.control import on_host, when
from reverie.core.errors import ReverieError, warn
from reverie.core.records import Metrics, Rollout, Transitions
from reverie.flows.collector import Collector
from reverie.flows.hooks import Hook, Update
from reverie.nets.multiplier import Multiplier

# Steps between two looks at an episode that goes on.
LOOK_EVERY = 1000


class CostCheck(Hook):
    """A misspelt key would otherwise pass for a plant that never costs anything."""

    def __init__(self, collector: Collector) -> None:
        key = collector.env.spec.cost_key
        if key is None:
            raise ReverieError(
                "cost_limit needs the env's costs. Open it with make_env(env, cost_key='cost')."
            )
        self._key = key
        self._collector = collector
        self._is_checked = torch.tensor(False)

    def before_ticks(self) -> None:
        # An env may report a cost only now and then, so a resumed run does not ask again.
        self._is_checked |= self._collector.status.steps > 0

    def on_tick(self, collector: Collector) -> None:
        when(~self._is_checked, lambda: on_host(self._check, may_draw=False))

    def _check(self) -> None:
        step = self._collector.step
        costs = step.info[self._key][step.ready & ~step.first]
        if len(costs) and costs.isnan().all():
            raise ReverieError(
                f"cost_limit bounds info['{self._key}'], but the env's first step has no such key. "
                "Report it in every step, as 0 where there is no cost, or name its key as cost_key."
            )
        self._is_checked.fill_(len(costs) > 0)


class PricedCosts(CostCheck):
    """The agent learns from reward - multiplier * cost, and the multiplier from the episodes' costs."""

    def __init__(self, agent: Agent, multiplier: Multiplier, collector: Collector) -> None:
        super().__init__(collector)
        self._multiplier = multiplier
        self._graphs = collector.graphs
        self._has_warned = False
        self._usual_steps = self._run_steps = agent.default_steps

    def before_ticks(self) -> None:
        super().before_ticks()
        self._run_steps = self._collector.status.total_steps or self._usual_steps

    def on_tick(self, collector: Collector) -> None:
        super().on_tick(collector)
        self._graphs.call(self._observe_endings)

    def _observe_endings(self) -> None:
        episodes = self._collector.episodes
        costs = episodes.info[self._key]
        costs = torch.where(costs.isnan(), 0.0, costs)
        step = self._collector.step
        # An episode that never ends would otherwise never raise the price.
        is_due = step.ready & (episodes.length > 0) & (episodes.length % LOOK_EVERY == 0)
        counts = step.last | (is_due & (costs > self._multiplier.limit))
        self._multiplier.observe(costs, episodes.length, counts, self._run_steps)

    def around_update(self, update: Update, batch: Any) -> Metrics:
        if isinstance(batch, Rollout):
            steps = batch.steps
            reward = self._multiplier.priced(steps.reward, steps.info[self._key], batch.valid)
            return update(replace(batch, steps=replace(steps, reward=reward)))
        priced = replace(
            batch, reward=self._graphs.call(self._priced, batch.reward, _costs_of(batch), batch.valid)
        )
        metrics = update(priced)
        batch.error = priced.error
        return metrics

    def _priced(self, reward: Tensor, cost: Tensor, valid: Tensor) -> Tensor:
        return self._multiplier.priced(reward, cost, valid)

    def take_metrics(self) -> Metrics:
        collector = self._collector
        is_endless = not collector.status.episodes and not collector.env.spec.max_episode_steps
        if is_endless and not self._has_warned and collector.episodes.length.max() > 2 * LOOK_EVERY:
            self._has_warned = True
            warn(
                "No episode has ended yet, and cost_limit bounds a whole episode's cost. "
                "If the plant never stops, say for how many steps it holds, as max_episode_steps."
            )
        return {"cost_multiplier": float(self._multiplier.value)}


def _costs_of(batch: Transitions) -> Tensor:
    if batch.cost is None:
        raise ReverieError(
            "cost_limit needs a storage that gives each batch its `cost`, as reverie.Replay does."
        )
    return batch.cost


def cost_hook_for(agent: Agent, collector: Collector) -> Hook | None:
    if cost_limit_of(agent.config) is None:
        return None
    multiplier = getattr(agent, "multiplier", None)
    return CostCheck(collector) if multiplier is None else PricedCosts(agent, multiplier, collector)

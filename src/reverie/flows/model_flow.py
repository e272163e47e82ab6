"""The model-based flow: collect, fit the model at intervals, and use it. Its subclasses are the uses."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from reverie.agents.base import Agent, OffPolicyConfig, OnPolicyConfig
from reverie.agents.costs import cost_limit_of
from reverie.agents.dyna import Dyna, DynaConfig
from reverie.agents.model_based import ModelBasedAgent, ModelBasedConfig
from reverie.agents.mpc import MPC, MPCConfig
from reverie.core import spaces, tree
from reverie.core.metrics import check_finite
from reverie.core.protocols import Env, State
from reverie.core.records import Metrics, Spec, Step, Transitions, step_of
from reverie.core.seeding import forked
from reverie.flows import priorities
from reverie.flows.base import config_of
from reverie.flows.imagination import Imagination, Validation
from reverie.flows.model_trainer import ModelTrainer
from reverie.flows.off_policy import OffPolicy
from reverie.flows.on_policy import drain
from reverie.storage.prioritized import PrioritizedReplay
from reverie.storage.replay import Replay

COLLECTING_OPTIONS = ("storage", "storage_device", "warmup_steps", "warmup_policy")


class ModelFlow(OffPolicy):
    """Warms up, collects and fits the model. A subclass writes `use_model`."""

    agent: ModelBasedAgent

    def __init__(self, env: Env, agent: ModelBasedAgent, storage: Any = None) -> None:
        config_of(agent, ModelBasedConfig, "model-based")
        super().__init__(env, agent, storage)
        self.model_trainer = ModelTrainer(agent, self.storage, self.status)
        self._needs_data = bool(agent.world.learned_outcomes()) or cost_limit_of(agent.config) is not None

    def use_model(self) -> Metrics:
        """Learn from the model, after each fit, and return numbers to log."""
        raise NotImplementedError

    def _configure_replay(self, agent: Agent) -> OffPolicyConfig:
        """Only the model learns from the replay buffer."""
        collecting = {name: getattr(agent.config, name) for name in COLLECTING_OPTIONS}
        return OffPolicyConfig(updates_per_step=0, **collecting)

    def advance(self) -> Metrics | None:
        if self._warmup.demo_steps and not self.model_trainer.fits:
            return self._run_cycle(self._prepare)
        return super().advance()

    def finish(self) -> Metrics | None:
        """The final policy has learned from every real step."""
        steps = self.status.steps
        has_news = steps >= self._warmup.steps and steps > self.model_trainer.fitted_at and len(self.storage)
        return self._run_cycle(self._prepare) if has_news else None

    def _wants_to_learn(self) -> Tensor:
        return self._needs_preparing() & (self._counters.steps >= self._warmup.steps)

    def _is_untrained(self) -> Tensor:
        """A model that has never been fitted must not steer."""
        return (self.model_trainer.next_fit_at == 0) & self._needs_data

    def _needs_preparing(self) -> Tensor:
        return self._counters.steps >= self.model_trainer.next_fit_at

    def _prepare(self) -> None:
        self._report(check_finite(self.model_trainer.fit(), self.status) | self.use_model())


class PlanningFlow(ModelFlow):
    """A planner has nothing to learn but its model, so each fit counts as its update."""

    agent: MPC

    def __init__(self, env: Env, agent: MPC, storage: Any = None) -> None:
        config_of(agent, MPCConfig, "planning")
        super().__init__(env, agent, storage)
        self.diverged = agent.planner.lookahead.diverged.clone()

    def collect(self) -> Step:
        # The planner also counts the rollouts of evaluations, which must leave no trace in a run.
        counter = self.agent.planner.lookahead.diverged.zero_()
        step = super().collect()
        self.diverged += counter
        return step

    def use_model(self) -> Metrics:
        self.status.updates += 1
        if self.graphs.is_busy is not None and not self.graphs.is_busy:
            self._compile_planner()
        diverged = int(self.diverged)
        self.diverged.zero_()
        return {"model_diverged": diverged}

    def _compile_planner(self) -> None:
        """Now, while no robot waits for it."""
        spec = self.env.spec
        if self.collector.step is None:
            # Demos are fitted before the env's first reset.
            first = torch.ones(spec.num_envs, dtype=torch.bool, device=spec.device)
            step = step_of(spaces.blank(spec.observation_space, spec.num_envs, spec.device), first, {})
        else:
            step = self.collector.latest()
        with forked(spec.device), torch.no_grad():
            carry = tree.to_device(self.agent.initial(spec.num_envs), spec.device)
            self.agent.act(step, carry, explore=True)


class OnPolicyDynaFlow(ModelFlow):
    """After each fit, an on-policy learner imagines episodes and learns from them."""

    agent: Dyna

    def __init__(self, env: Env, agent: Dyna, storage: Any = None) -> None:
        config_of(agent, DynaConfig, "on-policy-dyna")
        self._learner_config = config_of(agent.learner, OnPolicyConfig, "on-policy-dyna")
        super().__init__(env, agent, storage)
        self._imagination: Imagination | None = None

    def use_model(self) -> Metrics:
        config = self.config
        horizon = round(config.horizon(self.status))
        self.agent.begin_rounds()
        imagination = self._imagination_for(horizon)
        # It scores the task's reward, which a reward-free run must not learn from.
        validates = config.validate_every and not self._learner_config.reward_free
        validation = Validation(self.agent, self.model_trainer, horizon) if validates else None
        metrics: Metrics = {}
        counts: Counter[str] = Counter(horizon=horizon)
        # A request to stop waits for the last round, or a resumed run would have missed the others.
        while counts["iterations"] < config.iterations:
            counts["iterations"] += 1
            counts["model_diverged"] += imagination.play()
            rollout = drain(imagination.storage, self.agent)
            if rollout.valid.any():
                metrics |= self.learn([rollout])
            if validation is not None and counts["iterations"] % (config.validate_every or 1) == 0:
                metrics["members_improved"] = validation.fraction_improved()
                if metrics["members_improved"] < config.validate_share:
                    break
        return metrics | counts

    def _imagination_for(self, horizon: int) -> Imagination:
        """One without hooks leaves no trace, and is used again: a new one would have to be recorded again."""

        def build(spec: Spec) -> Any:
            return self._learner_config.storage.build(spec, spec.num_envs * horizon)

        imagination = self._imagination
        if imagination is None or imagination.horizon != horizon or any(imagination.collector.hooks):
            self.graphs.release()
            imagination = Imagination(self.agent, self.model_trainer, horizon, build, self.attached_hooks)
        self._imagination = imagination
        return imagination


class DynaFlow(ModelFlow):
    """An off-policy learner takes its updates as usual, on batches of real and imagined steps."""

    agent: Dyna
    # Its fits wait for an update, and its policy is trained once it has had one.
    _wants_to_learn = OffPolicy._wants_to_learn
    _is_untrained = OffPolicy._is_untrained

    def __init__(self, env: Env, agent: Dyna, storage: Any = None) -> None:
        horizon = config_of(agent, DynaConfig, "dyna").horizon
        super().__init__(env, agent, storage)
        self._has_imagined = False
        # The longest first, so that a replay buffer that will not fit is refused before any real step.
        self._make_room(round(max(horizon.start, horizon.end)))

    def _configure_replay(self, agent: Agent) -> OffPolicyConfig:
        return config_of(agent.unwrapped, OffPolicyConfig, "dyna")

    def use_model(self) -> Metrics:
        horizon = round(self.config.horizon(self.status))
        if horizon != self.horizon:
            self._make_room(horizon)
        diverged = self._imagination.play()
        self._has_imagined = len(self.imagined) > 0
        return {"model_diverged": diverged, "horizon": horizon}

    def finish(self) -> Metrics | None:
        metrics = OffPolicy.finish(self) or {}
        audit = self.model_trainer.audit()
        self._report(audit)
        return metrics | audit

    def sample(self) -> Transitions:
        return join_batches([self._sample_from(storage, rows) for storage, rows in self._sources()])

    def load_state_dict(self, state: State) -> None:
        self._make_room(state["horizon"])
        super().load_state_dict(state)
        self._has_imagined = len(self.imagined) > 0

    def _learn_from_demos(self, updates: int) -> None:
        self._report(self.use_model())
        super()._learn_from_demos(updates)

    def _sources(self) -> list[tuple[Any, int]]:
        size = self._replay_config.batch_size
        real = round(size * self.config.real_share) if self._has_imagined else size
        sources = [(self.storage, real), (self.imagined, size - real)]
        return [(storage, rows) for storage, rows in sources if rows]

    def _make_room(self, horizon: int) -> None:
        """An empty buffer for imagined steps, with room for `keep_fits` episodes in each slot."""

        def build(spec: Spec) -> Any:
            capacity = spec.num_envs * (horizon + 1) * self.config.keep_fits
            kind = PrioritizedReplay if self._replay_config.prioritized else Replay
            return priorities.build_replay(spec, self._replay_config, kind(spec, capacity=capacity))

        # They hold the buffer that is given up.
        self.graphs.release()
        self.horizon = horizon
        self._imagination = Imagination(self.agent, self.model_trainer, horizon, build, self.attached_hooks)
        self.imagined = self._imagination.storage


def join_batches(parts: list[Transitions]) -> Transitions:
    if len(parts) == 1:
        return parts[0]
    # Only real steps have infos, and only the learner's own decisions have extras.
    shared = [key for key in parts[0].extras if all(key in part.extras for part in parts)]
    parts = [
        replace(part, info={}, cost=None, extras={key: part.extras[key] for key in shared}) for part in parts
    ]
    if any(part.action_mask is None for part in parts):
        # Imagined steps have masks only from the fit after the first real one.
        parts = [replace(part, action_mask=None, next_action_mask=None) for part in parts]
    return tree.concatenate(*parts)

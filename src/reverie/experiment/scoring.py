"""A run's scores: from an evaluation env or, where there is none, from its last training episodes."""

import math
from collections.abc import Callable

from reverie.agents.costs import cost_limit_of
from reverie.core.players import OUTCOME
from reverie.core.protocols import Env, Policy, State
from reverie.core.seeding import child_seed
from reverie.envs.wrappers import load_own_state, own_state_of
from reverie.experiment.run_config import RunConfig
from reverie.flows.evaluation import Evaluation, Evaluator
from reverie.monitor.recorder import RECENT_EPISODES, Recorder

FEWEST_EPISODES_FOR_TARGET = 20


class Scorer:
    def __init__(self, policy: Policy, env: Env | None, config: RunConfig, recorder: Recorder) -> None:
        self.cost_limit = cost_limit_of(getattr(policy, "config", None))
        self._evaluator = None if env is None else Evaluator(policy, env, max_steps=config.eval_max_steps)
        self.env = env
        self.config = config
        self.recorder = recorder
        self.best: float | None = None

    @property
    def source(self) -> str:
        return (
            f"last {self.recorder.recent.maxlen} training episodes"
            if self.env is None
            else "evaluation episodes"
        )

    def score(self, occasion: int | str, cancelled: Callable[[], bool]) -> Evaluation | None:
        """Each occasion (a step count, or "final") has seeds of its own."""
        if self._evaluator is None:
            recent = self.recorder.recent
            # The first of many slots to end are no fair sample.
            is_fair = len(recent) == recent.maxlen or recent.maxlen == RECENT_EPISODES or occasion == "final"
            return Evaluation.of(list(recent)) if recent and is_fair else None
        config = self.config
        episodes = config.eval_episodes if occasion == "final" else episodes_needed(config)
        if not episodes:
            return None
        seed = child_seed(config.seed, "evaluation", occasion)
        return self._evaluator.run(episodes, seed, cancelled)

    def meets_target(self, score: Evaluation) -> bool:
        target = self.config.target_return
        is_enough = len(score.returns) >= FEWEST_EPISODES_FOR_TARGET
        return target is not None and is_enough and score.mean >= target and self.keeps_limit(score)

    def keeps_limit(self, score: Evaluation) -> bool:
        return self.cost_limit is None or (score.mean_cost is not None and score.mean_cost <= self.cost_limit)

    def training_meets_target(self) -> bool:
        recent = self.recorder.recent
        if self.env is not None or self.config.target_return is None or len(recent) != recent.maxlen:
            return False
        return self.meets_target(Evaluation.of(list(recent)))

    def state_dict(self) -> State:
        return {"best": self.best, "env_attributes": own_state_of(self.env)}

    def load_state_dict(self, state: State) -> None:
        self.best = state["best"]
        load_own_state(self.env, state["env_attributes"], seeds_anew=True)


def window_of(config: RunConfig, slots: int, eval_env: Env | None) -> int:
    """Where the last training episodes are the score, each slot has its part in it."""
    return max(RECENT_EPISODES, slots) if eval_env is None and episodes_needed(config) else RECENT_EPISODES


def episodes_needed(config: RunConfig) -> int:
    """The episodes of an evaluation during the run."""
    return max(config.eval_episodes, FEWEST_EPISODES_FOR_TARGET if config.target_return is not None else 0)


def metrics_of(score: Evaluation) -> dict[str, float]:
    metrics = {"eval_return": score.mean, "eval_length": sum(score.lengths) / len(score.lengths)}
    if score.mean_cost is not None:
        metrics["eval_cost"] = score.mean_cost
    for key, values in score.info.items():
        reported = [value for value in values if not math.isnan(value)]
        if reported and key != OUTCOME:
            metrics[f"eval_info/{key}"] = sum(reported) / len(reported)
    results = {"eval_wins": score.wins, "eval_draws": score.draws, "eval_losses": score.losses}
    return metrics | {name: count for name, count in results.items() if count is not None}


def results_of(score: Evaluation) -> str:
    """In words that go on a sentence, or nothing if there was no opponent and no cost."""
    games = "" if score.wins is None else f": {score.wins} won, {score.draws} drawn, {score.losses} lost"
    return games + ("" if score.mean_cost is None else f", at a cost of {score.mean_cost:,.4g}")

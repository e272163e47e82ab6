"""How much of the spread of the scores each option explains, by Optuna's fANOVA."""

import math

import optuna

from reverie.sweep.plan import Plan
from reverie.sweep.results import Setting
from reverie.sweep.study import quietly

FEWEST_SETTINGS = 4
# fANOVA's time grows faster than the number of settings.
MOST_SETTINGS = 300


def importance(plan: Plan, settings: list[Setting]) -> dict[str, float]:
    """Shares that sum to 1, the largest first. None if the scores are too few or all the same."""
    if len(settings) < FEWEST_SETTINGS or settings[0].score == settings[-1].score:
        return {}
    # fANOVA would measure a log range on a linear scale, and give each choice a column of its own.
    unit = dict.fromkeys(plan.axes, optuna.distributions.FloatDistribution(0, 1))
    with quietly():
        study = optuna.create_study(direction="maximize")
        for setting in settings[:: math.ceil(len(settings) / MOST_SETTINGS)]:
            shares = {name: axis.share(setting.first.point[name]) for name, axis in plan.axes.items()}
            study.add_trial(
                optuna.trial.create_trial(params=shares, distributions=dict(unit), value=setting.score)
            )
        evaluator = optuna.importance.FanovaImportanceEvaluator(seed=0)
        found = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: float(share) for name, share in found.items()}

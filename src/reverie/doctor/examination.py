"""Every check, applied to one run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from reverie.doctor import failure, hidden_state, players, policy, speed, task, values
from reverie.doctor.records import Records
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Verdict

# Causes come before what they tend to cause.
CHECKS: dict[str, Callable[[Records], Verdict]] = {
    "error": failure.failed,
    "non-finite": failure.non_finite,
    "no-reward": task.no_reward,
    "badly-scaled-observations": task.badly_scaled_observations,
    "indistinguishable-agents": players.indistinguishable_agents,
    "needs-memory": hidden_state.needs_memory,
    "exploited-model": values.exploited_model,
    "diverging-values": values.diverging_values,
    "large-policy-step": policy.large_policy_step,
    "collapsed-entropy": policy.collapsed_entropy,
    "saturated-actions": policy.saturated_actions,
    "slow-env": speed.slow_env,
    "not-compiled": speed.not_compiled,
}


@dataclass
class Examination:
    """Each check is in one of the last four fields. The dicts give the reason, by the check's name."""

    run: str
    agent: str
    env: str
    status: str
    steps: int
    findings: list[Finding] = field(default_factory=list)
    not_checked: dict[str, str] = field(default_factory=dict)
    passed: dict[str, str] = field(default_factory=dict)
    not_applicable: dict[str, str] = field(default_factory=dict)


def examine(run: str | Path) -> Examination:
    records = Records(run)
    examination = Examination(
        run=str(records.folder.path),
        agent=str(records.settings["agent"]),
        env=str(records.settings["env"]),
        status=records.status,
        steps=records.steps,
    )
    for name, check in CHECKS.items():
        try:
            verdict = check(records)
        except NotChecked as reason:
            examination.not_checked[name] = str(reason)
        except NotApplicable as reason:
            examination.not_applicable[name] = str(reason)
        else:
            if isinstance(verdict, Finding):
                examination.findings.append(verdict)
            else:
                examination.passed[name] = verdict.evidence
    return examination


def diagnose(run: str | Path) -> list[Finding]:
    """The faults that a run's records show, causes first. It changes nothing, and imports nothing they name.

    A check that the records are too short or too old for gives no finding. `reverie doctor` lists those.
    """
    return examine(run).findings

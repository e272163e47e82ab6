"""Every check, applied to one run."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from reverie.core.terminal import printable
from reverie.doctor import failure, hidden_state, players, policy, speed, task, values
from reverie.doctor.records import Records
from reverie.doctor.verdicts import Finding, NotApplicable, NotChecked, Passed, Verdict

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
    "broken-limit": task.broken_limit,
    "slow-env": speed.slow_env,
    "not-compiled": speed.not_compiled,
}
# With separate policies, the others are made for each role.
OF_THE_RUN = ("error", "indistinguishable-agents", "needs-memory", "slow-env", "not-compiled")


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
    each_role = [Records(run, role) for role in records.roles]
    for name, check in CHECKS.items():
        try:
            verdict = _of_roles(check, each_role) if each_role and name not in OF_THE_RUN else check(records)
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


def _of_roles(check: Callable[[Records], Verdict], each_role: list[Records]) -> Verdict:
    """The first finding of any role. It passes only if all to which the check applies do."""
    passed: list[str] = []
    reasons: list[Exception] = []
    for records in each_role:
        whose = f"For {printable(str(records.role))}:"
        try:
            verdict = check(records)
        except (NotChecked, NotApplicable) as reason:
            reasons.append(type(reason)(f"{whose} {reason}"))
            continue
        if isinstance(verdict, Finding):
            return replace(verdict, evidence=f"{whose} {verdict.evidence}")
        passed.append(f"{whose} {verdict.evidence}")
    unchecked = [reason for reason in reasons if isinstance(reason, NotChecked)]
    if unchecked or not passed:
        raise (unchecked or reasons)[0]
    return Passed(" ".join(passed))


def diagnose(run: str | Path) -> list[Finding]:
    """The faults that a run's records show, causes first. It changes nothing, and imports nothing they name.

    A check that the records are too short or too old for gives no finding. `reverie doctor` lists those.
    """
    return examine(run).findings

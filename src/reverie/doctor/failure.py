"""A run that ended in an error, or recorded NaN or infinity."""

from reverie.analysis.text import printable
from reverie.core.errors import EnvLost, NonFiniteError
from reverie.doctor.advice import Advice
from reverie.doctor.records import Records, as_number
from reverie.doctor.verdicts import Finding, NotChecked, Passed, Verdict

LONGEST_ERROR = 600
CHECK_THE_ENV = "`reverie check ENV` looks for faults in the env."


def failed(run: Records) -> Verdict:
    if not run.summary:
        raise NotChecked("summary.json is missing or damaged.")
    if run.status != "failed":
        return Passed("summary.json records no error.")
    if _ended_by(run, NonFiniteError):
        return Passed("The only error is a number that was not finite.")
    advice = Advice(run)
    if _ended_by(run, EnvLost) and run.number("workers"):
        words = "0 --wait all" if run.setting("wait") == "any" else "0"
        advice.set("workers", words, "get the env's own error in this process")
    start = "goes on from the last checkpoint" if run.folder.checkpoint_files() else "starts it again"
    arguments = "".join(f", {printable(name)}=..." for name in run.objects)
    resume = f"reverie.resume(RUN{arguments})" if arguments else "reverie resume RUN"
    fix = f"Fix what the error names; train.log has the warnings before it. `{resume}` {start}."
    return Finding("error", "The run ended in an error.", _error(run), advice.text(fix))


def non_finite(run: Records) -> Verdict:
    if _ended_by(run, NonFiniteError):
        evidence = _error(run)
    elif run.non_finite:
        steps, column, cell = min(run.non_finite)
        evidence = f"{column} is {cell} at step {steps:,}."
    elif not run.summary:
        raise NotChecked("summary.json is missing or damaged.")
    else:
        return Passed("No NaN or infinity is recorded.")
    summary = "A number became NaN or infinite."
    if "The env gave" in evidence:
        cause = "It came from the env, so no option of the agent helps: fix the env's step or reset."
        return Finding("non-finite", summary, evidence, f"{cause} {CHECK_THE_ENV}")
    advice = Advice(run)
    advice.scale("lr", 0.1, "take smaller steps")
    advice.scale("model.lr", 0.1, "fit the model in smaller steps")
    advice.set("normalize_obs", True, "standardise the observations")
    advice.set("normalize_reward", True, "keep the values near 1")
    if run.setting("precision") == "bf16":
        advice.set("precision", "fp32", "compute in full precision")
    return Finding("non-finite", summary, evidence, advice.text(CHECK_THE_ENV))


def _ended_by(run: Records, kind: type[Exception]) -> bool:
    return run.status == "failed" and str(run.summary.get("error")).startswith(f"{kind.__name__}:")


def _error(run: Records) -> str:
    words = " ".join(str(run.summary.get("error")).split())
    if len(words) > LONGEST_ERROR:
        # A worker's traceback has its cause at the end.
        words = f"{words[: LONGEST_ERROR // 2]} ... {words[-LONGEST_ERROR // 2 :]}"
    steps = int(as_number(run.summary.get("steps")) or run.steps)
    return f'It stopped at step {steps:,} with "{printable(words)}".'

"""reverie export RUN"""

from dataclasses import asdict
from typing import Any

from reverie.agents.iqn import IQNConfig
from reverie.cli.arguments import Outcome, describe_options, expect, refuse_unknown, split
from reverie.core.coercion import coerce
from reverie.core.options import nest
from reverie.deploy.export import export, export_path
from reverie.experiment.own_secrets import load_with_secrets
from reverie.experiment.policy_file import best_of

OPTIONS = {
    "out": "The file: .onnx, .pt2 for torch.export, .json for Godot, or .h for C. [policy.onnx]",
    "with_mask": "Add an input for the action mask. [if training had masks outside the observation]",
    "agent": "For a policy with agent_ids, or separate policies: the name of the agent to export.",
    "best": "Take best.safetensors, not the latest policy.",
    "cvar": "For IQN: act risk-aversely, on this worst fraction of the return distribution.",
    "vec_normalize": "For a Stable-Baselines3 .zip: false says that its observations were not normalised.",
    "planner": "For td-mpc2: none exports its policy network, without the search.",
}


def run(words: list[str]) -> Outcome:
    path, options = _parse(words)
    if coerce("best", bool, options.pop("best", False)):
        path = best_of(path)
    acting: dict[str, Any] = {
        name: options.pop(name) for name in ("cvar", "planner", "vec_normalize") if name in options
    }
    policy = load_with_secrets(path, acting, may_import=True)
    done = export(policy, options.pop("out", "policy.onnx"), **options)
    lines = [f"Wrote {done.path}: {', '.join(done.inputs)} -> {', '.join(done.outputs)}"]
    lines.append(f"It acts as predict does, to within {done.error:.1g}.")
    if done.state_size:
        lines.append(
            f"Its state is {done.state_size} floats: zeros at an episode's start, and then its last output."
        )
    if (needs := done.footprint) is not None:
        lines.append(
            f"A call needs {needs.flash_bytes:,} bytes of flash beside its code, "
            f"{needs.ram_bytes:,} bytes of RAM "
            f"and {needs.multiply_adds:,} multiply-adds."
        )
    if done.milliseconds is not None:
        lines.append(f"Latency: {done.milliseconds:.3g} ms for one observation")
    return Outcome(asdict(done) | {"path": str(done.path)}, "\n".join(lines))


def validate(words: list[str]) -> None:
    _, options = _parse(words)
    export_path(options.get("out", "policy.onnx"))
    coerce("best", bool, options.get("best", False))
    coerce("with_mask", bool | None, options.get("with_mask"))
    IQNConfig(cvar=options.get("cvar", 1))


def describe(words: list[str]) -> str:
    return describe_options("Options", OPTIONS)


def _parse(words: list[str]) -> tuple[Any, dict[str, Any]]:
    operands, options = split(words, {"with_mask", "best"})
    (path,) = expect(operands, "RUN", 1)
    options = nest(options)
    refuse_unknown(options, OPTIONS)
    return path, options

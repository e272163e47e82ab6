"""The table in docs/agents.md of what each agent can do."""

from reverie.agents import AGENTS
from reverie.experiment.features import FEATURES, features_of
from reverie.experiment.recipe import choose_agent


def feature_table() -> str:
    """In Markdown."""
    lines = [f"| Agent | {' | '.join(FEATURES)} |", "|---" + "|:-:" * len(FEATURES) + "|"]
    for name in AGENTS:
        own = features_of(choose_agent(name).source)
        marks = ["✓" if feature in own else "" for feature in FEATURES]
        lines.append(f"| `{name}` | {' | '.join(marks)} |")
    return "\n".join(lines)

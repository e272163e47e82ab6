"""reverie compare SOURCE ..."""

from reverie.analysis.comparison import CompareConfig
from reverie.analysis.output import compare
from reverie.analysis.text import for_terminal
from reverie.cli.arguments import Outcome, describe_options, expect, split
from reverie.core.coercion import coerce

SOURCES = "\nA source is a run, a folder of runs, or a table with the columns agent, env, seed and score."
OUT = "A folder for the report, the figures and the tables; or one .html, .csv or .tex file."


def run(words: list[str]) -> Outcome:
    sources, options = split(words)
    comparison = compare(sources, **options)
    written = f"\n\nWrote {options['out']}" if "out" in options else ""
    return Outcome(comparison.as_dict(), for_terminal(comparison) + written)


def validate(words: list[str]) -> None:
    sources, options = split(words)
    expect(sources[:1], "SOURCE", 1)
    coerce("out", str | None, options.pop("out", None))
    CompareConfig(**options)


def describe(words: list[str]) -> str:
    return "\n".join([SOURCES, describe_options("Options", CompareConfig.fields | {"out": OUT})])

"""For each task, the scores that normalising maps to 0 and to 1."""

from functools import cache
from pathlib import Path

from reverie.analysis.caveats import grouped, named
from reverie.analysis.scores import REQUIRED, Score
from reverie.core.errors import ReverieError, unknown
from reverie.core.files import user_path
from reverie.core.tables import Dialect, read_table
from reverie.envs.atari.games import game_of

Span = tuple[float, float]
# Random and human play after up to 30 no-ops (Wang et al. 2016), as DeepMind's DQN Zoo lists them.
ATARI = Path(__file__).with_name("atari_human.csv")
COLUMNS = {
    "env": REQUIRED["env"],
    "low": ("low", "min", "random", "worst"),
    "high": ("high", "max", "human", "expert", "best"),
}


def spans_of(choice: str, scores: list[Score], dialect: Dialect) -> dict[str, Span]:
    tasks = grouped(scores, lambda each: each.env)
    word = choice.strip().lower()
    if word == "none":
        return dict.fromkeys(tasks, (0.0, 1.0))
    if word == "minmax":
        return {env: _range_of([score.score for score in own]) for env, own in tasks.items()}
    if word != "human" and not user_path(choice).is_file():
        raise unknown(
            "value of normalize:", choice, ["none", "minmax", "human"], "Or name a table of scores."
        )
    spans = _read(ATARI, Dialect("point")) if word == "human" else _read(user_path(choice), dialect)
    if lacking := [env for env in tasks if _key(env) not in spans]:
        atari = "The human scores cover the 57 standard Atari games, so there are"
        source = atari if word == "human" else f"{choice} has"
        raise ReverieError(f"{source} no reference scores for {named(lacking)}.")
    return {env: spans[_key(env)] for env in tasks}


def _range_of(values: list[float]) -> Span:
    """Where every run has the same score, each is as good as the best."""
    low, high = min(values), max(values)
    return (low, high) if low < high else (high - max(abs(high), 1), high)


def _read(path: Path, dialect: Dialect) -> dict[str, Span]:
    table = read_table(path, COLUMNS, {}, dialect)
    numbers = table.numbers(["low", "high"])
    spans = {}
    for line, row in table.rows.items():
        if _key(row["env"]) in spans:
            raise table.fault(line, f"{row['env']} is there twice")
        if numbers[line, "high"] <= numbers[line, "low"]:
            raise table.fault(line, f"the high score of {row['env']} must lie above its low one")
        spans[_key(row["env"])] = (numbers[line, "low"], numbers[line, "high"])
    return spans


def _key(env: str) -> str:
    """atari/ms_pacman, ALE/MsPacman-v5 and Ms. Pac-Man are one game."""
    game = game_of(env)
    letters = "".join(filter(str.isalnum, env if game is None else game[0])).casefold()
    return letters if letters in _atari_keys() else env.casefold()


@cache
def _atari_keys() -> set[str]:
    rows = read_table(ATARI, COLUMNS, {}, Dialect()).rows.values()
    return {row["env"].replace("_", "") for row in rows}

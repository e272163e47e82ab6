import csv
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import gymnasium
import pytest
from scipy import stats

import reverie as rv
from reverie.analysis.references import ATARI
from reverie.cli.main import main
from reverie.envs.atari.emulator.game import games
from reverie.experiment.config_file import read_config, write_config
from reverie.experiment.folder import RunFolder
from tests.analysis.test_tables import saved
from tests.experiment.helpers import assert_same_run, rows, stop_at
from tests.quick import long, tiny, train, train_words

pytestmark = pytest.mark.filterwarnings("ignore::reverie.ReverieWarning")
TWO_TASKS = (
    "agent,env,seed,score\na,x,0,10\na,x,1,20\na,y,0,-4\na,y,1,0\nb,x,0,0\nb,x,1,10\nb,y,0,-8\nb,y,1,-6\n"
)


@pytest.fixture(scope="module")
def ablation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ablation")
    for gamma in (0.5, 0.9):
        for seed in (0, 1):
            train(
                folder / str(gamma) / str(seed), seed=seed, gamma=gamma, eval_every=40, num_envs=3, steps=90
            )
    return folder


@pytest.fixture
def registered(monkeypatch):
    """The id of an env that only this process knows."""
    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", "reverie.testing:Constant")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return spec.id


def means(comparison):
    return {name: metrics["mean"].value for name, metrics in comparison.agents.items()}


def says(comparison, words):
    return any(words in warning for warning in comparison.warnings)


def test_json_has_the_stated_shape(tmp_path, capsys):
    assert main(["compare", str(saved(tmp_path, TWO_TASKS)), "--normalize", "minmax", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert list(printed["agents"]["a"]) == ["mean", "median", "iqm", "optimality_gap"]
    # Each task's normalised scores are 0.5 and 1.
    margin = stats.t.ppf(0.975, 2) * 0.25 / 2**0.5
    assert printed["agents"]["a"]["mean"] == pytest.approx(
        {"value": 0.75, "low": 0.75 - margin, "high": 0.75 + margin}, rel=1e-4
    )
    assert printed["improvement"][0]["value"] == (3.5 / 4 + 1) / 2
    assert "Too few seeds" in printed["warnings"][0]


def test_the_order_of_the_rows_changes_nothing(tmp_path):
    header, *lines = TWO_TASKS.splitlines()
    clean = rv.compare(saved(tmp_path, TWO_TASKS)).as_dict()
    assert rv.compare(saved(tmp_path, "\n".join([header, *lines[::-1]]))).as_dict() == clean


def test_human_scores_are_found_under_any_name_of_a_game(tmp_path):
    table = "agent,env,seed,score\na,atari/pong,0,14.6\na,ALE/MsPacman-v5,0,307.3\na,Breakout,0,59.3\n"
    assert means(rv.compare(saved(tmp_path, table), normalize="human")) == pytest.approx(
        {"a": (1 + 0 + 2) / 3}
    )
    assert {line.split(",")[0] for line in ATARI.read_text().splitlines()[1:]} == set(games())
    with pytest.raises(rv.ReverieError, match="no reference scores for x, y"):
        rv.compare(saved(tmp_path, TWO_TASKS), normalize="human")


def test_a_table_of_reference_scores(tmp_path):
    (tmp_path / "refs.csv").write_text("Env;Random;Expert\nx;0;10\ny;-8;-7,5\n")
    assert means(rv.compare(saved(tmp_path, TWO_TASKS), normalize=tmp_path / "refs.csv")) == {
        "a": 6.75,
        "b": 1.25,
    }


def test_missing_scores_are_named(tmp_path):
    comparison = rv.compare(saved(tmp_path, TWO_TASKS + "a,z,0,1\n"))
    assert says(comparison, "missing for b on z. So the aggregates leave out z")
    assert says(comparison, "a on z (no seed 1)")
    assert (comparison.tasks, comparison.per_task["a"]["z"]) == (["x", "y"], [1])


def test_the_arms_of_an_ablation_are_never_pooled_silently(ablation):
    with pytest.raises(rv.ReverieError, match=r"is there twice.*--by gamma"):
        rv.compare(ablation)
    assert says(rv.compare([ablation / "0.5" / "0", ablation / "0.9" / "1"]), "differ in gamma")
    comparison = rv.compare(ablation, by="gamma")
    final = [
        json.loads((ablation / "0.5" / seed / "summary.json").read_text())["eval_return"] for seed in "01"
    ]
    assert comparison.per_task["ppo gamma=0.5"] == {"CartPole-v1": final}
    assert comparison.curves["ppo gamma=0.5"].value[-1] == pytest.approx(sum(final) / 2)
    with pytest.raises(rv.ReverieError, match="Did you mean 'gamma'"):
        rv.compare(ablation, by="gama")


def test_at_steps_takes_the_evaluation_of_that_step(ablation):
    run = ablation / "0.5" / "0"
    second = [row for row in rows(run) if "eval_return" in row][1]
    assert second["steps"] > 80
    assert means(rv.compare(run, at_steps=80)) == {"ppo": second["eval_return"]}
    with pytest.raises(rv.ReverieError, match="no score at 500 steps"):
        rv.compare(run, at_steps=500)


def test_unfinished_runs_and_unequal_budgets_are_warned_of(ablation, tmp_path):
    train(tmp_path, "dqn", callbacks=[stop_at(60)])
    with pytest.warns(rv.ReverieWarning, match="budgets are unequal on CartPole-v1"):
        comparison = rv.compare([tmp_path, ablation / "0.5"])
    assert says(comparison, f"{tmp_path} (stopped)")


@pytest.mark.long
def test_differing_atari_protocols_are_warned_of(tmp_path):
    options = {"steps": 8, "eval_episodes": 1, "env_kwargs": {"max_frames": 8, "backend": "ale"}}
    train(tmp_path / "a", "a2c", "atari/pong", **options)
    train(tmp_path / "b", "a2c", "ALE/Breakout-v5", **options)
    assert says(rv.compare(tmp_path), "sticky is 0.0 or 0.25")


def test_stored_atari_runs_with_differing_protocols_are_warned_of(tmp_path):
    for seed, sticky in enumerate((0.0, 0.25)):
        run = shutil.copytree(Path(__file__).parents[1] / "formats" / "v1" / "a2c", tmp_path / str(seed))
        changed = read_config(run / "config.toml") | {"seed": seed}
        changed["env_kwargs"]["sticky"] = sticky
        write_config(run / "config.toml", changed)
        RunFolder(run).write_summary({"status": "finished", "steps": 80, "eval_return": -21.0})
    assert says(rv.compare(tmp_path), "sticky is 0.0 or 0.25")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.words = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.words.append(data)


def test_names_stay_text_everywhere(tmp_path, capsys):
    names = ["<script>alert(1)</script>", "=1+1", r"_$\frac$ 100% & [more]", "\x1b[2J"]
    table = "agent,env,seed,score\n" + "".join(
        f"{name},@x,{seed},{seed}\n" for name in names for seed in (0, 1)
    )
    assert main(["compare", str(saved(tmp_path, table)), "--out", str(tmp_path / "out")]) == 0
    assert "\x1b" not in capsys.readouterr().out
    page = Page((tmp_path / "out" / "report.html").read_text(encoding="utf-8"))
    assert "script" not in page.tags
    assert set(names[:3]) <= set(page.words)
    assert [source[:15] for source in page.sources] == ["data:image/png;"] * 3
    with (tmp_path / "out" / "tasks.csv").open(encoding="utf-8-sig") as file:
        assert ["'@x", "'=1+1", "2", "0.5", str(0.5**0.5)] in list(csv.reader(file))
    assert r"\_\$\textbackslash{}frac\$ 100\% \& [more]" in (tmp_path / "out" / "tasks.tex").read_text()


def test_out_never_replaces_the_scores(tmp_path):
    path = saved(tmp_path, TWO_TASKS)
    with pytest.raises(rv.ReverieError, match="never overwritten"):
        rv.compare(path, out=path)
    for _ in range(2):
        rv.compare(path, out=tmp_path / "tasks.csv")
    assert path.read_text() == TWO_TASKS


@pytest.mark.long
def test_seeds_make_the_runs_that_one_at_a_time_would(tmp_path, capsys):
    assert main([*train_words(tmp_path / "many", seeds=2, seed=4), "--json"]) == 0
    assert [run["seed"] for run in json.loads(capsys.readouterr().out)["runs"]] == [4, 5]
    assert_same_run(tmp_path / "many" / "seed-5", train(tmp_path / "one", seed=5).path)
    assert len(rv.compare(tmp_path / "many").per_task["ppo"]["CartPole-v1"]) == 2


def test_a_seed_that_fails_stops_no_other(registered, tmp_path):
    def fail_first(event):
        if not (tmp_path / "seed-7").exists():
            raise rv.ReverieError("Out of luck.")

    with pytest.raises(rv.ReverieError, match=r"These seeds failed: 3\. Out of luck\. The others are in"):
        rv.train_seeds(
            "ppo",
            registered,
            seeds=[3, 7],
            out=tmp_path,
            callbacks=[fail_first],
            threads=1024,
            **tiny(steps=8),
        )
    shutil.rmtree(tmp_path / "seed-3")
    assert rv.compare(tmp_path).tasks == [registered]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"seeds": 0}, "from 1 to"), ({"seeds": "1,1"}, "twice"), ({"live": True}, "copies")],
)
def test_bad_seeds_are_refused_at_once(options, message, tmp_path):
    with pytest.raises(rv.ReverieError, match=message):
        rv.train_seeds("ppo", "CartPole-v1", out=tmp_path, **options)


def test_runs_on_unlike_tasks_are_warned_of(tmp_path):
    train(tmp_path / "ppo", "ppo", "gym/Pendulum-v1", steps=8)
    train(tmp_path / "a2c", "a2c", "gym/Pendulum-v1", steps=8, env_kwargs={"g": 1.0}, max_episode_steps=20)
    (warning,) = [each for each in rv.compare(tmp_path).warnings if "not on the same task" in each]
    assert "env_kwargs.g" in warning
    assert "max_episode_steps" in warning


def test_a_tables_run_that_ended_a_tick_past_the_budget_gives_its_final_score(tmp_path):
    rows = "agent,env,seed,score,steps,return_of\na,x,0,9,50000,training\na,x,0,5,100007,evaluation\n"
    assert means(rv.compare(saved(tmp_path, rows), at_steps=100_000)) == {"a": 5}
    assert says(rv.compare(saved(tmp_path, rows), at_steps=50_000), "their training returns count")


@pytest.mark.parametrize("name", ["paper.tex", long("index.html")])
def test_only_its_own_files_are_overwritten(name, tmp_path):
    table = saved(tmp_path, TWO_TASKS)
    for _ in range(2):
        rv.compare(table, out=tmp_path / name, resamples=100)
    (tmp_path / name).write_text("mine")
    with pytest.raises(rv.ReverieError, match="never overwritten"):
        rv.compare(table, out=tmp_path / name, resamples=100)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.long
def test_seeds_find_an_env_that_the_caller_registered(registered, tmp_path):
    (run,) = rv.train_seeds("ppo", registered, seeds=1, out=tmp_path, **tiny(steps=8))
    assert run["eval_return"] == 8


def test_one_seed_gives_unbounded_intervals_in_every_output(tmp_path):
    table = tmp_path / "scores.csv"
    table.write_text("agent,env,seed,score,steps\na,x,0,1,10\na,x,0,2,20\nb,x,0,3,10\nb,x,0,5,20\n")
    with pytest.warns(rv.ReverieWarning, match="intervals are unbounded"):
        comparison = rv.compare(table, out=tmp_path / "report.html")
    plain = json.loads(json.dumps(comparison.as_dict(), allow_nan=False))
    assert plain["agents"]["b"]["mean"] == {"value": 5, "low": None, "high": None}
    assert "5 [-inf, inf]" in (tmp_path / "report.html").read_text(encoding="utf-8")

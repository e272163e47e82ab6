import re
import sys
import tomllib
from pathlib import Path

import pytest

from reverie import ReverieError
from tests.experiment.helpers import summary
from tests.manual.brevity import cut_short
from tests.manual.examples import examples_of
from tests.manual.pages import ALWAYS_FOLLOWED, CANNOT_RUN, GIVEN, PAGES, ROOT
from tests.manual.reader import check, follow

TEXTS = {page.name: page.read_text(encoding="utf-8") for page in PAGES}
WITH_EXAMPLES = [name for name, text in TEXTS.items() if examples_of(text)]
pytestmark = pytest.mark.filterwarnings("ignore:Evaluation stopped")


@pytest.fixture(autouse=True)
def brief_and_apart(tmp_path, monkeypatch, only_loopback):
    monkeypatch.chdir(tmp_path)
    # Each command adds its folder.
    monkeypatch.setattr(sys, "path", list(sys.path))
    for address in ("RAY_ADDRESS", "REVERIE_ENDPOINT"):
        monkeypatch.delenv(address, raising=False)
    cut_short(monkeypatch)


def shell(*lines):
    return "\n".join(["```sh", *lines, "```"])


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_page_has_valid_syntax_names_and_options(name):
    check(name, TEXTS[name])


@pytest.mark.parametrize(
    ("page", "error"),
    [
        (shell("reverie train ppo CartPole-v1 --learning-rate 1"), "learning_rate"),
        ("```python\nrv.trian()\n```", "No such name"),
        ("```python\nrv.train(\n```", "never closed"),
    ],
    ids=["option", "name", "syntax"],
)
def test_a_wrong_example_is_caught_without_running_it(page, error):
    with pytest.raises((ReverieError, AssertionError, SyntaxError), match=error):
        check("page", page)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ALWAYS_FOLLOWED else pytest.param(name, marks=pytest.mark.long)
        for name in WITH_EXAMPLES
    ],
)
def test_a_page_can_be_followed(name, request):
    if "dmc/" in TEXTS[name]:
        request.getfixturevalue("osmesa")
    follow(name, TEXTS[name], GIVEN.get(name, ""), CANNOT_RUN.get(name, ()))


def test_all_that_is_excused_is_still_in_its_page():
    for name, excused in CANNOT_RUN.items():
        for piece in excused:
            assert any(piece in example.text for example in examples_of(TEXTS[name])), (name, piece)


def test_the_extras_that_pages_install_exist():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    named = re.findall(r"pip install '\.\[(.+?)\]'", "\n".join(TEXTS.values()))
    assert "video" in named
    assert {extra for each in named for extra in each.split(",")} <= set(extras)


def test_commands_are_found_wherever_they_stand():
    block = shell(
        "pip install reverie-rl  # then reverie list",
        "exec reverie train ppo \\",
        "  CartPole-v1 --json | head",
        "job=$(sbatch --wrap 'reverie resume runs/a')",
        "reverie-unity 11008",
    )
    found = examples_of(f"{block}\n\nSee `reverie list presets`, `reverie eval RUN` and `reverie check`.")
    assert [example.text for example in found] == [
        "reverie train ppo CartPole-v1 --json",
        "reverie resume runs/a",
        "reverie list presets",
    ]


def test_a_run_that_is_cut_short_still_learns_and_resumes():
    train = "reverie train sac Pendulum-v1 --steps 100_000 --out run"
    follow("page", shell(train, "reverie resume run --steps 1_000_000"))
    assert 0 < summary("run")["resumed_from"] < summary("run")["steps"] <= 250
    assert summary("run")["updates"] > 0


@pytest.mark.parametrize(
    ("page", "cannot_run", "error"),
    [
        (shell("reverie train ppo CartPole-v1 --learning-rate 1"), (), "failed"),
        (shell("reverie train ppo CartPole-v1 --epochs 5000"), (), "failed"),
        (shell("reverie train ppo CartPole-v1 --device cuda --gamma 2"), ["cuda"], "refused"),
        (shell("reverie hub pull hf://owner/name --into x"), ["hf://"], "refused"),
        ("```python\nprint('hf://owner/name')\n```", (), "CANNOT_RUN"),
        ("```python\nrv.trian()\n```", (), "trian"),
        ("```python\nrv.train(device='cuda'\n```", ["cuda"], "never closed"),
    ],
    ids=["option", "range", "excused range", "excused option", "unlisted address", "name", "excused syntax"],
)
def test_a_wrong_example_is_caught(page, cannot_run, error):
    with pytest.raises((AssertionError, AttributeError, SyntaxError), match=error):
        follow("page", page, cannot_run=cannot_run)


def test_what_cannot_run_does_no_work():
    follow("page", shell("reverie train iqn atari/pong --device cuda"), cannot_run=["cuda"])
    assert list(Path().iterdir()) == []

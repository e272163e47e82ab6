import importlib
import shlex
import sys

import gymnasium
import pytest

from reverie.cli.main import COMMANDS, main
from reverie.cli.suggestions import PARSER
from reverie.copilot.commands import screen
from reverie.envs.source import EnvSource

GOOD = [
    "--version",
    "help train",
    "train AGENT --help",
    "train ppo CartPole-v1 --steps 1e5 --hidden 64 64 --no-normalize-obs --lr linear:1e-3:0 --json",
    "train dyna Pendulum-v1 --model.members 3 --learner.tau 0.02 --seeds 0,3 --jobs 2 --env-kwargs.g 9",
    "train iqn atari/pong --env-kwargs.sticky 0.25",
    "train ppo bridge/11008",
    "train --config runs/a/config.toml --tau 0.1",
    "resume runs/a --steps 500_000",
    "eval runs/a --best --video 'my film.gif' --planner.candidates 256",
    "export runs/a --out policy.onnx --with-mask",
    "check CartPole-v1 --steps 10",
    "sweep ppo CartPole-v1 --vary.lr log:1e-5:1e-2 --trials 30",
    "sweep --config sweep.toml --out runs/search",
    "compare runs/a runs/b --out report",
    "hub run toolbox/td3-pendulum-v1 --seeds 5",
    "hub push runs/a shelf/a --no-video",
    "hub list",
    "list presets",
    "doctor runs/a",
    "ask 'a slot, what is that?'",
]
# The program itself refuses each of these, before it would start any work.
BAD = {
    "trian ppo CartPole-v1": "Did you mean 'train'",
    "train pop CartPole-v1": "Did you mean 'ppo'",
    "train pop --help": "Did you mean 'ppo'",
    "train ppo CartPol-v1": "Did you mean 'CartPole-v1'",
    "train ppo atari/pang": "pong",
    "train ppo": "Name an agent and an env",
    "train ppo CartPole-v1 --learning-rate 1": "Unknown option",
    "train ppo CartPole-v1 --gamma 2": "at most 1",
    "train ppo CartPole-v1 --tau 0.1": "Unknown option of ppo",
    "train ppo CartPole-v1 --device gpu": "Unknown device",
    "train ppo CartPole-v1 --seeds 0": "seeds must be",
    "train ppo Pendulum-v1 --env-kwargs.gg 1": "Did you mean 'g'",
    "train dyna Pendulum-v1 --model.lrr 1": "Did you mean 'lr'",
    "sweep ppo CartPole-v1 --vary.gamma 0.9 7": "at most 1",
    "check CartPole-v1 --steps many": "must be a finite number",
    "eval runs/a --bets": "Did you mean 'best'",
    "export runs/a --format onnx": "Unknown option",
    "compare runs --confidence 95": "at most",
    "hub upload runs/a": "Unknown action",
    "hub pull hub://pendulum --into here": "Unknown option",
    "hub run nothing-like-it": "Unknown benchmark",
    "list everything": "Unknown section",
    "doctor --run runs/a": "The run comes first",
    "ask why --passages 0": "at least 1",
}
# The program would first look for the run or the file.
BAD_FOR_ANY_FILE = {
    "train --config a.toml --gama 1": "Did you mean 'gamma'",
    "resume runs/a --gamma 0.5": "Unknown option of resume",
    "resume runs/a --steps -1": "at least 1",
    "eval runs/a --episodes 0": "at least 1",
    "eval runs/a --video a.avi": ".mp4 or .gif",
    "eval runs/a --planner magic": "Unknown planner",
    "export runs/a --out policy.h5": "must end in",
    "eval runs/a; echo done": "shell",
    "eval $(pwd)": "shell",
    "eval 'runs/a": "open quote",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def screened(line):
    return screen(f"Run `reverie {line}` now.", PARSER)


def test_every_command_can_be_checked():
    assert all(callable(importlib.import_module(f"reverie.cli.{name}").validate) for name in COMMANDS)


@pytest.mark.parametrize("line", GOOD)
def test_a_good_command_is_shown_and_does_nothing(line, tmp_path, monkeypatch):
    for owner, name in [(gymnasium, "make"), (EnvSource, "open"), (EnvSource, "build_one")]:
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("An env was opened."))
    result = screened(line)
    assert (result.text, result.commands) == (f"Run `reverie {line}` now.", [f"reverie {line}"])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("line", "reason"), (BAD | BAD_FOR_ANY_FILE).items())
def test_a_bad_command_is_withheld_with_the_reason(line, reason):
    result = screened(line)
    assert result.commands == []
    assert result.text == f"Run `[command withheld: {result.withheld[0]}]` now."
    assert reason in result.text


@pytest.mark.parametrize("line", BAD)
def test_the_reason_is_the_programs_own(line, capsys):
    assert main(shlex.split(line)) == 2
    assert capsys.readouterr().err.startswith(f"error: {screened(line).withheld[0]}")


@pytest.mark.parametrize(
    "line",
    [
        "train named:Thing CartPole-v1",
        "train named:Thing --help",
        "train ppo named:Thing",
        "train ppo gym/named:Thing-v0",
        "train ppo CartPole-v1 --encoder named:Thing",
        "train ppo CartPole-v1 --augment shift,named:Thing",
        "train ppo CartPole-v1 --eval-env named:Thing",
        "train dyna Pendulum-v1 --learner named:Thing",
        "train mpc Pendulum-v1 --model known --model.dynamics named:Thing",
        "train --config a.toml --reward-fn named:Thing",
        "sweep ppo CartPole-v1 --vary.encoder mlp named:Thing",
        "sweep ppo --vary.env CartPole-v1 named:Thing",
        "resume runs/a --log-to named:Thing",
        "eval runs/a --planner named:Thing",
        "eval runs/a named:Thing",
        "check named:Thing",
        "hub run toolbox/td3-pendulum-v1 --flow named:Thing",
    ],
)
def test_a_module_that_the_model_names_is_never_imported(line, tmp_path, monkeypatch):
    (tmp_path / "named.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    assert "It names code" in screened(line).withheld[0]
    assert "named" not in sys.modules


@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "```sh\n$ {}  # then wait\n```",
        "1. **{}**",
        "Just type {}. It takes a minute.",
        "Reverie can do that with {}, I think.",
        "python -m {}",
        ".venv/bin/{} && reverie list",
        "reverie list && {}",
    ],
)
@pytest.mark.parametrize("gap", [" ", " \\\n    "])
def test_commands_are_found_wherever_they_stand(form, gap):
    good = form.format(f"reverie eval runs/a{gap}--episodes 5")
    assert screen(good, PARSER).text == good
    assert "reverie eval runs/a --episodes 5" in screen(good, PARSER).commands
    bad = screen(form.format(f"reverie eval runs/a{gap}--episodes 0"), PARSER)
    assert bad.text == form.format(
        "[command withheld: episodes must be at least 1 and at most 1,000,000, not 0.]"
    )


@pytest.mark.parametrize("form", ["Run `{}` now.", "1. Type:\n   ```sh\n   {}\n   ```", "~~~\n{}\n~~~"])
@pytest.mark.parametrize("words", ["--seeds 1, 2, 3", "--hidden 64, 64 --speed 9", "--out a**b --speed 9"])
def test_punctuation_in_code_hides_nothing_from_the_check(form, words):
    result = screen(form.format(f"reverie train ppo CartPole-v1 {words}"), PARSER)
    assert result.commands == []
    assert result.text == form.format(f"[command withheld: {result.withheld[0]}]")


def test_in_a_sentence_a_list_of_numbers_is_checked_whole():
    result = screen("Type reverie train ppo CartPole-v1 --hidden 64, 64 --speed 9, and wait.", PARSER)
    assert (result.commands, result.text) == ([], f"Type [command withheld: {result.withheld[0]}], and wait.")


def test_after_code_a_sentence_ends_a_command_again():
    text = "```sh\nreverie list\n```\nWith `--best` off, type reverie eval runs/a, and wait."
    assert screen(text, PARSER).commands == ["reverie eval runs/a"]


@pytest.mark.parametrize(
    "text",
    [
        "Reverie is a framework. In reverie a slot is one env.",
        "import reverie as rv\nfrom reverie import testing",
        "See `reverie train` and `reverie-unity 11008`.",
    ],
)
def test_other_mentions_are_left_alone(text):
    result = screen(text, PARSER)
    assert (result.text, result.commands, result.withheld) == (text, [], [])


def test_past_the_limit_commands_are_withheld_unchecked():
    result = screen("reverie doctor runs/a\n" * 21, PARSER)
    assert (len(result.commands), result.withheld) == (20, ["Only 20 are checked."])

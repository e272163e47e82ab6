import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import reverie as rv
from reverie.cli.main import main
from reverie.experiment.recipe import Recipe
from reverie.hub import entries, recorded
from tests.deploy.hub_stand_in import serving
from tests.experiment.helpers import assert_same_weights, settings
from tests.manual.brevity import _call_here
from tests.quick import train

pytestmark = pytest.mark.usefixtures("only_loopback")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"))


@pytest.fixture
def entry(run, tmp_path):
    rv.push(run, tmp_path / "hub" / "entry", video=False)
    return tmp_path / "hub" / "entry"


@pytest.fixture
def hugging_face(tmp_path, monkeypatch):
    with serving() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "secret")
        # The library read these when it was imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


def test_a_round_trip_through_a_folder(run, tmp_path, capsys):
    assert main(["hub", "push", str(run.path), str(tmp_path / "hub" / "mine")]) == 0
    assert main(["hub", "pull", str(tmp_path / "hub" / "mine"), "--out", str(tmp_path / "back")]) == 0
    assert_same_weights(run.path, tmp_path / "back")
    assert {file.name for file in (tmp_path / "back").iterdir()} == {*entries.FILES, entries.MANIFEST}
    card = (tmp_path / "back" / "README.md").read_text(encoding="utf-8")
    assert all(
        part in card for part in (f"**{run.summary['eval_return']:.5g} ±", "rollout_steps = 32", "replay.mp4")
    )
    assert main(["hub", "list", str(tmp_path / "hub")]) == 0
    assert "mine    ppo" in capsys.readouterr().out
    with pytest.raises(rv.ReverieError, match="never overwritten"):
        rv.pull(tmp_path / "hub" / "mine", tmp_path / "back")


def test_a_round_trip_through_the_hugging_face_api(run, hugging_face, tmp_path):
    rv.push(run, "hf://owner/name", video=False)
    assert "private" in json.dumps(hugging_face.created[0]).replace('"private": false', "")
    assert_same_weights(run.path, rv.pull("hf://owner/name", tmp_path / "back"))
    torch.testing.assert_close(rv.load("hf://owner/name").state_dict(), run.policy.state_dict())
    hugging_face.files["policy.safetensors"] += b"!"
    with pytest.raises(rv.ReverieError, match="checksum is wrong"):
        rv.load("hf://owner/name")


def test_the_services_refusals_are_one_message(run, hugging_face, monkeypatch, tmp_path):
    with pytest.raises(rv.ReverieError, match=r"^Hugging Face failed on hf://owner/other"):
        rv.pull("hf://owner/other", tmp_path / "other")
    with pytest.raises(rv.ReverieError, match="Hugging Face failed on hf://owner/other"):
        rv.load("hf://owner/other")
    with pytest.raises(rv.ReverieError, match="named as hf://owner/name"):
        rv.load("hf://../name")
    monkeypatch.setenv("HF_TOKEN", "wrong")
    with pytest.raises(rv.ReverieError, match="Invalid credentials"):
        rv.push(run, "hf://owner/name", video=False)


def test_an_entry_holds_the_last_and_the_best_policy(hugging_face, tmp_path):
    def spoil(event):
        if event.status.steps >= 100:
            for weight in event.agent.parameters():
                weight.data.zero_()

    run = train(tmp_path / "run", eval_every=20, callbacks=[spoil])
    last, best = (run.summary[name] for name in ("eval_return", "best_return"))
    assert last < best
    rv.push(run, "hf://owner/name", video=False)
    pulled = rv.pull("hf://owner/name", tmp_path / "back")
    card = (pulled / "README.md").read_text(encoding="utf-8")
    assert all(part in card for part in (f"**{last:.5g} ±", f"**{best:.5g}**", "name/best.safetensors"))
    wanted = rv.load(run.path / "best.safetensors").state_dict()
    for source in ("hf://owner/name/best.safetensors", "hf://owner/name/best.safetensors@main"):
        torch.testing.assert_close(rv.load(source).state_dict(), wanted)
    torch.testing.assert_close(rv.load(pulled / "best.safetensors").state_dict(), wanted)
    torch.testing.assert_close(rv.load(pulled).state_dict(), run.policy.state_dict())
    assert main(["export", "hf://owner/name", "--best", "--out", str(tmp_path / "best.json")]) == 0
    rv.export(run.path / "best.safetensors", tmp_path / "own.json")
    assert (tmp_path / "best.json").read_text() == (tmp_path / "own.json").read_text()


def test_an_entry_without_a_best_policy_says_so():
    with pytest.raises(rv.ReverieError, match="holds only its run's last policy"):
        rv.load("hub://cartpole/best.safetensors")


def test_a_stored_entry_with_both_policies_is_pulled(tmp_path):
    formats = Path(__file__).parents[1] / "formats"
    expected = json.loads((formats / "v1" / "pqn" / "expected.json").read_text())
    pulled = rv.pull(formats / "products" / "v2" / "entry", tmp_path / "pulled")
    for name in (entries.POLICY, entries.BEST):
        assert rv.load(pulled / name).predict(expected["observations"]).tolist() == expected["actions"]


def list_file(entry, name):
    manifest = json.loads((entry / entries.MANIFEST).read_text())
    manifest["files"][name] = "0"
    (entry / entries.MANIFEST).write_text(json.dumps(manifest))


def link_config(entry):
    (entry / "config.toml").rename(entry.parent / "private.toml")
    (entry / "config.toml").symlink_to(entry.parent / "private.toml")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda entry: list_file(entry, "../outside.txt"), "no part of an entry"),
        (lambda entry: list_file(entry, str(entry / "absolute")), "no part of an entry"),
        (lambda entry: (entry / "metrics.csv").write_text("changed"), "checksum is wrong"),
        (lambda entry: (entry / entries.MANIFEST).write_text("[]"), "is damaged"),
        (link_config, "is a link"),
    ],
)
def test_a_spoiled_entry_leaves_nothing_behind(spoil, message, entry, tmp_path):
    spoil(entry)
    with pytest.raises(rv.ReverieError, match=message):
        rv.pull(entry, tmp_path / "pulled" / "run")
    assert list((tmp_path / "pulled").iterdir()) == []


@pytest.mark.parametrize("command", ["eval", "export", "resume"])
@pytest.mark.parametrize("option", ["env", "encoder"])
def test_no_command_imports_what_a_pulled_run_names(command, option, tmp_path, monkeypatch):
    source = "import gymnasium, torch\nenv = lambda: gymnasium.make('CartPole-v1')\n"
    (tmp_path / "stranger.py").write_text(source + "encoder = lambda space: torch.nn.Flatten()\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    rv.push(train(tmp_path / "run", steps=4, **{option: f"stranger:{option}"}), "entry", video=False)
    del sys.modules["stranger"]
    pulled = rv.pull("entry", "pulled")
    status = main([command, str(pulled), *["--out", "policy.json"] * (command == "export")])
    assert status == (0 if (command, option) == ("export", "env") else 2)
    assert "stranger" not in sys.modules


def test_the_shipped_policies_are_small_and_score_as_listed():
    shipped = entries.listed(entries.SHIPPED_FOLDER)
    assert len(shipped) >= 3
    assert sum(file.stat().st_size for file in entries.SHIPPED_FOLDER.rglob("*")) < 2_000_000
    for name, about in shipped.items():
        assert rv.evaluate(f"hub://{name}", episodes=100).mean == pytest.approx(about["eval_return"], rel=0.2)


def test_every_recorded_benchmark_has_settings_that_train_takes():
    for arm in recorded.arms().values():
        assert Recipe.resolve(arm["agent"], arm["env"], arm["settings"], {}).agent.name == arm["agent"]


@pytest.mark.filterwarnings("ignore::reverie.ReverieWarning")
def test_a_benchmark_is_repeated_and_compared_with_its_record(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("reverie.experiment.seeds.call_apart", _call_here)
    assert main(["hub", "list"]) == 0
    assert "toolbox/a2c-cartpole-v1" in capsys.readouterr().out
    line = "hub run a2c-cartpole-v1 --seeds 1 --steps 50 --no-capture --out"
    assert main([*line.split(), str(tmp_path / "mine")]) == 0
    assert settings(tmp_path / "mine" / "seed-0")["eval_episodes"] == 100
    assert main(["hub", "scores", "a2c-cartpole-v1", "--curves", "--out", str(tmp_path / "theirs.csv")]) == 0
    comparison = rv.compare([tmp_path / "mine", tmp_path / "theirs.csv"])
    trials = recorded.arms()["toolbox/a2c-cartpole-v1"]["trials"]
    assert comparison.per_task["a2c (toolbox)"] == {"CartPole-v1": [trial["score"] for trial in trials]}
    assert "a2c" in comparison.agents
    shutil.rmtree(tmp_path / "mine")
    assert rv.compare(tmp_path / "theirs.csv").curves

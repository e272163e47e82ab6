"""Nothing that is made for sharing holds a secret, and the run itself still works."""

import json
import os
import shutil
import stat
import subprocess
import sys
import zipfile

import gymnasium
import pytest
import torch

import reverie as rv
from reverie.agents import AGENTS
from reverie.cli.main import main
from reverie.core.sharing import shareable
from reverie.experiment import tensor_file
from reverie.experiment.recipe import choose_agent
from tests.quick import tiny, train, train_words

KEY = "FAKE0key"
PASSWORD = "FAKE0password"
OPTIONS = {"api_key": KEY, "url": f"https://me:{PASSWORD}@example.invalid/sim", "level": "easy"}
ENV = "Guarded-v0"


def guarded(api_key, url, level, render_mode=None):
    assert (api_key, url) == (KEY, OPTIONS["url"])
    return gymnasium.make("CartPole-v1", render_mode=render_mode, max_episode_steps=10).env


def guarded_encoder(space, access_token: str = ""):
    assert access_token == KEY
    return torch.nn.Flatten()


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, ENV, gymnasium.envs.registration.EnvSpec(ENV, guarded, max_episode_steps=10)
    )


@pytest.fixture
def run(tmp_path):
    return train(tmp_path / "run", env=ENV, env_kwargs=OPTIONS, steps=32)


def leaking(path):
    """The names of the files that hold a secret."""
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    assert files
    return {file.name for file in files if b"FAKE0" in contents(file)}


def contents(file):
    if not zipfile.is_zipfile(file):
        return file.read_bytes()
    with zipfile.ZipFile(file) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def test_only_what_a_resume_needs_holds_a_secret(run):
    assert leaking(run.path) == {"config.toml", *(file.name for file in run.path.glob("checkpoints/*"))}
    assert run.summary["env_kwargs"] == {
        "api_key": "<secret>",
        "url": "https://me:<secret>@example.invalid/sim",
        "level": "easy",
    }


def test_the_local_run_resumes_and_evaluates(run):
    assert rv.resume(run.path, steps=64).summary["steps"] == 64
    assert rv.evaluate(run.path, episodes=2).returns == rv.evaluate(rv.load(run.path), episodes=2).returns
    assert main(["eval", str(run.path), "--best", "--episodes", "1"]) == 0


def test_an_entry_has_its_video_and_no_secret_even_if_the_runs_files_do(run, tmp_path):
    state = tensor_file.load(run.path / "policy.safetensors", "policy")
    state["settings"]["env_kwargs"] = OPTIONS
    tensor_file.save(run.path / "policy.safetensors", "policy", state)
    (run.path / "summary.json").write_text(json.dumps(run.summary | {"error": f"Refused {KEY}"}))
    rv.push(run, tmp_path / "entry")
    assert (tmp_path / "entry" / "replay.mp4").exists()
    assert leaking(rv.pull(tmp_path / "entry", tmp_path / "pulled")) == set()


def test_whoever_takes_a_policy_is_asked_for_their_own(run, tmp_path):
    entry = rv.push(run, tmp_path / "entry", video=False)
    with pytest.raises(rv.ReverieError, match=r"env_kwargs\.api_key is a secret"):
        rv.evaluate(entry)
    with pytest.raises(rv.ReverieError, match=r"env_kwargs\.api_key is a secret"):
        rv.train(config=f"{entry}/config.toml", out=tmp_path / "again")
    words = ["--env-kwargs.api-key", KEY, "--env-kwargs.url", OPTIONS["url"], "--episodes", "1"]
    assert main(["eval", entry, *words]) == 0


def test_a_strangers_policy_in_the_folder_does_not_get_the_secrets(run):
    file = run.path / "policy.safetensors"
    shutil.copy(file, run.path / "theirs.safetensors")
    state = tensor_file.load(file, "policy")
    state["settings"]["env_kwargs"]["url"] = "https://other.invalid"
    tensor_file.save(file, "policy", state)
    for each in (file, run.path / "theirs.safetensors"):
        assert "FAKE0" not in repr(rv.load(each).settings)


@pytest.mark.parametrize(
    "options",
    [
        {"headers": [("Authorization", "Token FAKE0key")]},
        {"rpc": "https://node.example.invalid/v3/FAKE0123456789abcdef0123456789ab"},
        {"notify": "https://chat.example.invalid/bot123:FAKE0123456789abcdefghijklmn-op/send"},
        {"api_token_prod": KEY, "TOKEN_A": KEY, "tokens": [KEY], "auth_code": KEY, "dbpass": KEY},
        {"keys": ["FAKE0123456789"], "mnemonic": "FAKE0 word word", "login": ("me", KEY)},
        {
            "header": "Basic FAKE0bWU6cHc=",
            "dsn": "me:FAKE0pw@tcp(db)/x",
            "url": "http://x.invalid?appid=FAKE0",
        },
    ],
)
def test_secrets_of_other_names_and_shapes(options):
    assert "FAKE0" not in repr(shareable({"env_kwargs": options}))


def test_what_only_resembles_a_secret_stays():
    options = {"max_tokens": 400_000, "tokens": ["BTC", "ETH"], "obs_keys": ["position", "velocity"]}
    options |= {
        "data": "https://x.invalid/prices/2024-01-01/bitcoin_prices_hourly_2024.csv",
        "bypass": "valve",
    }
    assert shareable({"env_kwargs": options}) == {"env_kwargs": options}


def test_runs_that_differ_only_in_a_secret_are_not_pooled(tmp_path):
    def market(token):
        return gymnasium.make("CartPole-v1")

    for seed, token in enumerate(["FAKE0btc", "FAKE0btc", "FAKE0eth", "FAKE0eth"]):
        train(tmp_path / str(seed), env=market, env_kwargs={"token": token}, steps=8, seed=seed)
    assert "env_kwargs.token" in " ".join(rv.compare(tmp_path).warnings)
    text = str(rv.compare(tmp_path, by="env_kwargs.token"))
    assert ("<secret> (2)" in text, "FAKE0" in text) == (True, False)


def test_the_secret_of_a_part(tmp_path):
    run = train(tmp_path / "run", steps=32, encoder={"name": guarded_encoder, "access_token": KEY})
    alone = shutil.copy(run.path / "policy.safetensors", tmp_path)
    assert leaking(run.path / "policy.safetensors") == set()
    rv.load(run.path, encoder=guarded_encoder)
    with pytest.raises(rv.ReverieError, match=r"encoder\.access_token is a secret"):
        rv.load(alone, encoder=guarded_encoder)
    rv.load(alone, encoder=guarded_encoder, **{"encoder.access_token": KEY})


@pytest.mark.filterwarnings("ignore::reverie.ReverieWarning")
def test_exports_and_reports(run, tmp_path):
    for name in ("policy.json", "policy.pt2"):
        rv.export(run, tmp_path / "shared" / name)
    comparison = rv.compare(
        run, by="env_kwargs.api_key,env_kwargs.url", out=tmp_path / "shared" / "report.html"
    )
    assert leaking(tmp_path / "shared") == set()
    assert "FAKE0" not in json.dumps(comparison.as_dict())


def test_a_tracker_gets_none_even_in_an_error(tmp_path):
    sent = []

    class Keeper(rv.Writer):
        def open(self, folder, settings):
            sent.append(settings)

        def write(self, row):
            pass

        def close(self, summary):
            sent.append(summary)

    def fail(event):
        raise RuntimeError(f"The server refused {KEY} and {PASSWORD}.")

    with pytest.raises(RuntimeError, match="The server refused"):
        train(tmp_path, env=ENV, env_kwargs=OPTIONS, log_to=Keeper, callbacks=[fail])
    assert sent[0]["env_kwargs.level"] == "easy"
    assert sent[1]["error"] == "RuntimeError: The server refused <secret> and <secret>."
    assert "FAKE0" not in repr(sent)


def test_weights_and_biases_does_not_get_the_command_line(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium\ndef make(api_key):\n    return gymnasium.make('CartPole-v1')\n"
    )
    words = train_words(tmp_path / "run", env="mine:make", steps=32, log_to="wandb")
    folders = {f"WANDB_{name}_DIR": str(tmp_path) for name in ("CACHE", "CONFIG", "DATA")}
    variables = os.environ | folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    command = [sys.executable, "-m", "reverie", *words, "--env-kwargs.api_key", KEY]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, capture_output=True)
    (folder,) = (tmp_path / "run" / "wandb").glob("offline-run-*")
    assert leaking(folder) == set()


@pytest.mark.parametrize(
    "secret",
    [
        {"apiKey": KEY},
        {"OPENAI_API_KEY": KEY},
        {"db_pass": KEY},
        {"hf_token": KEY},
        {"password": 918273645},
        {"vendor_key": "FAKE0123456789abcdef"},
        {"auth": ["me", KEY]},
        {"credentials": {"one": KEY}},
        {"headers": {"X-Api-Key": KEY}},
        {"headers": [["Authorization", f"Bearer {KEY}"]]},
        {"arguments": ["--password", KEY]},
        {"command": f"sim --token {KEY} --fast"},
        {"url": f"redis://:{KEY}@{KEY}@host"},
        {"url": f"https://{KEY}@host/repo.git"},
        {"url": f"wss://host/feed?symbol=A&access_token={KEY}&depth=3"},
        {"connection": f"Server=host;Pwd={KEY};Database=d"},
        {"setup": json.dumps({"client_secret": f"a {KEY}"})},
        {"model": "sk-FAKE0abc"},
        {"token": KEY, "note": f"made with {KEY}"},
    ],
    ids=str,
)
def test_a_secret_is_known_by_its_name_or_its_shape(secret):
    shared = shareable({"env_kwargs": secret})
    assert "FAKE0" not in repr(shared)
    assert "918273645" not in repr(shared)
    assert shareable(shared) == shared


def test_ordinary_settings_pass():
    ordinary = {"obs_key": "image", "max_tokens": 5000, "pad_token": "[PAD]", "token": 2, "allow_pass": True}
    ordinary |= {
        "key_file": "a.pem",
        "url": "http://host:80/a?b=c",
        "task": "desk-tidy",
        "password": "<none>",
    }
    settings = {"env": "games.auth:Secret", "log_info": ["token", "success"], "env_kwargs": ordinary}
    assert shareable(settings) == settings
    for name in AGENTS:
        defaults = choose_agent(name).resolved()
        assert shareable(defaults) == defaults
    assert shareable(tiny(env_kwargs={"password": "none"}))["preset"] == "none"


@pytest.mark.parametrize(("umask", "of_folder"), [(0o077, 0o1777), (0o022, 0o700), (0o002, 0o755)])
def test_the_umask_decides_every_files_mode(umask, of_folder, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run").chmod(of_folder)
    before = os.umask(umask)
    try:
        rv.push(train(tmp_path / "run", steps=32), tmp_path / "entry", video=False)
    finally:
        os.umask(before)
    modes = {str(file): stat.S_IMODE(file.stat().st_mode) for file in tmp_path.rglob("*") if file.is_file()}
    assert modes == dict.fromkeys(modes, 0o666 & ~umask)

import json
import sys

import pytest

from reverie.cli.main import main


@pytest.fixture(autouse=True)
def apart(monkeypatch, only_loopback):
    """From the endpoint and the key of whoever runs the tests."""
    for name in ("REVERIE_ENDPOINT", "REVERIE_MODEL", "REVERIE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    # Each command adds its folder.
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def printed(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        assert main(["ask", *map(str, words)]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def asked(capsys):
    def run(*words):
        capsys.readouterr()
        assert main(["ask", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run

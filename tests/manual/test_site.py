import shutil
import subprocess
import sys

import pytest
from bs4 import BeautifulSoup

from tests.manual.pages import ROOT


def build(config, site):
    command = [sys.executable, "-m", "mkdocs", "build", "-f", config, "-d", site]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.long
def test_every_picture_script_and_style_is_in_the_site(tmp_path):
    assert build(ROOT / "mkdocs.yml", tmp_path).returncode == 0
    fetched = [
        page.parent / (tag.get("src") or tag["href"])
        for page in tmp_path.glob("[!4]*.html")
        for tag in BeautifulSoup(page.read_bytes(), "html.parser").select("[src], link[href]")
    ]
    assert tmp_path / "repository/benchmarks/results/hopper.png" in fetched
    assert [path for path in fetched if not path.is_file()] == []


@pytest.mark.parametrize("link", ["missing.md", "index.md#missing", "../examples/missing.py"])
def test_a_broken_link_fails_the_build(link, tmp_path):
    shutil.copytree(ROOT / "manual", tmp_path / "manual")
    settings, _, _ = (ROOT / "mkdocs.yml").read_text().partition("\nnav:")
    (tmp_path / "mkdocs.yml").write_text(settings)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs" / "index.md").write_text(f"# Title\n\n[A link]({link})\n")
    result = build(tmp_path / "mkdocs.yml", tmp_path / "site")
    assert "missing" in result.stderr
    assert "Aborted with 1 warnings in strict mode" in result.stdout
    assert result.returncode == 1

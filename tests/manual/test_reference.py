import re

import pytest

import reverie as rv
import reverie.envs.atari
import reverie.testing
from manual.__main__ import DOCS, PAGES
from reverie.agents import AGENTS
from reverie.experiment.recipe import choose_agent


def text_of(name):
    return (DOCS / name).read_text(encoding="utf-8")


def by_name(config):
    """Its settings, with only the name of each part."""
    return {
        key: value["name"] if isinstance(value, dict) else value for key, value in config.record().items()
    }


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_what_the_code_gives(name):
    is_fresh = text_of(name) == PAGES[name]()
    assert is_fresh, f"docs/{name} is stale. Run: .venv/bin/python -m manual"


def test_the_api_page_has_exactly_the_public_names():
    page, _, agents = text_of("api.md").partition("## Built-in agents")
    # That section has the members of some built-in agents.
    page = re.sub(r"^## Losses to replace.*?(?=^## )", "", page, flags=re.MULTILINE | re.DOTALL)
    listed = re.findall(r"^### (\w+)$", page, flags=re.MULTILINE) + re.findall(r"\| `(\w+)`", agents)
    public = [*rv.__all__, *reverie.testing.__all__, *reverie.envs.atari.__all__]
    assert sorted(listed) == sorted(public), "List each public name once in manual/api_contents.py."


@pytest.mark.parametrize("agent", AGENTS)
def test_an_agents_table_has_all_its_options_with_their_real_defaults(agent):
    pieces = re.split(r"^#+ (.+)$", text_of("options.md"), flags=re.MULTILINE)[1:]
    sections = dict(zip(pieces[::2], pieces[1::2], strict=True))
    shown = dict(re.findall(r"^\| `(\w+)` \| `(.+?)`", sections[agent], flags=re.MULTILINE))
    config = choose_agent(agent).source.Config
    assert set(shown) == set(config.fields)
    assert by_name(config(**shown)) == by_name(config())

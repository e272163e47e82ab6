"""Pages are written for a repository browser. The site gets its anchors, and the files outside docs/."""

import posixpath
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
COPIES = "repository/"
PICTURES = (".png", ".gif", ".jpg", ".svg")
LANGUAGES = {".py": "python", ".gd": "gdscript", ".toml": "toml", ".json": "json"}
# The path of an inline link that has no scheme.
LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")


def on_config(config: MkDocsConfig) -> None:
    config.mdx_configs["toc"]["slugify"] = _anchor


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting = [f"docs/{page.src_uri}" for page in files.documentation_pages()]
    while waiting:
        page = waiting.pop()
        for link in LINK.findall((ROOT / page).read_text(encoding="utf-8")):
            path = _resolve(page, link)
            # A file that is missing is left for MkDocs to report.
            if (ROOT / path).is_file() and files.get_file_from_path(_in_site(path)) is None:
                unlisted = InclusionLevel.NOT_IN_NAV
                files.append(File.generated(config, _in_site(path), content=_copy(path), inclusion=unlisted))
                if path.endswith(".md"):
                    waiting.append(path)
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    uri = page.file.src_uri
    source = uri.removeprefix(COPIES) if uri.startswith(COPIES) else f"docs/{uri}"
    if not (ROOT / source).is_file():
        return markdown
    folder = posixpath.dirname(uri) or "."
    return LINK.sub(lambda link: posixpath.relpath(_in_site(_resolve(source, link[0])), folder), markdown)


def _anchor(heading: str, separator: str) -> str:
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", separator)


def _resolve(page: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _in_site(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return COPIES + (path if path.endswith((".md", *PICTURES)) else f"{path}.md")


def _copy(path: str) -> str | bytes:
    """A browser would download a source file, so it becomes a page."""
    file = ROOT / path
    if path.endswith((".md", *PICTURES)):
        return file.read_bytes()
    return f"# {path}\n\n````{LANGUAGES.get(file.suffix, '')}\n{file.read_text(encoding='utf-8')}````\n"

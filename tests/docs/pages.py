"""The manual's pages, read into their examples, inline code, links and headings."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


class Example(NamedTuple):
    page: Path
    line: int  # of its opening fence
    language: str
    code: str
    # From `<!-- not run: REASON -->` on the line above the fence.
    why_not_run: str | None

    @property
    def place(self):
        return f"{self.page.name}:{self.line}"


@functools.cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def examples_of(page):
    lines = ["", *page.read_text(encoding="utf-8").splitlines()]
    fences = [token for token in _tokens(page) if token.type == "fence"]
    marks = [re.fullmatch(r"\s*<!-- not run: (.+) -->", lines[fence.map[0]]) for fence in fences]
    return [
        Example(page, fence.map[0] + 1, fence.info.strip(), fence.content, mark and mark[1])
        for fence, mark in zip(fences, marks, strict=True)
    ]


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def inline_code_of(page):
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links_of(page):
    return [link for token in _inline(page) if (link := token.attrs.get("href") or token.attrs.get("src"))]


def anchors_of(page):
    tokens = _tokens(page)
    titles = (tokens[place + 1].content for place, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def commands_in(script):
    """A shell script's commands, each with its continued lines and its here-document."""
    command = r"^[ \t]*([^\s#].*<<'?(\w+)'?\n(?s:.*?)\n\2$|[^\s#](?:.*\\\n)*.*)"
    return [found[1].replace("\\\n", "") for found in re.finditer(command, script, re.M)]

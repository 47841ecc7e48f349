"""Reads the README, the changelog and the pages in docs/."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = ROOT / "tests/samples/manual-0.1.md"


def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def _spans(page, kind):
    return [span for token in _tokens(page) for span in token.children or () if span.type == kind]


def snippets(page, language):
    return [t.content for t in _tokens(page) if t.type == "fence" and t.info == language]


def scripts(page):
    """The commands of each shell snippet. In a `console` one, the other lines are output."""
    typed = ["\n".join(re.findall(r"^\$ (.*)", each, re.M)) for each in snippets(page, "console")]
    return [
        tuple(re.sub(r"\s+# .*", "", line) for line in script.replace("\\\n", " ").splitlines())
        for script in snippets(page, "sh") + typed
    ]


def commands(page, start):
    """The words of each command that begins so."""
    text = "\n".join(line for script in scripts(page) for line in script)
    # A quoted word may go on in the next line.
    return list(map(shlex.split, re.findall(rf"^{start}(?:'[^']*'|[^'\n])*", text, re.M)))


def inline_code(page):
    return [span.content for span in _spans(page, "code_inline")]


def links(page):
    images = [span.attrs["src"] for span in _spans(page, "image")]
    return images + [span.attrs["href"] for span in _spans(page, "link_open")]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = _tokens(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

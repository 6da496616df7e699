"""The manual's pages, and their parts."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
MANUAL = sorted(ROOT.glob("docs/*.md"))
"""The short manual, which a new user reads from end to end."""
FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    line: int
    text: str


def blocks(page, *languages):
    text = page.read_text()
    return [
        Block(found[1], text.count("\n", 0, found.start(2)), textwrap.dedent(found[2]))
        for found in FENCE.finditer(text)
        if found[1] in languages
    ]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def listed(name, heading):
    """What is in backticks in the first column of the tables under a heading of level 1 or 2."""
    sections = re.split(r"^##? (.*)\n", prose(ROOT / "docs/reference" / name), flags=re.MULTILINE)
    cells = re.findall(r"^\| (.*?) \|", sections[sections.index(heading) + 1], re.MULTILINE)
    return {each for cell in cells for each in re.findall(r"`(.*?)`", cell)}

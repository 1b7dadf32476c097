"""Finds the pages, and tells their snippets from their prose."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = [file.parent for pattern in ("*", "*/*") for file in ROOT.glob(f"{pattern}/pyproject.toml")]
READMES = [page for package in PACKAGES for page in package.glob("README.md")]
GUIDES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "benchmarks/README.md")]
PAGES = sorted([*GUIDES, *ROOT.glob("docs/**/*.md"), *READMES])
FENCED = re.compile(r"^ *(```+|~~~+)([^\n]*)\n(.*?)^ *\1 *$", re.M | re.S)


@dataclass(frozen=True)
class Snippet:
    language: str
    code: str
    line: int
    introduction: str
    """The paragraph before it."""


def name_of(page):
    return str(page.relative_to(ROOT))


def snippets(page):
    text = page.read_text()
    for match in FENCED.finditer(text):
        before = text[: match.start()]
        paragraph = before.rstrip().rpartition("\n\n")[2]
        yield Snippet(match[2].strip(), textwrap.dedent(match[3]), before.count("\n") + 1, paragraph)


def prose(page):
    return FENCED.sub("", page.read_text())

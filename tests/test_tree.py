"""Rules about the repository as a whole."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_core_names_no_model_outside_its_hints():
    family = re.compile(r"(?<![A-Za-z])(?i:wan)(?![a-z])|(?i:fastwan|hunyuan|minimax|ltx|step-?video)")
    files = [path for path in (ROOT / "core/src").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert [path.name for path in files if family.search(path.read_text("utf-8"))] == ["hints.json"]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_and_their_anchors_resolve():
    folders = ("benchmarks", "core", "docs", "examples", "plugins", "recipes", "tests")
    pages = [*ROOT.glob("*.md"), *(page for folder in folders for page in (ROOT / folder).rglob("*.md"))]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))]
    broken = []
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert links and not broken


def test_every_triton_launch_says_whether_to_fuse_products_with_sums():
    """Triton's default changes between releases, and it warns where it is left out."""
    launches = []
    for file in (*ROOT.glob("core/src/**/*.py"), *ROOT.glob("plugins/*/src/**/*.py")):
        calls = [node for node in ast.walk(ast.parse(file.read_text("utf-8"))) if isinstance(node, ast.Call)]
        launches += [names for call in calls if "num_warps" in (names := {word.arg for word in call.keywords})]
    assert launches and all("enable_fp_fusion" in names for names in launches)

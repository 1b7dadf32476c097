"""Every snippet of every page runs here, or is checked as far as a CPU allows. One that no rule covers fails."""

from pathlib import Path

import pytest

from tests.docs.pages import PAGES, ROOT, Snippet, name_of, snippets
from tests.docs.reader import Reader
from tests.matdiff.manual import MatDiffVcore


@pytest.fixture
def reader_in(hub, tiny, cli, commands, pip_install):
    return lambda home, *rules: Reader(home, tiny(), cli, commands, pip_install, *rules)


@pytest.mark.parametrize("page", [page for page in PAGES if any(snippets(page))], ids=name_of)
def test_a_page_can_be_followed(page, reader_in):
    rules = [MatDiffVcore] if page.name == "matdiff.md" else []
    reader = reader_in(page.parent if (page.parent / "pyproject.toml").exists() else ROOT, *rules)
    for snippet in snippets(page):
        try:
            reader.follow(snippet)
        except Exception as error:
            error.add_note(f"in the snippet at {name_of(page)}:{snippet.line}\n{snippet.code}")
            raise


def test_a_command_that_needs_a_gpu_runs_without_those_flags(reader_in):
    code = "vcore run fox -m MODEL --quantize fp8 --max-memory 16GiB --device cuda --num-gpus 2 -o videos/fox.mp4"
    reader_in(ROOT).follow(Snippet("sh", code, 1, ""))
    assert Path("videos/fox.mp4").is_file()


@pytest.mark.parametrize(
    ("language", "code", "message"),
    [
        ("", "vcore plugins", "no rule for a snippet"),
        ("sh", "make video && vcore plugins", "make: command not found"),
        ("sh", "vcore walk", "no rule for vcore walk"),
        ("sh", "vcore run fox --quantise fp8", "has no .*--quantise"),
        ("sh", "vcore run fox --quantize fp7", "fp7"),
        ("sh", "vcore run fox --max-memory plenty", "plenty"),
        ("sh", "vcore run fox --height 1001", "1001"),
        ("sh", "vcore train absent.yaml", "shows no config"),
        ("sh", "pip install vcore", "not on PyPI"),
        ("yaml", "stepz: 3", "stepz"),
        ("yaml", "optimizer: {rate: 1}", "rate"),
        ("python", "pipe.generate('a fox', height=1001)", "1001"),
        ("python", "# core/src/vcore/__init__.py\nimport absent", "does not hold"),
    ],
)
def test_a_wrong_snippet_fails(language, code, message, reader_in):
    with pytest.raises(Exception, match=message):
        reader_in(ROOT).follow(Snippet(language, code, 1, ""))

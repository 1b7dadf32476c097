"""The tables of docs/performance.md are those that the benchmark's stored results give."""

import dataclasses
import json
import shutil
import subprocess
import sys

import pytest

from benchmarks import tables
from benchmarks.__main__ import SUITES
from benchmarks.harness import Row
from tests.docs.pages import ROOT


def stored():
    return tables.read_suites(sorted(tables.RESULTS.glob("*.json")))


def report(failed=(), **suites):
    rows = {
        suite: [{**dataclasses.asdict(row), "ratio": row.ratio, "met": row.met} for row in own]
        for suite, own in suites.items()
    }
    machine = {"card": "A card", "cpu": {"machine": "x86_64", "cores": 4}, "versions": {"torch": "2.12"}}
    return {"version": 1, **machine, "suites": rows, "seconds": dict.fromkeys(suites, 1), "failed": list(failed)}


@pytest.fixture
def file(tmp_path, monkeypatch):
    """Runs the command on copies of the page and the results, and returns the page."""
    monkeypatch.setattr(tables, "RESULTS", shutil.copytree(tables.RESULTS, tmp_path / "results"))
    monkeypatch.setattr(tables, "PAGE", shutil.copy(tables.PAGE, tmp_path / "page.md"))

    def run(contents):
        (tmp_path / "report.json").write_text(json.dumps(contents))
        tables.main([str(tmp_path / "report.json")])
        return tables.PAGE.read_text()

    return run


def test_the_page_is_what_the_results_give():
    page = tables.PAGE.read_text()
    assert page == tables.rewritten(page, stored()), "run `python -m benchmarks.tables`"
    assert sorted(tables.MARKED.findall(page)) == sorted(SUITES)
    assert sorted(stored()) == sorted(path.stem for path in tables.RESULTS.iterdir())


def test_a_report_is_filed_without_its_failed_suites(file):
    before = stored()
    page = file(report(["dit"], encode=[Row("Encode", "s", 2, 3)], dit=[Row("Cut short", "s", 1)]))
    assert "`python -m benchmarks encode`: A card, torch 2.12." in page
    assert "| Encode | 2 s | 3 s | 1.50x |" in page and "Cut short" not in page
    assert stored() == before | {"encode": report(encode=[Row("Encode", "s", 2, 3)])}


def test_no_row_is_lost_among_cases(file):
    names = [f"{case}: {measure}" for case in "AB" for measure in ("one", "two", "three")] + ["A: own", "C: one", "D"]
    page = file(report(memory=[Row(name, "s", 701 + number) for number, name in enumerate(names)]))
    assert "| Measure | A | B |" in page and "| Two | 702 s | 705 s |" in page
    assert [page.count(f" {701 + number} s ") for number in range(len(names))] == [1] * len(names)


@pytest.mark.parametrize("contents", [[], report(absent=[]), report(dit=[]) | {"version": 2}])
def test_a_bad_report_changes_nothing(file, contents, capsys):
    before = stored(), tables.PAGE.read_text()
    with pytest.raises(SystemExit):
        file(contents)
    assert "report.json" in capsys.readouterr().err and (stored(), tables.PAGE.read_text()) == before


def test_it_imports_no_torch():
    code = "import sys, benchmarks.tables; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)

"""Files each report's suites under benchmarks/results, and rewrites the tables of docs/performance.md from those."""

import argparse
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.__main__ import SUITES
from vcore.errors import VcoreError
from vcore.files import atomic_write, check_version, parse_json, read_text

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs/performance.md"
MARKED = re.compile(r"^<!--(\w+)-->\n.*?^<!--/\1-->$", re.M | re.S)
# These name their rows "case: measure", and get a column for each case, or a row if the cases are many.
BY_CASE = ("memory", "lossy", "learning", "learning_causal")

Json = Mapping[str, Any]


def read_report(path: Path) -> Json:
    report = parse_json(read_text(path), path)
    if not isinstance(report, dict) or not report.keys() >= {"card", "cpu", "versions", "suites", "seconds", "failed"}:
        raise VcoreError(f"{path} is not a report of `python -m benchmarks`")
    check_version(report.get("version"), 1, path)
    if unknown := sorted(report["suites"].keys() - SUITES):
        raise VcoreError(f"{path} has the suite {unknown[0]!r}, which does not exist")
    return report


def by_suite(report: Json) -> dict[str, Json]:
    """A report of its own for each suite. One that failed lacks rows, so it is left out."""
    return {
        suite: {**report, "suites": {suite: rows}, "seconds": {suite: report["seconds"].get(suite)}, "failed": []}
        for suite, rows in report["suites"].items()
        if suite not in report["failed"]
    }


def _figure(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number}%" if unit == "%" else f"{number} {unit}".strip()


def _ratio(row: Json) -> str:
    return "" if row["ratio"] is None else f"{row['ratio']:.2f}x"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Markdown fills a short row up, so empty cells at its end are left out."""
    lines = ["| " + " | ".join(cells).rstrip(" |") + " |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _plain(rows: Sequence[Json]) -> str:
    cells = [[r["measure"], _figure(r["ours"], r["unit"]), _figure(r["peer"], r["unit"]), _ratio(r)] for r in rows]
    has_peer = any(row["peer"] is not None for row in rows)
    return _table(["Measure", "vcore", *(["Peer", "Ratio"] if has_peer else [])], cells)


def _cell(row: Json) -> str:
    beside = [_figure(row["peer"], row["unit"]), _ratio(row) if row["unit"] == "s" else ""]
    ours = _figure(row["ours"], row["unit"])
    return ours if row["peer"] is None else f"{ours} ({', '.join(filter(None, beside))})"


def _by_case(rows: Sequence[Json]) -> list[str]:
    """A table of the cases that share a measure, and a plain one of the other rows."""
    named = {tuple(row["measure"].split(": ", 1)): row for row in rows if ": " in row["measure"]}
    counts = Counter(case for case, _ in named)
    shared = Counter(measure for _, measure in named)
    cases = [case for case in counts if counts[case] > 2 and any(shared[m] > 1 for c, m in named if c == case)]
    measures = dict.fromkeys(measure for case, measure in named if case in cases)
    cells = [
        [measure[0].upper() + measure[1:], *(_cell(named[c, measure]) if (c, measure) in named else "" for c in cases)]
        for measure in measures
    ]
    others = [row for row in rows if row["measure"].partition(": ")[0] not in cases]
    table = [["Measure", *cases], *cells]
    if len(cases) > 5:
        table = [list(line) for line in zip(["Option", *cases], *cells, strict=True)]
    return [*([_table(table[0], table[1:])] if cases else []), *([_plain(others)] if others else [])]


def section(suite: str, report: Json) -> str:
    machine = (
        report["card"] if SUITES[suite] == "cuda" else f"{report['cpu']['cores']} {report['cpu']['machine']} cores"
    )
    caption = f"`python -m benchmarks {suite}`: {machine}, torch {report['versions']['torch']}."
    rows = report["suites"][suite]
    return "\n\n".join([caption, *(_by_case(rows) if suite in BY_CASE else [_plain(rows)])])


def rewritten(page: str, reports: Mapping[str, Json]) -> str:
    """The page with each suite's tables between its marks. Those of a suite without results stay empty."""
    if unmarked := sorted(reports.keys() - set(MARKED.findall(page))):
        raise VcoreError(f"the page needs the lines <!--{unmarked[0]}--> and <!--/{unmarked[0]}-->")

    def filled(match: re.Match[str]) -> str:
        suite = match[1]
        body = f"\n{section(suite, reports[suite])}\n\n" if suite in reports else ""
        return f"<!--{suite}-->\n{body}<!--/{suite}-->"

    return MARKED.sub(filled, page)


def read_suites(paths: Sequence[Path]) -> dict[str, Json]:
    """Of two reports of one suite, the later counts."""
    return {suite: own for path in paths for suite, own in by_suite(read_report(path)).items()}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("reports", nargs="*", type=Path, metavar="REPORT.json", help="from `python -m benchmarks`")
    paths = parser.parse_args(arguments).reports
    try:
        new = read_suites(paths)
        texts = {RESULTS / f"{suite}.json": json.dumps(report, indent=2) + "\n" for suite, report in new.items()}
        texts[PAGE] = rewritten(read_text(PAGE), read_suites(sorted(RESULTS.glob("*.json"))) | new)
        for path, text in texts.items():
            with atomic_write(path, True) as partial:
                partial.write_text(text, "utf-8")
            print(f"wrote {path}")
        for path in paths:
            for suite in read_report(path)["failed"]:
                print(f"left out {suite} of {path}, which failed")
    except VcoreError as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()

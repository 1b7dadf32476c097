"""Tells the user what a set holds, and what was left out."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from vcore.commands import say, show
from vcore.errors import listing
from vcore_train.data.manifest import Manifest
from vcore_train.prepare.folder import SKIPPED

_KINDS_SHOWN = 8

Skips = Sequence[tuple[str, str]]


def summary(skips: Skips) -> str:
    """A line for each kind of reason, with its first example."""
    kinds = defaultdict(list)
    for name, reason in skips:
        kinds[re.sub(r"\d+", "", reason)].append((name, reason))
    lines = []
    for (name, reason), *others in sorted(kinds.values(), key=len, reverse=True)[:_KINDS_SHOWN]:
        lines.append(f"{name} and {len(others):,} more: {reason}" if others else f"{name}: {reason}")
    if len(kinds) > _KINDS_SHOWN:
        lines.append("and others")
    return "".join(f"\n  {line}" for line in lines)


def report(folder: Path, manifest: Manifest, skips: Skips) -> None:
    if skips:
        say(f"skipped {len(skips):,}, listed in {folder / SKIPPED}{summary(skips)}")
    rows = sum(manifest.sizes.values())
    total = "1 row" if rows == 1 else f"{rows:,} rows"
    sizes = listing(f"{count:,} of {size}" for size, count in manifest.sizes.items())
    say(total if manifest.settings["task"] == "text" else f"{total}: {sizes}")
    show(str(folder))

"""One page with a run's curves, and its samples and LoRAs step by step. It has no scripts and loads nothing remote."""

import datetime
import json
import logging
import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from vcore.files import atomic_write
from vcore_train.checkpoints import step_folders
from vcore_train.config import Config

if TYPE_CHECKING:
    from vcore_train.output import Output

log = logging.getLogger("vcore")

_MARK = '<meta name="generator" content="vcore train">'
_MOST_POINTS = 200
# The first that a sample has is shown.
_SHOWN = (".png", ".mp4")
_NOT_DRAWN = ("data_seconds", "seconds_left", "peak_memory_gib")

Series = list[tuple[int, float]]


def is_ours(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _MARK.encode() in file.read(256)
    return False


@dataclass(frozen=True)
class Curve:
    """`points` run from 0 to 100 on both axes, downwards from the most."""

    name: str
    points: list[tuple[float, float]]
    least: float
    most: float

    @classmethod
    def of(cls, name: str, series: Series, steps: int) -> "Curve":
        """Long series are drawn as the means of runs of steps."""
        size = math.ceil(len(series) / _MOST_POINTS)
        runs = (zip(*series[at : at + size], strict=True) for at in range(0, len(series), size))
        means = [(statistics.fmean(xs), statistics.fmean(ys)) for xs, ys in runs]
        least, most = min(y for _, y in means), max(y for _, y in means)
        heights = [100 * (most - y) / (most - least) if most > least else 50 for _, y in means]
        points = [(round(100 * x / steps, 2), round(y, 2)) for (x, _), y in zip(means, heights, strict=True)]
        return cls(name, points, least, most)


def _series(metrics: Path) -> dict[str, Series]:
    found: dict[str, Series] = {}
    if not metrics.is_file():  # A device in its place may never end.
        return found
    with suppress(OSError), metrics.open("rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError, AttributeError):
                step = (figures := json.loads(line)).pop("step")
                for name in (name for name, value in figures.items() if math.isfinite(value)):
                    found.setdefault(name, []).append((step, figures[name]))
    return found


def _columns(output: "Output", series: dict[str, Series], last: int, samples: int) -> list[dict[str, Any]]:
    """For each step that has samples or a LoRA. Paths are relative to the page."""
    sampled = {int(folder.name[5:]): folder for folder in step_folders(output.validation)}
    held_out = [dict(own) for name, own in series.items() if name.endswith("/held_out_loss")]
    columns = []
    for step in sorted(x for x in {*sampled, *output.lora_files()} if x <= last):
        shown = [[output.validation / f"step-{step:06d}/{n:03d}{suffix}" for suffix in _SHOWN] for n in range(samples)]
        losses = [own[step] for own in held_out if step in own]
        columns.append(
            {
                "step": step,
                "samples": [next((x.relative_to(output.folder) for x in own if x.exists()), None) for own in shown],
                "loras": [file.relative_to(output.folder) for file in output.lora_files().get(step, ())],
                "loss": statistics.fmean(losses) if losses else None,
            }
        )
    return columns


def write(output: "Output", config: Config, prompts: Sequence[str]) -> None:
    if output.report.exists() and not is_ours(output.report):
        log.warning(f"{output.report} is not from `vcore train`, so it stays, and the run has no report")
        return
    series = _series(output.metrics)
    latest = {name: own[-1][1] for name, own in series.items()}
    last = max((own[-1][0] for own in series.values()), default=0)
    columns = _columns(output, series, last, len(prompts))
    drawn = sorted(series.keys() - {*_NOT_DRAWN}, key=lambda name: (not name.endswith("loss"), name))
    template = jinja2.Template(files("vcore_train").joinpath("report.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        config=config,
        last=last,
        left=datetime.timedelta(seconds=round(latest.get("seconds_left", 0))),
        peak=latest.get("peak_memory_gib"),
        curves=[Curve.of(name, series[name], config.steps) for name in drawn],
        columns=columns,
        best=min((x for x in columns if x["loss"] is not None), key=lambda x: x["loss"], default=None),
        prompts=prompts,
    )
    with atomic_write(output.report, overwrite=True) as partial:
        partial.write_text(page, "utf-8", errors="replace")

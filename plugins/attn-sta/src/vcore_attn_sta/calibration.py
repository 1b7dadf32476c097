"""What `vcore sta calibrate` does: search on each prompt that lacks a result, tune, and report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from vcore import Pipeline, VcoreError
from vcore.commands import denoise, identity, prepare, say, show
from vcore.files import atomic_write, check_writable, user_path
from vcore.options import Options
from vcore.request import Request
from vcore_attn_sta.attention import TILE, Window, spans, tile_grid_of
from vcore_attn_sta.backend import Sizes, default_dense_steps
from vcore_attn_sta.plot import plot
from vcore_attn_sta.search import Losses, Search
from vcore_attn_sta.strategy import Strategy
from vcore_attn_sta.tuning import largest_windows, tune


class CalibrationOptions(Options):
    output: Path = Path("strategy.json")
    skip_time_steps: int | None = Field(None, ge=0)
    error_budget: float | None = Field(None, gt=0)
    sparsity: list[Annotated[float, Field(gt=0, lt=1)]] = []
    window: list[Sizes] = []
    search: list[Path] = []
    tile: Sizes = TILE
    branches: Literal["both", "positive"] = "both"
    overwrite: bool = False

    def candidates(self, tile_grid: Window) -> list[Window]:
        levels = self.sparsity or ([] if self.window else [0.9, 0.8, 0.5] if self.error_budget else [0.8])
        windows = [*self.window, *(window for level in levels for window in largest_windows(tile_grid, level))]
        seen = [spans(window, tile_grid) for window in windows]
        if tile_grid in seen:
            raise VcoreError(
                f"the window {windows[seen.index(tile_grid)]} covers all {tile_grid} tiles of this video, so it saves "
                "nothing. Choose a smaller --window or --tile"
            )
        return list(dict.fromkeys(seen))


def _given(file: Path, pipe: Pipeline, request: Request) -> Losses:
    geometry = pipe.model.geometry(request)
    steps, layers, heads = shape = request.num_inference_steps, geometry.layers, geometry.heads
    if not (losses := Losses.read(file)) or losses.dense.shape[1:] != shape:
        raise VcoreError(f"{file} is not a search of {steps} steps, {layers} layers and {heads} heads")
    return losses


def _search(
    pipe: Pipeline, search: Search, request: Request, windows: Sequence[Window], kept: Losses | None, file: Path
) -> Losses:
    missing = [window for window in windows if not kept or window not in kept.windows]
    if kept and not missing:
        say("  searched already")
        return kept
    geometry = pipe.model.geometry(request)
    search.begin(missing, request.num_inference_steps, geometry.layers, geometry.heads, pipe.runtime.device)
    denoise(pipe, request)
    losses = search.end()
    losses.windows.update(kept.windows if kept else {})
    losses.write(file)
    return losses


def _report(strategy: Strategy, tile_grid: Window, errors: NDArray[np.float64], dense_steps: int) -> tuple[str, str]:
    """As text and as a plot."""
    sparsity = strategy.sparsity(tile_grid)
    counts = Counter(window for layers in strategy.windows[dense_steps:] for heads in layers for window in heads)
    lines = [
        f"Sparsity: {np.mean(sparsity):.3f} overall, {np.mean(sparsity[dense_steps:]):.3f} from step {dense_steps} on",
        f"Relative error of a head from there: {errors[dense_steps:].mean():.3f} mean, {errors.max():.3f} worst",
        *(
            f"  window {','.join(map(str, window)):<10} {count / counts.total():6.1%} of heads"
            + (" (dense)" if window == tile_grid else "")
            for window, count in counts.most_common()
        ),
    ]
    by_step = {"mean": errors.mean((1, 2)).tolist(), "worst head": errors.max((1, 2)).tolist()}
    return "\n".join(lines), plot({"Sparsity": {"mean": sparsity}, "Relative error of a head's output": by_step})


def run(given: Mapping[str, Any]) -> None:
    own = {name: given[name] for name in CalibrationOptions.model_fields if given.get(name) is not None}
    options = CalibrationOptions.parse(own, "vcore sta calibrate")
    output = user_path(options.output)
    if output.suffix.lower() != ".json":
        raise VcoreError(f"the strategy's name must end in .json, unlike {output}")
    picture, folder = output.with_suffix(".svg"), output.with_name("sta-search")
    for path in (output, picture):
        check_writable(path, options.overwrite)
    check_writable(folder / "any", overwrite=True)

    search = Search(options.tile)
    pipe, requests = prepare(given, attention=search, cache=None, teacache=False)
    cases = {(pipe.model.geometry(request).grid, request.num_inference_steps) for request in requests}
    if len(cases) > 1:
        raise VcoreError("a strategy is for one size and one number of steps, and these prompts have several")
    if len(options.search) not in (0, len(requests)):
        raise VcoreError(f"give --search once for each of the {len(requests)} prompts")
    [(grid, steps)] = cases
    dense_steps = default_dense_steps(steps) if options.skip_time_steps is None else options.skip_time_steps
    if dense_steps >= steps:
        raise VcoreError(f"with {dense_steps} of {steps} steps dense, none is left. Lower --skip-time-steps")
    tile_grid = tile_grid_of(grid, options.tile)
    candidates, searches = options.candidates(tile_grid), []
    for number, (request, name) in enumerate(zip(requests, identity(pipe, requests, ["fps"]), strict=True), 1):
        say(f"prompt {number} of {len(requests)}: {len(candidates)} windows on {tile_grid} tiles")
        file = folder / f"{name}-{'x'.join(map(str, options.tile))}.npz"
        kept = _given(user_path(options.search[number - 1]), pipe, request) if options.search else Losses.read(file)
        searches.append(_search(pipe, search, request, candidates, kept, file))

    branches = 2 if options.branches == "both" else 1
    windows, errors = tune(searches, candidates, tile_grid, dense_steps, options.error_budget, branches)
    strategy = Strategy(windows, grid, options.tile)
    text, svg = _report(strategy, tile_grid, errors, dense_steps)
    with atomic_write(picture, options.overwrite) as partial:
        partial.write_text(svg, encoding="utf-8")
        strategy.write(output, options.overwrite)
    show(f"{text}\nThe plot is {picture}. Use it with: vcore run --attention sta --set attention.strategy={output}")

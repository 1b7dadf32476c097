"""The small videos on which models, stages and validators are tried."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from vcore.errors import CheckFailed
from vcore.media.product import Product
from vcore.pipeline import Pipeline
from vcore.testing._common import Settings, doing, require
from vcore.video import Video

Source = str | os.PathLike[str] | None


def open_pipeline(checkpoint: Source, **options: Any) -> Pipeline:
    """Other people's validators are left out, so that a verdict does not depend on what else is installed."""
    return Pipeline(checkpoint, **{"device": "cpu", "validators": False, **options})


def small(pipe: Pipeline, settings: Settings = None, steps: int = 2) -> dict[str, Any]:
    """The keywords of `generate` for a short video with sides of unlike lengths, under the given ones."""
    rule, usual = pipe.model.size_rule, pipe.defaults(sampler=(settings or {}).get("sampler"))
    size = {"height": 2 * rule.side, "width": 3 * rule.side, "num_frames": rule.first_frames + rule.frames}
    values: dict[str, Any] = {"prompt": "a red ball", "seed": 0, **size, **(settings or {})}
    if not getattr(usual, "timesteps", None):  # A distilled model's steps are fixed.
        values.setdefault("num_inference_steps", steps)
    if pipe.model.takes_image != "never":
        generator = np.random.default_rng(len(values["prompt"]))  # So that another prompt has another image.
        pixels = generator.integers(0, 256, (size["height"], size["width"], 3), np.uint8)
        values.setdefault("image", Image.fromarray(pixels))
    return values


def _values(output: Any) -> Any:
    if isinstance(output, Product):
        with tempfile.TemporaryDirectory() as folder:
            output.write(file := Path(folder, f"product{output.suffix}"), "{}")
            return np.fromfile(file, np.uint8)
    return getattr(output, "samples", output)


def same(first: Video, second: Video) -> bool:
    arrays = ([video.frames, *map(_values, video.outputs.values())] for video in (first, second))
    return torch.equal(first.latents, second.latents) and all(map(np.array_equal, *arrays))


def generate(pipe: Pipeline, settings: Settings = None) -> Video:
    video = pipe.generate(**small(pipe, settings))
    frames = video.frames
    require(video.latents.isfinite().all(), "the latents hold NaN or infinity")
    require(
        frames.dtype == np.uint8 and frames.ndim == 4 and frames.shape[3] == 3,
        f"FRAMES must be chunks of uint8 [frames, height, width, 3], and came to {frames.dtype} {list(frames.shape)}",
    )
    return video


def _unlike(pipe: Pipeline, settings: Settings) -> dict[str, Any]:
    """Other prompts and another size, as far as `settings` leave them open and the model takes them."""
    rule, given = pipe.model.size_rule, settings or {}
    words = {"prompt": "a blue cube in the snow"}
    if pipe.request(**small(pipe, settings)).guided:
        words["negative_prompt"] = "blurred"
    size = {"height": 3 * rule.side, "width": 2 * rule.side, "num_frames": rule.first_frames + 2 * rule.frames}
    try:
        pipe.request(**small(pipe, changed := {**words, **size, **given}))
    except CheckFailed:
        return {**words, **given}
    return changed


def repeat(new: Pipeline, used: Pipeline, settings: Settings = None) -> Video:
    """The first video of one pipeline, which its twin must also make after unlike ones."""
    first, advice = generate(new, settings), "keep nothing from one request to the next"
    with doing("with another prompt and size, which `settings` can fix"):
        generate(used, _unlike(used, settings))
    with doing(f"after a request with another prompt and size ({advice})"):
        other = generate(used, {**(settings or {}), "seed": first.settings["seed"] ^ 1})
        again = generate(used, settings)
    require(same(first, again), f"one seed gave two videos. Draw from `run.generator`, and {advice}")
    require(
        "latents" in (settings or {}) or not same(first, other),
        f"two seeds gave one video. Draw from `run.generator`, and {advice}",
    )
    return first

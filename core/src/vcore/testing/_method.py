"""Trains with a method through the commands `prepare` and `train`, whichever plugin supplies them."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vcore._engine.registry import registry
from vcore.media.write import write_video
from vcore.tensorfile import read_header
from vcore.testing._common import Settings, component, doing, require
from vcore.testing._videos import Source, open_pipeline, small
from vcore.weights import read_tensor


def check_method(
    method: str, options: Settings = None, *, checkpoint: Source = None, steps: int = 6, **config: Any
) -> None:
    """Check that an installed training method moves each trainable role, and that a run resumes bit for bit.

    It trains `checkpoint`, by default the demo, for `steps` on batches of two clips of noise, and again from half way.
    Further keywords go into the training config, where `data` replaces those clips. This needs `vcore-train`.
    """
    title, made = component("training method", method, options)
    with doing(title), tempfile.TemporaryDirectory() as temporary:
        require(steps > 1, "resuming takes at least 2 `steps`")
        with doing("the trainer calls `roles` before `prepare`, so it may depend only on the options"):
            roles = made.roles()
        folder, half = Path(temporary), steps // 2
        model = open_pipeline(checkpoint).checkpoint.name
        usual = {"model": model, "method": method, "method_options": dict(options or {}), "steps": steps}
        usual |= {
            "device": "cpu",
            "batch_size": 2,
            "optimizer": {"lr": 1e-3},
            "checkpoints": {"every": half, "keep": steps},
        }
        merged = usual | {"data": config.get("data") or _prepare(model, folder)} | config

        def train(name: str, **changes: Any) -> Path:
            file = folder / f"{name}.json"
            file.write_text(json.dumps({**merged, "output": folder / name, **changes}, default=os.fspath), "utf-8")
            registry().load("command", "train")(str(file))
            return folder / name

        with doing(f"with batch_size={merged['batch_size']}"):
            whole = train("whole")
        for name in (name for name, role in roles.items() if role.trainable):
            require(
                any(figures.get(f"{name}/grad_norm") for figures in _figures(whole).values()),
                f"the role {name!r} got no gradient in {steps} steps. Yield a Loss of its output, raise `steps`, "
                "or make it a Role that is not `trainable`",
            )
        # It comes after the whole run, so that what a method keeps in a class or a module is stale too.
        if difference := _difference(whole, train("resumed", resume=min((whole / "checkpoints").glob("step-*")))):
            require(
                not _difference(whole, train("again")),
                "two runs from one seed differ. Draw only from `batch.noise`, `batch.uniform`, `batch.generators` and "
                "`batch.shared`, and keep nothing in a class or a module",
            )
            raise AssertionError(
                f"a run that resumed after step {half} differs in {difference}. Keep nothing from one step to the "
                "next: derive it from `batch.step`, or make it a role"
            )
        if "batch_size" not in config:
            with doing("with batch_size=1"):
                train("single", steps=1, batch_size=1, ema=None)


def _prepare(model: str, folder: Path) -> Path:
    keywords = small(open_pipeline(model))
    size = {name: keywords[name] for name in ("num_frames", "height", "width")}
    for seed, caption in enumerate(("a red ball", "a blue cube in the snow")):
        frames = np.random.default_rng(seed).integers(0, 256, (*size.values(), 3), np.uint8)
        write_video(folder / f"clips/{seed}.mp4", [frames], {**size, "fps": 16}).with_suffix(".txt").write_text(caption)
    registry().load("command", "prepare")(folder / "clips", folder / "set", model=model, fps=16, device="cpu", **size)
    return folder / "set"


def _figures(output: Path) -> dict[int, dict[str, float]]:
    """Each role's, by step. The others are times and memory."""
    rows = map(json.loads, (output / "metrics.jsonl").read_text("utf-8").splitlines())
    return {row["step"]: {name: value for name, value in row.items() if "/" in name} for row in rows}


def _difference(first: Path, second: Path) -> str | None:
    expected = _figures(first)
    for step, figures in _figures(second).items():
        if figures != expected[step]:
            return f"the losses of step {step}"
    for file in first.glob("export/*/*.safetensors"):
        ours, theirs = read_header(file), read_header(second / file.relative_to(first))
        for name in ours:
            if not torch.equal(read_tensor(ours[name]), read_tensor(theirs[name])):
                return f"the exported {name}"
    return None

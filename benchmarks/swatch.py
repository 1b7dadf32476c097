"""A model without weights, whose video is one colour that tells its seed. It loads a server and not the machine.

It is a plugin like any stranger's, with settings and inputs of its own, and it misbehaves on request.
"""

import json
import os
import signal
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field

from vcore.attention import Geometry
from vcore.errors import VcoreError
from vcore.media.sound import Sound
from vcore.model import Model, Preset, SizeRule
from vcore.request import Media, Request
from vcore.stage import FRAMES, LATENTS, SOUND, Stage

DEFAULTS = {"height": 32, "width": 48, "num_frames": 5, "fps": 8, "num_inference_steps": 2}
_REGISTRATION = """
from vcore.plugins import Component, hookimpl
VCORE_API = 1
vcore_models = hookimpl(lambda: [Component("swatch", "benchmarks.swatch:Swatch")])
"""


def install(site: Path) -> Path:
    """Make the plugin discoverable wherever `site` is on the path. Returns its checkpoint."""
    (info := site / "swatch-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: swatch\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[vcore]\nswatch = swatch_plugin\n")
    (site / "swatch_plugin.py").write_text(_REGISTRATION)
    (folder := site / "swatch").mkdir()
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "Swatch"}))
    return folder


def colour_of(seed: int) -> list[int]:
    """Far enough apart to survive H.264, for 512 seeds."""
    return [16 + 32 * (seed >> shift & 7) for shift in (0, 3, 6)]


class SwatchRequest(Request):
    """`pause` is the seconds that a step takes. Pictures and sounds that are given take the place of its own."""

    pause: float = Field(0, ge=0, le=1)
    mishap: Literal["error", "bug", "memory", "death"] | None = None
    paints: Annotated[tuple[Image.Image, ...] | None, Media("image")] = None
    tune: Annotated[Sound | None, Media("audio")] = None
    palette: Path | None = None


class Mix(Stage):
    name, provides = "denoise", (LATENTS,)

    def run(self, state: Any, run: Any) -> None:
        request = run.request
        picture = request.paints[-1] if request.paints else request.image
        colour = torch.tensor(picture.getpixel((0, 0)) if picture else colour_of(request.seed)) / 255
        latents = colour.view(1, 3, 1, 1, 1).expand(run.model.latent_shape(request))
        if request.mishap == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        if request.mishap:
            kind = {"error": VcoreError, "bug": KeyError, "memory": torch.OutOfMemoryError}[request.mishap]
            raise kind(f"cannot mix {Path(__file__).absolute()}")
        for step in range(request.num_inference_steps):
            time.sleep(request.pause)
            run.step(step + 1, request.num_inference_steps, "latents", latents, lambda: latents)
        state[LATENTS] = iter([latents])


class Paint(Stage):
    name, needs, provides = "decode", (LATENTS,), (FRAMES, SOUND)

    def run(self, state: Any, run: Any) -> None:
        request, [latents] = run.request, state[LATENTS]
        colour = (255 * latents[0, :, 0, 0, 0]).round().byte().numpy()
        state[FRAMES] = (np.tile(colour, (1, request.height, request.width, 1)) for _ in range(request.num_frames))
        state[SOUND] = request.tune or Sound(np.sin(np.arange(4000, dtype=np.float32))[None] / 2, 8000)


class Swatch(Model):
    request_type, size_rule, takes_image = SwatchRequest, SizeRule(side=16, frames=4), "optionally"

    @classmethod
    def recognises(cls, checkpoint: Any) -> bool:
        return checkpoint.index.get("_class_name") == "Swatch"

    def presets(self) -> list[Preset]:
        return [Preset("base", DEFAULTS)]

    def geometry(self, request: Request) -> Geometry:
        return Geometry((request.num_frames // 4 + 1, request.height // 16, request.width // 16), 1, 2, 16)

    def latent_shape(self, request: Request) -> tuple[int, ...]:
        return 1, 3, *self.geometry(request).grid

    def parts(self, runtime: Any) -> dict[str, Any]:
        return {}

    def stages(self) -> list[Stage]:
        return [Mix(), Paint()]

"""Stages and transforms as a plugin has them. `PLUGIN` registers them."""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from vcore.media.inputs import Clip
from vcore.media.sound import Sound
from vcore.options import Options
from vcore.parts import Weights
from vcore.request import Media, Request
from vcore.stage import FRAMES, NOISE, SOUND, Field, Format, Stage, Wrapper

PLUGIN = """
@hookimpl
def vcore_stages():
    names = ("Double", "Enlarge", "Inputs", "Beep", "Louder")
    return [Component(name.lower(), f"tests.core.extras:{name}", "") for name in names]
"""
DEPTH = Field("depth", output=True)


class Double(Stage):
    name, needs, provides = "double", (FRAMES,), (FRAMES,)

    def output(self, format, request):
        return Format(2 * format.num_frames, format.height, format.width, 2 * format.fps)

    def run(self, state, run):
        state[FRAMES] = (chunk.repeat(2, 0) for chunk in state[FRAMES])


class Colours(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))
        self.register_buffer("offset", torch.zeros(3))


def save_colours(path, gain=0.5):
    save_file({"gain": torch.full((3,), gain), "offset": torch.tensor([10.0, 20, 30])}, path)
    return path


class EnlargeOptions(Options):
    weights: Path


class EnlargeRequest(Request):
    factor: int = 2


class Enlarge(Stage):
    name, needs, provides, uses = "enlarge", (FRAMES,), (FRAMES,), ("colours",)
    options_type, request_type = EnlargeOptions, EnlargeRequest

    def parts(self, runtime):
        return {"colours": Weights("colours", Colours(), file=self.options.weights)}

    def output(self, format, request):
        return Format(format.num_frames, request.factor * format.height, request.factor * format.width, format.fps)

    def run(self, state, run):
        def enlarged(chunk):
            colours, factor = run.part("colours"), run.request.factor
            pixels = torch.from_numpy(chunk) * colours.gain + colours.offset
            return pixels.byte().numpy().repeat(factor, 1).repeat(factor, 2)

        state[FRAMES] = map(enlarged, state[FRAMES])


class InputsRequest(Request):
    poster: Annotated[Image.Image | None, Media("image")] = None
    images: Annotated[tuple[Image.Image, ...], Media("image")] = ()
    control: Annotated[Clip | None, Media("video")] = None
    speech: Annotated[Sound | None, Media("audio")] = None
    poses: Annotated[torch.Tensor | None, Media("array")] = None
    masks: Annotated[tuple[torch.Tensor, ...] | None, Media("array")] = None
    subtitle: str = ""


class Inputs(Stage):
    name, request_type = "inputs", InputsRequest

    def run(self, state, run):
        pass


def beep(seconds, start, rate=16000, channels=1):
    """Silence until `start`, and then a tone."""
    times = np.arange(round(seconds * rate)) / rate
    tone = 0.5 * np.sin(2 * np.pi * 440 * times) * (times >= start)
    return Sound(np.stack([tone, -tone / 2][:channels]).astype(np.float32), rate)


class Beep(Stage):
    name, provides = "beep", (SOUND, DEPTH)

    def run(self, state, run):
        state[SOUND] = beep(run.request.num_frames / run.request.fps, 0.1)
        state[DEPTH] = torch.arange(3) + 2**40


class LouderOptions(Options):
    name: str = "usual"


class Louder(Wrapper):
    wraps, options_type, provides = "denoise", LouderOptions, (NOISE,)

    def run(self, state, run):
        state[NOISE] = 1.5 * state[NOISE]
        self.inner.run(state, run)

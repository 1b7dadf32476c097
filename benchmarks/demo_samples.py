"""Samples of the demo model and its descendants on prompts that training never saw, and the distance between sets."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

import vcore
from vcore.attention import Attention, Case
from vcore.sampling import guide
from vcore_demo.judge import judge
from vcore_demo.scenes import Scene, shuffled_scenes
from vcore_demo.words import PLACES
from vcore_train.encoders import encode_prompts

# `vcore demo` makes its clips and prompts from the scenes before these.
KNOWN, MOON = shuffled_scenes(PLACES)[296:], shuffled_scenes(["moon"])[64:]
SEEDS, SHOWN = 8, 3


@dataclass
class Samples:
    """`latents` are [scenes, seeds, values]. `strip` holds a few frames of the first scenes, side by side."""

    latents: Tensor
    accepted: float
    strip: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Samples"]) -> "Samples":
        accepted = np.average([part.accepted for part in parts], weights=[len(part.latents) for part in parts])
        return cls(torch.cat([part.latents for part in parts]), float(accepted), parts[0].strip)


def caption(scene: Scene) -> str:
    return scene.caption(random.Random(repr(scene)))


def generate(
    model: Mapping[str, Any], settings: Mapping[str, Any], scenes: Sequence[Scene], seeds: int, first_seed: int = 0
) -> Samples:
    pipe, latents, accepted, strip = vcore.load(**model), [], [], []
    for number, scene in enumerate(scene for scene in scenes for _ in range(seeds)):
        video = pipe.generate(caption(scene), seed=first_seed + number, **settings)
        seen = judge(torch.from_numpy(video.frames).to(pipe.runtime.device))
        accepted.append(seen == {name: getattr(scene, name) for name in seen})
        latents.append(video.latents.flatten().cpu())
        strip += [*video.frames[[4, 28]]] if number % seeds == 0 and number < SHOWN * seeds else []
    return Samples(torch.stack(latents).unflatten(0, (-1, seeds)), 100 * float(np.mean(accepted)), np.hstack(strip))


@torch.no_grad()
def teacher(first_seed: int, scenes: Sequence[Scene] = KNOWN, batch: int = 128) -> Tensor:
    """What `pipe.denoise` gives at the demo's defaults, for many prompts at once."""
    pipe = vcore.load("demo")
    request, trainable, (_, backend) = pipe.defaults(), pipe.model.trainable(), pipe.attention
    plan = backend.plan(Case(pipe.model.geometry(request), pipe.runtime.device, pipe.runtime.dtype))
    negative, *rows = encode_prompts(trainable, pipe.runtime, [request.negative_prompt, *map(caption, scenes)])
    rows, shape, done = [row for row in rows for _ in range(SEEDS)], pipe.model.latent_shape(request), []
    for start in range(0, len(rows), batch):
        own = rows[start : start + batch]
        seeds = range(first_seed + start, first_seed + start + len(own))
        x = torch.cat([torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        x, scheduler = (
            x.to(pipe.runtime.device),
            pipe.part("scheduler")(request.num_inference_steps, request.flow_shift),
        )
        for timestep in scheduler.timesteps:
            inputs = pipe.part("dit"), x, x.new_full((len(x),), float(timestep))
            both = (
                trainable.velocity(*inputs, c, lambda _: Attention(backend, plan)) for c in (own, [negative] * len(x))
            )
            x = scheduler.step(guide(*both, request.guidance_scale), timestep, x).prev_sample
        done.append(x.flatten(1).cpu())
    return torch.cat(done).unflatten(0, (-1, SEEDS))


def distance(first: Tensor, second: Tensor) -> float:
    """The energy distance between the samples of each prompt, averaged over prompts. Samples differ by their RMS.

    Its expectation is 0 only for equal distributions. Blur, lost variety and a wrong subject all raise it.
    """

    def mean(a: Tensor, b: Tensor) -> Tensor:
        pairs = a.shape[1] * (b.shape[1] - (a is b))
        return torch.cdist(a.double(), b.double()).sum((1, 2)).mean() / pairs / a.shape[2] ** 0.5

    return float(2 * mean(first, second) - mean(first, first) - mean(second, second))


def save_picture(path: Path, strips: Mapping[str, np.ndarray]) -> None:
    picture = Image.fromarray(
        np.vstack([np.pad(x, ((20, 0), (0, 0), (0, 0)), constant_values=255) for x in strips.values()])
    )
    for number, title in enumerate(strips):
        ImageDraw.Draw(picture).text((2, 2 + number * picture.height // len(strips)), title, "black", font_size=14)
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, quality=88)

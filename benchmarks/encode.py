"""The Wan2.1 VAE's encoding of 81 x 480 x 832, and its error against exact float32, beside bfloat16."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import vcore
from benchmarks import full_size
from benchmarks.harness import Bench, Row, race, relative_error
from vcore.trainable import Encoders
from vcore_demo import FOLDER


def encoder(folder: Path, **options: object) -> Callable[[torch.Tensor], torch.Tensor]:
    pipe = vcore.Pipeline(folder, **options)
    with torch.device("meta"):
        trainable = pipe.model.trainable()
        part = trainable.parts(pipe.runtime)["vae_encoder"]
    encoders = Encoders({"vae_encoder": part.load(pipe.checkpoint, pipe.runtime)}, pipe.runtime)
    return lambda pixels: trainable.normalise(trainable.encode_video(pixels, encoders))


def measure(bench: Bench) -> Iterator[Row]:
    frames = vcore.load("demo").generate("a red ball bouncing in the snow", seed=0).frames
    clip = torch.from_numpy(frames).cuda().movedim(-1, 0) / 127.5 - 1
    large = torch.nn.functional.interpolate(clip[None], (81, 480, 832), mode="trilinear")[0]
    cases = {"the demo": (FOLDER, clip), "full size": (full_size.wan(bench.scratch / "causal"), large)}
    for name, (folder, pixels) in cases.items():
        exact = encoder(folder, dtype="float32")(pixels[:, :33])
        both = encoder(folder), encoder(folder, model_options={"vae_dtype": "bfloat16"})
        errors = [100 * relative_error(encode(pixels[:, :33]), exact) for encode in both]
        yield Row(f"Error on {name}, beside bfloat16", "%", *errors, limit=0.3)
    yield Row("Encode, beside bfloat16", "s", *race(*(functools.partial(encode, large) for encode in both), rounds=3))

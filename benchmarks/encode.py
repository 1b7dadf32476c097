"""The Wan2.1 VAE's encoding of a clip and of I2V's picture at 81 x 480 x 832, beside diffusers in bfloat16."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan

import vcore
from benchmarks import full_size
from benchmarks.harness import Bench, Row, race, relative_error
from vcore_demo import FOLDER
from vcore_wan.spec import spec_of
from vcore_wan.vae.encoder import encode_pixels, normalise


def encoder(folder: Path, **options: object) -> Callable[[torch.Tensor, int], torch.Tensor]:
    """It takes pixels, and the number of frames that their last one fills them up to."""
    pipe = vcore.Pipeline(folder, **options)
    with torch.device("meta"):
        part = pipe.model.trainable().parts(pipe.runtime)["vae_encoder"]
    loaded, config = part.load(pipe.checkpoint, pipe.runtime), spec_of(pipe.model).vae
    return lambda pixels, frames: normalise(encode_pixels(loaded, pixels, frames, pipe.runtime), config)


def measure(bench: Bench) -> Iterator[Row]:
    frames = vcore.load("demo").generate("a red ball bouncing in the snow", seed=0).frames
    clip = torch.from_numpy(frames).cuda().movedim(-1, 0) / 127.5 - 1
    large = torch.nn.functional.interpolate(clip[None], (81, 480, 832), mode="trilinear")[0]
    padded = torch.nn.functional.pad(large[:, :1], (0, 0, 0, 0, 0, 80))
    cases = {"the demo": (FOLDER, clip), "full size": (full_size.wan(bench.scratch / "causal"), large)}
    for name, (folder, pixels) in cases.items():
        ours, exact = encoder(folder), encoder(folder, dtype="float32")
        both, expected = (ours, encoder(folder, model_options={"vae_dtype": "bfloat16"})), exact(pixels[:, :33], 33)
        errors = [100 * relative_error(encode(pixels[:, :33], 33), expected) for encode in both]
        yield Row(f"Error on {name}, beside bfloat16", "%", *errors, limit=0.3)
    picture = padded[:, :2]
    yield Row("Error on a picture", "%", 100 * relative_error(ours(picture, 81), exact(picture, 81)), limit=0.3)

    with torch.device("cuda"):
        peer = AutoencoderKLWan().bfloat16()
    seconds = race(lambda: ours(large, 81), lambda: peer.encode(large[None].bfloat16()), rounds=2)
    yield Row("Encode a clip", "s", *seconds)
    seconds = race(lambda: ours(picture, 81), lambda: peer.encode(padded[None].bfloat16()), rounds=2)
    yield Row("Encode a picture for I2V", "s", *seconds, target=2)

"""Trains the demo's tiny decoder to imitate its VAE: `python recipes/demo_taehv.py taedemo.safetensors`.

It takes about 14 minutes on one CPU core that has bfloat16 instructions. Without them, `--no-bfloat16` is quicker.
"""

import itertools
import random
from pathlib import Path

import torch
import typer
from torch import Tensor

import vcore
from vcore.weights import write_tensors
from vcore_demo.scenes import shuffled_scenes
from vcore_demo.words import PLACES
from vcore_enhance.taehv.layout import LAST, Layout
from vcore_enhance.taehv.naive import NaiveDecoder

LAYOUT = Layout(widths=(48, 32, 16, 16))
# Clips, latent frames and latent side. Small crops give variety, and long or wide ones the context of a whole clip.
CROPS = ((6, 3, 6), (3, 4, 8), (2, 9, 6), (6, 3, 6), (1, 3, 16))

Pair = tuple[Tensor, Tensor]


def make_pairs(count: int, bfloat16: bool) -> list[Pair]:
    """Latents [channels, frames, h, w] that the demo samples, each with its VAE's uint8 frames."""
    pipe = vcore.load("demo", device="cpu", dtype="bfloat16" if bfloat16 else "float32")
    rng, pairs = random.Random(0), []
    for seed, scene in enumerate(shuffled_scenes(PLACES)[:count]):
        video = pipe.generate(scene.caption(rng), seed=seed, num_inference_steps=4 + seed % 3)
        pairs.append((video.latents[0].float(), torch.from_numpy(video.frames)))
    return pairs


def crop(pair: Pair, length: int, side: int, rng: random.Random) -> Pair:
    (latents, frames), time, space = pair, LAYOUT.time_stride, LAYOUT.space_stride
    # Clamping favours the clip's borders, which uniform crops would seldom reach.
    t, y, x = (
        min(max(rng.randint(-1, whole - part + 1), 0), whole - part)
        for whole, part in zip(latents.shape[1:], (length, side, side), strict=True)
    )
    pixels = frames[time * t : time * (t + length - 1) + 1, space * y : space * (y + side)]
    return latents[:, t : t + length, y : y + side, x : x + side], pixels[:, :, space * x : space * (x + side)] / 255


def train(pairs: list[Pair], steps: int, bfloat16: bool) -> NaiveDecoder:
    torch.manual_seed(0)
    decoder, rng = NaiveDecoder(LAYOUT), random.Random(0)
    with torch.no_grad():
        for name, weight in decoder.named_parameters():
            # torch's default shrinks the signal in each layer, and only the memory blocks have a way around them.
            if weight.ndim == 4 and not name.endswith(("conv.0.weight", "conv.2.weight", "conv.4.weight")):
                weight.mul_(3**0.5)
        decoder.decoder[f"{LAST}"].bias.fill_(0.5)
    # Muon takes only matrices, so it gets views of the kernels.
    kernels = {weight: weight.detach().flatten(1) for weight in decoder.parameters() if weight.ndim == 4}
    optimizers = [
        torch.optim.Muon(kernels.values(), lr=2e-3, weight_decay=0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam([bias for bias in decoder.parameters() if bias.ndim == 1], lr=2e-3),
    ]
    schedules = [torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps) for optimizer in optimizers]
    for step, (batch, length, side) in zip(range(steps), itertools.cycle(CROPS)):
        crops = [crop(pair, length, side, rng) for pair in rng.choices(pairs, k=batch)]
        latents, frames = map(torch.stack, zip(*crops, strict=True))
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            error = decoder(latents).float() - frames
        loss = error.square().mean().sqrt()
        decoder.zero_grad()
        loss.backward()
        for weight, matrix in kernels.items():
            matrix.grad = weight.grad.flatten(1)
        for stepper in (*optimizers, *schedules):
            stepper.step()
        if step % 100 == 0:
            print(f"step {step}: {-20 * loss.log10().item():.1f} dB", flush=True)
    return decoder


def main(output: Path, clips: int = 64, steps: int = 4000, bfloat16: bool = True) -> None:
    if output.exists():
        raise typer.BadParameter(f"{output} exists")
    torch.set_num_threads(1)
    write_tensors(output, train(make_pairs(clips, bfloat16), steps, bfloat16).half().state_dict())


if __name__ == "__main__":
    typer.run(main)

"""The Wan2.1 VAE's decode of 81 x 480 x 832, beside diffusers."""

import math
from collections import deque
from collections.abc import Iterator

import torch
from diffusers import AutoencoderKLWan

from benchmarks.harness import GIB, Bench, Row, peak_memory, race


def load_peer(bench: Bench, dtype: torch.dtype) -> AutoencoderKLWan:
    return AutoencoderKLWan.from_pretrained(bench.checkpoint / "vae", dtype=dtype).cuda()


def peer_decode(vae: AutoencoderKLWan, latents: torch.Tensor) -> torch.Tensor:
    """[frames, height, width, 3]."""
    mean, std = (latents.new_tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    return vae.decode((latents * std + mean).to(vae.dtype)).sample[0].movedim(0, -1)


def psnr(actual: torch.Tensor, exact: torch.Tensor) -> float:
    return 10 * math.log10(4 / float((actual.float().clamp(-1, 1) - exact).square().mean()))


def measure(bench: Bench) -> Iterator[Row]:
    decoder, peer = bench.pipe.part("decoder"), load_peer(bench, torch.bfloat16)
    torch.manual_seed(0)
    latents = torch.randn(1, 16, 21, 60, 104, device="cuda")

    def stream(latents: torch.Tensor) -> None:
        deque(decoder.decode(latents, {}), 0)

    yield Row("Decode", "s", *race(lambda: stream(latents), lambda: peer_decode(peer, latents), rounds=3), target=2.3)

    weights = sum(parameter.nbytes for parameter in decoder.parameters()) / GIB
    ours, theirs = peak_memory(lambda: stream(latents)), peak_memory(lambda: peer_decode(peer, latents))
    yield Row("Peak memory with the decoder's weights, 81 frames", "GiB", ours + weights, theirs + weights, limit=4)
    longer = peak_memory(lambda: stream(latents.repeat(1, 1, 3, 1, 1)))
    yield Row("The same, 249 frames", "GiB", longer + weights, limit=4)

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = peer_decode(load_peer(bench, torch.float32), latents[:, :, :6])
    scores = [
        psnr(x, exact)
        for x in (torch.cat([*decoder.decode(latents[:, :, :6], {})]), peer_decode(peer, latents[:, :, :6]))
    ]
    yield Row("PSNR against float32, first 21 frames", "dB", *scores, target=1, higher_is_better=True)

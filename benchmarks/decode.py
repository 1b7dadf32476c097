"""Decodes by Wan2.1's VAE of 81 x 480 x 832 and by the 5B's of 121 x 704 x 1280, exact and INT8, beside diffusers."""

import functools
import math
from collections import deque
from collections.abc import Iterator

import torch
from diffusers import AutoencoderKLWan

from benchmarks.harness import GIB, Bench, Row, once, peak_memory, race
from benchmarks.random_wan import randomised
from vcore.decoding import exact_convolutions
from vcore.layers import fuse
from vcore_wan import names
from vcore_wan.spec import VAEConfig
from vcore_wan.vae.decoder import WanDecoder

VAE_5B = {
    **{"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "latents_mean": [0] * 48, "latents_std": [1] * 48},
    **{"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16},
}
LEAST_INT8_PSNR = 38


def load_peer(bench: Bench, dtype: torch.dtype) -> AutoencoderKLWan:
    return AutoencoderKLWan.from_pretrained(bench.checkpoint / "vae", dtype=dtype).cuda()


def peer_decode(vae: AutoencoderKLWan, latents: torch.Tensor) -> torch.Tensor:
    """[frames, height, width, 3]."""
    mean, std = (latents.new_tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    return vae.decode((latents * std + mean).to(vae.dtype)).sample[0].movedim(0, -1)


def psnr(actual: torch.Tensor, exact: torch.Tensor) -> float:
    return 10 * math.log10(4 / float((actual.float().clamp(-1, 1) - exact).square().mean()))


def decoder_of(vae: AutoencoderKLWan, is_int8: bool) -> WanDecoder:
    """vcore's decoder in bfloat16, on a float32 peer's weights."""
    with torch.device("cuda"):
        decoder = WanDecoder(VAEConfig(**vae.config), is_int8)
    decoder.load_state_dict(names.decoder(vae.config.is_residual).from_stored(vae.state_dict(), decoder.state_dict()))
    decoder.prepare(torch.bfloat16)
    fuse(decoder)
    return decoder


def stream(decoder: WanDecoder, latents: torch.Tensor) -> None:
    deque(decoder.decode(latents, {}), 0)


def score(decoder: WanDecoder, latents: torch.Tensor, exact: torch.Tensor) -> float:
    return psnr(torch.cat([*decoder.decode(latents, {})]), exact)


def int8_row(measure: str, decibels: float) -> Row:
    return Row(f"{measure}, beside the least allowed", "dB", decibels, LEAST_INT8_PSNR, target=1, higher_is_better=True)


def wan21(bench: Bench) -> Iterator[Row]:
    decoder, peer = bench.pipe.part("decoder"), load_peer(bench, torch.float32)
    latents, rounded = torch.randn(1, 16, 21, 60, 104, device="cuda"), decoder_of(peer, is_int8=True)
    with exact_convolutions():
        exact = peer_decode(peer, first := latents[:, :, :6])
    peer = load_peer(bench, torch.bfloat16)

    calls = [functools.partial(stream, x, latents) for x in (decoder, rounded)]
    seconds, int8_seconds, peer_seconds = race(*calls, lambda: peer_decode(peer, latents), rounds=2)
    yield Row("Decode", "s", seconds, peer_seconds, target=2.3)
    yield Row("Decode in INT8", "s", int8_seconds, peer_seconds, limit=0.3)

    weights = sum(parameter.nbytes for parameter in decoder.parameters()) / GIB
    ours, theirs = peak_memory(calls[0]), peak_memory(lambda: peer_decode(peer, latents))
    yield Row("Peak memory with the decoder's weights, 81 frames", "GiB", ours + weights, theirs + weights, limit=4)
    longer = peak_memory(lambda: stream(decoder, latents.repeat(1, 1, 3, 1, 1)))
    yield Row("The same, 249 frames", "GiB", longer + weights, limit=4)

    scores = score(decoder, first, exact), psnr(peer_decode(peer, first), exact)
    yield Row("PSNR against float32, first 21 frames", "dB", *scores, target=1, higher_is_better=True)
    yield int8_row("The same in INT8", score(rounded, first, exact))


def wan22() -> Iterator[Row]:
    """Single runs, after a warm-up on the first frames."""
    with torch.device("cuda"):
        peer, latents = randomised(AutoencoderKLWan(**VAE_5B)), torch.randn(1, 48, 31, 44, 80)
    decoder, rounded = decoder_of(peer, is_int8=False), decoder_of(peer, is_int8=True)
    with exact_convolutions():
        exact = peer_decode(peer, corner := latents[:, :, :3, :16, :20])
    peer = peer.bfloat16()

    calls = [*(functools.partial(stream, x) for x in (decoder, rounded)), functools.partial(peer_decode, peer)]
    for call in calls:
        call(latents[:, :, :3])
    seconds, int8_seconds, peer_seconds = (once(functools.partial(call, latents)) for call in calls)
    yield Row("Decode, 5B", "s", seconds, peer_seconds, target=2.25)
    yield Row("Decode in INT8, 5B", "s", int8_seconds, peer_seconds)
    scores = score(decoder, corner, exact), psnr(peer_decode(peer, corner), exact)
    yield Row("PSNR against float32, 5B, 9 x 256 x 320", "dB", *scores, target=1, higher_is_better=True)
    yield int8_row("The same in INT8, 5B", score(rounded, corner, exact))


def measure(bench: Bench) -> Iterator[Row]:
    torch.manual_seed(0)
    yield from wan21(bench)
    yield from wan22()

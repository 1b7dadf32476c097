"""One pass over an activation for all that lies between two of the decoder's convolutions."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["frames", "pixels", "has_bias", "has_skip", "keep"])
def _activate(
    x_ptr, bias_ptr, skip_ptr, gamma_ptr, history_ptr, window_ptr, frames, pixels, has_bias, has_skip, keep,
    CHANNELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
):  # fmt: skip
    pixel = tl.program_id(0).to(tl.int64) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    channel = tl.broadcast_to(tl.arange(0, BLOCK_CHANNELS)[None, :], (BLOCK_PIXELS, BLOCK_CHANNELS))
    inside = (pixel < pixels) & (channel < CHANNELS)
    at, frame_size = pixel * CHANNELS + channel, pixels.to(tl.int64) * CHANNELS
    bias = tl.load(bias_ptr + channel, channel < CHANNELS * has_bias, 0.0)
    gamma = tl.load(gamma_ptr + channel, channel < CHANNELS, 0.0)

    # A program follows its pixels through time, so it can replace their history without a race.
    older, newer = tl.load(history_ptr + at, inside), tl.load(history_ptr + frame_size + at, inside)
    tl.store(window_ptr + at, older, inside)
    tl.store(window_ptr + frame_size + at, newer, inside)
    for frame in range(frames):
        here = frame * frame_size + at
        x = tl.load(x_ptr + here, inside, 0.0).to(tl.float32) + bias
        if has_skip:
            x += tl.load(skip_ptr + here, inside, 0.0).to(tl.float32)
        if keep:
            tl.store(x_ptr + here, x, inside)
        x *= tl.rsqrt(tl.maximum(tl.sum(x * x, 1), 1e-24) / CHANNELS)[:, None] * gamma
        older, newer = newer, (x * tl.sigmoid(x)).to(newer.dtype)
        tl.store(window_ptr + 2 * frame_size + here, newer, inside)
    tl.store(history_ptr + at, older, inside)
    tl.store(history_ptr + frame_size + at, newer, inside)


def activate(x: Tensor, bias: Tensor | None, skip: Tensor | None, gamma: Tensor, history: Tensor, keep: bool) -> Tensor:
    """`history` followed by `silu(norm(x + bias + skip))`.

    `history` becomes the last two frames of that, and with `keep`, `x` becomes the sum. All are contiguous.
    """
    frames, height, width, channels = x.shape
    window = torch.empty(frames + 2, height, width, channels, device=x.device, dtype=x.dtype)
    block_channels = triton.next_power_of_2(channels)
    block_pixels = max(2048 // block_channels, 1)
    _activate[(triton.cdiv(height * width, block_pixels),)](
        x, gamma if bias is None else bias, x if skip is None else skip, gamma, history, window,
        frames, height * width, int(bias is not None), int(skip is not None), int(keep),
        channels, block_channels, block_pixels, num_warps=4, enable_fp_fusion=True,
    )  # fmt: skip
    return window

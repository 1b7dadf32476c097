"""Rotary tables. A token's position is the middle of what it covers, in seconds and pixels.

Angles reach 15,000 radians, where float32 is coarse, so they are rounded at the same points as in training.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vcore_ltx2.spec import DiTConfig, StreamConfig


@dataclass(frozen=True)
class Ropes:
    """Angles within a turn, [tokens, heads, head_dim / 2]. Attention `across` the streams knows of time alone."""

    own: Tensor
    across: Tensor


def _table(shares: Tensor, stream: StreamConfig, theta: float) -> Tensor:
    """From [tokens, axes] in 0..1. The frequencies rise along all heads together, and the axes take turns."""
    count = stream.width // (2 * shares.shape[1])
    frequencies = (theta ** torch.linspace(0, 1, count, dtype=torch.float64) * torch.pi / 2).float()
    angles = ((2 * shares[:, None] - 1) * frequencies.to(shares.device)[:, None]).flatten(1)
    angles = F.pad(angles, (stream.width // 2 - angles.shape[1], 0)).unflatten(1, (stream.heads, -1))
    # Each head has its own, so reading cosines and sines would take longer than computing them.
    return torch.atan2(angles.sin(), angles.cos())


def _causal_edges(count: int, stride: int) -> Tensor:
    """Where each latent starts, and the last ends. A causal VAE's first latent covers one frame."""
    return (torch.arange(count + 1.0) * stride + 1 - stride).clamp_min(0)


def _across(config: DiTConfig, seconds: Tensor, device: torch.device) -> Tensor:
    longest = max(config.pos_embed_max_pos, config.audio_pos_embed_max_pos)
    return _table((seconds[:, None] / longest).to(device), config.audio, config.rope_theta)


def video_ropes(
    config: DiTConfig, grid: tuple[int, int, int], fps: float, keyframe: bool, device: torch.device
) -> Ropes:
    """With `keyframe`, the grid's last frame is a single picture at the start of the frame before it."""
    (frames, height, width), (stride, side, _) = grid, config.vae_scale_factors
    edges = _causal_edges(frames - keyframe, stride)
    starts, ends = edges[:-1], edges[1:]
    if keyframe:
        starts, ends = torch.cat([starts, starts[-1:]]), torch.cat([ends, starts[-1:] + 1])
    rows, columns = ((torch.arange(count) + 0.5) * side for count in (height, width))
    positions = torch.cartesian_prod((starts / fps + ends / fps) / 2, rows, columns)
    shares = positions / torch.tensor([config.pos_embed_max_pos, config.base_height, config.base_width])
    return Ropes(_table(shares.to(device), config.video, config.rope_theta), _across(config, positions[:, 0], device))


def audio_ropes(config: DiTConfig, length: int, device: torch.device) -> Ropes:
    edges = _causal_edges(length, config.audio_scale_factor) * config.audio_hop_length / config.audio_sampling_rate
    seconds = (edges[:-1] + edges[1:]) / 2
    shares = (seconds[:, None] / config.audio_pos_embed_max_pos).to(device)
    return Ropes(_table(shares, config.audio, config.rope_theta), _across(config, seconds, device))

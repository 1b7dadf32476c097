"""Sinusoidal embeddings of timesteps and of positions on the token grid."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["pair_order", "rope_table", "side_by_side", "timestep_features"]


def timestep_features(timesteps: Tensor, size: int) -> Tensor:
    """float32 [..., size]: cosines, then sines."""
    half = torch.arange(size // 2, dtype=torch.float32, device=timesteps.device)
    angles = timesteps[..., None].float() * torch.exp(-math.log(10000) * half / (size // 2))
    return torch.cat([angles.cos(), angles.sin()], -1)


@functools.lru_cache(maxsize=4)
def rope_table(
    grid: tuple[int, int, int], first_frame: int, pairs: tuple[int, int, int], base: float, device: torch.device
) -> Tensor:
    """Cosines and sines, [tokens, sum(pairs), 2] in raster order. `pairs` of channels go to time, height and width."""
    axes = []
    with torch.inference_mode(False):  # The cached table may serve a backward pass later.
        for axis, count in enumerate(pairs):
            positions = torch.arange(grid[axis], dtype=torch.float64) + (first_frame if axis == 0 else 0)
            angles = torch.outer(positions, base ** -(torch.arange(count, dtype=torch.float64) / count))
            table = torch.stack([angles.cos(), angles.sin()], -1).float().to(device, non_blocking=True)
            axes.append(table.view(*(size if i == axis else 1 for i, size in enumerate(grid)), count, 2))
        return torch.cat([table.expand(*grid, -1, 2) for table in axes], 3).flatten(0, 2)


def side_by_side(x: Tensor, halves: Sequence[int]) -> Tensor:
    """Interleaves the two halves of each run of channels, so that those which RoPE turns together are neighbours."""
    return torch.cat([torch.stack(run.chunk(2, -1), -1).flatten(-2) for run in x.split(list(halves), -1)], -1)


@functools.cache
def pair_order(halves: tuple[int, ...], device: torch.device) -> Tensor:
    """For kernels, int32: the channel that `side_by_side` brings to each place."""
    return side_by_side(torch.arange(sum(halves), dtype=torch.int32, device="cpu"), halves).to(device)

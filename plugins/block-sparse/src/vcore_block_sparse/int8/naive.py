"""The arithmetic of the Hopper kernel in plain PyTorch, on any device. It computes hidden logits too, so it is slow."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vcore_block_sparse.int8.granules import GRANULE, GROUP, STEP, TINY, hadamard, runs, sample_stride

_LOGITS_AT_ONCE = 1 << 24


def _rounded(x: Tensor, largest: Tensor) -> Tensor:
    scale = (largest / 127).clamp(min=TINY)
    return (x / scale).round() * scale


def _rotated(x: Tensor) -> Tensor:
    return x @ hadamard(x.shape[-1], x.device, torch.float32)


@dataclass
class Simulated:
    """Inputs of [batch, tokens, heads, head_dim], in tiles of `query_counts` and `key_counts` tokens."""

    q: Tensor
    k: Tensor
    v: Tensor
    query_counts: tuple[int, ...]
    key_counts: tuple[int, ...]

    def means(self) -> list[Tensor]:
        tiles = [x.split(self.key_counts, 1) for x in (self.q, self.k, self.v)]
        return [torch.stack([tile.float().mean(1) for tile in x], 1).to(self.q.dtype) for x in tiles]

    def attend(self, mask: Tensor | None = None, coarse: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        (batch, _, heads, dim), device, dtype = self.q.shape, self.q.device, self.q.dtype
        key_tile, first, count = runs(self.key_counts, GRANULE, device).long()[:, :, None].unbind(1)
        slots = torch.arange(GRANULE, device=device)
        filled = slots.minimum((count - 1) // GROUP * GROUP + slots % GROUP).minimum(count - 1)
        token, real = (first + filled).flatten(), (slots < count).flatten()

        q, k, v = (x.transpose(1, 2).float() for x in (self.q, self.k, self.v))
        q = _rotated(q)
        q = _rounded(q, q.abs().amax(-1, keepdim=True)) / (dim & -dim) / dim**0.5
        k = _rotated(k - k[:, :, :: sample_stride(k.shape[2])].mean(2, keepdim=True))
        k = k[:, :, token].unflatten(2, (-1, GROUP))
        k = _rounded(k, k.abs().amax((-1, -2), keepdim=True)).flatten(2, 3)
        low, high = v.aminmax(dim=2, keepdim=True)
        rounded = _rounded(v - (high + low) / 2, (high - low) / 2)
        v = (rounded + (v - rounded).mean(2, keepdim=True))[:, :, token]

        query_tile = runs(self.query_counts, 1, device)[:, 0].long()
        mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device) if mask is None else mask
        size, parts = max(_LOGITS_AT_ONCE // (batch * heads * len(token)), 1), []
        for queries, tile in zip(q.split(size, 2), query_tile.split(size), strict=True):
            seen = mask[:, :, tile][..., key_tile[:, 0]].expand(batch, heads, -1, -1)
            logits = (queries @ k.mT).unflatten(-1, (-1, GRANULE)).masked_fill(~seen[..., None], -torch.inf)
            step, best = (seen.cumsum(-1) - 1).clamp(min=0) // STEP, logits.amax(-1)
            top = best.scatter_reduce(-1, step, best, "amax", include_self=False).gather(-1, step)[..., None]
            levels = (255 * (logits - top).exp()).round() * (top - top.amax(-2, keepdim=True)).exp()
            weights = levels.masked_fill(~seen[..., None], 0).flatten(-2) * real
            parts.append(weights @ v / weights.sum(-1, keepdim=True).clamp(min=TINY))
        out = torch.cat(parts, 2).transpose(1, 2)
        if coarse is not None:
            out = out + coarse[:, query_tile].float() * (1 if gate is None else gate)
        return out.to(dtype).contiguous()

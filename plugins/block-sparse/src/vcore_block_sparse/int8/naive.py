"""The arithmetic of the Hopper kernel in plain PyTorch, on any device. It computes hidden logits too, so it is slow."""

from collections.abc import Sequence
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


def _slots(counts: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each granule's tile, and for each of their slots its token and whether that is no repeat."""
    tile, first, count = runs(counts, GRANULE, device).long()[:, :, None].unbind(1)
    slots = torch.arange(GRANULE, device=device)
    filled = slots.minimum((count - 1) // GROUP * GROUP + slots % GROUP).minimum(count - 1)
    return tile[:, 0], (first + filled).flatten(), (slots < count).flatten()


def _attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """The result and the log of each row's sum, from rounded inputs and each query's visible granules."""
    logits = (q @ k.mT).unflatten(-1, (-1, GRANULE)).masked_fill(~seen[..., None], -torch.inf)
    step, best = (seen.cumsum(-1) - 1).clamp(min=0) // STEP, logits.amax(-1)
    top = best.scatter_reduce(-1, step, best, "amax", include_self=False).gather(-1, step)[..., None]
    peak = top.amax(-2, keepdim=True)
    levels = (255 * (logits - top).exp()).round() * (top - peak).exp()
    weights = levels.masked_fill(~seen[..., None], 0).flatten(-2) * real
    total = weights.sum(-1, keepdim=True).clamp(min=TINY)
    return weights @ v / total, peak[..., 0] + total.log()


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

    def _queries(self, keys: int) -> tuple[Tensor, ...]:
        """[batch, heads, a few tokens, head_dim], with the softmax's scale."""
        (batch, _, heads, dim), q = self.q.shape, _rotated(self.q.transpose(1, 2).float())
        q = _rounded(q, q.abs().amax(-1, keepdim=True)) / (dim & -dim) / dim**0.5
        return q.split(max(_LOGITS_AT_ONCE // (batch * heads * keys), 1), 2)

    def _keys_values(self, token: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[batch, heads, slots, head_dim], and the rotated mean that the keys have lost."""
        k, v = (x.transpose(1, 2).float() for x in (self.k, self.v))
        mean = k[:, :, :: sample_stride(k.shape[2])].mean(2, keepdim=True)
        k = _rotated(k - mean)[:, :, token].unflatten(2, (-1, GROUP))
        k = _rounded(k, k.abs().amax((-1, -2), keepdim=True)).flatten(2, 3)
        low, high = v.aminmax(dim=2, keepdim=True)
        rounded = _rounded(v - (high + low) / 2, (high - low) / 2)
        return k, (rounded + (v - rounded).mean(2, keepdim=True))[:, :, token], _rotated(mean)

    def attend(self, mask: Tensor | None = None, coarse: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        key_tile, token, real = _slots(self.key_counts, device := self.q.device)
        (k, v, _), few = self._keys_values(token), self._queries(len(token))
        query_tile, parts = runs(self.query_counts, 1, device)[:, 0].long(), []
        mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device) if mask is None else mask
        for q, tile in zip(few, query_tile.split(few[0].shape[2]), strict=True):
            parts.append(_attend(q, k, v, mask[:, :, tile][..., key_tile].expand(*q.shape[:2], -1, -1), real)[0])
        out = torch.cat(parts, 2).transpose(1, 2)
        if coarse is not None:
            out = out + coarse[:, query_tile].float() * (1 if gate is None else gate)
        return out.to(self.q.dtype).contiguous()

    def by_frame(self) -> list[Tensor]:
        """Rounded keys and values, in the inputs' precision, and the mean key. A frame is a tile of the keys."""
        (k, v, mean), frames = self._keys_values(_slots(self.key_counts, self.q.device)[1]), len(self.key_counts)
        return [*(x.unflatten(2, (frames, -1)).to(self.q.dtype) for x in (k, v)), mean.expand(-1, -1, frames, -1)]

    def attend_to_cache(self, cache: Sequence[Tensor], seen: Sequence[range]) -> Tensor:
        def in_part(q: Tensor, part: range) -> tuple[Tensor, Tensor]:
            k, v = (x[:, :, part.start : part.stop].flatten(2, 3).float() for x in cache[:2])
            tile, _, real = _slots(self.key_counts[:1] * len(part), q.device)
            out, log = _attend(q, k, v, real.new_ones(*q.shape[:3], len(tile)), real)
            return out, log + q @ cache[2][:, :, part.start, :, None]

        results = []
        for q in self._queries(max(map(len, seen)) * cache[0].shape[3]):
            outs, logs = map(torch.stack, zip(*(in_part(q, part) for part in seen), strict=True))
            results.append((outs * logs.softmax(0)).sum(0))
        return torch.cat(results, 2).transpose(1, 2).to(self.q.dtype).contiguous()

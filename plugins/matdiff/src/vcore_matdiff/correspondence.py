"""Correspondence-aware attention: a token attends to those that show the same surface point in the other images."""

import itertools

import torch
from torch import Tensor, nn

from vcore_matdiff.spec import HEAD_DIM, Additions


def key_lists(matches: Tensor, own: Additions) -> Tensor:
    """From [batch, views, rows, columns, views] of `token_matches` to [tokens, keys], padded with -1.

    Tokens are numbered by sample, branch, view, row and column. Exact matches come first, then ever further ones.
    """
    (batch, views, rows, columns, _), device = matches.shape, matches.device
    reach, images = range(-own.dilation, own.dilation + 1), own.branches * views
    steps = sorted(itertools.product(reach, reach), key=lambda step: step[0] ** 2 + step[1] ** 2)
    down, right = torch.tensor(steps, device=device).T[..., None]
    # From here on [batch, image, token, step, other image].
    matches = matches.long().flatten(2, 3).repeat(1, own.branches, 1, own.branches)[:, :, :, None]
    row, column, image = matches // columns + down, matches % columns + right, torch.arange(images, device=device)
    valid = (matches >= 0) & (row >= 0) & (row < rows) & (column >= 0) & (column < columns)
    valid &= image.view(-1, 1, 1, 1) != image
    first = images * torch.arange(batch, device=device).view(-1, 1, 1, 1, 1) + image
    keys = torch.where(valid, (first * rows + row) * columns + column, -1).flatten(3).flatten(0, 2)
    order = (keys < 0).byte().argsort(dim=1, stable=True)
    return keys.gather(1, order[:, : max(min(own.max_matches, (images - 1) * len(steps)), 1)])


class _Projection(nn.Module):
    """Not an `nn.Linear`, so that quantisers and the trainer's LoRA leave it in float32."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))

    def forward(self, x: Tensor) -> Tensor:
        return x.float() @ self.weight.float().T


class CorrespondenceAttention(nn.Module):
    def __init__(self, width: int, rank: int) -> None:
        super().__init__()
        self.to_qkv, self.to_out = _Projection(width, 3 * rank), _Projection(rank, width)

    def forward(self, x: Tensor, keys: Tensor) -> Tensor:
        """Of [images, tokens, width] and `key_lists`. A token with an empty list gets zeros."""
        q, k, v = self.to_qkv(x.flatten(0, 1)).unflatten(1, (3, -1, HEAD_DIM)).unbind(1)
        absent = (keys < 0)[..., None]
        # Padding reads the token itself. If it all read one token, that one's gradients would be summed in turn.
        listed = torch.where(keys < 0, torch.arange(len(keys), device=keys.device)[:, None], keys).flatten()
        k, v = (own.index_select(0, listed).unflatten(0, keys.shape) for own in (k, v))
        scores = (q[:, None] * k).sum(-1) * HEAD_DIM**-0.5
        weights = scores.masked_fill(absent, torch.finfo(scores.dtype).min).softmax(1).masked_fill(absent, 0)
        return self.to_out((weights[..., None] * v).sum(1).flatten(1)).view(x.shape).to(x.dtype)

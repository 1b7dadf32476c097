"""Ulysses (arXiv 2309.14509): outside attention a rank has some tokens and all heads, and inside it the reverse.

Shares may be uneven or empty, so nothing is padded. Text tokens follow the video tokens on every rank.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vcore.parallel.groups import Group, shares


def own_span(total: int, group: Group) -> tuple[int, int]:
    """The start and length of this rank's share."""
    sizes = shares(total, group.size)
    return sum(sizes[: group.rank]), sizes[group.rank]


def all_tokens(x: Tensor, video_tokens: int, group: Group) -> Tensor:
    """[batch, own tokens and text, ...] to [batch, all tokens and text, ...]."""
    sizes = shares(video_tokens, group.size)
    return torch.cat([group.join(x[:, : sizes[group.rank]], sizes, 1), x[:, sizes[group.rank] :]], 1)


def by_heads(
    attend: Callable[[Sequence[Tensor], int], Tensor], inputs: Sequence[Tensor], video_tokens: int, group: Group
) -> Tensor:
    """`attend(inputs, first_head)` on all tokens of this rank's heads, with one exchange before and one after.

    The inputs and the result are [batch, own tokens and text, heads, head_dim].
    """
    (batch, length, heads, width), count = inputs[0].shape, len(inputs)
    token_shares, head_shares = shares(video_tokens, group.size), shares(heads, group.size)
    (first_head, own_heads), own_tokens = own_span(heads, group), token_shares[group.rank]
    text, unit = length - own_tokens, batch * width

    # Tokens lead, so that what arrives from the ranks lies in order as it is.
    stacked = torch.stack([x.transpose(0, 1) for x in inputs], 2)
    flat = torch.cat([run.flatten() for run in stacked[:own_tokens].split(head_shares, 3)])
    sent = [count * unit * own_tokens * share for share in head_shares]
    whole = group.exchange(flat, sent, [count * unit * share * own_heads for share in token_shares])
    whole = whole.view(video_tokens, batch, count, own_heads, width)
    if text:
        whole = torch.cat([whole, stacked[own_tokens:].narrow(3, first_head, own_heads)])
    del stacked, flat

    # A rank without heads must still take part in the exchanges, and in those of the backward pass.
    read = attend(whole.transpose(0, 1).unbind(2), first_head).transpose(0, 1) if own_heads else whole.sum(2)
    if text:
        runs = read[:video_tokens].split(token_shares)
        read = torch.cat(list(itertools.chain.from_iterable((run, read[video_tokens:]) for run in runs)))
    received = [unit * length * share for share in head_shares]
    flat = group.exchange(read.flatten(), [unit * (share + text) * own_heads for share in token_shares], received)
    runs = [run.view(length, batch, share, width) for run, share in zip(flat.split(received), head_shares, strict=True)]
    return torch.cat([run.transpose(0, 1) for run in runs], 2)

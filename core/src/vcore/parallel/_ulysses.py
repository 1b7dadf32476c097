"""Ulysses (arXiv 2309.14509): outside attention a rank has some tokens and all heads, and inside it the reverse.

Shares may be uneven or empty, so nothing is padded. Text tokens follow the video tokens on every rank.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from vcore.parallel.groups import Group, shares

# A round's attention has at least this many tokens times heads, so that it still fills a large GPU several times.
LEAST_WORK, MOST_ROUNDS = 1 << 16, 4


def own_span(total: int, group: Group) -> tuple[int, int]:
    """The start and length of this rank's share."""
    sizes = shares(total, group.size)
    return sum(sizes[: group.rank]), sizes[group.rank]


@dataclass(frozen=True)
class Tokens:
    """How many tokens of the `video` and of the `text` each rank has alone, and how many are `common` to all."""

    group: Group
    video: list[int]
    text: list[int]
    common: int

    @classmethod
    def of(cls, length: int, video: int, shared_text: int, group: Group) -> Self:
        """`length` counts all of this rank's."""
        videos, texts = shares(video, group.size), shares(shared_text, group.size)
        return cls(group, videos, texts, length - videos[group.rank] - texts[group.rank])

    @property
    def shares(self) -> list[int]:
        return [video + text for video, text in zip(self.video, self.text, strict=True)]

    def in_order(self, arrived: Tensor, common: Tensor) -> Tensor:
        """From the ranks' shares end to end, the whole sequence. Tokens are the first dimension."""
        if not self.common and not any(self.text):
            return arrived
        runs = arrived.split([*itertools.chain(*zip(self.video, self.text, strict=True))])
        return torch.cat([*runs[::2], *runs[1::2], common])

    def by_rank(self, whole: Tensor) -> Tensor:
        """From the whole sequence, each rank's tokens end to end."""
        if not self.common and not any(self.text):
            return whole
        *runs, common = whole.split([*self.video, *self.text, self.common])
        return torch.cat([x for rank in range(self.group.size) for x in (*runs[rank :: self.group.size], common)])


def all_tokens(x: Tensor, tokens: Tokens) -> Tensor:
    """[batch, own tokens, ...] to [batch, all tokens, ...]."""
    own, common = x.transpose(0, 1).split([x.shape[1] - tokens.common, tokens.common])
    return tokens.in_order(tokens.group.join(own, tokens.shares), common).transpose(0, 1)


def _send(x: Tensor, heads: Sequence[range], lengths: Sequence[int], group: Group) -> Callable[[], Tensor]:
    """Start to trade [own tokens, inputs, batch, all heads, head_dim] for all ranks' tokens of one's own `heads`."""
    shape = *x.shape[1:3], len(heads[group.rank]), x.shape[4]
    runs = [x.narrow(3, own.start, len(own)).flatten() for own in heads]
    received = [length * torch.Size(shape).numel() for length in lengths]
    wait = group.start_exchange(torch.cat(runs), list(map(len, runs)), received)
    return lambda: wait().view(sum(lengths), *shape)


def _in_8_bits(x: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes, and each channel's least value and step. Keys have large offsets, which such a range leaves out."""
    least, most = (end.float() for end in x.aminmax(dim=0, keepdim=True))
    step = ((most - least) / 255).clamp_min(1e-30)
    return torch.addcmul(0.5 - least / step, x, 1 / step).clamp_(0, 255).to(torch.uint8), torch.cat([least, step])


def _widened(codes: Tensor, ranges: Tensor, lengths: Sequence[int], dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(codes, dtype=dtype)
    for own, (least, step), target in zip(codes.split(lengths), ranges.split(2), out.split(lengths), strict=True):
        torch.addcmul(least, own, step, out=target)
    return out


def by_heads(
    attend: Callable[[Sequence[Tensor], int], Tensor],
    inputs: Sequence[Tensor],
    tokens: Tokens,
    in_rounds: bool = False,
    in_8_bits: bool = False,
) -> Tensor:
    """`attend(inputs, first_head)` on all tokens of this rank's heads, with an exchange before and one after.

    The inputs and the result are [batch, own tokens, heads, head_dim]. `in_rounds`, `attend` takes a few heads at a
    time, while those before and after them travel. The first three inputs may travel `in_8_bits`.
    """
    (batch, length, heads, width), group, lengths = inputs[0].shape, tokens.group, tokens.shares
    head_shares = shares(heads, group.size)
    rounds = max(min(sum(lengths) * head_shares[0] // LEAST_WORK, head_shares[0], MOST_ROUNDS), 1) if in_rounds else 1
    edges = itertools.accumulate((count for share in head_shares for count in shares(share, rounds)), initial=0)
    spans = list(itertools.starmap(range, itertools.pairwise(edges)))
    turns = [spans[turn::rounds] for turn in range(rounds)]

    # Tokens lead, so that what arrives from the ranks lies in order as it is.
    stacked, common = torch.stack([x.transpose(0, 1) for x in inputs], 1).split([lengths[group.rank], tokens.common])
    parts = [(stacked, lengths)]
    if in_8_bits:
        codes, ranges = _in_8_bits(stacked[:, :3])
        parts = [(codes, lengths), (ranges, [2] * group.size), *([(stacked[:, 3:], lengths)] * (len(inputs) > 3))]
        del codes
    arriving = [[_send(x, turn, sizes, group) for x, sizes in parts] for turn in turns]
    common = common.clone()
    del stacked, parts

    def finish(turn: Sequence[range]) -> Callable[[], Tensor]:
        arrived, own = [wait() for wait in arriving.pop(0)], turn[group.rank]
        if in_8_bits:
            arrived[:2] = [_widened(arrived[0], arrived[1], lengths, common.dtype)]
        whole = arrived[0] if len(arrived) == 1 else torch.cat(arrived, 1)
        whole = tokens.in_order(whole, common.narrow(3, own.start, len(own)))
        del arrived
        # A rank without heads must still take part in the exchanges, and in those of the backward pass.
        read = attend(whole.transpose(0, 2).unbind(1), own.start).transpose(0, 1) if own else whole.sum(1)
        sent = [batch * width * (share + tokens.common) * len(own) for share in lengths]
        return group.start_exchange(tokens.by_rank(read).flatten(), sent, received(turn))

    def received(turn: Sequence[range]) -> list[int]:
        return [batch * width * length * len(span) for span in turn]

    leaving = [finish(turn) for turn in turns]
    runs = [wait().split(received(turn)) for turn, wait in zip(turns, leaving, strict=True)]
    by_head = zip(itertools.chain(*zip(*runs, strict=True)), spans, strict=True)
    return torch.cat([x.view(length, batch, len(span), width).transpose(0, 1) for x, span in by_head], 2)

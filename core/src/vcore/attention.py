"""The attention-backend interface, and the handle through which a DiT uses whichever backend is chosen."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from vcore._engine.registry import make
from vcore.errors import VcoreError
from vcore.latents import Latents
from vcore.layers import HeadNorm, PerHeadNorm
from vcore.options import Configurable
from vcore.parallel import _ulysses
from vcore.parallel.groups import ALONE, Group, shares

__all__ = [
    "Attention",
    "AttentionBackend",
    "Blocks",
    "CachedPass",
    "Call",
    "Case",
    "Geometry",
    "KVCache",
    "Plan",
    "QKNorm",
    "SelfAttention",
    "make_backend",
    "run_blocks",
]


@dataclass(frozen=True)
class Geometry:
    """The self-attention that a DiT does.

    `grid` counts video tokens in time, height and width. `first_frame` is the grid's offset in a longer clip.
    `text_length` real text tokens follow the video tokens in models that attend to both at once. In a packed
    sequence they are of several kinds, such as sound and text, and `segments` counts those of each.
    """

    grid: tuple[int, int, int]
    layers: int
    heads: int
    head_dim: int
    first_frame: int = 0
    text_length: int = 0
    segments: tuple[int, ...] = ()


@dataclass(frozen=True)
class Case:
    """Everything that decides whether, and with which kernel, a backend can run.

    `steps` counts the sampler's. In training it is 1, and every call is at step 0.
    """

    geometry: Geometry
    device: torch.device
    dtype: torch.dtype
    steps: int = 1
    needs_grad: bool = False


@dataclass(frozen=True)
class Plan:
    """What a backend works out once for a case. Backends subclass it to keep their tables.

    `order[i]` is the raster index of the video token at position `i`; None keeps raster order.
    """

    case: Case
    order: Tensor | None

    @cached_property
    def inverse(self) -> Tensor | None:
        return None if self.order is None else self.order.argsort()


@dataclass(frozen=True)
class Call:
    """What comes with q, k and v.

    `hidden` is the input of their projections, [batch, tokens, width]. `weights` is the module that the backend made
    for this layer. `head_offset` is the model's number for the first head given. `state` lasts for one request, CFG
    branch and expert. `negative` tells the negative prompt's branch from the prompt's. `per_token` is the
    backend's own `per_token`, for the same tokens and heads as the queries. `sigma` is the noise level, or None in
    training. `expert` counts a model's DiTs from 0.
    """

    plan: Plan
    step: int
    layer: int
    hidden: Tensor | None
    weights: nn.Module | None
    head_offset: int
    state: dict[Any, Any]
    negative: bool = False
    per_token: Tensor | None = None
    sigma: float | None = None
    expert: int = 0


@dataclass(frozen=True, eq=False)  # torch 2.11 hashes a callable as it compiles, before its fields are set.
class QKNorm:
    """The norms and the rotary embedding that queries and keys have yet to go through.

    Under a `PerHeadNorm`, tokens past the end of `rope` are not turned, and may have norms of their own.
    """

    q: HeadNorm | PerHeadNorm
    k: HeadNorm | PerHeadNorm
    rope: Tensor
    text_q: PerHeadNorm | None = None
    text_k: PerHeadNorm | None = None

    def __call__(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self._normed(q, self.q, self.text_q), self.keys(k)

    def keys(self, k: Tensor) -> Tensor:
        return self._normed(k, self.k, self.text_k)

    def _normed(self, x: Tensor, layer: HeadNorm | PerHeadNorm, for_text: PerHeadNorm | None) -> Tensor:
        out = layer(x.flatten(2) if isinstance(layer, HeadNorm) else x, self.rope)
        if for_text is not None and (turned := self.rope.shape[0]) < x.shape[1]:
            out[:, turned:] = for_text(x[:, turned:])
        return out


class KVCache(Protocol):
    """One layer's keys and values in a backend's own format, with a slot for each frame."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, norm: QKNorm | None, slots: Sequence[int], seen: Sequence[range]
    ) -> Tensor:
        """Write the frames of k and v over `slots`, and attend to the slots `seen`. All are as for a backend.

        The slots of each range were last written by one call. It keeps no record of that, so a pass may be replayed.
        """


class AttentionBackend(Configurable, ABC):
    """A way to compute self-attention. It keeps nothing about a request on itself.

    Videos and training's exports record its options with their defaults filled in, and these must parse again.
    """

    without_weights: str | None = None
    """If set, a checkpoint may lack all `layer_weights`: the user gets this warning, and `call.weights` is None."""
    replaces: str | None = None
    """The backend that `fast=True` may swap for this one, unless the user named it."""
    reads_hidden = True
    """Whether `attend` reads `call.hidden`. Where ranks share the tokens, that costs an exchange of its own."""
    steady = False
    """Whether it launches the same kernels at each step, so that a pass may be replayed. It is not inherited."""
    in_rounds = False
    """Whether a layer's heads may come in several calls, so that others travel meanwhile. It is not inherited."""

    @property
    def in_8_bits(self) -> bool:
        """Whether it rounds q, k and v to 8 bits, so that ranks may as well send them so."""
        return False

    def unsupported(self, case: Case) -> str | None:
        """Why this case cannot run, or None if it can."""
        return None

    @abstractmethod
    def kernel(self, case: Case) -> str:
        """The name of the kernel that will run, for the log."""

    def plan(self, case: Case) -> Plan:
        return Plan(case, None)

    def layer_weights(self, heads: int, head_dim: int) -> nn.Module | None:
        """The weights that the backend needs in each layer. They load from the checkpoint with the DiT's."""
        return None

    def warm_up(self, heads: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        """Compile kernels by running them on a small input. On a GPU this is called while the weights load."""

    def per_token(self, hidden: Tensor, weights: nn.Module) -> Tensor | None:
        """Something of [batch, tokens, heads * head_dim], such as a gate, that is to travel with q, k and v."""
        return None

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        """All of [batch, tokens, heads, head_dim], with video tokens in the plan's order and then any text.

        The text has no padding. On many GPUs there are fewer heads than the geometry's, from `call.head_offset` on.
        The inputs may be slices of one tensor, and must not be changed.
        """

    def norm_and_attend(self, q: Tensor, k: Tensor, v: Tensor, norm: QKNorm, call: Call) -> Tensor:
        """Called instead of `attend` where a backend could apply the norm in its own kernel. It is not inherited."""
        return self.attend(*norm(q, k), v, call)

    def kv_cache(self, frames: int) -> KVCache | None:
        """For attention block by block, if the backend would rather not be given all the keys and values each time."""
        return None


def make_backend(name: str, options: Mapping[str, Any] | None = None) -> AttentionBackend:
    """An installed backend, for another to build on."""
    return make("attention backend", name, options)


Hidden = TypeVar("Hidden", Tensor, Latents)
Blocks = Sequence[Callable[[Any], Any]]
CachedPass = Callable[[Blocks, Any, Mapping[str, Tensor], int], Any]
"""Stands in for a DiT's blocks, given the arguments of `Attention.through` and the step."""


def run_blocks(blocks: Blocks, x: Hidden) -> Hidden:
    for block in blocks:
        x = block(x)
    return x


@dataclass
class Attention:
    """A backend and its plan, bound to one request, branch and expert. The denoiser sets `step` and `sigma`."""

    backend: AttentionBackend
    plan: Plan
    step: int = 0
    state: dict[Any, Any] = field(default_factory=dict)
    cache: CachedPass | None = None
    negative: bool = False
    ranks: Group = ALONE
    """Those that share the video tokens."""
    sigma: float | None = None
    expert: int = 0
    skipped_layers: Collection[int] = ()
    mix: Callable[[Tensor, Tensor], Tensor] | None = None
    """If set, cross-attention reads the negative prompt too, and gives this of the prompt's result and that one's."""

    @property
    def _video_tokens(self) -> int:
        return math.prod(self.plan.case.geometry.grid)

    @property
    def steady(self) -> bool:
        """Whether a recording of one step's pass serves for the others."""
        return vars(type(self.backend)).get("steady", False) and self.mix is None and self.cache is None

    def enter(self, x: Tensor, dim: int = 1) -> Tensor:
        """From a per-token input in raster order, this rank's tokens in the order that the blocks work in."""
        span = _ulysses.own_span(x.shape[dim], self.ranks)
        return (
            x.narrow(dim, *span) if self.plan.order is None else x.index_select(dim, self.plan.order.narrow(0, *span))
        )

    def enter_text(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's share of the tokens after the video, for a DiT whose `SelfAttention` has `shares_text`."""
        return x.narrow(dim, *_ulysses.own_span(x.shape[dim], self.ranks))

    def leave_text(self, x: Tensor, dim: int = 1) -> Tensor:
        """Undo `enter_text`."""
        return self.ranks.join(x, shares(self.plan.case.geometry.text_length, self.ranks.size), dim)

    def through(self, blocks: Blocks | Callable[[Hidden], Hidden], x: Hidden, signals: Mapping[str, Tensor]) -> Hidden:
        """`x` after each of `blocks` in turn, less what guidance skips or a step cache knows from the `signals`.

        One function may stand for all the blocks, but then none can be skipped or cached alone.
        """
        blocks = blocks if isinstance(blocks, Sequence) else [blocks]
        if self.skipped_layers and len(blocks) != self.plan.case.geometry.layers:
            raise VcoreError("this model's layers cannot be skipped, since its DiT does not list them to `through`")
        blocks = [block for layer, block in enumerate(blocks) if layer not in self.skipped_layers]
        return run_blocks(blocks, x) if self.cache is None else self.cache(blocks, x, signals, self.step)

    def leave(self, x: Tensor, dim: int = 1) -> Tensor:
        """Undo `enter`."""
        x = self.ranks.join(x, shares(self._video_tokens, self.ranks.size), dim)
        return x if self.plan.inverse is None else x.index_select(dim, self.plan.inverse)


class SelfAttention(nn.Module):
    """The place in a block where the backend runs, and where its weights for that layer live.

    Ranks that share the video's tokens each have all the others, unless it `shares_text`.
    """

    def __init__(self, layer: int, heads: int, head_dim: int, shares_text: bool = False) -> None:
        super().__init__()
        self.layer, self.heads, self.head_dim, self.shares_text = layer, heads, head_dim, shares_text
        self.weights: nn.Module | None = None
        self.own_heads, self.first_head = heads, 0
        """Under tensor parallelism, those that it is given."""

    def _defers(self, norm: QKNorm, attention: Attention) -> bool:
        """A norm needs its tokens' angles, and perhaps all heads, so it comes before ranks share those out."""
        whole = attention.ranks.size == 1 and (self.own_heads == self.heads or isinstance(norm.q, PerHeadNorm))
        return whole and norm.q.on_kernel and "norm_and_attend" in vars(type(attention.backend))

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None, attention: Attention, norm: QKNorm | None = None
    ) -> Tensor:
        backend, ranks, weights = attention.backend, attention.ranks, self.weights
        if norm and not self._defers(norm, attention):
            (q, k), norm = norm(q, k), None
        extra = None if weights is None or hidden is None else backend.per_token(hidden, weights)
        if extra is not None and extra.numel() > q.numel():  # The backend's weights have no plan, and stay whole.
            extra = extra.view(*q.shape[:2], self.heads, -1).narrow(2, self.first_head, self.own_heads)
        inputs = [q, k, v] if extra is None else [q, k, v, extra.to(q.dtype).view_as(q)]
        if ranks.size > 1:
            text = attention.plan.case.geometry.text_length if self.shares_text else 0
            tokens = _ulysses.Tokens.of(q.shape[1], attention._video_tokens, text, ranks)
            hidden = _ulysses.all_tokens(hidden, tokens) if backend.reads_hidden and hidden is not None else None

        def attend(inputs: Sequence[Tensor], first_head: int) -> Tensor:
            where = attention.plan, attention.step, self.layer
            branch = attention.state, attention.negative, inputs[3] if extra is not None else None
            call = Call(
                *where, hidden, weights, self.first_head + first_head, *branch, attention.sigma, attention.expert
            )
            q, k, v = inputs[:3]
            return backend.norm_and_attend(q, k, v, norm, call) if norm else backend.attend(q, k, v, call)

        if ranks.size == 1:
            return attend(inputs, 0)
        in_rounds = vars(type(backend)).get("in_rounds", False) and not torch.is_grad_enabled()
        read = _ulysses.by_heads(attend, inputs, tokens, in_rounds, backend.in_8_bits)
        # Ranks without heads, too, must reach the exchange of the gathered input's gradient.
        return read + hidden[:0].sum() if hidden is not None and hidden.requires_grad else read

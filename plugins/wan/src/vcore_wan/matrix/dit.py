"""Wan's transformer with action modules (arXiv 2508.13009)."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.attention import Attention, Geometry
from vcore.embeddings import rope_table
from vcore.layers import FeedForward, Fusable
from vcore.parallel.tensor import Colwise, Features, Heads, Rowwise, TensorPlan, feed_forward
from vcore_wan.causal.attention import Causal
from vcore_wan.dit import Block, Context, ImageEmbedding, WanDiT
from vcore_wan.matrix.spec import MOUSE, ActionConfig
from vcore_wan.spec import DiTConfig

_EPS = 1e-6


@dataclass(kw_only=True)
class Played(Context):
    """`actions` is [batch, frames, rows, columns]: the rows that each latent frame reads, with the mouse last.

    `turns` holds the cosines and sines of the frames' numbers, [frames, pairs, 2].
    """

    actions: Tensor
    turns: Tensor


class AlongTime(Fusable):
    """Attention of each place to itself in other frames, on [batch, frames, places, heads, head_dim].

    Keys and values with one place serve all.
    """

    def __init__(self, name: tuple[str, int]) -> None:
        super().__init__()
        self.name = name

    def _norm(self, x: Tensor, turns: Tensor) -> Tensor:
        if self.on_kernel:
            from vcore_wan.matrix import _triton

            return _triton.norm(x, turns, _EPS)
        y, turned = F.rms_norm(x.float(), x.shape[-1:], eps=_EPS), 2 * turns.shape[1]
        (a, b), (cos, sin) = y[..., :turned].unflatten(-1, (-1, 2)).unbind(-1), turns[:, None, None].unbind(-1)
        pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], -1)
        return torch.cat([pairs.flatten(-2), y[..., turned:]], -1).to(x.dtype)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.on_kernel:
            from vcore_wan.matrix import _triton

            return _triton.attend(q, k, v)
        batch, frames, places = q.shape[:3]
        if k.shape[2] == 1:
            q, k, v = (x.flatten(1, 2).transpose(1, 2) for x in (q, k, v))
            return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).unflatten(1, (frames, places))
        q, k, v = (x.movedim(1, 3).flatten(0, 1) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v).unflatten(0, (batch, places)).movedim(3, 1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, turns: Tensor, attention: Attention) -> Tensor:
        """The heads' results, side by side. A frame sees those that it sees in self-attention."""
        q, k, first = self._norm(q, turns), self._norm(k, turns), attention.plan.case.geometry.first_frame
        if isinstance(backend := attention.backend, Causal):
            return backend.by_block(self._attend, q, k, v, self.name, attention.state, first).flatten(3)
        return self._attend(q, k, v).flatten(3)


class Mouse(nn.Module):
    def __init__(self, config: ActionConfig, width: int, layer: int) -> None:
        super().__init__()
        self.heads, hidden = config.heads_num, config.mouse_hidden_dim
        self.mlp, self.norm = FeedForward(width + config.rows * MOUSE, hidden, hidden), nn.LayerNorm(hidden)
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden, config.qkv_bias), nn.Linear(hidden, width, config.qkv_bias)
        self.attend = AlongTime(("mouse", layer))

    def tensor_plan(self) -> TensorPlan:
        heads = Features(self.out.in_features, self.heads)
        attention = {"": Heads(heads), "qkv": Colwise(heads, heads, heads), "out": Rowwise(heads)}
        return attention | feed_forward(self, "mlp.up", "mlp.down")

    def forward(self, x: Tensor, played: Played, attention: Attention) -> Tensor:
        moves = played.actions[..., -MOUSE:].flatten(2)[:, :, None].expand(*x.shape[:3], -1)
        qkv = self.qkv(self.norm(self.mlp(torch.cat([x, moves], -1)))).unflatten(-1, (3, self.heads, -1))
        return self.out(self.attend(*qkv.unbind(3), played.turns, attention))


class Keyboard(nn.Module):
    def __init__(self, config: ActionConfig, width: int, layer: int) -> None:
        super().__init__()
        self.heads, self.keys, size = config.heads_num, config.keyboard_dim_in, config.hidden_size
        hidden, bias = config.keyboard_hidden_dim, config.qkv_bias
        self.embed = nn.Sequential(nn.Linear(self.keys, size), nn.SiLU(), nn.Linear(size, size))
        self.q, self.kv = nn.Linear(width, hidden, bias), nn.Linear(config.rows * size, 2 * hidden, bias)
        self.attend, self.out = AlongTime(("keyboard", layer)), nn.Linear(hidden, width, bias)

    def tensor_plan(self) -> TensorPlan:
        heads = Features(self.out.in_features, self.heads)
        return {"": Heads(heads), "q": Colwise(heads), "kv": Colwise(heads, heads), "out": Rowwise(heads)}

    def forward(self, x: Tensor, played: Played, attention: Attention) -> Tensor:
        kv = self.kv(self.embed(played.actions[..., : self.keys]).flatten(2)[:, :, None])
        q, (k, v) = self.q(x).unflatten(-1, (self.heads, -1)), kv.unflatten(-1, (2, self.heads, -1)).unbind(3)
        return self.out(self.attend(q, k, v, played.turns, attention))


class ActionBlock(Block):
    def __init__(self, config: DiTConfig, actions: ActionConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.mouse = Mouse(actions, config.width, layer) if actions.enable_mouse else None
        self.keyboard = Keyboard(actions, config.width, layer)

    def act(self, x: Tensor, played: Played, attention: Attention) -> tuple[Tensor, Tensor]:
        """The tokens after the mouse, and what the keyboard adds to them."""

        def update(module: nn.Module, x: Tensor) -> Tensor:
            by_frame = attention.leave(x.to(played.actions.dtype)).unflatten(1, (played.actions.shape[1], -1))
            return attention.enter(module(by_frame, played, attention).flatten(1, 2))

        if self.mouse is not None:
            x = self.add_norm(x, update(self.mouse, x), dtype=played.actions.dtype)[0]
        return x, update(self.keyboard, x)

    def forward(
        self, x: Tensor, time: Tensor, rows: Tensor | None, rope: Tensor, context: Any, attention: Attention
    ) -> Tensor:
        add_norm = functools.partial(self.add_norm, rows=rows, dtype=context.text.dtype)
        shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (self.modulation + time).unbind(2)
        affine = self.cross_norm.weight.view(1, 1, -1), self.cross_norm.bias.view(1, 1, -1)
        x, h = add_norm(x, None, None, 1 + scale, shift)
        x, h = add_norm(x, self.self_attention(h, rope, attention), gate, *affine)
        x = add_norm(x, self.cross_attention(h, context, attention))[0]
        x, h = add_norm(*self.act(x, context, attention), None, 1 + ffn_scale, ffn_shift)
        return add_norm(x, self.ffn(h), ffn_gate)[0]


class GameDiT(WanDiT):
    """Cross-attention reads the picture where Wan's reads the text."""

    def __init__(self, config: DiTConfig, actions: ActionConfig) -> None:
        assert config.image_dim
        super().__init__(plain := config.model_copy(update={"image_dim": None}))
        del self.text
        self.actions, self.image = actions, ImageEmbedding(config.image_dim, config.width)
        for layer in actions.blocks:
            self.blocks[layer] = ActionBlock(plain, actions, layer)

    def context(self, image: Tensor) -> Context:  # type: ignore[override]
        """From CLIP's [batch, tokens, image_dim]."""
        assert self.image is not None
        return Context(self.image(image.to(self.patch.weight.dtype)), 1, None)

    def rope(self, geometry: Geometry, device: torch.device) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """Self-attention's table, and `Played.turns`."""
        frames, pairs = (geometry.grid[0], 1, 1), (self.actions.turned // 2, 0, 0)
        turns = rope_table(frames, geometry.first_frame, pairs, self.actions.rope_theta, device)
        return super().rope(geometry, device), turns

    def forward(  # type: ignore[override]
        self,
        latents: Tensor,
        timesteps: Tensor,
        context: Context,
        attention: Attention,
        rope: tuple[Tensor, Tensor] | None,
        actions: Tensor,
    ) -> Tensor:
        """As Wan's, on the latents with their mask and the picture's. `actions` are as in `Played`."""
        table, turns = rope or self.rope(attention.plan.case.geometry, latents.device)
        own = {field.name: getattr(context, field.name) for field in dataclasses.fields(context)}
        played = Played(**own, actions=actions.to(context.text.dtype), turns=turns)
        return super().forward(latents, timesteps, played, attention, table)

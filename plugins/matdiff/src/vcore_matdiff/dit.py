"""diffusers' SD3 transformer, with conditions, correspondence attention, and vcore's attention in its blocks."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.transformers.transformer_sd3 import SD3Transformer2DModel
from torch import Tensor, nn

from vcore.attention import Attention, SelfAttention
from vcore.dense import dense_attention
from vcore.errors import VcoreError
from vcore.latents import VIDEO, ByStream, Latents
from vcore.parallel.tensor import Colwise, Features, Heads, Rowwise, TensorPlan, feed_forward
from vcore.parts import DiT
from vcore_matdiff.correspondence import CorrespondenceAttention
from vcore_matdiff.spec import DiTConfig

FLOAT32 = ("*.correspondence.*",)


class _Attention(nn.Module):
    """Takes over the layers of a diffusers attention, under their names. On its own it is SD3.5's second one."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self._heads = original.heads
        for name in ("norm_q", "norm_k", "norm_added_q", "norm_added_k"):
            self.add_module(name, nn.Identity())
        for name, layer in original.named_children():
            self.add_module(name, layer)

    def tensor_plan(self) -> TensorPlan:
        heads = Features(self.get_parameter("to_q.weight").shape[0], self._heads)
        inputs = [form.format(name) for form in ("to_{}", "add_{}_proj") for name in "qkv"]
        plan = dict.fromkeys(inputs, Colwise(heads)) | dict.fromkeys(["to_out.0", "to_add_out"], Rowwise(heads))
        return {**plan, "": Heads(heads, "_heads"), "attend": Heads(heads, "own_heads")}

    def _layer(self, name: str, x: Tensor) -> Tensor:
        return self.get_submodule(name)(x)

    def _qkv(self, x: Tensor, projection: str = "to_{}", norm: str = "norm_{}") -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (self._layer(projection.format(name), x).unflatten(2, (self._heads, -1)) for name in "qkv")
        return self._layer(norm.format("q"), q), self._layer(norm.format("k"), k), v

    def forward(self, hidden_states: Tensor, **_: Any) -> Any:
        return self._layer("to_out.0", dense_attention(*self._qkv(hidden_states)).flatten(2))


class _JointAttention(_Attention):
    def __init__(self, original: Any, layer: int, config: DiTConfig) -> None:
        super().__init__(original)
        self._updates_text, rank = not original.context_pre_only, config.matdiff.rank
        self.attend = SelfAttention(layer, config.num_attention_heads, config.attention_head_dim)
        self.correspondence = CorrespondenceAttention(config.width, rank) if rank else None

    def forward(self, hidden_states: Tensor, encoder_hidden_states: Tensor, attention: Attention, keys: Tensor) -> Any:  # type: ignore[override]
        image = self._qkv(attention.enter(hidden_states))  # `keys` and diffusers' layers keep the raster order.
        both = zip(image, self._qkv(encoder_hidden_states, "add_{}_proj", "norm_added_{}"), strict=True)
        read = self.attend(*(torch.cat(pair, 1) for pair in both), None, attention).flatten(2)
        x, text = read.tensor_split([hidden_states.shape[1]], 1)
        x = self._layer("to_out.0", attention.leave(x))
        if self.correspondence:
            x = x + self.correspondence(hidden_states, keys)
        return x, self._layer("to_add_out", text) if self._updates_text else None


class MatDiffDiT(DiT):
    """`condition_embed` is the part of the widened patch convolution that reads the conditions."""

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.config, patch = config, config.patch_size
        base = SD3Transformer2DModel(**config.model_dump(exclude={"matdiff"}))
        self.pos_embed, self.time_text_embed = base.pos_embed, base.time_text_embed
        self.context_embedder, self.transformer_blocks = base.context_embedder, base.transformer_blocks
        self.norm_out, self.proj_out = base.norm_out, base.proj_out
        self.condition_embed = nn.Conv2d(2 * config.in_channels, config.width, patch, patch, bias=False)
        self.branch_embed = nn.Embedding(2, config.width) if config.matdiff.dual_branch else None
        for layer, block in enumerate(self.transformer_blocks):
            block.attn = _JointAttention(block.attn, layer, config)
            block.attn2 = block.attn2 and _Attention(block.attn2)

    def tensor_plan(self) -> TensorPlan:
        """For diffusers' layers around attention."""
        layers = dict(self.transformer_blocks.named_modules(prefix="transformer_blocks"))
        plan: dict[str, Any] = {name: Colwise.gathered(x) for name, x in layers.items() if name.endswith(".linear")}
        for name in (name for name in layers if name.endswith((".ff", ".ff_context"))):
            plan |= feed_forward(self, f"{name}.net.0.proj", f"{name}.net.2")
        return plan

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return list(self.transformer_blocks)

    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: Tensor,
        pooled: Tensor,
        conditions: Tensor,
        keys: Tensor,
        attention: Attention,
    ) -> Tensor:
        """The velocity at latents of [batch, branches * channels, views, h, w].

        `conditions` are [batch, 2 * channels, views, h, w], and `keys` come from `key_lists`.
        """
        if attention.ranks.size > 1:
            raise VcoreError("ranks cannot share the tokens of MatDiff's views, so set sp_size to 1")
        (batch, _, views, height, width), patch = latents.shape, self.config.patch_size
        branches, dtype = self.config.matdiff.branches, self.condition_embed.weight.dtype
        images = latents.unflatten(1, (branches, -1)).transpose(2, 3).flatten(0, 2)
        x = self.pos_embed(images.to(dtype)).unflatten(0, (batch, branches, views))
        known = self.condition_embed(conditions.transpose(1, 2).flatten(0, 1).to(dtype)).flatten(2).transpose(1, 2)
        x = x + known.unflatten(0, (batch, 1, views))
        if self.branch_embed:
            x = x + self.branch_embed.weight[:, None, None]
        time, text = self.time_text_embed(timesteps, pooled.to(dtype)), self.context_embedder(text.to(dtype))
        time, text = (own.repeat_interleave(branches * views, 0) for own in (time, text))

        def step(block: nn.Module, streams: Latents) -> Latents:
            text, x = block(streams[VIDEO], streams["text"], time, {"attention": attention, "keys": keys})
            return ByStream({VIDEO: x, "text": streams["text"] if text is None else text})

        blocks = [functools.partial(step, block) for block in self.transformer_blocks]
        x = attention.through(blocks, ByStream({VIDEO: x.flatten(0, 2).contiguous(), "text": text}), {})[VIDEO]
        x = self.proj_out(self.norm_out(x, time))
        x = x.view(batch, branches, views, height // patch, width // patch, patch, patch, -1)
        return x.permute(0, 1, 7, 2, 3, 5, 4, 6).reshape(latents.shape)

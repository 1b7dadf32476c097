"""HunyuanVideo's diffusion transformer (arXiv 2412.03603).

Residual streams are float32 [batch, tokens, width]. `condition` is [batch, 1, width] in the weights' precision.
Where the first frame is a clean image, `condition` has a second row for it, and `rows` gives each token's.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.attention import Attention, QKNorm, SelfAttention
from vcore.embeddings import rope_table, timestep_features
from vcore.layers import AddNorm, FeedForward, Fusable, PerHeadNorm
from vcore.parallel.tensor import Colwise, Features, Heads, Rowwise, TensorPlan, feed_forward
from vcore.parts import DiT
from vcore_hunyuan.embedders import EPS, TIME_FEATURES, Embedder, Modulation, TokenRefiner
from vcore_hunyuan.spec import DiTConfig

SIGNAL = "modulated_input"
# Globs of the parameters outside the blocks that scale everything else, which keep their precision.
FLOAT32 = ("*time_in.*", "*pooled_in.*", "guidance_in.*", "refiner.*_norm.*")


class Projections(nn.Module):
    """From a modulated input to queries, keys and values, [batch, tokens, 3, heads, head_dim], ahead of their norms."""

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        heads, head_dim = config.num_attention_heads, config.attention_head_dim
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.q_norm, self.k_norm = PerHeadNorm(heads, head_dim, EPS), PerHeadNorm(heads, head_dim, EPS)

    @property
    def features(self) -> Features:
        return Features(self.qkv.in_features, self.q_norm.heads)

    def tensor_plan(self) -> TensorPlan:
        heads = self.features
        return {"qkv": Colwise(heads, heads, heads), "q_norm": Heads(heads), "k_norm": Heads(heads)}

    def forward(self, h: Tensor) -> Tensor:
        return self.qkv(h).unflatten(-1, (3, self.q_norm.heads, -1))


class Stream(nn.Module):
    """The video's or the text's half of a double-stream block: all that it does before and after attention."""

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        width = config.width
        self.modulation, self.add_norm = Modulation(width, 6 * width), AddNorm(width, EPS)
        self.project, self.out = Projections(config), nn.Linear(width, width)
        self.ffn = FeedForward(width, config.mlp_width)

    def tensor_plan(self) -> TensorPlan:
        own = {"modulation": Colwise.gathered(self.modulation), "out": Rowwise(self.project.features)}
        return own | feed_forward(self, "ffn.up", "ffn.down")

    def before(self, x: Tensor, condition: Tensor, rows: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """The modulated input, and the rest of the modulation for `after`."""
        shift, scale, *rest = self.modulation(condition).float().chunk(6, -1)
        return self.add_norm(x, None, None, 1 + scale, shift, rows, condition.dtype)[1], rest

    def after(
        self, x: Tensor, read: Tensor, modulation: list[Tensor], dtype: torch.dtype, rows: Tensor | None = None
    ) -> Tensor:
        gate, shift, scale, ffn_gate = modulation
        x, h = self.add_norm(x, self.out(read), gate, 1 + scale, shift, rows, dtype)
        return self.add_norm(x, self.ffn(h), ffn_gate, rows=rows, dtype=dtype)[0]


class DoubleBlock(nn.Module):
    """Video and text have weights of their own, and meet in attention."""

    def __init__(self, config: DiTConfig, layer: int) -> None:
        super().__init__()
        self.video, self.text = Stream(config), Stream(config)
        self.attend = SelfAttention(layer, config.num_attention_heads, config.attention_head_dim)

    def tensor_plan(self) -> TensorPlan:
        return {"attend": Heads(self.video.project.features, "own_heads")}

    def joint_attention(self, video: Tensor, text: Tensor, rope: Tensor, attention: Attention) -> Sequence[Tensor]:
        of_video, of_text = self.video.project, self.text.project
        q, k, v = torch.cat([of_video(video), of_text(text)], 1).unbind(2)
        norm = QKNorm(of_video.q_norm, of_video.k_norm, rope, of_text.q_norm, of_text.k_norm)
        # Only a backend's own weights read the projections' input, so without them it is not worth a copy.
        hidden = None if self.attend.weights is None else torch.cat([video, text], 1)
        return self.attend(q, k, v, hidden, attention, norm).flatten(2).split([video.shape[1], text.shape[1]], 1)

    def forward(
        self, video: Tensor, text: Tensor, condition: Tensor, rope: Tensor, attention: Attention, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        video_h, video_modulation = self.video.before(video, condition, rows)
        text_h, text_modulation = self.text.before(text, condition[:, :1])
        video_h, text_h = self.joint_attention(video_h, text_h, rope, attention)
        return (
            self.video.after(video, video_h, video_modulation, condition.dtype, rows),
            self.text.after(text, text_h, text_modulation, condition.dtype),
        )


class ParallelFeedForward(Fusable):
    """A feed-forward layer whose second product also takes in attention's result."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(width + hidden, width)

    def forward(self, h: Tensor, read: Tensor) -> Tensor:
        if not (self.on_kernel and type(self.up) is type(self.down) is nn.Linear):
            return self.down(torch.cat([read, F.gelu(self.up(h), approximate="tanh")], -1))
        if h.is_cuda:
            # cuBLASLt applies the tanh GELU before it writes the product.
            hidden = torch._addmm_activation(self.up.bias, h.flatten(0, 1), self.up.weight.T, use_gelu=True)
        else:
            hidden = F.gelu(self.up(h.flatten(0, 1)), approximate="tanh")
        # Two products into one result, each with its own columns of the weight, spare the concatenation.
        for_read, for_hidden = self.down.weight.T.split([read.shape[-1], hidden.shape[-1]])
        return torch.addmm(self.down.bias, read.flatten(0, 1), for_read).addmm_(hidden, for_hidden).view_as(h)


class SingleBlock(nn.Module):
    """One set of weights for the video tokens and the text that follows them."""

    def __init__(self, config: DiTConfig, layer: int) -> None:
        super().__init__()
        width = config.width
        self.modulation, self.add_norm = Modulation(width, 3 * width), AddNorm(width, EPS)
        self.project = Projections(config)
        self.attend = SelfAttention(layer, config.num_attention_heads, config.attention_head_dim)
        self.ffn = ParallelFeedForward(width, config.mlp_width)

    def tensor_plan(self) -> TensorPlan:
        heads, hidden = self.project.features, Features(self.ffn.up.out_features)
        return {
            "modulation": Colwise.gathered(self.modulation),
            "attend": Heads(heads, "own_heads"),
            "ffn.up": Colwise(hidden),
            "ffn.down": Rowwise(heads, hidden, by_parent=True),
        }

    def forward(self, x: Tensor, condition: Tensor, rope: Tensor, attention: Attention, rows: Tensor | None) -> Tensor:
        shift, scale, gate = self.modulation(condition).float().chunk(3, -1)
        h = self.add_norm(x, None, None, 1 + scale, shift, rows, condition.dtype)[1]
        norm = QKNorm(self.project.q_norm, self.project.k_norm, rope)
        read = self.attend(*self.project(h).unbind(2), h, attention, norm).flatten(2)
        return self.add_norm(x, self.ffn(h, read), gate, rows=rows, dtype=condition.dtype)[0]


@dataclass
class _Text:
    """Carries the text tokens from block to block, so that each block is a function of the video tokens alone."""

    words: Tensor
    condition: Tensor
    rope: Tensor
    attention: Attention
    rows: Tensor | None
    joint: Tensor | None = None

    def double(self, block: nn.Module, video: Tensor) -> Tensor:
        video, self.words = block(video, self.words, self.condition, self.rope, self.attention, self.rows)
        return video

    def single(self, block: nn.Module, video: Tensor) -> Tensor:
        # After the first of these blocks, `video` is a view of `joint`.
        joint = torch.cat([video, self.words], 1) if self.joint is None else self.joint
        rows = None if self.rows is None else F.pad(self.rows, (0, self.words.shape[1]))
        self.joint = result = block(joint, self.condition, self.rope, self.attention, rows)
        return result[:, : video.shape[1]]


class HunyuanDiT(DiT):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.config, width, patch = config, config.width, (1, config.patch_size, config.patch_size)
        self.patch = nn.Conv3d(config.in_channels, width, patch, patch)
        self.time_in = Embedder(TIME_FEATURES, width)
        self.guidance_in = Embedder(TIME_FEATURES, width) if config.guidance_embeds else None
        self.pooled_in = Embedder(config.pooled_projection_dim, width)
        self.refiner = TokenRefiner(config)
        layers = range(config.num_layers + config.num_single_layers)
        self.double_blocks = nn.ModuleList(DoubleBlock(config, layer) for layer in layers[: config.num_layers])
        self.single_blocks = nn.ModuleList(SingleBlock(config, layer) for layer in layers[config.num_layers :])
        # Files hold these two as one layer, and disagree on which half comes first.
        self.head_shift, self.head_scale = Modulation(width, width), Modulation(width, width)
        self.add_norm = AddNorm(width, EPS)
        self.head = nn.Linear(width, config.out_channels * config.patch_size**2)

    def repeated_blocks(self) -> Sequence[nn.Module]:
        return [*self.double_blocks, *self.single_blocks]

    def _signal(self, x: Tensor, condition: Tensor) -> Tensor:
        """TeaCache's: the video tokens as the first block's attention receives them."""
        first = self.get_submodule("double_blocks.0.video.modulation")
        shift, scale, *_ = first(condition).float().chunk(6, -1)
        return self.add_norm(x, None, None, 1 + scale, shift, dtype=condition.dtype)[1]

    def forward(
        self, latents: Tensor, timesteps: Tensor, text: Tensor, pooled: Tensor, guidance: Tensor, attention: Attention
    ) -> Tensor:
        """The velocity at [batch, channels, frames, height, width].

        `timesteps` and `guidance` (a thousand times the scale) are [batch]. `text` is LLaMA's [batch, tokens,
        text_embed_dim] with no padding, as long as the geometry says. `pooled` is CLIP's [batch, features].
        """
        config, geometry, dtype = self.config, attention.plan.case.geometry, self.patch.weight.dtype
        side, (frames, height, width), batch = config.patch_size, geometry.grid, len(latents)
        if text.shape[1] != geometry.text_length:
            raise ValueError(f"attention was planned for {geometry.text_length} text tokens, not {text.shape[1]}")

        # Patches do not overlap, so the convolution is a matrix product.
        patches = latents.reshape(batch, -1, frames, height, side, width, side).permute(0, 2, 3, 5, 1, 4, 6)
        patches = attention.enter(patches.flatten(4).flatten(1, 3).to(dtype))
        x = F.linear(patches, self.patch.weight.flatten(1), self.patch.bias).float()
        pairs = tuple(size // 2 for size in config.rope_axes_dim)
        rope = attention.enter(rope_table(geometry.grid, geometry.first_frame, pairs, config.rope_theta, x.device), 0)

        time, strength = (timestep_features(value.view(batch, 1), TIME_FEATURES) for value in (timesteps, guidance))
        embedded = self.time_in(time) if self.guidance_in is None else self.time_in(time) + self.guidance_in(strength)
        rows = None
        if config.image_condition_type == "token_replace":
            clean = timestep_features(torch.zeros_like(timesteps).view(batch, 1), TIME_FEATURES)
            embedded = torch.cat([embedded, self.time_in(clean)], 1)
            rows = attention.enter((torch.arange(frames * height * width, device=x.device) < height * width).int(), 0)
        conditions = F.silu(embedded + self.pooled_in(pooled[:, None])).to(dtype)
        condition = conditions[:, :1]

        words = _Text(self.refiner(text, time), conditions, rope, attention, rows)
        blocks = [functools.partial(words.double, block) for block in self.double_blocks]
        blocks += [functools.partial(words.single, block) for block in self.single_blocks]
        x = attention.through(blocks, x, {} if attention.cache is None else {SIGNAL: self._signal(x, condition)})
        scale, shift = 1 + self.head_scale(condition).float(), self.head_shift(condition).float()
        x = attention.leave(self.head(self.add_norm(x, None, None, scale, shift, dtype=dtype)[1]))
        x = x.view(batch, frames, height, width, -1, side, side).permute(0, 4, 1, 2, 5, 3, 6)
        return x.reshape(batch, -1, frames, height * side, width * side)

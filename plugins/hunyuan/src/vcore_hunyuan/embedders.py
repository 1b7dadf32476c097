"""What turns the timestep and the prompt into the inputs of the DiT's blocks."""

import torch.nn.functional as F
from torch import Tensor, nn

from vcore.parallel.tensor import Colwise, Features, Heads, Rowwise, TensorPlan, feed_forward
from vcore_hunyuan.spec import DiTConfig

EPS = 1e-6
TIME_FEATURES = 256


class Embedder(nn.Module):
    """Two linear layers around a SiLU, in the precision of their weights."""

    def __init__(self, features: int, hidden: int, out: int | None = None) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(features, hidden), nn.Linear(hidden, out or hidden)

    def tensor_plan(self) -> TensorPlan:
        return feed_forward(self, "up", "down")

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.up(x.to(self.up.weight.dtype))))


class Modulation(nn.Linear):
    """A projection of one row. FP8 would gain no time here, and leaves subclasses of `nn.Linear` alone."""


class RefinerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = Modulation(width, 2 * width)
        self.attention_norm, self.ffn_norm = nn.LayerNorm(width, EPS), nn.LayerNorm(width, EPS)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.ffn = Embedder(width, 4 * width, width)

    def tensor_plan(self) -> TensorPlan:
        heads, modulation = Features(self.out.out_features, self.heads), Colwise.gathered(self.modulation)
        return {"": Heads(heads), "modulation": modulation, "qkv": Colwise(heads, heads, heads), "out": Rowwise(heads)}

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        gate, ffn_gate = self.modulation(condition).float().chunk(2, -1)
        qkv = self.qkv(self.attention_norm(x).to(condition.dtype)).unflatten(-1, (3, self.heads, -1))
        read = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
        x = x + gate * self.out(read.transpose(1, 2).flatten(2))
        return x + ffn_gate * self.ffn(self.ffn_norm(x))


class TokenRefiner(nn.Module):
    """Lets LLaMA's causal features see the whole prompt. It depends on the timestep, so it runs at every step."""

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        width, heads = config.width, config.num_attention_heads
        self.time_in, self.pooled_in = Embedder(TIME_FEATURES, width), Embedder(config.text_embed_dim, width)
        self.project = nn.Linear(config.text_embed_dim, width)
        self.blocks = nn.ModuleList(RefinerBlock(width, heads) for _ in range(config.num_refiner_layers))

    def forward(self, text: Tensor, time: Tensor) -> Tensor:
        """[batch, tokens, text_embed_dim] and the timestep's [batch, 1, features] to float32 [batch, tokens, width]."""
        dtype = self.project.weight.dtype
        condition = F.silu(self.time_in(time) + self.pooled_in(text.float().mean(1, keepdim=True))).to(dtype)
        x = self.project(text.to(dtype)).float()
        for block in self.blocks:
            x = block(x, condition)
        return x

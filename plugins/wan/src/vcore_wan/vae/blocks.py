"""The blocks that the encoder and the decoder share."""

import torch
import torch.nn.functional as F
from torch import nn

from vcore_wan.vae import int8
from vcore_wan.vae.layers import Activate, Cache, Conv, Layer, Norm, Pending, Pointwise


class ResBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, is_int8: bool = False) -> None:
        super().__init__()
        self.norm1, self.conv1 = Activate(inputs), Conv(inputs, outputs, is_int8)
        self.norm2, self.conv2 = Activate(outputs), Conv(outputs, outputs, is_int8)
        self.conv_shortcut = Pointwise(inputs, outputs, 1, 1, 1) if inputs != outputs else None

    def quantise(self) -> None:
        for norm, conv in ((self.norm1, self.conv1), (self.norm2, self.conv2)):
            norm.gain = int8.gain(norm.gamma)
            conv.quantise(norm.gain)

    def forward(self, x: Pending, cache: Cache) -> Pending:
        # Nesting the calls frees each full-size tensor as soon as it has been read.
        y = self.conv2(self.norm2.window(self.conv1(self.norm1.window(x, cache, True)), cache, False))
        y.skip = (self.conv_shortcut(x.total()) if self.conv_shortcut else x).total()
        return y


class FrameAttention(nn.Module):
    """One head over the pixels of each frame."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = Norm(channels, 1, 1)
        self.to_qkv, self.proj = Pointwise(channels, 3 * channels, 1, 1), Pointwise(channels, channels, 1, 1)

    def forward(self, x: Pending, cache: Cache) -> Pending:
        skip = x.total()
        qkv = self.to_qkv(self.norm(skip).to(skip.dtype)).total().flatten(1, 2)[:, None]
        y = self.proj(F.scaled_dot_product_attention(*qkv.chunk(3, -1)).reshape(skip.shape))
        y.skip = skip
        return y


@torch.no_grad()
def prepare_layers(module: nn.Module, dtype: torch.dtype) -> None:
    """Turn the stored float32 weights into what the layers need."""
    # A block comes before its layers.
    for layer in module.modules():
        if isinstance(layer, ResBlock) and layer.conv1.is_int8:
            layer.quantise()
        elif isinstance(layer, Layer):
            layer.prepare(dtype)

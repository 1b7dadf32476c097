"""The blocks that the encoder and the decoder share."""

import torch
import torch.nn.functional as F
from torch import nn

from vcore_wan.vae import int8
from vcore_wan.vae.layers import Activate, Cache, Conv, Layer, Norm, Pending, Pointwise


def _norm_and_conv(inputs: int, outputs: int, is_int8: bool, several_frames: bool) -> tuple[Activate, Conv]:
    # Pairs need a pass of the norm's own, which it has anyway if it is too wide for the convolution before it.
    pairs = several_frames and not is_int8 and inputs > 192 and inputs % 32 == 0
    return Activate(inputs, pairs), Conv(inputs, outputs, is_int8, pairs)


class ResBlock(nn.Module):
    """`several_frames` says that all chunks but the first have more than one."""

    def __init__(self, inputs: int, outputs: int, is_int8: bool = False, several_frames: bool = False) -> None:
        super().__init__()
        self.norm1, self.conv1 = _norm_and_conv(inputs, outputs, is_int8, several_frames)
        self.norm2, self.conv2 = _norm_and_conv(outputs, outputs, is_int8, several_frames)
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

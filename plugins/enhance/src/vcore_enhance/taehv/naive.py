"""TAEHV's decoder layer by layer, under the names of its files: the reference, and what training runs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore_enhance.taehv.layout import BLOCKS, FIRST, GROW, LAST, LEVELS, NARROW, Layout

__all__ = ["NaiveDecoder"]


def _conv(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


class NaiveDecoder(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout, widths = layout, layout.widths
        layers: dict[int, nn.Module] = {FIRST: _conv(layout.channels, widths[0])}
        for start, width, narrower, growth in zip(LEVELS, widths, widths[1:], layout.growth, strict=False):
            for place in range(start, start + BLOCKS):
                steps = _conv(2 * width, width), nn.ReLU(), _conv(width, width), nn.ReLU(), _conv(width, width)
                layers[place] = nn.ModuleDict({"conv": nn.Sequential(*steps)})
            layers[start + GROW] = nn.ModuleDict({"conv": nn.Conv2d(width, growth * width, 1, bias=False)})
            layers[start + NARROW] = _conv(width, narrower, bias=False)
        layers[LAST] = _conv(widths[-1], 3 * layout.patch**2)
        self.decoder = nn.ModuleDict({str(place): layer for place, layer in layers.items()})

    def forward(self, latents: Tensor) -> Tensor:
        """Whole clips of [batch, channels, frames, h, w] to [batch, frames, height, width, 3] near 0..1."""
        batch, layer = len(latents), self.decoder.get_submodule
        x = layer(f"{FIRST}")(3 * torch.tanh(latents.transpose(1, 2).flatten(0, 1) / 3)).relu()
        for start in LEVELS:
            for place in range(start, start + BLOCKS):
                clips = x.unflatten(0, (batch, -1))
                before = torch.cat([torch.zeros_like(clips[:, :1]), clips[:, :-1]], 1).flatten(0, 1)
                x = (x + layer(f"{place}.conv")(torch.cat([x, before], 1))).relu()
            # Files number the upsampling first. It commutes with this 1 x 1 convolution, which is cheaper before it.
            x = layer(f"{start + GROW}.conv")(x).reshape(-1, *x.shape[1:])
            x = F.interpolate(x.contiguous(memory_format=torch.channels_last), scale_factor=2)
            x = layer(f"{start + NARROW}")(x)
        pixels = F.pixel_shuffle(layer(f"{LAST}")(x.relu()), self.layout.patch)
        return pixels.unflatten(0, (batch, -1))[:, self.layout.time_stride - 1 :].movedim(2, -1)

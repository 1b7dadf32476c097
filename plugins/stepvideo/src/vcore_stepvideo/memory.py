"""The bytes that the DiT and the decoder need beside their weights."""

import torch

from vcore_stepvideo.encoders import CLIP_TOKENS, LLM_TOKENS
from vcore_stepvideo.spec import CHUNK_FRAMES, DiTConfig, VAEConfig


def dit(config: DiTConfig, tokens: int, dtype: torch.dtype) -> int:
    # The peak is in a feed-forward layer. The float32 stream is alive three times: as it entered the blocks, as it
    # entered this one, and as it is. The layer's input, hidden layer and output are six widths, and FP8 adds two.
    per_channel = 3 * 4 + 8 * dtype.itemsize
    keys_and_values = 2 * 2 * config.num_layers * (CLIP_TOKENS + LLM_TOKENS) * dtype.itemsize  # In both CFG branches.
    return config.width * (tokens * per_channel + keys_and_values)


def decoder(config: VAEConfig, pixels: int, dtype: torch.dtype) -> int:
    """For frames of `pixels` each."""
    widths, convolutions = config.block_out_channels, 2 * (config.num_res_blocks + 1)
    # A level's convolutions and the two that doubled its input each keep two frames.
    inputs = (*widths[1:], widths[3])
    history = sum(2 * (convolutions * widths[i] + (3 if i else 1) * inputs[i]) / 4**i for i in range(4))
    # The finest level's first block holds four frames of input, a window of six, and what it makes of them.
    running = 10 * widths[1] + 8 * widths[0]
    # Finished chunks are in float32, and up to three are alive as they are blended and converted.
    finished = 3 * CHUNK_FRAMES * 3 * 4
    return int(1.2 * pixels * ((history + running) * dtype.itemsize + finished))

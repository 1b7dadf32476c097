"""The prompt and the embedded guidance, in the forms that the DiT takes, for generating and training alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from vcore.stage import Run
from vcore_hunyuan.encoders import encode_text, pool_text
from vcore_hunyuan.spec import HunyuanRequest

TEXT_PARTS = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")


@dataclass(frozen=True)
class Prompt:
    """LLaMA's [1, tokens, text_embed_dim] with no padding, and CLIP's [1, pooled_projection_dim]."""

    text: Tensor
    pooled: Tensor


def encode_prompt(text: str, what: str, part: Callable[[str], Any], device: torch.device, limit: int = 256) -> Prompt:
    tokenizer, llama, clip_tokenizer, clip = map(part, TEXT_PARTS)
    return Prompt(
        encode_text(text, what, tokenizer, llama, device, limit), pool_text(text, what, clip_tokenizer, clip, device)
    )


def encode_prompts(texts: Mapping[str, str], run: Run) -> list[Prompt]:
    limit = cast(HunyuanRequest, run.request).max_sequence_length
    return [encode_prompt(text, what, run.part, run.runtime.device, limit) for what, text in texts.items()]


def embedded_guidance(scale: float, dtype: torch.dtype) -> float:
    """The DiT's `guidance`, rounded as diffusers and FastVideo round it: in bfloat16, a scale of 6 gives 6016.

    The network takes sines of this number, so 6000 is quite another input, and would make another video from a seed.
    """
    return float(torch.tensor(scale, dtype=dtype) * 1000)

"""The prompts and the time, in the forms that the DiT takes, for generating and training alike."""

from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor

from vcore.attention import Attention
from vcore.decoding import encoding_convolutions
from vcore.stage import Run
from vcore_stepvideo.dit import Context
from vcore_stepvideo.encoders import Text, encode_texts
from vcore_stepvideo.spec import StepVideoRequest

TEXT_PARTS = ("tokenizer", "text_encoder", "clip_tokenizer", "clip_encoder")


def encode_prompts(texts: Mapping[str, str], run: Run) -> list[Text]:
    magic = cast(StepVideoRequest, run.request).positive_magic
    pairs = [(text, magic if what == "prompt" else "") for what, text in texts.items()]
    return encode_texts(pairs, *map(run.part, TEXT_PARTS))


def velocity(dit: Any, x: Tensor, sigmas: Tensor, context: Context, attention: Attention, reverse: bool) -> Tensor:
    """Noise minus video, at noise levels of [batch], whichever way the DiT's time runs."""
    return dit(x, sigmas.float(), context, attention) if reverse else -dit(x, (1 - sigmas).float(), context, attention)


def encode_video(pixels: Tensor, run: Run) -> Tensor:
    with encoding_convolutions(run.runtime):
        return run.part("vae_encoder").encode(pixels[None])

"""The stage that encodes the prompt."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor

from vcore.stage import Field, Run, Stage, State
from vcore_hunyuan.encoders import encode_text, pool_text
from vcore_hunyuan.request import HunyuanRequest


@dataclass(frozen=True)
class Prompt:
    """LLaMA's [1, tokens, text_embed_dim] with no padding, and CLIP's [1, pooled_projection_dim]."""

    text: Tensor
    pooled: Tensor


@dataclass(frozen=True)
class Prompts:
    """There is no negative without classifier-free guidance."""

    positive: Prompt
    negative: Prompt | None


TEXT: Field[Prompts] = Field("text")


class EncodeText(Stage):
    name = "text"
    provides = (TEXT,)
    uses = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")

    def run(self, state: State, run: Run) -> None:
        request, device = cast(HunyuanRequest, run.request), run.runtime.device
        llama = run.part("tokenizer"), run.part("text_encoder"), device, request.max_sequence_length
        clip = run.part("tokenizer_2"), run.part("text_encoder_2"), device

        def encode(text: str, what: str) -> Prompt:
            return Prompt(encode_text(text, what, *llama), pool_text(text, what, *clip))

        negative = encode(request.negative_prompt, "negative prompt") if request.guided else None
        state[TEXT] = Prompts(encode(request.prompt, "prompt"), negative)

"""LLaVA, which reads the image together with the prompt: CLIP's view of it goes into LLaMA as tokens."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.errors import VcoreError
from vcore.namemap import NameMap
from vcore.parts import Files, Part, Weights
from vcore.runtime import Runtime
from vcore.tensorfile import StoredTensor
from vcore.tokens import token_batch
from vcore_hunyuan import encoders

log = logging.getLogger("vcore")

# The instruction that the model was trained with. Source: diffusers' HunyuanVideoImageToVideoPipeline.
TEMPLATE = (
    encoders.TEMPLATE.replace("Describe", "<image>\nDescribe")
    .replace("aspects:", "aspects according to the reference image:")
    .replace("video:<|eot_id|>", "video:<|eot_id|>\n\n")
) + "<|start_header_id|>assistant<|end_header_id|>\n\n"
# In tokens: the image's place, the instruction's length, and that of the prompt's end and the assistant's header.
IMAGE_AT, TEMPLATE_TOKENS, HEADER_TOKENS = 5, 103, 4
IMAGE_TOKENS = 576


@dataclass
class _Member(Weights):
    """The tensors whose names begin with the pattern `prefix`, without it. Versions of transformers nest them apart."""

    prefix: str = ""

    def stored(self, checkpoint: Checkpoint) -> Mapping[str, StoredTensor]:
        found = ((re.match(self.prefix, name), tensor) for name, tensor in super().stored(checkpoint).items())
        return {match.string[match.end() :]: tensor for match, tensor in found if match}


def _built(checkpoint: Checkpoint) -> Any:
    from transformers import LlavaConfig, LlavaModel

    return build_from(checkpoint, "text_encoder", lambda config: LlavaModel(LlavaConfig.from_dict(config)))


def parts(checkpoint: Checkpoint, runtime: Runtime, width: int) -> dict[str, Part]:
    def read_processor(folder: str) -> Any:
        from transformers import CLIPImageProcessorPil

        return CLIPImageProcessorPil.from_pretrained(folder)

    def number_positions(tower: Any) -> None:
        table = tower.embeddings.position_embedding.weight
        tower.embeddings.position_ids = torch.arange(len(table), device=table.device)[None]

    llava, either = _built(checkpoint), r"(model\.)?"
    llama = encoders.shortened(checkpoint, llava.language_model, runtime, width)
    tower = getattr(llava.vision_tower, "vision_model", llava.vision_tower)
    if (llava.config.vision_feature_layer, llava.config.vision_feature_select_strategy) != (-2, "default"):
        raise VcoreError(f"{checkpoint.name}: its LLaVA must read the patches of CLIP's second last layer")
    return {
        "text_encoder": _Member(**llama, prefix=rf"{either}language_model\.{either}"),
        "image_processor": Files("image_processor", read_processor),
        "image_encoder": _Member(
            "text_encoder",
            tower,
            NameMap(unused=["embeddings.position_ids"]),
            torch.float32,
            finish=number_positions,
            prefix=rf"{either}vision_tower\.(vision_model\.)?",
        ),
        "image_projector": _Member(
            "text_encoder", llava.multi_modal_projector, dtype=torch.float32, prefix=rf"{either}multi_modal_projector\."
        ),
    }


def see(image: Image.Image, processor: Any, tower: Any, projector: nn.Module, device: torch.device) -> Tensor:
    """[1, tokens, text_embed_dim], without the class token."""
    pixels = processor(images=image, return_tensors="pt").pixel_values.to(device)
    hidden = tower.pre_layrnorm(tower.embeddings(pixels))
    for layer in tower.encoder.layers[:-1]:
        hidden = layer(hidden, None)
    return projector(hidden[:, 1:])


def encode_text(text: str, what: str, seen: Tensor, tokenizer: Any, llama: Any, limit: int, interleave: int) -> Tensor:
    """[1, tokens, text_embed_dim]: some of the image's tokens, and then the prompt's without the template."""
    ids = tokenizer(TEMPLATE.format(text), verbose=False).input_ids
    if tokenizer.convert_ids_to_tokens(ids[IMAGE_AT]) != "<image>" or len(ids) <= TEMPLATE_TOKENS + HEADER_TOKENS:
        raise VcoreError("this checkpoint's tokenizer is not LLaVA's, so the image would not be in its place")
    # The blank line after the header is kept.
    end = len(ids) - 1
    if (count := len(ids) - TEMPLATE_TOKENS) > limit:
        log.warning(f"the {what} has {count} tokens and was cut to max_sequence_length, {limit}: {text[:40]!r}...")
        ids = ids[: (end := TEMPLATE_TOKENS + limit)]
    words = llama.embed_tokens(token_batch(ids, llama, seen.device))
    inputs = torch.cat([words[:, :IMAGE_AT], seen.to(words.dtype), words[:, IMAGE_AT + 1 :]], 1)
    states = llama(inputs_embeds=inputs, use_cache=False).last_hidden_state
    image, words = states[:, IMAGE_AT : IMAGE_AT + seen.shape[1]], states[:, seen.shape[1] - 1 :]
    return torch.cat([image[:, ::interleave], words[:, TEMPLATE_TOKENS : end - HEADER_TOKENS], words[:, end:]], 1)

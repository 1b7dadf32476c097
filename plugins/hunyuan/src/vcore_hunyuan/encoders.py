"""The text encoders, which come from transformers. Its slow import waits until a part is built."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.errors import VcoreError
from vcore.namemap import NameMap
from vcore.parallel.tensor import decoder_plan
from vcore.parts import Files, Part, Weights
from vcore.runtime import Runtime
from vcore.tensorfile import StoredTensor
from vcore.tokens import read_tokenizer, token_batch

log = logging.getLogger("vcore")

# The instruction that the model was trained with, and its length in tokens. Source: diffusers' HunyuanVideoPipeline.
TEMPLATE = (
    "<|start_header_id|>system<|end_header_id|>\n\nDescribe the video by detailing the following aspects: "
    "1. The main content and theme of the video."
    "2. The color, shape, size, texture, quantity, text, and spatial relationships of the objects."
    "3. Actions, events, behaviors temporal relationships, physical movement changes of the objects."
    "4. background environment, light, style and atmosphere."
    "5. camera angles, movements, and transitions used in the video:<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
)
TEMPLATE_TOKENS = 95
SKIPPED_LAYERS = 2
CLIP_TOKENS = 77


@dataclass
class _Prefixed(Weights):
    """Whether a file's names start with `prefix` depends on the class and the version of transformers that saved it."""

    prefix: str = ""

    def stored(self, checkpoint: Checkpoint) -> Mapping[str, StoredTensor]:
        return {name.removeprefix(self.prefix): tensor for name, tensor in super().stored(checkpoint).items()}


def _check_width(checkpoint: Checkpoint, folder: str, module: Any, width: int) -> None:
    if (found := module.config.hidden_size) != width:
        raise VcoreError(f"{checkpoint.folder / folder} makes {found} features, and the transformer takes {width}")


def llama_tokenizer() -> Part:
    def read(folder: str) -> Any:
        from transformers import PreTrainedTokenizerFast

        if not (file := Path(folder, "tokenizer.json")).is_file():
            raise VcoreError(f"{file} is missing")
        loaded = read_tokenizer(PreTrainedTokenizerFast, folder, "tokenizer.json")
        if len(loaded(TEMPLATE.format("")).input_ids) <= TEMPLATE_TOKENS:
            log.warning(f"{file} is not LLaMA 3's, so cutting off the template will cut into the prompt too")
        return loaded

    return Files("tokenizer", read)


def llama(checkpoint: Checkpoint, runtime: Runtime, width: int) -> Part:
    from transformers import LlamaConfig, LlamaModel

    module = build_from(checkpoint, "text_encoder", lambda config: LlamaModel(LlamaConfig.from_dict(config)))
    return _Prefixed(**shortened(checkpoint, module, runtime, width), prefix="model.")


def shortened(checkpoint: Checkpoint, module: Any, runtime: Runtime, width: int) -> dict[str, Any]:
    """The fields of a part: LLaMA up to the layer that the DiT reads. Later ones and the final norm never load."""

    def make_frequencies(model: Any) -> None:
        model.rotary_emb = type(model.rotary_emb)(model.config).to(model.embed_tokens.weight.device)

    _check_width(checkpoint, "text_encoder", module, width)
    skipped = [f"layers.{layer}.*" for layer in range(len(module.layers))[-SKIPPED_LAYERS:]]
    module.layers, module.norm = module.layers[:-SKIPPED_LAYERS], nn.Identity()
    names = NameMap(unused=[*skipped, "norm.weight", "lm_head.weight", "*rotary_emb.inv_freq"])
    # The published weights are float16, of which bfloat16 would lose three bits.
    dtype = torch.float32 if runtime.dtype == torch.float32 else torch.float16
    loading = {"names": names, "dtype": dtype, "finish": make_frequencies, "blocks": list(module.layers)}
    return {
        "folder": "text_encoder",
        "module": module,
        "encodes_text": True,
        "tensor_plan": decoder_plan(module),
    } | loading


def clip_tokenizer() -> Part:
    def read(folder: str) -> Any:
        from transformers import CLIPTokenizer

        return read_tokenizer(CLIPTokenizer, folder, "tokenizer.json, or vocab.json and merges.txt")

    return Files("tokenizer_2", read)


def clip(checkpoint: Checkpoint, width: int) -> Part:
    from transformers import CLIPTextConfig, CLIPTextModel

    def number_positions(model: Any) -> None:
        table = model.embeddings.position_embedding.weight
        model.embeddings.position_ids = torch.arange(len(table), device=table.device)[None]

    module = build_from(checkpoint, "text_encoder_2", lambda config: CLIPTextModel(CLIPTextConfig.from_dict(config)))
    _check_width(checkpoint, "text_encoder_2", module, width)
    module = getattr(module, "text_model", module)
    names = NameMap(unused=["embeddings.position_ids", "text_projection.weight"])
    return _Prefixed("text_encoder_2", module, names, torch.float32, finish=number_positions, prefix="text_model.")


def encode_text(
    text: str, what: str, tokenizer: Any, encoder: nn.Module, device: torch.device, limit: int = 256
) -> Tensor:
    """LLaMA's [1, tokens, text_embed_dim], without the template. It is causal, so padding would change nothing."""
    ids = tokenizer(TEMPLATE.format(text), verbose=False).input_ids
    if (count := len(ids) - TEMPLATE_TOKENS) < 1:
        raise VcoreError(f"nothing of the {what} is left: this tokenizer's template is under {TEMPLATE_TOKENS} tokens")
    if count > limit:
        log.warning(f"the {what} has {count} tokens and was cut to max_sequence_length, {limit}: {text[:40]!r}...")
    ids = token_batch(ids[: TEMPLATE_TOKENS + limit], encoder, device)
    return encoder(ids, use_cache=False).last_hidden_state[:, TEMPLATE_TOKENS:]


def pool_text(text: str, what: str, tokenizer: Any, encoder: nn.Module, device: torch.device) -> Tensor:
    """CLIP's summary, [1, pooled_projection_dim]."""
    ids = tokenizer(text, verbose=False).input_ids
    if len(ids) > CLIP_TOKENS:
        log.warning(f"CLIP's summary of the {what} covers {CLIP_TOKENS} of its {len(ids)} tokens: {text[:40]!r}...")
        ids = tokenizer(text, max_length=CLIP_TOKENS, truncation=True).input_ids
    return encoder(token_batch(ids, encoder, device)).pooler_output

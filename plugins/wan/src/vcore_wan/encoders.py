"""The text and image encoders. The slow import of transformers waits until a part needs it."""

import html
import logging
from pathlib import Path
from typing import Any

import ftfy
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.namemap import NameMap, Rule
from vcore.parts import Files, Part, Weights
from vcore.runtime import Runtime
from vcore.tokens import read_tokenizer, token_batch
from vcore_wan.dit import TEXT_TOKENS
from vcore_wan.names import ORIGINAL_UMT5, original_clip
from vcore_wan.umt5 import UMT5, UMT5Config

log = logging.getLogger("vcore")

_LAYERS = {
    **{f"0.SelfAttention.{name}": f"attn_{name}" for name in "qkvo"},
    "0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "0.layer_norm": "attn_norm",
    "1.DenseReluDense.wi_0": "ffn_gate",
    "1.DenseReluDense.wi_1": "ffn_up",
    "1.DenseReluDense.wo": "ffn_down",
    "1.layer_norm": "ffn_norm",
}
# UMT5's names in GGUF files.
_LLAMA_CPP = NameMap(
    Rule("shared", "token_embd"),
    Rule("encoder.final_layer_norm", "enc.output_norm"),
    *(Rule(f"encoder.block.{{i}}.layer.{ours}", f"enc.blk.{{i}}.{stored}") for ours, stored in _LAYERS.items()),
)


def _encoder_dtype(runtime: Runtime) -> torch.dtype:
    # UMT5's activations overflow float16.
    return torch.float32 if runtime.dtype == torch.float32 else torch.bfloat16


def tokenizer() -> Part:
    def read(folder: str) -> Tokenizer:
        if (file := Path(folder, "tokenizer.json")).is_file():
            found = Tokenizer.from_file(str(file))
        else:
            from transformers import T5Tokenizer

            found = read_tokenizer(T5Tokenizer, folder, "tokenizer.json or spiece.model").backend_tokenizer
        if found.get_vocab_size() <= len(found.get_added_tokens_decoder()) + 1:
            raise ValueError("it has no vocabulary")
        found.no_padding()
        found.no_truncation()
        return found

    return Files("tokenizer", read)


def text_encoder(checkpoint: Checkpoint, runtime: Runtime) -> Part:
    module = UMT5(UMT5Config.read(checkpoint, "text_encoder/config.json"))
    # Some files repeat `shared` as `embed_tokens`, and ComfyUI's also hold the tokenizer.
    names, blocks = NameMap(unused=["encoder.embed_tokens.weight", "spiece_model"]), list(module.encoder.block)
    dtype, others = _encoder_dtype(runtime), {"llama.cpp": _LLAMA_CPP, "original": ORIGINAL_UMT5}
    return Weights("text_encoder", module, names, dtype, other_names=others, blocks=blocks, encodes_text=True)


def encode_text(text: str, what: str, tokenizer: Tokenizer, encoder: nn.Module, device: torch.device) -> Tensor:
    """[1, tokens, text_dim]. Padding is masked out in the encoder, so leaving it out changes nothing."""
    text = " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())
    words, marks = tokenizer.encode(text, add_special_tokens=False), tokenizer.num_special_tokens_to_add(False)
    if (count := len(words) + marks) > TEXT_TOKENS:
        log.warning(f"the {what} has {count} tokens and was cut to the encoder's {TEXT_TOKENS}: {text[:40]!r}...")
        words.truncate(TEXT_TOKENS - marks)
    ids = tokenizer.post_process(words).ids
    return encoder(token_batch(ids, encoder, device))


def image_processor() -> Part:
    def read(folder: str) -> Any:
        from transformers import CLIPImageProcessorPil

        return CLIPImageProcessorPil.from_pretrained(folder)

    return Files("image_processor", read)


class _CLIPWeights(Weights):
    """Versions of transformers differ in whether CLIP's tensors lie under `vision_model`, in modules and in files."""

    def check(self, checkpoint: Checkpoint) -> None:
        ours, stored = (
            "vision_model.{part}" if any(name.startswith("vision_model.") for name in listed) else "{part}"
            for listed in (self.module.state_dict(), checkpoint.tensors(self.folder))
        )
        self.names = NameMap(Rule(ours, stored), unused=["visual_projection.weight", "*.position_ids"])
        self.other_names = {"original": original_clip(ours.format(part=""))}
        super().check(checkpoint)


def image_encoder(checkpoint: Checkpoint) -> Part:
    from transformers import CLIPVisionConfig, CLIPVisionModel

    def number_positions(model: Any) -> None:
        embeddings = getattr(model, "vision_model", model).embeddings
        table = embeddings.position_embedding.weight
        embeddings.position_ids = torch.arange(len(table), device=table.device)[None]

    module = build_from(checkpoint, "image_encoder", lambda config: CLIPVisionModel(CLIPVisionConfig.from_dict(config)))
    return _CLIPWeights("image_encoder", module, dtype=torch.float32, finish=number_positions)

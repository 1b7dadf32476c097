"""The encoders, which come from transformers and diffusers. Their slow imports wait until a part is built."""

import html
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ftfy
import torch
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError, listing
from vcore.namemap import NameMap
from vcore.parts import Files, Part, Weights
from vcore.runtime import Runtime
from vcore_wan import names
from vcore_wan.dit import TEXT_TOKENS

log = logging.getLogger("vcore")


def _encoder_dtype(runtime: Runtime) -> torch.dtype:
    # UMT5's activations overflow float16.
    return torch.float32 if runtime.dtype == torch.float32 else torch.bfloat16


def tokenizer() -> Part:
    def read(folder: str) -> Any:
        from transformers import T5Tokenizer

        loaded = T5Tokenizer.from_pretrained(folder)
        # With no vocabulary file, transformers quietly makes a tokenizer that knows only its special tokens.
        if len(loaded) <= len(loaded.all_special_tokens) + 1:
            raise VcoreError(f"{folder} has no vocabulary (tokenizer.json or spiece.model)")
        return loaded

    return Files("tokenizer", read)


def text_encoder(checkpoint: Checkpoint, runtime: Runtime) -> Part:
    from transformers import UMT5Config, UMT5EncoderModel

    module = UMT5EncoderModel(UMT5Config.from_dict(checkpoint.config("text_encoder/config.json")))
    # The two names are one table. Files hold it as `shared`, and some repeat it.
    module.encoder.embed_tokens.weight = module.shared.weight
    return Weights("text_encoder", module, NameMap(unused=["encoder.embed_tokens.weight"]), _encoder_dtype(runtime))


def encode_text(text: str, what: str, tokenizer: Any, encoder: nn.Module, device: torch.device) -> Tensor:
    """[1, tokens, text_dim]. Padding is masked out in the encoder, so leaving it out changes nothing."""
    text = " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())
    ids = tokenizer(text, verbose=False).input_ids
    if len(ids) > TEXT_TOKENS:
        log.warning(f"the {what} has {len(ids)} tokens and was cut to the encoder's {TEXT_TOKENS}")
        ids = tokenizer(text, max_length=TEXT_TOKENS, truncation=True).input_ids
    return encoder(torch.tensor([ids], device=device)).last_hidden_state


def vae_encoder(checkpoint: Checkpoint, dtype: torch.dtype) -> Part:
    from diffusers import AutoencoderKLWan

    vae = AutoencoderKLWan.from_config(checkpoint.config("vae/config.json"))
    vae.decoder = vae.post_quant_conv = None
    return Weights("vae", vae, names.VAE_ENCODER, dtype)


def image_processor() -> Part:
    def read(folder: str) -> Any:
        from transformers import CLIPImageProcessorPil

        return CLIPImageProcessorPil.from_pretrained(folder)

    return Files("image_processor", read)


@dataclass
class ImageEncoder(Part):
    """CLIP. Its tensor names differ between versions of transformers, which therefore does the loading."""

    folder: str = "image_encoder"

    def files(self, checkpoint: Checkpoint) -> Sequence[str]:
        return checkpoint.weight_files(self.folder)

    def check(self, checkpoint: Checkpoint) -> None:
        checkpoint.config(f"{self.folder}/config.json")
        checkpoint.tensors(self.folder)

    def load(self, checkpoint: Checkpoint, runtime: Runtime) -> nn.Module:
        from transformers import CLIPVisionModel
        from transformers.utils import logging as hub_logging

        folder, verbosity = checkpoint.folder / self.folder, hub_logging.get_verbosity()
        hub_logging.set_verbosity_error()  # Its report would repeat ours, and list the projection that Wan never uses.
        try:
            model, found = CLIPVisionModel.from_pretrained(
                folder,
                dtype=torch.float32,
                use_safetensors=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        finally:
            hub_logging.set_verbosity(verbosity)
        faults = {
            "missing tensors": found["missing_keys"],
            "surplus tensors": set(found["unexpected_keys"]) - {"visual_projection.weight"},
            "tensors of the wrong shape": [entry[0] for entry in found["mismatched_keys"]],
        }
        if lines := [f"{fault}: {listing(sorted(items), 5)}" for fault, items in faults.items() if items]:
            raise VcoreError("\n  ".join([f"the weights in {folder} do not fit its configuration", *lines]))
        return model.to(runtime.device)

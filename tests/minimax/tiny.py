"""A tiny random MiniMax-H3 checkpoint, saved by diffusers and transformers themselves."""

import json
from pathlib import Path

import torch
from diffusers import (
    AutoencoderKLMiniMaxH3,
    AutoencoderKLMiniMaxH3Audio,
    MiniMaxH3Scheduler,
    MiniMaxH3Transformer3DModel,
)
from tokenizers import pre_tokenizers
from transformers import Qwen2Tokenizer, Qwen2VLImageProcessorPil, Qwen3VLConfig, Qwen3VLForConditionalGeneration

# As in the published network, attention is wider than the stream, and the rotary embedding leaves some channels.
DIT = {
    "num_attention_heads": 3,
    "attention_head_dim": 16,
    "hidden_size": 32,
    "num_layers": 2,
    "num_refiner_layers": 1,
    "ffn_dim": 48,
    "in_channels": 4,
    "audio_in_channels": 6,
    "text_dim": 16,
    "freq_dim": 16,
    "time_embed_hidden_dim": 24,
    "time_embed_dim": 16,
    "rope_freq_dim": 2,
}
VAE = {
    "latent_channels": 4,
    "block_out_channels": (32, 32, 32, 64),
    "layers_per_block": 1,
    "spatial_downsample_factors": (2, 2, 2, 2),
    "temporal_downsample_factors": (1, 2, 2, 1),
    "decoder_num_layers": 2,
    "decoder_num_attention_heads": 2,
    "decoder_attention_head_dim": 16,
    "latents_mean": (0.3, -0.2, 0.1, 0.5),
    "latents_std": (1.2, 0.7, 1.5, 0.9),
}
AUDIO = {
    "encoder_dim": 2,
    "encoder_rates": (4, 5),
    "latent_dim": 24,
    "latent_channels": 6,
    "decoder_dim": 8,
    "decoder_rates": (5, 4),
    "decoder_kernel_sizes": (9, 8),
    "sampling_rate": 800,
    "latents_mean": [0.1, -0.2, 0.3, 0.0, 0.2, -0.1],
    "latents_std": [1.5, 0.8, 1.1, 1.3, 0.9, 1.2],
}
# Building the usual vocoder takes most of a tiny pipeline's time. MiniMax's own layout cannot describe another.
SMALL_VOCODER = {"resblock_kernel_sizes": (3,), "resblock_dilation_sizes": ((3,),)}
SPECIAL = ["<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
CLIP_PIXELS = {"shortest_edge": 1024, "longest_edge": 1 << 20}
FASTH3 = {
    "schema_version": "fasth3-inference-contract-v1",
    "dmd_denoising_steps": [999, 749, 500, 250],
    "attention_backend": "VIDEO_SPARSE_ATTN_H3",
    "vsa_tile_size": 64,
    "vsa_sparsity": 0.9,
}
SIZE = {"height": 64, "width": 96, "num_frames": 22, "num_inference_steps": 2, "seed": 3}


def randomised(module):
    """Norms start at one, and biases and gates at zero, where swapping or dropping them would go unseen."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            elif not name.endswith(("weight_g", "alpha")):
                parameter.normal_(std=parameter[0].numel() ** -0.5)
    return module.eval()


def make_tokenizer():
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *SPECIAL]
    vocabulary = {word: number for number, word in enumerate(words)}
    return Qwen2Tokenizer(vocabulary, [], extra_special_tokens=[*SPECIAL[1:], "<d>"])


def make_text_encoder(tokenizer):
    """The DiT reads layer 50, so there must be more."""
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 51, "vocab_size": len(tokenizer)}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(SPECIAL[1:]), strict=True))
    return randomised(Qwen3VLForConditionalGeneration(Qwen3VLConfig(text_config=text, vision_config=vision, **ids)))


def save_pipeline(folder, **audio):
    torch.manual_seed(0)
    folder, tokenizer = Path(folder), make_tokenizer()
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    parts = {
        "tokenizer": tokenizer,
        "processor": Qwen2VLImageProcessorPil(patch_size=16, min_pixels=1024, max_pixels=1 << 20, **halves),
        "text_encoder": make_text_encoder(tokenizer),
        "transformer": randomised(MiniMaxH3Transformer3DModel(**DIT)),
        "transformer_ref": randomised(MiniMaxH3Transformer3DModel(**DIT)),
        "vae": randomised(AutoencoderKLMiniMaxH3(**VAE)),
        "audio_vae": randomised(AutoencoderKLMiniMaxH3Audio(**AUDIO, **audio)),
        "scheduler": MiniMaxH3Scheduler(shift=12.0),
        "audio_scheduler": MiniMaxH3Scheduler(shift=3.0),
    }
    with torch.no_grad():  # Or most of the sound would be clipped.
        parts["audio_vae"].decoder.conv_post.weight_g.fill_(0.3)
    for name, part in parts.items():
        part.save_pretrained(folder / name)
    (folder / "processor/video_preprocessor_config.json").write_text(json.dumps({"size": CLIP_PIXELS}))
    # The published index, too, names the hub for every part.
    hub = {"pretrained_model_name_or_path": "MiniMaxAI/MiniMax-H3"}
    index = {name: [type(x).__module__.partition(".")[0], type(x).__name__, hub] for name, x in parts.items()}
    (folder / "modular_model_index.json").write_text(json.dumps({"_class_name": "MiniMaxH3ModularPipeline", **index}))
    return folder

"""Tiny random LTX-2 pipelines, saved by diffusers itself. `python -m tests.ltx2.tiny FOLDER` writes a distilled 2.3."""

import sys
from pathlib import Path

import torch
import transformers
from diffusers import (
    AutoencoderKLLTX2Audio,
    AutoencoderKLLTX2Video,
    FlowMatchEulerDiscreteScheduler,
    LTX2Pipeline,
    LTX2TextConnectors,
    LTX2VideoTransformer3DModel,
    LTX2Vocoder,
    LTX2VocoderWithBWE,
)
from diffusers.models.latent_upscaler import LTX2LatentUpsamplerModel
from tokenizers import Tokenizer, models, pre_tokenizers, processors

_FIRST = {
    "in_channels": 4,
    "out_channels": 4,
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "cross_attention_dim": 32,
    "audio_in_channels": 4,
    "audio_out_channels": 4,
    "audio_num_attention_heads": 2,
    "audio_attention_head_dim": 8,
    "audio_cross_attention_dim": 16,
    "num_layers": 2,
    "caption_channels": 16,
    "rope_type": "split",
}
_SWITCHES = ("gated_attn", "audio_gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn")
_LATER = _FIRST | dict.fromkeys(_SWITCHES, True) | {"use_prompt_embeddings": False}
DITS = {"2": _FIRST, "2.3": _LATER, "2.5": _LATER | {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}}
SHIFTING = {"use_dynamic_shifting": True, "shift_terminal": 0.1, "base_shift": 0.95, "max_shift": 2.05}
SHIFTING |= {"base_image_seq_len": 1024, "max_image_seq_len": 4096}


def randomised(module, gain=1.0):
    """Norms start at one, and biases and statistics at zero or one, where swapping or dropping them would go unseen."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if name.endswith(("latents_std", "layer_scalar")):
                tensor.uniform_(0.5, 1.5)
            elif tensor.ndim == 1:
                tensor.add_(0.2 * gain * torch.randn_like(tensor))
            elif name.endswith("mel_basis"):
                tensor.uniform_(0.1, 1)
            elif not name.endswith(("filter", "kernel")):
                tensor.normal_(std=gain * tensor[0].numel() ** -0.5)
    return module.eval()


def make_tokenizer():
    words = ["<pad>", "<eos>", "<bos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.add_special_tokens(words[:3])
    special = {"bos_token": "<bos>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, padding_side="left", **special)


def make_gemma(revision, words):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = sizes | {"vocab_size": words, "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 8}
    text |= {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    if revision == "2.5":
        config = transformers.Gemma4UnifiedConfig(text_config=text | {"global_head_dim": 16})
        return transformers.Gemma4UnifiedForConditionalGeneration(config)
    vision = sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return transformers.Gemma3ForConditionalGeneration(config)


def make_connectors(revision):
    later, config = revision != "2", {"caption_channels": 16, "text_proj_in_factor": 3, "rope_type": "split"}
    for stream, width in (("video", 32 if later else 16), ("audio", 16)):
        sizes = {"num_attention_heads": 2, "attention_head_dim": width // 2, "num_layers": 1}
        config |= {f"{stream}_connector_{name}": x for name, x in (sizes | {"num_learnable_registers": 8}).items()}
        config |= {f"{stream}_gated_attn": later, f"{stream}_hidden_dim": width}
    return LTX2TextConnectors(**config, per_modality_projections=later, proj_bias=later)


def make_vae(revision):
    config = {"latent_channels": 4, "block_out_channels": (8, 8, 16, 16), "layers_per_block": (1,) * 5}
    config |= {"decoder_block_out_channels": (8, 16, 32), "decoder_layers_per_block": (1,) * 4, "decoder_causal": False}
    config |= {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8}
    return AutoencoderKLLTX2Video(**config, decoder_spatial_padding_mode="reflect" if revision == "2" else "zeros")


def make_vocoder(revision):
    config = {"in_channels": 16, "hidden_channels": 8, "resnet_kernel_sizes": [3], "resnet_dilations": [[1, 3]]}
    if revision == "2":
        return LTX2Vocoder(**config, upsample_factors=[20, 12], upsample_kernel_sizes=[20, 12])
    extension = {f"bwe_{name}": value for name, value in config.items()}
    extension |= {"bwe_upsample_factors": [20, 12], "bwe_upsample_kernel_sizes": [20, 12], "num_mel_channels": 8}
    return LTX2VocoderWithBWE(**config, **extension, upsample_factors=[20, 8], upsample_kernel_sizes=[20, 8])


def make_dit(revision, **changes):
    return randomised(LTX2VideoTransformer3DModel(**DITS[revision] | changes))


def make_upsampler(revision):
    sizes = {"in_channels": 4, "mid_channels": 32, "num_blocks_per_stage": 1}
    return randomised(LTX2LatentUpsamplerModel(**sizes, use_rational_resampler=revision == "2"))


def save_pipeline(folder, revision="2.3", distilled=True):
    """The pipeline that was saved, with its upsampler as an attribute."""
    torch.manual_seed(0)
    tokenizer = make_tokenizer()
    audio_vae = AutoencoderKLLTX2Audio(base_channels=4, num_res_blocks=1, latent_channels=2, mel_bins=8)
    pipe = LTX2Pipeline(
        scheduler=FlowMatchEulerDiscreteScheduler(
            **SHIFTING | ({"use_dynamic_shifting": False, "shift_terminal": None} if distilled else {})
        ),
        vae=randomised(make_vae(revision)),
        audio_vae=randomised(audio_vae),
        text_encoder=randomised(make_gemma(revision, len(tokenizer))),
        tokenizer=tokenizer,
        connectors=randomised(make_connectors(revision)),
        transformer=make_dit(revision),
        vocoder=randomised(make_vocoder(revision), 0.5),
    )
    pipe.save_pretrained(folder)
    pipe.upsampler = make_upsampler(revision)
    pipe.upsampler.save_pretrained(Path(folder, "latent_upsampler"))
    pipe.folder = Path(folder)
    return pipe


if __name__ == "__main__":
    save_pipeline(sys.argv[1])

"""Tiny random Wan pipelines, saved by diffusers itself."""

import torch
from diffusers import (
    AutoencoderKLWan,
    FlowMatchEulerDiscreteScheduler,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
    WanVACEPipeline,
    WanVACETransformer3DModel,
)
from transformers import (
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    CLIPVisionModelWithProjection,
    T5Tokenizer,
    UMT5Config,
    UMT5EncoderModel,
)

from vcore_demo import FOLDER

VARIANTS = ("t2v", "i2v", "t2v-experts", "i2v-experts", "ti2v", "euler", "flf2v", "vace", "vace-experts")


def randomised(module):
    """Norms start at one and biases at zero, where swapping or dropping them would go unseen."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim == 1 or name.endswith(("gamma", "scale_shift_table", "pos_embed")):
                parameter.add_(0.2 * torch.randn_like(parameter))
    return module.eval()


def make_vae(residual, width=8):
    channels = 12 if residual else 4
    extra = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    vae = AutoencoderKLWan(
        base_dim=4,
        decoder_base_dim=width,
        z_dim=channels,
        num_res_blocks=1,
        latents_mean=torch.randn(channels).tolist(),
        latents_std=(torch.rand(channels) + 0.5).tolist(),
        **(extra if residual else {}),
    )
    for parameter in vae.parameters():
        if parameter.ndim > 3 and parameter.shape[1] > 1:
            # At the default scale the biases drown the latents, and any of them decode to much the same frames.
            torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    return randomised(vae)


def make_dit(inputs=4, outputs=4, **extra):
    sizes = {"num_attention_heads": 3, "attention_head_dim": 16, "text_dim": 24, "freq_dim": 32, "ffn_dim": 40}
    return randomised(WanTransformer3DModel(in_channels=inputs, out_channels=outputs, num_layers=2, **sizes | extra))


def make_vace():
    sizes = {"num_attention_heads": 3, "attention_head_dim": 16, "text_dim": 24, "freq_dim": 32, "ffn_dim": 40}
    channels = {"in_channels": 4, "out_channels": 4, "vace_in_channels": 72}
    return randomised(WanVACETransformer3DModel(num_layers=3, vace_layers=[0, 2], **channels, **sizes))


def save_pipeline(variant, folder):
    torch.manual_seed(VARIANTS.index(variant))
    tokenizer = T5Tokenizer.from_pretrained(FOLDER / "tokenizer")
    text = UMT5Config(vocab_size=len(tokenizer), d_model=24, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    vae = make_vae(variant == "ti2v")
    parts = {"tokenizer": tokenizer, "text_encoder": randomised(UMT5EncoderModel(text)), "vae": vae}
    parts["scheduler"] = (
        FlowMatchEulerDiscreteScheduler(shift=4.0)
        if variant == "euler"
        else UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    )
    if variant.startswith("vace"):
        second = {"transformer_2": make_vace(), "boundary_ratio": 0.8} if variant.endswith("experts") else {}
        WanVACEPipeline(**parts, transformer=make_vace(), **second).save_pretrained(folder)
        return folder
    latent, image = vae.config.z_dim, variant.startswith(("i2v", "flf2v"))
    inputs, extra = 2 * latent + 4 if image else latent, {}
    if variant in ("i2v", "flf2v"):
        extra = {"image_dim": 16, "added_kv_proj_dim": 48, "pos_embed_seq_len": 34 if variant == "flf2v" else None}
        clip = CLIPVisionConfig(
            hidden_size=16,
            intermediate_size=24,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=28,
            patch_size=7,
        )
        parts["image_encoder"] = randomised(CLIPVisionModelWithProjection(clip))
        parts["image_processor"] = CLIPImageProcessorPil(size={"height": 28, "width": 28}, do_center_crop=False)
    parts["transformer"] = make_dit(inputs, latent, **extra)
    if variant.endswith("experts"):
        parts |= {"transformer_2": make_dit(inputs, latent), "boundary_ratio": 0.8}
    pipeline = (WanImageToVideoPipeline if image else WanPipeline)(**parts, expand_timesteps=variant == "ti2v")
    pipeline.save_pretrained(folder, max_shard_size="100KB" if variant != "euler" else "1GB")
    return folder

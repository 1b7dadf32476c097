"""A tiny Stable Diffusion 3 that diffusers itself saves."""

import string

import torch

SIZE = {"height": 16, "width": 16, "num_frames": 3}


def save_sd3(folder, t5=True):
    """With T5 it is laid out as 3.5 Medium, with norms of queries and keys and a second attention. Without, as 3."""
    import diffusers
    import transformers

    torch.manual_seed(0)
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocab = {token: number for number, token in enumerate(["!", *letters, "<|startoftext|>", "<|endoftext|>"])}
    parts = {"text_encoder_3": None, "tokenizer_3": None}
    for suffix, width, pad in (("", 8, "<|endoftext|>"), ("_2", 12, "!")):
        config = transformers.CLIPTextConfig(
            vocab_size=55, hidden_size=width, intermediate_size=16, projection_dim=width, num_hidden_layers=2,
            num_attention_heads=2, max_position_embeddings=12, bos_token_id=53, eos_token_id=54,
        )  # fmt: skip
        parts[f"text_encoder{suffix}"] = transformers.CLIPTextModelWithProjection(config)
        parts[f"tokenizer{suffix}"] = transformers.CLIPTokenizer(vocab, [], pad_token=pad, model_max_length=12)
    if t5:
        pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)]
        config = transformers.T5Config(
            vocab_size=30, d_model=24, d_kv=4, d_ff=16, num_layers=1, num_heads=2, feed_forward_proj="gated-gelu"
        )
        parts |= {"text_encoder_3": transformers.T5EncoderModel(config)}
        parts |= {"tokenizer_3": transformers.T5Tokenizer(pieces, extra_ids=0)}
    parts["transformer"] = diffusers.SD3Transformer2DModel(
        sample_size=8, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=24, caption_projection_dim=32, pooled_projection_dim=20, pos_embed_max_size=16,
        **({"dual_attention_layers": (0,), "qk_norm": "rms_norm"} if t5 else {}),
    )  # fmt: skip
    parts["vae"] = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8), latent_channels=4, norm_num_groups=2, scaling_factor=1.5305, shift_factor=0.0609,
        use_quant_conv=False, use_post_quant_conv=False,
    )  # fmt: skip
    for module in filter(lambda part: isinstance(part, torch.nn.Module), parts.values()):
        for parameter in (x for x in module.parameters() if x.ndim == 1):
            parameter.data += 0.1 * torch.randn_like(parameter)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    diffusers.StableDiffusion3Pipeline(scheduler=scheduler, **parts).save_pretrained(folder)
    return folder


def save_model(base, folder, **additions):
    from vcore_matdiff.initial import write_initial
    from vcore_matdiff.spec import Additions

    write_initial(base, folder, Additions(**{"rank": 32, "max_sequence_length": 12, **additions}))
    return folder

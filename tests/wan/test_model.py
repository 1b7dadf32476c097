"""The published configurations on the meta device, and the DMD sampler."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file
from transformers import T5Tokenizer

import vcore
from tests.helpers import SMALL, edit_json, error, picture
from vcore.checkpoint import Checkpoint
from vcore_wan import names
from vcore_wan.dit import WanDiT
from vcore_wan.model import Wan
from vcore_wan.spec import DiTConfig, VAEConfig
from vcore_wan.vae.decoder import WanDecoder

NETS = {
    "1.3B": {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960},
    "14B": {},
    "14B CLIP": {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
    "14B I2V": {"in_channels": 36},
    "5B": {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48},
}
VAE_21 = {"latents_mean": [0] * 16, "latents_std": [1] * 16}
VAE_22 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "in_channels": 12, "out_channels": 12}
VAE_22 |= {"patch_size": 2, "is_residual": True, "latents_mean": [0] * 48, "latents_std": [1] * 48}


def shapes(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


def assert_round_trip(table, ours, theirs):
    ours, theirs = ours.state_dict(), {n: x for n, x in theirs.state_dict().items() if not table.is_unused(n)}
    assert shapes(table.to_stored(ours)) == shapes(theirs)
    assert shapes(table.from_stored(theirs, ours)) == shapes(ours)


@pytest.mark.parametrize("net", NETS)
def test_full_size_dit_names_round_trip(net):
    with torch.device("meta"):
        assert_round_trip(names.DIT, WanDiT(DiTConfig(**NETS[net])), WanTransformer3DModel(**NETS[net]))


@pytest.mark.parametrize("config", [VAE_21, VAE_22])
def test_full_size_decoder_names_round_trip(config):
    with torch.device("meta"):
        ours = WanDecoder(VAEConfig(**config))
        assert_round_trip(names.decoder(ours.config.is_residual), ours, AutoencoderKLWan(**config))


def test_unsupported_architectures_are_refused(checkpoint):
    edit_json(checkpoint / "transformer/config.json", in_channels=48)
    with pytest.raises(vcore.VcoreError, match="48 channels in"):
        Wan(Checkpoint.open(checkpoint))
    edit_json(checkpoint / "transformer/config.json", in_channels=4, qk_norm="rms_norm")
    with pytest.raises(vcore.VcoreError, match="qk_norm"):
        Wan(Checkpoint.open(checkpoint))


def test_the_published_i2v_tensor_names_load(tiny, tmp_path):
    """Those files hold an unused norm, and were saved when CLIP's names had a prefix."""
    folder = shutil.copytree(tiny("i2v"), tmp_path / "old")
    shard = next(folder.glob("transformer/*.safetensors"))
    save_file(load_file(shard) | {"blocks.0.attn2.norm_added_q.weight": torch.ones(48)}, shard)
    clip = folder / "image_encoder/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(clip).items()}
    assert "vision_model.post_layernorm.bias" in tensors
    assert len(vcore.load(folder).generate("a ball", **SMALL, image=picture()).frames) == 5
    del tensors["vision_model.post_layernorm.bias"]
    save_file(tensors, clip)
    with pytest.raises(vcore.VcoreError, match=r"missing tensors: .*post_layernorm.bias"):
        vcore.load(folder)


def test_a_batch_with_a_timestep_a_frame_matches_diffusers(tiny):
    from vcore.attention import Attention, Case, Geometry
    from vcore.dense import Dense

    dit, oracle = vcore.load(tiny(), device="cpu").part("dit"), WanPipeline.from_pretrained(tiny()).transformer
    latents, timesteps, text = torch.randn(2, 4, 3, 4, 6), torch.rand(2, 3) * 1000, torch.randn(2, 5, 24)
    text[0, 2:] = 0
    plan = Dense().plan(Case(Geometry((3, 2, 3), 2, 3, 16), torch.device("cpu"), torch.float32))
    expected = oracle(latents, timesteps.repeat_interleave(6, 1), F.pad(text, (0, 0, 0, 507))).sample
    assert error(dit(latents, timesteps, dit.context(text), Attention(Dense(), plan)), expected) < 1e-5


@torch.no_grad()
def test_a_dmd_checkpoint_samples_as_fastvideo_does_with_no_flags(checkpoint):
    oracle = WanPipeline.from_pretrained(checkpoint)
    text = oracle.encode_prompt("a ball", do_classifier_free_guidance=False, max_sequence_length=512)[0]
    generator, clean = torch.Generator().manual_seed(5), 0
    for timestep, sigma in ((1000, 1), (757, 0.7567567), (522, 0.5217391)):
        noisy = (1 - sigma) * clean + sigma * torch.randn(1, 2, 4, 4, 6, generator=generator).transpose(1, 2)
        clean = noisy - sigma * oracle.transformer(noisy, torch.tensor([timestep]), text).sample

    edit_json(checkpoint / "model_index.json", _class_name="WanDMDPipeline")
    pipe, size = vcore.load(checkpoint, device="cpu"), {"height": 32, "width": 48, "num_frames": 5}
    assert error(pipe.generate("a ball", seed=5, **size).latents, clean) < 1e-5
    assert pipe.request("", timesteps=[1000]).num_inference_steps == 1
    with pytest.raises(vcore.VcoreError, match=r"expected 3, one for each .* \(1000, 757, 522\), found 4"):
        pipe.request("", num_inference_steps=4)


def test_a_tokenizer_of_another_model_is_named(checkpoint):
    tokenizer = T5Tokenizer.from_pretrained(checkpoint / "tokenizer")
    tokenizer.add_tokens("zebra")
    tokenizer.save_pretrained(checkpoint / "tokenizer")
    with pytest.raises(vcore.VcoreError, match=f"different models: it gave the token {len(tokenizer) - 1}"):
        vcore.load(checkpoint).generate("a zebra", **SMALL)

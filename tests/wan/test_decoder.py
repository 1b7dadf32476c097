import math

import pytest
import torch
from diffusers import AutoencoderKLWan

import vcore
from tests.helpers import DEVICE, KERNEL_DTYPES, error
from tests.wan.tiny import make_vae, randomised
from vcore import hopper
from vcore.layers import fuse
from vcore_demo import FOLDER
from vcore_wan import names
from vcore_wan.model import Wan
from vcore_wan.spec import VAEConfig
from vcore_wan.vae import int8
from vcore_wan.vae.decoder import WanDecoder


def decoder_of(vae, dtype, fused, is_int8=False):
    decoder = WanDecoder(VAEConfig(**vae.config), is_int8)
    decoder.load_state_dict(names.decoder(vae.config.is_residual).from_stored(vae.state_dict(), decoder.state_dict()))
    decoder.to(DEVICE).prepare(dtype)
    fuse(decoder, fused)
    return decoder


@torch.no_grad()
def assert_decodes_as_diffusers(vae, dtype, fused, size):
    latents = torch.randn(1, vae.config.z_dim, 4, *size)
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    expected = vae.decode(latents * std + mean).sample[0].movedim(0, -1)
    decoder, cache = decoder_of(vae, dtype, fused), {}
    chunks = [chunk for part in latents.to(DEVICE).split([1, 2, 1], 2) for chunk in decoder.decode(part, cache)]
    assert error(torch.cat(chunks).clamp(-1, 1), expected) < max(6 * torch.finfo(dtype).eps, 2e-5)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_decoding_in_pieces_matches_diffusers(residual, fused, dtype):
    torch.manual_seed(0)
    assert_decodes_as_diffusers(make_vae(residual, 12), dtype, fused, (1, 3))


@pytest.mark.gpu
@pytest.mark.parametrize(("residual", "width"), [(False, 96), (True, 256)])
def test_the_published_widths_match_diffusers(residual, width):
    torch.manual_seed(0)
    assert_decodes_as_diffusers(make_vae(residual, width), torch.bfloat16, True, (3, 5))


@torch.no_grad()
def test_what_is_kept_between_chunks_does_not_grow():
    decoder, cache, sizes = decoder_of(make_vae(False), torch.float32, False), {}, []
    for _ in decoder.decode(torch.randn(1, 4, 6, 2, 2, device=DEVICE), cache):
        sizes.append(sum(tensor.untyped_storage().nbytes() for tensor in cache.values()))
    assert len(set(sizes[1:])) == 1


def psnr(actual, expected):
    return 10 * math.log10(4 / float((actual.float().cpu() - expected.float().cpu()).square().mean()))


def decoded(decoder, latents):
    with torch.no_grad():
        return torch.cat(list(decoder.decode(latents.to(DEVICE), {})))


@pytest.mark.parametrize("dim_mult", [[1, 1, 1, 1], [1, 4, 4, 4], [2, 2, 2, 1]])
@torch.no_grad()
def test_every_shape_of_the_path_around_a_level(dim_mult):
    torch.manual_seed(0)
    config = {**make_vae(True).config, "dim_mult": dim_mult}
    assert_decodes_as_diffusers(randomised(AutoencoderKLWan.from_config(config)), torch.float32, False, (1, 2))


@torch.no_grad()
def test_int8_keeps_38_db_on_the_demo():
    coarse = torch.rand(1, 3, 2, 5, 5, generator=torch.Generator().manual_seed(0)) * 2 - 1
    vae = AutoencoderKLWan.from_pretrained(FOLDER / "vae")
    latents = vae.encode(torch.nn.functional.interpolate(coarse, (9, 48, 48))).latent_dist.mode()
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    exact, rounded = (
        decoded(
            vcore.Pipeline("demo", device=DEVICE, dtype="float32", model_options=options).part("decoder"),
            (latents - mean) / std,
        )
        for options in ({}, {"decoder_precision": "int8"})
    )
    assert 38 < psnr(rounded, exact) < 70


@pytest.mark.gpu
@pytest.mark.parametrize(("residual", "width"), [(False, 96), (True, 128)])
def test_int8_at_full_width_is_near_the_exact_decode(residual, width):
    torch.manual_seed(0)
    vae = make_vae(residual, width)
    latents = torch.randn(1, vae.config.z_dim, 3, 3, 5)
    exact, rounded = (decoded(decoder_of(vae, torch.bfloat16, True, is_int8), latents) for is_int8 in (False, True))
    assert 0 < error(rounded, exact) < 0.08


@pytest.mark.parametrize("channels", [16, 96, 192, 384, 1024])
def test_int8_does_not_clip_a_pixel_that_lies_in_one_channel(channels):
    torch.manual_seed(0)
    gamma, weight = torch.randn(channels).exp(), torch.randn(64, channels, 1, 1, 1)
    x, gain = torch.nn.functional.silu(torch.diag(gamma) * channels**0.5), int8.gain(gamma)
    rounded, steps = int8.weights(weight, gain)
    product = int8.activations(x, gain).float() @ rounded.flatten(1).float().T * steps
    assert error(product, x @ weight.flatten(1).T) < 0.02


@pytest.mark.parametrize(
    ("is_hopper", "dtype", "offer"),
    [(True, "bfloat16", {"decoder_precision": "int8"}), (True, "float32", None), (False, "bfloat16", None)],
)
def test_fast_offers_int8_only_where_it_has_a_kernel(monkeypatch, is_hopper, dtype, offer):
    runtime = vcore.Pipeline("demo", device="cpu", dtype=dtype).runtime
    monkeypatch.setattr(hopper, "available", lambda device: is_hopper)
    assert Wan.fast(runtime) == offer

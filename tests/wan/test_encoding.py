"""The VAE's encoder: it matches diffusers', skips only what repeats, and keeps its precision beside a 16-bit DiT."""

import pytest
import torch
from diffusers import AutoencoderKLWan

import vcore
from tests.helpers import DEVICE, error
from tests.wan.tiny import make_vae, randomised
from vcore.decoding import exact_convolutions
from vcore.layers import fuse
from vcore.trainable import Encoders
from vcore_demo import FOLDER
from vcore_wan import names
from vcore_wan.spec import VAEConfig
from vcore_wan.vae.encoder import WanEncoder


def encoded(folder, pixels, dtype):
    pipe = vcore.Pipeline(folder, device=DEVICE, dtype=dtype)
    with torch.device("meta"):
        part = pipe.model.trainable().parts(pipe.runtime)["vae_encoder"]
    encoders = Encoders({"vae_encoder": part.load(pipe.checkpoint, pipe.runtime)}, pipe.runtime)
    with torch.no_grad():
        return pipe.model.trainable().normalise(pipe.model.trainable().encode_video(pixels, encoders))


@pytest.mark.parametrize("family", ["demo", "hunyuan", "stepvideo"])
def test_latents_are_within_three_thousandths_of_float32(family, request):
    folder = FOLDER if family == "demo" else request.getfixturevalue(family)
    coarse = torch.rand(1, 3, 3, 6, 6, generator=torch.Generator().manual_seed(0)) * 2 - 1
    pixels = torch.nn.functional.interpolate(coarse, (17, 32, 32), mode="trilinear")[0]
    assert error(encoded(folder, pixels, "bfloat16"), encoded(folder, pixels, "float32")) < 3e-3


def test_an_image_is_encoded_in_float32_too(tiny):
    assert vcore.load(tiny("i2v"), dtype="bfloat16").part("vae_encoder").dtype == torch.float32


@pytest.fixture(autouse=True)
def exactly():
    torch.manual_seed(0)
    with torch.no_grad(), exact_convolutions():
        yield


def encoder_of(vae, tries_float16=False):
    encoder = WanEncoder(VAEConfig(**vae.config))
    encoder.load_state_dict(names.VAE_ENCODER.from_stored(vae.state_dict(), encoder.state_dict()))
    encoder.to(DEVICE).prepare(torch.float32, tries_float16)
    return encoder


def assert_encodes_as_diffusers(vae, encoder, given, frames, limit, size=(32, 48)):
    pixels = torch.rand(3, given, *size) * 2 - 1
    expected = vae.encode(pixels[None, :, torch.arange(frames).clamp_max(given - 1)]).latent_dist.mode()[0]
    actual = encoder.encode(pixels.to(DEVICE), frames)
    errors = [error(*pair) for pair in zip(actual.unbind(1), expected.unbind(1), strict=True)]
    assert all(found < limit for found in errors), f"by latent frame: {errors}"


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(("given", "frames"), [(1, 1), (9, 9), (2, 101), (5, 41)])
def test_a_clip_that_ends_in_a_still_matches_diffusers(residual, given, frames):
    vae = make_vae(residual)
    assert_encodes_as_diffusers(vae, encoder_of(vae), given, frames, 1e-5)


@pytest.mark.parametrize("residual", [False, True])
def test_the_fused_encoder_matches_diffusers(residual):
    vae = make_vae(residual)
    fuse(encoder := encoder_of(vae))
    assert_encodes_as_diffusers(vae, encoder, 2, 17, 1e-5, size=(16, 16))


def test_a_still_is_not_encoded_again_at_full_size():
    encoder, calls = encoder_of(make_vae(False)), []
    encoder.encoder.conv_in.register_forward_hook(lambda *_: calls.append(None))
    assert encoder.encode(torch.rand(3, 2, 16, 16, device=DEVICE), 81).shape[1] == 21
    assert len(calls) == 3


def test_float16_is_within_three_thousandths_on_the_demo():
    vae = AutoencoderKLWan.from_pretrained(FOLDER / "vae")
    assert_encodes_as_diffusers(vae, encoder_of(vae, tries_float16=True), 2, 9, 3e-3)


def test_an_overflow_in_float16_falls_back_to_float32():
    vae = make_vae(False)
    vae.encoder.conv_in.weight *= 1e5
    assert_encodes_as_diffusers(vae, encoder_of(vae, tries_float16=True), 5, 5, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("gain", "limit"), [(1, 3e-3), (1e6, 1e-4)], ids=["float16", "overflow"])
def test_the_kernels_at_the_published_width(gain, limit):
    vae = randomised(AutoencoderKLWan(num_res_blocks=1, decoder_base_dim=4))
    vae.encoder.conv_in.weight *= gain
    encoder = encoder_of(vae, tries_float16=True)
    fuse(encoder)
    assert_encodes_as_diffusers(vae, encoder, 2, 13, limit)

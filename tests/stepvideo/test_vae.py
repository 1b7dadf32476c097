"""What the golden vectors do not reach."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.helpers import DEVICE, error
from tests.stepvideo.tiny import VAE
from vcore import VcoreError
from vcore_stepvideo.spec import VAEConfig
from vcore_stepvideo.vae.decoder import StepVideoDecoder
from vcore_stepvideo.vae.encoder import StepVideoEncoder
from vcore_stepvideo.vae.layers import GroupNorm, to_channels_last


@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-4), (torch.bfloat16, 4e-3)])
@torch.no_grad()
def test_the_group_norm_keeps_its_precision_far_from_zero(dtype, most):
    x = (torch.randn(2, 96, 128, 8, device=DEVICE) + 20).to(dtype)
    assert error(GroupNorm(2, 8).to(DEVICE)(x), F.group_norm(x.double().movedim(-1, 1), 2).movedim(1, -1)) < most


def test_encoding_takes_a_batch_and_samples_only_when_asked():
    encoder, pixels = StepVideoEncoder(VAEConfig(**VAE)), torch.rand(2, 3, 17, 16, 32) * 2 - 1
    mean, log_variance = encoder(pixels).chunk(2, 1)
    assert mean.shape == (2, 4, 3, 1, 2) and torch.equal(encoder.encode(pixels[1:]), mean[1:])
    noise = torch.randn(mean.shape, generator=torch.Generator().manual_seed(3))
    assert (
        error(encoder.encode(pixels, torch.Generator().manual_seed(3)), mean + log_variance.exp().sqrt() * noise) < 1e-6
    )
    for wrong in (pixels[:, :, :5], pixels[..., :24], pixels[0]):
        with pytest.raises(VcoreError, match="1 or a multiple of 17 frames"):
            encoder(wrong)


def test_a_clip_in_several_calls_is_refused_rather_than_left_with_a_seam():
    decoder, latents, cache = StepVideoDecoder(VAEConfig(**VAE)), torch.randn(1, 4, 3, 1, 1), {}
    assert len(next(decoder.decode(latents, cache))) == 17
    with pytest.raises(VcoreError, match="all latents at once"):
        next(decoder.decode(latents, cache))


@pytest.mark.gpu
def test_the_published_widths_decode_in_bfloat16_on_memory_efficient_attention():
    torch.manual_seed(0)
    with torch.device("cuda"):
        decoder, latents = StepVideoDecoder(VAEConfig()), torch.randn(1, 64, 6, 3, 5)
    to_channels_last(decoder)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        exact = torch.cat(list(decoder.decode(latents, {})))
        assert 0 < error(torch.cat(list(decoder.bfloat16().decode(latents, {}))), exact) < 0.05

import pytest
import torch

from tests.helpers import DEVICE, KERNEL_DTYPES, error
from tests.wan.tiny import make_vae
from vcore.layers import fuse
from vcore_wan import names
from vcore_wan.spec import VAEConfig
from vcore_wan.vae.decoder import WanDecoder


def decoder_of(vae, dtype, fused):
    decoder = WanDecoder(VAEConfig(**vae.config))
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

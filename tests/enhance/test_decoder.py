import pytest
import torch
import torch.nn.functional as F

from tests.helpers import error
from vcore_enhance.taehv import decoder as module
from vcore_enhance.taehv.decoder import TinyDecoder
from vcore_enhance.taehv.files import read_decoder, write_random
from vcore_enhance.taehv.layout import Layout
from vcore_enhance.taehv.naive import NaiveDecoder

SIZES = {
    "taew2_1": {"channels": 16},
    "taew2_2": {"channels": 48, "patch": 2},
    "taeltx_2": {"channels": 128, "patch": 4, "growth": (2, 2, 2)},
}


def frame_by_frame(tensors, layout, latents):
    """The format as its description has it, in the order of its layers' numbers."""

    def conv(name, x):
        weight = tensors[f"decoder.{name}.weight"].float()
        bias = tensors.get(f"decoder.{name}.bias", torch.zeros(len(weight)))
        return F.conv2d(x, weight, bias.float(), padding="same")

    def block(n, x, before):
        inner = conv(f"{n}.conv.2", conv(f"{n}.conv.0", torch.cat([x, before])).relu()).relu()
        return (x + conv(f"{n}.conv.4", inner)).relu()

    frames = [conv(1, 3 * torch.tanh(x / 3)).relu() for x in latents[0].unbind(1)]
    for start in (3, 9, 15):
        for n in range(start, start + 3):
            frames = [block(n, x, frames[at - 1] if at else 0 * x) for at, x in enumerate(frames)]
        frames = [x.repeat_interleave(2, 1).repeat_interleave(2, 2) for x in frames]
        frames = [conv(start + 5, copy) for x in frames for copy in conv(f"{start + 4}.conv", x).split(len(x))]
    pixels = torch.stack([F.pixel_shuffle(conv(22, x.relu()), layout.patch) for x in frames])
    return pixels[layout.time_stride - 1 :].movedim(1, -1)


def both(file, device="cpu", dtype=torch.float32):
    layout, tensors = read_decoder(file)
    naive = NaiveDecoder(layout).requires_grad_(False)
    naive.load_state_dict(tensors)
    return naive, TinyDecoder(layout).load(tensors, torch.device(device), dtype)


def noise(*shape):
    return 2 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("sizes", [*SIZES.values(), {"widths": (7, 6, 5, 3)}], ids=[*SIZES, "odd widths"])
def test_both_decoders_follow_the_format(tae, sizes):
    naive, fast = both(file := tae(**sizes))
    layout, latents = naive.layout, noise(1, naive.layout.channels, 3, 3, 5)
    assert layout == Layout(**{"channels": 4, "widths": (16, 8, 8, 8), **sizes})
    expected = 2 * frame_by_frame(read_decoder(file)[1], layout, latents) - 1
    assert expected.shape == (1 + 2 * layout.time_stride, 3 * layout.space_stride, 5 * layout.space_stride, 3)
    assert error(2 * naive(torch.cat([-latents, latents]))[1] - 1, expected) < 1e-5
    assert error(torch.cat(list(fast.decode(latents, {}))), expected) < 1e-5


@pytest.mark.parametrize("positions", [1, 40, 10**6])
def test_a_stream_gives_the_clips_frames_and_remembers_no_more_as_it_goes(tae, positions, monkeypatch):
    monkeypatch.setattr(module, "POSITIONS", positions)
    (naive, fast), latents, cache, frames, remembered = both(tae()), noise(1, 4, 8, 4, 5), {}, [], set()
    for block in latents.split([1, 3, 4], 2):
        frames += fast.decode(block, cache)
        remembered.add(sum(x.untyped_storage().nbytes() for x in cache.values()))
    assert error(torch.cat(frames), 2 * naive(latents)[0] - 1) < 1e-5
    assert len(remembered) == 1 and max(map(len, frames)) == {1: 4, 40: 8, 10**6: 16}[positions]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.float32, 1e-4)])
@pytest.mark.parametrize("sizes", [*SIZES.values(), {"widths": (48, 32, 16, 16)}], ids=[*SIZES, "demo"])
def test_the_fused_convolutions_match(tmp_path, sizes, dtype, tolerance):
    naive, fast = both(write_random(tmp_path / "full.safetensors", Layout(**sizes)), "cuda", dtype)
    latents, cache = noise(1, naive.layout.channels, 3, 5, 7), {}
    frames = [chunk for block in latents.cuda().split([1, 2], 2) for chunk in fast.decode(block, cache)]
    assert error(torch.cat(frames), 2 * naive(latents)[0] - 1) < tolerance

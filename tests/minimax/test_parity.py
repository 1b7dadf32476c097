"""Each task against diffusers, from the same seed."""

import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import references as theirs
from diffusers.modular_pipelines.minimax_h3.modular_pipeline import resolve_canvas_size
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

import vcore
from tests.helpers import levels_apart, picture
from tests.minimax.oracle import assert_matches
from tests.minimax.tiny import CLIP_PIXELS, SIZE
from vcore.decoding import to_uint8
from vcore.media.inputs import Clip
from vcore.media.sound import Sound
from vcore_minimax import presets
from vcore_minimax.vae.decoder import PIXEL_MEAN, PIXEL_STD
from vcore_minimax.vae.tiles import tile_starts

PROMPT = "a red ball <d>hello"


def test_text(pipe, oracle):
    settings = SIZE | {"num_frames": 39, "num_inference_steps": 3}
    assert_matches(pipe.generate(PROMPT, **settings), oracle, PROMPT, **settings)


@pytest.mark.parametrize("names", [["image"], ["last_image"], ["image", "last_image"]], ids=" and ".join)
def test_key_frames(pipe, oracle, names):
    settings = SIZE | dict(zip(names, [picture(40, 60), picture(75, 50)], strict=False))
    assert_matches(pipe.generate(PROMPT, **settings), oracle, PROMPT, **settings)


def test_references(folder, oracle, monkeypatch):
    for ours, name, value in (
        ("SHORT_SIDE", "canvas_short_edge", 32),
        ("REFERENCE_SIDE", "reference_image_short_edge", 64),
    ):
        monkeypatch.setattr(presets, ours, value)
        oracle.register_to_config(**{name: value})
    random = np.random.default_rng(0)
    long, short = (random.integers(0, 256, shape, np.uint8) for shape in ((45, 20, 44, 3), (21, 64, 32, 3)))
    stereo, mono = (random.uniform(-1, 1, shape).astype(np.float32) for shape in ((2, 2000), (1, 500)))
    ours = [picture(50, 80), (Clip(long, 30), Sound(stereo, 800)), Sound(mono, 800), Clip(short, 18)]
    same = [
        theirs.MiniMaxH3ImageReference(ours[0]),
        theirs.MiniMaxH3VideoReference(long, 30, torch.tensor(stereo), 800),
        theirs.MiniMaxH3AudioReference(torch.tensor(mono), 800),
        theirs.MiniMaxH3VideoReference(short, 18),
    ]
    settings = SIZE | {"num_frames": 39}
    pipe = vcore.load(folder, device="cpu", model_options={"task": "ref2va"})
    assert_matches(pipe.generate(PROMPT, references=ours, **settings), oracle, PROMPT, references=same, **settings)


@torch.no_grad()
def test_decoding_in_tiles(pipe, oracle):
    latents = torch.randn(1, 4, 7, 18, 30, generator=torch.Generator().manual_seed(0))
    mean, std = torch.tensor([oracle.vae.config.latents_mean, oracle.vae.config.latents_std]).view(2, -1, 1, 1, 1)
    pixels = oracle.vae.decode(latents * std + mean).sample[0].permute(1, 2, 3, 0)
    expected = to_uint8(2 * (pixels * torch.tensor(PIXEL_STD) + torch.tensor(PIXEL_MEAN)) - 1)
    found = to_uint8(torch.cat(list(pipe.part("decoder").decode(latents, {}))))
    assert levels_apart(found.numpy(), expected.numpy()) <= 1


@given(st.integers(1, 300))
def test_tiles_lie_where_diffusers_puts_them(oracle, latents):
    assert [16 * start for start in tile_starts(latents, 16, 4)] == oracle.vae._split_tiles(16 * latents, 256, 64)[0]


@pytest.mark.parametrize("shape", [(6, 448, 640), (2, 64, 96), (14, 512, 256)])
def test_a_clips_frames_share_its_pixels(pipe, shape):
    limits = CLIP_PIXELS["shortest_edge"], CLIP_PIXELS["longest_edge"]
    sights = pipe.part("processor").clip(np.zeros((*shape, 3), np.uint8))
    assert len(sights) == shape[0] // 2
    assert tuple(16 * side for side in sights[0].grid) == smart_resize(*shape, 2, 32, *limits)


@pytest.mark.parametrize("shape", [(100, 100), (90, 160), (400, 100), (300, 400), (100, 235)])
def test_an_image_sets_the_size(pipe, shape):
    request = pipe.request("", image=picture(*shape))
    assert (request.height, request.width) == resolve_canvas_size(*shape[::-1], 32, 768, 768 * 1344)

"""diffusers' pipeline on a tiny checkpoint."""

import numpy as np
import torch
from diffusers import (
    AutoencoderKLMiniMaxH3,
    AutoencoderKLMiniMaxH3Audio,
    MiniMaxH3Blocks,
    MiniMaxH3ModularPipeline,
    MiniMaxH3Scheduler,
    MiniMaxH3Transformer3DModel,
)
from transformers import Qwen2Tokenizer, Qwen2VLImageProcessorPil, Qwen3VLForConditionalGeneration

from tests.helpers import levels_apart


class VideoProcessor:
    """Stands in for Qwen3VLVideoProcessor, which needs torchvision, on clips that need no resizing."""

    temporal_patch_size = 2

    def __call__(self, videos, **_):
        patches, grids = [], []
        for video in videos:
            pixels = torch.tensor(np.concatenate([video, video[-1:]])[: len(video) + len(video) % 2]) / 127.5 - 1
            grids.append((len(pixels) // 2, pixels.shape[1] // 16, pixels.shape[2] // 16))
            cut = pixels.view(grids[-1][0], 2, grids[-1][1] // 2, 2, 16, grids[-1][2] // 2, 2, 16, 3)
            patches.append(torch.einsum("tfhiywjxc->thwijcfyx", cut).reshape(-1, 3 * 2 * 16 * 16))
        return {"pixel_values_videos": torch.cat(patches), "video_grid_thw": torch.tensor(grids)}


class Processor:
    """Stands in for Qwen3VLProcessor, likewise."""

    def __init__(self, folder, config):
        self.image_processor, self.video_processor = Qwen2VLImageProcessorPil.from_pretrained(folder), VideoProcessor()
        self._kinds = {config.image_token_id: 1, config.video_token_id: 2}

    def create_mm_token_type_ids(self, batch):
        return [[self._kinds.get(token, 0) for token in ids] for ids in batch]


class Oracle(MiniMaxH3ModularPipeline):
    min_duration = 0


def load_oracle(folder):
    pipe = Oracle(MiniMaxH3Blocks())
    kinds = {
        "tokenizer": Qwen2Tokenizer,
        "text_encoder": Qwen3VLForConditionalGeneration,
        "transformer": MiniMaxH3Transformer3DModel,
        "transformer_ref": MiniMaxH3Transformer3DModel,
        "vae": AutoencoderKLMiniMaxH3,
        "audio_vae": AutoencoderKLMiniMaxH3Audio,
        "scheduler": MiniMaxH3Scheduler,
        "audio_scheduler": MiniMaxH3Scheduler,
    }
    for name, kind in kinds.items():
        setattr(pipe, name, kind.from_pretrained(folder / name))
    pipe.processor = Processor(folder / "processor", pipe.text_encoder.config)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def assert_matches(video, oracle, prompt, seed, num_inference_steps, **settings):
    """diffusers counts one more step."""
    generator, steps = torch.Generator().manual_seed(seed), num_inference_steps + 1
    state = oracle(prompt=prompt, generator=generator, num_inference_steps=steps, output_type="np", **settings)
    frames, sound = (state.get("videos")[0] * 255).round(), state.get("audio")[0].numpy()
    torch.testing.assert_close(video.latents.cpu(), state.get("latents"), atol=1e-4, rtol=0)
    assert frames.std() > 10
    assert levels_apart(video.frames, frames) <= 1
    assert 0.01 < sound.std() < 0.7
    assert video.sound.rate == state.get("sampling_rate")
    np.testing.assert_allclose(video.sound.samples, sound, atol=1e-3)

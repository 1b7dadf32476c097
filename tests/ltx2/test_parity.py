"""vcore against diffusers, end to end, from the same seed."""

import copy
import shutil

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.ltx2 import utils
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.video_processor import VideoProcessor
from PIL import Image
from safetensors.torch import save_file

import vcore
from tests.helpers import DEVICE, error, levels_apart, picture
from tests.ltx2 import tiny
from vcore_ltx2 import presets

REVISIONS = ["2", "2.3", "2.5"]
SIZE = {"prompt": " a red ball ", "height": 64, "width": 96, "num_frames": 17, "max_sequence_length": 32}
LARGE = SIZE | {"height": 128, "width": 192}
GUIDED = {"num_inference_steps": 3, "negative_prompt": "blurred"}
UNGUIDED = {"guidance_scale": 1, "stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0}
UNGUIDED |= {f"audio_{name}": value for name, value in UNGUIDED.items()}
FIRST, LAST = picture(51, 70), picture(80, 90).transpose(Image.Transpose.ROTATE_180)


def load(folder, **options):
    return vcore.load(folder, device=DEVICE, dtype="float32", **options)


def sample(oracle, generator, image=None, last_image=None, fps=24, **settings):
    """The latents from whichever of diffusers' pipelines has the task. They are not normalised."""
    kind = diffusers.LTX2Pipeline
    if last_image:
        images = [(x, index) for x, index in ((image, 0), (last_image, -1)) if x]
        kind, settings["conditions"] = diffusers.LTX2ConditionPipeline, [LTX2VideoCondition(x, i) for x, i in images]
    elif image:
        kind, settings["image"] = diffusers.LTX2ImageToVideoPipeline, image
    pipe = kind(**{name: part for name, part in oracle.components.items() if part is not None})
    pipe.set_progress_bar_config(disable=True)
    settings = {"spatio_temporal_guidance_blocks": [1], "frame_rate": fps} | settings
    return pipe(**settings, generator=generator, output_type="latent", return_dict=False)


def seeded():
    return torch.Generator().manual_seed(7)


@torch.no_grad()
def assert_matches(video, oracle, latents, audio):
    vae = oracle.vae
    assert error(video.latents, oracle._normalize_latents(latents, vae.latents_mean, vae.latents_std)) < 1e-4
    pixels = oracle.video_processor.postprocess_video(vae.decode(latents).sample, "np")[0]
    assert levels_apart(video.frames, (pixels * 255).round().astype(np.uint8)) <= 1
    sound = oracle.vocoder(oracle.audio_vae.decode(audio).sample)[0]
    assert error(torch.from_numpy(video.sound.samples), sound) < 1e-3
    assert np.abs(video.sound.samples - sound.numpy()).max() < 1e-3
    assert video.sound.rate == oracle.vocoder.config.output_sampling_rate
    assert video.frames.std() > 10
    assert video.sound.samples.std(1).min() > 0.01


@pytest.mark.parametrize("revision", REVISIONS)
@pytest.mark.parametrize("images", [{}, {"image": FIRST}, {"image": FIRST, "last_image": LAST}], ids=len)
def test_the_full_model_with_its_three_guidances(saved, revision, images):
    oracle, settings = saved(revision), SIZE | GUIDED | images
    assert_matches(load(oracle.folder).generate(**settings, seed=7), oracle, *sample(oracle, seeded(), **settings))


@pytest.mark.parametrize(
    "changes",
    [
        {"last_image": LAST, "fps": 30},
        {"image": FIRST, "image_crf": 0, "num_frames": 9},
        {"prompt": "a prompt that is far longer than the limit allows", "negative_prompt": ""},
        UNGUIDED | {"audio_guidance_scale": 4},
        {"audio_stg_scale": 2, "audio_modality_scale": 1.5, "audio_guidance_rescale": 0.2, "guidance_rescale": 0},
        {"spatio_temporal_guidance_blocks": [0, 1], "fps": 50},
    ],
)
def test_other_settings(saved, changes):
    oracle, settings = saved(), SIZE | GUIDED | changes
    video = load(oracle.folder).generate(**settings, seed=7)
    sounds = {"audio_guidance_rescale": 0.7}
    assert_matches(video, oracle, *sample(oracle, seeded(), **sounds | settings))


@pytest.mark.parametrize("revision", REVISIONS)
def test_the_distilled_model_in_one_stage(saved, revision):
    oracle = saved(revision, distilled=True)
    video = load(oracle.folder).generate(**SIZE, refine=False, seed=7)
    assert_matches(video, oracle, *sample(oracle, seeded(), **SIZE, **UNGUIDED, sigmas=utils.DISTILLED_SIGMA_VALUES))


@torch.no_grad()
def two_stages(first, second, settings, **images):
    latents, audio = sample(first, generator := seeded(), **SIZE, **settings, **images)
    latents = first.upsampler(latents)
    if images.keys() == {"image"}:  # As Lightricks does, and diffusers leaves to its caller.
        frame = Image.fromarray(utils.apply_image_conditioning_crf(np.array(images["image"]), 33))
        pixels = VideoProcessor(resample="bilinear").preprocess(frame, LARGE["height"], LARGE["width"])
        latents[:, :, :1] = first.vae.encode(pixels[:, :, None]).latent_dist.mode()
    sigmas = utils.STAGE_2_DISTILLED_SIGMA_VALUES
    start = {"latents": latents, "audio_latents": audio, "noise_scale": sigmas[0], "sigmas": sigmas}
    return sample(second, generator, **LARGE, **UNGUIDED, **start, **images)


@pytest.mark.parametrize(
    ("revision", "images"),
    [*((x, {}) for x in REVISIONS), ("2.3", {"image": FIRST}), ("2.3", {"image": FIRST, "last_image": LAST})],
)
def test_the_distilled_model_refines_by_default(saved, revision, images):
    oracle = saved(revision, distilled=True)
    video = load(oracle.folder).generate(**LARGE, **images, seed=7)
    settings = UNGUIDED | {"sigmas": utils.DISTILLED_SIGMA_VALUES}
    assert_matches(video, oracle, *two_stages(oracle, oracle, settings, **images))


def with_dit(oracle, dit):
    changed = copy.copy(oracle)
    changed.transformer = dit
    return changed


def test_the_full_model_refines_with_the_distilled_lora(saved, tmp_path):
    first, second = saved(), saved(distilled=True)
    dit, lora = copy.deepcopy(second.transformer), {}
    torch.manual_seed(1)
    for theirs, original in (("transformer_blocks.1.attn1.to_k",) * 2, ("time_embed.linear", "adaln_single.linear")):
        weight = dit.get_submodule(theirs).weight.data
        up, down = torch.randn(len(weight), 2), 0.1 * torch.randn(2, weight.shape[1])
        lora |= {f"diffusion_model.{original}.lora_B.weight": up, f"diffusion_model.{original}.lora_A.weight": down}
        weight += up @ down
    lora["text_embedding_projection.aggregate_embed.lora_A.weight"] = torch.ones(2, 48)
    save_file(lora, file := tmp_path / "distilled.safetensors")
    video = load(first.folder, model_options={"refiner_lora": file}).generate(**LARGE, **GUIDED, seed=7)
    assert_matches(video, first, *two_stages(first, with_dit(second, dit), GUIDED))


def test_the_full_model_of_2_5_refines_with_the_distilled_one_beside_it(saved, tmp_path):
    second = saved("2.5", distilled=True)
    folder = shutil.copytree(second.folder, tmp_path / "both")
    torch.manual_seed(1)
    (dit := tiny.make_dit("2.5")).save_pretrained(folder / "transformer_full")
    video = load(folder, model_options={"variant": "full"}).generate(**LARGE, **GUIDED, seed=7)
    assert_matches(video, second, *two_stages(with_dit(saved("2.5"), dit), second, GUIDED))


def test_fused_kernels(saved):
    oracle = saved()
    settings = SIZE | UNGUIDED | {"image": FIRST, "width": 64, "num_frames": 9, "max_sequence_length": 16}
    pipe = load(oracle.folder, kernels="triton")
    assert pipe.part("dit").blocks[0].video.own.q_norm.fused
    video = pipe.generate(**settings, sigmas=[1], seed=7)
    assert_matches(video, oracle, *sample(saved(distilled=True), seeded(), **settings, sigmas=[1]))


def test_the_published_constants():
    assert list(presets.DISTILLED_SIGMAS) == utils.DISTILLED_SIGMA_VALUES
    assert presets.NEGATIVE_PROMPT == utils.DEFAULT_NEGATIVE_PROMPT

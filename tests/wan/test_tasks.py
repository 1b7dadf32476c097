"""Last frames, video-to-video and VACE against diffusers, end to end."""

import functools

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import vcore
from tests.helpers import DEVICE, error, picture
from tests.tasks.media import frames, images
from vcore import VcoreError
from vcore.testing import check_model

SIZE = {"height": 32, "width": 48, "num_frames": 9}
SETTINGS = {"prompt": "a red ball", "negative_prompt": "blurred", "num_inference_steps": 4, "guidance_scale": 3.0}
FIRST, LAST = picture(), picture(44, 66).transpose(Image.Transpose.ROTATE_180)
CLIP = frames()
MASK = np.repeat(255 * (np.random.default_rng(0).random((9, 32, 48, 1)) > 0.5), 3, -1).astype(np.uint8)


@pytest.fixture(scope="module")
def load(tiny):
    return functools.cache(lambda variant, **own: vcore.load(tiny(variant), device=DEVICE, dtype="float32", **own))


def oracle(kind, folder, **settings):
    pipe = kind.from_pretrained(folder, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe(**settings, generator=torch.Generator().manual_seed(7), output_type="latent").frames


@pytest.mark.parametrize("variant", ["flf2v", "i2v-experts"])
def test_a_last_image(tiny, load, variant):
    settings = SETTINGS | SIZE | {"image": FIRST, "last_image": LAST}
    latents = load(variant).denoise(**settings, seed=7)
    assert error(latents, oracle(diffusers.WanImageToVideoPipeline, tiny(variant), **settings)) < 1e-4
    assert error(load(variant).denoise(**settings | {"last_image": FIRST}, seed=7), latents) > 1e-3


@pytest.mark.parametrize(
    ("variant", "changes"),
    [("t2v", {}), ("t2v", {"strength": 0.5, "num_inference_steps": 7}), ("t2v", {"strength": 1}), ("euler", {})],
)
def test_video_to_video(tiny, load, variant, changes):
    settings = SETTINGS | changes | {"video": images(CLIP)}
    expected = oracle(diffusers.WanVideoToVideoPipeline, tiny(variant), **settings, height=32, width=48)
    assert error(load(variant).denoise(**settings, seed=7), expected) < 1e-4


@torch.no_grad()
def test_encode_gives_the_latents_that_decode_takes(tiny):
    pipe, vae = (
        vcore.Pipeline(tiny(), device=DEVICE, dtype="float32"),
        diffusers.AutoencoderKLWan.from_pretrained(tiny() / "vae"),
    )
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    expected = vae.encode(torch.from_numpy(CLIP).movedim(-1, 0)[None] / 127.5 - 1).latent_dist.mode()
    assert error(latents := pipe.encode(CLIP), (expected - mean) / std) < 1e-4
    assert [name for name in pipe._engine.store.names if pipe._engine.store.is_loaded(name)] == ["vae_encoder"]
    assert np.concatenate(list(pipe.decode(latents))).shape == CLIP.shape


def test_steps_keep_their_numbers_under_strength(load):
    """So that a list of scales, the experts' switch and a distilled model's timesteps mean what they did."""
    pipe, told = load("t2v-experts"), []
    settings = SETTINGS | {"video": CLIP, "strength": 0.5, "seed": 0}
    listed = pipe.denoise(**settings | {"guidance_scale": [9, 9, 3, 3], "switch_step": 2})
    assert listed.equal(pipe.denoise(**settings, switch_step=0))
    hook = pipe.part("dit_2").register_forward_pre_hook(lambda _, inputs: told.append(round(float(inputs[1]))))
    pipe.denoise("a", video=CLIP, strength=0.7, sampler="dmd", timesteps=[1000, 600, 300])
    hook.remove()
    assert told == [600, 300]


@pytest.mark.parametrize(
    ("variant", "options"), [("i2v", {}), ("ti2v", {}), ("vace", {}), ("t2v", {"sampler": "causal"})]
)
def test_a_low_strength_stays_near_the_source(load, variant, options):
    pipe, clip = load(variant, **options), frames(9, 32, 64)
    settings = {"prompt": "a", "video": clip, "sigmas": [1, 0.5, 0.02], "guidance_scale": 1, "seed": 0}
    settings |= {"reference_images": FIRST} if variant == "vace" else {}
    near, far = (error(pipe.denoise(**settings, strength=x), pipe.encode(clip)) for x in (0.34, 1))
    assert near < 0.1 * far


@pytest.mark.parametrize(
    ("variant", "inputs"),
    [
        ("vace", {}),
        ("vace", {"video": images(CLIP), "conditioning_scale": [0.5, 1.5]}),
        ("vace", {"video": images(CLIP), "mask": images(MASK), "reference_images": [FIRST, picture(70, 30)]}),
        ("vace-experts", {"reference_images": [LAST], "conditioning_scale": 0.7, "guidance_scale_2": 2.0}),
    ],
)
def test_vace(tiny, load, monkeypatch, variant, inputs):
    settings, theirs, forward = SETTINGS | SIZE | inputs, [], diffusers.WanVACETransformer3DModel.forward

    def watched(dit, **given):
        theirs.append(given["control_hidden_states"])
        return forward(dit, **given)

    monkeypatch.setattr(diffusers.WanVACETransformer3DModel, "forward", watched)
    expected, controls = oracle(diffusers.WanVACEPipeline, tiny(variant), **settings)[:, :, -3:], []
    hook = load(variant).part("dit").register_forward_pre_hook(lambda _, given: controls.append(given[2].control))
    assert error(load(variant).denoise(**settings, seed=7), expected) < 1e-4
    hook.remove()
    # The video's latents depend on the references only weakly.
    assert error(controls[0], theirs[0]) < 1e-5


def test_vace_keeps_a_first_and_a_last_image_and_holds_a_still_mask(load):
    run = functools.partial(load("vace").denoise, **SETTINGS, seed=0)
    mask = np.full_like(CLIP, 255)
    mask[[0, -1]] = 0
    assert run(video=CLIP, image=CLIP[0], last_image=CLIP[-1]).equal(run(video=CLIP, mask=mask))
    assert run(video=CLIP, mask=MASK[0]).equal(run(video=CLIP, mask=np.stack([MASK[0]] * 9)))


def test_vace_under_skipped_layers_and_a_step_cache(load):
    settings = SETTINGS | {"video": CLIP, "seed": 0}
    exact = load("vace").denoise(**settings)
    skipped = load("vace").denoise(
        **settings, guidance="skip-layer", guidance_options={"layers": [0], "start": 0, "stop": 1}
    )
    assert 1e-3 < error(skipped, exact) < 10
    assert error(load("vace", cache="first-block").denoise(**settings), exact) < 0.3


def test_vace_conforms(tiny):
    check_model(tiny("vace"), settings={"reference_images": FIRST}, backends=[])


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["resident", "streamed"])
def test_vace_on_fused_kernels(tiny, load, placement):
    settings = SETTINGS | {"video": CLIP, "mask": MASK, "reference_images": FIRST, "seed": 0}
    pipe = vcore.load(tiny("vace"), device="cuda", kernels="triton", placement=placement)
    assert error(pipe.denoise(**settings), load("vace").denoise(**settings)) < 0.06


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("t2v", {"last_image": LAST}, "only Wan's I2V, FLF2V and VACE"),
        ("ti2v", {"image": FIRST, "last_image": LAST}, "only Wan's I2V, FLF2V and VACE"),
        ("i2v", {"image": FIRST, "last_image": LAST, "num_frames": 1}, "more than 1"),
        ("flf2v", {"image": FIRST}, "first-and-last-frame model"),
        ("flf2v", {"image": FIRST, "last_image": LAST, "then": "b"}, "a last frame for each shot"),
        ("t2v", {"mask": MASK}, "mask"),
        ("vace", {"mask": MASK, **SIZE}, "no video to mask"),
        ("vace", {"video": CLIP, "mask": MASK[:5]}, "mask has 5 frames at 16 fps, which is fewer than the 9"),
        ("vace", {"conditioning_scale": [1, 1, 1]}, "each of the 2 VACE blocks"),
    ],
)
def test_what_a_model_cannot_do_is_refused(tiny, variant, settings, message):
    with pytest.raises(VcoreError, match=message):
        vcore.Pipeline(tiny(variant)).request("a", **settings)


@pytest.mark.parametrize("variant", ["flf2v", "vace"])
def test_these_are_not_trained(tiny, variant):
    with pytest.raises(VcoreError, match="cannot train"):
        vcore.Pipeline(tiny(variant)).model.trainable()

"""LTX-2 with the rest of vcore."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import vcore
from tests.helpers import DEVICE, edit_json, error, picture
from tests.parallel.ranks import on_ranks
from tests.quant.files import comfy_layer
from vcore.errors import OutOfMemory
from vcore.testing import check_model
from vcore_ltx2 import names
from vcore_ltx2.vae.video import Decoder

SMALL = {"prompt": "a ball", "height": 64, "width": 128, "num_frames": 9, "max_sequence_length": 8, "seed": 0}
TWO_STEPS = SMALL | {"sigmas": [1, 0.6], "negative_prompt": "dark"}
PLAIN = SMALL | {"sigmas": [1, 0.6], "refine": False}
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
FLAGS = ["--height", 64, "--width", 64, "--max-sequence-length", 8, "--device", "cpu"]


def opened(folder, **options):
    return vcore.Pipeline(folder, **{"device": DEVICE, "dtype": "float32"} | options)


def apart(first, second):
    return max(first.map(error, second).values())


@pytest.fixture(scope="module")
def pipe(distilled):
    return opened(distilled)


@pytest.fixture(scope="module")
def plain(pipe):
    return pipe.denoise(**PLAIN)


def test_it_conforms(distilled):
    settings = {"height": 64, "width": 128, "max_sequence_length": 8, "sigmas": [1, 0.6], "refine": True}
    assert check_model(distilled, settings=settings, backends=["vsa"]) == ["dense", "vsa"]


def test_the_defaults(pipe, full):
    distilled, guided = pipe.request("a ball"), opened(full).request("a ball")
    assert (distilled.refine, distilled.height, distilled.num_inference_steps, distilled.guided) == (
        True,
        1024,
        8,
        False,
    )
    assert (guided.refine, guided.height, guided.num_inference_steps, guided.stg_scale) == (False, 512, 30, 1)
    assert pipe.request("a ball", refine="false").height == 512
    portrait = pipe.request("a ball", image=picture(100, 45))
    assert portrait.height % 64 == portrait.width % 64 == 0 and portrait.height > 2 * portrait.width


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"refine": True}, "refiner_lora"),
        ({"max_sequence_length": 12}, "multiple of 8"),
        ({"last_image": picture(), "num_frames": 1}, "for a last image"),
        ({"spatio_temporal_guidance_blocks": "0,2"}, "numbers below 2"),
        ({"guidance": "apg", "stg_scale": 1}, "only the guidance ltx2"),
        ({"modality_scale": 0.5}, "modality_scale"),
        ({"num_frames": 13}, "9 or 17"),
    ],
)
def test_a_wrong_request_is_refused(full, settings, message):
    with pytest.raises(vcore.VcoreError, match=message):
        opened(full).request("a ball", **settings)


def test_refining_refuses_what_it_cannot_do(pipe, copy):
    with pytest.raises(vcore.VcoreError, match="multiple of 64, or else refine=False"):
        pipe.request("a ball", height=96)
    with pytest.raises(vcore.VcoreError, match="latents"):
        pipe.request(**SMALL, latents=torch.zeros(1, 4, 2, 2, 4))
    shutil.rmtree(copy / "latent_upsampler")
    with pytest.raises(vcore.VcoreError, match="no folder latent_upsampler"):
        opened(copy, model_options={"variant": "distilled"}).request("a ball", refine=True)


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("transformer", {"rope_type": "interleaved"}, "rope_type"),
        ("transformer", {"num_layers": 3}, "missing tensors"),
        ("vae", {"timestep_conditioning": True}, "timestep_conditioning"),
        ("audio_vae", {"mel_bins": 16}, "channels"),
        ("connectors", {"text_proj_in_factor": 5}, "the connectors take"),
        ("text_encoder", {"model_type": "llama"}, "a Gemma"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(copy, part, changes, message):
    edit_json(copy / part / "config.json", **changes)
    with pytest.raises(vcore.VcoreError, match=message):
        opened(copy).check_files()


@pytest.mark.parametrize(
    ("keys", "message"),
    [(["proj_in.lora_A.weight"], "lacks a factor"), (["proj_in.alpha"], "matrices alone")]
    + [([f"{layer}.lora_{x}.weight" for x in "AB"], "does not fit") for layer in ("proj_in", "absent")],
)
def test_a_wrong_refiner_lora_is_refused(full, tmp_path, keys, message):
    save_file({f"transformer.{key}": torch.ones(3, 3) for key in keys}, file := tmp_path / "lora.safetensors")
    with pytest.raises(vcore.VcoreError, match=message):
        opened(full, model_options={"refiner_lora": file}).check_files()


def test_distilled_weights_in_one_file_take_the_second_stage(pipe, full, distilled):
    alone = {"guidance": "cfg", "guidance_scale": 1}
    latents = opened(full, transformer_2=distilled / WEIGHTS).denoise(**PLAIN | alone | {"refine": True})
    assert apart(latents, pipe.denoise(**PLAIN | {"refine": True})) == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "unipc"},
        {"sampler": "lcm"},
        {"guidance": "nag"},
        {"guidance": "apg", "guidance_scale": 3},
        {"guidance": "skip-layer"},
        {"last_image": picture()},
    ],
    ids=" and ".join,
)
def test_other_samplers_guidance_and_inputs_apply_to_both_streams(pipe, settings):
    base = TWO_STEPS | {"sigmas": [1, 0.7, 0.4], "refine": False}
    changes = pipe.denoise(**base, **settings).map(error, pipe.denoise(**base))
    assert all(1e-4 < change < 2 for change in changes.values())


def test_given_noise_replaces_the_seeds(pipe, plain):
    generator = torch.Generator().manual_seed(0)
    other = pipe.denoise(**PLAIN, latents=torch.randn(1, 4, 2, 2, 4, generator=generator).flip(2))
    assert error(other["video"], plain["video"]) > 0.1


@pytest.mark.parametrize(
    ("cache", "options"), [("first-block", {}), ("teacache", {"coefficients": [1, 0], "signal": "time_embedding"})]
)
def test_a_step_cache_skips_steps(pipe, distilled, cache, options):
    settings = SMALL | {"sigmas": [1, 0.99, 0.98, 0.97]}
    cached = opened(distilled, cache=cache, cache_options=options | {"threshold": 100}).denoise(**settings)
    assert 0 < apart(cached, pipe.denoise(**settings)) < 1


def test_streamed_blocks_change_nothing(distilled, plain):
    assert apart(opened(distilled, placement="streamed").denoise(**PLAIN), plain) == 0


@pytest.mark.parametrize(("quantiser", "limit"), [("int8", 0.05), ("nvfp4", 0.5)])
def test_a_quantiser_stays_close(distilled, plain, quantiser, limit):
    assert 0 < apart(opened(distilled, quantize=quantiser).denoise(**PLAIN), plain) < limit


def under_lightricks_names(pipe, tensors):
    ours = names.DIT.from_stored(tensors, dict(pipe.part("dit").named_parameters()))
    return {name: x.clone() for name, x in names.OTHER_DITS["original"].to_stored(ours).items()}


def save_single(path, tensors, header=None):
    """As Lightricks' files, which hold the other models too."""
    bundled = ("vocoder.x", "audio_vae.x", "model.diffusion_model.video_embeddings_connector.learnable_registers")
    tensors = {f"model.diffusion_model.{name}": x for name, x in tensors.items()}
    save_file(tensors | {name: torch.ones(2) for name in bundled}, path, header)
    return {"transformer": path, "model_options": {"variant": "distilled"}}


@pytest.mark.parametrize(("kind", "placement"), [("fp8", "resident"), ("nvfp4", "streamed")])
def test_lightricks_low_bit_files_load_with_their_loras(pipe, distilled, plain, tmp_path, kind, placement):
    weights = under_lightricks_names(pipe, load_file(distilled / WEIGHTS))
    packed, layers = dict(weights), {}
    for name in [x for x in weights if x.startswith("transformer_blocks.1.") and x.endswith(".weight")]:
        if weights[name].ndim == 2 and "gate" not in name:
            layer = name.removesuffix(".weight")
            own, layers[f"model.diffusion_model.{layer}"], weights[name] = comfy_layer(weights[name], kind)
            packed |= {f"{layer}.{ending}": x for ending, x in own.items()}
    torch.manual_seed(0)
    lora = {}
    for layer in ("transformer_blocks.1.audio_to_video_attn.to_v", "patchify_proj"):
        weight = weights[f"{layer}.weight"]
        up, down = torch.randn(len(weight), 2), 0.1 * torch.randn(2, weight.shape[1])
        lora |= {f"diffusion_model.{layer}.lora_B.weight": up, f"diffusion_model.{layer}.lora_A.weight": down}
        weights[f"{layer}.weight"] = weight + up @ down
    save_file(lora, file := tmp_path / "lora.safetensors")
    low = save_single(tmp_path / "low.safetensors", packed, {"_quantization_metadata": json.dumps({"layers": layers})})
    expected = opened(distilled, **save_single(tmp_path / "wide.safetensors", weights)).denoise(**PLAIN)
    assert apart(opened(distilled, **low, lora=file, placement=placement).denoise(**PLAIN), expected) < 1e-4
    assert apart(expected, plain) > 1e-2
    # The same LoRA for the second stage alone, by both ways.
    low["model_options"], refining = {"variant": "full", "refiner_lora": file}, PLAIN | {"refine": True}
    merged = opened(distilled, **low, placement=placement).denoise(**refining)
    low["model_options"] = {"variant": "full"}
    assert (
        apart(merged, opened(distilled, **low, transformer_2=tmp_path / "wide.safetensors").denoise(**refining)) < 1e-4
    )


def test_the_variant_is_never_mistaken_silently(full, distilled, caplog):
    with pytest.raises(vcore.VcoreError, match="no transformer_full"):
        opened(distilled, model_options={"variant": "full"})
    opened(full, transformer=full / WEIGHTS)
    assert "model_options.variant=distilled" in caplog.text


def test_of_two_sets_of_shards_the_text_encoder_takes_transformers(distilled, plain, tmp_path):
    folder = shutil.copytree(distilled, tmp_path / "copy") / "text_encoder"
    weights = load_file((folder / "model.safetensors").rename(folder / "model-1.safetensors"))
    save_file({name: 2 * x for name, x in weights.items()}, folder / "diffusion_pytorch_model-1.safetensors")
    for stem in ("model", "diffusion_pytorch_model"):
        index = {"weight_map": dict.fromkeys(weights, f"{stem}-1.safetensors")}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    assert apart(opened(folder.parent).denoise(**PLAIN), plain) == 0


def test_saved_latents_keep_the_sound(pipe, tmp_path, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    video = pipe.generate(**PLAIN)
    with monkeypatch.context() as patch, pytest.raises(OutOfMemory) as failure:
        patch.setattr(Decoder, "decode", exhausted)
        pipe.stream(**PLAIN).save(tmp_path / "ball.mp4")
    silent = pipe.decode(video.latents)
    assert np.array_equal(np.concatenate(list(silent)), video.frames) and not silent.outputs
    stream = pipe.decode(failure.value.file)
    assert np.array_equal(np.concatenate(list(stream)), video.frames)
    assert np.array_equal(stream.outputs["sound"].samples, video.sound.samples)
    with pytest.raises(vcore.VcoreError, match="audio"):
        list(pipe.decode({"video": video.latents, "audio": torch.zeros(1, 3, 9, 2)}))


def test_the_command_writes_sound_and_can_make_the_video_again(cli, distilled):
    picture().save("last.png")
    flags = [*FLAGS, "--num-frames", 9, "--last-image", "last.png", "--sigmas", "1,0.6", "--refine", "false"]
    assert cli("run", "a ball", "-m", distilled, *flags, "-o", "a.mp4")[0] == 0
    assert cli("run", "--config", "a.mp4", "-m", distilled, "--device", "cpu", "-o", "b.mp4")[0] == 0
    sounds = []
    for name in ("a.mp4", "b.mp4"):
        with av.open(name) as file:
            sound = file.streams.audio[0]
            assert (sound.codec_context.name, sound.channels, sound.rate) == ("aac", 2, 48000)
            assert float(sound.duration * sound.time_base) == pytest.approx(9 / 24, abs=0.05)
            sounds.append(np.concatenate([frame.to_ndarray() for frame in file.decode(sound)], 1))
    assert np.array_equal(*sounds)


def on_two_ranks(folder):
    """Nine tokens, which two ranks share unevenly."""
    settings = TWO_STEPS | {"height": 32, "width": 96, "last_image": picture(), "image_crf": 0}
    layouts = [{}, {"sp_size": 2}, {"sp_size": 2, "placement": "sharded"}] if vcore.parallel.world_size() > 1 else [{}]
    return [dict(vcore.Pipeline(folder, device="cpu", **layout).denoise(**settings)) for layout in layouts]


def test_ranks_share_the_branches_the_tokens_or_the_weights(full):
    [expected] = on_two_ranks(full)
    for found in on_ranks(2, on_two_ranks, full):
        assert all(error(latents[name], expected[name]) < 1e-4 for latents in found for name in expected)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"kernels": "torch"}, {"kernels": "triton"}, {"kernels": "triton", "fast": True}])
def test_half_precision_stays_close(pipe, distilled, options):
    settings = PLAIN | {"refine": True, "image": picture()}
    video, exact = opened(distilled, dtype="bfloat16", **options).generate(**settings), pipe.generate(**settings)
    assert 0 < error(video.latents, exact.latents) < 0.15
    assert video.sound.samples.shape == exact.sound.samples.shape

"""Published checkpoints get their publishers' settings, by hub id and as downloaded folders."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import vcore
from tests.helpers import edit_json, picture
from tests.wan.test_model import NETS, VAE_21, VAE_22
from vcore_wan import presets

FIELDS = "num_frames height width fps num_inference_steps guidance_scale guidance_scale_2 flow_shift"
CHINESE, SHAKE, ENGLISH = "色调艳丽", "镜头晃动，色调艳丽", "Bright tones"
DMD, CAUSAL = {"_class_name": "WanDMDPipeline"}, {"_class_name": "WanCausalDMDPipeline"}
T2V_PAIR, I2V_PAIR, TI2V = {"boundary_ratio": 0.875}, {"boundary_ratio": 0.9}, {"expand_timesteps": True}
FUN = {**NETS["14B CLIP"], **NETS["1.3B"]}
# A folder is known by its architecture, except where two checkpoints share one.
BY_ARCHITECTURE = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": ("1.3B", {}, (81, 480, 832, 16, 50, 5, None, 3), CHINESE),
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": ("14B", {}, (81, 720, 1280, 16, 50, 5, None, 5), CHINESE),
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": ("14B CLIP", {}, (81, 480, 832, 16, 40, 5, None, 3), SHAKE),
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": ("14B", T2V_PAIR, (81, 720, 1280, 16, 40, 4, 3, 12), CHINESE),
    "Wan-AI/Wan2.2-I2V-A14B-Diffusers": ("14B I2V", I2V_PAIR, (81, 720, 1280, 16, 40, 3.5, 3.5, 5), CHINESE),
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": ("5B", TI2V, (121, 704, 1280, 24, 50, 5, None, 5), CHINESE),
    "weizhou03/Wan2.1-Fun-1.3B-InP-Diffusers": (FUN, {}, (81, 480, 832, 16, 50, 6, None, 3), CHINESE),
    "FastVideo/FastWan2.1-T2V-1.3B-Diffusers": ("1.3B", DMD, (61, 448, 832, 16, 3, 1, None, 8), ""),
    "FastVideo/FastWan2.1-T2V-14B-480P-Diffusers": ("14B", DMD, (61, 448, 832, 16, 3, 1, None, 8), ""),
    "FastVideo/FastWan2.2-TI2V-5B-Diffusers": ("5B", DMD | TI2V, (121, 704, 1280, 24, 3, 1, None, 8), ""),
    "FastVideo/FastWan2.2-TI2V-5B-FullAttn-Diffusers": ("5B", DMD | TI2V, (121, 704, 1280, 24, 3, 1, None, 8), ""),
    "wlsaidhi/SFWan2.1-T2V-1.3B-Diffusers": ("1.3B", CAUSAL, (81, 480, 832, 16, 4, 1, None, 5), ""),
    "rand0nmr/SFWan2.2-T2V-A14B-Diffusers": ("14B", CAUSAL | T2V_PAIR, (81, 448, 832, 16, 8, 1, None, 12), ""),
}
BY_ID = {
    "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": ("14B CLIP", {}, (81, 720, 1280, 16, 40, 5, None, 5), SHAKE),
    "FastVideo/Wan2.1-VSA-T2V-14B-720P-Diffusers": ("14B", {}, (81, 720, 1280, 16, 50, 5, None, 5), ENGLISH),
    "FastVideo/FastWan-QAD-1.3B": ("1.3B", {}, (81, 480, 832, 16, 3, 1, None, 3), CHINESE),
    "FastVideo/FastWan-QAD-FP8-1.3B": ("1.3B", DMD, (81, 480, 832, 16, 3, 1, None, 8), CHINESE),
}


def configs(folder, net, index, shift=3.0):
    """By default with the shift that diffusers' converter writes."""
    files = {
        "model_index.json": {"_class_name": "WanPipeline", **index},
        **dict.fromkeys(["transformer/config.json", "transformer_2/config.json"], NETS.get(str(net), net)),
        "vae/config.json": VAE_22 if net == "5B" else VAE_21,
        "scheduler/scheduler_config.json": {"_class_name": "UniPCMultistepScheduler", "flow_shift": shift},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("hub_id", BY_ARCHITECTURE | BY_ID)
def test_each_published_checkpoint_gets_its_publishers_settings(tmp_path, monkeypatch, hub_id):
    net, index, expected, negative = (BY_ARCHITECTURE | BY_ID)[hub_id]
    monkeypatch.setattr("vcore.checkpoint._hub.fetch", lambda *_: configs(tmp_path, net, index))
    for source in (hub_id, tmp_path) if hub_id in BY_ARCHITECTURE else (hub_id,):
        pipe = vcore.Pipeline(source)
        request = pipe.request("", image=picture(*expected[1:3]) if pipe.model.takes_image == "always" else None)
        assert tuple(getattr(request, name) for name in FIELDS.split()) == expected
        assert request.negative_prompt.startswith(negative) and bool(request.negative_prompt) == bool(negative)


def test_no_hub_id_has_two_presets():
    owners = {(name, entry.preset.name) for entry in presets.PUBLISHED for name in entry.preset.hub_ids}
    assert len(owners) == len(dict(owners))


def test_the_order_of_defaults(tmp_path, monkeypatch):
    def shift(source, **options):
        return vcore.Pipeline(source, **options).defaults().flow_shift

    hub_id, folder = "Wan-AI/Wan2.1-T2V-14B-Diffusers", configs(tmp_path, "14B", {}, shift=7)
    monkeypatch.setattr("vcore.checkpoint._hub.fetch", lambda *_: folder)
    assert (shift(folder), shift(folder, preset="wan2.1-t2v-14b"), shift(hub_id)) == (7, 5, 5)
    (folder / "vcore.json").write_text('{"version": 1, "flow_shift": 3}')
    assert (shift(folder), shift(hub_id)) == (3, 3)
    assert vcore.Pipeline(hub_id).defaults(flow_shift=2).flow_shift == 2


def test_a_few_step_sampler_keeps_its_settings_under_a_named_preset(tmp_path):
    folder = configs(tmp_path, "14B", T2V_PAIR)
    request = vcore.Pipeline(folder, preset="wan2.2-t2v-a14b", model_options={"sampler": "dmd"}).request("")
    assert (request.num_inference_steps, request.guided, request.flow_shift) == (3, False, 8)


def test_two_experts_without_a_boundary_get_the_published_one(tmp_path):
    folder = configs(tmp_path, "14B I2V", {"transformer_2": ["diffusers", "WanTransformer3DModel"]})
    assert vcore.Pipeline(folder).defaults().boundary_ratio == 0.9


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "net", "index", "shift"),
    [
        ("Wan2.1-T2V-1.3B", "1.3B", {}, 3),
        ("Wan2.1-I2V-14B-720P", "14B CLIP", {}, 5),
        ("Wan2.2-T2V-A14B", "14B", {}, 12),
        ("Wan2.2-TI2V-5B", "5B", {}, 5),
        ("FastWan2.1-T2V-1.3B", "1.3B", DMD, 8),
        ("SFWan2.1-T2V-1.3B", "1.3B", CAUSAL, 5),
    ],
)
def test_the_published_files_are_accepted(tiny, tmp_path, name, net, index, shift):
    folder = configs(tmp_path, net, index)
    edit_json(folder / "scheduler/scheduler_config.json", prediction_type="flow_prediction", use_flow_sigmas=True)
    for part in ("tokenizer", "text_encoder"):
        shutil.copytree(tiny() / part, folder / part)
    published = Path(os.environ["VCORE_REFERENCE_DIR"], "published", f"{name}-Diffusers")
    for file in published.rglob("*.json"):
        (folder / file.relative_to(published)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / file.relative_to(published))
    pipe = vcore.Pipeline(folder)
    assert pipe.defaults().flow_shift == shift
    with torch.device("meta"):
        parts = pipe.model.trainable().parts(pipe.runtime)
    for part in parts.keys() & {"tokenizer", "scheduler", "image_processor"}:
        parts[part].check(pipe.checkpoint)

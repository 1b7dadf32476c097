"""`vcore quantize`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import vcore
from tests.helpers import SMALL, error
from tests.quant.files import demo_weights, kitchen
from vcore import VcoreError
from vcore_demo import FOLDER


def as_comfyui_reads(tensors):
    eager, values = kitchen(), dict(tensors)
    for layer in [name.removesuffix("comfy_quant") for name in tensors if name.endswith("comfy_quant")]:
        mark = json.loads(values.pop(f"{layer}comfy_quant").numpy().tobytes())
        codes, scale = values[f"{layer}weight"], values.pop(f"{layer}weight_scale")
        if mark["format"] == "nvfp4":
            weight = eager.dequantize_nvfp4(codes, values.pop(f"{layer}weight_scale_2"), scale, torch.float32)
        elif mark["format"] == "int8_tensorwise" and mark["convrot"]:
            weight = eager.dequantize_int8_convrot_weight(codes, scale, mark["convrot_groupsize"])
        else:
            assert (mark["format"], scale.shape) == ("float8_e4m3fn", ())
            weight = eager.dequantize_per_tensor_fp8(codes, scale, torch.float32)
        values[f"{layer}weight"] = weight
    return values


def latents(model="demo", **options):
    return vcore.Pipeline(model, device="cpu", **options).denoise("a red ball", **SMALL)


@pytest.mark.parametrize(("kind", "tolerance"), [("fp8", 0.04), ("int8", 0.015), ("nvfp4", 0.12)])
def test_comfyui_and_vcore_read_the_same_weights(cli, kind, tolerance):
    assert cli("quantize", "-m", "demo", "--to", kind, "-o", "low.safetensors", "--device", "cpu")[0] == 0
    values, original = as_comfyui_reads(load_file("low.safetensors")), demo_weights()
    errors = {name: error(x, original[name]) for name, x in values.items()}
    assert values.keys() == original.keys() and max(errors.values()) < tolerance
    assert sum(map(bool, errors.values())) == 4 * 10
    save_file(values, "wide.safetensors")
    assert error(latents(transformer="low.safetensors"), latents(transformer="wide.safetensors")) < 1e-5


@pytest.mark.parametrize("family", ["hunyuan", "stepvideo"])
def test_other_families(cli, request, family):
    model = request.getfixturevalue(family)
    assert cli("quantize", "-m", model, "--to", "int8", "-o", "low.safetensors", "--device", "cpu")[0] == 0
    settings = {"num_frames": 1, "height": 32, "width": 32, "num_inference_steps": 1, "seed": 0}
    low, exact = (
        vcore.load(model, device="cpu", transformer=file, placement="streamed").denoise("a ball", **settings)
        for file in ("low.safetensors", None)
    )
    assert 0 < error(low, exact) < 0.05


def test_a_backends_own_weights_are_written_too(cli):
    layers = (torch.nn.Linear(256, 256).state_dict(prefix=f"blocks.{i}.to_gate_compress.") for i in range(4))
    save_file(demo_weights() | {name: x for layer in layers for name, x in layer.items()}, "gated")
    assert cli("quantize", "--from", "gated", "--to", "int8", "-o", "low.safetensors", "--device", "cpu")[0] == 0
    pipe = vcore.load("demo", device="cpu", transformer="low.safetensors", placement="streamed")
    gate = pipe.part("dit").blocks[0].attend.weights.to_gate_compress
    assert pipe.attention[0] == "vsa" and gate.pieces[0].codes.dtype == torch.int8
    assert error(gate.weight, load_file("gated")["blocks.0.to_gate_compress.weight"]) < 0.015


def test_written_parts_can_stand_in_a_checkpoints_folder(cli, tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "copy")
    for part in ("transformer", "text_encoder"):
        [file] = (folder / part).glob("*.safetensors")
        flags = "--to", "int8", "--part", part, "-o", file, "--device", "cpu"
        assert "already exists" in cli("quantize", "-m", folder, *flags)[2]
        assert cli("quantize", "-m", folder, *flags, "--overwrite")[0] == 0
    assert 0 < error(latents(folder, placement="turns"), latents()) < 0.05


def test_mistakes_and_newer_files_are_refused(cli, tmp_path):
    def refusal(*flags, to="fp8", name="low.safetensors"):
        return cli("quantize", "-m", "demo", "--to", to, "-o", name, *flags)[2]

    assert "no format 'int4'" in refusal(to="int4") and "no part 'vae'" in refusal("--part", "vae")
    assert ".safetensors" in refusal(name="low.gguf")
    save_file(demo_weights() | {"head.head.bias": torch.full((64,), torch.inf)}, tmp_path / "bad")
    assert "not finite" in refusal("--from", tmp_path / "bad") and not list((tmp_path / "work").iterdir())
    save_file({"a.weight": torch.ones(1, dtype=torch.int8)}, tmp_path / "new", {"vcore_quantize_version": "2"})
    with pytest.raises(VcoreError, match="version '2'"):
        vcore.Pipeline("demo", transformer=tmp_path / "new")

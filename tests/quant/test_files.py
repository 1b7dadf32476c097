"""Quantised files give the videos of their dequantised weights."""

import json
import shutil
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import vcore
from tests.helpers import DEVICE, SMALL, edit_json, error
from tests.lora.files import base_weights, factors, save
from tests.quant.files import comfy_layer, demo_weights, ggml_blocks, mark, save_comfy, save_gguf
from vcore import VcoreError
from vcore.checkpoint import read_weights
from vcore.transform import make_transform
from vcore_demo import FOLDER
from vcore_quant import ggml
from vcore_quant.widened import Widened
from vcore_train.data.checksums import read_values

MIXED_GGUF = ["Q4_K", "Q6_K", "Q8_0", "F16", "Q5_K", "BF16", "Q4_0"]
WRITERS = {
    "comfyui": lambda path, weights: save_comfy(path, weights, ["fp8", "nvfp4", None, "convrot256", "int8"]),
    "header": lambda path, weights: save_comfy(path, weights, ["nvfp4", "convrot64"], "header", "diffusion_model."),
    "gguf": lambda path, weights: save_gguf(path, weights, MIXED_GGUF, ["patch_embedding.weight"]),
}


@pytest.fixture(scope="module")
def weights():
    return demo_weights()


def latents(model="demo", **options):
    return vcore.Pipeline(model, **{"device": "cpu", **options}).denoise("a red ball", **SMALL)


def pair(folder, weights, write):
    """A quantised file, and a plain one with its values."""
    save_file(write(folder / "low", weights), folder / "wide")
    return folder / "low", folder / "wide"


def lora(folder, weights, size=1.0):
    pairs = factors(weights, ["blocks.0.self_attn.k", "blocks.1.ffn.2", "blocks.2.ffn.0", "head.head"])
    extra = {"diffusion_model.blocks.3.self_attn.o.diff": 0.01 * size * torch.randn(256, 256)}
    save(folder / "lora.safetensors", pairs, lambda layer: f"diffusion_model.{layer}", extra=extra)
    return folder / "lora.safetensors", size


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ggml.DECODERS)
def test_ggml_blocks_decode_as_the_gguf_package_does(kind, device):
    import gguf

    data, ggml_type = ggml_blocks(torch.randn(3, 512), kind), gguf.GGMLQuantizationType[kind]
    blocks = torch.from_numpy(data).view(-1, gguf.GGML_QUANT_SIZES[ggml_type][1])
    packed, expected = ggml.Blocks(kind, blocks, 3, 512).to(device), torch.from_numpy(gguf.dequantize(data, ggml_type))
    packed.widen_into(narrow := torch.empty(3, 512, dtype=torch.bfloat16, device=device))
    assert torch.equal(packed.values().cpu(), expected) and torch.equal(narrow.cpu(), expected.bfloat16())


@pytest.mark.parametrize("kind", ["fp8", "int8", "convrot64", "nvfp4"])
def test_any_rows_of_a_tensor_can_be_read(tmp_path, kind):
    values = save_comfy(tmp_path / "file", {"a.weight": torch.randn(304, 256)}, [kind])["a.weight"]
    [tensor] = read_weights([tmp_path / "file"]).values()
    tensor.packing.unpack(120, out := torch.empty(150, 256))
    torch.testing.assert_close(out, values[120:270])
    torch.testing.assert_close(read_values(tensor, 300, 1000), values.flatten()[300:1300])


def test_awqs_scales_stay_with_their_columns(tmp_path):
    (own, described, values), factors = comfy_layer(torch.randn(48, 64), "nvfp4"), torch.rand(64) + 0.5
    tensors = {f"a.{ending}": x for ending, x in own.items()} | {"a.comfy_quant": mark(**described)}
    save_file(tensors | {"a.pre_quant_scale": factors}, file := tmp_path / "file")
    [tensor], expected = read_weights([file]).values(), values * factors
    torch.testing.assert_close(tensor.packing.read_columns(8, 4, [range(8, 40)]).values(), expected[8:12, 8:40])
    layer = Widened(torch.nn.Linear(64, 48), [tensor.packing.read(0, 48)], torch.float32, ())
    torch.testing.assert_close(make_transform("nvfp4").widened(layer).weight, expected)
    save_file(tensors | {"a.pre_quant_scale": factors[:48]}, file)
    with pytest.raises(VcoreError, match="pre_quant_scale must hold a float for each of the layer's 64 inputs"):
        read_weights([file])


@pytest.mark.parametrize("kind", WRITERS)
def test_packed_or_widened_a_file_gives_the_same_video_with_loras_too(tmp_path, weights, kind):
    (low, wide), adapter = pair(tmp_path, weights, WRITERS[kind]), lora(tmp_path, weights)
    roomy, tight = (vcore.load("demo", device="cpu", transformer=low, placement=x) for x in ("auto", "streamed"))
    for loras in (None, adapter):
        roomy.set_lora(loras), tight.set_lora(loras)
        result = roomy.denoise("a red ball", **SMALL)
        assert error(result, latents(transformer=wide, lora=loras)) < 1e-5
        assert error(tight.denoise("a red ball", **SMALL), result) < 1e-6
    assert type(roomy.part("dit").blocks[1].qkv) is torch.nn.Linear and type(tight.part("dit").blocks[1].qkv) is Widened
    found = sum(x.nbytes for x in tight.part("dit").blocks.parameters())
    assert found == pytest.approx(sum(tight._engine.store.footprints["dit"].blocks), rel=0.001)
    assert found < 0.6 * sum(x.nbytes for x in roomy.part("dit").blocks.parameters())


def test_a_cap_without_room_to_spare_keeps_it_packed(tmp_path, weights):
    save_gguf(file := tmp_path / "dit.gguf", weights, ["Q4_0"])
    stores = [vcore.Pipeline("demo", device="cpu", transformer=file, max_memory=x)._engine.store for x in ("24MiB", 1)]
    assert 4 * sum(stores[0].footprints["dit"].blocks) < sum(stores[1].footprints["dit"].blocks)


@pytest.mark.gpu
def test_gguf_streams_on_a_gpu_with_a_lora(tmp_path, weights):
    (low, wide), options = pair(tmp_path, weights, WRITERS["gguf"]), {"device": DEVICE, "lora": lora(tmp_path, weights)}
    expected = latents(transformer=wide, **options)
    for placement in ("resident", "streamed"):
        assert error(latents(transformer=low, placement=placement, **options), expected) < 0.01


@pytest.mark.parametrize(("kind", "quantize"), [("fp8", "fp8"), ("convrot256", "int8"), ("nvfp4", "nvfp4")])
def test_a_quantiser_keeps_a_files_codes_and_rounds_no_lora_away(tmp_path, weights, kind, quantize):
    values = save_comfy(file := tmp_path / "dit", weights, [kind])["blocks.1.ffn.2.weight"]
    [(down, up)] = (pairs := factors(weights, ["blocks.1.ffn.2"])).values()
    save(tmp_path / "lora.safetensors", pairs, lambda layer: f"diffusion_model.{layer}")
    options = {"device": "cpu", "transformer": file, "quantize": quantize}
    options["quantize_options"] = {"compute": "fp4"} if kind == "nvfp4" else None
    plain, changed = (
        vcore.load("demo", lora=loras, **options).part("dit").blocks[1].ffn.down
        for loras in (None, (tmp_path / "lora.safetensors", 0.002))
    )
    assert torch.equal(plain.weight.view(torch.uint8), comfy_codes(weights, kind))
    x = torch.randn(8, values.shape[1])
    assert error(changed(x) - plain(x), 0.002 * torch.nn.functional.gelu(x, approximate="tanh") @ (up @ down).T) < 0.01


def comfy_codes(weights, kind):
    codes = comfy_layer(weights["blocks.1.ffn.2.weight"], kind)[0]["weight"].view(torch.uint8)
    return codes.view(len(codes), -1, 256).flip(2).flatten(1) if kind == "convrot256" else codes


def test_modelopts_folder_is_told_by_its_configuration(tmp_path):
    folder, weights = shutil.copytree(FOLDER, tmp_path / "copy"), demo_weights("diffusers")
    file = folder / "transformer/diffusion_pytorch_model.safetensors"
    save_file(save_comfy(file, weights, ["modelopt"], marks=None), wide := tmp_path / "wide")
    with pytest.raises(VcoreError, match="unknown format"):
        latents(folder)
    edit_json(file.with_name("config.json"), quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(VcoreError, match="bitsandbytes"):
        latents(folder)
    edit_json(file.with_name("config.json"), quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert error(latents(folder, placement="turns"), latents(transformer=wide)) < 1e-5


def test_a_text_encoder_in_gguf_goes_by_llama_cpps_names(tmp_path):
    import gguf

    folder, names = shutil.copytree(FOLDER, tmp_path / "copy"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 1)
    own = {name: x.float() for name, x in base_weights(folder, "text_encoder").items() if "embed_tokens" not in name}
    theirs = {name: names.get_name(name, [".weight"]) for name in own}
    renamed = {theirs[name]: x for name, x in own.items()}
    values = save_gguf(folder / "text_encoder/umt5.gguf", renamed, ["Q8_0"], ["enc.blk.0.ffn_down.weight"])
    save_file({name: values[theirs[name]] for name in own}, folder / "text_encoder/model.safetensors")
    expected = latents(folder)
    (folder / "text_encoder/model.safetensors").unlink()
    assert error(latents(folder, placement="turns"), expected) < 1e-6 < error(expected, latents())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"comfy_quant": mark(format="mxfp8")}, "is F8_E4M3 in the format mxfp8"),
        ({"comfy_quant": mark(format="nvfp4")}, "to be NVFP4"),
        ({"comfy_quant": mark(format="float8_e4m3fn", convrot=True, convrot_groupsize=7)}, "groups of 7"),
        ({"comfy_quant": torch.ones(3, dtype=torch.uint8)}, "must hold a JSON object"),
        ({"weight_scale": torch.ones(4, 4)}, "Scales by block"),
        ({"weight_scale": torch.tensor(torch.nan)}, "not finite"),
        ({"pre_quant_scale": torch.ones(256)}, "surplus tensors: blocks.0.ffn.0.pre_quant_scale"),
    ],
)
def test_a_layer_that_cannot_be_read_is_refused_by_name(tmp_path, weights, changes, message):
    layer = {"weight": weights["blocks.0.ffn.0.weight"].to(torch.float8_e4m3fn), **changes}
    save_file(weights | {f"blocks.0.ffn.0.{ending}": x for ending, x in layer.items()}, tmp_path / "dit")
    with pytest.raises(VcoreError, match=message):
        latents(transformer=tmp_path / "dit", placement="streamed")


def test_an_unknown_or_truncated_gguf_is_refused(tmp_path, weights):
    save_gguf(file := tmp_path / "dit.gguf", weights, ["Q8_0", "TQ2_0"])
    with pytest.raises(VcoreError, match="is TQ2_0 of GGUF"):
        vcore.load("demo", device="cpu", transformer=file, placement="streamed")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(VcoreError, match="truncated"):
        vcore.Pipeline("demo", transformer=file)


def read_all(file):
    with suppress(VcoreError):
        for tensor in read_weights([file]).values():
            if tensor.packing:
                tensor.packing.unpack(0, out := torch.empty(tensor.shape).view(tensor.shape[0], -1))
                assert out.numel() == 16 * 256


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(damage=st.dictionaries(st.integers(0, 200), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_gguf_header_is_read_or_refused(tmp_path_factory, damage):
    file = tmp_path_factory.mktemp("gguf") / "file"
    save_gguf(file, {"a.weight": torch.ones(16, 256)}, ["Q4_K"], ["a.weight"])
    file.write_bytes(bytes(damage.get(place, byte) for place, byte in enumerate(file.read_bytes())))
    read_all(file)


VALUES = st.none() | st.booleans() | st.integers() | st.lists(st.integers(), max_size=1) | st.text(max_size=3)
FORMATS = st.sampled_from(["nvfp4", "int8_tensorwise", "float8_e4m3fn", "float8_e5m2"]) | VALUES


@given(
    own=st.fixed_dictionaries({"format": FORMATS}, optional={"convrot": VALUES, "convrot_groupsize": VALUES}),
    dtype=st.sampled_from([torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float16]),
    scale=st.sampled_from([(), (1,), (16,), (16, 1), (0,), (16, 16), (128, 32)]),
    in_header=st.booleans(),
)
def test_any_mark_is_read_or_refused(tmp_path_factory, own, dtype, scale, in_header):
    file = tmp_path_factory.mktemp("marks") / "file"
    tensors = {"a.weight": torch.ones(16, 256).to(dtype), "a.weight_scale": torch.ones(scale)}
    header = {"_quantization_metadata": json.dumps({"layers": {"a": own}})} if in_header else None
    save_file(tensors | ({} if in_header else {"a.comfy_quant": mark(**own)}), file, header)
    read_all(file)

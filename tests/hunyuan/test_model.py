"""The published configuration on the meta device, the ways in which files name things, presets and bad inputs."""

import json
import os
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKLHunyuanVideo, HunyuanVideoTransformer3DModel
from diffusers.loaders.single_file_utils import convert_hunyuan_video_transformer_to_diffusers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import vcore
from tests.helpers import SMALL, SMALL_FLAGS, edit_json, picture
from vcore import VcoreError
from vcore.runtime import Runtime
from vcore_hunyuan import names
from vcore_hunyuan.dit import HunyuanDiT
from vcore_hunyuan.spec import DiTConfig

LLAMA = {"vocab_size": 128320, "intermediate_size": 14336, "num_key_value_heads": 8, "rope_theta": 500000.0}
LLAMA |= {"rope_scaling": None, "torch_dtype": "float16", "transformers_version": "4.46.3"}
BFLOAT16 = Runtime(torch.device("cpu"), torch.bfloat16)


def shapes(tensors):
    return {name: tensor.shape for name, tensor in tensors.items()}


@pytest.fixture
def published(tmp_path, monkeypatch):
    """The configuration files of the real checkpoint, which every hub id leads to."""
    files = {
        "model_index.json": {"_class_name": "HunyuanVideoPipeline"},
        "transformer/config.json": {"rope_axes_dim": [16, 56, 56]},
        "vae/config.json": {},
        "text_encoder/config.json": LLAMA,
        "text_encoder_2/config.json": {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072},
        "scheduler/scheduler_config.json": {"_class_name": "FlowMatchEulerDiscreteScheduler"},
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    monkeypatch.setattr("vcore.checkpoint._hub.fetch", lambda *_: tmp_path)
    return tmp_path


def test_full_size_names_round_trip(published):
    model = vcore.Pipeline(published).model
    with torch.device("meta"):
        parts = model.parts(BFLOAT16)
        peers = {"decoder": AutoencoderKLHunyuanVideo(), "dit": HunyuanVideoTransformer3DModel()}
    for name, peer in peers.items():
        table, ours = parts[name].names, parts[name].module.state_dict()
        theirs = {n: x for n, x in peer.state_dict().items() if not table.is_unused(n)}
        assert shapes(table.to_stored(ours)) == shapes(theirs)
        assert shapes(table.from_stored(theirs, ours)) == shapes(ours)
    original = parts["dit"].other_names["original"].to_stored(ours)
    assert shapes(convert_hunyuan_video_transformer_to_diffusers(original)) == shapes(theirs)
    assert [block.attend.layer for block in parts["dit"].module.repeated_blocks()] == list(range(60))
    assert len(parts["text_encoder"].blocks) == 30


@pytest.fixture(scope="module")
def numbered():
    """The DiT's tensors with a number of its own in each row. diffusers' converter knows only the real width."""
    with torch.device("meta"):
        state = HunyuanDiT(DiTConfig(num_layers=1, num_single_layers=1, num_refiner_layers=1)).state_dict()
    sizes = [len(tensor) for tensor in state.values()]
    return dict(zip(state, torch.arange(sum(sizes)).split(sizes), strict=True))


def assert_equal(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def test_original_names_agree_with_diffusers_converter(numbered):
    table = names.OTHER_DITS["original"]
    original = table.to_stored(numbered)
    converted = convert_hunyuan_video_transformer_to_diffusers(dict(original))
    assert_equal(converted, names.DIT.to_stored(numbered))
    assert_equal(table.from_stored(original, numbered), names.DIT.from_stored(converted, numbered))
    # The converter would also pass a name that was diffusers' already.
    assert not original.keys() & converted.keys()


def test_comfyui_names_are_the_original_ones_respelt(numbered):
    original, comfyui = (names.OTHER_DITS[key].to_stored(numbered) for key in ("original", "comfyui"))
    spelling = {int(rows[0]): name for name, rows in comfyui.items()}
    assert_equal({spelling[int(rows[0])]: rows for rows in original.values()}, comfyui)
    assert_equal(names.OTHER_DITS["comfyui"].from_stored(comfyui, numbered), numbered)
    refiner = "txt_in.individual_token_refiner.blocks.0"
    for theirs, tencents in {
        "double_blocks.0.img_attn.qkv.bias": "double_blocks.0.img_attn_qkv.bias",
        "double_blocks.0.img_attn.norm.query_norm.weight": "double_blocks.0.img_attn_q_norm.weight",
        "double_blocks.0.txt_attn.norm.key_norm.weight": "double_blocks.0.txt_attn_k_norm.weight",
        "double_blocks.0.txt_attn.proj.weight": "double_blocks.0.txt_attn_proj.weight",
        "double_blocks.0.img_mod.lin.weight": "double_blocks.0.img_mod.linear.weight",
        "double_blocks.0.img_mlp.0.weight": "double_blocks.0.img_mlp.fc1.weight",
        "single_blocks.0.norm.key_norm.weight": "single_blocks.0.k_norm.weight",
        "single_blocks.0.modulation.lin.bias": "single_blocks.0.modulation.linear.bias",
        "time_in.in_layer.weight": "time_in.mlp.0.weight",
        "guidance_in.out_layer.weight": "guidance_in.mlp.2.weight",
        "txt_in.t_embedder.in_layer.weight": "txt_in.t_embedder.mlp.0.weight",
        "txt_in.c_embedder.out_layer.weight": "txt_in.c_embedder.linear_2.weight",
        f"{refiner}.self_attn.qkv.weight": f"{refiner}.self_attn_qkv.weight",
        f"{refiner}.mlp.2.weight": f"{refiner}.mlp.fc2.weight",
    }.items():
        assert torch.equal(comfyui[theirs], original[tencents])


@pytest.mark.parametrize("prefixed", [False, True])
def test_encoders_load_as_any_version_of_transformers_saved_them(folder, copy, prefixed):
    for part, prefix, extra in (
        ("text_encoder", "model.", "layers.0.self_attn.rotary_emb.inv_freq"),
        ("text_encoder_2", "text_model.", "embeddings.position_ids"),
    ):
        tensors = load_file(folder / part / "model.safetensors") | {extra: torch.arange(4)}
        tensors = {prefix * prefixed + name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
        save_file(tensors, copy / part / "model.safetensors")
    # The published tokenizer names this class, under which transformers would split words in another way.
    edit_json(copy / "tokenizer/tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", padding_side="left")
    first, second = (vcore.load(each, device="cpu") for each in (folder, copy))
    assert torch.equal(first.denoise("a red ball", **SMALL), second.denoise("a red ball", **SMALL))
    assert not any(x.is_meta for name in ("text_encoder", "text_encoder_2") for x in second.part(name).buffers())


@pytest.mark.parametrize(
    ("hub_id", "expected"),
    [("hunyuanvideo-community/HunyuanVideo", (129, 50, 7)), ("FastVideo/FastHunyuan-diffusers", (125, 6, 17))],
)
def test_each_published_checkpoint_gets_its_preset(published, hub_id, expected):
    request = vcore.Pipeline(hub_id).request("")
    assert (request.num_frames, request.num_inference_steps, request.flow_shift) == expected
    assert (request.height, request.width, request.fps, request.guidance_scale) == (720, 1280, 24, 6)
    assert not request.guided


def test_teacaches_coefficients_are_for_the_published_network_alone(published, folder):
    pipe = vcore.Pipeline(published, teacache=True)
    assert pipe.model.presets()[0].cache_options["teacache"][0]["threshold"] == 0.15
    for source in (folder, "FastVideo/FastHunyuan-diffusers"):
        with pytest.raises(VcoreError, match="no coefficients"):
            vcore.Pipeline(source, teacache=True)


@pytest.mark.reference
def test_upstreams_sta_strategy_fits_its_canvas_and_no_other(published):
    strategy = Path(os.environ["VCORE_REFERENCE_DIR"], "mask_strategy_hunyuan.json.gz")
    pipe = vcore.Pipeline(published, attention="sta", attention_options={"strategy": strategy})
    request = pipe.request("", num_frames=117, height=768, width=1280)
    assert (pipe.model.geometry(request).grid, request.num_inference_steps) == ((30, 48, 80), 50)
    with pytest.raises(VcoreError, match="canvas of 5 x 6 x 10 tiles"):
        pipe.request("")


def test_working_memory_follows_the_size_and_the_tiling(published):
    def gibibytes(tiling, frames):
        pipe = vcore.Pipeline(published, model_options={"vae_tiling": tiling})
        sizes = pipe.model.working_memory(pipe.request("", num_frames=frames, height=768, width=1280), BFLOAT16)
        return sizes["dit"] / 2**30, sizes["decoder"] / 2**30

    assert gibibytes(True, 117) == pytest.approx((11.1, 4.9), abs=0.1)
    assert gibibytes(True, 57) == pytest.approx((5.6, 4.9), abs=0.1)
    assert gibibytes(False, 117)[1] > 50


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("transformer/config.json", {"image_condition_type": "latent_concat"}, "4 channels in"),
        ("transformer/config.json", {"in_channels": 8}, "8 channels in"),
        ("transformer/config.json", {"guidance_embeds": False}, "guidance_embeds is false"),
        ("transformer/config.json", {"rope_axes_dim": [4, 6, 8]}, "add up to attention_head_dim"),
        ("transformer/config.json", {"patch_size_t": 2}, "patch_size_t"),
        ("vae/config.json", {"latent_channels": 16}, "does not fit a VAE with 16"),
        ("text_encoder/config.json", {"hidden_size": 64}, "makes 64 features, and the transformer takes 32"),
        ("text_encoder/config.json", {"num_hidden_layers": 3}, "surplus tensors: layers.3"),
        ("tokenizer/tokenizer.json", None, "tokenizer.json is missing"),
        ("tokenizer_2/tokenizer.json", None, "no vocabulary"),
        ("scheduler/scheduler_config.json", {"_class_name": "FlowMatchHeunDiscreteScheduler"}, "noise levels"),
        ("model_index.json", {"_class_name": "HunyuanSkyreelsImageToVideoPipeline"}, "FastHunyuan: text"),
    ],
)
def test_unsupported_and_damaged_checkpoints_are_refused(copy, file, changes, message):
    edit_json(copy / file, **changes) if changes else (copy / file).unlink()
    with pytest.raises(VcoreError, match=message):
        vcore.Pipeline(copy).check_files()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"height": 40}, "a multiple of 16"),
        ({"num_frames": 8}, "1 plus a multiple of 4"),
        ({"image": picture()}, "from text alone"),
        ({"guidance_scale": 6000}, "guidance_scale"),
        ({"true_cfg_scale": -1}, "true_cfg_scale"),
        ({"max_sequence_length": 0}, "max_sequence_length"),
        ({"prompt_2": "a ball"}, "unknown option 'prompt_2'"),
    ],
)
def test_bad_requests_are_refused(folder, settings, message):
    with pytest.raises(VcoreError, match=message):
        vcore.Pipeline(folder).request("a ball", **SMALL | settings)


def test_the_command_makes_a_video(folder, cli):
    code, _, errors = cli("run", "a ball", "-m", folder, "-o", "ball.mp4", "--set", "true_cfg_scale=2", *SMALL_FLAGS)
    assert code == 0, errors
    assert Path("ball.mp4").stat().st_size


@pytest.mark.parametrize("key", names.OTHER_DITS)
def test_a_backends_weights_lie_directly_under_their_block(key):
    blocks = "double_blocks.0", "single_blocks.1"
    ours = {f"{block}.attend.weights.gate.bias": torch.zeros(1) for block in blocks}
    assert list(names.OTHER_DITS[key].to_stored(ours)) == [f"{block}.gate.bias" for block in blocks]


def test_another_tokenizer_gets_a_warning(copy, caplog):
    edit_json(copy / "tokenizer/tokenizer.json", post_processor=None)
    pipe = vcore.load(copy)
    assert "is not LLaMA 3's" in caplog.text
    with pytest.raises(vcore.VcoreError, match="nothing of the prompt is left"):
        pipe.denoise("", **SMALL)


@pytest.mark.parametrize(("name", "encoder"), [("tokenizer", "Llama"), ("tokenizer_2", "CLIP")])
def test_a_tokenizer_of_another_model_is_named(copy, name, encoder):
    tokenizer = Tokenizer.from_file(file := str(copy / name / "tokenizer.json"))
    tokenizer.add_tokens([*(f"<{number}>" for number in range(1000)), "zebra"])
    tokenizer.save(file)
    with pytest.raises(VcoreError, match=f"different models: .* and {encoder}"):
        vcore.load(copy).generate("a zebra", **SMALL)


@pytest.mark.reference
def test_the_published_config_is_the_default_network():
    file = Path(os.environ["VCORE_REFERENCE_DIR"], "published/HunyuanVideo/transformer/config.json")
    assert DiTConfig.parse(json.loads(file.read_text()), "") == DiTConfig()

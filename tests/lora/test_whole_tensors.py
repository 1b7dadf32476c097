"""Tensors that replace the base's, above all an attention backend's gates."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import vcore
from tests.helpers import SMALL
from tests.lora.files import WAN_LAYERS, assert_weights, base_weights, dit_weights, factors, merged, save
from vcore.lora import Lora, trained_for

ATTENTION = {"attention": "vsa", "attention_options": {"sparsity": 0.5}}
SETTINGS, VSA = {"version": 1, **ATTENTION}, {"device": "cpu", **ATTENTION}


def gates(seed):
    generator, shapes = torch.Generator().manual_seed(seed), {"weight": (48, 48), "bias": (48,)}
    return {
        f"blocks.{block}.to_gate_compress.{name}": torch.randn(shape, generator=generator) / 10
        for block in (0, 1)
        for name, shape in shapes.items()
    }


def checkpoint_with(weights, source, folder):
    shutil.copytree(source, folder)
    for file in (folder / "transformer").glob("*.safetensors*"):
        file.unlink()
    save_file(weights, folder / "transformer/diffusion_pytorch_model.safetensors")
    return folder


@pytest.fixture(scope="module")
def base(tiny):
    return base_weights(tiny())


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """A file as vcore's trainer writes it, and its factors. Its gates are `gates(0)`."""
    pairs, extra = factors(base, WAN_LAYERS), {f"transformer.{name}": x for name, x in gates(0).items()}
    record = {"version": 1, "expert": None, "settings": SETTINGS}
    return save(tmp_path_factory.mktemp("lora") / "a.safetensors", pairs, extra=extra, vcore=record), pairs


@pytest.mark.parametrize("placement", ["resident", "turns", "streamed"])
def test_gates_come_and_go_with_their_lora(tiny, base, trained, tmp_path, caplog, placement):
    export = checkpoint_with(merged(base, trained[1]) | gates(0), tiny(), tmp_path / "export")
    expected = vcore.load(export, **VSA).denoise("a ball", **SMALL)
    assert torch.allclose(
        vcore.load(tiny(), device="cpu", lora=trained[0]).denoise("a ball", **SMALL), expected, atol=1e-5
    )
    save_file(load_file(trained[0]), file := tmp_path / "no_record.safetensors")
    pipe = vcore.load(tiny(), lora=file, placement=placement, **VSA)
    first = pipe.denoise("a ball", **SMALL)
    torch.testing.assert_close(first, expected)
    assert "not trained for VSA" not in caplog.text
    size = pipe._engine.store.footprints["dit"]
    pipe.set_lora(None)
    plain = pipe.denoise("a ball", **SMALL)
    assert caplog.text.count("not trained for VSA") == 1 and pipe._engine.store.footprints["dit"] != size
    assert torch.equal(plain, vcore.load(tiny(), **VSA).denoise("a ball", **SMALL))
    pipe.set_lora(file)
    assert torch.equal(pipe.denoise("a ball", **SMALL), first) and pipe._engine.store.footprints["dit"] == size


@pytest.mark.parametrize("gated", [False, True])
def test_strength_scales_the_distance_from_the_base(tiny, base, trained, tmp_path, gated):
    own = gates(1) if gated else dict.fromkeys(gates(1), 0)
    folder = checkpoint_with(base | own, tiny(), tmp_path / "gated") if gated else tiny()
    pipe = vcore.load(folder, lora=trained[0], **VSA)
    assert all(torch.equal(dit_weights(pipe)[name], x) for name, x in gates(0).items())
    for strengths in ([0.25], [0.25, 0.5]):
        pipe.set_lora([(trained[0], strength) for strength in strengths])
        expected = {name: own[name] + sum(strengths) * (x - own[name]) for name, x in gates(0).items()}
        assert_weights(pipe, merged(base, trained[1], sum(strengths)) | expected)


def test_another_backend_is_refused_by_name(tiny, base, trained):
    with pytest.raises(vcore.VcoreError, match="trained for the attention vsa"):
        vcore.Pipeline(tiny(), device="cpu", attention="dense", lora=trained[0])
    pipe = vcore.load(tiny(), device="cpu", attention="dense", lora=Lora(trained[0], allow_unmatched=True))
    assert_weights(pipe, merged(base, trained[1]))


def test_fastvideos_keys(tiny, base, tmp_path):
    weights = {name: x for name, x in gates(0).items() if name.endswith("weight")}
    table, key = torch.randn_like(base["scale_shift_table"]), torch.randn(48, 48)
    tensors = {name.replace(".weight", ".set_weight"): x for name, x in weights.items()}
    tensors |= {"scale_shift_table.diff_param": table, "blocks.0.attn1.to_k.weight.set_param": key}
    save_file(tensors, file := tmp_path / "a.safetensors")
    expected = base | {name: torch.zeros_like(x) for name, x in gates(0).items()} | weights
    expected |= {"scale_shift_table": base["scale_shift_table"] + table, "blocks.0.attn1.to_k.weight": key}
    assert_weights(vcore.load(tiny(), lora=file, **VSA), expected)


def test_a_whole_dit_is_no_lora(tiny):
    with pytest.raises(vcore.VcoreError, match="pass it with --transformer"):
        vcore.Pipeline(tiny(), device="cpu", lora=next((tiny() / "transformer").glob("*.safetensors")))


@pytest.mark.parametrize("dialect", ["diffusers", "original", "comfyui", "kohya"])
def test_converting_keeps_the_gates_and_the_record(tiny, base, trained, cli, dialect):
    assert cli("lora", "convert", trained[0], "-o", "new.safetensors", "--to", dialect, "-m", tiny())[0] == 0
    assert trained_for(Lora("new.safetensors")) == SETTINGS
    assert_weights(vcore.load(tiny(), lora="new.safetensors", **VSA), merged(base, trained[1]) | gates(0))


def test_converting_refuses_to_change_or_lose_them(tiny, hunyuan, trained, cli, tmp_path):
    convert = "lora", "convert", "-o", "new.safetensors", "--to", "kohya", "-m"
    assert "no strength can be folded" in cli(*convert, tiny(), f"{trained[0]}:0.5")[2]
    assert "cannot hold" in cli("lora", "convert", trained[0], "-o", "new", "--to", "peft", "-m", tiny())[2]
    query = base_weights(hunyuan)["transformer_blocks.0.attn.to_q.weight"]
    save_file({"transformer_blocks.0.attn.to_q.set_weight": query}, file := tmp_path / "third.safetensors")
    assert "img_attn_qkv" in cli(*convert, hunyuan, file)[2]

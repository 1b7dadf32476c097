"""A request's own LoRAs, which leave the loaded weights as they are."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import vcore
from tests.helpers import SMALL, SMALL_FLAGS, error
from tests.lora.files import WAN_LAYERS, base_weights, factors, save
from tests.lora.test_methods import write
from tests.lora.test_pipeline import state, two  # noqa: F401
from tests.minimax.tiny import SIZE as MINIMAX_SIZE
from tests.quant.files import save_comfy, save_gguf
from vcore._engine.store import Store
from vcore.media.comment import read_settings
from vcore_demo import FOLDER


@pytest.fixture
def files(two):  # noqa: F811
    return two[1][0], two[2][0]


def latents(pipe, **settings):
    return pipe.denoise("a ball", **SMALL, **settings)


@pytest.mark.parametrize("placement", ["resident", "turns", "streamed"])
def test_it_stacks_on_the_pipelines_and_equals_merging(tiny, files, placement):
    folder, options = tiny("t2v-experts"), {"device": "cpu", "placement": placement}
    pipe, own = vcore.load(folder, lora=(files[0], 0.5), **options), [f"{files[1]}:2@2", f"{files[0]}:-1@1"]
    merged = vcore.load(folder, lora=[(files[0], 0.5), *own], **options)
    assert error(latents(pipe, lora=own, switch_step=1), latents(merged, switch_step=1)) < 1e-6
    assert error(latents(pipe, lora=own[1], switch_step=1), latents(merged, switch_step=1)) > 1e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("placement", ["resident", "streamed"])
def test_switching_reads_no_weights_and_removing_restores_every_bit(tiny, files, monkeypatch, placement, device):
    pipe = vcore.load(tiny(), device=device, dtype="bfloat16", placement=placement)
    weights, plain, load, loaded = state(pipe), latents(pipe), Store._load, []
    monkeypatch.setattr(Store, "_load", lambda store, name, *rest: loaded.append(name) or load(store, name, *rest))
    first, second, again = (latents(pipe, lora=file) for file in (*files, files[0]))
    assert torch.equal(first, again) and min(error(first, second), error(first, plain)) > 0.01
    assert torch.equal(latents(pipe), plain) and "dit" not in loaded
    torch.testing.assert_close(state(pipe), weights, rtol=0, atol=0)
    merged = vcore.load(tiny(), device=device, dtype="bfloat16", lora=files[0])
    assert error(first, latents(merged)) < 0.25 * error(first, plain)


@pytest.mark.parametrize(
    ("kind", "quantize"), [("fp8", "fp8"), ("convrot256", "int8"), ("nvfp4", "nvfp4"), ("gguf", None)]
)
def test_on_streamed_low_bit_weights_it_equals_one_that_was_loaded(tmp_path, kind, quantize):
    base = {name: x.float() for name, x in base_weights(FOLDER).items()}
    values = (
        save_comfy(file := tmp_path / "dit", base, [kind])
        if quantize
        else save_gguf(file := tmp_path / "dit", base, ["Q8_0"])
    )
    layers = {
        name: WAN_LAYERS[name] for name in ("blocks.0.attn1.to_v", "blocks.1.ffn.net.2", "blocks.1.attn1.to_out.0")
    }
    options = {"device": "cpu", "transformer": file, "quantize": quantize, "placement": "streamed"}
    options["quantize_options"] = {"compute": "fp4"} if kind == "nvfp4" else None
    pipe, small = vcore.load("demo", **options), {"guidance_scale": 1, "sigmas": [1, 0.01]}
    down = pipe.part("dit").blocks[1].ffn.down
    assert error(down.values() if quantize else down.weight, values["blocks.1.ffn.net.2.weight"]) < 1e-6
    plain, loaded = latents(pipe, **small), vcore.Pipeline("demo", **options)
    for lora in (
        save(tmp_path / "a.safetensors", factors(base, layers)),
        write(tmp_path / "b", "dora", base, layers)[0],
    ):
        loaded.set_lora(lora)
        assert error(ours := latents(pipe, lora=lora, **small), latents(loaded, **small)) < 0.01 * error(ours, plain)
    assert torch.equal(latents(pipe, **small), plain)


def test_a_run_within_another_and_a_failure_leave_each_its_own(tiny, files):
    pipe = vcore.load(tiny(), device="cpu")
    plain, first, inner = latents(pipe), latents(pipe, lora=files[0]), []

    def interrupt(progress):
        inner.extend([latents(pipe), latents(pipe, lora=files[1])])

    assert torch.equal(latents(pipe, lora=files[0], callback=interrupt), first) and torch.equal(inner[0], plain)
    with pytest.raises(vcore.VcoreError, match="cancelled"):
        latents(pipe, lora=files[0], callback=lambda progress: False)
    with pytest.raises(vcore.VcoreError, match=r"cannot read missing\.safetensors"):
        pipe.request("a ball", lora="missing.safetensors")
    assert torch.equal(latents(pipe), plain)


def test_two_open_streams_and_a_failure_inside_a_block_leave_each_its_own(tiny, files):
    pipe, size = vcore.load(tiny(), device="cpu", sampler="causal"), {"height": 32, "width": 32, "num_frames": 21}
    loras, weights = (files[0], None, files[1]), state(pipe)
    expected = [pipe.generate("a ball", **size, seed=0, lora=lora).frames for lora in loras]
    turns = list(zip(*(pipe.stream("a ball", **size, seed=0, lora=lora) for lora in loras), strict=True))
    assert len(turns) > 1 and not np.array_equal(expected[0], expected[1])
    assert all(map(np.array_equal, map(np.concatenate, zip(*turns, strict=True)), expected))
    with pipe.part("dit").blocks[1].ffn.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        pipe.generate("a ball", **size, lora=files[0])
    torch.testing.assert_close(state(pipe), weights, rtol=0, atol=0)


def test_under_a_step_cache_it_equals_merging(tiny, files):
    options = {"device": "cpu", "cache": "first-block", "cache_options": {"threshold": 100}}
    pipe, steps = vcore.load(tiny(), **options), SMALL | {"num_inference_steps": 6}
    plain, ours = (pipe.denoise("a ball", **steps, lora=lora) for lora in (None, files[0]))
    assert error(ours, vcore.load(tiny(), lora=files[0], **options).denoise("a ball", **steps)) < 1e-6
    assert error(ours, vcore.load(tiny(), device="cpu").denoise("a ball", **steps, lora=files[0])) > 1e-5
    assert torch.equal(pipe.denoise("a ball", **steps), plain)


def test_a_file_that_was_replaced_is_read_again(tiny, files, tmp_path):
    pipe, file = vcore.load(tiny(), device="cpu"), tmp_path / "a.safetensors"
    for source in files:
        assert torch.equal(latents(pipe, lora=shutil.copy(source, file)), latents(pipe, lora=source))


def test_it_brings_the_settings_that_it_was_trained_for_but_no_backend(tiny, two, tmp_path):  # noqa: F811
    def trained(**settings):
        return save(tmp_path / "a.safetensors", two[1][1], vcore={"version": 1, "settings": {"version": 1, **settings}})

    pipe = vcore.Pipeline(tiny())
    request = pipe.request("a ball", lora=trained(sampler="dmd", timesteps=[900, 300]))
    assert (request.sampler, request.num_inference_steps, pipe.request("a ball").sampler) == ("dmd", 2, "scheduler")
    with pytest.raises(vcore.VcoreError, match="trained for the attention vsa"):
        pipe.request("a ball", lora=trained(attention="vsa"))


def test_a_column_is_recorded_tells_rows_apart_and_runs_again(tiny, files, cli, tmp_path):
    for name, file in zip("ab", files, strict=True):
        shutil.copy(file, tmp_path / f"{name}.safetensors")
    cells = "a.safetensors:0.5 | b.safetensors", "", "a.safetensors"
    (table := tmp_path / "p.csv").write_text("prompt,lora\n" + "".join(f"a ball,{cell}\n" for cell in cells))
    run = "run", "-m", tiny(), *SMALL_FLAGS, "--seed", 0, "--prompts", table, "--lora", tmp_path / "b.safetensors"
    assert cli(*run, "-o", tmp_path)[0] == 0
    videos = sorted(tmp_path.glob("*.mp4"))
    found = [[(x["file"]["name"][0], x["strength"], x.get("merge")) for x in read_settings(v)["lora"]] for v in videos]
    loaded = ("b", 1, None)
    assert found == [[loaded, ("a", 0.5, False), ("b", 1, False)], [loaded], [loaded, ("a", 1, False)]]
    assert (
        cli("run", "--config", videos[0], "-m", tiny(), "--device", "cpu", "-o", again := tmp_path / "again.mp4")[0]
        == 0
    )
    assert again.read_bytes() == videos[0].read_bytes()
    shutil.copy(files[1], tmp_path / "a.safetensors")
    assert [row["finished"] for row in json.loads(cli(*run, "-o", tmp_path, "--dry-run")[1])] == [False, True, False]
    table.write_text("prompt,lora\na ball,a.safetensors\na cube,c.safetensors\n")
    assert "line 3: cannot read c.safetensors" in cli(*run)[2]


@pytest.mark.parametrize("family", ["vace", "causal", "hunyuan", "stepvideo", "ltx2", "minimax"])
def test_every_layer_of_every_family_meets_it(family, request, tmp_path):
    """A model that read a block's weights outside that block's own pass would get the base."""
    settings, options = {"height": 64, "width": 64, "num_frames": 17, "num_inference_steps": 2, "seed": 0}, {}
    if family == "vace":
        folder = request.getfixturevalue("wan")("vace").diffusers
    elif family == "causal":
        folder, options = request.getfixturevalue("tiny")(), {"sampler": "causal"}
        settings = {"height": 32, "width": 32, "num_frames": 21, "seed": 0}
    elif family == "ltx2":
        folder = request.getfixturevalue("saved")().folder
    else:
        folder = request.getfixturevalue("folder" if family == "minimax" else family)
        settings = MINIMAX_SIZE if family == "minimax" else settings
    pipe = vcore.Pipeline(folder, device="cpu", **options)
    target, generator = pipe._engine.store.targets["dit"], torch.Generator().manual_seed(0)
    changes = {
        f"{name}.diff": 0.05 * torch.randn(pieces[0].stored_shape, generator=generator)
        for name, pieces in target.tensors("diffusers").items()
        if family != "minimax" or not pieces[0].ours.startswith("modulation.")
    }
    save_file(changes, file := tmp_path / "a.safetensors")
    ours = pipe.denoise("a red ball", lora=file, **settings)
    pipe.set_lora(file)
    torch.testing.assert_close(ours, pipe.denoise("a red ball", **settings), rtol=0, atol=0)
    if family == "minimax":
        save_file(
            {"norm_out.linear.diff_b": torch.ones_like(target.parameters["modulation.head.bias"], device="cpu")}, file
        )
        with pytest.raises(vcore.VcoreError, match="reads only once"):
            pipe.request("a red ball", lora=file, **settings)

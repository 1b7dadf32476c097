"""Tensor parallelism in generation. The tiny DiTs have two or three heads, and the demo has four."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import vcore
from tests.helpers import error, picture
from tests.lora import test_methods as methods
from tests.lora.files import base_weights
from tests.minimax.tiny import SIZE as H3
from tests.parallel import work
from tests.parallel.ranks import on_ranks
from tests.quant.files import demo_weights, save_comfy, save_gguf
from tests.tasks.media import frames
from vcore import weights
from vcore.checkpoint import read_weights
from vcore.namemap import NameMap, Rule
from vcore.parallel.cuts import cut_of
from vcore.parallel.groups import Group
from vcore.parallel.tensor import Colwise, Features, Rowwise, TensorParallel
from vcore.tensorfile import read_header
from vcore_attn_sta.strategy import Strategy

TWO, FOUR, TOKENS = {"tp_size": 2}, {"tp_size": 4}, {"sp_size": 2}
SMALL = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 2, "seed": 0, "guidance_scale": 1}
STILL = SMALL | {"num_frames": 1}
LTX2 = {"height": 64, "width": 128, "num_frames": 1, "max_sequence_length": 8, "seed": 0, "sigmas": [1, 0.6]}
# These round their activations or weights by the slice, or their q, k and v once more, so they lose about as much.
LOSSY = ("int8", "nvfp4 shards, weighed", "sage")


def lora_of_every_kind(path, model):
    """On both sides of a fused projection's cut, and on layers that are cut by columns."""
    base, tensors, generator = base_weights(model), {}, torch.Generator().manual_seed(0)
    layers = [
        "attn1.to_q",
        "attn1.to_v",
        "attn1.to_out.0",
        "attn2.to_k",
        "attn2.to_out.0",
        "ffn.net.0.proj",
        "ffn.net.2",
    ]
    kinds = ["dora", "lora", "dora", "lokr", "lokr", "dora-columns", "dora-columns"]
    kinds += ["loha", "lora", "lora", "lora", "loha-dora", "lora", "loha"]
    for layer, kind in zip((f"blocks.{n}.{layer}" for n in (0, 1) for layer in layers), kinds, strict=True):
        own = methods.adapter(kind, base[f"{layer}.weight"], generator)[0]
        tensors |= {f"transformer.{layer}.{key}": x for key, x in own.items()}
    for name in ("attn1.to_out.0.diff_b", "attn1.to_k.diff_b", "attn1.norm_q.diff"):
        tensors[f"transformer.blocks.1.{name}"] = torch.randn(48, generator=generator)
    save_file(tensors, path)
    return path


@pytest.fixture(scope="module")
def cases(tiny, hunyuan, stepvideo, minimax, ltx2, game, tmp_path_factory):
    """By the number of ranks."""
    folder, demo, wan = tmp_path_factory.mktemp("split"), {"model": "demo"}, {"model": tiny()}
    lora = lora_of_every_kind(folder / "lora.safetensors", tiny())
    save_comfy(folder / "comfy.safetensors", demo_weights(), ["fp8", "nvfp4", None, "convrot256", "int8"])
    save_gguf(folder / "dit.gguf", demo_weights(), ["Q8_0", "Q4_K", "Q5_1"])
    comfy, gguf = ({"transformer": folder / name, "max_memory": "20MiB"} for name in ("comfy.safetensors", "dit.gguf"))
    play = {"prompt": None, "image": picture(), "height": 32, "width": 48, "seed": 0, "timesteps": [1000]}
    play |= {"actions": np.random.default_rng(0).random((17, 6))}
    first_block = {"cache": "first-block", "cache_options": {"threshold": 9}}
    nag = {"guidance": "nag", "negative_prompt": "a cube in the dark"}
    windows = [(1, 1, 1), (1, 1, 3), (1, 3, 1), (3, 1, 1)]
    by_head = [[(*windows[layer:], *windows[:layer]) for layer in range(4)]]
    Strategy(by_head, (2, 2, 3), (1, 1, 1)).write(folder / "sta.json", False)
    sta = demo | {"attention": "sta", "attention_options": {"strategy": folder / "sta.json"}}
    families = {
        "wan": ({"model": tiny("i2v")}, SMALL | {"image": picture(), "last_image": picture()}),
        "hunyuan": ({"model": hunyuan}, STILL),
        "stepvideo": ({"model": stepvideo}, STILL | nag),
        "minimax": ({"model": minimax}, H3 | {"last_image": picture()}),
        "ltx2": ({"model": ltx2}, LTX2 | nag),
        "game": ({"model": game}, play),
    }
    two = {name: (*case, TWO) for name, case in families.items()} | {
        "vace": ({"model": tiny("vace")}, SMALL | {"video": frames(5, 32, 48), "strength": 0.9}, TWO),
        "causal": (wan | {"model_options": {"sampler": "causal"}}, {"num_frames": 17, "timesteps": [1000]} | nag, TWO),
        "merged lora": (wan | {"lora": (lora, 0.7)}, STILL, TWO),
        "a request's lora, streamed twice": (wan, STILL | {"lora": (lora, 0.7)}, TWO | {"placement": "streamed"}),
        "minimax's tokens": (*families["minimax"], TOKENS),
        "weighed": (demo, STILL, TWO),
        "comfyui's formats": (demo | comfy, STILL, TWO),
        "gguf shards": (demo | gguf, STILL, TOKENS | {"placement": "sharded"}),
        "int8": (demo | {"quantize": "int8"}, STILL, TWO),
        "nvfp4 shards, weighed": (demo | {"quantize": "nvfp4"}, STILL, TOKENS | {"placement": "sharded"}),
        "sage": (demo | {"attention": "sage"}, STILL, TOKENS),
    }
    if not torch.cuda.is_available():  # In Triton's interpreter. A GPU has its own test.
        two["fused"] = wan | {"kernels": "triton"}, STILL | {"height": 16, "width": 32, "num_inference_steps": 1}, TWO
    two["causal"][1].update(height=16, width=32, seed=0)
    four = {name: (*case, TWO) for name, case in families.items()} | {
        "stranger": (wan, STILL, TWO),
        "sta": (sta, SMALL | {"num_inference_steps": 1}, TWO),
        "guided, with a cache": (wan | first_block, SMALL | {"guidance_scale": 3, "num_inference_steps": 3}, TWO),
        "shards": (wan, STILL, TWO | {"placement": "sharded"}),
        "gguf": (demo | gguf, STILL, FOUR),
        "weighed": (demo, STILL, FOUR),
    }
    return {2: two, 4: four}


@pytest.fixture(scope="module")
def alone(cases):
    return work.denoise(cases[2] | cases[4])


@pytest.fixture(scope="module")
def found(cases):
    return {count: on_ranks(count, work.denoise, own) for count, own in cases.items()}


@pytest.mark.parametrize("count", [2, 4])
def test_every_family_and_format_gives_one_ranks_latents(cases, alone, found, count):
    for name, (*_, split) in cases[count].items():
        (latents, memory, *_), *others = (own[name] for own in found[count])
        exact = alone["weighed" if name in LOSSY else name][0]
        assert error(latents, exact) < max(2 * error(alone[name][0], exact), 1e-4), name
        assert all(torch.equal(latents, other[0]) for other in others), name
        assert memory["tp_size"] == split.get("tp_size", 1) and ("shards" in memory) == ("shards" in name), name
    assert found[4][0]["guided, with a cache"][1]["cfg_size"] == found[4][0]["minimax"][1]["sp_size"] == 2


def test_a_rank_holds_its_share_of_the_weights_and_the_plan_says_so(alone, found):
    for count, own in ((len(ranks), x) for ranks in found.values() for x in ranks):
        _, memory, parts, _ = own["weighed"]
        assert parts["dit"] < 1.15 * alone["weighed"][2]["dit"] / count
        assert parts["text_encoder"] < 1.15 * alone["weighed"][2]["text_encoder"] / count
        assert memory["parts"]["dit"]["weights_gib"] == pytest.approx(parts["dit"] / 2**30, rel=0.01)
    name = "nvfp4 shards, weighed"
    assert found[2][0][name][2]["dit"] < 0.8 * alone[name][2]["dit"]


def test_heads_travel_in_rounds_and_in_8_bits_under_8_bit_attention(found):
    rounds = 2 * 4 * 2  # Steps, layers, and a round for each of a rank's heads.
    assert found[2][0]["gguf shards"][3] == [torch.float32] * 2 * rounds
    assert found[2][0]["sage"][3].count(torch.uint8) == rounds


@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 700), st.data())
def test_the_ranks_slices_are_read_alone_and_make_up_the_whole(tmp_path_factory, ranks, head_dim, hidden, data):
    count = data.draw(st.integers(ranks, 6))
    heads, units = Features(count * head_dim, count), Features(max(hidden, ranks))
    plan = {"0": Colwise(heads, heads, units), "1": Rowwise(heads, units)}
    names = NameMap(Rule("0", ("q", "k", "up"), (heads.size, heads.size, units.size)))

    def build():
        return nn.Sequential(nn.Linear(3, 2 * heads.size + units.size), nn.Linear(heads.size + units.size, 5))

    whole, file = build().state_dict(), tmp_path_factory.getbasetemp() / "slices.safetensors"
    weights.write_tensors(file, names.to_stored(whole), overwrite=True)
    seen = {name: torch.zeros_like(x) for name, x in whole.items()}
    for rank in range(ranks):
        TensorParallel(module := build().to("meta"), Group(rank, ranks), plan).cut(module)
        pieces = weights.check_tensors(module, names, stored := read_header(file), "")
        weights.load_weights(module, pieces, stored, torch.device("cpu"), lambda _: torch.float32)
        for name, x in module.named_parameters():
            if cut := cut_of(x):
                assert x.numel() and torch.equal(x, cut.take(whole[name]))
                seen[name].index_add_(cut.dim, torch.tensor([at for run in cut.own for at in run]), x)
    assert all(torch.equal(seen[name], whole[name]) for name in ("0.weight", "0.bias", "1.weight"))


def test_a_file_that_shrinks_under_a_slice_is_named(tmp_path):
    weights.write_tensors(file := tmp_path / "a.safetensors", {"weight": torch.ones(4, 4)})
    TensorParallel(layer := nn.Linear(4, 4, False), Group(0, 2), {"": Rowwise(Features(4))}).cut(layer)
    stored = {name: replace(x, offset=x.offset + 8) for name, x in read_header(file).items()}
    with pytest.raises(vcore.VcoreError, match=r"a\.safetensors: it has shrunk"):
        pieces = weights.check_tensors(layer, NameMap(), stored, "")
        weights.load_weights(layer, pieces, stored, torch.device("cpu"), lambda _: torch.float32)


@pytest.mark.parametrize("kind", ["fp8", "convrot64", "nvfp4", "modelopt", "Q4_K"])
def test_a_quantised_file_gives_some_columns_without_reading_its_rows(tmp_path, monkeypatch, kind):
    weight, file = {"a.weight": torch.randn(128, 512, generator=torch.Generator().manual_seed(0))}, tmp_path / "a"
    save, marks = (save_gguf, ()) if kind == "Q4_K" else (save_comfy, [None if kind == "modelopt" else "tensors"])
    if kind == "modelopt":
        (tmp_path / "config.json").write_text('{"quantization_config": {"quant_algo": "NVFP4"}}')
    expected = save(file, weight, [kind], *marks)["a.weight"]
    packing, size = read_weights([file])["a.weight"].packing, file.stat().st_size
    monkeypatch.setattr(weights, "_read_into", read := mock.Mock(wraps=weights._read_into))
    cuts = [range(256, 512)], [range(8, 40), range(300, 330)]
    found = [packing.read_columns(3, 100, runs) for runs in cuts]
    assert sum(len(call.args[0]) for call in read.call_args_list) < size / 4
    with file.open("r+b") as same:
        same.write(bytes(size))
    for runs, packed in zip(cuts, found, strict=True):
        assert error(packed.values(), expected[3:103, [at for run in runs for at in run]]) < 1e-5


def test_splits_that_cannot_run_are_refused_before_loading(cli, tiny):
    def refusal(*flags):
        code, _, err = cli("run", "a ball", "--device", "cpu", "--dry-run", *flags)
        assert code == 1
        return err

    assert "tp_size is 4, and this model has heads for at most 3" in refusal("-m", tiny(), "--tp-size", 4)
    assert "times tp_size (2) must divide the number of ranks (3)" in refusal("--tp-size", 2, "--num-gpus", 3)
    assert "tp_size" in refusal("--tp-size", "two")
    with pytest.raises(vcore.VcoreError, match="torchrun --nproc-per-node 2"):
        vcore.load(num_gpus=2, tp_size=2, device="cpu").part("dit")


@pytest.mark.parametrize(
    ("ranks", "memory", "split"), [(4, "1GiB", (4, 1, 0)), (4, "20MiB", (1, 4, 0)), (8, "16MiB", (4, 2, 4))]
)
def test_auto_splits_layers_only_as_far_as_the_memory_asks(cli, ranks, memory, split):
    flags = ["--height", 32, "--width", 64, "--num-frames", 1, "--guidance-scale", 1]
    code, out, err = cli(
        "run", "a", *flags, "--num-gpus", ranks, "--max-memory", memory, "--device", "cpu", "--dry-run"
    )
    assert code == 0, err
    assert tuple(json.loads(out)["memory"].get(name, 0) for name in ("sp_size", "tp_size", "shards")) == split

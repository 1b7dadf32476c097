"""Stacking, experts, swapping, and the command line."""

import json
import shutil

import numpy as np
import pytest
import torch

import vcore
from tests.helpers import DEVICE, SMALL, SMALL_FLAGS
from tests.lora.files import WAN_LAYERS, assert_weights, base_weights, factors, merged, save


@pytest.fixture(scope="module")
def two(tiny, tmp_path_factory):
    """The base weights, and two LoRAs as (file, factors)."""
    base, folder = base_weights(tiny()), tmp_path_factory.mktemp("loras")
    pairs = [factors(base, WAN_LAYERS, seed) for seed in (1, 2)]
    return base, *((save(folder / f"{number}.safetensors", pair), pair) for number, pair in enumerate(pairs))


def test_a_stack_adds_up_and_leaves_the_modules_as_they_were(tiny, two):
    base, first, second = two
    pipe = vcore.load(tiny(), device="cpu", lora=[(first[0], 0.5), f"{second[0]}:2"])
    assert_weights(pipe, merged(merged(base, first[1], 0.5), second[1], 2))
    assert repr(pipe.part("dit")) == repr(vcore.load(tiny(), device="cpu").part("dit"))


def state(pipe):
    return {name: x.cpu().view(torch.uint8).clone() for name, x in pipe.part("dit").state_dict().items()}


@pytest.mark.parametrize("placement", ["resident", "turns", "streamed"])
@pytest.mark.parametrize("quantize", [None, pytest.param("fp8", marks=pytest.mark.gpu)])
def test_swapping_and_removing_restore_every_bit(tiny, two, placement, quantize):
    options = {"device": DEVICE, "dtype": "bfloat16", "quantize": quantize}
    pipe, (_, (first, _), (second, _)) = vcore.load(tiny(), placement=placement, **options), two
    plain, weights = pipe.denoise("a ball", **SMALL), state(pipe)
    pipe.set_lora(first)
    assert not torch.equal(pipe.denoise("a ball", **SMALL), plain)
    pipe.set_lora(second)
    assert torch.equal(*(p.denoise("a ball", **SMALL) for p in (pipe, vcore.load(tiny(), lora=second, **options))))
    pipe.set_lora(None)
    assert torch.equal(pipe.denoise("a ball", **SMALL), plain)
    torch.testing.assert_close(state(pipe), weights, rtol=0, atol=0)


def test_each_expert_takes_its_own(tiny, two, tmp_path):
    folder, (_, first, second) = tiny("t2v-experts"), two
    high, low = base_weights(folder), base_weights(folder, "transformer_2")
    pipe = vcore.load(folder, device="cpu", lora=[f"{first[0]}@1", f"{second[0]}:0.5@2"])
    expected = merged(high, first[1]), merged(low, second[1], 0.5)
    assert_weights(pipe, expected[0]), assert_weights(pipe, expected[1], "dit_2")
    pipe.set_lora(first[0])
    assert_weights(pipe, expected[0]), assert_weights(pipe, merged(low, first[1]), "dit_2")
    pipe.set_lora(save(tmp_path / "low.safetensors", second[1], lambda layer: f"transformer_2.{layer}"))
    assert_weights(pipe, high), assert_weights(pipe, merged(low, second[1]), "dit_2")
    with pytest.raises(vcore.VcoreError, match="for expert 3, and this model has 2"):
        pipe.set_lora(f"{first[0]}@3")


def test_a_refused_change_changes_nothing(checkpoint, two):
    pipe = vcore.load(checkpoint, lora=two[1][0])
    before, waiting = pipe.generate("a ball", **SMALL), pipe.stream("a ball", **SMALL)
    with pytest.raises(vcore.VcoreError, match=r"cannot read missing\.safetensors"):
        pipe.set_lora([two[2][0], "missing.safetensors"])
    moved = shutil.move(checkpoint / "transformer", checkpoint / "moved")
    with pytest.raises(vcore.VcoreError, match="changed or gone"):
        pipe.set_lora(None)
    after = pipe.generate("a ball", **SMALL)
    assert np.array_equal(after.frames, before.frames) and after.settings == before.settings
    shutil.move(moved, checkpoint / "transformer")
    pipe.set_lora(None)
    with pytest.raises(vcore.VcoreError, match="LoRAs were changed"):
        next(waiting)


def test_flags_and_configs(tiny, two, cli, tmp_path):
    run = "run", "a ball", "-m", tiny(), *SMALL_FLAGS, "--dry-run"
    odd = shutil.copy(two[1][0], tmp_path / "style:v2@1.safetensors")
    plan = json.loads(cli(*run, "--lora", f"{odd}:0.25", "--lora", odd)[1])
    assert [(lora["file"]["name"], lora["strength"]) for lora in plan["lora"]] == [(odd.name, 0.25), (odd.name, 1)]
    (config := tmp_path / "c.yaml").write_text(f"lora:\n- {odd.name}:0.25\n- file: {odd.name}\n")
    assert json.loads(cli(*run, "--config", config)[1])["lora"] == plan["lora"]
    for flags, message in [
        (["--lora", f"{odd}:0,5"], "must be a number"),
        (["--lora", f"{odd}:inf"], "must be a number"),
        (["--lora", tiny() / "model_index.json"], "not a safetensors file"),
        (["--lora", tiny()], "has none"),
        (["--allow-unmatched"], "goes with --lora"),
    ]:
        code, _, err = cli(*run, *flags)
        assert code == 1 and message in err


def test_a_rerun_tells_loras_apart_by_their_contents(tiny, two, cli, tmp_path):
    (prompts := tmp_path / "p.txt").write_text("a ball\n")

    def name(source, file):
        flags = "--prompts", prompts, "--seed", 0, "--dry-run", "--lora", shutil.copy(source, tmp_path / file)
        return json.loads(cli("run", "-m", tiny(), *SMALL_FLAGS, *flags)[1])[0]["output"]

    assert name(two[1][0], "a") == name(two[1][0], "b") != name(two[2][0], "a")
    (tmp_path / "peft").mkdir()
    names = set()
    for alpha in (1, 2):
        (tmp_path / "peft/adapter_config.json").write_text(json.dumps({"lora_alpha": alpha}))
        names.add(name(two[1][0], "peft/adapter_model.safetensors"))
    assert len(names) == 2


def test_converting_asks_for_the_model(tiny, two, cli, tmp_path):
    low = save(tmp_path / "low.safetensors", two[1][1], lambda layer: f"transformer_2.{layer}")
    convert = "lora", "convert", "--to", "kohya", "-o", "new.safetensors"
    assert "Name the model" in cli(*convert, low, "--overwrite")[2]
    assert "Name the model" not in cli(*convert, "missing.safetensors", "--overwrite")[2]

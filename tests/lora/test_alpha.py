"""Alpha wherever trainers put it, and never twice."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import vcore
from tests.lora.files import assert_weights, base_weights, factors, merged, save
from vcore.lora._alpha import scale

LAYER = "blocks.0.attn1.to_q"
KOHYA = {"name": lambda _: "lora_unet_blocks_0_self_attn_q", "keys": ("lora_down", "lora_up")}
COMFYUI = {"name": lambda _: "diffusion_model.blocks.0.self_attn.q"}
MUSUBI = {"ss_network_module": "networks.lora_wan", "ss_network_dim": "4", "ss_network_alpha": "1.0"}
RSLORA = {"lora_config": json.dumps({"r": 4, "lora_alpha": 3, "use_rslora": True})}

# The header, the style of the keys, and the scale at rank 4.
CASES = {
    "plain": ({"lora_alpha": "1", "lora_rank": "4"}, {}, 0.25),
    "plain alpha": ({"alpha": "8.0"}, {}, 2),
    "plain network_alpha": ({"network_alpha": "2"}, {}, 0.5),
    "plain and unset": ({"lora_alpha": "None"}, {}, 1),
    "plain rsLoRA": ({"lora_alpha": "1", "use_rslora": "True"}, {}, 0.5),
    "plain without rsLoRA": ({"lora_alpha": "1", "use_rslora": "False", "use_dora": "false"}, {}, 0.25),
    "plain pattern": ({"lora_alpha": "1", "alpha_pattern": '{"to_q": 6}'}, {}, 1.5),
    "finetrainers": ({"lora_config": json.dumps({"r": 4, "lora_alpha": 1, "init_lora_weights": True})}, {}, 0.25),
    "rsLoRA": (RSLORA, {}, 1.5),
    "rsLoRA, repeated in a tensor": (RSLORA, {"alpha": ("alpha", 3.0)}, 1.5),
    "rsLoRA, folded into a tensor": (RSLORA, {"alpha": ("alpha", 6.0)}, 1.5),
    "diffusers' pattern": ({"lora_adapter_metadata": '{"transformer.alpha_pattern": {"attn1.to_q": 2}}'}, {}, 0.5),
    "diffusers before plain": ({"lora_adapter_metadata": '{"transformer.lora_alpha": 4}', "lora_alpha": "1"}, {}, 1),
    "a tensor before the header": ({"lora_alpha": "1"}, {"alpha": ("alpha", 2.0)}, 0.5),
    "musubi": (MUSUBI, {**KOHYA, "alpha": ("alpha", 1.0)}, 0.25),
    "musubi without tensors": (MUSUBI, KOHYA, 0.25),
    "musubi converted, which folds": (MUSUBI, COMFYUI, 1),
    "musubi converted and back": (MUSUBI, {**KOHYA, "alpha": ("alpha", 4)}, 1),
    "kohya resized": ({"ss_network_alpha": "Dynamic"}, KOHYA, 1),
    "kohya's zero": ({"ss_network_alpha": "0"}, KOHYA, 1),
    "ai-toolkit": ({"ss_base_model_version": "wan_2.1", "software": '{"name": "ai-toolkit"}'}, COMFYUI, 1),
}


@pytest.fixture(scope="module")
def pipe(tiny):
    return vcore.load(tiny(), device="cpu")


def write(path, header, **style):
    pairs = {LAYER: (torch.randn(4, 48) / 10, torch.randn(48, 4) / 10)}
    save_file({key: x.clone() for key, x in load_file(save(path, pairs, **style)).items()}, path, header)
    return pairs


@pytest.mark.parametrize("case", CASES)
def test_the_header(pipe, tiny, tmp_path, case):
    header, style, expected = CASES[case]
    pairs = write(file := tmp_path / "a.safetensors", header, **style)
    pipe.set_lora(file)
    assert_weights(pipe, merged(base_weights(tiny()), pairs, expected))


def test_a_peft_file_with_alpha_in_its_header_needs_no_config(pipe, tiny, tmp_path):
    file = tmp_path / "adapter_model.safetensors"
    pairs = write(file, {"lora_alpha": "1"}, name=lambda layer: f"base_model.model.{layer}")
    pipe.set_lora(file)
    assert_weights(pipe, merged(base_weights(tiny()), pairs, 0.25))


def test_diffusion_pipes_folder(pipe, tiny, tmp_path):
    pairs = write(tmp_path / "adapter_model.safetensors", {"format": "pt"}, **COMFYUI)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "alpha_pattern": {}, "use_dora": False}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    pipe.set_lora(tmp_path)
    assert_weights(pipe, merged(base_weights(tiny()), pairs))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"lora_alpha": "much"}, "cannot work out the scale.*much"),
        ({"lora_alpha": "nan"}, "is nan"),
        ({"lora_config": "{"}, "not valid JSON"),
        ({"lora_config": "[1]"}, "must be a JSON object"),
        ({"lora_config": '{"init_lora_weights": "pissa_niter_4"}'}, "PiSSA"),
        ({"use_dora": "True"}, "DoRA"),
    ],
)
def test_a_header_that_cannot_be_followed_is_refused(pipe, tmp_path, header, message):
    write(file := tmp_path / "a.safetensors", header)
    with pytest.raises(vcore.VcoreError, match=message):
        pipe.set_lora(file)


@pytest.mark.parametrize(("key", "method"), [("lokr_t2", "LoKr"), ("hada_t1", "LoHa"), ("lora_mid.weight", "LoCon")])
def test_other_methods_are_refused_by_name(pipe, tiny, tmp_path, key, method):
    pairs = factors(base_weights(tiny()), [LAYER])
    file = save(tmp_path / "a.safetensors", pairs, extra={f"transformer.proj_out.{key}": torch.ones(2, 2)})
    with pytest.raises(vcore.VcoreError, match=method):
        pipe.set_lora(vcore.Lora(file, allow_unmatched=True))


@given(st.integers(1, 512), st.floats(0.01, 512), st.booleans())
def test_repeating_alpha_in_a_tensor_changes_nothing(rank, alpha, rslora):
    settings = {"lora_alpha": str(alpha), "use_rslora": rslora}
    expected = pytest.approx(alpha / rank ** (0.5 if rslora else 1))
    assert scale(LAYER, rank, None, settings) == expected and scale(LAYER, rank, alpha, settings) == expected

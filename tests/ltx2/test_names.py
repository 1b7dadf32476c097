"""The name maps, against diffusers' modules and its converter, and the published configurations."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from diffusers import LTX2VideoTransformer3DModel
from diffusers.loaders.lora_conversion_utils import _convert_non_diffusers_ltx2_lora_to_diffusers
from hypothesis import given, settings
from hypothesis import strategies as st

import vcore
from tests.helpers import edit_json
from tests.ltx2 import tiny
from vcore.parts import Weights
from vcore_ltx2 import names
from vcore_ltx2.dit import LTX2DiT
from vcore_ltx2.spec import DiTConfig

SWITCHES = ("ff_bias", "audio_ff_bias", "use_prompt_embeddings", "use_prompt_adaln_single", "gated_attn")


@st.composite
def configs(draw):
    config = tiny.DITS["2.5"] | {name: draw(st.booleans()) for name in (*SWITCHES, "cross_attn_mod")}
    config |= {f"audio_{name}": config[name] for name in ("gated_attn", "cross_attn_mod")}
    return config | {"num_layers": draw(st.integers(1, 2))}


def shapes(tensors):
    return {name: tuple(x.shape) for name, x in tensors.items() if not names.DIT.is_unused(name)}


@settings(max_examples=10)
@given(configs())
def test_both_namings_round_trip_and_agree_with_diffusers(config):
    ours = {name: torch.randn_like(x) for name, x in LTX2DiT(DiTConfig(**config)).state_dict().items()}
    stored = names.DIT.to_stored(ours)
    with torch.device("meta"):
        assert shapes(stored) == shapes(LTX2VideoTransformer3DModel(**config).state_dict())
    original = names.OTHER_DITS["original"].to_stored(ours)
    assert original.keys() != stored.keys()
    converted = _convert_non_diffusers_ltx2_lora_to_diffusers({f"diffusion_model.{n}": x for n, x in original.items()})
    assert all(torch.equal(converted[f"transformer.{name}"], x) for name, x in stored.items())
    for naming, tensors in ((names.DIT, stored), (names.OTHER_DITS["original"], original)):
        assert all(torch.equal(ours[name], x) for name, x in naming.from_stored(tensors, ours).items())


@pytest.mark.reference
@pytest.mark.parametrize(("revision", "billions"), [("2", 18.9), ("2.3", 19.0), ("2.5", 19.0)])
def test_a_published_configuration_builds_and_every_name_maps(saved, tmp_path, revision, billions):
    folder = shutil.copytree(saved(revision, distilled=True).folder, tmp_path / "published")
    shutil.copytree(Path(os.environ["VCORE_REFERENCE_DIR"], f"published/LTX-{revision}"), folder, dirs_exist_ok=True)
    text = json.loads((file := folder / "text_encoder/config.json").read_text())["text_config"]
    text.pop("per_layer_config", None)
    sizes = {"hidden_size": 3840, "num_hidden_layers": 48, "layer_types": 24 * text["layer_types"]}
    edit_json(file, text_config=text | sizes)
    pipe = vcore.Pipeline(folder, device="cpu")
    with torch.device("meta"):
        parts = pipe.model.parts(pipe.runtime)
        theirs = LTX2VideoTransformer3DModel.from_config(pipe.checkpoint.config("transformer/config.json"))
    ours = dict(parts["dit"].module.named_parameters())
    assert {piece.stored: piece.stored_shape for piece in names.DIT.pieces(ours)} == shapes(theirs.state_dict())
    assert sum(x.numel() for x in ours.values()) / 1e9 == pytest.approx(billions, abs=0.05)
    assert all(x.is_meta for part in parts.values() if isinstance(part, Weights) for x in part.module.parameters())
    request = pipe.request("a fox")
    assert pipe.model.latent_shapes(request) == {"video": (1, 128, 16, 32, 48), "audio": (1, 8, 126, 16)}
    assert (request.spatio_temporal_guidance_blocks, request.num_inference_steps, request.refine) == (None, 8, True)

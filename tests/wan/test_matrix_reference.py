"""The golden vectors from Skywork's code, through the plugin's own loading and sampling."""

import dataclasses
import json
import os
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import vcore
from tests.helpers import DEVICE
from tests.wan.games import DIALECTS, SIZE, renamed, save_game
from vcore.attention import Attention, Case
from vcore.layers import fuse
from vcore.stage import Stage, replace
from vcore_wan.matrix import names
from vcore_wan.matrix.conditioning import PICTURE, SEEN
from vcore_wan.matrix.controls import windows
from vcore_wan.matrix.dit import GameDiT
from vcore_wan.matrix.spec import GameConfig

pytestmark = pytest.mark.reference
FOLDER = Path(os.environ.get("VCORE_REFERENCE_DIR", ""), "matrixgame")
CASES = {file.stem: json.loads(file.read_text()) for file in sorted(FOLDER.glob("*.json"))}
PUBLISHED = CASES.pop("tensors", {})
CAUSAL = [name for name, case in CASES.items() if "sampling" in case]
WHOLE = [name for name in CASES if name not in CAUSAL]


def vectors(name):
    return {key: x.float().to(DEVICE) for key, x in load_file(FOLDER / f"{name}.safetensors").items()}


def checkpoint(name, folder, dialect="diffusers", **changes):
    weights = {
        re.sub(r"^weights.(model.)?", "", key): x.cpu()
        for key, x in vectors(name).items()
        if key.startswith("weights.")
    }
    return save_game(folder, CASES[name]["config"] | changes, weights, name in CAUSAL, dialect)


def assert_close(ours, theirs):
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()


def actions_of(given):
    return torch.cat([given[name] for name in ("in.keyboard", "in.mouse") if name in given], -1)


@torch.no_grad()
def forward(pipe, given, latents, timesteps, fused=False):
    fuse(dit := pipe.part("dit"), fused)
    frames, backend = latents.shape[2], pipe.attention[1]
    geometry = dataclasses.replace(pipe.model.geometry(pipe.defaults(**SIZE)), grid=(frames, 2, 3))
    attention = Attention(backend, backend.plan(Case(geometry, latents.device, torch.float32)))
    inputs = torch.cat([latents, given["in.condition"][:, :, :frames]], 1)
    actions = windows(actions_of(given), range(frames), dit.actions)
    return dit(inputs, timesteps, dit.context(given["in.clip_states"]), attention, None, actions)


class Given(Stage):
    """In place of the encoders."""

    def __init__(self, name, field, value):
        super().__init__()
        self.name, self.provides, self._value = name, (field,), value

    def place(self, stages):
        return replace(stages, self.name, self)

    def run(self, state, run):
        state[self.provides[0]] = self._value


def rollout(folder, name):
    given, case = vectors(name), CASES[name]
    picture = Given("image", PICTURE, given["in.condition"][:, 4:].split(case["sampling"]["num_frame_per_block"], 2))
    stages = [Given("clip", SEEN, given["in.clip_states"]), picture]
    pipe = vcore.Pipeline(folder, device=DEVICE, dtype="float32", kernels="torch", stages=stages)
    assert list(pipe.defaults().timesteps) == case["sampling"]["denoising_step_list"]
    return pipe.denoise(image=Image.new("RGB", (8, 8)), actions=actions_of(given), seed=case["noise_seed"], **SIZE)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", WHOLE)
def test_matrix_bidirectional_forward(name, dialect, tmp_path):
    # As in the published config, which has too few keys.
    actions = {"action_config": CASES[name]["config"]["action_config"] | {"keyboard_dim_in": 4}}
    pipe = vcore.Pipeline(checkpoint(name, tmp_path, dialect, **actions), device=DEVICE, dtype="float32")
    given = vectors(name)
    assert_close(forward(pipe, given, given["in.latents"], given["in.timestep"]), given["out.velocity"])
    assert_close(pipe.part("dit").context(given["in.clip_states"]).text, given["out.context"])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", WHOLE)
def test_matrix_action_module(name, fused, tmp_path):
    pipe, given = vcore.Pipeline(checkpoint(name, tmp_path), device=DEVICE, dtype="float32"), vectors(name)
    block, calls = pipe.part("dit").blocks[0], []
    block.keyboard.register_forward_pre_hook(lambda _, inputs: calls.append(inputs[1:]))
    forward(pipe, given, given["in.latents"], given["in.timestep"])
    fuse(block, fused)
    with torch.no_grad():
        assert_close(sum(block.act(given["out.action0.input"], *calls[0])), given["out.action0.output"])


@pytest.mark.parametrize("name", CAUSAL)
def test_matrix_causal_forwards(name, tmp_path):
    pipe, given = vcore.Pipeline(checkpoint(name, tmp_path), device=DEVICE, dtype="float32"), vectors(name)
    noise = given["in.noise"]
    assert_close(forward(pipe, given, noise[:, :, :3], noise.new_full((1,), 1000)), given["out.first_velocity"])
    assert_close(forward(pipe, given, noise, given["in.masked.timestep"]), given["out.masked.velocity"])


@pytest.mark.parametrize("name", CAUSAL)
def test_matrix_rollout_from_the_seed(name, tmp_path):
    assert_close(rollout(checkpoint(name, tmp_path), name), vectors(name)["out.latents"])


@pytest.mark.parametrize("name", [name for name in CAUSAL if "short_window" in CASES[name]])
def test_matrix_rollout_in_a_short_window(name, tmp_path):
    folder = checkpoint(name, tmp_path, local_attn_size=CASES[name]["short_window"])
    assert_close(rollout(folder, name), vectors(name)["out.short_window.latents"])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("model", [name for name in PUBLISHED if "config" in PUBLISHED[name]])
def test_matrix_every_published_name_maps(model, dialect):
    own, config = PUBLISHED[model], GameConfig.parse(PUBLISHED[model]["config"], model)
    stored = dict(PUBLISHED["top"])
    for layer in range(config.num_layers):
        stored |= {f"blocks.{layer}.{name}": shape for name, shape in PUBLISHED["block"].items()}
    for layer in config.action_config.blocks:
        stored |= {f"blocks.{layer}.action_model.{name}": shape for name, shape in own["action_model"].items()}
    assert len(stored) == own["tensors"]
    keys = own["action_model"]["keyboard_embed.0.weight"][1]
    with torch.device("meta"):
        dit = GameDiT(config, config.action_config.model_copy(update={"keyboard_dim_in": keys}))
    table = names.OTHER_NAMES.get(dialect, names.DIT)
    ours = {piece.stored: list(piece.stored_shape) for piece in table.pieces(dit.state_dict())}
    assert ours == {renamed(name, dialect): shape for name, shape in stored.items() if not table.is_unused(name)}

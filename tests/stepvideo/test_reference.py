"""The golden vectors from StepFun's code, through the plugin's own loading and sampling."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import vcore
from tests.helpers import DEVICE
from tests.stepvideo.tiny import CLIP, save_configs
from vcore.attention import Attention, Case, Geometry
from vcore.checkpoint import Checkpoint
from vcore.dense import Dense
from vcore.latents import ByStream
from vcore.layers import fuse
from vcore.runtime import Runtime
from vcore.sampling import TEXT, Prompts
from vcore.sampling.sampler import Euler
from vcore.stage import Stage, replace
from vcore_stepvideo import conditioning
from vcore_stepvideo.encoders import Text
from vcore_stepvideo.model import StepVideo
from vcore_stepvideo.vae import layers as vae_layers

pytestmark = pytest.mark.reference

RUNTIME = Runtime.choose(DEVICE, "float32")
FILES = {
    "dit": "transformer/diffusion_pytorch_model.safetensors",
    "vae": "vae/vae_v2.safetensors",
    "stepllm": "step_llm/model.safetensors",
}


def path(name):
    return Path(os.environ["VCORE_REFERENCE_DIR"], "stepvideo", name)


def described(name):
    return json.loads(path(f"{name}.json").read_text())


def vectors(name):
    """The inputs and outputs that the JSON file lists."""
    tensors = load_file(path(f"{name}.safetensors"), DEVICE)
    return {key: tensors[key].float() for key in described(name)["tensors"]}


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual.to(expected) - expected).abs().max() <= 1e-4 * expected.abs().max()


def parts_of(folder):
    with torch.device("meta"):
        return StepVideo(Checkpoint.open(folder)).parts(RUNTIME)


def load(folder, name):
    return parts_of(folder)[name].load(Checkpoint.open(folder), RUNTIME)


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    dit, vae, llm = (described(name)["config"] for name in FILES)
    clip = CLIP | {"hidden_size": dit["caption_channels"][1]}
    folder = save_configs(tmp_path_factory.mktemp("golden"), dit, vae, llm, clip)
    for name, file in FILES.items():
        tensors = load_file(path(f"{name}.safetensors")).items()
        save_file({key.removeprefix("weights."): x for key, x in tensors if key.startswith("weights.")}, folder / file)
    return folder


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.gpu)])
@torch.no_grad()
def test_the_dit_on_a_batch_of_unequal_prompts(golden, fused):
    dit, given = load(golden, "dit"), vectors("dit")
    fuse(dit, fused)
    latents, clip = given["in.latents"].transpose(1, 2), given["in.clip_states"]
    lengths = given["in.text_mask"][:, clip.shape[1] :].sum(1).int().tolist()
    context = dit.context(given["in.llm_states"], clip, lengths)
    assert len(set(lengths)) > 1
    assert_close(context.text, given["out.context"])
    geometry = Geometry(tuple(latents.shape[2:]), len(dit.blocks), dit.config.num_attention_heads, 128)
    attention = Attention(Dense(), Dense().plan(Case(geometry, RUNTIME.device, RUNTIME.dtype)))
    assert_close(dit(latents, given["in.timestep"], context, attention).transpose(1, 2), given["out.velocity"])


def test_the_guided_loop(golden):
    given, loop = vectors("dit"), described("dit")["loop"]
    llm, clip, mask = (given[f"in.loop.{name}"] for name in ("llm_states", "clip_states", "text_mask"))
    texts = [Text(llm[i, None, : int(mask[i, clip.shape[1] :].sum())], clip[i, None]) for i in range(2)]

    class GivenText(Stage):
        name, provides = "text", (TEXT,)

        def place(self, stages):
            return replace(stages, "text", self)

        def run(self, state, run):
            state[TEXT] = Prompts(*texts)

    noise = given["in.loop.noise"].transpose(1, 2)
    size = {"num_frames": noise.shape[2] // 3 * 17, "height": 16 * noise.shape[3], "width": 16 * noise.shape[4]}
    pipe = vcore.load(golden, device=DEVICE, dtype="float32", stages=[GivenText()])
    latents = pipe.denoise("", latents=noise, flow_shift=loop.pop("time_shift"), **loop, **size)
    assert_close(latents.transpose(1, 2), given["out.loop.latents"])


# With the lower limit, the largest convolutions take a frame or two at a time.
@pytest.mark.parametrize(("case", "limit"), [("", 2**31 - 1), ("image.", 2**31 - 1), ("", 32 * 48 * 16)])
def test_the_vae(golden, monkeypatch, case, limit):
    monkeypatch.setattr(vae_layers, "MAX_ELEMENTS", limit)
    given = vectors("vae")
    moments = load(golden, "vae_encoder")(given[f"in.{case}pixels"].transpose(1, 2))
    assert_close(moments.transpose(1, 2), given[f"out.{case}moments"])
    chunks = load(golden, "decoder").decode(given[f"in.{case}latents"].transpose(1, 2), {})
    assert_close(torch.cat(list(chunks)).movedim(-1, 1)[None], given[f"out.{case}pixels"])


def test_step_llm_with_and_without_padding(golden):
    llm, given = load(golden, "text_encoder"), vectors("stepllm")
    ids, lengths = given["in.input_ids"].long().tolist(), given["in.attention_mask"].sum(1).int().tolist()
    assert_close(torch.stack(llm(ids)), given["out.hidden_states"])
    unpadded = llm([text[:length] for text, length in zip(ids, lengths, strict=True)])
    assert_close(torch.cat(unpadded), given["out.hidden_states"][given["in.attention_mask"].bool()])


def test_the_scheduler():
    given, cases = vectors("scheduler"), described("scheduler")["cases"]
    assert cases
    for name, case in cases.items():
        sigmas, reverse = Euler().schedule(case["num_inference_steps"], case["time_shift"]), case["reverse"]
        seen, velocities = [], iter(given[f"in.{name}.velocities"])

        def dit(latents, time, context, attention, seen=seen, velocities=velocities):
            seen.append(float(time))
            return next(velocities)

        def velocity(x, sigma, step, dit=dit, reverse=reverse):
            return ByStream(video=conditioning.velocity(dit, x, torch.tensor(sigma["video"]), None, None, reverse))

        start, levels = ByStream(video=given[f"in.{name}.sample"]), [ByStream(video=sigma) for sigma in sigmas]
        samples = [x["video"] for x in Euler().steps(start, levels, velocity, None)]
        assert_close(torch.stack(samples), given[f"out.{name}.samples"])
        times = sigmas if reverse else [1 - sigma for sigma in sigmas]
        assert_close(torch.tensor(times), given[f"out.{name}.sigmas"])
        assert_close(torch.tensor(seen), given[f"out.{name}.timesteps"])


def test_full_size_names_and_shapes_map_both_ways(tmp_path):
    parts, listed = parts_of(save_configs(tmp_path, {}, None, {}, {})), described("tensors")
    for file, owners in {"dit": ["dit"], "stepllm": ["text_encoder"], "vae": ["decoder", "vae_encoder"]}.items():
        theirs, exported = {name: torch.empty(shape, device="meta") for name, shape in listed[file].items()}, {}
        for part in map(parts.get, owners):
            ours = part.module.state_dict()
            exported |= part.names.to_stored(ours)
            assert shapes(part.names.from_stored(theirs, ours)) == shapes(ours)
        assert shapes(exported) == listed[file]


def shapes(tensors):
    return {name: list(tensor.shape) for name, tensor in tensors.items()}

"""FastH3's checkpoints choose their own steps, shifts and attention."""

import json

import pytest
import torch
from diffusers.models.transformers import transformer_minimax_h3
from safetensors.torch import load_file, save_file

import vcore
from tests.attn_vsa.test_packed import reference
from tests.helpers import edit_json, error
from tests.minimax.oracle import assert_matches
from tests.minimax.tiny import DIT, FASTH3
from vcore import VcoreError
from vcore.latents import shift_sigma

SIZE = {"height": 160, "width": 192, "num_frames": 22, "seed": 1}
CONTRACT = FASTH3 | {"vsa_sparsity": 0.7, "video_scheduler_shift": 10, "audio_scheduler_shift": 2}


@pytest.fixture
def gates():
    shape = DIT["num_layers"], DIT["num_attention_heads"] * DIT["attention_head_dim"], DIT["hidden_size"]
    return 0.3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def student(copy, gates):
    file = copy / "transformer/diffusion_pytorch_model.safetensors"
    own = {f"transformer_blocks.{n}.attn.to_gate_compress.weight": gate.clone() for n, gate in enumerate(gates)}
    save_file({name: x.clone() for name, x in load_file(file).items()} | own, file)
    (copy / "fastvideo_inference.json").write_text(json.dumps(CONTRACT))
    return copy


def test_it_is_diffusers_network_under_packed_vsa(student, gates, oracle, monkeypatch):
    grid, segments, pending = (7, 5, 6), (len("a fox"), 2 * 37), []
    dense = transformer_minimax_h3.dispatch_attention_fn

    def attend(q, k, v, **options):
        """diffusers has the video last. The refiner has no gate, and stays dense."""
        if not pending:
            return dense(q, k, v, **options)
        inputs = (x.roll(-sum(segments), 1) for x in (q, k, v, pending.pop().view_as(q)))
        return reference(*inputs, grid, segments, 0.7).roll(sum(segments), 1)

    monkeypatch.setattr(transformer_minimax_h3, "dispatch_attention_fn", attend)
    for block, gate in zip(oracle.transformer.transformer_blocks, gates, strict=True):
        hooks = {0: lambda _, inputs, gate=gate: pending.append(inputs[0] @ gate.T)}
        monkeypatch.setattr(block.attn, "_forward_pre_hooks", hooks)
    for scheduler, shift in ((oracle.scheduler, 10), (oracle.audio_scheduler, 2)):
        scheduler.register_to_config(shift_provided_sigmas=False)
        sigmas, plain = [shift_sigma(level, shift) for level in (0.999, 0.749, 0.5, 0.25, 0)], scheduler.set_timesteps
        monkeypatch.setattr(
            scheduler, "set_timesteps", lambda *_, sigmas=sigmas, plain=plain, **__: plain(sigmas=sigmas)
        )
    video = vcore.load(student, device="cpu").generate("a fox", **SIZE)
    assert_matches(video, oracle, "a fox", num_inference_steps=4, **SIZE)


def test_it_runs_in_int8_and_densely(student):
    options = {}, {"attention_options": {"precision": "int8"}}, {"attention": "dense"}
    exact, int8, dense = (vcore.load(student, device="cpu", **x).denoise("a fox", **SIZE)["video"] for x in options)
    assert 0 < error(int8, exact) < 0.02 < error(dense, exact)


def test_a_dense_student_stays_dense(copy):
    contract = {name: FASTH3[name] for name in ("schema_version", "dmd_denoising_steps")}
    (copy / "fastvideo_inference.json").write_text(json.dumps(contract))
    pipe = vcore.Pipeline(copy, device="cpu")
    assert pipe.attention[0] == "dense"
    assert pipe.request("").sigmas == pytest.approx([shift_sigma(x, 12) for x in (0.999, 0.749, 0.5, 0.25)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pdd_steps": 32}, "parallel decoding"),
        ({"vsa_tile_size": 256}, "vsa_tile_size of 64"),
        ({"schema_version": "fasth3-inference-contract-v2"}, "schema_version"),
        ({"dmd_denoising_steps": [250, 999]}, "must fall"),
    ],
)
def test_other_contracts_are_refused(student, changes, message):
    edit_json(student / "fastvideo_inference.json", **changes)
    with pytest.raises(VcoreError, match=message):
        vcore.Pipeline(student, device="cpu")

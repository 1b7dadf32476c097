"""The DiT under each attention backend, under TeaCache and in training, against diffusers'."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_hunyuan_video
from safetensors.torch import load_file, save_file
from torch import nn

import vcore
from tests.attn_vsa.test_operator import dense_vsa
from tests.helpers import error
from vcore.attention import Attention, Case, Geometry
from vcore.dense import Dense
from vcore.layers import fuse
from vcore_attn_sta import sliding_tile_attention
from vcore_hunyuan import names
from vcore_hunyuan.dit import SIGNAL, ParallelFeedForward
from vcore_quant import fp8

GRID, TEXT = (5, 5, 6), 4
REQUEST = {"prompt": "a red ball", "height": 80, "width": 96, "num_frames": 17, "num_inference_steps": 2}
REQUEST |= {"guidance_scale": 6.0}


def latents(folder, changes=None, **options):
    return vcore.load(folder, device="cpu", **options).denoise(**REQUEST | (changes or {}), seed=0)


def with_attention(oracle, monkeypatch, attend):
    """diffusers' latents with `attend` in its joint attention, on a prompt with no padding."""
    monkeypatch.setattr(transformer_hunyuan_video, "dispatch_attention_fn", lambda q, k, v, **_: attend(q, k, v))
    generator = torch.Generator().manual_seed(0)
    return oracle(**REQUEST, max_sequence_length=TEXT, generator=generator, output_type="latent").frames


@pytest.fixture(scope="module")
def dense(folder):
    return latents(folder)


def test_sta_matches_diffusers_with_the_same_windows(folder, oracle, dense, monkeypatch):
    options = {"tile": (2, 2, 2), "window": (1, 3, 1), "dense_steps": 0}
    sparse = latents(folder, attention="sta", attention_options=options)
    expected = with_attention(
        oracle, monkeypatch, lambda *qkv: sliding_tile_attention(*qkv, GRID, (1, 3, 1), (2, 2, 2), TEXT)
    )
    assert error(sparse, expected) < 1e-5 and error(sparse, dense) > 1e-3
    assert error(latents(folder, attention="sta", attention_options=options | {"window": (3, 3, 3)}), dense) < 1e-5


def test_vsa_without_gates_or_sparsity_is_dense(folder, dense):
    assert error(latents(folder, attention="vsa", attention_options={"sparsity": 0}), dense) < 1e-5


def test_a_checkpoint_with_gates_selects_vsa_and_matches_diffusers_with_the_dense_rule(copy, oracle, monkeypatch):
    file, pending = copy / "transformer/diffusion_pytorch_model.safetensors", []
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, block in oracle.transformer.named_modules():
        if type(block).__name__.endswith("TransformerBlock"):
            gate = nn.Linear(48, 48).requires_grad_(False)
            tensors |= gate.state_dict(prefix=f"{name}.to_gate_compress.")

            def attend(*, gate=gate, real=block.attn.forward, **inputs):
                pending.append(gate(torch.cat([inputs["hidden_states"], inputs["encoder_hidden_states"]], 1)))
                return real(**inputs)

            monkeypatch.setattr(block.attn, "forward", attend)
    save_file(tensors, file)
    expected = with_attention(
        oracle, monkeypatch, lambda q, k, v: dense_vsa(q, k, v, pending.pop().view_as(q), GRID, 0.8, TEXT, q.dtype)
    )
    assert error(latents(copy), expected) < 1e-5


@pytest.fixture
def dit(folder):
    return vcore.load(folder, device="cpu").part("dit")


def batch():
    """Our inputs for two clips, and the same for diffusers."""
    torch.manual_seed(0)
    x, text, pooled = torch.randn(2, 4, 2, 4, 6), torch.randn(2, 5, 32), torch.randn(2, 16)
    timesteps, guidance = torch.tensor([900.5, 20]), torch.tensor([6000.0, 1000])
    plan = Dense().plan(Case(Geometry((2, 2, 3), 4, 3, 16, text_length=5), torch.device("cpu"), torch.float32))
    padded = F.pad(text, (0, 0, 0, 3), value=9), F.pad(torch.ones(2, 5), (0, 3))
    return (x, timesteps, text, pooled, guidance, Attention(Dense(), plan)), (x, timesteps, *padded, pooled, guidance)


def test_a_batch_matches_diffusers_in_outputs_and_gradients(dit, oracle):
    (ours, theirs), wanted = batch(), dict(oracle.transformer.named_parameters())
    fuse(dit.requires_grad_())
    actual, expected = dit(*ours), oracle.transformer(*theirs).sample
    assert error(actual, expected) < 1e-5
    actual.square().sum().backward()
    found = names.DIT.to_stored({name: parameter.grad for name, parameter in dit.named_parameters()})
    for name, gradient in zip(wanted, torch.autograd.grad(expected.square().sum(), [*wanted.values()]), strict=True):
        assert (found[name] - gradient).norm() < 1e-3 * (gradient.norm() + 0.1), name


def test_a_plan_for_another_text_length_is_refused(dit):
    x, timesteps, text, *rest = batch()[0]
    with pytest.raises(ValueError, match="planned for 5 text tokens, not 4"):
        dit(x, timesteps, text[:, 1:], *rest)


@torch.no_grad()
def test_teacaches_signal_is_the_first_blocks_modulated_input(dit, oracle):
    (*inputs, attention), (x, timesteps, _, _, pooled, guidance) = batch()
    seen, peer = {}, oracle.transformer
    dit(*inputs, dataclasses.replace(attention, cache=lambda _, x, signals, step: seen.update(signals) or x))
    condition = peer.time_text_embed(timesteps, pooled, guidance)[0]
    assert error(seen[SIGNAL], peer.transformer_blocks[0].norm1(peer.x_embedder(x), emb=condition)[0]) < 1e-5


def test_teacache_skips_steps_in_each_branch(folder, dense):
    assert error(latents(folder, teacache={"coefficients": [1], "threshold": 0}), dense) < 1e-6
    pipe, passes = vcore.load(folder, device="cpu", teacache={"coefficients": [1], "threshold": 1.5}), []
    pipe.part("dit").single_blocks[0].register_forward_hook(lambda _, inputs, x: passes.append(x.shape[1] - 150))
    pipe.denoise(**REQUEST | {"num_inference_steps": 4}, true_cfg_scale=2)
    assert passes == [TEXT, 1] * 3


@torch.no_grad()
def test_the_fused_feed_forward_takes_layers_that_were_replaced():
    layer, (h, read) = ParallelFeedForward(16, 32), torch.randn(2, 2, 5, 16)
    expected = layer(h, read)
    fuse(layer)
    assert error(layer(h, read), expected) < 1e-6
    layer.up, layer.down = nn.Sequential(layer.up), nn.Sequential(layer.down)
    assert error(layer(h, read), expected) < 1e-6


def test_fp8_takes_every_layer_of_the_blocks_but_the_modulation(dit):
    for block in dit.repeated_blocks():
        fp8.FP8().apply(block, "")
    assert sum(isinstance(layer, fp8.Linear) for layer in dit.modules()) == 2 * 8 + 2 * 3
    left = [name for block in dit.repeated_blocks() for name, x in block.named_modules() if isinstance(x, nn.Linear)]
    assert left == ["video.modulation", "text.modulation"] * 2 + ["modulation"] * 2

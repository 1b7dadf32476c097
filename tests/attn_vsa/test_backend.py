import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers import transformer_wan

import vcore
from benchmarks.random_wan import save_fastwan
from tests.attn_vsa.test_operator import dense_vsa
from tests.helpers import error
from vcore import VcoreError

REQUEST = {"height": 80, "width": 144, "num_frames": 17, "seed": 0}
GRID = (5, 5, 9)


@pytest.fixture(scope="module")
def fastwan(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fastwan")
    return folder, save_fastwan(tiny(), folder)


@torch.no_grad()
def test_a_gated_checkpoint_needs_no_flags_and_matches_diffusers_dit_with_the_dense_rule(fastwan, tiny, monkeypatch):
    folder, gates = fastwan
    pipe = vcore.load(folder, device="cpu")
    plan = pipe.describe(pipe.request("a", **REQUEST))
    assert (plan["attention"], plan["attention_options"]["sparsity"], plan["num_inference_steps"]) == ("vsa", 0.8, 3)

    peer, pending = WanTransformer3DModel.from_pretrained(tiny() / "transformer"), []
    for number, block in enumerate(peer.blocks):
        weights = [gates[f"blocks.{number}.to_gate_compress.{name}"] for name in ("weight", "bias")]
        block.attn1.register_forward_pre_hook(
            lambda _, inputs, weights=weights: pending.append(torch.nn.functional.linear(inputs[0], *weights))
        )
    dense = transformer_wan.dispatch_attention_fn

    def attend(q, k, v, **options):
        if not pending:
            return dense(q, k, v, **options)
        return dense_vsa(q, k, v, pending.pop().view_as(q), GRID, 0.8, 0, torch.float32)

    monkeypatch.setattr(transformer_wan, "dispatch_attention_fn", attend)
    text = pipe.part("text_encoder")(torch.tensor([pipe.part("tokenizer").encode("a red ball").ids]))
    text, noise = torch.nn.functional.pad(text, (0, 0, 0, 512 - text.shape[1])), torch.randn(1, 4, 5, 10, 18)
    expected = noise - peer(noise, torch.tensor([1000]), text).sample
    assert error(pipe.denoise("a red ball", latents=noise, timesteps=[1000], **REQUEST), expected) < 1e-5


def test_a_gated_checkpoint_under_another_backend_says_what_it_is_for(fastwan):
    with pytest.raises(VcoreError, match=r"(?s)is for the attention vsa, not dense.*to_gate_compress"):
        vcore.load(fastwan[0], attention="dense")


def test_a_dense_checkpoint_runs_with_zero_gates_and_a_warning(tiny, caplog):
    def latents(**keywords):
        return vcore.load(tiny(), device="cpu", **keywords).denoise("a", num_inference_steps=2, **REQUEST)

    exact = latents()
    assert error(latents(attention="vsa", attention_options={"sparsity": 0}), exact) < 1e-5
    assert "not trained for VSA" in caplog.text
    sparse, older = (latents(attention="vsa", attention_options={"budget": rule}) for rule in ("tiles", "tokens"))
    assert error(sparse, exact) > 1e-3 and error(older, sparse) > 1e-3


def test_a_backend_that_wraps_vsa_gets_its_gates_from_the_blocks_input(fastwan, monkeypatch):
    settings = {"height": 32, "width": 48, "num_frames": 5, "seed": 0}
    pipe = vcore.load(fastwan[0], device="cpu")
    expected = pipe.denoise("a ball", **settings)
    monkeypatch.setattr(pipe.attention[1], "per_token", lambda *_: None)
    assert torch.equal(pipe.denoise("a ball", **settings), expected)

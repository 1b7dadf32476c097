"""One forward of Wan2.1 1.3B at 81 x 480 x 832, beside diffusers."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel

import vcore
from benchmarks.harness import Bench, Row, race, relative_error
from vcore.attention import Attention, Case
from vcore.dense import Dense, DenseOptions

SIZE = {"num_frames": 81, "height": 480, "width": 832}
TEXT_TOKENS = 128  # About the length of Wan's default negative prompt.


def load_peer(bench: Bench, dtype: torch.dtype) -> WanTransformer3DModel:
    return WanTransformer3DModel.from_pretrained(
        bench.checkpoint / "transformer", dtype=dtype, device_map="cuda"
    ).cuda()


def measure(bench: Bench) -> Iterator[Row]:
    pipe = bench.pipe
    request, dit = pipe.request("", **SIZE), pipe.part("dit")
    plan = Dense().plan(Case(pipe.model.geometry(request), pipe.runtime.device, torch.bfloat16))
    attention, on_cudnn = (Attention(Dense(DenseOptions(kernel=kernel)), plan) for kernel in ("auto", "torch"))
    torch.manual_seed(0)
    latents = torch.randn(pipe.model.latent_shape(request), device="cuda").bfloat16()
    timestep = torch.tensor([700.0], device="cuda")
    full = torch.randn(1, 512, dit.config.text_dim, device="cuda").bfloat16()
    padded = F.pad(full[:, :TEXT_TOKENS], (0, 0, 0, 512 - TEXT_TOKENS))
    context, longest = dit.context(full[:, :TEXT_TOKENS]), dit.context(full)

    exact = load_peer(bench, torch.float32)(latents.float(), timestep, padded.float()).sample
    eager, compiled = load_peer(bench, torch.bfloat16), load_peer(bench, torch.bfloat16)
    compiled.compile_repeated_blocks(fullgraph=True)
    fast = vcore.load(bench.checkpoint, fast=True)
    fast_dit, in_8_bits = fast.part("dit"), Attention(fast.attention[1], plan)
    fast_context = fast_dit.context(full[:, :TEXT_TOKENS])
    contenders = [
        lambda: dit(latents, timestep, context, attention),
        lambda: compiled(latents, timestep, padded).sample,
        lambda: eager(latents, timestep, padded).sample,
        lambda: dit(latents, timestep, longest, attention),
        lambda: dit(latents, timestep, context, on_cudnn),
        lambda: fast_dit(latents, timestep, fast_context, in_8_bits),
    ]
    ours, peer_compiled, peer_eager, ours_longest, ours_on_cudnn, ours_fast = race(*contenders, rounds=3)
    yield Row("Forward, beside diffusers compiled", "s", ours, peer_compiled, target=1.05)
    yield Row("Forward, beside diffusers eager", "s", ours, peer_eager)
    yield Row("Forward with a 512-token prompt, beside diffusers compiled", "s", ours_longest, peer_compiled)
    yield Row("Forward on PyTorch's attention, beside diffusers compiled", "s", ours_on_cudnn, peer_compiled)
    yield Row("Forward with --fast, beside diffusers compiled", "s", ours_fast, peer_compiled, target=1.45)
    yield Row("Error with --fast against float32", "", relative_error(contenders[-1](), exact))
    errors = [relative_error(contender(), exact) for contender in contenders[:3]]
    yield Row("Error against float32, beside diffusers eager", "", errors[0], errors[2], target=1 / 1.1)
    yield Row("Error against float32, beside diffusers compiled", "", errors[0], errors[1], target=1 / 1.1)

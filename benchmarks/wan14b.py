"""One forward of Wan2.1 14B at 81 x 720 x 1280, beside diffusers eager on a fifth of its blocks."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from diffusers import WanTransformer3DModel

import vcore
from benchmarks import full_size
from benchmarks.dit import TEXT_TOKENS
from benchmarks.harness import Bench, Row, once, race
from vcore.attention import Attention, Case
from vcore.dense import Dense

SIZE = {"num_frames": 81, "height": 720, "width": 1280}
SHARE = 5


def measure(bench: Bench) -> Iterator[Row]:
    pipe = vcore.load(full_size.wan(bench.scratch / "wan14b", full_size.WAN_14B))
    dit, device = pipe.part("dit"), pipe.runtime.device
    text, timestep = torch.randn(1, TEXT_TOKENS, 4096, device=device).bfloat16(), torch.tensor([700.0], device=device)
    context, padded = dit.context(text), F.pad(text, (0, 0, 0, 512 - TEXT_TOKENS))

    def inputs(**size: int) -> tuple[object, ...]:
        request = pipe.request("", **SIZE | size)
        attention = Attention(Dense(), Dense().plan(Case(pipe.model.geometry(request), device, torch.bfloat16)))
        return torch.randn(pipe.model.latent_shape(request), device=device).bfloat16(), timestep, context, attention

    def peer_seconds(layers: int) -> float:
        with init_empty_weights():
            peer = WanTransformer3DModel(**full_size.WAN_14B | {"num_layers": layers})
        peer = full_size.peer_of(pipe, peer)
        return race(lambda: peer(full[0], timestep, padded), rounds=1)[0]

    full, layers = inputs(), len(dit.blocks)
    dit(*inputs(num_frames=1))
    around = peer_seconds(0)
    theirs = around + SHARE * (peer_seconds(layers // SHARE) - around)
    yield Row("Forward, beside diffusers eager, scaled from 8 of 40 blocks", "s", once(lambda: dit(*full)), theirs, 1.1)

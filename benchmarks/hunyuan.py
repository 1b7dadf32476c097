"""HunyuanVideo at 117 x 768 x 1280: a dense forward beside diffusers, and 50 steps under FastVideo's STA strategy."""

import dataclasses
import os
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from diffusers import HunyuanVideoTransformer3DModel

import vcore
from benchmarks import full_size
from benchmarks.harness import Bench, Row, once, race, relative_error
from tests.hunyuan.tiny import save_pipeline
from vcore.attention import Attention, AttentionBackend, Case, make_backend
from vcore.dense import Dense
from vcore_attn_sta.backend import STA, STAOptions
from vcore_hunyuan.spec import DiTConfig

SIZE = {"num_frames": 117, "height": 768, "width": 1280}
SMALL = {"num_frames": 9, "height": 256, "width": 384}
TEXT_TOKENS, SHARE, DENSE_STEPS, TIMED_STEPS, PUBLISHED_SECONDS = 60, 10, 15, (15, 32, 49), 501
CONFIGS = {
    "transformer": DiTConfig().model_dump(),
    "vae": {
        "latent_channels": 16,
        "block_out_channels": [128, 256, 512, 512],
        "layers_per_block": 2,
        "norm_num_groups": 32,
    },
    "text_encoder": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128320}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    "text_encoder_2": {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
    },
}


class Forward:
    """The same inputs for vcore's DiT and for diffusers', which pads the text to 256 tokens and masks it."""

    def __init__(self, pipe: vcore.Pipeline, size: dict[str, int]) -> None:
        self.pipe, request, device = pipe, pipe.request("", **size), pipe.runtime.device
        geometry = dataclasses.replace(pipe.model.geometry(request), text_length=TEXT_TOKENS)
        self.case = Case(geometry, device, torch.bfloat16, 50)
        shapes = pipe.model.latent_shape(request), (1, TEXT_TOKENS, 4096), (1, 768)
        self.latents, self.text, self.pooled = (torch.randn(shape, device=device).bfloat16() for shape in shapes)
        self.timestep, self.guidance = torch.tensor([[700.0], [4000.0]], device=device)

    def attention(self, backend: AttentionBackend) -> Attention:
        return Attention(backend, backend.plan(self.case))

    def ours(self, attention: Attention) -> torch.Tensor:
        return self.pipe.part("dit")(self.latents, self.timestep, self.text, self.pooled, self.guidance, attention)

    def theirs(self, peer: torch.nn.Module) -> torch.Tensor:
        text, mask = F.pad(self.text, (0, 0, 0, 256 - TEXT_TOKENS)), torch.arange(256)[None] < TEXT_TOKENS
        latents, text, pooled, mask = (x.to(text.device, peer.dtype) for x in (self.latents, text, self.pooled, mask))
        return peer(latents, self.timestep, text, mask, pooled, self.guidance).sample


def sparse_forwards(full: Forward, backend: AttentionBackend) -> list[float]:
    attention, seconds = full.attention(backend), []
    backend.warm_up(24, 128, full.pipe.runtime.device, torch.bfloat16)
    for attention.step in TIMED_STEPS:
        seconds.append(once(lambda: full.ours(attention)))
    return seconds


def all_steps(dense: float, sparse: list[float]) -> float:
    return DENSE_STEPS * dense + (50 - DENSE_STEPS) * statistics.mean(sparse)


def measure(bench: Bench) -> Iterator[Row]:
    pipe = vcore.load(folder := full_size.enlarge(save_pipeline(bench.scratch / "hunyuan"), CONFIGS))
    dit, small, full = pipe.part("dit"), Forward(pipe, SMALL), Forward(pipe, SIZE)
    double, single = len(dit.double_blocks) // SHARE, len(dit.single_blocks) // SHARE

    def peer(double: int, single: int, dtype: torch.dtype | None = None) -> torch.nn.Module:
        with init_empty_weights():
            model = HunyuanVideoTransformer3DModel(num_layers=double, num_single_layers=single)
        return full_size.peer_of(pipe, model, dtype)

    few, none, exact = peer(double, single), peer(0, 0), small.theirs(peer(double, single, torch.float32))
    with mock.patch.dict(
        dit._modules, double_blocks=dit.double_blocks[:double], single_blocks=dit.single_blocks[:single]
    ):
        errors = [relative_error(x, exact) for x in (small.ours(small.attention(Dense())), small.theirs(few))]
    yield Row("Error of 6 blocks against float32 at 9 x 256 x 384, beside diffusers", "", *errors, target=1 / 1.1)

    some, around = race(partial(full.theirs, few), partial(full.theirs, none), rounds=1)
    dense = once(lambda: full.ours(full.attention(Dense())))
    theirs = around + SHARE * (some - around)
    yield Row("Dense forward, beside diffusers eager, scaled from 6 of 60 blocks", "s", dense, theirs, target=1.4)

    strategy = Path(os.environ["VCORE_REFERENCE_DIR"], "mask_strategy_hunyuan.json.gz")
    sparse = sparse_forwards(full, STA(STAOptions(strategy=strategy)))
    for step, seconds in zip(TIMED_STEPS, sparse, strict=True):
        yield Row(f"Forward at the strategy's step {step}", "s", seconds)
    total = all_steps(dense, sparse)
    yield Row("15 dense and 35 sparse steps, beside the published figure", "s", total, PUBLISHED_SECONDS)

    del dit, few, none
    pipe.close()
    pipe, backend = vcore.load(folder, fast=True), STA(STAOptions(strategy=strategy, precision="int8"))
    small, full = Forward(pipe, SMALL), Forward(pipe, SIZE)
    small.ours(small.attention(make_backend("sage")))
    fast_dense, fast_sparse = once(lambda: full.ours(full.attention(backend))), sparse_forwards(full, backend)
    yield Row("Dense forward with --fast, beside exact", "s", fast_dense, dense)
    yield Row("Those 50 steps with --fast, beside exact", "s", all_steps(fast_dense, fast_sparse), total, target=1.4)

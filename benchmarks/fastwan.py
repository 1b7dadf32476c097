"""FastWan2.1 1.3B, 3 steps, VSA 0.8, 81 x 480 x 832: from a prompt to uint8 frames on the host.

The peer stack is diffusers' text encoding, its compiled DiT with fastvideo-kernel's VSA layer, and its bfloat16 decode.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from diffusers import WanPipeline
from diffusers.models.transformers import transformer_wan
from transformers import T5Tokenizer, UMT5EncoderModel

import vcore
from benchmarks import decode, dit
from benchmarks.harness import Bench, Row, race, run_process
from benchmarks.random_wan import save_fastwan
from benchmarks.vsa import peer_layer
from vcore.decoding import to_uint8
from vcore.media.metrics import similarity
from vcore_enhance.taehv.files import write_random

PROMPT = " ".join(["a red ball bouncing in the snow"] * 8)
GRID, KEPT = (21, 30, 52), 125
SIGMAS = {1000: 1.0, 757: 0.7567567, 522: 0.5217391}
FIRST_CALL = f"""
import pathlib, sys, time, vcore
pipe, start = vcore.load(sys.argv[1]), time.perf_counter()
pipe.generate({PROMPT!r}, **{dit.SIZE})
pathlib.Path(sys.argv[2]).write_text(str(time.perf_counter() - start))
"""


class Gated(transformer_wan.WanAttnProcessor):
    """Sends the gate to `peer_attention` in the place of the mask, which Wan never uses."""

    def __call__(self, attn: Any, hidden: torch.Tensor, text: None, mask: None, rope: Any) -> torch.Tensor:
        return super().__call__(attn, hidden, None, attn.gate(hidden), rope)


def peer_attention() -> Callable[..., torch.Tensor]:
    layer, dense = peer_layer(GRID, KEPT, triton=False), transformer_wan.dispatch_attention_fn

    @torch.library.custom_op("benchmarks::peer_vsa", mutates_args=())
    def vsa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        return layer(q, k, v, gate).contiguous()

    vsa.register_fake(lambda q, *_: q.new_empty(q.shape))

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, attn_mask: Any, **options: Any) -> torch.Tensor:
        return dense(q, k, v, **options) if attn_mask is None else vsa(q, k, v, attn_mask.view(q.shape))

    return attend


def peer_stack(bench: Bench, gates: dict[str, torch.Tensor]) -> Callable[[], np.ndarray]:
    model, vae = dit.load_peer(bench, torch.bfloat16), decode.load_peer(bench, torch.bfloat16)
    for number, block in enumerate(model.blocks):
        block.attn1.gate = torch.nn.Linear(*2 * [block.attn1.inner_dim], device="cuda", dtype=torch.bfloat16)
        block.attn1.gate.load_state_dict(
            {n: gates[f"blocks.{number}.to_gate_compress.{n}"] for n in ("weight", "bias")}
        )
        block.attn1.set_processor(Gated())
    model.compile_repeated_blocks(fullgraph=True)
    umt5 = UMT5EncoderModel.from_pretrained(bench.checkpoint / "text_encoder", dtype=torch.bfloat16).cuda()
    encoder = WanPipeline(T5Tokenizer.from_pretrained(bench.checkpoint / "tokenizer"), umt5, vae, None, model)
    attend = peer_attention()

    def generate() -> np.ndarray:
        text = encoder.encode_prompt(PROMPT, do_classifier_free_guidance=False, max_sequence_length=512)[0]
        generator, latents = torch.Generator().manual_seed(0), 0
        for timestep, sigma in SIGMAS.items():
            noise = torch.randn(1, 21, 16, 60, 104, generator=generator, dtype=torch.bfloat16).cuda().transpose(1, 2)
            latents = (1 - sigma) * latents + sigma * noise.float()
            with mock.patch.object(transformer_wan, "dispatch_attention_fn", attend):
                velocity = model(latents.bfloat16(), torch.tensor([timestep], device="cuda"), text).sample
            latents = latents - sigma * velocity
        return to_uint8(decode.peer_decode(vae, latents)).contiguous().cpu().numpy()

    return generate


def first_call(folder: Path, scratch: Path) -> float:
    """In a new process with an empty kernel cache, after `vcore.load`."""
    caches = {name: str(scratch / "first-call" / name) for name in ("TRITON_CACHE_DIR", "VCORE_CACHE_DIR")}
    run_process([sys.executable, "-c", FIRST_CALL, folder, scratch / "seconds"], caches)
    return float((scratch / "seconds").read_text())


def measure(bench: Bench) -> Iterator[Row]:
    folder, settings = bench.scratch / "fastwan", {"seed": 0, **dit.SIZE}
    peer = peer_stack(bench, save_fastwan(bench.checkpoint, folder))
    plain, fast = vcore.load(folder), vcore.load(folder, fast=True)
    tiny = vcore.load(folder, fast=True, decoder=write_random(bench.scratch / "taew2_1.safetensors"))
    contenders = [partial(pipe.generate, PROMPT, **settings) for pipe in (plain, fast, tiny)]
    ours, ours_fast, ours_tiny, theirs = race(*contenders, peer, rounds=3)
    yield Row("Prompt to frames, exact", "s", ours, theirs, target=1.7)
    yield Row("Prompt to frames, --fast", "s", ours_fast, theirs, target=3.3)
    yield Row("Prompt to frames, --fast with TAEHV", "s", ours_tiny, theirs)
    video, fast_video, tiny_video = (generate() for generate in contenders)
    for stage in ("text", "denoise", "decode"):
        yield Row(f"The stage {stage} with --fast, beside exact", "s", fast_video.timings[stage], video.timings[stage])
    yield Row("TAEHV's decode, beside exact", "s", tiny_video.timings["decode"], video.timings["decode"], target=6)
    fast.close()
    tiny.close()
    yield Row("PSNR of exact against the peer's frames", "dB", similarity(video.frames[::16], peer()[::16]).psnr)
    file = bench.scratch / "fastwan.mp4"
    [saved] = race(lambda: plain.stream(PROMPT, **settings).save(file, overwrite=True), rounds=3)
    yield Row("Prompt to a finished MP4, exact", "s", saved)
    yield Row("First call, empty kernel cache", "s", first_call(folder, bench.scratch))

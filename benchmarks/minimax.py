"""MiniMax-H3 and FastH3 at 124 x 768 x 1344: forwards and decoding beside diffusers, and a capped run."""

import dataclasses
import gc
import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKLMiniMaxH3, MiniMaxH3Transformer3DModel
from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

import vcore
from benchmarks.full_size import DEVICE, write_pooled
from benchmarks.harness import Bench, Row, once, process_peak, race
from tests.helpers import edit_json
from tests.minimax.tiny import FASTH3, save_pipeline
from vcore.attention import Attention, Case, SelfAttention
from vcore.latents import ByStream
from vcore.parts import Weights
from vcore.weights import tensors_of
from vcore_minimax.layout import lay_out
from vcore_minimax.spec import CONTRACT, DiTConfig, VAEConfig

SIZE = {"num_frames": 124, "height": 768, "width": 1344}
CAPPED_SIZE, CAP = {"num_frames": 124, "height": 480, "width": 864}, 16
PROMPT, TEXT_TOKENS, SHARE = "a red fox barks twice in the snow at dusk", 60, 10
PRECISIONS = ("fp8", "int8")
SIGMAS = ByStream({"video": 0.9, "audio": 0.7})
VAE = VAEConfig(latents_mean=(0,) * 24, latents_std=(1,) * 24)
CONFIGS: dict[str, dict[str, Any]] = {
    "transformer": DiTConfig().model_dump(),
    "vae": VAE.model_dump(),
    "audio_vae": {"latent_dim": 2048, "decoder_dim": 1024, "sampling_rate": 32000, "encoder_rates": [2, 4, 4, 5, 5]}
    | {"decoder_rates": [5, 5, 2, 2, 2, 2, 2], "decoder_kernel_sizes": [9, 9, 4, 4, 4, 4, 4]}
    | {"latent_channels": 32, "latents_mean": [0] * 32, "latents_std": [1] * 32},
    "text_encoder": {
        "text_config": {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "vocab_size": 151936}
        | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128},
        "vision_config": {"out_hidden_size": 5120},
    },
}


def save_fasth3(folder: Path) -> Path:
    """Under dense attention, it is also the base model."""
    shutil.rmtree(save_pipeline(folder) / "transformer_ref")
    for name, changes in CONFIGS.items():
        edit_json(folder / name / "config.json", **changes)
    for path in list(folder.rglob("*.safetensors*")):
        path.unlink()
    (folder / CONTRACT).write_text(json.dumps(FASTH3))
    pipe = vcore.Pipeline(folder)
    with torch.device("meta"):
        parts = [part for part in pipe.model.parts(pipe.runtime).values() if isinstance(part, Weights)]
        for layer in [x for part in parts for x in part.module.modules() if isinstance(x, SelfAttention)]:
            layer.weights = pipe.attention[1].layer_weights(layer.heads, layer.head_dim)
    for name in {part.folder for part in parts}:
        pieces = [part.names.pieces(tensors_of(part.module)) for part in parts if part.folder == name]
        shapes = {x.stored: x.stored_shape for x in itertools.chain(*pieces) if not x.stored.endswith("inv_freq")}
        write_pooled(folder / name / "model.safetensors", shapes)
    return folder


def our_forward(pipe: vcore.Pipeline) -> Callable[[], Any]:
    request, device, backend = pipe.request("", **SIZE), pipe.runtime.device, pipe.attention[1]
    dit, geometry = pipe.part("dit"), pipe.model.geometry(request)
    x = ByStream(pipe.model.latent_shapes(request)).map(partial(torch.randn, device=device))
    layout = lay_out(geometry.grid, x["audio"].shape[2], torch.zeros(TEXT_TOKENS, dtype=torch.bool), [])
    geometry = dataclasses.replace(geometry, text_length=sum(layout.segments), segments=layout.segments)
    attention = Attention(backend, backend.plan(Case(geometry, device, pipe.runtime.dtype)))
    context = dit.context(torch.randn(1, TEXT_TOKENS, dit.config.text_dim, device=device), [], layout, attention)
    return partial(dit, x, SIGMAS, context, attention)


def peer(kind: Any, config: dict[str, Any]) -> Any:
    """In bfloat16, but for the layers that diffusers keeps in float32."""
    with torch.device(DEVICE):
        model = kind.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if not set(name.split(".")) & set(kind._keep_in_fp32_modules):
            parameter.data = parameter.data.bfloat16()
    return model


def their_forward(folder: Path, layers: int) -> Callable[[], Any]:
    pipe, config = vcore.Pipeline(folder), CONFIGS["transformer"]
    shapes = pipe.model.latent_shapes(pipe.request("", **SIZE))
    model = peer(MiniMaxH3Transformer3DModel, config | {"num_layers": layers})
    if layers:
        model.compile_repeated_blocks(fullgraph=True)
    sizes = torch.ones(TEXT_TOKENS), *shapes["video"][2:], shapes["audio"][2], (1, 2, 2)
    layout = MiniMaxH3PrepareLayoutStep.build_packed_sequence(*sizes, audio_channels=2, audio_tag=2, video_tag=0)
    positions, tags, *indices = (x.to(DEVICE) for x in layout[:5])
    widths = 4 * config["in_channels"], config["audio_in_channels"], config["text_dim"]
    inputs = [torch.randn(1, len(rows), width, device=DEVICE) for rows, width in zip(indices, widths, strict=True)]
    times = 1 - torch.tensor(list(SIGMAS.values()), device=DEVICE)
    return partial(model, *inputs, times, (tags == 2).long(), tags, positions, *indices)


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def forwards(folder: Path) -> Iterator[Row]:
    few = max(CONFIGS["transformer"]["num_layers"] // SHARE, 1)
    share, peers = CONFIGS["transformer"]["num_layers"] / few, [their_forward(folder, count) for count in (few, 0)]
    for title, options, target in (
        ("Dense forward", {"attention": "dense"}, 1.05),
        ("Dense forward with --fast", {"attention": "dense", "fast": True}, 1.5),
        ("FastH3 forward", {}, 1.85),
        ("FastH3 forward with --fast", {"fast": True}, 2.8),
    ):
        # `fast` swaps a backend only if the user did not name it, so the choice goes in the checkpoint.
        named = options.pop("attention", None)
        (folder / "vcore.json").write_text(json.dumps({"version": 1, "attention": named}))
        with vcore.Pipeline(folder, **options) as pipe:
            ours, some, around = race(our_forward(pipe), *peers, rounds=2)
        release()
        theirs = around + share * (some - around)
        yield Row(f"{title}, beside diffusers compiled and dense, scaled from {few} blocks", "s", ours, theirs, target)


def decoding(folder: Path) -> Iterator[Row]:
    with ExitStack() as stack:
        options = [{"decoder_precision": precision} for precision in (None, *PRECISIONS)]
        pipes = [stack.enter_context(vcore.Pipeline(folder, model_options=own)) for own in options]
        latents = torch.randn(pipes[0].model.latent_shape(pipes[0].request("", **SIZE)), device=DEVICE)
        vae, frames = peer(AutoencoderKLMiniMaxH3, CONFIGS["vae"]), {}

        def decode(pipe: vcore.Pipeline) -> None:
            frames[pipe] = list(pipe.part("decoder").decode(latents, {}))

        exact, *low, theirs = race(*(partial(decode, pipe) for pipe in pipes), partial(vae.decode, latents), rounds=1)
    yield Row("Decoding, beside diffusers", "s", exact, theirs, target=2.5)
    for precision, seconds, pipe in zip(PRECISIONS, low, pipes[1:], strict=True):
        yield Row(f"The same in {precision.upper()}", "s", seconds, theirs)
        squared = torch.nn.functional.mse_loss(*(torch.cat(frames[x]).clamp(-1, 1) for x in (pipes[0], pipe)))
        yield Row(f"The frames in {precision.upper()}, against exact", "dB", 10 * float((4 / squared).log10()))


def capped_run(folder: Path) -> Iterator[Row]:
    videos: list[vcore.Video] = []
    for cap in (None, CAP):
        release()
        with vcore.Pipeline(folder, fast=True, max_memory=cap) as pipe:
            seconds = once(lambda: videos.append(pipe.generate(PROMPT, seed=0, **CAPPED_SIZE)))
    title, (free, capped) = f"FastH3 with --fast at 124 x 480 x 864 under {CAP} GiB", videos
    differing = np.sum(free.frames != capped.frames) + np.sum(free.audio != capped.audio)
    yield Row(f"{title}: peak memory", "GiB", process_peak(), limit=CAP)
    yield Row(f"{title}: loading and generating", "s", seconds)
    yield Row(f"{title}: pixels and samples that differ", "", int(differing), limit=0)


def measure(bench: Bench) -> Iterator[Row]:
    folder = save_fasth3(bench.scratch / "minimax")
    yield from forwards(folder)
    yield from decoding(folder)
    yield from capped_run(folder)

"""Wan2.2 A14B image-to-video in 4 steps with a LoRA on each expert, at 81 x 480 x 832: from a picture to frames."""

import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

import vcore
from benchmarks import full_size
from benchmarks.dit import SIZE
from benchmarks.harness import CARD_GIB, Bench, Row, process_peak
from tests.wan.tiny import save_pipeline
from vcore.stage import Progress

LIGHTNING = {"sampler": "euler", "num_inference_steps": 4, "flow_shift": 5, "guidance_scale": 1, "switch_step": 2}
RANK, CAP_GIB = 64, 12


def original_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """An expert's tensors as its publisher names them."""
    pipe = vcore.Pipeline(folder)
    with torch.device("meta"):
        part = pipe.model.parts(pipe.runtime)["dit"]
    pieces = part.other_names["original"].pieces(dict(part.module.named_parameters()))
    return {piece.stored: piece.stored_shape for piece in pieces}


def _in_a_block(shapes: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    return {name: shape for name, shape in shapes.items() if name.startswith("blocks.") and len(shape) == 2}


def write_lora(path: Path, shapes: dict[str, tuple[int, ...]]) -> Path:
    tensors = {}
    for name, (rows, columns) in _in_a_block(shapes).items():
        for factor, shape in (("A", (RANK, columns)), ("B", (rows, RANK))):
            key = f"diffusion_model.{name.removesuffix('.weight')}.lora_{factor}.weight"
            tensors[key] = (0.01 * torch.randn(shape, device=full_size.DEVICE)).bfloat16().cpu()
    save_file(tensors, path)
    return path


def write_q4_k(path: Path, shapes: dict[str, tuple[int, ...]]) -> Path:
    """The blocks' linear layers are random Q4_K: 144 bytes for 256 weights, which begin with two float16 scales."""
    generator, writer, packed = np.random.default_rng(0), gguf.GGUFWriter(path, "wan"), _in_a_block(shapes)
    pool = generator.integers(0, 256, (max(map(math.prod, packed.values())) // 256 + len(shapes), 144), np.uint8)
    pool[:, :4] = np.array([4e-5, 3e-4], np.float16).view(np.uint8)
    for number, (name, shape) in enumerate(shapes.items()):
        if name in packed:
            blocks = pool[number : number + math.prod(shape) // 256].reshape(shape[0], -1)
            writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
        else:
            gain = len(shape) == 1 and not name.endswith("bias")
            writer.add_tensor(name, (0.01 * generator.standard_normal(shape, np.float32) + gain).astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run(folder: Path, max_memory: int = CARD_GIB, **options: Any) -> dict[str, float]:
    """One request, after a shorter one. The forward is the quickest of those that follow another."""
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (480, 832, 3), np.uint8))
    settings, ends = {**LIGHTNING, **SIZE, "image": picture, "seed": 0}, []

    def note(progress: Progress) -> None:
        if progress.stage == "denoise" and progress.latents is not None:
            torch.cuda.synchronize()
            ends.append(time.perf_counter())

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with vcore.Pipeline(folder, max_memory=max_memory, **options) as pipe:
        pipe.load_weights(pipe.request("a red ball", **settings))
        if max_memory == CARD_GIB:
            pipe.generate("a red ball", **settings | {"num_frames": 9})
        start = time.perf_counter()
        video = pipe.generate("a blue cube", callback=note, **settings)
        whole, forward = time.perf_counter() - start, min(b - a for a, b in itertools.pairwise(ends))
        return {"whole": whole, "forward": forward, "peak": process_peak(), **video.timings}


def measure(bench: Bench) -> Iterator[Row]:
    dit = {**full_size.WAN_14B, **full_size.WAN, "in_channels": 36}
    configs = {"transformer": dit, "transformer_2": dit, "text_encoder": full_size.UMT5_XXL, "vae": full_size.WAN_VAE}
    folder = full_size.enlarge(save_pipeline("i2v-experts", bench.scratch / "a14b"), configs)
    shapes = original_shapes(folder)
    loras = [write_lora(bench.scratch / f"{name}_noise.safetensors", shapes) for name in ("high", "low")]

    exact, fast = run(folder, lora=loras), run(folder, lora=loras, fast=True)
    yield Row("Picture to frames with --fast, beside exact", "s", fast["whole"], exact["whole"], target=1.5)
    for stage in ("image", "denoise", "decode"):
        yield Row(f"Of that, the stage {stage}", "s", fast[stage], exact[stage])
    yield Row("Peak memory with --fast, beside exact", "GiB", fast["peak"], exact["peak"])

    file = write_q4_k(bench.scratch / "expert.gguf", shapes)
    capped = run(folder, lora=loras, fast=True, transformer=file, transformer_2=file, max_memory=CAP_GIB)
    name = f"From Q4_K GGUF under {CAP_GIB} GiB, with --fast"
    yield Row(f"{name}, a forward beside resident bfloat16", "s", capped["forward"], exact["forward"], target=1 / 1.25)
    yield Row(f"{name}, a first request", "s", capped["whole"])
    yield Row(f"{name}, peak memory", "GiB", capped["peak"], limit=CAP_GIB)

"""A request's own LoRAs on Wan2.2 A14B, of rank 64 on each expert: the time to switch them, and their cost a step."""

import statistics
from collections.abc import Iterator
from typing import Any

import vcore
from benchmarks import full_size
from benchmarks.a14b import original_shapes, write_lora
from benchmarks.dit import SIZE
from benchmarks.harness import Bench, Row, once
from tests.wan.tiny import save_pipeline

DIT = {**full_size.WAN_14B, **full_size.WAN}
# The text encoder takes no part in what is measured.
TEXT_ENCODER = {"d_model": 4096, "num_layers": 1}
# One forward of each expert.
STEPS = {"sampler": "euler", "num_inference_steps": 2, "switch_step": 1, "guidance_scale": 1, "seed": 0}
TINY = {"height": 64, "width": 64, "num_frames": 1}


def measure(bench: Bench) -> Iterator[Row]:
    configs = {"transformer": DIT, "transformer_2": DIT, "text_encoder": TEXT_ENCODER, "vae": full_size.WAN_VAE}
    folder = full_size.enlarge(save_pipeline("t2v-experts", bench.scratch / "lora_switch"), configs)
    shapes = original_shapes(folder)
    first, second = (
        [(f"{write_lora(folder / f'{name}{expert}.safetensors', shapes)}@{expert}") for expert in (1, 2)]
        for name in "ab"
    )
    with vcore.Pipeline(folder, placement="resident") as pipe:

        def seconds(lora: Any, size: dict[str, int] = TINY) -> float:
            return once(lambda: pipe.denoise("a red ball", lora=lora, **STEPS, **size))

        plain = pipe.denoise("a red ball", **STEPS, **TINY)
        seconds(first)
        # A whole request is timed, so the two forwards of a tiny clip count as switching too.
        new, switches = seconds(second), [seconds(lora) for lora in 3 * (first, second)]
        yield Row("A tiny request that switches both experts' LoRAs", "s", statistics.median(switches), limit=1)
        yield Row("The same with files that have never been read or hashed", "s", new)

        seconds(first, SIZE)
        times: dict[bool, list[float]] = {True: [], False: []}
        for adapted in (True, False, False, True, True, False):
            seconds(lora := first if adapted else None)
            times[adapted].append(seconds(lora, SIZE) / STEPS["num_inference_steps"])
        ours, base = (statistics.median(times[adapted]) for adapted in (True, False))
        yield Row("A step at 81 x 480 x 832 with them, beside one without", "s", ours, base, target=1 / 1.05)
        differing = (pipe.denoise("a red ball", **STEPS, **TINY) != plain).sum().item()
        yield Row("Values of the latents that differ once they are removed", "", differing, limit=0)

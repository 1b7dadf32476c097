"""FastWan2.2 5B, 3 steps, 121 x 704 x 1280: from a prompt to uint8 frames on the host, with --fast and exact."""

from collections.abc import Iterator

import vcore
from benchmarks import full_size
from benchmarks.fastwan import PROMPT
from benchmarks.harness import Bench, Row, race
from tests.wan.tiny import save_pipeline

SIZE = {"num_frames": 121, "height": 704, "width": 1280}
DIT = {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
VAE = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "latents_mean": [0] * 48, "latents_std": [1] * 48}


def measure(bench: Bench) -> Iterator[Row]:
    configs = {"transformer": full_size.WAN | DIT, "text_encoder": full_size.UMT5_XXL, "vae": full_size.WAN_VAE | VAE}
    folder = full_size.enlarge(save_pipeline("ti2v", bench.scratch / "wan5b"), configs)
    pipes = {fast: vcore.load(folder, model_options={"sampler": "dmd"}, fast=fast) for fast in (True, False)}
    stages = {}

    def generate(fast: bool) -> None:
        stages[fast] = pipes[fast].generate(PROMPT, seed=0, **SIZE).timings

    seconds = race(lambda: generate(True), lambda: generate(False), rounds=1)
    yield Row("Prompt to frames with --fast, beside exact", "s", *seconds, target=1.5)
    for stage in ("noise", "denoise", "decode"):
        yield Row(f"Of that, the stage {stage}", "s", stages[True][stage], stages[False][stage])

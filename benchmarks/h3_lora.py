"""A step of a LoRA on MiniMax-H3 at 124 x 768 x 1344, with the settings that the trainer picks for the card."""

import shutil
from collections.abc import Iterator

from benchmarks.harness import Bench, Row
from benchmarks.two_steps import enlarge_dit, two_steps
from tests.minimax.tiny import save_pipeline
from vcore_minimax.spec import DiTConfig

DIT = DiTConfig().model_dump(exclude={"in_channels", "audio_in_channels", "text_dim"})
ROW = {"vae_latent": (4, 37, 48, 84), "audio_latent": (2, 6, 207), "text_embedding": (60, 16)}


def measure(bench: Bench) -> Iterator[Row]:
    shutil.rmtree((folder := save_pipeline(bench.scratch / "h3-lora")) / "transformer_ref")
    yield from two_steps("H3, LoRA of rank 32", enlarge_dit(folder, DIT), ROW, method="finetune", lora={"rank": 32})

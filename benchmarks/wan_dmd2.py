"""A step of DMD2 on Wan2.1 14B at 81 x 480 x 832, in which both the student's LoRA and the critic's are updated.

The student has one step and the teacher no guidance. Each further one adds a forward pass, and no memory.
"""

import shutil
from collections.abc import Iterator

from benchmarks.full_size import WAN_14B
from benchmarks.harness import Bench, Row
from benchmarks.two_steps import enlarge_dit, two_steps
from vcore_demo import FOLDER

DIT = {**WAN_14B, "attention_head_dim": 128, "freq_dim": 256}
SIZE = {"num_frames": 81, "height": 480, "width": 832}
METHOD = {"method": "dmd2", "method_options": {"timesteps": [1000], "guidance_scale": 1, "student_interval": 1}}


def measure(bench: Bench) -> Iterator[Row]:
    folder = enlarge_dit(shutil.copytree(FOLDER, bench.scratch / "wan-dmd2"), DIT)
    settings = {**METHOD, **SIZE, "lora": {"rank": 64}}
    yield from two_steps("Wan 14B, DMD2 with LoRAs of rank 64", folder, {"text_embedding": (60, 64)}, **settings)

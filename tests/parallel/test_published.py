"""The published networks, split on the meta device."""

import os
from pathlib import Path

import pytest
import torch

import vcore
from vcore._engine.loading import footprint
from vcore.checkpoint import Checkpoint
from vcore.parallel.groups import Group
from vcore.parts import Weights
from vcore.runtime import Runtime
from vcore_hunyuan import dit as hunyuan
from vcore_ltx2 import dit as ltx2
from vcore_stepvideo import dit as stepvideo

pytestmark = pytest.mark.reference
RUNTIME = Runtime(torch.device("cpu"), torch.bfloat16)


def published(name):
    return Path(os.environ["VCORE_REFERENCE_DIR"], "published", name)


def parts_of(name):
    def config(family):
        return family.DiTConfig.read(Checkpoint(name, published(name)), "transformer/config.json")

    if name == "HunyuanVideo":
        return [Weights("", hunyuan.HunyuanDiT(config(hunyuan)), float32=hunyuan.FLOAT32)]
    if name == "LTX-2.3":
        return [Weights("", ltx2.LTX2DiT(config(ltx2)), float32=ltx2.FLOAT32)]
    if name == "Step-Video":
        return [Weights("", stepvideo.StepVideoDiT(stepvideo.DiTConfig()), float32=stepvideo.FLOAT32)]
    parts = vcore.Pipeline(published(name), device="cpu").model.parts(RUNTIME)
    return [parts["dit"], parts["text_encoder"]]


@pytest.mark.parametrize("name", ["Wan2.2-TI2V-5B-Diffusers", "HunyuanVideo", "Step-Video", "MiniMax-H3", "LTX-2.3"])
def test_the_fullest_of_8_ranks_is_within_15_percent_of_its_share(name):
    with torch.device("meta"):
        parts = parts_of(name)
    for part in parts:
        whole = footprint(part, RUNTIME, []).total
        part.split(Group(0, 8))
        assert whole / 8 <= footprint(part, RUNTIME, []).total < 1.15 * whole / 8


@pytest.mark.parametrize(
    ("ranks", "memory", "split"), [(8, "80GiB", (8, 1, 0)), (4, "24GiB", (4, 1, 4)), (4, "14GiB", (1, 4, 0))]
)
def test_auto_splits_h3_as_its_sizes_ask(ranks, memory, split):
    pipe = vcore.Pipeline(published("MiniMax-H3"), device="cpu", dtype="bfloat16", num_gpus=ranks, max_memory=memory)
    plan = pipe._engine.usual_plan().memory
    assert tuple(plan.get(name, 0) for name in ("sp_size", "tp_size", "shards")) == split

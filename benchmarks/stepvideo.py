"""Step-Video on one 80 GB card: a whole run of one step at 204 x 544 x 992, and an STA forward at 204 x 768 x 768."""

import time
from collections.abc import Iterator

import torch

import vcore
from benchmarks import full_size
from benchmarks.harness import CARD_GIB, Bench, Row, once, process_peak
from tests.stepvideo.tiny import save_configs, save_tokenizers
from vcore.attention import Attention, Case
from vcore_attn_sta.backend import STA, STAOptions

SIZE, STA_SIZE = ({"num_frames": 204, "height": height, "width": width} for height, width in ((544, 992), (768, 768)))


def measure(bench: Bench) -> Iterator[Row]:
    save_tokenizers(folder := save_configs(bench.scratch / "stepvideo", {}, None, {}, {}))
    (folder / "vae").mkdir()
    torch.cuda.reset_peak_memory_stats()
    full_size.enlarge(folder, {}, {"vae": "vae_v2.safetensors"})
    start, pipe = time.perf_counter(), vcore.Pipeline(folder, preset="stepvideo-t2v", max_memory=CARD_GIB)
    request = pipe.request("a red ball in the snow", **SIZE, num_inference_steps=1, seed=0)
    plan, video = pipe.memory(request), pipe.generate(request)
    yield Row(
        f"Loading, one guided step and decoding (placement: {plan['placement']})", "s", time.perf_counter() - start
    )
    for stage in ("text", "denoise", "decode"):
        yield Row(f"Of that, the stage {stage}, with any loading in turn", "s", video.timings[stage])
    yield Row("Peak memory", "GiB", process_peak(), limit=CARD_GIB)
    yield Row("The estimate of that", "GiB", plan["estimate_gib"])

    dit, device, request = pipe.part("dit"), pipe.runtime.device, pipe.request("", **STA_SIZE)
    backend = STA(STAOptions(window=(3, 3, 3), dense_steps=0))
    attention = Attention(backend, backend.plan(Case(pipe.model.geometry(request), device, torch.bfloat16)))
    backend.warm_up(48, 128, device, torch.bfloat16)
    context = dit.context(torch.randn(1, 128, 6144, device=device), torch.randn(1, 77, 1024, device=device))
    inputs = torch.randn(pipe.model.latent_shape(request), device=device), torch.tensor([0.3], device=device)
    yield Row("Forward at 204 x 768 x 768, STA's window 3,3,3", "s", once(lambda: dit(*inputs, context, attention)))

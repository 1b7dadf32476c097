"""Videos that show how training goes: validation samples, and decoded training latents."""

import gc
import logging
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vcore.errors import Cancelled, CheckFailed, OutOfMemory
from vcore.pipeline import Pipeline
from vcore.transform import make_transform
from vcore_train.export import lora_name
from vcore_train.job import Job
from vcore_train.stopping import Stop

log = logging.getLogger("vcore")


@contextmanager
def _beside_training(what: str, may_fail: bool = True) -> Iterator[None]:
    """Failing to make a video is no reason to lose a run."""
    torch.cuda.empty_cache()
    try:
        yield
    except (OutOfMemory, CheckFailed) as error:
        if not may_fail:
            raise
        log.warning(f"{what} failed, and training goes on: {error}")
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _on_the_base(job: Job, export: Path) -> dict[str, Any]:
    """The keywords that load an export of LoRAs alone, in low bits if the base is and the device can."""
    config = job.config
    quantize = (name := config.quantize_base) and not make_transform(name).unsupported(job.runtime) and name
    return {
        **config.model_dump(include={"transformer", "transformer_2"}),
        "model": job.pipe.checkpoint.source,
        "lora": [export / lora_name(role) for role in job.exported],
        "quantize": quantize or None,
    }


def validate(job: Job, export: Path, merged: bool, step: int, stops: Sequence[Stop] = ()) -> dict[str, float]:
    """From an export, as `vcore run` would make them on these ranks, in whatever memory training leaves free.

    It gives up once any rank's `stops` holds one, so that there is time left to save. Returns the means of any figures
    that the model's products report.
    """
    options = {name: value for name, value in job.config.model_options.items() if name != "sampler"}
    replicas, figures = math.gcd(job.sizes.samples, len(job.validation)), dict[str, list[float]]()

    def make() -> None:
        pipe = Pipeline(
            **({"model": export} if merged else _on_the_base(job, export)),
            device=job.runtime.device,
            dtype=job.runtime.dtype,
            model_options=options,
            dp_size=replicas,
            tp_size=job.config.tp_size,
        )
        # Replicas could not cancel together, and stop between videos instead.
        streams = pipe.streams(job.validation, callback=lambda _: replicas > 1 or not stops)
        for number, stream in enumerate(streams):
            stream.save(path := job.output.validation / f"step-{step:06d}" / f"{number:03d}.mp4", overwrite=True)
            if stream.writes and stream.product:
                for name, value in stream.product.report(path.with_suffix("")).items():
                    figures.setdefault(f"validation/{name}", []).append(value)
            if any(job.world.collect(bool(stops))):
                break

    # One rank of several cannot give up by itself.
    with _beside_training("validation", may_fail=job.world.size == 1), suppress(Cancelled):
        make()
    return {name: statistics.fmean(values) for name, values in figures.items()}


def preview(job: Job, latents: Mapping[str, Tensor], step: int) -> None:
    with _beside_training("decoding training latents"):
        for name, sample in latents.items():
            path = job.output.previews / f"step-{step:06d}" / f"{name}.mp4"
            job.pipe.decode(sample, fps=job.defaults.fps).save(path, overwrite=True)

"""Videos that show how training goes: validation samples, and decoded training latents."""

import gc
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from vcore.errors import Cancelled, CheckFailed, OutOfMemory
from vcore.pipeline import Pipeline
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


def validate(job: Job, export: Path, step: int, stops: Sequence[Stop] = ()) -> None:
    """From an export, as `vcore run` would make them on these ranks, in whatever memory training leaves free.

    It gives up once any rank's `stops` holds one, so that there is time left to save.
    """
    options = {name: value for name, value in job.config.model_options.items() if name != "sampler"}
    replicas = math.gcd(job.sizes.samples, len(job.validation))

    def make() -> None:
        pipe = Pipeline(
            export, device=job.runtime.device, dtype=job.runtime.dtype, model_options=options, dp_size=replicas
        )
        # Replicas could not cancel together, and stop between videos instead.
        streams = pipe.streams(job.validation, callback=lambda _: replicas > 1 or not stops)
        for number, stream in enumerate(streams):
            stream.save(job.output.validation / f"step-{step:06d}" / f"{number:03d}.mp4", overwrite=True)
            if any(job.world.collect(bool(stops))):
                break

    # One rank of several cannot give up by itself.
    with _beside_training("validation", may_fail=job.world.size == 1), suppress(Cancelled):
        make()


def preview(job: Job, latents: Mapping[str, Tensor], step: int) -> None:
    with _beside_training("decoding training latents"):
        for name, sample in latents.items():
            path = job.output.previews / f"step-{step:06d}" / f"{name}.mp4"
            job.pipe.decode(sample, fps=job.defaults.fps).save(path, overwrite=True)

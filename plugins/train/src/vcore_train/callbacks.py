"""Videos that show how training goes: validation samples, and decoded training latents."""

import gc
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from vcore.errors import CheckFailed, OutOfMemory
from vcore.pipeline import Pipeline
from vcore_train.job import Job

log = logging.getLogger("vcore")


@contextmanager
def _beside_training(what: str) -> Iterator[None]:
    """Failing to make a video is no reason to lose a run."""
    torch.cuda.empty_cache()
    try:
        yield
    except (OutOfMemory, CheckFailed) as error:
        log.warning(f"{what} failed, and training goes on: {error}")
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _pipeline(job: Job, folder: Path) -> Pipeline:
    options = {name: value for name, value in job.config.model_options.items() if name != "sampler"}
    return Pipeline(folder, device=job.runtime.device, dtype=job.runtime.dtype, model_options=options)


def validate(job: Job, export: Path, step: int) -> None:
    """From an export, as `vcore run` would make them, in whatever memory training leaves free."""
    with _beside_training("validation"):
        pipe = _pipeline(job, export)
        for number, settings in enumerate(job.validation):
            path = job.output.validation / f"step-{step:06d}" / f"{number:03d}.mp4"
            pipe.stream(**settings).save(path, overwrite=True)
        del pipe


def preview(job: Job, latents: Mapping[str, Tensor], step: int) -> None:
    with _beside_training("decoding training latents"):
        for name, sample in latents.items():
            path = job.output.previews / f"step-{step:06d}" / f"{name}.mp4"
            job.pipe.decode(sample, fps=job.defaults.fps).save(path, overwrite=True)

"""Says before a run starts where its export will not be what its config suggests."""

import logging
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vcore.latents import shift_sigma

if TYPE_CHECKING:
    from vcore_train.job import Job

log = logging.getLogger("vcore")


def _other_timesteps(job: "Job") -> Iterator[str]:
    """Some samplers move their timesteps by the flow shift and some do not, so either reading may match."""
    own, steps, shift = job.base_timesteps, job.method.few_steps or (), job.pipe.defaults().flow_shift or 1
    readings = ([round(1000 * shift_sigma(t / 1000, by)) for t in own] for by in (1, shift))
    if own and steps and [round(t) for t in steps] not in readings:
        before, now = (", ".join(f"{t:.4g}" for t in timesteps) for timesteps in (own, steps))
        yield f"the {job.lead.name} was made for other timesteps ({before}) than it will train at ({now})"


def _lost_distillation(job: "Job") -> Iterator[str]:
    if job.method.few_steps or not (job.base_timesteps or job.pipe.defaults().sigmas):
        return
    loss = f"{job.pipe.checkpoint.name} is a few-step student, and {job.config.method} undoes its distillation"
    if job.undistilled:
        yield f"{loss}. So the export samples in {job.defaults.num_inference_steps} ordinary steps"
    else:
        why = "the config names it" if "sampler" in job.config.model_options else "vcore can run no other for it"
        yield f"{loss}. The export keeps the few-step sampler, since {why}, and its videos may blur"


def _unfinished_schedule(job: "Job") -> Iterator[str]:
    schedule, last = job.lead.schedule, job.config.steps
    if schedule and (reached := job.lead.sparsity_at(last)) < (wanted := job.lead.final_sparsity):
        end = math.ceil(round(wanted / schedule.rate, 9)) * schedule.interval
        yield (
            f"the sparsity schedule reaches {wanted:g} only at step {end}. "
            f"The export will have the sparsity of step {last}, which is {reached:g}"
        )


def _untrained_experts(job: "Job") -> Iterator[str]:
    if len(job.trainable.experts()) > len(job.exported) and job.config.attention not in (None, "dense"):
        yield (
            f"this run trains only expert {job.config.expert} under {job.lead.attention}, and the export runs every "
            "expert under it. Train the other next, with the export as the model"
        )


def mention_surprises(job: "Job") -> None:
    for notices in (_other_timesteps, _lost_distillation, _unfinished_schedule, _untrained_experts):
        for notice in notices(job):
            log.warning(notice)

"""What is wrong with a request, or may surprise whoever made it."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

from vcore._engine.resolve import Components
from vcore.errors import Problem
from vcore.request import Request
from vcore.sampling import Denoise, Guidance, Sampler
from vcore.sampling.denoise import all_branches, schedule
from vcore.stage import unwrapped

log = logging.getLogger("vcore")


def problems(request: Request, components: Components) -> Iterator[Problem]:
    model = components.model
    yield from (sizes := list(model.size_rule.check(request)))
    if request.image and model.takes_image == "never":
        yield Problem("image", "none, since this model makes video from text alone", "an image")
    if not request.image and model.takes_image == "always":
        yield Problem("image", "a first frame, since this is an image-to-video model", "none")
    yield from model.check(request)
    yield from request.check_lengths()
    for validator in components.validators:
        yield from validator.check_request(request, model)
    if sizes:
        return
    yield from _sampling_problems(request, components)
    for stage in unwrapped(components.stages):
        yield from stage.check(request, model)
    shape, ranks = model.latent_shape(request), components.ranks(False)
    if request.latents is not None and request.latents.shape != shape:
        yield Problem("latents", f"the shape {list(shape)}", str(list(request.latents.shape)))
    if (tokens := math.prod(model.geometry(request).grid)) < (count := ranks.size // ranks.dp_size):
        yield Problem("size", f"a token for each of {count} ranks", f"{tokens} tokens")
    if why := components.backend.unsupported(components.case(request)):
        yield Problem("attention", f"a case that {components.attention} supports", f"that {why}")


def _sampling_problems(request: Request, components: Components) -> Iterator[Problem]:
    for name, kind in (("sampler", Sampler), ("guidance", Guidance)):
        if not isinstance(choice := getattr(request, name), str | kind | None):
            yield Problem(name, f"a name or a vcore.sampling.{kind.__name__}", type(choice).__name__)
            return
    if not components.samples:
        usual = {"sampler": components.defaults.typical().sampler, "guidance": "cfg"}
        for name in ("sampler", "sampler_options", "guidance", "guidance_options", "sigmas", "guidance_scale"):
            value = getattr(request, name)
            if isinstance(value, tuple) if name == "guidance_scale" else value not in (None, usual.get(name)):
                yield Problem(
                    name, "the default, since this pipeline's denoising stage has a loop of its own", f"{value}"
                )
        return
    sampler, timesteps = components.per_request("sampler", request), getattr(request, "timesteps", None)
    if timesteps and (request.sigmas or not sampler.takes_timesteps):
        expected = "none beside sigmas" if request.sigmas else "none, since only few-step samplers take them"
        yield Problem("timesteps", expected, ", ".join(f"{timestep:g}" for timestep in timesteps))
    yield from sampler.check()
    yield from components.per_request("guidance", request).check()


def schedule_problems(request: Request, components: Components) -> Iterator[Problem]:
    """Apart from the others, since a scheduler is slow to import and training has no use for it."""
    for stage in (stage for stage in unwrapped(components.stages) if isinstance(stage, Denoise)):
        sigmas = schedule(components.per_request("sampler", request), request, components.model)
        branches = all_branches(components.per_request("guidance", request), sigmas)
        if any(branch.mix for branch in branches) and not stage.denoiser.mixes_prompts:
            yield Problem(
                "guidance", "another, since this model has no cross-attention to guide", f"{request.guidance}"
            )


def warn_of_surprises(request: Request, given: Mapping[str, Any], components: Components) -> None:
    if given.get("negative_prompt") and not components.per_request("guidance", request).reads_negative:
        log.warning(f"the negative prompt has no effect unless {request.cfg_setting} is above 1, or with guidance=nag")
    if given.get("flow_shift") and (request.sigmas or request.sampler == "dmd"):
        log.warning(f"flow_shift does not move the steps, since {'sigmas' if request.sigmas else 'timesteps'} set them")
    if request.image and abs(request.image.width / request.image.height * request.height / request.width - 1) > 0.1:
        log.warning(
            f"the image ({request.image.height} x {request.image.width}) will be stretched or cropped to "
            f"{request.height} x {request.width}; leave out height or width to keep its shape"
        )

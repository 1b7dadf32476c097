"""What is wrong with a request, or may surprise whoever made it."""

import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vcore._engine.plan import stages_for
from vcore._engine.resolve import Components
from vcore.errors import Problem
from vcore.media.inputs import MAX_CLIP_PIXELS
from vcore.request import Request
from vcore.sampling import Denoise, EncodeVideo, Guidance, Sampler
from vcore.sampling.denoise import all_branches, schedule
from vcore.stage import FRAMES, unwrapped

log = logging.getLogger("vcore")


def problems(request: Request, components: Components) -> Iterator[Problem]:
    model = components.model
    yield from (sizes := list(model.size_rule.check(request)))
    if request.image and model.takes_image == "never":
        yield Problem("image", "none, since this model makes video from text alone", "an image")
    if not request.image and model.takes_image == "always" and not sizes:
        yield Problem("image", "a first frame, since this is an image-to-video model", "none")
    yield from model.check(request)
    yield from request.check_lengths()
    for validator in components.validators:
        yield from validator.check_request(request, model)
    if sizes:
        return
    yield from _source_problems(request, components)
    yield from _shot_problems(request, components)
    yield from _sampling_problems(request, components)
    for stage in unwrapped(stages_for(request, components)):
        yield from stage.check(request, model)
        if request.bit_depth == 10 and FRAMES in stage.needs and not stage.takes_uint16:
            yield Problem("bit_depth", f"8, since the stage {stage.name} takes no deeper frames", "10")
    shape, ranks = model.latent_shape(request), components.ranks(False)
    if request.latents is not None and request.latents.shape != shape:
        yield Problem("latents", f"the shape {list(shape)}", str(list(request.latents.shape)))
    if (tokens := math.prod(model.geometry(request).grid)) < (count := ranks.size // ranks.dp_size):
        yield Problem("size", f"a token for each of {count} ranks", f"{tokens} tokens")
    if why := components.backend.unsupported(components.case(request)):
        yield Problem("attention", f"a case that {components.attention} supports", f"that {why}")


def _source_problems(request: Request, components: Components) -> Iterator[Problem]:
    for name in request.inputs("fitted"):
        if clip := getattr(request, name):
            wanted = len(clip.frames) if name == "extend" else request.num_frames, request.height, request.width
            if clip.frames.shape[:3] != wanted:
                yield Problem(name, f"{wanted} frames, height and width", str(clip.frames.shape[:3]))
    if request.strength is None:
        if request.video and not components.model.follows_video:
            yield Problem("strength", "a number up to 1, to go with video", "none")
    elif not request.video:
        yield Problem("strength", "none, since there is no video to start from", f"{request.strength:g}")
    elif not any(isinstance(stage, EncodeVideo) for stage in unwrapped(components.stages)):
        yield Problem("video", "none, since this model's plugin cannot start from one", "a clip")
    elif request.first_step == (steps := request.num_inference_steps):
        least = math.ceil(100 / steps) / 100
        yield Problem("strength", f"{least:g} or more, to take one of the {steps} steps", f"{request.strength:g}")


def _shot_problems(request: Request, components: Components) -> Iterator[Problem]:
    clip, shots = request.extend, 1 + len(request.then or ())
    if not (name := "extend" if clip else "then" if request.then else None):
        return
    if components.model.takes_image == "never":
        yield Problem(name, "none, since only a model that takes an image can go on from a frame", "one")
    elif clip and not np.array_equal(np.asarray(request.image), clip.frames[-1]):
        yield Problem("image", "none beside extend, whose last frame is the image", "another")
    if request.video:
        yield Problem("video", f"none beside {name}", "a clip")
    if request.latents is not None and request.then:
        yield Problem("latents", "none, since each shot draws its own noise", "some")
    if request.num_frames == 1:
        yield Problem("num_frames", "more than 1, since a shot's first frame repeats the one before", "1")
    if any(not prompt.strip() for prompt in request.then or ()):
        yield Problem("then", "a prompt for each shot", "a blank one")
    frames = (len(clip.frames) if clip else 1) + shots * (request.num_frames - 1)
    if frames > (most := MAX_CLIP_PIXELS // (request.height * request.width)):
        yield Problem(name, f"at most {most} frames in all at this size", str(frames))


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
    for name in () if components.model.crops_image else ("image", "last_image"):
        image = getattr(request, name, None)
        if image and abs(image.width / image.height * request.height / request.width - 1) > 0.1:
            advice = "; leave out height or width to keep its shape" if name == "image" else ""
            log.warning(
                f"the {name.replace('_', ' ')} ({image.height} x {image.width}) will be stretched or cropped to "
                f"{request.height} x {request.width}{advice}"
            )

"""What is wrong with a request, or may surprise whoever made it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from vcore.errors import Problem
from vcore.model import Model
from vcore.request import Request
from vcore.validator import Validator

log = logging.getLogger("vcore")


def problems(
    request: Request, model: Model, validators: Sequence[Validator], if_sized: Callable[[], Iterable[Problem]]
) -> Iterator[Problem]:
    """`if_sized` gives those that can be looked for only at a valid size."""
    sizes = list(model.size_rule.check(request))
    yield from sizes
    if request.image and model.takes_image == "never":
        yield Problem("image", "none, since this model makes video from text alone", "an image")
    if not request.image and model.takes_image == "always":
        yield Problem("image", "a first frame, since this is an image-to-video model", "none")
    yield from model.check(request)
    for validator in validators:
        yield from validator.check_request(request, model)
    if not sizes:
        shape = model.latent_shape(request)
        if request.latents is not None and request.latents.shape != shape:
            yield Problem("latents", f"the shape {list(shape)}", str(list(request.latents.shape)))
        yield from if_sized()


def warn_of_surprises(request: Request, given: Mapping[str, Any]) -> None:
    if given.get("negative_prompt") and not request.guided:
        log.warning(f"the negative prompt has no effect unless {request.cfg_setting} is above 1")
    if request.image and abs(request.image.width / request.image.height * request.height / request.width - 1) > 0.1:
        log.warning(
            f"the image ({request.image.height} x {request.image.width}) will be stretched to {request.height} x "
            f"{request.width}; leave out height or width to keep its shape"
        )

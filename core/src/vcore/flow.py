"""What families with one DiT share, if they sample on their own schedule or, once distilled, in a few steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal, cast

import torch
from torch import Tensor

from vcore.errors import Problem
from vcore.few_steps import FewStepRequest, counting_steps
from vcore.model import Model
from vcore.options import Options
from vcore.request import Request
from vcore.runtime import Runtime, choose_dtype
from vcore.sampling import guided
from vcore.stage import Run

__all__ = ["FlowModel", "FlowOptions", "Velocity", "with_guidance"]

Velocity = Callable[[Tensor, float, int], Tensor]
"""From the latents, the time and the step's number."""


class FlowOptions(Options):
    """By default the VAE decodes in the pipeline's precision, and encodes in float32."""

    sampler: Literal["scheduler", "dmd"] = "scheduler"
    vae_dtype: Literal["float32", "bfloat16", "float16"] | None = None


class FlowModel(Model):
    """Its DiT lies in the folder `transformer`, and its request is a `FewStepRequest`."""

    options_type: ClassVar[type[FlowOptions]] = FlowOptions
    options: FlowOptions
    request_type: ClassVar[type[FewStepRequest]] = FewStepRequest

    @property
    def few_steps(self) -> bool:
        return self.options.sampler == "dmd"

    def vae_dtype(self, runtime: Runtime) -> torch.dtype:
        return choose_dtype(self.options.vae_dtype or runtime.dtype)

    def encoder_dtype(self) -> torch.dtype:
        """In 16 bits a VAE's encoder moves the latents by over 1%."""
        return choose_dtype(self.options.vae_dtype or torch.float32)

    def default_sampler(self) -> str:
        return self.options.sampler

    def checkpoint_attention(self) -> str | None:
        return self.checkpoint.trained_attention("transformer")

    def merge_settings(self, layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return super().merge_settings(list(counting_steps(layers, self.few_steps)))

    def check(self, request: Request) -> Iterator[Problem]:
        return cast(FewStepRequest, request).check_timesteps(self.few_steps)


def with_guidance(run: Run, positive: Velocity, negative: Velocity | None, scale: float) -> Velocity:
    """Classifier-free guidance between two branches, or the positive one if it is alone."""
    if negative is None:
        return positive
    return lambda *inputs: guided(run, lambda is_negative: (negative if is_negative else positive)(*inputs), scale)

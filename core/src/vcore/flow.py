"""What families share that sample on their own schedule or, once distilled, in a few steps."""

from typing import ClassVar, Literal

import torch

from vcore.few_steps import FewStepRequest
from vcore.model import Model
from vcore.options import Options
from vcore.runtime import Runtime, choose_dtype

__all__ = ["FlowModel", "FlowOptions", "VAEOptions"]


class VAEOptions(Options):
    """By default the VAE decodes in the pipeline's precision, and encodes in float32."""

    vae_dtype: Literal["float32", "bfloat16", "float16"] | None = None

    def decoder_dtype(self, runtime: Runtime) -> torch.dtype:
        return choose_dtype(self.vae_dtype or runtime.dtype)

    def encoder_dtype(self) -> torch.dtype:
        """In 16 bits an encoder moves the latents by over 1%, which a causal rollout then compounds."""
        return choose_dtype(self.vae_dtype or torch.float32)


class FlowOptions(VAEOptions):
    """`sampler` is what the checkpoint was trained for, and so the default of its requests."""

    sampler: Literal["scheduler", "dmd"] = "scheduler"


class FlowModel(Model):
    """Its DiT lies in the folder `transformer`, and its request is a `FewStepRequest`."""

    options_type: ClassVar[type[FlowOptions]] = FlowOptions
    options: FlowOptions
    request_type: ClassVar[type[FewStepRequest]] = FewStepRequest

    def default_sampler(self) -> str:
        return self.options.sampler

    def checkpoint_attention(self) -> str | None:
        return self.checkpoint.trained_attention("transformer")

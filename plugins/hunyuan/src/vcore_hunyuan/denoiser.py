"""HunyuanVideo's prediction."""

import dataclasses

from torch import Tensor

from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.request import at_step
from vcore.sampling import Branch, Denoiser
from vcore_hunyuan.conditioning import embedded_guidance


class HunyuanDenoiser(Denoiser):
    def inputs(self, latents: Tensor) -> Tensor:
        return latents

    def __call__(self, x: Latents, sigmas: Sigmas, step: int, branch: Branch) -> Latents:
        run, prompt, latents = self.run, self.text(branch.negative), self.inputs(x[VIDEO])
        # Each branch has its own text length, and so its own plan.
        geometry = dataclasses.replace(run.model.geometry(run.request), text_length=prompt.text.shape[1])
        guidance = embedded_guidance(at_step(run.request.guidance_scale, step), run.runtime.dtype)
        timesteps, strength = latents.new_full((1,), 1000 * sigmas[VIDEO]), latents.new_full((1,), guidance)
        attention = self.attention(branch, step, sigmas[VIDEO], geometry)
        return ByStream({VIDEO: run.part("dit")(latents, timesteps, prompt.text, prompt.pooled, strength, attention)})

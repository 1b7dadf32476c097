"""From noise to latents: a family's denoiser, and the samplers, guidance and step caches that work with any."""

from vcore.latents import shift_sigma
from vcore.sampling.cache import StepCache, relative_change
from vcore.sampling.denoise import Denoise, Denoiser, latents_field
from vcore.sampling.guidance import NEGATIVE, POSITIVE, Branch, Guidance, Step, guide, guided
from vcore.sampling.noise import Noise, draw_by_frame, draw_noise
from vcore.sampling.sampler import Sampler, Velocity
from vcore.sampling.schedulers import make_scheduler, scheduler_shift
from vcore.sampling.source import EncodeVideo, to_pixels
from vcore.sampling.text import TEXT, EncodeText, Prompts

__all__ = [
    "NEGATIVE", "POSITIVE", "TEXT", "Branch", "Denoise", "Denoiser", "EncodeText", "EncodeVideo", "Guidance", "Noise",
    "Prompts", "Sampler", "Step", "StepCache", "Velocity", "draw_by_frame", "draw_noise", "guide", "guided",
    "latents_field", "make_scheduler", "relative_change", "scheduler_shift", "shift_sigma", "to_pixels",
]  # fmt: skip

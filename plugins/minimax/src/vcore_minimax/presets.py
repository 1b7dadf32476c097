"""What the publishers recommend. Sources: diffusers' MiniMax-H3 pipeline, and each FastH3 checkpoint's own file."""

import math
from typing import Any

from vcore.latents import shift_sigma
from vcore.model import Preset, SizeRule
from vcore_minimax.spec import FPS, Spec

SHORT_SIDE, MOST_PIXELS, REFERENCE_SIDE = 768, 768 * 1344, 2048
_SIZE = {"height": 768, "width": 1344, "num_frames": 124, "fps": FPS}


def scaled(aspect: float, short_side: int, multiple: int, most_pixels: float = math.inf) -> tuple[int, int]:
    """The height and width at `aspect`, which is width over height."""
    height = short_side / min(aspect, 1)
    height *= min(math.sqrt(most_pixels / (height * height * aspect)), 1)
    return max(round(height / multiple), 1) * multiple, max(round(height * aspect / multiple), 1) * multiple


class Canvas(SizeRule):
    def fit(self, area: int, aspect: float) -> tuple[int, int]:
        """At the default size, the shorter side stays within what the model was trained on."""
        return scaled(aspect, SHORT_SIDE, self.side, area) if area == MOST_PIXELS else super().fit(area, aspect)


def fitting(spec: Spec) -> Preset:
    vsa: dict[str, Any] = {"gate_width": spec.dit.hidden_size, "gate_bias": False}
    if not (contract := spec.contract):
        # diffusers' default of 50 counts the final noise level too.
        return Preset("minimax-h3", {**_SIZE, "num_inference_steps": 49}, ("MiniMaxAI/MiniMax-H3",), {"vsa": vsa})
    sigmas = [shift_sigma(step / 1000, spec.shifts[0]) for step in contract.dmd_denoising_steps]
    vsa |= {"sparsity": contract.vsa_sparsity} if contract.sparse else {}
    return Preset("fasth3", {**_SIZE, "sigmas": sigmas}, attention_options={"vsa": vsa})

"""What Lightricks recommends for each checkpoint.

Source: the defaults of diffusers' LTX2Pipeline and the constants in its `pipelines/ltx2/utils.py` (Apache-2.0), which
are from Lightricks' `ltx-pipelines`.
"""

from typing import Any

from vcore.model import Preset
from vcore_ltx2.spec import Spec

GUIDANCE, FPS = "ltx2", 24
FIRST_STAGE_SIZE = {"height": 512, "width": 768}
DISTILLED_SIGMAS = (1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875)
REFINING_SIGMAS = DISTILLED_SIGMAS[-3:]
NEGATIVE_PROMPT = (
    "blurry, out of focus, overexposed, underexposed, low contrast, washed out colors, excessive noise, "
    "grainy texture, poor lighting, flickering, motion blur, distorted proportions, unnatural skin tones, "
    "deformed facial features, asymmetrical face, missing facial features, extra limbs, disfigured hands, "
    "wrong hand count, artifacts around text, inconsistent perspective, camera shake, incorrect depth of "
    "field, background too sharp, background clutter, distracting reflections, harsh shadows, inconsistent "
    "lighting direction, color banding, cartoonish rendering, 3D CGI look, unrealistic materials, uncanny "
    "valley effect, incorrect ethnicity, wrong gender, exaggerated expressions, wrong gaze direction, "
    "mismatched lip sync, silent or muted audio, distorted voice, robotic voice, echo, background noise, "
    "off-sync audio, incorrect dialogue, added dialogue, repetitive speech, jittery movement, awkward "
    "pauses, incorrect timing, unnatural transitions, inconsistent framing, tilted camera, flat lighting, "
    "inconsistent tone, cinematic oversaturation, stylized filters, or AI artifacts."
)
_STG_BLOCK = 28


def _full(spec: Spec) -> dict[str, Any]:
    layers = spec.dit.num_layers
    return {
        "num_inference_steps": 30,
        "negative_prompt": NEGATIVE_PROMPT,
        "guidance_scale": 3.0,
        "audio_guidance_scale": 7.0,
        "modality_scale": 3.0,
        "guidance_rescale": 0.7,
        # In diffusers, STG changes nothing in a network without this switch.
        "stg_scale": 1.0 if spec.dit.perturbed_attn else 0.0,
        "spatio_temporal_guidance_blocks": (_STG_BLOCK if layers > _STG_BLOCK else layers // 2,),
    }


def fitting(spec: Spec) -> Preset:
    crf = 18 if spec.gemma_4 else 33
    shared = {"num_frames": 121, "fps": FPS, "refine": spec.refines, "guidance": GUIDANCE, "image_crf": crf}
    if spec.distilled:
        return Preset("ltx2-distilled", {**shared, "sigmas": DISTILLED_SIGMAS})
    return Preset("ltx2-full", {**shared, **_full(spec)})

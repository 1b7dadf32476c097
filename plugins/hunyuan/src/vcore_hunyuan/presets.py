"""What the publishers recommend for each checkpoint.

Sources: the defaults of diffusers' HunyuanVideo pipelines, and FastVideo's presets (both Apache-2.0). The polynomial
and its threshold are those of the HunyuanVideo port in ali-vilab/TeaCache (Apache-2.0), as FastVideo carries them.
"""

from dataclasses import replace

from vcore.model import Preset
from vcore_hunyuan.dit import SIGNAL
from vcore_hunyuan.spec import DiTConfig

_TEACACHE = {
    "signal": SIGNAL,
    "threshold": 0.15,
    "coefficients": (733.226126, -401.131952, 67.5869174, -3.149878, 0.0961237896),
}
_SHARED = {"height": 720, "width": 1280, "fps": 24, "guidance_scale": 6}

BASE = Preset(
    "hunyuanvideo",
    {**_SHARED, "num_frames": 129, "num_inference_steps": 50, "flow_shift": 7},
    ("hunyuanvideo-community/HunyuanVideo",),
    cache_options={"teacache": [_TEACACHE]},
)
FAST = Preset(
    "fasthunyuan",
    {**_SHARED, "num_frames": 125, "num_inference_steps": 6, "flow_shift": 17},
    ("FastVideo/FastHunyuan-diffusers",),
)

_FROM_IMAGE = {
    "token_replace": Preset(
        "hunyuanvideo-i2v",
        {**BASE.settings, "image_embed_interleave": 4},
        ("hunyuanvideo-community/HunyuanVideo-I2V",),
    ),
    "latent_concat": Preset(
        "hunyuanvideo-i2v-33ch",
        {**BASE.settings, "guidance_scale": 1, "image_embed_interleave": 2},
        ("hunyuanvideo-community/HunyuanVideo-I2V-33ch",),
    ),
}


def fitting(config: DiTConfig) -> list[Preset]:
    if config.image_condition_type:
        return [_FROM_IMAGE[config.image_condition_type]]
    # Sizes and steps are a fair guess for another network. TeaCache's coefficients are not.
    return [BASE if config == DiTConfig() else replace(BASE, cache_options={}), FAST]

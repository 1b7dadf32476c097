"""What the publisher recommends for each checkpoint.

The two "magic" texts are the defaults in `stepvideo/config.py` of stepfun-ai/Step-Video-T2V. TeaCache's coefficients
and threshold are those of FastVideo's Step-Video sampling script, for 50 steps of the base model.
"""

from dataclasses import replace

from vcore.model import Preset
from vcore_stepvideo.dit import SIGNAL
from vcore_stepvideo.spec import DiTConfig

POSITIVE_MAGIC = (
    "超高清、HDR 视频、环境光、杜比全景声、画面稳定、流畅动作、逼真的细节、专业级构图、"
    "超现实主义、自然、生动、超细节、清晰。"
)
NEGATIVE_MAGIC = (
    "画面暗、低分辨率、不良手、文本、缺少手指、多余的手指、裁剪、低质量、颗粒状、签名、水印、用户名、模糊。"
)

_SHARED = {
    "num_frames": 204,
    "height": 544,
    "width": 992,
    "fps": 25,
    "positive_magic": POSITIVE_MAGIC,
    "negative_prompt": NEGATIVE_MAGIC,
}
_FIT = (6743.52814, -2228.14115, 255.029094, -11.2338285, 0.284921593)

BASE = Preset(
    "stepvideo-t2v",
    {**_SHARED, "num_inference_steps": 50, "guidance_scale": 9, "flow_shift": 13},
    ("stepfun-ai/stepvideo-t2v", "FastVideo/stepvideo-t2v-diffusers"),
    cache_options={"teacache": [{"signal": SIGNAL, "threshold": 0.23, "coefficients": _FIT}]},
)
TURBO = Preset(
    "stepvideo-t2v-turbo",
    {**_SHARED, "num_inference_steps": 15, "guidance_scale": 5, "flow_shift": 17},
    ("stepfun-ai/stepvideo-t2v-turbo",),
)


def fitting(dit: DiTConfig) -> list[Preset]:
    # Sizes and steps are a fair guess for another network. TeaCache's coefficients are not.
    return [BASE if dit == DiTConfig() else replace(BASE, cache_options={}), TURBO]

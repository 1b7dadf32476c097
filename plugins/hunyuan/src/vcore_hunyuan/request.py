"""The settings that HunyuanVideo adds to a request."""

from typing import ClassVar

from pydantic import Field

from vcore.few_steps import FewStepRequest


class HunyuanRequest(FewStepRequest):
    """`guidance_scale` is an input of the network. `true_cfg_scale` is classifier-free guidance, at twice the work.

    `max_sequence_length` is the most tokens of a prompt that the DiT reads.
    """

    cfg_setting: ClassVar[str] = "true_cfg_scale"

    # A thousand times the scale must fit in float16.
    guidance_scale: float = Field(6.0, ge=0, le=65)
    true_cfg_scale: float = Field(1.0, ge=0)
    max_sequence_length: int = Field(256, gt=0, le=4096)

    @property
    def guided(self) -> bool:
        return self.true_cfg_scale > 1

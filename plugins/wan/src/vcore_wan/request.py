"""The settings that Wan adds to a request."""

from pydantic import Field

from vcore.few_steps import FewStepRequest


class WanRequest(FewStepRequest):
    """`guidance_scale_2` is the second expert's."""

    guidance_scale_2: float | None = Field(None, ge=0)

    @property
    def guided(self) -> bool:
        return max(self.guidance_scale, self.guidance_scale_2 or 0) > 1

    def scale(self, expert: int) -> float:
        """One expert's guidance, where 1 means the prompt's prediction alone."""
        if expert == 0 or self.guidance_scale_2 is None:
            return max(self.guidance_scale, 1)
        return self.guidance_scale_2 if self.guided else 1

"""The settings that Step-Video adds to a request, and its rule for sizes."""

from collections.abc import Iterator

from pydantic import Field

from vcore.errors import Problem
from vcore.few_steps import FewStepRequest
from vcore.model import SizeRule
from vcore.request import Request


class StepVideoRequest(FewStepRequest):
    """`positive_magic` is appended to the prompt, with nothing between them."""

    positive_magic: str = Field("", max_length=100_000)
    flow_shift: float = Field(gt=0)


class WholeChunks(SizeRule):
    """One frame, or a multiple of `frames`."""

    def check(self, request: Request) -> Iterator[Problem]:
        yield from (problem for problem in super().check(request) if problem.field != "num_frames")
        count = request.num_frames
        if count != 1 and count % self.frames:
            below = count - count % self.frames
            nearest = f"{below or 1} or {below + self.frames}"
            yield Problem("num_frames", f"1 or a multiple of {self.frames} (the nearest: {nearest})", str(count))

"""The stage that decodes with a TAEHV file in place of the model's own decoder."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.decoding import Decode
from vcore.errors import CheckFailed, Problem, listing
from vcore.files import user_path
from vcore.model import Model
from vcore.options import Options
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.stage import Run, Stage, State, replace
from vcore_enhance.taehv.decoder import TinyDecoder, frames_a_pass
from vcore_enhance.taehv.files import read_decoder
from vcore_enhance.taehv.variants import misfit

__all__ = ["TinyDecode", "TinyDecodeOptions"]

log = logging.getLogger("vcore")

_PART = "tiny_decoder"


class TinyDecodeOptions(Options):
    file: Path


@dataclass
class _Folded(Weights):
    """The file was read and checked when the stage was made, since its tensors decide the module."""

    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    def check(self, checkpoint: Checkpoint) -> None:
        pass

    def load(self, checkpoint: Checkpoint, runtime: Runtime) -> nn.Module:
        return cast(TinyDecoder, self.module).load(self.tensors, runtime.device, _dtype(runtime))


def _dtype(runtime: Runtime) -> torch.dtype:
    """TAEHV is published in float16, which a GPU runs as fast as bfloat16 and with three more bits."""
    return torch.float16 if runtime.device.type == "cuda" and runtime.dtype != torch.float32 else runtime.dtype


class TinyDecode(Decode):
    options_type = TinyDecodeOptions
    options: TinyDecodeOptions
    uses, decoder_part = (_PART,), _PART

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self.file = user_path(self.options.file)
        self.layout, self._tensors = read_decoder(self.file)
        self._warned = False

    def place(self, stages: list[Stage]) -> list[Stage]:
        return replace(stages, self.name, self)

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        module = TinyDecoder(self.layout)
        return {_PART: _Folded(_PART, module, dtype=_dtype(runtime), file=self.file, tensors=self._tensors)}

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        layout, time = self.layout, self.layout.time_stride
        positions = request.height * request.width // layout.space_stride**2
        frames = min(frames_a_pass(positions), (request.num_frames - 1) // time + 1)
        # The last upsampling holds its result twice beside its input, and each block remembers one frame.
        passing = frames * time * (2 * 64 * layout.widths[-1] + 16 * layout.widths[-2])
        remembered = sum(3 * 4**level * width for level, width in enumerate(layout.widths[:-1]))
        # The frames of a pass are converted through float32.
        pixels = frames * time * request.height * request.width * 3
        return {_PART: positions * (passing + remembered) * _dtype(runtime).itemsize + 9 * pixels}

    def check(self, request: Request, model: Model) -> Iterator[Problem]:
        given = model.options.model_dump(exclude_defaults=True)
        if (unused := [name for name in given if name.startswith(("decoder_", "vae_"))]) and not self._warned:
            self._warned = True
            log.warning(f"the tiny decoder does not follow the model's {listing(unused)}")
        if found := misfit(self.file.name, self.layout, request, model):
            yield Problem("decoder", *found)

    def run(self, state: State, run: Run) -> None:
        # Saved latents come without a request, and so without its checks.
        if problems := list(self.check(run.request, run.model)):
            raise CheckFailed(problems)
        super().run(state, run)

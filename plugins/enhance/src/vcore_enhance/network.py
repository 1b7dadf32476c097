"""A network in an ONNX file, which ONNX Runtime runs."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore.files import LFS_ADVICE, LFS_POINTER, user_path
from vcore.options import Options
from vcore.parts import Part
from vcore.runtime import Runtime
from vcore.stage import FRAMES, Stage

log = logging.getLogger("vcore")

Planes = NDArray[np.float32]
"""[1, channels, height, width], with colours in 0..1."""
_FLOATS = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_CUDA, _CPU, _ONLY_FATAL = "CUDAExecutionProvider", "CPUExecutionProvider", 4


def to_planes(frame: NDArray[Any]) -> Planes:
    return np.divide(frame.transpose(2, 0, 1)[None], np.iinfo(frame.dtype).max, dtype=np.float32)


def to_frame(planes: Planes, dtype: np.dtype[Any]) -> NDArray[Any]:
    return (planes[0].transpose(1, 2, 0).clip(0, 1) * np.iinfo(dtype).max).round().astype(dtype)


def padded(planes: Planes, size: Sequence[int]) -> Planes:
    return np.pad(planes, ((0, 0), (0, 0), (0, size[0] - planes.shape[2]), (0, size[1] - planes.shape[3])), "edge")


class Network:
    """`shapes` are its inputs', with None for a size that may vary."""

    def __init__(self, file: Path, gpu: int | None = None) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise VcoreError(f"running {file.name} needs onnxruntime-gpu, or else onnxruntime. Install one") from None
        try:
            contents = file.read_bytes()
        except OSError as error:
            raise VcoreError(f"cannot read {file}: {error.strerror}") from None
        if contents.startswith(LFS_POINTER):
            raise VcoreError(f"{file} {LFS_ADVICE}")
        if gpu is not None and _CUDA not in onnxruntime.get_available_providers():
            log.warning(f"{file.name} runs on the CPU. For the GPU, install onnxruntime-gpu in place of onnxruntime")
            gpu = None
        options, providers = onnxruntime.SessionOptions(), [] if gpu is None else [(_CUDA, {"device_id": gpu})]
        options.log_severity_level = _ONLY_FATAL
        try:
            self._session = onnxruntime.InferenceSession(contents, options, [*providers, _CPU])
        except Exception as error:  # Its errors have no base class of their own.
            raise VcoreError(f"{file} is not a whole ONNX network; export a .pth to ONNX first. {error}") from None
        self.file, self._inputs = file, self._session.get_inputs()
        self.shapes = [[size if isinstance(size, int) else None for size in x.shape] for x in self._inputs]
        if other := next((x for x in self._inputs if x.type not in _FLOATS), None):
            raise VcoreError(f"{file} must take floats, and its input {other.name!r} is a {other.type}")

    def size_for(self, size: Sequence[int], multiple: int) -> list[int]:
        """The height and width at which it takes a picture of `size`."""
        return [fixed or side + -side % multiple for fixed, side in zip(self.shapes[0][2:], size, strict=True)]

    def __call__(self, *inputs: NDArray[Any]) -> Planes:
        feeds = {x.name: value.astype(_FLOATS[x.type]) for x, value in zip(self._inputs, inputs, strict=True)}
        try:
            result = np.asarray(self._session.run(None, feeds)[0], np.float32)
        except Exception as error:
            raise VcoreError(f"{self.file} failed on pictures of {list(inputs[0].shape[2:])}: {error}") from None
        if result.ndim != 4 or result.shape[:2] != (1, 3):
            raise VcoreError(f"{self.file} must give RGB pictures, [1, 3, height, width], not {list(result.shape)}")
        if not np.isfinite(result).all():
            raise VcoreError(f"{self.file} gave NaN or infinity. If it is in float16, try one in float32")
        return result


@dataclass
class _NetworkPart(Part):
    network: Network

    def files(self, checkpoint: Checkpoint) -> Sequence[str]:
        return []

    def check(self, checkpoint: Checkpoint) -> None:
        """The stage has read and tried it already."""

    def load(self, checkpoint: Checkpoint, runtime: Runtime) -> Network:
        on_gpu = runtime.device.type == "cuda"
        return Network(self.network.file, runtime.device.index or 0) if on_gpu else self.network


class NetworkOptions(Options):
    file: Path


class NetworkStage(Stage):
    """It opens the file on the CPU at once, since what the network makes of frames decides the video's format."""

    options_type: ClassVar[type[NetworkOptions]] = NetworkOptions
    options: NetworkOptions
    needs = provides = (FRAMES,)
    overlaps = takes_uint16 = True

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        self.network, self.uses = Network(user_path(self.options.file)), (self.name,)

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        return {self.name: _NetworkPart(self.network)}

"""The stage interface: small steps that pass declared fields to one another."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vcore.attention import Attention, Geometry
from vcore.errors import CheckFailed, Problem, VcoreError, suggest
from vcore.media.sound import Sound
from vcore.options import Configurable
from vcore.parallel.dims import ParallelDims
from vcore.parts import Part
from vcore.request import Request
from vcore.runtime import Runtime

if TYPE_CHECKING:
    from vcore.model import Model

__all__ = [
    "FRAMES",
    "LATENTS",
    "NOISE",
    "SOUND",
    "Field",
    "Format",
    "Frames",
    "Progress",
    "Run",
    "Stage",
    "State",
    "Wrapper",
    "insert",
    "replace",
]

T = TypeVar("T")
Frames = NDArray[np.uint8]


@dataclass(frozen=True)
class Field(Generic[T]):
    """A typed name for one value in the state. A streamed field holds an iterator over chunks in time.

    An `output` is returned and saved with the frames. It is `SOUND`, or an array or tensor, and is not streamed.
    """

    name: str
    streamed: bool = False
    output: bool = False

    def __post_init__(self) -> None:
        if self.output and (self.streamed or not self.name.isidentifier()):
            raise ValueError(f"the output {self.name!r} must be named like a variable, and cannot be streamed")


NOISE: Field[Tensor] = Field("noise")
LATENTS: Field[Iterator[Tensor]] = Field("latents", streamed=True)
"""Denoised chunks of [1, channels, frames, height, width]."""
FRAMES: Field[Iterator[Frames]] = Field("frames", streamed=True)
"""Chunks of uint8 [frames, height, width, 3], on the host. With a `bit_depth` of 10 they are uint16."""
SOUND: Field[Sound] = Field("sound", output=True)


@dataclass(frozen=True)
class Format:
    """What the frames will be."""

    num_frames: int
    height: int
    width: int
    fps: float


class State:
    """One stage's view of the values: it reads what it declared it needs, and writes what it provides."""

    def __init__(self, stage: "Stage", values: dict[Field[Any], Any]) -> None:
        self._stage, self._values = stage, values

    def __getitem__(self, field: Field[T]) -> T:
        if field not in (*self._stage.needs, *self._stage.provides) or field not in self._values:
            raise VcoreError(f"the stage {self._stage.name!r} reads {field.name!r}, which is not among its needs")
        return self._values[field]

    def __setitem__(self, field: Field[T], value: T) -> None:
        if field not in self._stage.provides:
            raise VcoreError(f"the stage {self._stage.name!r} writes {field.name!r}, which it does not provide")
        self._values[field] = value


@dataclass(frozen=True)
class Progress:
    """What the progress callback receives: `done` of `total` steps or frames of a stage, or parts in "load".

    While denoising, `latents` is the current estimate of the clean video latents, on the device.
    """

    stage: str
    done: int
    total: int
    latents: Tensor | None = field(default=None, repr=False, compare=False)


class Run(Protocol):
    """What the pipeline offers a stage during one request."""

    @property
    def request(self) -> Request: ...

    @property
    def model(self) -> "Model": ...

    @property
    def runtime(self) -> Runtime: ...

    @property
    def generator(self) -> torch.Generator:
        """A CPU generator that starts from the request's seed."""

    @property
    def ranks(self) -> ParallelDims:
        """Those that make this video. Every stage runs on all of them."""

    @property
    def endless(self) -> bool:
        """Whether the stream goes on past the request's frames, for as long as it is read. Then a `total` is 0."""

    @property
    def outputs(self) -> dict[str, Any]:
        """The stream's own. A stage may add one that grows with the frames."""

    def received(self) -> Mapping[str, Any]:
        """What `Stream.send` was given on the first rank since the last call. All ranks must ask together."""

    def component(self, kind: str) -> Any:
        """The request's "sampler" or "guidance", afresh."""

    def part(self, name: str) -> Any:
        """A loaded part that the stage lists in `uses`, until the stage ends or takes another DiT in place of this."""

    def make_room(self) -> bool:
        """Drop from the device the weights that no stage holds, and say whether there were any."""

    def can_replay(self, name: str) -> bool:
        """Whether a part's passes may be recorded as CUDA graphs: nothing but its own kernels runs in them."""

    def attention(self, geometry: Geometry, negative: bool = False) -> Attention:
        """The chosen backend with fresh state. Take one for each CFG branch and expert."""

    def step(self, done: int, total: int, field: str, value: Tensor, clean: Callable[[], Tensor] | None = None) -> None:
        """Report progress and have `value` checked, without waiting for the device. `clean` estimates the result."""


class Stage(Configurable, ABC):
    """A stage keeps nothing about a request on itself."""

    name: str
    needs: Sequence[Field[Any]] = ()
    provides: Sequence[Field[Any]] = ()
    uses: Sequence[str] = ()
    overlaps = False
    """Whether it still needs its parts while the next stage works on its chunks."""
    request_type: ClassVar[type[Request]] = Request
    """A subclass adds its fields to the pipeline's requests: options and inputs that may differ for each video."""
    samples = False
    """Whether it obeys the request's sampler, guidance and sigmas."""
    takes_uint16 = False
    """Whether it can read the `FRAMES` of a request whose `bit_depth` is 10."""

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        """Fresh parts of its own, which it lists in `uses` too. This is called under the meta device."""
        return {}

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        """As `Model.working_memory`, for its own parts."""
        return {}

    def applies(self, request: Request) -> bool:
        """If not, a request runs without this stage and its parts. So it must provide only fields that it needs."""
        return True

    def check(self, request: Request, model: "Model") -> Iterable[Problem]:
        """What is wrong with a request for this stage. Runs before any weights load."""
        return ()

    def output(self, format: Format, request: Request) -> Format:
        """What becomes of the frames. A stage that changes their number must override this."""
        return format

    @abstractmethod
    def run(self, state: State, run: Run) -> None:
        """Set the provided fields. A streamed field's work happens later, as its chunks are asked for."""

    def place(self, stages: list["Stage"]) -> list["Stage"]:
        """The pipeline's stages once a user has added this one: last, unless overridden."""
        return [*stages, self]


def _position(stages: Sequence[Stage], name: str) -> int:
    names = [stage.name for stage in stages]
    if name not in names:
        raise VcoreError(f"this pipeline has no stage named {name!r}. {suggest(name, names)}")
    return names.index(name)


def insert(
    stages: Sequence[Stage], stage: Stage, *, before: str | None = None, after: str | None = None
) -> list[Stage]:
    if (before is None) == (after is None):
        raise TypeError("give either `before` or `after`")
    at = _position(stages, before or after or "") + (after is not None)
    return [*stages[:at], stage, *stages[at:]]


def replace(stages: Sequence[Stage], name: str, stage: Stage) -> list[Stage]:
    at = _position(stages, name)
    return [*stages[:at], stage, *stages[at + 1 :]]


class Wrapper(Stage):
    """Takes the place, the name and the fields of the stage named `wraps`. Its `run` calls `self.inner.run`.

    Each pipeline takes a copy of it.
    """

    wraps: str
    inner: Stage

    def applies(self, request: Request) -> bool:
        return self.inner.applies(request)

    def place(self, stages: list[Stage]) -> list[Stage]:
        own, inner = copy.copy(self), stages[_position(stages, self.wraps)]
        own.inner, own.name = inner, inner.name
        own.overlaps, own.samples = inner.overlaps or self.overlaps, inner.samples
        own.takes_uint16 = self.takes_uint16 or FRAMES not in self.needs
        for declared in ("needs", "provides", "uses"):
            setattr(own, declared, tuple(dict.fromkeys([*getattr(inner, declared), *getattr(self, declared)])))
        return replace(stages, self.wraps, own)


def unwrapped(stages: Iterable[Stage]) -> Iterator[Stage]:
    """The stages, each wrapper after what it wraps."""
    for stage in stages:
        yield from unwrapped([stage.inner] if isinstance(stage, Wrapper) else [])
        yield stage


def check_wiring(stages: Iterable[Stage], parts: Mapping[str, object] | None = None) -> None:
    """Every need must be met by an earlier stage, a stream can be read once, and the stages must end with frames."""
    problems: list[Problem] = []
    available: set[Field[Any]] = set()
    readers: dict[Field[Any], str] = {}

    def missing(wanted: Iterable[Field[Any]], where: str) -> Iterator[Problem]:
        for key in (key for key in wanted if key not in available):
            found = f"that {readers[key]!r} uses it up. That stage must provide it too" if key in readers else "none"
            yield Problem(key.name, "an earlier stage to provide it", found, where)

    for stage in stages:
        problems += missing(stage.needs, stage.name)
        if parts is not None:
            unknown = [name for name in stage.uses if name not in parts]
            problems += [Problem("uses", f"parts among {', '.join(parts)}", repr(n), stage.name) for n in unknown]
        readers |= {key: stage.name for key in stage.needs if key.streamed and key in available}
        # A stage that only changes a value, and may not apply, does not stand for one that makes it.
        made = {key for key in stage.provides if key.streamed or key not in stage.needs}
        available = available - {key for key in stage.needs if key.streamed} | made
    problems += missing([FRAMES] if LATENTS in readers else [LATENTS, FRAMES], "pipeline")
    if problems:
        raise CheckFailed(problems)

"""A checkpoint, its model, an attention backend and a list of stages, composed into something that makes video."""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from vcore._engine.engine import Engine
from vcore._engine.execute import Callback, Execution, live_of, report
from vcore._engine.latents import Undecoded, open_latents
from vcore._engine.opening import PARTS
from vcore._engine.options import LoadOptions
from vcore._engine.plan import RequestPlan
from vcore._engine.replicas import in_turns
from vcore._engine.shots import Shots
from vcore.attention import AttentionBackend
from vcore.errors import OutOfMemory, VcoreError
from vcore.latents import VIDEO, ByStream, Latents
from vcore.lora import parse_loras
from vcore.model import Model
from vcore.request import Request
from vcore.sampling.source import Encoded, EncodeVideo
from vcore.stage import LATENTS, Frames, unwrapped
from vcore.video import Stream, Video

__all__ = ["LoadOptions", "Pipeline", "RequestPlan", "load"]

Prompt = str | Sequence[str] | Request | None
_OF_THE_CHECKPOINT = ("model", "revision", "variant", "models_dir", "model_options", "sampler", *PARTS)


def _joined(stream: Stream) -> Frames:
    """Each chunk is copied as it comes, while the device works on the next."""
    done, frames = 0, None
    for chunk in stream:
        frames = np.empty((stream.settings["num_frames"], *chunk.shape[1:]), chunk.dtype) if frames is None else frames
        room = frames[done : (done := done + len(chunk))]
        room[:] = chunk[: len(room)]  # The stream reports a surplus at its end.
    assert frames is not None
    return frames


class Pipeline:
    """Takes the keywords of `LoadOptions`, and reads only configuration files. The weights load on first use."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        self._options = LoadOptions.parse({"model": model, **options}, "settings")
        self._engine = Engine(self._options)
        self.runtime, self.checkpoint = self._engine.components.runtime, self.model.checkpoint

    @property
    def model(self) -> Model:
        return self._engine.components.model

    @property
    def attention(self) -> tuple[str, AttentionBackend]:
        """The backend in use, after its name."""
        return self._engine.components.attention, self._engine.components.backend

    @property
    def fast(self) -> Mapping[str, Any]:
        """What `fast=True` turned on, under the names that `--set` takes."""
        return self._engine.fast

    @property
    def request_type(self) -> type[Request]:
        """The model's, with the stages' own settings. Its `model_json_schema()` describes what `generate` takes."""
        return self._engine.components.defaults.request_type

    def request(self, prompt: Prompt = None, **settings: Any) -> Request:
        """Apply the defaults and every check that needs no weights. Takes the keywords of `generate`."""
        return self._engine.request(prompt, settings)

    def defaults(self, **settings: Any) -> Request:
        """The model's defaults under those settings that are not None, with no prompt and no further checks."""
        return self._engine.components.defaults.typical(**{name: x for name, x in settings.items() if x is not None})

    def plan(self, request: Request) -> RequestPlan:
        """What a request would run now: its stages, placement and metadata."""
        return self._engine.plan(request)

    def describe(self, request: Request) -> dict[str, Any]:
        """Everything that decides the video, as JSON values. Saved videos carry this in their metadata."""
        return self._engine.describe(request)

    def digests(self, ignoring: Collection[str] = ()) -> Callable[[Request], str]:
        """A function that tells videos apart by their settings, and by the contents that the files have now."""
        return self._engine.digests(ignoring)

    def memory(self, request: Request) -> dict[str, Any]:
        """The placement that a request would get now, and the estimates behind it, as JSON values."""
        return dict(self.plan(request).memory)

    def set_lora(self, lora: Any) -> None:
        """Replace the LoRAs by those given, in any form that `load` takes; None removes them.

        The base weights are read from their files again, and come back bit for bit. After an error nothing has changed.
        """
        self._engine.set_loras(parse_loras(lora))

    def check_files(self) -> None:
        """Fetch the files if they are on a hub, and check every tensor's name and shape, without loading any."""
        self._engine.check_files()

    def load_weights(self, request: Request | None = None, *, callback: Callback | None = None) -> Self:
        """Load the parts that stay on the device for a request, by default the model's own. Others load in turn."""
        self._engine.load(self._engine.usual_plan() if request is None else self.plan(request), callback)
        return self

    def part(self, name: str) -> Any:
        """A loaded part of the model, such as its DiT. From now on it stays on the device, until `set_lora`."""
        return self._engine.part(name)

    def close(self) -> None:
        """Give the device's memory back. The weights load again if the pipeline is used after this."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, request: Request, callback: Callback | None, keeps_latents: bool = False) -> Execution | Shots:
        start = functools.partial(self._engine.start, callback=callback, keeps_latents=keeps_latents)
        return Shots(self.plan(request), self.plan, start) if request.then else start(self.plan(request))

    def _stream(self, run: Execution | Shots, file: Path | None = None) -> Stream:
        settings, later = dict(run.plan.settings), self._engine.later_stages()

        def rescue(failure: OutOfMemory, stem: Path) -> OutOfMemory:
            latents = {VIDEO: failure.latents, **run.streams}
            return Undecoded(latents, self.checkpoint.source, settings, later, file).save(failure, stem)

        writes, keep = run.ranks.everyone.first, run.keep if isinstance(run, Shots) else None
        live, kind = (run.send, run.endless), self.model.product_type
        return Stream(run.frames(), settings, run.timings, writes, run.outputs, rescue, *live, keep, kind)

    def denoise(self, prompt: Prompt = None, *, callback: Callback | None = None, **settings: Any) -> Tensor | Latents:
        """The latents of `generate`, without loading the decoder. With sound, they come by stream."""
        if (request := self.request(prompt, **settings)).then:
            raise VcoreError("each shot starts from the decoded frames of the last, so `denoise` takes one prompt")
        run = self._engine.start(self._engine.plan(request, decodes=False), callback)
        video = torch.cat(list(run.chunks(LATENTS)), 2)
        return ByStream({VIDEO: video, **run.streams}) if run.streams else video

    def encode(self, frames: Any, *, callback: Callback | None = None, **size: Any) -> Tensor:
        """A clip's latents, as `decode` takes them. Only the encoder loads.

        The clip is given and fitted as `video` is, under any `height`, `width`, `num_frames`, `seconds` and `fps`.
        """
        components = self._engine.components
        if unknown := size.keys() - {"height", "width", "num_frames", "seconds", "fps"}:
            raise VcoreError(f"encode takes height, width, num_frames, seconds and fps, not {min(unknown)!r}")
        if not (stage := next((x for x in unwrapped(components.stages) if isinstance(x, EncodeVideo)), None)):
            raise VcoreError(f"the plugin that runs {self.checkpoint.name} cannot encode video")
        request = components.defaults.resolve({"prompt": "", "seed": 0, "video": frames, **size})
        report(self.model.size_rule.check(request), "request")
        if not request.video:
            raise VcoreError("encode needs a clip")
        run = self._engine.start(self._engine.partial_plan(request, [Encoded(stage)]), callback)
        return torch.cat(list(run.chunks(LATENTS)), 2)

    def decode(self, latents: Any, *, callback: Callback | None = None, fps: float | None = None) -> Stream:
        """The frames of latents from `denoise`, or of a file that a failed run saved. Only the decoder loads."""
        saved = open_latents(latents, self._engine.components.family)
        return self._stream(self._engine.start(self._engine.decoding_plan(saved, fps), callback), saved.file)

    def previewer(self, decoder: str | os.PathLike[str] | None = None) -> "Pipeline":
        """A pipeline to `decode` this one's estimates while it runs, with a tiny decoder or else with this one's.

        It works on this rank alone, and loads nothing but that decoder.
        """
        shared = {name: getattr(self._options, name) for name in _OF_THE_CHECKPOINT}
        shared |= {"device": self.runtime.device, "dtype": self.runtime.dtype, "attention": self.attention[1]}
        return Pipeline(**shared, decoder=decoder or self._options.decoder, num_gpus=1)

    def stream(
        self, prompt: Prompt = None, *, callback: Callback | None = None, endless: bool = False, **settings: Any
    ) -> Stream:
        """The frames of `generate`, in chunks as they are decoded. A causal model's can be `endless`."""
        request = self.request(prompt, **settings)
        if not endless:
            return self._stream(self._start(request, callback))
        lengths = [name for name in ("num_frames", "seconds") if settings.get(name) is not None]
        if lengths := lengths + [name for name in ("video", "extend", "then") if getattr(request, name)]:
            raise VcoreError(f"an endless stream has no length, so leave out {lengths[0]}")
        run = self._engine.start(self.plan(live_of(self.model).endless(request)), callback)
        run.endless = True
        return self._stream(run)

    def streams(self, videos: Sequence[Mapping[str, Any]], *, callback: Callback | None = None) -> Iterator[Stream]:
        """A stream for each mapping of `generate`'s keywords. Replicas share them out, and the first rank gets all."""

        def start(settings: Mapping[str, Any]) -> Stream:
            return self.stream(**settings, callback=callback)

        ranks = self._engine.components.ranks(False)
        for stream in (
            map(start, videos) if ranks.dp_size == 1 else in_turns(videos, start, ranks.replicas, ranks.everyone)
        ):
            stream.product_type = self.model.product_type  # One that a replica sent has none.
            yield stream

    def generate(self, prompt: Prompt = None, *, callback: Callback | None = None, **settings: Any) -> Video:
        """Make one video. The settings are the fields of `request_type`, under diffusers' names.

        Without a seed, a random one is used and recorded. `callback` gets each `Progress`, and cancels with False.
        A list of prompts makes one long video, shot after shot.
        """
        run = self._start(self.request(prompt, **settings), callback, keeps_latents=True)
        with (stream := self._stream(run))._keeping():
            frames = _joined(stream)
        latents = torch.cat(run.chunks_decoded, 2)
        return Video(frames, latents, stream.settings, run.timings, stream.writes, run.outputs, stream.product_type)


def load(model: str | os.PathLike[str] | None = None, *, callback: Callback | None = None, **options: Any) -> Pipeline:
    """A `Pipeline` with its weights loaded. It takes the same keywords."""
    return Pipeline(model, **options).load_weights(callback=callback)

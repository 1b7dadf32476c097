"""Tries a model family on one small checkpoint."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vcore._engine.registry import registry
from vcore.attention import AttentionBackend, Blocks, CachedPass, Call, Case, Plan, run_blocks
from vcore.dense import Dense
from vcore.errors import VcoreError, listing
from vcore.latents import VIDEO, ByStream, Latents
from vcore.media.sound import Sound, read_sound
from vcore.parallel.groups import Group
from vcore.pipeline import Pipeline
from vcore.request import Request
from vcore.sampling import EncodeVideo, StepCache, latents_field
from vcore.stage import Stage
from vcore.testing._common import Settings, distance, doing, require
from vcore.testing._stage import Watcher, check_bfloat16, check_parts
from vcore.testing._videos import Source, generate, open_pipeline, repeat, small
from vcore.video import Video


def check_model(
    checkpoint: Source,
    model_options: Settings = None,
    *,
    settings: Settings = None,
    backends: Sequence[str] | None = None,
) -> list[str]:
    """Check the installed model that recognises a small checkpoint, and return the backends that it ran under.

    Its name maps round-trip and fit the files, its defaults obey its size rule, a seed repeats, its stages use what
    they declare, it runs in bfloat16, and its DiT follows a backend's order of tokens. Every stream is decoded, and
    any sound lasts as long as the frames and is saved. Beside its own backend, it must work under all of `backends`,
    by default those installed that support it. `settings` are keywords of `generate`, and should make the stages use
    all their parts. They also hold any input that the model cannot do without.
    """
    with doing(f"the model of {checkpoint}"):

        def opened(**options: Any) -> Pipeline:
            return open_pipeline(checkpoint, model_options=model_options, **options)

        pipe = opened(stages=[watcher := Watcher()])
        _check_defaults(pipe, settings)
        check_parts(pipe.model, pipe)
        _check_streams(pipe, pipe.request(**small(pipe, settings)), [watch.stage for watch in watcher.watches])
        video, request = repeat(pipe, opened(), settings), pipe.request(**small(pipe, settings))
        declared = pipe.describe(request)
        found, wanted = video.frames.shape[:3], (request.num_frames, declared["height"], declared["width"])
        advice = "Mend `size_rule`, or declare the size in a stage's `output`"
        require(found == wanted, f"a request for {wanted} frames, height and width gave {found}. {advice}")
        if video.sound:
            _check_sound(video, video.sound)
        for watch in (watch for watch in watcher.watches if watch.stage.applies(request)):
            # A live model may have parts for what is sent to a stream, which nothing here does.
            watch.require_all_used(parts=pipe.model.live() is None)
        if any(isinstance(watch.stage, EncodeVideo) for watch in watcher.watches):
            shapes = pipe.encode(video, fps=video.settings["fps"]).shape, video.latents.shape
            require(shapes[0] == shapes[1], f"`EncodeVideo` makes latents of {list(shapes[0])}, not {list(shapes[1])}")
        _check_grid(pipe, request)
        # A checkpoint that was trained for one backend is refused under the others.
        free = pipe.model.checkpoint_attention() is None
        if free:
            _check_dit(opened, request)
        check_bfloat16(opened, settings)

        ran = [pipe.attention[0]]
        installed = registry().claims("attention backend") if free else ()
        for name in sorted({*(installed if backends is None else backends)} - {*ran}):
            with doing(f"under the attention backend {name} (`backends` chooses which are tried)"):
                try:
                    other = opened(attention=name)
                except VcoreError:  # It is broken, needs options, or is refused by `use_attention`.
                    if backends is None:
                        continue
                    raise
                if backends is not None or _supports(other.attention[1], pipe._engine.components.case(request)):
                    generate(other, settings)
                    ran.append(name)
        return ran


def _check_grid(pipe: Pipeline, request: Request) -> None:
    grid, wider = (pipe.model.geometry(request.model_copy(update={"width": n * request.width})).grid for n in (1, 2))
    require(
        wider[:2] == grid[:2] or wider[2] != grid[2],
        f"twice the width turns `geometry`'s grid from {grid} into {wider}. It must count time, height and width",
    )


def _check_streams(pipe: Pipeline, request: Request, stages: Sequence[Stage]) -> None:
    shapes, read = pipe.model.latent_shapes(request), {field for stage in stages for field in stage.needs}
    require({*pipe.model.flow_shifts(request)} == {*shapes}, f"`flow_shifts` must name the streams {listing(shapes)}")
    found = {name: tuple(x.shape) for name, x in _denoised(pipe, request).items()}
    require(found == shapes, f"`latent_shapes` says {dict(shapes)}, and the latents are {found}")
    dropped = [name for name in shapes if name != VIDEO and latents_field(name) not in read]
    require(not dropped, f"no stage decodes {listing(dropped)}. Add one that needs its `latents_field`")


def _denoised(pipe: Pipeline, request: Request) -> Latents:
    return ByStream({VIDEO: x}) if isinstance(x := pipe.denoise(request), Tensor) else x


def _check_sound(video: Video, sound: Sound) -> None:
    require((abs(sound.samples) <= 1).all(), "the samples of SOUND must lie in -1..1")
    found, wanted = sound.samples.shape[1] / sound.rate, len(video.frames) / video.settings["fps"]
    matches = abs(found - wanted) <= max(1 / video.settings["fps"], 0.05)
    require(matches, f"the sound lasts {found:.2f} s, and the frames {wanted:.2f} s")
    with doing("saving with sound"), tempfile.TemporaryDirectory() as folder:
        read_sound(video.save(Path(folder, "video.mp4")))


def _supports(backend: AttentionBackend, case: Case) -> bool:
    weights = backend.layer_weights(case.geometry.heads, case.geometry.head_dim)
    return (weights is None or bool(backend.without_weights)) and not backend.unsupported(case)


def _check_defaults(pipe: Pipeline, settings: Settings) -> None:
    model = pipe.model
    # The checkpoint's files outrank a preset, and may hide its mistakes.
    sizes = {
        f"the preset {preset.name}": {name: preset.settings.get(name) for name in ("height", "width", "num_frames")}
        for preset in model.presets()
    }
    for source, size in {**sizes, "the checkpoint": {}}.items():
        request = pipe.defaults(**size)
        supplied = {name for name, value in request if value is None} & {*(settings or {})}
        problems = [x for x in (*model.size_rule.check(request), *model.check(request)) if x.field not in supplied]
        require(not problems, f"the defaults of {source} break `size_rule` or `check`: {listing(map(str, problems))}")


class _Probe(Dense):
    """Dense attention that notes its calls, and may shuffle the tokens, which must change nothing."""

    def __init__(self, shuffles: bool) -> None:
        super().__init__()
        self.shuffles, self.layers, self.queries = shuffles, set[int](), list[Tensor]()

    def plan(self, case: Case) -> Plan:
        order = torch.randperm(math.prod(case.geometry.grid), generator=torch.Generator().manual_seed(0))
        return Plan(case, order if self.shuffles else None)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        geometry, inverse = call.plan.case.geometry, call.plan.inverse
        wanted = [math.prod(geometry.grid) + geometry.text_length, geometry.heads, geometry.head_dim]
        require(
            all(list(x.shape[1:]) == wanted for x in (q, k, v)),
            f"`geometry` promises {wanted} tokens, heads and channels, and the DiT attends with {list(q.shape[1:])}",
        )
        self.layers.add(call.layer)
        self.queries = self.queries or [q if inverse is None else torch.cat([q[:, inverse], q[:, len(inverse) :]], 1)]
        return super().attend(q, k, v, call)


class _Signals(StepCache):
    """Skips nothing, and notes which signals it is offered."""

    def __init__(self) -> None:
        super().__init__()
        self.offered: list[set[str]] = []

    def start(self, steps: int, ranks: Group) -> CachedPass:
        def run(blocks: Blocks, x: Any, signals: Mapping[str, Tensor], step: int) -> Any:
            self.offered.append({*signals})
            return run_blocks(blocks, x)

        return run


def _check_dit(opened: Callable[..., Pipeline], request: Request) -> None:
    first, second, cache = _Probe(shuffles=False), _Probe(shuffles=True), _Signals()
    try:
        plain, shuffled = opened(attention=first, cache=cache), opened(attention=second)
    except VcoreError:  # `use_attention` insists on another backend.
        return
    declared, offered = {*plain.model.cache_signals}, cache.offered
    errors = _denoised(plain, request).map(distance, _denoised(shuffled, request))
    require(
        not declared or (offered and all(names >= declared for names in offered)),
        f"`cache_signals` promises {listing(sorted(declared))}. Pass those, with the blocks, to `attention.through`",
    )
    layers, count = first.layers, plain.model.geometry(request).layers
    require(
        layers == set(range(count)),
        f"`geometry` promises {count} layers, and the backend saw {sorted(layers)}. Number each SelfAttention from 0",
    )
    require(
        max(distance(first.queries[0], second.queries[0]), *errors.values()) < 1e-4,
        "the result depends on the backend's order of tokens. Pass every per-token input, RoPE tables included, "
        "through `attention.enter`, and the output through `attention.leave`",
    )

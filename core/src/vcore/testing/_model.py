"""Tries a model family on one small checkpoint."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from vcore._engine.registry import registry
from vcore.attention import AttentionBackend, Blocks, CachedPass, Call, Case, Plan, run_blocks
from vcore.dense import Dense
from vcore.errors import VcoreError, listing
from vcore.namemap import NameMap
from vcore.parallel.groups import Group
from vcore.parts import Weights
from vcore.pipeline import Pipeline
from vcore.request import Request
from vcore.sampling import StepCache
from vcore.stage import FRAMES, LATENTS
from vcore.testing._common import Settings, distance, doing, require
from vcore.testing._stage import Watcher
from vcore.testing._videos import Source, generate, open_pipeline, repeat, small


def check_model(
    checkpoint: Source,
    model_options: Settings = None,
    *,
    settings: Settings = None,
    backends: Sequence[str] | None = None,
) -> list[str]:
    """Check the installed model that recognises a small checkpoint, and return the backends that it ran under.

    Its name maps round-trip and fit the files, its defaults obey its size rule, a seed repeats, its stages use what
    they declare, it runs in bfloat16, and its DiT follows a backend's order of tokens. Beside its own backend, it must
    work under all of `backends`, by default those installed that support it. `settings` are keywords of `generate`,
    and should make the stages use all their parts.
    """
    with doing(f"the model of {checkpoint}"):

        def opened(**options: Any) -> Pipeline:
            return open_pipeline(checkpoint, model_options=model_options, **options)

        pipe = opened(stages=[watcher := Watcher()])
        _check_defaults(pipe)
        _check_parts(pipe)
        video, request = repeat(pipe, opened(), settings), pipe.request(**small(pipe, settings))
        found, wanted = tuple(video.latents.shape), tuple(pipe.model.latent_shape(request))
        require(found == wanted, f"`latent_shape` says {list(wanted)}, and the latents are {list(found)}")
        found, wanted = video.frames.shape[:3], (request.num_frames, request.height, request.width)
        require(found == wanted, f"a request for {wanted} frames, height and width gave {found}. Mend `size_rule`")
        for watch in watcher.watches:
            watch.require_all_used()
        require(
            any(w.stepped for w in watcher.watches if LATENTS in w.stage.provides or FRAMES not in w.stage.provides),
            "the sampler never called `run.step`, on which progress, cancelling and validators rest. Call it each step",
        )
        _check_grid(pipe, request)
        # A checkpoint that was trained for one backend is refused under the others.
        free = pipe.model.checkpoint_attention() is None
        if free:
            _check_dit(opened, request)
        with doing("in bfloat16, the default on a GPU"):
            _check_bfloat16(opened, settings)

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


def _check_bfloat16(opened: Callable[..., Pipeline], settings: Settings) -> None:
    try:
        pipe = opened(dtype=torch.bfloat16)
        pipe.load_weights(pipe.request(**small(pipe, settings)))
    except VcoreError:  # The model or its backend refuses it.
        return
    try:
        generate(pipe, settings)
    except RuntimeError as error:
        if "not implemented for 'BFloat16'" not in str(error):  # The CPU lacks some kernels that a GPU has.
            raise


def _supports(backend: AttentionBackend, case: Case) -> bool:
    weights = backend.layer_weights(case.geometry.heads, case.geometry.head_dim)
    return (weights is None or bool(backend.without_weights)) and not backend.unsupported(case)


def _check_defaults(pipe: Pipeline) -> None:
    model = pipe.model
    # The checkpoint's files outrank a preset, and may hide its mistakes.
    sizes = {
        f"the preset {preset.name}": {name: preset.settings.get(name) for name in ("height", "width", "num_frames")}
        for preset in model.presets()
    }
    for source, size in {**sizes, "the checkpoint": {}}.items():
        request = pipe.defaults(**size)
        problems = [*model.size_rule.check(request), *model.check(request)]
        require(not problems, f"the defaults of {source} break `size_rule` or `check`: {listing(map(str, problems))}")


def _check_parts(pipe: Pipeline) -> None:
    with torch.device("meta"):
        parts, again = (pipe.model.parts(pipe.runtime) for _ in range(2))
    for name, part in parts.items():
        if isinstance(part, Weights) and isinstance(twin := again[name], Weights):
            require(part.module is not twin.module, f"`parts` must build {name!r} anew each time")
            for dialect, names in {"names": part.names, **part.other_names}.items():
                with doing(f"the name map {dialect!r} of the part {name!r}"):
                    lost = listing(_lost(names, dict(part.module.named_parameters())))
                    require(not lost, f"{lost} did not come back. Give each tensor a stored name of its own")
    with doing("the parts and their name maps must fit the checkpoint's files"):
        pipe.check_files()


def _lost(names: NameMap, parameters: dict[str, Tensor]) -> Iterator[str]:
    """The tensors that a round trip changes. A map moves whole rows, so one number can stand for each."""
    rows = [math.prod(parameter.shape[:1]) for parameter in parameters.values()]
    ours = dict(zip(parameters, torch.arange(sum(rows)).split(rows), strict=True))
    back = names.from_stored(names.to_stored(ours), ours)
    return (name for name in ours if not torch.equal(back[name], ours[name]))


class _Probe(Dense):
    """Dense attention that notes its calls, and may shuffle the tokens, which must change nothing."""

    def __init__(self, shuffles: bool) -> None:
        super().__init__()
        self.shuffles, self.places, self.queries = shuffles, set[tuple[int, int]](), list[Tensor]()
        self.states: list[tuple[dict[Any, Any], bool]] = []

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
        self.places.add((call.step, call.layer))
        self.states.append((call.state, call.negative))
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
    latents = [x if isinstance(x := pipe.denoise(request), Tensor) else x["video"] for pipe in (plain, shuffled)]
    require(
        not declared or (offered and all(names >= declared for names in offered)),
        f"`cache_signals` promises {listing(sorted(declared))}. Pass those, with the blocks, to `attention.through`",
    )
    steps, layers = ({place[axis] for place in first.places} for axis in (0, 1))
    count = plain.model.geometry(request).layers
    require(
        layers == set(range(count)),
        f"`geometry` promises {count} layers, and the backend saw {sorted(layers)}. Number each SelfAttention from 0",
    )
    require(
        steps == set(range(request.num_inference_steps)),
        f"the backend saw the steps {sorted(steps)} of {request.num_inference_steps}. Set `attention.step`, from 0",
    )
    require(
        max(distance(first.queries[0], second.queries[0]), distance(*latents)) < 1e-4,
        "the result depends on the backend's order of tokens. Pass every per-token input, RoPE tables included, "
        "through `attention.enter`, and the output through `attention.leave`",
    )
    positive, negative = ({id(state) for state, its in first.states if its == branch} for branch in (False, True))
    shared = bool(positive & negative)
    if request.guided and not negative:
        # Guidance that is embedded, or batched, takes no further passes and rightly has one handle.
        calls = len(first.states)
        with suppress(VcoreError):
            plain.denoise(request.model_copy(update={request.cfg_setting: 1.0}))
            shared = len(first.states) < 2 * calls
    require(
        not shared,
        "the backend cannot tell the CFG branches apart. Take `run.attention(geometry, negative)` for each of them",
    )

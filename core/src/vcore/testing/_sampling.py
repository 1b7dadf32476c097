"""Tries samplers, guidance and step caches on made-up streams whose answers are known, and then in a pipeline."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any
from unittest.mock import Mock

import torch
from torch import Tensor

from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.parallel.groups import ALONE
from vcore.sampling import POSITIVE, Guidance, Sampler, Step, StepCache
from vcore.sampling.denoise import schedule
from vcore.testing._common import Settings, component, distance, doing, require
from vcore.testing._videos import Source, open_pipeline, repeat, small

_STEPS = 8
_SHAPES = ByStream({VIDEO: (1, 4, 8, 16, 24), "audio": (1, 8, 1500)})


def _draw(generator: torch.Generator) -> Latents:
    return _SHAPES.map(lambda shape: torch.randn(shape, generator=generator))


def check_sampler(
    sampler: str | type[Sampler],
    options: Settings = None,
    *,
    shifts: Mapping[str, float] = {VIDEO: 5, "audio": 1},
    checkpoint: Source = None,
    settings: Settings = None,
) -> None:
    """Check that, given exact velocities, each step leaves the streams in `shifts` at their own noise levels."""
    title, made = component("sampler", sampler, options)
    chosen = {"sampler": sampler, "sampler_options": options} if isinstance(sampler, str) else {"sampler": made}
    with doing(title):
        pipe, settings = open_pipeline(checkpoint), {**(settings or {}), **chosen}
        request, model = pipe.request(**small(pipe, settings, _STEPS)), copy.copy(pipe.model)
        model.flow_shifts = lambda request: shifts  # type: ignore[method-assign]
        own = made.for_request(request, model)
        sigmas, count = schedule(own, request, model), request.num_inference_steps + 1
        require(len(sigmas) == count, f"`schedule` must give {count} noise levels: before each step, and at the end")
        _sample(own, sigmas)
        with doing("run again, with other `sigmas` than its own"):
            _sample(own, sigmas if own.takes_timesteps else [0.7 * level * level for level in sigmas])
        repeat(pipe, open_pipeline(checkpoint), settings)


def _sample(sampler: Sampler, sigmas: Sequence[Sigmas]) -> None:
    """The data is a single point, so the velocity is known, and so is how far the latents are from it."""
    sampler.generator, asked = torch.Generator().manual_seed(0), list[int]()

    def noise() -> Latents:
        return sigmas[0].map(lambda _, drawn: drawn, _draw(sampler.generator))

    def velocity(x: Latents, now: Sigmas, step: int) -> Latents:
        asked.append(step)
        return (x - clean) / now.map(max, 1e-6)

    clean, done = noise(), 0
    start = (1 - sigmas[0]) * clean + sigmas[0] * noise()
    for done, x in enumerate(sampler.steps(start, sigmas, velocity, noise), 1):
        require(done < len(sigmas) and asked[-1:] == [done - 1], "number the steps from 0, and yield once after each")
        for name, sigma in sigmas[done].items():
            found = float((x[name] - (1 - sigma) * clean[name]).square().mean().sqrt())
            require(abs(found - sigma) < 0.03, f"step {done} left noise of {found:.2f} in the {name}, not {sigma:.2f}")
    require(done == len(sigmas) - 1, f"`steps` must yield after each of the {len(sigmas) - 1} steps")


def check_guidance(
    guidance: str | type[Guidance], options: Settings = None, *, checkpoint: Source = None, settings: Settings = None
) -> None:
    """Check that guidance, by default at a scale of 4, keeps streams apart and never waits for the device."""
    title, made = component("guidance", guidance, options)
    with doing(title):
        pipe = open_pipeline(checkpoint)
        settings = {
            pipe.request_type.cfg_setting: 4,
            "negative_prompt": "blurred",
            **(settings or {}),
            "guidance": made,
        }
        request = pipe.request(**small(pipe, settings, _STEPS))

        def combined(streams: Sequence[str], device: str = "cpu") -> list[Tensor]:
            own, results, total = made.for_request(request, pipe.model), [], request.num_inference_steps
            for number, name in itertools.product(range(total), streams):
                step = Step(number, total, 1 - number / total, request.cfg_scale(number, 1 - number / total), name)
                branches, generator = list(own.branches(step)), torch.Generator().manual_seed(number)
                require(branches == list(own.branches(step)), "`branches` must give equal ones when it is asked again")
                if branches != [POSITIVE]:
                    x, *predictions = [_draw(generator)[name].to(device) for _ in range(len(branches) + 1)]
                    out = own.combine(predictions, x, step)
                    require((out.shape, out.dtype) == (x.shape, x.dtype), "`combine` must return the like of `x`")
                    results += [out] if name == VIDEO else []
            return results

        alone = combined([VIDEO])
        with doing("beside a stream of another shape (keep any state by `step.stream`)"):
            require(all(map(torch.equal, alone, combined([*_SHAPES]))), "the video's velocity changed")
        with doing("`combine` must not wait for the device, as `.item()` or an `if` on a tensor does"):
            combined([VIDEO], "meta")
        repeat(pipe, open_pipeline(checkpoint), settings)


def check_cache(
    cache: str | type[StepCache], options: Settings = None, *, checkpoint: Source = None, settings: Settings = None
) -> None:
    """Check that a step cache skips blocks, is exact while nothing changes, and keeps branches and ranks right."""
    with doing(f"the step cache {getattr(cache, '__name__', cache)}"):
        chosen: dict[str, Any] = {"cache": cache, "cache_options": options}
        if not isinstance(cache, str):
            chosen = {"cache": cache.configure(options or {}, (), open_pipeline(checkpoint).model.cache_signals)}
        pipe, ranks = open_pipeline(checkpoint, **chosen), Mock(wraps=ALONE, rank=0, size=2, first=True)
        made, names = pipe._engine.components.cache, pipe.model.cache_signals
        assert made

        def blocks_run(steady: bool, by_stream: bool) -> list[int]:
            """As a second expert may, one of two interleaved passes starts late."""
            passes, ran = {first: made.start(2 * _STEPS, ranks) for first in (0, 3)}, list[int]()

            def block(x: Any) -> Any:
                ran.append(step)
                return 1.5 * x

            for step, first in ((step, first) for step in range(2 * _STEPS) for first in passes if step >= first):
                tokens = _draw(torch.Generator().manual_seed(first if steady else 9 * step + first))
                x: Any = tokens if by_stream else tokens[VIDEO]
                exact, out = 1.5**3 * x, passes[first]([block] * 3, x, dict.fromkeys(names, tokens[VIDEO]), step)
                error = max(out.map(distance, exact).values()) if by_stream else distance(out, exact)
                advice = "Keep all state in what `start` returns, and run the blocks on its first call"
                require(not steady or error < 1e-4, f"at step {step} of an unchanging input it was wrong. {advice}")
            return ran

        steady = blocks_run(True, False)
        require(len(steady) < 3 * (4 * _STEPS - 3), "it skipped no block, though its input never changed")
        with doing("with tokens by stream, as a model with sound has them"):
            blocks_run(True, True)
        agrees = blocks_run(False, False) == steady or ranks.method_calls
        require(agrees, "it decides by its own tokens, so ranks would disagree. Pass `ranks` to `relative_change`")
        repeat(pipe, open_pipeline(checkpoint, **chosen), settings)

"""`vcore teacache fit`."""

import json
import math
from typing import Annotated

from vcore.commands import CONFIG_VERSION, Flags, denoise, flag, group, prepare, say, show
from vcore.errors import VcoreError, suggest
from vcore.files import atomic_write, check_writable, user_path


def fit(
    words: Flags.Words = None,
    prompts: Flags.Prompts = None,
    model: Flags.Model = None,
    name: Annotated[str, flag("-o", "--output", metavar="FILE", help="teacache.json by default.")] = "teacache.json",
    speed_up: Annotated[float, flag(help="What the threshold should reach; 1.5 by default.")] = 1.5,
    signal: Annotated[str | None, flag(help="One of the model's signals; by default the one that fits best.")] = None,
    first_steps: Annotated[int | None, flag(help="Steps that always run; a tenth by default.")] = None,
    image: Flags.Image = None,
    seed: Flags.Seed = None,
    height: Flags.Pixels = None,
    width: Flags.Pixels = None,
    num_frames: Flags.NumFrames = None,
    steps: Flags.Steps = None,
    guidance_scale: Flags.GuidanceScale = None,
    flow_shift: Flags.FlowShift = None,
    preset: Flags.Preset = None,
    device: Flags.Device = None,
    dtype: Flags.Dtype = None,
    assignments: Flags.Assignments = None,
    config: Flags.Config = None,
    overwrite: Flags.Overwrite = False,
) -> None:
    """Fit TeaCache to a checkpoint. Give a few prompts, and the size and steps that you will use."""
    given, output = dict(locals()), user_path(name)
    if not 1 < speed_up < math.inf or (first_steps is not None and first_steps < 1):
        raise VcoreError("--speed-up must be above 1, and --first-steps at least 1")
    check_writable(output, overwrite)

    from vcore_cache import fit as fitting

    tracing = fitting.Tracing()
    (pipe, requests), traces = prepare(given, cache=tracing, teacache=False), tracing.traces
    signals, least = pipe.model.cache_signals, min(request.num_inference_steps for request in requests)
    if not signals or signal not in (None, *signals):
        raise VcoreError(f"this model has no such signal for TeaCache. {suggest(signal or '', signals)}")
    first_steps = first_steps or math.ceil(least / 10)
    if speed_up > (most := max(least / (first_steps + 1), 1)):
        raise VcoreError(f"the first {first_steps} of {least} steps and the last always run, so {most:.3g} is the most")

    for number, request in enumerate(requests, 1):
        say(f"prompt {number} of {len(requests)}")
        denoise(pipe, request)
        for finished in traces:
            finished.last = None
    fits = [fitting.fit_signal(traces, name, first_steps) for name in ([signal] if signal else signals)]
    options, error = min(fits, key=lambda fit: fit[1])
    options = fitting.with_threshold(traces, options, speed_up)
    with atomic_write(output, overwrite) as partial:
        partial.write_text(json.dumps({"version": CONFIG_VERSION, "teacache": options.model_dump()}, indent=2))
    show(
        f"{options.signal} fits with an RMS error of {error:.3g}. At the threshold {options.threshold:g}, the blocks "
        f"run {fitting.speed_up(traces, options):.2f} times less often.\nUse it with: vcore run --config {output}"
    )


teacache = group("TeaCache skips the steps that change little.", fit)

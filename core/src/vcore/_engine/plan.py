"""One request, checked and frozen, with all that follows from it."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vcore._engine.joining import Join, KeepSound
from vcore._engine.metadata import describe_file, describe_inputs, describe_options
from vcore._engine.placement import Placement
from vcore._engine.registry import name_of
from vcore._engine.resolve import Components
from vcore.lora import Lora, describe_lora
from vcore.lora._alpha import peft_settings
from vcore.lora._files import locate
from vcore.parallel.dims import ParallelDims
from vcore.request import Request
from vcore.stage import FRAMES, LATENTS, SOUND, Format, Stage, unwrapped

# Where a video was computed does not make it a different video.
_INCIDENTAL = ("device", "kernels", "attention_kernel", "model", "revision")


@dataclass(frozen=True)
class RequestPlan:
    """`settings` go into the video's metadata, and with `memory` are what `--dry-run` prints."""

    request: Request
    stages: Sequence[Stage]
    placement: Placement
    ranks: ParallelDims
    settings: Mapping[str, Any]
    memory: Mapping[str, Any]


def stages_for(request: Request, components: Components, decodes: bool = True) -> list[Stage]:
    """Those that apply. A source clip's frames and sound come in once the model's own are finished."""
    stages = [stage for stage in components.stages if stage.applies(request)]
    if not decodes:
        return stages[: 1 + max(at for at, stage in enumerate(stages) if LATENTS in stage.provides)]
    if not (clip := request.extend or request.video) and not request.then:
        return stages
    own = {stage.name for stage in components.model.stages()}
    decoded = next(at for at, stage in enumerate(stages) if FRAMES in stage.provides)
    making = (at for at, stage in enumerate(stages) if stage.name in own and {FRAMES, SOUND} & {*stage.provides})
    end = 1 + max([decoded, *making])
    has_sound, joining = any(SOUND in stage.provides for stage in stages[:end]), list[Stage]()
    if (clip and clip.sound) or (has_sound and request.extend):
        joining.append(KeepSound(has_sound, describe_output(request, stages[:end])["num_frames"]))
    return [*stages[:end], *joining, *([Join()] if request.extend or request.then else []), *stages[end:]]


def output_names(stages: Sequence[Stage]) -> list[str]:
    return list(dict.fromkeys(key.name for stage in stages for key in stage.provides if key.output))


def describe_output(request: Request, stages: Sequence[Stage]) -> dict[str, Any]:
    """The frames' format. If stages change it, the one that was asked of the model stands under "generated"."""
    asked = format = Format(request.num_frames, request.height, request.width, request.fps)
    for stage in unwrapped(stages):
        format = stage.output(format, request)
    return dataclasses.asdict(format) | ({} if format == asked else {"generated": dataclasses.asdict(asked)})


def describe_request(request: Request, components: Components) -> dict[str, Any]:
    chosen = {"sampler", "sampler_options", "guidance", "guidance_options"}
    settings = request.model_dump(mode="json", exclude_none=True, exclude=chosen)
    for kind in ("sampler", "guidance") if components.samples else ():
        if choice := getattr(request, kind):
            options = describe_options(components.per_request(kind, request).options)
            settings |= {kind: name_of(kind, choice), **({f"{kind}_options": options} if options else {})}
    return settings | describe_inputs(request) | describe_output(request, stages_for(request, components))


def describe_decoder(components: Components) -> dict[str, Any]:
    return {"decoder": describe_file(file)} if (file := components.options.decoder) else {}


def describe(request: Request, components: Components, loras: Sequence[Lora], fused: bool) -> dict[str, Any]:
    """Everything that decides the video, as JSON values under the names that load and request it."""
    model, cache, runtime = components.model, components.cache, components.runtime
    transforms = {name: describe_options(transform.options) for name, transform in components.transforms.items()}
    quantiser, quantiser_options = transforms.popitem() if components.options.quantiser else (None, None)
    optional = {
        "lora": list(map(describe_lora, loras)),
        "cache": cache and name_of("step cache", cache),
        "cache_options": cache and describe_options(cache.options),
        "quantize": quantiser,
        "quantize_options": quantiser_options,
        "transforms": transforms,
        **describe_decoder(components),
    }
    return {
        **model.checkpoint.describe(),
        **{folder: describe_file(file) for folder, file in model.checkpoint.single_files.items()},
        "family": components.family,
        "preset": components.defaults.preset.name,
        "model_options": describe_options(model.options),
        **describe_request(request, components),
        "device": str(runtime.device),
        "dtype": str(runtime.dtype).removeprefix("torch."),
        "kernels": "triton" if fused else "torch",
        "attention": components.attention,
        "attention_options": describe_options(components.backend.options),
        "attention_kernel": components.backend.kernel(components.case(request)),
        **{name: value for name, value in optional.items() if value},
        "stages": {name: describe_options(stage.options) for name, stage in components.added.items()},
    }


def weights_digest(components: Components, loras: Sequence[Lora]) -> str:
    scales = [peft_settings(locate(lora.file))[0] for lora in loras]
    return json.dumps([components.model.checkpoint.fingerprint(), scales], sort_keys=True)


def digest(settings: Mapping[str, Any], weights: str, ignoring: Collection[str]) -> str:
    """Files count by their contents, and not by their names."""
    plain = json.loads(json.dumps(settings), object_hook=lambda value: value.get("sha256", value))
    plain["attention_options"].pop("kernel", None)
    kept = {name: plain[name] for name in plain.keys() - {*_INCIDENTAL, *ignoring}}
    return hashlib.sha256(json.dumps([weights, kept, list(plain["stages"])], sort_keys=True).encode()).hexdigest()

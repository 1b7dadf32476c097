"""Fills a request in: from LoRAs and vcore.json, a named preset, the checkpoint's files and a fitting preset."""

import logging
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from PIL import Image

from vcore._engine.metadata import describe_file
from vcore._engine.registry import name_of, registry
from vcore._engine.sources import with_aspect, with_clips
from vcore._engine.stored import FILE
from vcore.errors import VcoreError, suggest
from vcore.model import Model, Preset
from vcore.request import Request, listed, without_final_zero

log = logging.getLogger("vcore")

Settings = Mapping[str, Any]
_USUAL_STRENGTH = 0.8  # As in diffusers.


def _implied(layers: Sequence[Settings], model: Model) -> Iterator[Settings]:
    """The layers with what follows from them: a sampler's own defaults, and a number of steps from a list of them."""
    chosen: dict[str, Any] = {}
    for layer in layers:
        for kind in ("sampler", "guidance"):
            if (choice := layer.get(kind)) not in (None, chosen.get(kind)):
                chosen[kind] = choice
                own = {"timesteps": None, **model.sampler_settings(name_of(kind, choice))} if kind == "sampler" else {}
                yield from _counted({kind: choice, f"{kind}_options": None, **own})
        yield from _counted({name: value for name, value in layer.items() if name not in chosen})


def _counted(layer: Settings) -> Iterator[Settings]:
    """`timesteps` and `sigmas` each take the other's place, as do `seconds` and `num_frames`."""
    if layer.get("num_frames") is not None:
        if layer.get("seconds") is not None:
            raise VcoreError("give seconds or num_frames, not both")
        yield {"seconds": None}
    for name, other, parse in (("timesteps", "sigmas", listed), ("sigmas", "timesteps", without_final_zero)):
        if (levels := parse(layer.get(name))) and isinstance(levels, list | tuple):
            yield {other: None, "num_inference_steps": len(levels)}
    yield layer


class Defaults:
    def __init__(
        self,
        model: Model,
        request_type: type[Request],
        stored: Sequence[Settings],
        preset: str | None,
        samplers: Sequence[str | None],
        seeds: random.Random,
    ) -> None:
        """`stored` is what the weights were trained for. `samplers` are those that the user named when loading."""
        self._model, self.request_type, self._seeds = model, request_type, seeds
        self._trained = {name: value for layer in stored for name, value in layer.items()}
        file = model.checkpoint.folder / FILE
        known = request_type.model_fields.keys() - {"prompt", "lora", *request_type.inputs()}
        if unknown := sorted(self._trained.keys() - known):
            raise VcoreError(f"{file}: unknown setting {unknown[0]!r}. {suggest(unknown[0], known)}")
        self.preset, self._named = self.choose_preset(model, preset)
        self._guessed, files = not self._named, model.checkpoint_settings()
        published = [files, self.preset.settings] if self._named else [self.preset.settings, files]
        if samplers[-1]:
            registry().load("sampler", samplers[-1])  # A misspelt one is refused before the weights load.
        # A sampler's defaults rank with whoever names it. If nobody names the model's own, it lies below them all.
        chosen, own = [*stored, *({"sampler": name} for name in samplers if name)], model.default_sampler()
        is_named = any(layer.get("sampler") == own for layer in chosen)
        self._layers = [*published, *([] if is_named else [{"sampler": own}]), *chosen]
        if self._trained:  # Or a bad value would be blamed on the first request.
            self._parse({"prompt": "", "seed": 0}, f"the checkpoint's defaults ({file})")

    @staticmethod
    def choose_preset(model: Model, name: str | None) -> tuple[Preset, bool]:
        """The preset, and whether the user or the hub id named it."""
        presets, hub_id = {preset.name: preset for preset in model.presets()}, model.checkpoint.hub_id or ""
        name = name or next((x.name for x in presets.values() if hub_id.lower() in map(str.lower, x.hub_ids)), None)
        if name is None:
            return next(iter(presets.values())), False
        if name not in presets:
            raise VcoreError(f"no preset named {name!r} fits this checkpoint. {suggest(name, presets)}")
        return presets[name], True

    def _mention_guess(self, given: Mapping[str, Any]) -> None:
        """Say once that the base preset was taken, if another would have made a different video."""
        settled = {name for layer in _implied([*self._layers[1:], given], self._model) for name in layer}
        others = [
            preset.name
            for preset in self._model.presets()
            if not preset.only_by_name
            and any(value != self.preset.settings.get(n) for n, value in preset.settings.items() if n not in settled)
        ]
        if self._guessed and others:
            self._guessed = False
            log.warning(f"using the preset {self.preset.name}; {', '.join(others)} would also fit (--preset)")

    def _mention_outranked(self, given: Mapping[str, Any]) -> None:
        """Say once where a preset that the user or the hub id named yields to what the weights were trained for."""
        trained = {name: value for name, value in self._trained.items() if name not in given}
        lost = [f"{n} {trained[n]!r:.40}" for n, x in self.preset.settings.items() if trained.get(n) not in (None, x)]
        if self._named and lost:
            self._named = False
            log.warning(f"the weights were trained for {', '.join(lost)}, which outranks the preset {self.preset.name}")

    def _parse(self, given: Settings, owner: str = "request") -> Request:
        values = self._model.merge_settings(list(_implied([*self._layers, given], self._model)))
        request = self.request_type.parse({name: value for name, value in values.items() if value is not None}, owner)
        if request.seconds is None:
            return request
        frames = self._model.size_rule.nearest_frames(request.seconds * request.fps)
        return request.model_copy(update={"num_frames": frames, "seconds": None})

    def typical(self, **given: Any) -> Request:
        """The default request, for planning before there is a real one."""
        return self._parse({"prompt": "", "seed": 0, **given})

    def resolve(self, given: Settings) -> Request:
        given, model = _with_shots({name: value for name, value in given.items() if value is not None}), self._model
        clips = {name: given[name] for name in self.request_type.inputs("fitted") if name in given}
        implied: dict[str, Any] = {} if "seed" in self._trained else {"seed": self._seeds.randrange(2**31)}
        implied |= {"strength": _USUAL_STRENGTH} if "video" in clips and not model.follows_video else {}
        request = self._parse(implied | {name: value for name, value in given.items() if name not in clips})
        self._mention_guess(given)
        self._mention_outranked(given)
        if clips:
            request = with_clips(request, clips, given, model.size_rule)
        elif request.image and not model.crops_image:
            request = with_aspect(request, request.image.width / request.image.height, given, model.size_rule)
        files = {name: (getattr(request, name), _files(given.get(name))) for name in request.inputs()}
        # A clip supplies the first frame: its last, to go on from it, or its first, to make it anew.
        clip = request.extend or (request.video if model.takes_image == "always" else None)
        if clip and not request.image and model.takes_image != "never":
            files["image"] = (image := Image.fromarray(clip.frames[-1 if request.extend else 0])), False
            request = request.model_copy(update={"image": image})
        request._files = files
        return request


def _with_shots(given: Settings) -> Settings:
    """A list of prompts is a first prompt and `then`."""
    if not isinstance(prompts := given.get("prompt"), list | tuple) or not prompts:
        return given
    if "then" in given:
        raise VcoreError("give a list of prompts or `then`, not both")
    return {**given, "prompt": prompts[0], "then": prompts[1:] or None}


def _files(source: Any) -> Any:
    """The name and digest of each file that an input was read from, or None if it came from Python."""
    if isinstance(source, list | tuple):
        return files if all(files := [_files(item) for item in source]) else None
    return describe_file(source) if isinstance(source, str | os.PathLike) else None

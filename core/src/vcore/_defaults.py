"""Where unstated settings come from: LoRAs and vcore.json, a named preset, the checkpoint's files, a fitting preset."""

import logging
import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError, listing, suggest
from vcore.lora import Lora, trained_for
from vcore.lora._files import locate, trained_attention
from vcore.media.image import read_image
from vcore.model import Model, Preset
from vcore.request import Request

log = logging.getLogger("vcore")

FILE = "vcore.json"
VERSION = 1


@dataclass(frozen=True)
class Stored:
    """What a checkpoint's vcore.json, and the LoRAs over it, say that they were trained for."""

    settings: dict[str, Any] = field(default_factory=dict)
    model_options: dict[str, Any] = field(default_factory=dict)
    attention: str | None = None
    attention_options: dict[str, Any] = field(default_factory=dict)
    teacache: dict[str, Any] = field(default_factory=dict)
    layers: tuple[dict[str, Any], ...] = ()


def _parse(values: dict[str, Any], owner: str) -> Stored:
    version = values.pop("version", None)
    if version != VERSION:
        newer = isinstance(version, int) and version > VERSION
        why = f"is of version {version}, which needs a newer vcore" if newer else f'needs "version": {VERSION}'
        raise VcoreError(f"{owner} {why}")
    model_options = {"sampler": values.pop("sampler")} if "sampler" in values else {}
    attention, options = values.pop("attention", None), values.pop("attention_options", {})
    if not isinstance(attention, str | None) or not isinstance(options, dict) or (options and not attention):
        raise VcoreError(f"{owner}: attention must be a backend's name, and attention_options an object beside it")
    if not isinstance(teacache := values.pop("teacache", {}), dict):
        raise VcoreError(f"{owner}: teacache must be an object of its options")
    return Stored(values, model_options, attention, options, teacache, ({**values, **model_options},))


def read_stored(checkpoint: Checkpoint, loras: Sequence[Lora] = ()) -> Stored:
    own = _parse(checkpoint.config(FILE), str(checkpoint.folder / FILE)) if checkpoint.has(FILE) else Stored()
    for name, value in own.attention_options.items():
        if isinstance(value, str) and os.path.isfile(checkpoint.folder / value):  # noqa: PTH113 (never raises)
            own.attention_options[name] = str(checkpoint.folder / value)
    records = [(lora, found) for lora in loras if lora.strength and (found := trained_for(lora))]
    latest = {name: value for _, found in records for name, value in found.items()}
    if differing := sorted({name for _, found in records for name, value in found.items() if value != latest[name]}):
        log.warning(f"the LoRAs were trained for different {listing(differing)}, and the last one's are the defaults")
    if gates := next(filter(None, (trained_attention(locate(lora.file)) for lora in loras if lora.strength)), None):
        own = own if own.attention == gates else replace(own, attention=gates, attention_options={})
    for lora, found in records:
        new = _parse(dict(found), f"the record in {lora.file}")
        own = Stored(
            own.settings | new.settings,
            own.model_options | new.model_options,
            new.attention or own.attention,
            new.attention_options if new.attention else own.attention_options,
            own.teacache,
            own.layers + new.layers,
        )
    return own


class Defaults:
    def __init__(self, model: Model, stored: Stored, preset: str | None, secret: int) -> None:
        """Ranks that share a `secret` draw the same random seeds."""
        self._model, self._seeds, self._stored = model, random.Random(secret), stored
        known = model.request_type.model_fields.keys() - {"prompt", "image", "latents"}
        if unknown := sorted(stored.settings.keys() - known):
            file = model.checkpoint.folder / FILE
            raise VcoreError(f"{file}: unknown setting {unknown[0]!r}. {suggest(unknown[0], known)}")
        self.preset, self._named = self._choose(preset)
        self._guessed, self._files = not self._named, model.checkpoint_settings()
        published = [self._files, self.preset.settings] if self._named else [self.preset.settings, self._files]
        trained = [{name: value for name, value in layer.items() if name != "sampler"} for layer in stored.layers]
        self._layers = [*published, model.sampler_settings(model.default_sampler() or ""), *trained]
        if stored.settings:  # Or a bad value would be blamed on the first request.
            self._typical({}, f"the checkpoint's defaults ({model.checkpoint.folder / FILE})")

    def _choose(self, name: str | None) -> tuple[Preset, bool]:
        """The preset, and whether the user or the hub id named it."""
        presets, hub_id = {preset.name: preset for preset in self._model.presets()}, self._model.checkpoint.hub_id or ""
        name = name or next((x.name for x in presets.values() if hub_id.lower() in map(str.lower, x.hub_ids)), None)
        if name is None:
            return next(iter(presets.values())), False
        if name not in presets:
            raise VcoreError(f"no preset named {name!r} fits this checkpoint. {suggest(name, presets)}")
        return presets[name], True

    def _mention_guess(self, given: Mapping[str, Any]) -> None:
        """Say once that the base preset was taken, if another would have made a different video."""
        settled = {name for layer in (*self._layers[1:], given) for name in layer}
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
        trained = {name: value for name, value in self._stored.settings.items() if name not in given}
        lost = [f"{n} {trained[n]!r:.40}" for n, x in self.preset.settings.items() if trained.get(n) not in (None, x)]
        if self._named and lost:
            self._named = False
            log.warning(f"the weights were trained for {', '.join(lost)}, which outranks the preset {self.preset.name}")

    def _typical(self, given: Mapping[str, Any], owner: str) -> Request:
        values = self._model.merge_settings([*self._layers, {"prompt": "", "seed": 0, **given}])
        return self._model.request_type.parse(values, owner)

    def typical(self, **given: Any) -> Request:
        """The default request, for planning before there is a real one."""
        return self._typical(given, "request")

    def resolve(self, given: Mapping[str, Any]) -> Request:
        given = {name: value for name, value in given.items() if value is not None}
        if "image" in given:
            given["image"] = read_image(given["image"])
        values = self._model.merge_settings([{"seed": self._seeds.randrange(2**31)}, *self._layers, given])
        request = self._model.request_type.parse(values, "request")
        self._mention_guess(given)
        self._mention_outranked(given)
        if request.image and (free := {"height", "width"} - given.keys()):
            aspect = request.image.width / request.image.height
            area = request.width**2 / aspect if "width" in given else request.height * request.width
            area = request.height**2 * aspect if "height" in given else area
            size = dict(zip(("height", "width"), self._model.size_rule.fit(round(area), aspect), strict=True))
            request = request.model_copy(update={side: size[side] for side in free})
        return request

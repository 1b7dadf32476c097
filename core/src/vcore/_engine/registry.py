"""Finds installed plugins, and keeps one plugin's failure from the others."""

import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import pluggy

from vcore.errors import VcoreError, suggest
from vcore.plugins import API_VERSION, Component, Hooks

KINDS = {
    "model": "vcore_models",
    "attention backend": "vcore_attention_backends",
    "stage": "vcore_stages",
    "sampler": "vcore_samplers",
    "guidance": "vcore_guidance",
    "step cache": "vcore_step_caches",
    "transform": "vcore_transforms",
    "weight format": "vcore_weight_formats",
    "layout": "vcore_layouts",
    "validator": "vcore_validators",
    "training method": "vcore_training_methods",
    "checkpoint": "vcore_checkpoints",
    "command": "vcore_commands",
}


@dataclass
class Plugin:
    name: str
    distribution: str
    version: str
    components: dict[str, list[Component]] = field(default_factory=dict)
    error: str | None = None


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, VcoreError) else f"{type(error).__name__}: {error}"


@functools.cache
def hints() -> dict[str, Any]:
    """The default checkpoint, and which first-party package supplies what."""
    return json.loads(Path(__file__).with_name("hints.json").read_text(encoding="utf-8"))


def _components(module: object) -> dict[str, list[Component]]:
    if (wanted := getattr(module, "VCORE_API", None)) != API_VERSION:
        raise VcoreError(f"it sets VCORE_API = {wanted}, and this vcore has plugin API {API_VERSION}")
    # With a manager to itself, a hook that raises spoils only its own plugin.
    manager = pluggy.PluginManager("vcore")
    manager.add_hookspecs(Hooks)
    manager.register(module)
    manager.check_pending()
    found = {}
    for kind, hook in KINDS.items():
        components = [component for result in getattr(manager.hook, hook)() for component in result]
        if not all(isinstance(component, Component) for component in components):
            raise VcoreError(f"{hook} must return vcore.plugins.Component objects")
        if components:
            found[kind] = components
    return found


def _load(entry: metadata.EntryPoint) -> Plugin:
    plugin = Plugin(entry.name, *((entry.dist.name, entry.dist.version) if entry.dist else (entry.name, "")))
    try:
        plugin.components = _components(entry.load())
    except (Exception, SystemExit) as error:
        plugin.error = describe(error)
    return plugin


class Registry:
    def __init__(self, entries: Iterable[metadata.EntryPoint]) -> None:
        self.plugins = sorted(map(_load, entries), key=lambda plugin: plugin.name)

    def claims(self, kind: str) -> dict[str, list[tuple[Plugin, Component]]]:
        """Who registered each name of one kind."""
        found: dict[str, list[tuple[Plugin, Component]]] = {}
        for plugin in self.plugins:
            for component in plugin.components.get(kind, ()):
                found.setdefault(component.name, []).append((plugin, component))
        return found

    def clash(self, kind: str, name: str) -> str | None:
        if len(claims := self.claims(kind).get(name, ())) < 2:
            return None
        owners = " and ".join(plugin.distribution for plugin, _ in claims)
        return f"{owners} both register the {kind} {name!r}; uninstall one"

    def load(self, kind: str, name: str) -> Any:
        """Import what was registered under a name."""
        claims = self.claims(kind)
        if name not in claims:
            advice = self.advice(kind, name)
            near = "" if name in hints()[kind] else suggest(name, claims)
            raise VcoreError(" ".join(filter(None, [f"no {kind} named {name!r} is installed.", near, advice])))
        if clash := self.clash(kind, name):
            raise VcoreError(clash)
        [(plugin, component)] = claims[name]
        module, _, attribute = component.target.partition(":")
        try:
            return getattr(import_module(module), attribute)
        except (Exception, SystemExit) as error:
            message = f"the {kind} {name!r} of {plugin.distribution} failed to load: {describe(error)}"
            raise VcoreError(message) from error

    def advice(self, kind: str, name: str) -> str:
        """What to install for a missing name, and which broken plugins might have supplied it."""
        advice = [f"The plugin {p.distribution} failed to load: {p.error}." for p in self.plugins if p.error]
        package = hints()[kind].get(name)
        if package and all(plugin.distribution != package for plugin in self.plugins):
            folders = hints()["packages"][package]
            advice.insert(0, f"Install {package}: in a vcore checkout, run `pip install {folders}`.")
        return " ".join(advice)


@functools.cache
def registry() -> Registry:
    return Registry(metadata.entry_points(group="vcore"))


def make(kind: str, choice: Any, options: Mapping[str, Any] | None) -> Any:
    """A component from its name and options. An object stands for itself."""
    if isinstance(choice, str):
        component = registry().load(kind, choice)
        return component(component.options_type.parse(options, f"the {kind} {choice}"))
    if options:
        raise VcoreError(f"options go with the name of the {kind}; an object that is passed has its own")
    return choice


def name_of(kind: str, choice: Any) -> str:
    """An object goes by its class's registered name, if it has one."""
    if isinstance(choice, str):
        return choice
    target = f"{type(choice).__module__}:{type(choice).__qualname__}"
    names = (name for name, claims in registry().claims(kind).items() if claims[0][1].target == target)
    return next(names, type(choice).__name__)

"""What a plugin imports to register itself. Nothing here needs torch.

A plugin is a module named in the entry-point group `vcore`. It sets `VCORE_API` and implements any of the hooks:

    VCORE_API = 1

    @hookimpl
    def vcore_attention_backends():
        return [Component("mine", "my_package.backend:MyBackend", "What it does")]
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pluggy

__all__ = ["API_VERSION", "Component", "NamedCheckpoint", "hookimpl"]

API_VERSION = 1

hookimpl = pluggy.HookimplMarker("vcore")
_hookspec = pluggy.HookspecMarker("vcore")


@dataclass(frozen=True)
class Component:
    """A name, and the `module:attribute` that is imported when someone selects it."""

    name: str
    target: str
    summary: str = ""


@dataclass(frozen=True)
class NamedCheckpoint:
    """A folder or hub id behind a short name. The CLI shows `notice` to whoever runs it."""

    location: str | Path
    notice: str = ""


class Hooks:
    """Each hook returns components whose targets are of the kind that it names."""

    @_hookspec
    def vcore_models(self) -> Iterable[Component] | None:
        """Subclasses of `vcore.model.Model`."""

    @_hookspec
    def vcore_attention_backends(self) -> Iterable[Component] | None:
        """Subclasses of `vcore.attention.AttentionBackend`."""

    @_hookspec
    def vcore_stages(self) -> Iterable[Component] | None:
        """Subclasses of `vcore.stage.Stage`, which users add to a pipeline by name."""

    @_hookspec
    def vcore_samplers(self) -> Iterable[Component] | None:
        """Subclasses of `vcore.sampling.Sampler`."""

    @_hookspec
    def vcore_guidance(self) -> Iterable[Component] | None:
        """Subclasses of `vcore.sampling.Guidance`."""

    @_hookspec
    def vcore_step_caches(self) -> Iterable[Component] | None:
        """Subclasses of `vcore.sampling.StepCache`."""

    @_hookspec
    def vcore_transforms(self) -> Iterable[Component] | None:
        """Subclasses of `vcore.transform.Transform`, such as quantisers."""

    @_hookspec
    def vcore_weight_formats(self) -> Iterable[Component] | None:
        """Functions from a part's files to its `vcore.tensorfile.StoredTensor`s by name, or None for other formats."""

    @_hookspec
    def vcore_layouts(self) -> Iterable[Component] | None:
        """Functions from a `Checkpoint` that is a DiT's `file` or has no index, to its `Layout` or None."""

    @_hookspec
    def vcore_validators(self) -> Iterable[Component] | None:
        """Subclasses of `vcore.validator.Validator`. They run unless switched off."""

    @_hookspec
    def vcore_training_methods(self) -> Iterable[Component] | None:
        """Subclasses of `vcore.training.TrainingMethod`."""

    @_hookspec
    def vcore_checkpoints(self) -> Iterable[Component] | None:
        """Instances of `NamedCheckpoint`."""

    @_hookspec
    def vcore_commands(self) -> Iterable[Component] | None:
        """Functions annotated for Typer, or `typer.Typer` groups."""

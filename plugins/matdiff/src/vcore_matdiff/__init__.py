"""MatDiff for vcore. This module only registers its components; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_models() -> list[Component]:
    summary = "Materials for a mesh; `vcore matdiff init` makes one of Stable Diffusion 3"
    return [Component("matdiff", "vcore_matdiff.model:MatDiff", summary)]


@hookimpl
def vcore_training_methods() -> list[Component]:
    return [Component("matvae", "vcore_matdiff.method:MatVAETraining", "Trains MatDiff's VAE on rendered materials")]


@hookimpl
def vcore_commands() -> list[Component]:
    return [Component("matdiff", "vcore_matdiff.command:matdiff", "Start a model of materials from Stable Diffusion 3")]

"""Distillation methods. This module only registers them; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_training_methods() -> list[Component]:
    return [Component("dmd2", "vcore_distill.dmd2:DMD2", "Distribution matching distillation into a few steps")]

"""Data preparation, the trainer and fine-tuning. This module only registers them; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_commands() -> list[Component]:
    return [
        Component("prepare", "vcore_train.prepare.command:prepare", "Turn clips and captions into a training set"),
        Component("train", "vcore_train.command:train", "Fine-tune or distil a model"),
    ]


@hookimpl
def vcore_training_methods() -> list[Component]:
    return [Component("finetune", "vcore_train.finetune:Finetune", "Flow matching on clips, in full or with a LoRA")]

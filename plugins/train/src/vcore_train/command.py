"""The arguments of `vcore train`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vcore import parallel
from vcore.commands import Flags, flag, on_ranks, show

if TYPE_CHECKING:
    from vcore.parallel.groups import Group


def train(
    config: Annotated[
        str | None, typer.Argument(metavar="[CONFIG]", help="YAML, JSON or TOML.", show_default=False)
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="NAME=VALUE", help="Such as optimizer.lr=1e-4.", show_default=False)
    ] = None,
    data: Annotated[list[str] | None, flag("--data", metavar="FOLDER", help="Clips, or a prepared set.")] = None,
    model: Flags.Model = None,
    output: Annotated[str | None, flag("-o", "--output", metavar="FOLDER", help="Where the run goes.")] = None,
    lora: Annotated[bool, flag("--lora", help="Train a LoRA, and leave the model's weights as they are.")] = False,
    trigger: Annotated[str | None, flag(metavar="WORD", help="Put this before each caption that lacks it.")] = None,
    max_memory: Flags.MaxMemory = None,
    device: Annotated[str | None, flag("--device", help="cpu, cuda or cuda:N.")] = None,
    num_gpus: Flags.NumGpus = None,
    sp_size: Flags.SpSize = None,
    tp_size: Flags.TpSize = None,
    overwrite: Annotated[bool, flag("--overwrite", help="Replace an earlier run in the output folder.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", help="Check the config, model and data, and load nothing.")] = False,
) -> None:
    """Fine-tune or distil a model. A config needs model, method, data, output and steps.

    Without one, `--data CLIPS -m MODEL -o OUTPUT --lora` picks settings that fit the device.
    The result is OUTPUT/export, and OUTPUT/report.html shows how it went. Add resume=latest to go on.
    """
    from vcore_train import quick

    words = [*([] if config is None else [config]), *(overrides or ())]
    file = Path(words.pop(0)) if config is not None and ("=" not in config or os.path.lexists(config)) else None
    flags = {
        "data": data or None,
        "model": model,
        "output": output,
        "lora": lora or None,
        "trigger": trigger,
        "max_memory": max_memory,
        "device": device,
        "num_gpus": num_gpus,
        "sp_size": sp_size,
        "tp_size": tp_size,
        "overwrite": overwrite or None,
    }
    given = {name: str(value) if type(value) is int else value for name, value in flags.items() if value is not None}
    resolved, picks = quick.load(file, words, given)
    alone = parallel.world_size() == 1
    ranks = resolved.num_gpus or ((resolved.sp_size or 1) * (resolved.tp_size or 1) if alone else None)

    def work(world: "Group") -> None:
        from vcore_train.job import Job
        from vcore_train.trainer import run

        picked = world.by_first(lambda: quick.fitted(resolved, ranks or world.size)) if picks else resolved
        if dry_run and (summary := quick.unprepared(picked)):
            return show(summary)
        job = Job(quick.prepared(picked, world), world, ranks)
        return show(job.summary() if dry_run else str(run(job)))

    on_ranks(work, None if dry_run else ranks, resolved.device)

"""The arguments of `vcore train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vcore import parallel
from vcore.commands import Flags, flag, on_ranks, show

if TYPE_CHECKING:
    from vcore.parallel.groups import Group


def train(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="YAML, JSON or TOML.", show_default=False)],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="NAME=VALUE", help="Such as optimizer.lr=1e-4.", show_default=False)
    ] = None,
    device: Annotated[str | None, flag("--device", help="cpu, cuda or cuda:N.")] = None,
    num_gpus: Flags.NumGpus = None,
    sp_size: Flags.SpSize = None,
    tp_size: Flags.TpSize = None,
    overwrite: Annotated[bool, flag("--overwrite", help="Replace an earlier run in the output folder.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", help="Check the config, model and data, and load nothing.")] = False,
) -> None:
    """Fine-tune or distil a model. A config needs model, method, data, output and steps.

    The result is OUTPUT/export. Add resume=latest to go on from the last checkpoint.
    """
    from vcore_train.config_file import load_config

    flags = {
        "device": device,
        "num_gpus": num_gpus,
        "sp_size": sp_size,
        "tp_size": tp_size,
        "overwrite": "true" if overwrite else None,
    }
    given = [f"{name}={value}" for name, value in flags.items() if value is not None]
    resolved = load_config(config, [*(overrides or ()), *given])
    ranks = resolved.num_gpus or (resolved.sp_size if parallel.world_size() == 1 else None)

    def work(world: "Group") -> None:
        from vcore_train.job import Job
        from vcore_train.trainer import run

        job = Job(resolved, world, ranks)
        show(job.summary() if dry_run else str(run(job)))

    on_ranks(work, None if dry_run else ranks, resolved.device, resolved.tp_size)

"""The arguments of `vcore train`."""

from pathlib import Path
from typing import Annotated

import typer

from vcore.commands import flag, show


def train(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="YAML, JSON or TOML.", show_default=False)],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="NAME=VALUE", help="Such as optimizer.lr=1e-4.", show_default=False)
    ] = None,
    device: Annotated[str | None, flag("--device", help="cpu, cuda or cuda:N.")] = None,
    overwrite: Annotated[bool, flag("--overwrite", help="Replace an earlier run in the output folder.")] = False,
    dry_run: Annotated[bool, flag("--dry-run", help="Check the config, model and data, and load nothing.")] = False,
) -> None:
    """Fine-tune or distil a model. A config needs model, method, data, output and steps.

    The result is OUTPUT/export. Add resume=latest to go on from the last checkpoint.
    """
    from vcore_train.config_file import load_config

    flags = [*([f"device={device}"] if device else []), *(["overwrite=true"] if overwrite else [])]
    resolved = load_config(config, [*(overrides or ()), *flags])

    from vcore_train.job import Job
    from vcore_train.trainer import run

    job = Job(resolved)
    show(job.summary() if dry_run else str(run(job)))

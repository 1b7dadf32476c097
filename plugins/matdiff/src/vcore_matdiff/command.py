"""`vcore matdiff init`."""

from pathlib import Path
from typing import Annotated

import typer

from vcore.commands import flag, group, show
from vcore.files import user_path


def init(
    base: Annotated[str, typer.Argument(help="Stable Diffusion 3 or 3.5: a folder or a hub id.", show_default=False)],
    output: Annotated[Path, flag("-o", "--output", metavar="FOLDER", help="Where the model goes.")],
    dual_branch: Annotated[
        bool, flag("--dual-branch", help="Keep the RGB VAE, and make two images of each view.")
    ] = False,
    rank: Annotated[int | None, flag(help="Of correspondence attention: 128 by default, or 0 for none.")] = None,
    dilation: Annotated[int | None, flag(help="How far around a match a token attends; 1 by default.")] = None,
    max_matches: Annotated[int | None, flag(help="The most tokens that it attends to; 32 by default.")] = None,
    max_sequence_length: Annotated[int | None, flag(help="T5's tokens; 256 by default.")] = None,
    weights: Annotated[
        list[Path] | None, flag(metavar="FILE", help="Safetensors with some of the DiT's or MatVAE's weights.")
    ] = None,
) -> None:
    """Make an untrained model of materials. Until it is trained, each view is an image of the base model's."""
    given = {name: value for name, value in locals().items() if value is not None}

    from vcore_matdiff.initial import write_initial
    from vcore_matdiff.spec import Additions

    additions = Additions.parse(
        {name: given[name] for name in given.keys() & Additions.model_fields}, "vcore matdiff init"
    )
    write_initial(base, user_path(output), additions, list(map(user_path, weights or ())))
    show(str(output))


matdiff = group("MatDiff makes PBR materials for a mesh.", init)

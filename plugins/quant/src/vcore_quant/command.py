"""`vcore quantize`."""

from typing import Annotated

from vcore.commands import Flags, counting, flag, show
from vcore.errors import VcoreError, suggest
from vcore.files import check_writable, user_path

FORMATS = ("fp8", "int8", "nvfp4")


def quantize(
    to: Annotated[str, flag(metavar="FORMAT", help="fp8, int8 or nvfp4.")],
    name: Annotated[str, flag("-o", "--output", metavar="FILE", help="A .safetensors file.")],
    model: Flags.Model = None,
    part: Annotated[str, flag(metavar="FOLDER", help="transformer by default; or the like, or text_encoder.")] = (
        "transformer"
    ),
    source: Annotated[str | None, flag("--from", metavar="FILE", help="Weights in place of the part's own.")] = None,
    device: Flags.Device = None,
    overwrite: Flags.Overwrite = False,
) -> None:
    """Write a DiT or a text encoder in low bits, in ComfyUI's layout."""
    if to not in FORMATS:
        raise VcoreError(f"there is no format {to!r} to write. {suggest(to, FORMATS)}")
    if (output := user_path(name)).suffix != ".safetensors":
        raise VcoreError(f"the name of the output must end in .safetensors, unlike {name}")
    check_writable(output, overwrite)

    from vcore import Pipeline
    from vcore_quant.writing import find_part, write_part

    if source is not None and part not in ("transformer", "transformer_2"):
        raise VcoreError(f"--from replaces transformer or transformer_2, not {part}")
    pipe = Pipeline(model, device=device, **({} if source is None else {part: source}))
    weights = find_part(pipe, part)
    with counting("quantise", len(weights.named_blocks())) as report:
        write_part(pipe, weights, to, output, overwrite, report)
    show(str(output))

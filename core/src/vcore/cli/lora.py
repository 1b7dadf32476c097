"""`vcore lora convert`."""

import logging
from typing import Annotated

import typer

from vcore.commands import Flags, flag, group, show
from vcore.errors import VcoreError, listing, suggest
from vcore.files import check_writable, user_path

log = logging.getLogger("vcore")


def convert(
    source: Annotated[str, typer.Argument(metavar="FILE[:STRENGTH][@EXPERT]", help="A LoRA of any dialect.")],
    name: Annotated[str, flag("-o", "--output", metavar="PATH", help="A .safetensors file, or a folder for peft.")],
    to: Annotated[str, flag(metavar="DIALECT", help="diffusers, peft, original, comfyui, kohya or musubi.")],
    model: Flags.Model = None,
    allow_unmatched: Annotated[
        bool, flag("--allow-unmatched", help="Drop what the model or the dialect has no place for.")
    ] = False,
    overwrite: Flags.Overwrite = False,
) -> None:
    """Write a LoRA in another dialect. Only the model's configuration is read, for its layers' names and shapes."""
    from dataclasses import replace

    from vcore.lora import _writing, parse_loras
    from vcore.lora._dialects import has_whole_tensors
    from vcore.lora._files import RECORD_VERSION, Record, locate, read_record, trained_attention
    from vcore.lora._matching import Unmatched, match
    from vcore.pipeline import Pipeline
    from vcore.transform import Change

    output, to = user_path(name), to.lower()
    if to not in _writing.DIALECTS:
        raise VcoreError(f"unknown dialect {to!r}. {suggest(to, _writing.DIALECTS)}")
    if (output.suffix.lower() == ".safetensors") == (to == "peft"):
        raise VcoreError(f"the output is a folder for peft and a .safetensors file for other dialects, not {output}")
    if to != "peft":
        check_writable(output, overwrite)
    [lora] = parse_loras(source)
    path = locate(lora.file)
    record = read_record(path)
    # Only a DiT that is built for the LoRA's backend has a place for that backend's weights.
    attention = trained_attention(path) if has_whole_tensors(path) else None
    targets = list(Pipeline(model, device="cpu", attention=attention)._engine.store.targets.values())
    try:
        found = match(replace(lora, allow_unmatched=allow_unmatched), targets)
    except Unmatched as error:
        raise VcoreError(f"{error}. Name the model that it is for with -m" if not model else str(error)) from None
    pairs = [(changes, target) for changes, target in zip(found.changes, targets, strict=True) if changes]
    if len({changes[0].up.data_ptr() for changes, _ in pairs}) > 1:
        raise VcoreError(f"{lora.file} holds a LoRA for each expert. Convert one at a time, as in {lora.file}@1")
    if other := next((type(change) for change in pairs[0][0] if type(change) is not Change), None):
        raise VcoreError(f"{path} is a {other.__name__}, and only LoRAs can be converted")
    if lora.strength != 1 and any(change.replaces for change in pairs[0][0]):
        raise VcoreError(f"{path} holds whole tensors, into which no strength can be folded. Convert it without one")
    tensors, lost = _writing.to_tensors(*pairs[0], _writing.DIALECTS[to])
    message = f"the dialect {to} cannot hold this LoRA's dense changes or whole tensors for {listing(lost)}"
    if lost and not allow_unmatched:
        raise VcoreError(f"{message}. To drop them, pass --allow-unmatched")
    if lost:
        log.warning(message)
    if found.lora.expert and len(targets) > 1:
        record = Record(version=RECORD_VERSION, expert=found.lora.expert, settings=record.settings if record else {})
    _writing.write_lora(output, tensors, to, record, overwrite)
    show(f"{len(tensors)} tensors | {output}")


lora = group("LoRA files.", convert)

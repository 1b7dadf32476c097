"""Opens the checkpoint that a pipeline's options describe, with the files that they name."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from vcore._engine.options import LoadOptions
from vcore._engine.registry import registry
from vcore.checkpoint import Checkpoint
from vcore.checkpoint._tree import Tree
from vcore.lora import Lora
from vcore.lora._experts import expert_by_name

log = logging.getLogger("vcore")

VAES = ("vae", "audio_vae")
PARTS = ("transformer", "transformer_2", "text_encoder", "text_encoder_2", "image_encoder", *VAES)
_HUB_ID = re.compile(r"[\w.-]+/[\w.@-]+(?<!\.safetensors)(?<!\.gguf)(/.+)?")


def found_loras(loras: Sequence[Lora], options: LoadOptions) -> tuple[Lora, ...]:
    loras = [dataclasses.replace(x, allow_unmatched=x.allow_unmatched or options.allow_unmatched) for x in loras]
    if options.models_dir is None:
        return tuple(loras)
    tree, names = Tree(options.models_dir), [str(lora.file) for lora in loras]
    files = [tree.find("lora", name, bool(_HUB_ID.fullmatch(name))) for name in names]
    return tuple(dataclasses.replace(lora, file=file) for lora, file in zip(loras, files, strict=True))


def found_files(options: LoadOptions) -> LoadOptions:
    """With a path for each name that the models folder has."""
    found: dict[str, object] = {"lora": found_loras(options.lora, options)}
    if options.models_dir is not None:
        tree, model = Tree(options.models_dir), options.model
        found |= {name: tree.find(name, str(x)) for name in (*PARTS, "decoder") if (x := getattr(options, name))}
        if isinstance(model, str) and model not in registry().claims("checkpoint"):
            found["model"] = tree.find("model", model, bool(_HUB_ID.fullmatch(model)))
    return options.model_copy(update=found)


def _check_experts(checkpoint: Checkpoint, loras: Sequence[Lora]) -> None:
    """Two experts' tensors are alike, so only their names can show a mistake."""
    first, second = (checkpoint.single_files.get(folder) for folder in PARTS[:2])
    experts = [file and expert_by_name(file) for file in (first, second)]
    two = second or (not checkpoint.file and checkpoint.has("transformer_2/config.json"))
    if experts == [2, 1]:
        log.warning(f"by their names, {first} and {second} are swapped: the high-noise expert comes first")
    elif two and experts[0] == 2:
        log.warning(f"by its name, {first} is the low-noise expert, which goes after --transformer-2")
    elif experts[1] == 1:
        log.warning(f"by its name, {second} is the high-noise expert, and --transformer-2 takes the low-noise one")
    elif checkpoint.file and experts[0] and not second:
        log.warning(f"by its name, {checkpoint.file.name} is one of two experts. Without --transformer-2 it runs alone")
        for lora in loras:
            if not lora.expert and expert_by_name(Path(lora.file)) not in (None, experts[0]):
                log.warning(f"by its name, the LoRA {lora.file} is for the other expert. It is applied to this one")


def open_checkpoint(options: LoadOptions) -> Checkpoint:
    files = {name: file for name in PARTS if (file := getattr(options, name)) is not None}
    checkpoint = Checkpoint.open(options.model, options.revision, files=files, variant=options.variant)
    _check_experts(checkpoint, options.lora)
    if not checkpoint.file:
        return checkpoint
    if options.models_dir is not None:
        tree, usual = Tree(options.models_dir), checkpoint.layout.usual_files
        missing = {part: tree.usual(part, usual[part]) for part in usual if part not in checkpoint.single_files}
        checkpoint = checkpoint.replacing({part: file for part, file in missing.items() if file})
    own = [f"{part} from {file.name}" for part, file in checkpoint.single_files.items()]
    return dataclasses.replace(checkpoint, notice=f"{', '.join(own)}; the rest from {checkpoint.hub_id}")

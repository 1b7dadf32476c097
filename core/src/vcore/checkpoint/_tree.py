"""Finds files by name in ComfyUI's models folder."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from vcore.errors import VcoreError, listing, suggest
from vcore.files import beside, user_path

_DITS, _TEXT = ("diffusion_models", "unet", "checkpoints"), ("text_encoders", "clip")
# By the setting that names a file. Source: ComfyUI's folder_paths.py.
FOLDERS = {
    "model": _DITS,
    "transformer": _DITS,
    "transformer_2": _DITS,
    "text_encoder": _TEXT,
    "text_encoder_2": _TEXT,
    "image_encoder": ("clip_vision",),
    "vae": ("vae",),
    "audio_vae": ("vae",),
    "decoder": ("vae_approx", "vae"),
    "lora": ("loras",),
}
_SUFFIXES = (".safetensors", ".sft", ".gguf", ".pth", ".pt", ".ckpt")


class Tree:
    """`folder` is the models folder, or the one that holds it."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        given, known = user_path(folder).absolute(), {name for names in FOLDERS.values() for name in names}
        roots = [root for root in (given / "models", given) if any(os.path.isdir(root / name) for name in known)]  # noqa: PTH112
        if not roots:
            raise VcoreError(
                f"{folder} is not ComfyUI's models folder: it has no diffusion_models, vae, loras or the like"
            )
        self.root = roots[0]

    def _walk(self, tops: Iterable[str]) -> Iterator[tuple[Path, list[str]]]:
        """Each folder with its files. Links are followed, but not back to a folder that leads to them."""
        for top in tops:
            for place, inner, names in os.walk(self.root / top, followlinks=True):
                above = {os.path.realpath(x) for x in (Path(place), *Path(place).parents)}
                inner[:] = [x for x in inner if x[0] != "." and os.path.realpath(Path(place, x)) not in above]
                yield Path(place), names

    def folders(self) -> list[Path]:
        """All in which files, and checkpoints' folders, are looked for."""
        tops = dict.fromkeys(name for names in FOLDERS.values() for name in names)
        return [*(folder for folder, _ in self._walk(tops)), self.root / "diffusers"]

    def _files(self, setting: str) -> list[Path]:
        files = (folder / name for folder, names in self._walk(FOLDERS[setting]) for name in names if name[0] != ".")
        return sorted(file for file in files if file.suffix.lower() in _SUFFIXES and os.path.isfile(file))  # noqa: PTH113

    def find(self, setting: str, name: str, may_be_hub_id: bool = False) -> str:
        """A name as ComfyUI lists it, or a file's own with or without its suffix. A path that exists stays as it is."""
        if os.path.lexists(user_path(name)):
            return name
        folders = (*FOLDERS[setting], *(["diffusers"] if setting == "model" else []))
        for path in (beside(self.root / folder, name) for folder in folders):
            if os.path.exists(path) and (path.suffix.lower() in _SUFFIXES or (path / "model_index.json").exists()):  # noqa: PTH110
                return str(path)
        files, ending = self._files(setting), "/" + name.replace("\\", "/").lower()
        matches = [x for x in files if any(y.as_posix().lower().endswith(ending) for y in (x, x.with_suffix("")))]
        # People link one folder to another, and a file that is reached twice is still one.
        if len({os.path.realpath(file) for file in matches}) > 1:
            raise VcoreError(
                f"{name} could be {listing(str(x.relative_to(self.root)) for x in matches)} in {self.root}"
            )
        if not matches and not may_be_hub_id:
            near = suggest(name, [file.name for file in files]) if files else ""
            raise VcoreError(
                f"{name} is not a file, and is not under {' or '.join(folders)} in {self.root}. {near}".strip()
            )
        return str(matches[0]) if matches else name

    def usual(self, setting: str, pattern: str) -> Path | None:
        """Of the files whose stems match, the largest, which is the most precise."""
        files = (file for file in self._files(setting) if re.fullmatch(pattern, file.stem, re.IGNORECASE))
        return max(files, key=lambda file: file.stat().st_size, default=None)

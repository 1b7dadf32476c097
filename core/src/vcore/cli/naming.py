"""Names output files after their prompts."""

import hashlib
import itertools
import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

from vcore.cli.identity import AskedFor
from vcore.errors import VcoreError
from vcore.files import user_path
from vcore.pipeline import Pipeline
from vcore.request import Request


def slug(prompt: str) -> str:
    """Letters and digits of any script, joined by dashes and short enough for any file system."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", prompt).lower())
    return "-".join(words).encode()[:60].decode(errors="ignore").strip("-") or "video"


def is_folder(output: str) -> bool:
    path = user_path(output)
    return output.endswith(("/", os.sep)) or os.path.isdir(path) or not path.suffix  # noqa: PTH112 (never raises)


def free_name(folder: Path, request: Request, suffix: str) -> Path:
    stem = f"{slug(request.prompt)}-{request.seed}"
    names = (folder / f"{stem}{f'-{count}' if count > 1 else ''}{suffix}" for count in itertools.count(1))
    return next(path for path in names if not os.path.lexists(path))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


class RowNames:
    """Names that end in a digest of what was asked for, so a finished row is recognised even if rows have moved."""

    def __init__(self, folder: Path, pipe: Pipeline) -> None:
        self._folder, self._seen = folder, Counter[str]()
        self._asked_for = AskedFor(pipe)
        try:
            files = list(folder.iterdir()) if folder.is_dir() else []
        except OSError as error:
            raise VcoreError(f"cannot read {folder}: {error.strerror}") from None
        self._existing = {path.name.rpartition("-")[2]: path for path in files}

    def name(self, number: int, request: Request, seeded: bool, suffix: str) -> Path:
        text = self._asked_for(request, () if seeded else ("seed",))
        self._seen[text] += 1
        ending = digest(f"{text}{self._seen[text]}") + suffix
        return self._existing.get(ending, self._folder / f"{number:04d}-{slug(request.prompt)}-{ending}")

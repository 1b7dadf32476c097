"""What a model makes that is not a video, such as a textured mesh. The frames then only show it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from vcore.errors import VcoreError, listing
from vcore.files import check_replaceable, check_writable
from vcore.media.comment import SUFFIXES
from vcore.media.write import Encoding

__all__ = ["PRODUCT", "Product"]

PRODUCT = "product"
"""Its name in `Run.outputs`, where a stage puts it before it gives the last frames."""


class Product(ABC):
    """A model names its subclass as `product_type`. It is saved as one file, or under a bare name as a folder."""

    suffix: ClassVar[str]
    folder_files: ClassVar[Sequence[str]]

    @abstractmethod
    def write(self, file: Path, comment: str) -> None:
        """The file has a temporary name. It should keep the comment, which holds the settings as JSON."""

    @abstractmethod
    def write_folder(self, folder: Path, comment: str) -> None:
        """Write `folder_files`."""

    @classmethod
    def read_settings(cls, path: Path) -> dict[str, Any] | None:
        """Those in the comment of a whole file or folder, so that a list of prompts can resume."""
        return None

    def report(self, stem: Path) -> Mapping[str, float]:
        """For a training run's validation: write files whose names begin so, and give figures to log."""
        return {}

    @classmethod
    def wanted(cls, path: Path, encoding: Encoding) -> bool:
        """Whether an output is for the product, and not for the frames."""
        return encoding.format is None and path.suffix.lower() not in SUFFIXES

    @classmethod
    def check_output(cls, path: Path, overwrite: bool, encoding: Encoding) -> None:
        if path.suffix.lower() not in (cls.suffix, ""):
            raise VcoreError(
                f"cannot write {path}: the name must end in {cls.suffix}, or in nothing for a folder, "
                f"or for the frames in {listing(SUFFIXES)}"
            )
        if encoding.crf is not None:
            raise VcoreError(f"cannot write {path}: crf is for .mp4 and .webm")
        if not path.suffix:
            check_replaceable(path, overwrite, cls.folder_files)
        check_writable(path if path.suffix else path / cls.folder_files[0], overwrite)

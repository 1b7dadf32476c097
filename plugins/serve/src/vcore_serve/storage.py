"""The jobs' files: `JOB/inputs/`, and `JOB/ATTEMPT/` for results. A file counts once its job's row names it."""

import json
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from vcore.errors import VcoreError
from vcore.files import atomic_write
from vcore_serve.settings import Settings

MARK = "vcore-storage.json"


class Storage:
    def __init__(self, settings: Settings) -> None:
        try:
            # Other machines write here too, so no listing may be remembered.
            url = settings.storage or str(settings.data / "videos")
            self._files, self._root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            raise VcoreError(f"cannot use --storage: {error}") from None
        self.local = Path(self._root) if isinstance(self._files, LocalFileSystem) else None

    def _path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{key}"

    def identity(self, create: bool) -> str | None:
        """What tells this storage from any other, under whichever name a machine mounts it."""
        try:
            if create and not self._files.exists(self._path(MARK)):
                self._files.makedirs(self._root, exist_ok=True)
                self._files.pipe_file(self._path(MARK), json.dumps({"version": 1, "id": secrets.token_hex()}).encode())
            return json.loads(self._files.cat_file(self._path(MARK)))["id"]
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError) as error:
            raise VcoreError(f"cannot use the storage's {MARK}: {error}") from None

    def put(self, file: Path, key: str) -> None:
        if self.local:
            with atomic_write(self.local / key, overwrite=True) as partial:
                shutil.copyfile(file, partial)
        else:
            self._files.makedirs(self._path(key).rpartition("/")[0], exist_ok=True)
            self._files.put_file(os.fspath(file), self._path(key))

    def get(self, key: str, file: Path) -> Path:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._files.get_file(self._path(key), os.fspath(file))
        return file

    def remove(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm(self._path(folder), recursive=True)

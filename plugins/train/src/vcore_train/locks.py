"""Keeps two runs out of one output folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from vcore.errors import VcoreError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it. A new folder that stays empty is removed again."""
    try:
        made = not folder.is_dir()
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise VcoreError(f"cannot make the folder {folder}: {error.strerror}") from None
    # The lock is on a file, since NFS gives no exclusive lock on a folder. That file is removed while it is
    # held, which is safe since filelock (from 3.21.2) gives up a lock that it took on a removed file.
    with ExitStack() as held:
        try:
            held.enter_context(FileLock(folder / ".lock").acquire(blocking=False))
        except Timeout:
            raise VcoreError(f"another run is writing to {folder}") from None
        except (OSError, NotImplementedError):
            pass  # Some network file systems have no locks.
        try:
            yield
        finally:
            with suppress(OSError):
                (folder / ".lock").unlink(missing_ok=True)
                if made:
                    folder.rmdir()

"""A run's output folder: what is in it, and when it may be written to."""

import functools
import itertools
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from vcore.errors import VcoreError
from vcore.files import check_writable
from vcore_train import checkpoints, export, folders, report
from vcore_train.checkpoints import Saved
from vcore_train.config import Config
from vcore_train.locks import locked


class Output:
    """A run that replaces another sets that one's files aside, and removes them once it has a result of its own."""

    def __init__(self, config: Config) -> None:
        self._config, self.folder = config, config.output
        self.config, self.metrics = self.folder / "resolved.yaml", self.folder / "metrics.jsonl"
        self.checkpoints, self.export = self.folder / "checkpoints", self.folder / "export"
        self.validation, self.previews = self.folder / "validation", self.folder / "previews"
        self.tensorboard = self.folder / "tensorboard"
        self.exports = self.folder / "exports"
        self.loras, self.report = self.folder / "loras", self.folder / "report.html"
        # The folder has the second name while files are on their way into it or out of it.
        self._aside, self._moving = self.folder / ".vcore-earlier", self.folder / ".vcore-moving"
        self._seen: list[Path] = []

    @functools.cached_property
    def resumed(self) -> Saved | None:
        resume = self._config.resume
        if isinstance(resume, Path):
            return checkpoints.read(resume)
        return checkpoints.latest(self.checkpoints) if resume else None

    @functools.cached_property
    def _continues(self) -> bool:
        """Whether the run goes on from where the one in this folder stopped."""
        if self._config.resume == "latest":  # A job that is requeued before its first checkpoint starts again.
            return self.resumed is not None or not (self.export / export.SETTINGS).exists()
        saved = [path.resolve() for path in checkpoints.saved_in(self.checkpoints)]
        if self.resumed is None or (path := self.resumed.path.resolve()) not in saved:
            return False
        last = self.resumed if path == saved[-1] else checkpoints.latest(self.checkpoints)
        return last is not None and last.path.resolve() == path

    def recover(self) -> None:
        """Finish or undo the replacing of a run, where a kill has cut that short."""
        if os.path.lexists(self._aside) or os.path.lexists(self._moving):
            with locked(self.folder), self._changing():
                self._settle()
        self._seen = checkpoints.saved_in(self.checkpoints)

    def check(self, inputs: Collection[Path], in_export: Collection[Path]) -> None:
        check_writable(self.config, overwrite=True)
        own: tuple[Path, ...] = (
            self.checkpoints,
            self.validation,
            self.previews,
            self.metrics,
            self.export,
            self.tensorboard,
        )
        own += *itertools.chain(*self.lora_files().values()), *self._kept_exports()
        if not (present := [path for path in (*own, self.config) if os.path.lexists(path)]):
            return
        if self.config not in present:
            raise VcoreError(f"{present[0]} exists, and is not from `vcore train`. Choose another output")
        if not self._continues and not self._config.overwrite:
            advice = "Pass resume=latest to go on with it" if self._seen else "It cannot resume"
            raise VcoreError(f"{self.folder} holds an earlier run. {advice}; --overwrite replaces it")
        read = [*inputs, self.resumed.path] if self.resumed and not self._continues else inputs
        if lost := [path for path in read if any(path.resolve().is_relative_to(x.resolve()) for x in present)]:
            raise VcoreError(f"this run would replace {lost[0]}, which it reads. Choose another output")
        export.check_replaceable(self.export, in_export)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """If the run ends without a checkpoint or an export, the one that it was to replace is put back."""
        with locked(self.folder):
            if checkpoints.saved_in(self.checkpoints) != self._seen:
                raise VcoreError(f"another run has just written to {self.folder}")
            try:
                yield
            finally:
                with self._changing():
                    self._settle()

    def begin(self, in_export: Collection[Path]) -> None:
        """Remove what a kill left half written, and set an earlier run aside unless this one continues it."""
        with self._changing():
            self._remove_leftovers()
            export.list_contents(self.export, in_export)
            if not self._continues and (earlier := self._run_files()):
                self._moving.mkdir()
                folders.move(earlier, self.folder, self._moving)
                self._moving.rename(self._aside)

    def saved(self, checkpoint: Path) -> None:
        """Older checkpoints go only once a new one is whole."""
        with self._changing():
            self._settle()
            checkpoints.rotate(checkpoint, self._config.checkpoints.keep)

    def exported(self) -> None:
        with self._changing():
            self._discard_earlier()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise VcoreError(f"cannot write to {self.folder}: {error.strerror or error}") from None

    def lora(self, step: int) -> Path:
        return self.loras / f"step-{step:06d}.safetensors"

    def lora_files(self) -> dict[int, list[Path]]:
        """By step."""
        found: dict[int, list[Path]] = {}
        for file in sorted(self.loras.glob("step-*")):
            if match := re.fullmatch(r"step-([0-9]{6,9})(_[0-9])?\.safetensors", file.name):
                found.setdefault(int(match[1]), []).append(file)
        return found

    def _kept_exports(self) -> list[Path]:
        return [path for path in checkpoints.step_folders(self.exports) if export.own_files(path)]

    def _run_files(self) -> list[Path]:
        """All but the export's, which stays usable until it is replaced."""
        videos = {self.validation: ["[0-9][0-9][0-9]*.*"], self.previews: ["*-*.mp4", "row-*.png"]}
        files = [file for path in checkpoints.saved_in(self.checkpoints) for file in checkpoints.own_files(path)]
        for folder, patterns in videos.items():
            files += [file for path in checkpoints.step_folders(folder) for file in folders.matching(path, *patterns)]
        files += folders.matching(self.tensorboard, "events.out.tfevents.*")
        files += [
            *itertools.chain(*self.lora_files().values()),
            *([self.report] if report.is_ours(self.report) else []),
        ]
        files += [file for path in self._kept_exports() for file in export.own_files(path)]
        return files + [path for path in (self.metrics, self.config) if os.path.lexists(path)]

    def _settle(self) -> None:
        if self._aside.is_dir() and checkpoints.saved_in(self.checkpoints):
            folders.remove(export.own_files(self.export))
            self._discard_earlier()
        elif self._aside.is_dir():
            folders.remove(self._run_files())
            self._aside.rename(self._moving)
        if self._moving.is_dir():
            folders.move(folders.files_in(self._moving), self._moving, self.folder)
            shutil.rmtree(self._moving, ignore_errors=True)

    def _discard_earlier(self) -> None:
        if self._aside.is_dir():  # Renamed first, so that a kill leaves no half of it to be put back.
            shutil.rmtree(self._aside.rename(self.folder / ".vcore-earlier.old"))

    def _remove_leftovers(self) -> None:
        for folder in (self.folder, self.checkpoints, self.exports, self.loras):
            for path in (*folder.glob(".vcore-*.old"), *folder.glob(".vcore-*.partial")):
                if (
                    path.suffix == ".old"
                    and folder == self.folder
                    and (path / export.SETTINGS).exists()
                    and not self.export.exists()
                ):
                    path.rename(self.export)  # The kill came just as it was being replaced.
                elif path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink()

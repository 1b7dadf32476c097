"""`vcore new-plugin`. A package is layers of templates, joined where several have the same file."""

import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from string import Template
from typing import Annotated, Literal

import typer

from vcore.commands import say, show
from vcore.errors import VcoreError
from vcore.files import atomic_folder, user_path
from vcore.plugins import API_VERSION
from vcore_scaffold.names import choose_names

Kind = Literal[
    "model", "sound-model", "attention", "sampler", "guidance", "cache", "quantiser", "stage", "upscaler", "validator",
    "method",
]  # fmt: skip
_SHARED = {"model": ["tiny-dit"], "sound-model": ["tiny-dit"]}


def _render(kind: str, values: Mapping[str, object]) -> dict[str, str]:
    files: dict[str, str] = {}
    for root in (Path(__file__).with_name("templates") / name for name in ("common", *_SHARED.get(kind, []), kind)):
        for template in sorted(root.rglob("*.in")):
            name = template.relative_to(root).with_suffix("").as_posix().replace("MODULE", str(values["module"]))
            files[name] = files.get(name, "") + Template(template.read_text("utf-8")).substitute(values)
    return files


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """A folder that exists may hold a .git or be the shell's own, so it is filled and not replaced."""
    if not os.path.lexists(folder):
        with atomic_folder(folder) as partial:
            yield partial
        return
    try:
        if entry := min((entry.name for entry in folder.iterdir() if not entry.name.startswith(".")), default=None):
            raise VcoreError(f"{folder} already holds files, such as {entry}. Choose a new or empty folder")
        with tempfile.TemporaryDirectory(".partial", ".vcore-", folder) as temporary:
            yield Path(temporary)
            # Without its pyproject.toml, half a package cannot be installed.
            for made in sorted(Path(temporary).iterdir(), key=lambda path: path.suffix == ".toml"):
                made.rename(folder / made.name)
    except OSError as error:
        raise VcoreError(f"cannot write {folder}: {error.strerror}") from None


def new_plugin(
    folder: Annotated[str, typer.Argument(metavar="FOLDER", help="New or empty; it names the package.")],
    kind: Annotated[Kind, typer.Option(help="What the plugin adds.", show_default=False)],
) -> None:
    """Write an installable plugin with a small working example, a README and tests."""
    if not folder:
        raise VcoreError("the folder needs a name")
    path = Path(os.path.abspath(user_path(folder)))  # noqa: PTH100 (pathlib's keeps "..", or follows links)
    names = choose_names(path, kind)
    with _filling(path) as partial:
        for name, text in _render(kind, {**names._asdict(), "api": API_VERSION}).items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_text(text, "utf-8")
    show(str(path))
    say(
        f"{names.package} is imported as {names.module}, and registers {names.name!r}. Its README says more. Next:\n"
        f'  cd {shlex.quote(str(path))} && pip install -e ".[test]" && pytest'
    )

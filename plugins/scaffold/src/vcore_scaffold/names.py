"""A new plugin's names, from its folder's."""

import keyword
import re
import sys
import unicodedata
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from vcore.commands import first_party_packages, provider
from vcore.errors import VcoreError

_LONGEST = 40
_REGISTERED_AS = {
    "attention": "attention backend",
    "cache": "step cache",
    "method": "training method",
    "quantiser": "transform",
    "sound-model": "model",
    "upscaler": "stage",
}
_COMMANDS = {"model": "checkpoint", "sound-model": "checkpoint", "upscaler": "weights"}
_OURS = ("vcore", "vcore-all", "vcore-engine", "vcore-block-sparse")


class Names(NamedTuple):
    """What pip installs, what Python imports, and what users select."""

    package: str
    module: str
    name: str


def _obstacle(package: str, folder: Path) -> str | None:
    module = package.replace("-", "_")
    if not module.isidentifier() or keyword.iskeyword(module):
        return f"Python cannot import {module}"
    if package in (*_OURS, *first_party_packages()):
        return f"{package} is one of vcore's own packages"
    if any(metadata.distributions(name=package)):
        return f"a package named {package} is installed"
    known = module in (*sys.stdlib_module_names, *sys.modules, "src", "tests")
    # The folder itself may be found, as a namespace package.
    if known or ((spec := find_spec(module)) and list(spec.submodule_search_locations or ()) != [str(folder)]):
        return f"it would shadow the module {module}"
    return None


def choose_names(folder: Path, kind: str) -> Names:
    """A name that cannot be imported, or is another package's, gets `vcore-` before it."""

    def refused(why: str) -> VcoreError:
        return VcoreError(f"a plugin cannot be named after {folder.name!r}: {why}. Choose another folder")

    plain = "".join(c for c in unicodedata.normalize("NFKD", folder.name).casefold() if not unicodedata.combining(c))
    package = "-".join(re.findall(r"[^\W_]+", plain))
    if not package.isascii() or not 0 < len(package) <= _LONGEST:
        raise refused(f"a package's name is 1 to {_LONGEST} ASCII letters, digits and hyphens")
    name = re.sub("^vcore-(attn-)?" if kind == "attention" else "^vcore-", "", package)
    if _obstacle(package, folder) and package.split("-")[0] != "vcore":
        package = f"vcore-{package}"
    claims = [(_REGISTERED_AS.get(kind, kind), name)]
    if kind in _COMMANDS:
        claims.append(("command", f"{name}-{_COMMANDS[kind]}"))
    for what, claimed in claims:
        if owner := provider(what, claimed):
            raise refused(f"{owner} has the {what} {claimed!r}")
    if why := _obstacle(package, folder):
        raise refused(why)
    return Names(package, package.replace("-", "_"), name)

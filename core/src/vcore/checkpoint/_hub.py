"""Fetches chosen files of a model hub repository into the hub's own cache."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub

from vcore.errors import VcoreError
from vcore.files import read_json

log = logging.getLogger("vcore")


def tensor_names(repo: str, commit: str, file: str) -> list[str]:
    """From the header of a safetensors file, without downloading the rest. Empty if the hub does not supply it."""
    try:
        return list(huggingface_hub.parse_safetensors_file_metadata(repo, file, revision=commit).tensors)
    except Exception:  # Fetching the file will say what is wrong.
        return []


def _whole_parts(snapshot: Path) -> int:
    """How many of a cached commit's folders hold all their weights."""
    whole = {file.parent for file in snapshot.glob("*/*.safetensors")}
    for index in snapshot.glob("*/*.safetensors.index.json"):
        if not all((index.parent / str(file)).is_file() for file in read_json(index).get("weight_map", {}).values()):
            whole.discard(index.parent)
    return len(whole)


def _reachable(repo: str) -> bool:
    try:
        return bool(huggingface_hub.model_info(repo, timeout=10))
    except Exception:  # The hub client passes on the errors of whichever HTTP library it uses.
        return False


def open_snapshot(repo: str, patterns: Sequence[str], revision: str | None) -> Path:
    """As `fetch`. Without the hub, a commit whose weights are cached is better than a newer one whose are not."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    cached, main = sorted(cache.glob("snapshots/*"), key=os.path.getmtime, reverse=True), cache / "refs/main"
    latest = cache / "snapshots" / main.read_text() if main.is_file() else None
    fullest = max(cached, key=_whole_parts, default=None)
    if not revision and latest and fullest and _whole_parts(fullest) > _whole_parts(latest) and not _reachable(repo):
        log.warning(f"the model hub cannot be reached, so {repo} is read at its cached commit {fullest.name[:12]}")
        return fullest
    return fetch(repo, patterns, revision)


def fetch(repo: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    """The snapshot folder, which is named after its commit."""
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=list(patterns)))
    except errors.RevisionNotFoundError:
        raise VcoreError(f"{repo} has no branch, tag or commit named {revision!r}") from None
    except errors.GatedRepoError:
        raise VcoreError(f"{repo} is gated: accept its terms on the model hub, then run `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = (
            f"{repo!r} is neither a folder nor a repository on the model hub (a private one needs `hf auth login`)"
        )
        raise VcoreError(message) from None
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        where = "cannot fetch" if revision else "there is no such folder, and the model hub did not supply"
        raise VcoreError(f"{where} {repo!r}: {reason}") from error


def files(repo: str, revision: str | None) -> tuple[str, list[str]]:
    """A revision's commit and the names of its files. Without the hub, those that are cached."""
    snapshot = fetch(repo, [".gitattributes"], revision)
    try:
        return snapshot.name, huggingface_hub.list_repo_files(repo, revision=snapshot.name)
    except Exception:  # The hub client passes on the errors of whichever HTTP library it uses.
        return snapshot.name, sorted(x.relative_to(snapshot).as_posix() for x in snapshot.rglob("*") if x.is_file())

"""Fetches chosen files of a model hub repository into the hub's own cache."""

from collections.abc import Sequence
from pathlib import Path

from vcore.errors import VcoreError


def tensor_names(repo: str, commit: str, file: str) -> list[str]:
    """From the header of a safetensors file, without downloading the rest. Empty if the hub does not supply it."""
    import huggingface_hub

    try:
        return list(huggingface_hub.parse_safetensors_file_metadata(repo, file, revision=commit).tensors)
    except Exception:  # Fetching the file will say what is wrong.
        return []


def fetch(repo: str, patterns: Sequence[str], commit: str | None = None) -> Path:
    """The snapshot folder, which is named after its commit."""
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.snapshot_download(repo, revision=commit, allow_patterns=list(patterns)))
    except errors.GatedRepoError:
        raise VcoreError(f"{repo} is gated: accept its terms on the model hub, then run `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        message = (
            f"{repo!r} is neither a folder nor a repository on the model hub (a private one needs `hf auth login`)"
        )
        raise VcoreError(message) from None
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        where = "cannot fetch" if commit else "there is no such folder, and the model hub did not supply"
        raise VcoreError(f"{where} {repo!r}: {reason}") from error

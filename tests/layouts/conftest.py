import fnmatch
import functools
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from tests.ltx2.conftest import saved  # noqa: F401
from tests.minimax.conftest import folder  # noqa: F401
from vcore.lora import _files

COMMIT = "c" * 40


class Hub(dict):
    """Folders by hub id. `sent` lists the files that were downloaded."""

    def __init__(self, cache):
        self.cache, self.sent = cache, []

    def files(self, repo, revision=None):
        if repo not in self:
            raise OSError(f"no {repo}")
        return [path.relative_to(self[repo]).as_posix() for path in self[repo].rglob("*") if path.is_file()]

    def download(self, repo, revision=None, allow_patterns=()):
        snapshot = Path(self.cache, f"models--{repo.replace('/', '--')}", "snapshots", COMMIT)
        for name in self.files(repo):
            if any(fnmatch.fnmatchcase(name, x) for x in allow_patterns) and not (snapshot / name).exists():
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(self[repo] / name, snapshot / name)
                self.sent.append(name)
        return snapshot

    @property
    def weights_sent(self):
        return sorted(name for name in self.sent if name.endswith((".safetensors", ".pth", ".bin")))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.files)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    yield hub
    _files._fetch.cache_clear()


@pytest.fixture(scope="session")
def wan(tmp_path_factory):
    """One set of tiny weights as diffusers saves it, and as Wan-AI does, by kind."""
    from tests.layouts.wan import save_both

    return functools.cache(lambda kind="t2v": save_both(kind, tmp_path_factory.mktemp("layouts")))

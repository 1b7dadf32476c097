import huggingface_hub
import pytest
import torch
from diffusers import HunyuanVideoPipeline

from tests.docs import flags, inputs
from tests.hunyuan.tiny import save_image_pipeline
from tests.matdiff.tiny import save_sd3


@pytest.fixture(scope="session")
def commands():
    return flags.vcore_commands()


@pytest.fixture(scope="session")
def published():
    """The folders of the hub ids that have been asked for."""
    return {}


@pytest.fixture
def hub(published, tiny, request, tmp_path, tmp_path_factory, monkeypatch):
    """Resolves each hub id to a tiny checkpoint of its kind, on a machine without a GPU."""

    def download(repo, **_):
        if "HunyuanVideo-I2V" in repo:
            if repo not in published:
                base = HunyuanVideoPipeline.from_pretrained(request.getfixturevalue("hunyuan"))
                save_image_pipeline(folder := tmp_path_factory.mktemp("commit"), base, "token_replace")
                published[repo] = folder
            return published[repo]
        if "stable-diffusion-3" in repo:
            return save_sd3(tmp_path / "sd3", t5=False) if not (tmp_path / "sd3").exists() else tmp_path / "sd3"
        for family in ("hunyuan", "stepvideo"):
            if family in repo.lower():
                return request.getfixturevalue(family)
        assert "Wan" in repo, f"no tiny checkpoint stands for {repo}"
        if repo not in published:
            published[repo] = inputs.publish_wan(repo, tiny, tmp_path_factory.mktemp("commit"))
        return published[repo]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("VCORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

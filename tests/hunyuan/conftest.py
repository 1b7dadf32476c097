import shutil

import pytest


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny random HunyuanVideo checkpoint. Tests must not change it."""
    from tests.hunyuan.tiny import save_pipeline

    return save_pipeline(tmp_path_factory.mktemp("hunyuan"))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture(scope="session")
def oracle(folder):
    import torch
    from diffusers import HunyuanVideoPipeline

    pipe = HunyuanVideoPipeline.from_pretrained(folder, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe

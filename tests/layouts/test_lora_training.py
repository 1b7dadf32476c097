"""A LoRA trains on a model that is not in diffusers' layout, and is exported without it."""

import pytest
from safetensors.torch import load_file, save_file

from tests.helpers import error
from tests.train import runs
from tests.train.sets import fastvideo_row, floats, write_rows
from vcore.errors import VcoreError
from vcore_train.export import LORA


def test_an_original_repository_and_a_single_file_give_the_same_lora(wan, hub, tmp_path):
    hub["Wan-AI/Wan2.1-T2V-1.3B-Diffusers"] = (both := wan()).diffusers
    save_file(both.dits[0], file := tmp_path / "dit.safetensors")
    write_rows(tmp_path / "set/rows.parquet", [fastvideo_row(vae_latent=floats(16, 2, 4, 6))])
    with pytest.raises(VcoreError, match="A LoRA alone does not"):
        runs.train(file, tmp_path)
    options = {"lora": {"rank": 2}, "method_options": {"shift": 3}, "overwrite": True}
    usual, *others = (
        load_file(runs.train(x, tmp_path, **options) / LORA) for x in (both.diffusers, both.original, file)
    )
    assert max(error(own[name], usual[name]) for own in others for name in usual) < 1e-5
    assert not list((tmp_path / "out/export").glob("*/"))

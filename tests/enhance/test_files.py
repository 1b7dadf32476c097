from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import vcore
from vcore_enhance.taehv.files import read_decoder


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pth_reads_as_safetensors_do_without_its_encoder_and_spare_rows(tae, tmp_path, zipped):
    layout, expected = read_decoder(tae())
    rows = expected["decoder.7.conv.weight"]
    published = {**expected, "encoder.0.weight": torch.ones(2), "decoder.7.conv.weight": torch.cat([-rows, rows])}
    torch.save(published, tmp_path / "tiny.pth", _use_new_zipfile_serialization=zipped)
    found, tensors = read_decoder(tmp_path / "tiny.pth")
    assert found == layout
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickles_code_is_not_run(tmp_path):
    torch.save({"decoder.1.weight": Touches(tmp_path / "ran")}, tmp_path / "code.pth")
    with pytest.raises(vcore.VcoreError, match="holds more than tensors"):
        read_decoder(tmp_path / "code.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decoder.1.weight": None}, "not a TAEHV decoder: it lacks .*decoder.1.weight"),
        ({"decoder.1.conv.0.weight": torch.ones(1)}, "super decoders"),
        ({"decoder.9.conv.2.bias": None}, "missing tensors: decoder.9.conv.2.bias"),
        ({"decoder.23.weight": torch.ones(1)}, "surplus tensors: decoder.23.weight"),
        ({"decoder.13.conv.weight": torch.ones(8, 8, 1, 1)}, r"is \[8, 8, 1, 1\], not \[16, 8, 1, 1\]"),
        ({"decoder.22.weight": torch.ones(4, 8, 3, 3)}, "ends in 4 channels"),
        ({"decoder.22.bias": torch.ones(3).to(torch.float8_e4m3fn)}, "quantised tensors: decoder.22.bias"),
        ({"decoder.22.bias": torch.full((3,), torch.nan)}, "NaN or infinity: decoder.22.bias"),
    ],
)
def test_wrong_tensors_are_refused_by_cause(tae, tmp_path, changes, message):
    tensors = {name: x for name, x in (load_file(tae()) | changes).items() if x is not None}
    save_file(tensors, tmp_path / "wrong.safetensors")
    with pytest.raises(vcore.VcoreError, match=message):
        read_decoder(tmp_path / "wrong.safetensors")


def test_damaged_files_are_refused_by_cause(tae, tmp_path):
    torch.save(load_file(tae()), tmp_path / "whole.pth")
    torch.save([1], tmp_path / "list.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "whole.pth").read_bytes()[:2000])
    (tmp_path / "cut.safetensors").write_bytes(tae().read_bytes()[:-9])
    (tmp_path / "pointer.pth").write_text("version https://git-lfs.github.com/spec/v1\n")
    causes = {"list.pth": "a list", "cut.pth": "damaged", "cut.safetensors": "truncated", "pointer.pth": "LFS"}
    for name, cause in (causes | {"absent.pth": "No such file", ".": "Is a directory"}).items():
        with pytest.raises(vcore.VcoreError, match=cause):
            read_decoder(tmp_path / name)

"""Any change to a file is seen, and an unchanged one is read once."""

import hashlib
import os

import torch
from safetensors.torch import load_file, save_file

from vcore import digests
from vcore.checkpoint import Checkpoint


def test_a_file_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("VCORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_LEAST_AGE_SECONDS", -1)
    reads, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: reads.append(1) or real(*arguments))
    file, data = tmp_path / "weights", bytearray(2 << 20)
    file.write_bytes(data)
    assert [digests.file_digest(file) for _ in range(2)] == [hashlib.sha256(data).hexdigest()] * 2
    assert len(reads) == 1
    before, data[12345] = file.stat(), 1
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        file.write_bytes(data)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.file_digest(file) == hashlib.sha256(data).hexdigest()


def test_a_fingerprint_sees_one_changed_weight_and_no_new_name(checkpoint):
    before = Checkpoint.open(checkpoint).fingerprint()
    moved = checkpoint.rename(checkpoint.with_name("moved"))
    (moved / "notes.txt").write_text("mine")
    assert Checkpoint.open(moved).fingerprint() == before
    for file in moved.glob("transformer/*.safetensors"):
        if "proj_out.weight" in (tensors := {name: x.clone() for name, x in load_file(file).items()}):
            tensors["proj_out.weight"][3, 3] = torch.pi
            save_file(tensors, file, {"format": "pt"})
    assert Checkpoint.open(moved).fingerprint() != before

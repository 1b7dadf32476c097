"""A video can be shared without showing where its maker keeps files."""

import hashlib
import json
from pathlib import Path

import av
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import SMALL_FLAGS, picture


def test_files_are_recorded_by_name_and_digest(cli, tiny, tmp_path):
    folder, lora, dit, image = tiny("ti2v"), *(tmp_path / name for name in ("l.safetensors", "d.safetensors", "i.png"))
    layer = "transformer.blocks.0.attn1.to_q"
    save_file({f"{layer}.lora_A.weight": torch.ones(1, 48), f"{layer}.lora_B.weight": torch.ones(48, 1) / 99}, lora)
    save_file({n: x for file in folder.glob("transformer/*.safetensors") for n, x in load_file(file).items()}, dit)
    picture(32, 64).save(image)
    flags = ["--lora", lora, "--transformer", dit, "--image", image, *SMALL_FLAGS[4:], "--height", 32, "--width", 64]
    status, _, err = cli("run", "/a prompt/ stays", "-m", folder, *flags, "-o", "a.mp4")
    assert status == 0, err
    assert str(tmp_path.parent).encode() not in Path("a.mp4").read_bytes()
    with av.open("a.mp4") as video:
        settings = json.loads(video.metadata["comment"])
    assert (settings["vcore"], settings["model"], settings["prompt"]) == (2, folder.name, "/a prompt/ stays")
    for record, file in ((settings["lora"][0]["file"], lora), (settings["transformer"], dit)):
        assert record == {"name": file.name, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}

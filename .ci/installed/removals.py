"""Uninstalls each of our plugins with its dependants, and uses every one that is left."""

import json
import re
import shutil
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from forks import ROOT, forked, installed, pip, script, vcore, video


def _write_inputs():
    """Tiny checkpoints, and for each a clip to train on."""
    sys.path.append(str(ROOT))
    from tests.hunyuan import tiny as hunyuan
    from tests.ltx2 import tiny as ltx2
    from tests.matdiff import meshes
    from tests.matdiff import tiny as matdiff
    from tests.minimax import tiny as minimax
    from tests.stepvideo import tiny as stepvideo
    from tests.train.sets import write_folder
    from tests.wan import tiny as wan

    wan.save_pipeline("t2v", Path("wan"))
    hunyuan.save_pipeline(Path("hunyuan"))
    stepvideo.save_pipeline(Path("stepvideo"))
    minimax.save_pipeline(Path("minimax"))
    ltx2.save_pipeline(Path("ltx2"))
    matdiff.save_model(matdiff.save_sd3(Path("sd3"), t5=False), Path("matdiff"))
    meshes.save_textured(Path("torus.glb"))
    write_folder(Path("clips"), count=1)


def _with_sound(model, *flags):
    import av

    size = "--height", 64, "--width", 64, "--device", "cpu"
    script("vcore", "run", "a red ball", "-m", model, *size, *flags, "-o", "video.mp4", "--overwrite")
    with av.open("video.mp4") as file:
        assert file.streams.video and file.streams.audio


def _material(model):
    small = "--height", 16, "--width", 16, "--steps", 1, "--texture-size", 16, "--device", "cpu"
    script("vcore", "run", "oak", "-m", "./matdiff", "--mesh", "torus.glb", *small, "-o", "oak.glb", "--overwrite")
    assert Path("oak.glb").read_bytes().startswith(b"glTF")


def _block_sparse(model):
    import torch

    from vcore_block_sparse import block_sparse_attention, tile_video

    x, tiling = torch.ones(1, 8, 1, 4), tile_video((2, 2, 2), (1, 2, 2), torch.device("cpu"))
    assert block_sparse_attention(x, x, x, tiling, torch.eye(2, dtype=torch.bool)[None, None]).allclose(x)


def _train(model, method, **options):
    shutil.rmtree("out", ignore_errors=True)
    config = {"model": model, "method": method, "method_options": options, "data": "set", "output": "out", "steps": 1}
    Path("train.json").write_text(json.dumps({**config, "device": "cpu", "checkpoints": {"every": 0}}))
    script("vcore", "train", "train.json")
    assert Path("out/export/model_index.json").exists()


def _finetune(model):
    shutil.rmtree("set", ignore_errors=True)
    script("vcore", "prepare", "clips", "-m", model, "-o", "set", "--height", 32, "--width", 48, "--num-frames", 5)
    _train(model, "finetune")


def _tiny_decoder(model):
    from vcore_enhance.taehv.files import write_random
    from vcore_enhance.taehv.layout import Layout

    Path("tiny.safetensors").unlink(missing_ok=True)
    write_random("tiny.safetensors", Layout(channels=4, widths=(16, 8, 8, 8)))
    video("-m", model, "--decoder", "tiny.safetensors")


def _serve(model):
    """The tests run the server. Here, its page and nodes must have come with the wheel."""
    from importlib import resources

    shutil.rmtree("comfy", ignore_errors=True)
    Path("comfy/custom_nodes").mkdir(parents=True)
    script("vcore", "comfyui", "comfy")
    assert list(Path("comfy").rglob("*.json")) and (resources.files("vcore_serve") / "static/index.html").is_file()


def _scaffold(model):
    shutil.rmtree("sample", ignore_errors=True)
    script("vcore", "new-plugin", "sample", "--kind", "sound-model")
    assert Path("sample/src/sample/dit.py").exists()


USES = {
    "vcore-wan": lambda model: video("-m", "./wan"),
    "vcore-hunyuan": lambda model: video("-m", "./hunyuan"),
    "vcore-stepvideo": lambda model: video("-m", "./stepvideo", frames=17),
    "vcore-minimax": lambda model: _with_sound("./minimax", "--num-frames", 22, "--steps", 1),
    "vcore-ltx2": lambda model: _with_sound("./ltx2", "--num-frames", 9, "--max-sequence-length", 16),
    "vcore-matdiff": _material,
    "vcore-demo": lambda model: video("-m", "demo"),
    "vcore-block-sparse": _block_sparse,
    "vcore-attn-sta": lambda model: video(
        *("-m", model, "--attention", "sta"),
        *(f"--set=attention.{option}" for option in ("tile=1,2,2", "window=1,1,1", "dense_steps=0")),
    ),
    "vcore-attn-vsa": lambda model: video("-m", model, "--attention", "vsa"),
    "vcore-attn-sage": lambda model: video("-m", model, "--attention", "sage"),
    "vcore-enhance": _tiny_decoder,
    "vcore-cache": lambda model: video("-m", model, "--cache", "first-block"),
    "vcore-quant": lambda model: video("-m", model, "--quantize", "int8"),
    "vcore-scaffold": _scaffold,
    "vcore-serve": _serve,
    "vcore-train": _finetune,
    "vcore-distill": lambda model: _train(model, "dmd2", student_interval=1, timesteps=[1000]),
}
"""Each takes a checkpoint of some model that is left."""
HINTS = {
    "vcore-minimax": ("run", "a red ball", "-m", "./minimax"),
    "vcore-ltx2": ("run", "a red ball", "-m", "./ltx2"),
    "vcore-matdiff": ("run", "oak", "-m", "./matdiff"),
    "vcore-attn-sage": ("run", "a red ball", "--attention", "sage"),
    "vcore-enhance": ("run", "a red ball", "--decoder", "tiny.safetensors"),
    "vcore-cache": ("run", "a red ball", "--teacache"),
    "vcore-quant": ("run", "a red ball", "--quantize", "fp8"),
    "vcore-serve": ("serve",),
    "vcore-scaffold": ("new-plugin", "absent", "--kind", "stage"),
}
"""Commands that must say what to install. Nothing depends on these packages, so one round removes them all."""


def use_all_but(gone):
    """In a fork."""
    assert not any(find_spec(package.replace("-", "_")) for package in gone)
    for package, use in USES.items():
        if package not in gone:
            use("./hunyuan" if "vcore-wan" in gone else "./wan")


def _with_dependants(package):
    users = (p for p in USES if any(re.match(rf"{package}(?![\w-])", need) for need in metadata.requires(p)))
    return {package}.union(*map(_with_dependants, users))


def check():
    assert installed() == {"vcore-engine", *USES}, "USES needs an entry for each plugin"
    forked(_write_inputs)
    for gone in [{*HINTS}, *(_with_dependants(package) for package in USES if package not in HINTS)]:
        pip("uninstall", *gone)
        listed = json.loads(vcore("plugins", "--json"))["plugins"]
        assert not any(plugin["error"] or plugin["distribution"] in gone for plugin in listed), listed
        for package in gone & HINTS.keys():
            assert f"Install {package}" in (said := vcore(*HINTS[package], succeeds=False)), said
        forked(lambda gone=gone: use_all_but(gone))
        pip("install", "--no-deps", *(next(Path("dist").glob(f"{package.replace('-', '_')}-*")) for package in gone))

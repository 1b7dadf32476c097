"""Installs a new plugin of each kind, the examples, and a plugin that raises on import, and uses them all together."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import removals
from forks import ROOT, SMALL, forked, installed, pip, run, script, vcore, video

# Each folder, the component that it should give, and that one's kind. The longest name tries the lines' lengths.
NEW = {
    "model": ("A Model With The Longest Name It May Own", "a-model-with-the-longest-name-it-may-own", "model"),
    "sound-model": ("A Model With Sound And A Name As Long As", "a-model-with-sound-and-a-name-as-long-as", "model"),
    "sampler": ("two-step", "two-step", "sampler"),
    "guidance": ("rescaled", "rescaled", "guidance"),
    "cache": ("steady", "steady", "step cache"),
    "quantiser": ("8bit", "8bit", "transform"),
    "upscaler": ("twice", "twice", "stage"),
    "attention": ("3d.near", "3d-near", "attention backend"),
    "stage": ("Fondu-enchaîné", "fondu-enchaine", "stage"),
    "validator": ("assert", "assert", "validator"),
    "method": ("vcore_huber", "huber", "training method"),
}


def _follow_readme(folder):
    """In a fork. Its last block holds the commands to try."""
    commands = re.findall(r"```sh\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[-1].splitlines()
    os.chdir(folder)
    for command in commands:
        if not command.startswith("vcore "):
            subprocess.run(command, shell=True, check=True)
        else:
            small = [*SMALL, "--num-frames", 9] if command.startswith("vcore run") else []
            script(*shlex.split(command), *small)
    assert [*Path().rglob("*.mp4")]


def check():
    assert "vcore-attn-vmoba" not in installed()
    folders = {kind: Path("outside", folder).absolute() for kind, (folder, _, _) in NEW.items()}
    for kind, folder in [*folders.items(), ("stage", broken := Path("broken").absolute())]:
        vcore("new-plugin", folder, "--kind", kind)
    run("ruff", "check", "--quiet", "--extend-select", "E,I,B,UP,RUF", "outside")
    run("ruff", "format", "--quiet", "--diff", "outside")
    (broken / "src/broken/__init__.py").write_text("raise ImportError('libbroken.so is gone')")
    vmoba = shutil.copytree(ROOT / "examples/vcore-attn-vmoba", Path("outside/vmoba").absolute())
    pip("install", *folders.values(), broken, vmoba)

    listed = subprocess.run(["vcore", "plugins"], check=True, capture_output=True, text=True).stdout
    for _, name, kind in [*NEW.values(), (None, "vmoba", "attention backend")]:
        assert re.search(rf"^  {kind} +{name} ", listed, re.MULTILINE), listed
    assert re.findall("failed to load: (.*)", listed) == ["ImportError: libbroken.so is gone"], listed
    assert "libbroken.so is gone" in vcore("run", "a red ball", "--stage", "broken", succeeds=False)

    # The tests have a process of their own, since Triton's interpreter must be chosen before Triton is imported.
    with subprocess.Popen(["pytest", "-q", *(folder / "tests" for folder in (*folders.values(), vmoba))]) as tests:
        forked(lambda: removals.use_all_but(()))
        for kind, folder in folders.items():
            printed = forked(lambda folder=folder: _follow_readme(folder), succeeds=kind != "validator")
            assert kind != "validator" or "prompt: expected at most 3 words" in printed, printed
        forked(lambda: video("--attention", "vmoba"))
        forked(lambda: video("-m", folders["model"] / "toy", "--attention", "3d-near", "--stage", "fondu-enchaine"))
        together = "--sampler", "two-step", "--guidance", "rescaled", "--cache", "steady", "--quantize", "8bit"
        forked(lambda: video("-m", folders["sound-model"] / "toy", *together))
    assert tests.returncode == 0

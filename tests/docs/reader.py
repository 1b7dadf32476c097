"""Follows a page from top to bottom, in one folder and with one set of Python variables."""

import json
import re
import shutil
import tomllib
from pathlib import Path
from unittest import mock

import yaml

import vcore
from tests.docs import inputs
from tests.docs.inputs import MODEL, SIZE, STEPS, provide
from tests.docs.pages import ROOT
from tests.docs.shell import Programs, run_script
from tests.docs.vcore_rules import Vcore, shape_of
from vcore_train.config import Config

PARSERS = {"yaml": yaml.safe_load, "json": json.loads, "toml": tomllib.loads}
# `vcore run` has these too, so they do not show that a config is for training.
SHARED = "model output steps seed overwrite preset model_options attention attention_options lora device dtype"
TRAINING_KEYS = {"extends", *Config.model_fields} - {*SHARED.split(), *SIZE, "num_gpus", "sp_size", "tp_size"}


def stripped(code):
    return "".join(f"\n{line.strip()}" for line in code.strip().splitlines()) + "\n"


def small_requests():
    """Each request is checked as it is written, and then made small."""
    real = vcore.Pipeline.request

    def request(pipe, prompt, **settings):
        full = real(pipe, prompt, **settings)
        if full is prompt:  # It came from here, so it is small already.
            return full
        caps = SIZE if getattr(full, "timesteps", None) else SIZE | {"num_inference_steps": STEPS}
        return real(pipe, prompt, **settings | {name: min(cap, getattr(full, name)) for name, cap in caps.items()})

    return mock.patch.object(vcore.Pipeline, "request", request)


class Reader:
    """Works in the current folder. `home` is the package that the page belongs to, and `folder` a checkpoint."""

    def __init__(self, home, folder, cli, commands, pip_install, rules=Vcore):
        placeholders = {"MODEL": MODEL, "FOLDER": str(folder)}
        self.folder, self.vcore = folder, rules(cli, commands, placeholders)
        self.programs = Programs(home, self.vcore, pip_install).by_name()
        self.variables = {"__name__": "snippet", "vcore": vcore, "pipe": vcore.Pipeline(MODEL), **placeholders}
        shutil.copytree(ROOT / "recipes", "recipes")
        for package in ROOT.glob("*/*/pyproject.toml"):  # For the shell's globs.
            package.parent.relative_to(ROOT).mkdir(parents=True)

    def follow(self, snippet):
        if excerpt := re.match(r"# ((?:core|plugins|examples|recipes)/\S+)\n(.*)", snippet.code, re.S):
            for piece in excerpt[2].split("# ..."):
                assert stripped(piece) in stripped((ROOT / excerpt[1]).read_text()), (
                    f"{excerpt[1]} does not hold {piece}"
                )
        elif snippet.language in ("sh", "bash"):
            run_script(snippet.code, self.programs)
        elif snippet.language == "python":
            self.python(snippet.code)
        elif snippet.language in ("csv", "tsv", "jsonl"):
            self.table(snippet)
        elif snippet.language in PARSERS:
            self.settings(snippet)
        else:
            raise AssertionError(f"no rule for a snippet in the language {snippet.language!r}")
        for video in Path().glob("*.mp4"):  # Snippets that show two ways to do one thing may use the same name.
            video.unlink()

    def python(self, code):
        model = next(iter(re.findall(r'(?:load|Pipeline)\(\s*"([^"]+)"', code)), MODEL)
        saved = re.findall(r'\.save\("([^"]+)"', code)
        for keyword, name in re.findall(r'(?:(\w+)=)?"([\w./-]+\.(?:safetensors|png|jpg|json))[:@\d.]*"', code):
            if name.endswith(".safetensors"):
                weights = inputs.single_file if keyword.startswith("transformer") else inputs.lora
                provide(inputs.latents if ".latents." in name else weights, name, model)
            elif name not in saved:
                provide(inputs.strategy if name.endswith(".json") else inputs.image, name, model)
        with small_requests():
            exec(code, self.variables)
        for name in saved:
            assert all(shape_of(name))

    def table(self, snippet):
        """A list of clips if it names videos, and otherwise of prompts."""
        (folder := Path(f"table-{snippet.line}")).mkdir()
        (file := folder / f"rows.{snippet.language}").write_text(snippet.code)
        videos = re.findall(r"[\w./-]+\.mp4", snippet.code)
        for name in videos:
            provide(inputs.footage, folder / name, None)
        for name in re.findall(r"[\w./-]+\.(?:png|jpg)", snippet.code):
            provide(inputs.image, folder / name, None)
        for name in re.findall(r"[\w./-]+\.safetensors", snippet.code):
            provide(inputs.lora, folder / name, "Wan-AI/Wan2.2-TI2V-5B-Diffusers")
        if videos:
            self.vcore(["prepare", str(file), "-m", MODEL, "-o", str(folder / "set"), "--num-frames", "5"])
            assert not any(skipped.read_text() for skipped in folder.glob("set/skipped.jsonl"))
        else:
            assert self.vcore.plan(["run", "--prompts", file, "-m", "Wan-AI/Wan2.2-TI2V-5B-Diffusers"])

    def settings(self, snippet):
        """A checkpoint's `vcore.json`, or a config for training or for `vcore run`. A dry run reads it."""
        values, file = PARSERS[snippet.language](snippet.code), Path(f"shown.{snippet.language}")
        file.write_text(snippet.code)
        if snippet.language == "json" and "`vcore.json`" in snippet.introduction:
            folder = shutil.copytree(self.folder, f"checkpoint-{snippet.line}")
            file.rename(Path(folder, "vcore.json"))
            plan = self.vcore.plan(["run", "a fox", "-m", folder])
            assert all(plan[name] == values[name] for name in values.keys() & {*SIZE, "attention"})
            return
        self.vcore.config = file
        if TRAINING_KEYS & values.keys():
            method = "dmd2" if "roles" in values else "finetune"
            required = {
                "model": MODEL,
                "method": method,
                "data": "stand-in-set",
                "output": "stand-in-run",
                "steps": 9999,
            }
            lacking = [] if "extends" in values else [f"{k}={v}" for k, v in required.items() if k not in values]
            self.vcore.plan_training(["train", str(file), *lacking])
        else:
            for name in re.findall(r"strategy\W+([\w./-]+\.json)", snippet.code):
                provide(inputs.strategy, name, values.get("model"))
            for name in re.findall(r"[\w./-]+\.safetensors", snippet.code):
                provide(inputs.lora, name, values.get("model"))
            assert self.vcore.plan(["run", "a fox", "--config", file])

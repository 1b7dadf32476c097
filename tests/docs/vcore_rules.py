"""How each of vcore's commands gets its inputs, is made small, and shows that it did its work."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

from safetensors.torch import load_file

from tests.docs import inputs
from tests.docs.flags import capped, command_of, model_flags, normalised, value, values, without
from tests.docs.inputs import SIZE, STEPS, provide
from vcore.media.read import read_frames
from vcore_train.config_file import load_config

SIZE_FLAGS = {f"--{name.replace('_', '-')}": cap for name, cap in SIZE.items()}
STEP_FLAGS = {"--steps": STEPS}
# A dry run may refuse these for want of a GPU, and for nothing else. The command then runs without them.
NEED_A_GPU = ("--quantize", "--max-memory", "--kernels", "--device")
# These are checked by a dry run, where the command has one.
RANKS = ("--num-gpus", "--sp-size", "--tp-size")
INPUT_FLAGS = {
    ("--lora", "--lora-path"): inputs.lora,
    ("--transformer", "--transformer-2"): inputs.single_file,
    ("--image", "--image-path", "--last-image", "--reference-image", "--mask"): inputs.image,
    ("--video", "--extend"): inputs.source_clip,
    ("--interpolator",): inputs.interpolator,
    ("--upscaler",): inputs.upscaler,
    ("--prompts",): inputs.prompts,
    ("--text-encoder",): inputs.part_file("text_encoder"),
    ("--vae",): inputs.part_file("vae"),
}
COMFYUI_FOLDERS = {"-m": "diffusion_models", "--transformer": "diffusion_models", "--lora": "loras"}


def model_of(arguments):
    return value(arguments, "-m", "--model", "--model-path", default="demo")


def output_of(arguments, default=None):
    return Path(value(arguments, "-o", "--output", "--output-path", "--output-dir", default=default))


def shape_of(video):
    frames = list(read_frames(Path(video)))
    return len(frames), *frames[0].shape[:2]


class Vcore:
    """Takes the arguments of `vcore`, and returns what it printed. `config` is the file of the page's last config."""

    def __init__(self, cli, commands, placeholders):
        self.cli, self.commands, self.placeholders, self.config = cli, commands, placeholders, None
        self.new_commands = set()

    def __call__(self, arguments):
        arguments = [self.placeholders.get(word, word) for word in normalised(arguments)]
        if arguments[0] in self.new_commands:
            return self.call(*arguments)
        command = command_of(arguments, self.commands)
        unknown = {word for word in arguments if word.startswith("--")} - self.commands[command]
        unknown -= model_flags() if command == ("run",) else set()
        assert not unknown, f"vcore {' '.join(command)} has no {unknown}"
        if {"--help", "--version"} & {*arguments}:
            return self.prints(arguments)
        rule = "_".join(command).replace("-", "_")
        assert hasattr(self, rule), f"no rule for vcore {' '.join(arguments)}"
        for flag in {*NEED_A_GPU} & {*arguments}:
            code, _, err = self.cli("run", "a fox", flag, value(arguments, flag), "--dry-run")
            assert code == 0 or re.search("GPU|CUDA|compute capability|cuda.* is not available", err), err
        self.provide_inputs(arguments)
        return getattr(self, rule)(without(arguments, *NEED_A_GPU))

    def call(self, *arguments):
        code, out, err = self.cli(*arguments)
        assert code == 0, f"vcore {' '.join(map(str, arguments))}\n{err}"
        return out

    def plan(self, arguments):
        return json.loads(self.call(*arguments, "--dry-run"))

    def prints(self, arguments):
        out = self.call(*arguments)
        assert out.strip()
        return out

    plugins = doctor = quantize = prints

    def provide_inputs(self, arguments):
        def placed(flag, name):
            tree = value(arguments, "--models-dir", default="")
            return f"{tree}/models/{COMFYUI_FOLDERS[flag]}/{name}" if tree and flag in COMFYUI_FOLDERS else name

        if (model := model_of(arguments)).endswith(".safetensors"):
            provide(inputs.whole_dit, model := placed("-m", model), None)
        for flags, make in INPUT_FLAGS.items():
            for name in values(arguments, *flags) if arguments[0] != "train" else ():  # Its --lora is a switch.
                provide(make, placed(flags[0], name), model)
        for name, _, file in (setting.partition("=") for setting in values(arguments, "--set")):
            if name == "attention.strategy":
                provide(inputs.strategy, file, model_of(arguments))
        for name in values(arguments, "--config"):
            self.provide_config(name)

    def provide_config(self, name):
        assert Path(name).exists() or self.config, f"the page shows no config that {name} could be"
        provide(lambda path, _: shutil.copy(self.config, path), name, None)

    def run(self, arguments):
        if {*SIZE_FLAGS, *STEP_FLAGS, *RANKS, "--dry-run"} & {*arguments}:
            assert self.plan(arguments)  # At the size that the page gives.
        arguments = capped(without(arguments, *RANKS), SIZE_FLAGS)
        if self.cli(*capped(arguments, STEP_FLAGS), "--dry-run")[0] == 0:  # Few-step models keep their own.
            arguments = capped(arguments, STEP_FLAGS)
        plans = self.plan(arguments)
        plans = plans if isinstance(plans, list) else [plans]
        if "--dry-run" in arguments:
            return json.dumps(plans)
        out = self.call(*arguments)
        for plan, line in zip(plans, out.splitlines(), strict=True):
            assert f"{value(arguments, '--attention', default=plan['attention'])} attention" in line
            assert shape_of(line.rpartition(" | ")[2]) == (plan["num_frames"], plan["height"], plan["width"])
            assert output_of(arguments, "").stem in line
        return out

    def serve(self, arguments):
        """It would never return, so only its flags and settings are checked."""
        with (
            mock.patch("vcore_serve.server.run_server") as served,
            mock.patch("vcore_serve.supervisor.run_worker") as worked,
        ):
            out = self.call(*arguments)
        assert served.called or worked.called
        return out

    worker = serve

    def comfyui(self, arguments):
        Path(arguments[1], "custom_nodes").mkdir(parents=True)
        return self.prints(arguments)

    def decode(self, arguments):
        provide(inputs.latents, arguments[1], None)
        out = self.call(*arguments)
        video = output_of(arguments, arguments[1].replace(".latents.safetensors", ".mp4"))
        assert shape_of(video) == (SIZE["num_frames"], SIZE["height"], SIZE["width"])
        return out

    def compare(self, arguments):
        for name in arguments[1:3]:
            provide(inputs.video, name, None)
        return self.prints(arguments)

    def lora_convert(self, arguments):
        provide(inputs.lora, arguments[2], model_of(arguments))
        out, output = self.call(*arguments), output_of(arguments)
        assert load_file(output / "adapter_model.safetensors" if output.is_dir() else output)
        return out

    def sta_calibrate(self, arguments):
        out = self.call(*capped(arguments, SIZE_FLAGS | STEP_FLAGS))
        assert json.loads(output_of(arguments, "strategy.json").read_text())["windows"]
        return out

    def teacache_fit(self, arguments):
        out = self.call(*capped(arguments, SIZE_FLAGS | STEP_FLAGS))
        assert json.loads(output_of(arguments, "teacache.json").read_text())["teacache"]["coefficients"]
        return out

    def new_plugin(self, arguments):
        out = self.call(*arguments)
        assert Path(arguments[1], "pyproject.toml").is_file()
        self.new_commands.add(f"{arguments[1]}-checkpoint")  # A new model's, once the page has installed it.
        return out

    def demo_prompts(self, arguments):
        return self.prints(capped(arguments, {"--count": 2}))

    def demo_clips(self, arguments):
        out = self.call(*capped(arguments, {"--count": 1}))
        [clip] = Path(arguments[2]).glob("*.mp4")
        assert clip.with_suffix(".txt").read_text()
        return out

    def prepare(self, arguments):
        source = Path(arguments[1])
        provide(inputs.prompts if source.suffix else inputs.clips, source, None)
        has_clips = source.is_dir() or ".mp4" in source.read_text()
        if "--trajectories" in arguments:
            arguments = capped(arguments, SIZE_FLAGS | STEP_FLAGS)
        elif has_clips and "--text-only" not in arguments:
            arguments = capped(arguments, SIZE_FLAGS)
        out = self.call(*without(arguments, *RANKS))
        assert any(output_of(arguments).glob("*.parquet"))
        return out

    def plan_training(self, arguments):
        """Makes the sets that the config names, and returns it once a dry run has passed."""
        self.provide_config(arguments[1])
        config = load_config(Path(arguments[1]), [word for word in arguments[2:] if "=" in word])
        source = ["stand-in.txt", "--trajectories"] if config.method == "ode-init" else ["stand-in-clips"]
        for data in config.data:
            provide(lambda path, model: self.prepare(["prepare", *source, "-m", model, "-o", path]), data, config.model)
        if config.validation and config.validation.file:
            provide(inputs.prompts, config.validation.file, None)
        assert self.plan(arguments)["roles"]
        return config

    def train_without_a_config(self, arguments):
        provide(inputs.clips, value(arguments, "--data"), None)
        assert self.plan(arguments)["inputs_to_prepare"]
        small = {**SIZE, "steps": 2, "validation.settings.num_inference_steps": STEPS}
        out = self.call(*arguments, *(f"{name}={setting}" for name, setting in small.items()))
        assert (output_of(arguments) / "report.html").is_file()
        return out

    def train(self, arguments):
        if arguments[1] == "--data":
            return self.train_without_a_config(arguments)
        config = self.plan_training(arguments)
        if {*RANKS, "--dry-run"} & {*arguments}:
            return ""
        small = {"steps": 2, "batch_size": 1, "micro_batch_size": 1, **({"ema.start": 0} if config.ema else {})}
        if config.method in ("dmd2", "self-forcing"):
            small |= {"method.student_interval": 1}
            small |= {} if config.method_options.get("rollout") == "data_latent" else SIZE
        kept = [word for word in arguments if word.partition("=")[0] not in small]
        out = self.call(*kept, *(f"{name}={setting}" for name, setting in small.items()))
        assert (config.output / "export/model_index.json").is_file()
        return out

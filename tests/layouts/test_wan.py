"""Wan's original repositories and single files make what the same weights make in diffusers' layout."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import vcore
from tests.helpers import SMALL, SMALL_FLAGS, edit_json, error, picture
from tests.layouts.wan import CLIP, KINDS, UMT5
from tests.lora.files import base_weights, factors, save
from tests.quant.files import save_comfy, save_gguf
from vcore._engine.latents import Undecoded
from vcore.checkpoint._tree import Tree
from vcore.digests import file_digest
from vcore.errors import OutOfMemory
from vcore.media.comment import read_settings

BASES = {
    "t2v": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "i2v": "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
    "flf2v": "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers",
    "vace": "Wan-AI/Wan2.1-VACE-1.3B-diffusers",
    "ti2v": "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    "experts": "Wan-AI/Wan2.2-T2V-A14B-Diffusers",
}
INPUTS = {"i2v": ["image"], "ti2v": ["image"], "flf2v": ["image", "last_image"]}


def made(model, kind="t2v", **options):
    settings = SMALL | {"width": 64, "flow_shift": 3, "guidance_scale": 2, "negative_prompt": ""}
    settings |= dict.fromkeys(INPUTS.get(kind, ()), picture(32, 64))
    return vcore.Pipeline(model, device="cpu", **options).generate("a red ball", **settings)


def assert_same(ours, expected):
    assert torch.equal(ours.latents, expected.latents) and np.array_equal(ours.frames, expected.frames)


def write(path, tensors, prefix=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({prefix + name: x.clone() for name, x in tensors.items()}, path)
    return path


@pytest.mark.parametrize("kind", KINDS)
def test_an_original_repository_and_single_files(wan, hub, tmp_path, kind):
    both = wan(kind)
    expected = made(both.diffusers, kind)
    assert_same(made(both.original, kind), expected)
    hub[BASES[kind]] = both.diffusers
    dits = [write(tmp_path / f"{n}.safetensors", dit, "model.diffusion_model.") for n, dit in enumerate(both.dits)]
    files = {"text_encoder": both.original / UMT5, "vae": next(both.original.glob("*VAE.pth"))}
    files |= {"image_encoder": both.original / CLIP} if (both.original / CLIP).exists() else {}
    assert_same(made(dits[0], kind, transformer_2=(*dits, None)[1], **files), expected)
    assert hub.weights_sent == [] and "tokenizer/tokenizer.json" in hub.sent


def test_the_hub_supplies_only_what_is_missing(wan, hub, tmp_path):
    both, hub[BASES["t2v"]] = wan(), wan().diffusers
    expected, vae = made(both.diffusers), torch.load(both.original / "Wan2.1_VAE.pth")
    whole = {f"model.diffusion_model.{name}": x for name, x in both.dits[0].items()}
    whole |= {f"vae.{name}": x for name, x in vae.items()}
    text = {
        f"text_encoders.umt5xxl.transformer.{n}": x for n, x in base_weights(both.diffusers, "text_encoder").items()
    }
    text["text_encoders.umt5xxl.logit_scale"] = torch.ones(())
    assert_same(made(write(tmp_path / "all.safetensors", whole | text)), expected)
    assert hub.weights_sent == []
    with pytest.raises(vcore.VcoreError, match=r"missing tensors: blocks\.1\.norm3\.bias"):
        made(write(tmp_path / "cut.safetensors", {n: x for n, x in whole.items() if "1.norm3.bias" not in n}))
    assert hub.weights_sent == []
    assert_same(made(write(tmp_path / "most.safetensors", whole)), expected)
    assert hub.weights_sent == ["text_encoder/model.safetensors"]
    assert_same(made(next(both.diffusers.glob("transformer/*.safetensors"))), expected)


@pytest.mark.parametrize(
    "writer", [lambda *x: save_gguf(*x, ["Q8_0"]), lambda *x: save_comfy(*x, ["fp8"])], ids=["gguf", "fp8"]
)
def test_a_quantised_file_is_recognised(wan, hub, tmp_path, writer):
    hub[BASES["t2v"]] = wan().diffusers
    values = write(tmp_path / "wide.safetensors", writer(tmp_path / "low", wan().dits[0]))
    assert error(made(tmp_path / "low").latents, made(wan().diffusers, transformer=values).latents) < 1e-5


def test_an_original_repository_by_its_hub_id(wan, hub):
    hub["Wan-AI/Wan2.1-I2V-14B-720P"] = wan("i2v").original
    pipe = vcore.Pipeline("Wan-AI/Wan2.1-I2V-14B-720P")
    assert (pipe.defaults().height, pipe.defaults().flow_shift, hub.weights_sent) == (720, 5, [])
    assert pipe.model.spec.dit.image_dim == 1280 and pipe.checkpoint.config("text_encoder/config.json")["d_ff"] == 10240
    pipe.checkpoint.fetch(
        [
            x
            for part in ("transformer", "text_encoder", "vae", "image_encoder")
            for x in pipe.checkpoint.weight_files(part)
        ]
    )
    assert_same(made("Wan-AI/Wan2.1-I2V-14B-720P", "i2v"), made(wan("i2v").diffusers, "i2v"))


def test_one_expert_runs_alone(wan, hub, tmp_path, caplog):
    both, hub[BASES["t2v"]] = wan("experts"), wan("experts").diffusers
    low = write(tmp_path / "wan2.2_t2v_low_noise_14B_fp16.safetensors", both.dits[1])
    expected = made(both.diffusers, transformer=low)
    assert_same(made(low), expected)
    assert "one of two experts" in caplog.text
    pairs = factors(base_weights(both.diffusers), ["proj_out"])
    vcore.Pipeline(low, lora=[save(tmp_path / f"ink_{name}_noise.safetensors", pairs) for name in ("high", "low")])
    assert "high_noise.safetensors is for the other" in caplog.text and caplog.text.count("for the other") == 1
    shutil.rmtree((original := shutil.copytree(both.original, tmp_path / "original")) / "high_noise_model")
    assert_same(made(original), expected)
    shutil.rmtree((folder := shutil.copytree(both.diffusers, tmp_path / "diffusers")) / "transformer")
    edit_json(folder / "model_index.json", transformer=[None, None])
    assert_same(made(folder), expected)
    vcore.Pipeline(both.diffusers, transformer=low, transformer_2=shutil.copy(low, tmp_path / "high.safetensors"))
    assert "are swapped" in caplog.text
    vcore.Pipeline(both.diffusers, transformer=shutil.copy(low, tmp_path / "t2v_low.sft"))
    assert "t2v_low.sft is the low-noise expert" in caplog.text
    vcore.Pipeline(both.diffusers, transformer_2=tmp_path / "high.safetensors")
    assert "high.safetensors is the high-noise expert" in caplog.text


def test_a_comfyui_folder_supplies_files_by_name_and_a_video_runs_again(wan, hub, cli, tmp_path):
    both, models, hub[BASES["t2v"]] = wan(), tmp_path / "ComfyUI/models", wan().diffusers
    text, vae = base_weights(both.diffusers, "text_encoder"), torch.load(both.original / "Wan2.1_VAE.pth")
    write(models / "unet/Wan/mine.safetensors", both.dits[0])
    write(models / "text_encoders/umt5_xxl_fp16.safetensors", text | {"spiece_model": torch.ones(9, dtype=torch.uint8)})
    write(models / "vae/wan_2.1_vae.safetensors", vae)
    write(models / "vae/wan2.2_vae.safetensors", vae | {"larger": torch.ones(99)})
    (models / "loras").mkdir()
    lora = save(models / "loras/style/ink.safetensors", factors(base_weights(both.diffusers), ["proj_out"]))
    run = "run", "a ball", *SMALL_FLAGS, "--seed", 0, "--flow-shift", 3, "--guidance-scale", 1, "--lora"
    code, _, err = cli(*run, "ink:0.5", "--models-dir", models.parent, "-m", r"Wan\mine.safetensors", "-o", "a.mp4")
    assert code == 0 and "vae from wan_2.1_vae.safetensors; the rest from Wan-AI/" in err and hub.weights_sent == []
    settings = read_settings(tmp_path / "work/a.mp4")
    assert settings["model"] == "mine.safetensors" and str(tmp_path) not in json.dumps(settings)
    assert cli("run", "--config", "a.mp4", "--models-dir", models, "--device", "cpu", "-o", "b.mp4")[0] == 0
    assert (tmp_path / "work/a.mp4").read_bytes() == (tmp_path / "work/b.mp4").read_bytes()
    pipe = vcore.Pipeline("mine", models_dir=models, device="cpu")
    assert pipe.request("a ball", lora="style/ink.safetensors").lora[0].file == str(lora)

    shutil.copy(lora, models / "loras/style/ink.sft")
    assert (
        "ink could be loras/style/ink.safetensors, loras/style/ink.sft" in cli(*run, "ink", "--models-dir", models)[2]
    )
    assert "Did you mean 'mine.safetensors'" in cli(*run[:-1], "--models-dir", models, "-m", "mein.safetensors")[2]
    assert "not ComfyUI's models folder" in cli(*run[:-1], "--models-dir", tmp_path / "work")[2]


def test_links_in_a_comfyui_folder(tmp_path):
    file = write(tmp_path / "loras/wan/ink.safetensors", {"x": torch.ones(1)})
    for name, target in {"up": tmp_path, "here": file.parent, "pen.safetensors": file, "../new": file.parent}.items():
        (file.parent / name).symlink_to(target)
    tree = Tree(tmp_path)
    assert all(file.samefile(tree.find("lora", name)) for name in ("ink", "pen", "wan/pen", "new/ink"))
    assert sum(folder.is_relative_to(tmp_path / "loras") for folder in tree.folders()) == 3


def test_a_rerun_tells_files_of_one_name_apart_and_takes_another_model(wan, hub, cli, tmp_path):
    hub[BASES["t2v"]], flags = wan().diffusers, ("--models-dir", tmp_path, "--device", "cpu")
    for scale in (1, 2):
        write(tmp_path / f"unet/{scale}/dit.safetensors", {name: scale * x for name, x in wan().dits[0].items()})
    digests = [file_digest(tmp_path / f"unet/{scale}/dit.safetensors") for scale in (1, 2)]
    for scale in (1, 2):
        assert cli("run", "a ball", *SMALL_FLAGS, *flags, "-m", f"{scale}/dit", "-o", f"{scale}.mp4")[0] == 0
    for again, digest in ((["1.mp4"], digests[0]), (["2.mp4"], digests[1]), (["1.mp4", "-m", "2/dit"], digests[1])):
        assert json.loads(cli("run", *flags, "--dry-run", "--config", *again)[1])["transformer"]["sha256"] == digest


def test_decoding_records_its_own_vae(wan, tmp_path):
    both, file = wan(), tmp_path / "a.latents.safetensors"
    first = vcore.Pipeline(both.diffusers, device="cpu", vae=both.original / "Wan2.1_VAE.pth")
    video = first.generate("a ball", **SMALL)
    Undecoded({"video": video.latents}, "", video.settings).save(OutOfMemory("full"), tmp_path / "a")
    assert first.decode(file).settings["vae"] == video.settings["vae"]
    assert "vae" not in vcore.Pipeline(both.diffusers, device="cpu").decode(file).settings


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_mistakes(wan, hub, tiny, tmp_path):
    both, dit = wan(), write(tmp_path / "dit.safetensors", wan().dits[0])

    def refused(message, model=dit, **options):
        with pytest.raises(vcore.VcoreError, match=message):
            vcore.Pipeline(model, **options).check_files()

    refused("needs the tokenizer and the settings of Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    hub[BASES["t2v"]] = both.diffusers
    refused("not a DiT that an installed plugin knows", both.original / UMT5)
    refused(r"cannot read .*absent\.safetensors", "folder/absent.safetensors")
    refused(
        "Wan S2V", write(tmp_path / "s2v.safetensors", both.dits[0] | {"casual_audio_encoder.weights": torch.ones(1)})
    )
    refused("leave out transformer", transformer=shutil.copy(dit, tmp_path / "other.safetensors"))
    refused("a revision goes with a hub id", revision="main")
    refused("has no text_encoder_2", text_encoder_2=both.original / UMT5)
    refused(r"Wan2\.2_VAE\.pth, for the vae of Wan-AI", vae=wan("ti2v").original / "Wan2.2_VAE.pth")
    torch.save({"conv1.weight": Planted(tmp_path / "ran")}, pickled := tmp_path / "vae.pth")
    refused("could run code", vae=pickled)
    assert not (tmp_path / "ran").exists()
    for state in ({"generator_ema": both.dits[0]}, {"conv1.weight": torch.ones(2, device="meta")}):
        torch.save(state, pickled)
        refused(f"holds no weights by name. It has {next(iter(state))}", vae=pickled)
    refused(r"cannot read .*absent\.pt", "folder/absent.pt")
    pickled.write_bytes((both.original / UMT5).read_bytes()[:5000])
    refused("damaged or truncated", vae=pickled)
    ((original := shutil.copytree(both.original, tmp_path / "original")) / UMT5).unlink()
    refused(f"{UMT5} is missing", original)


def test_the_fingerprint_follows_an_original_repositorys_files(wan, tmp_path):
    folder = shutil.copytree(wan().original, tmp_path / "original")
    prints = {vcore.Pipeline(folder).checkpoint.fingerprint()}
    assert prints == {vcore.Pipeline(wan().original).checkpoint.fingerprint()}
    torch.save({name: x + 1 for name, x in torch.load(folder / UMT5).items()}, folder / UMT5)
    prints.add(vcore.Pipeline(folder).checkpoint.fingerprint())
    shard = next(folder.glob("*.safetensors"))
    save_file({name: x + 1 for name, x in load_file(shard).items()}, shard)
    assert len({*prints, vcore.Pipeline(folder).checkpoint.fingerprint()}) == 3

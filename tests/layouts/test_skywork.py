import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import vcore
from tests.helpers import picture
from tests.wan.games import ACTIONS, CONFIG, SIZE, random_weights, save_game

# The files of Skywork/Matrix-Game-2.0, and the keys of each model.
FILES = {
    "base": ("base_distilled_model/config.json", "base_distill.safetensors", 4),
    "gta": ("gta_distilled_model/config.json", "gta_keyboard2dim.safetensors", 2),
    "foundation": ("base_model/base_config.json", "diffusion_pytorch_model.safetensors", 6),
}


def config_of(game):
    return CONFIG | {"image_dim": 160, "action_config": ACTIONS | {"keyboard_dim_in": FILES[game][2]}}


@pytest.fixture(scope="module")
def repository(wan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("skywork")
    for file in (*wan("i2v").original.glob("*VAE.pth"), *wan("i2v").original.glob("models_clip*")):
        shutil.copy(file, folder)
    for game, (config, weights, _) in FILES.items():
        (file := folder / config).parent.mkdir()
        file.write_text(json.dumps(config_of(game)))
        prefix = "" if game == "foundation" else "model."
        save_file(
            {prefix + name: x.clone() for name, x in random_weights(config_of(game)).items()}, file.with_name(weights)
        )
    return folder


@pytest.mark.parametrize("game", FILES)
def test_each_game_gives_the_frames_that_it_does_in_fastvideos_layout(game, repository, wan, tmp_path):
    converted = save_game(tmp_path, config_of(game), causal=game != "foundation", dialect="fastvideo")
    for part in ("vae", "image_encoder"):
        shutil.rmtree(converted / part)
        shutil.copytree(wan("i2v").diffusers / part, converted / part)
    settings = {"image": picture(), "actions": torch.ones(5, FILES[game][2]), "seed": 0, **SIZE}
    settings |= {"sampler": "euler", "num_inference_steps": 1} if game == "foundation" else {}
    options = {} if game == "base" else {"game": game}
    ours = vcore.load(repository, device="cpu", model_options=options).generate(**settings)
    assert (ours.frames == vcore.load(converted, device="cpu").generate(**settings).frames).all()


def test_the_hub_sends_one_games_weights(repository, hub, tmp_path):
    hub["Skywork/Matrix-Game-2.0"] = folder = shutil.copytree(repository, tmp_path / "published")
    (folder / "model_index.json").write_text('{"_class_name": "MatrixGame2I2VPipeline"}')
    pipe = vcore.Pipeline("Skywork/Matrix-Game-2.0", model_options={"game": "gta"}, device="cpu")
    assert pipe.defaults().sampler == "causal" and list(pipe.model.live().keys) == ["forward", "back"]
    pipe.checkpoint.fetch(pipe.checkpoint.weight_files("transformer"))
    assert hub.weights_sent == ["gta_distilled_model/gta_keyboard2dim.safetensors"]
    with pytest.raises(vcore.VcoreError, match="has only base, gta"):
        vcore.Pipeline(folder, model_options={"game": "templerun"})

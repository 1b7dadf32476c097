import shutil

import pytest
from diffusers import ModularPipeline

import vcore
from tests.helpers import SMALL, picture
from tests.train import runs


def save_modular(source, folder):
    pipe = ModularPipeline.from_pretrained(str(source))
    pipe.load_components()
    pipe.save_pretrained(str(folder))
    assert not (folder / "model_index.json").exists()
    return folder


@pytest.mark.parametrize("variant", ["t2v", "i2v", "t2v-experts", "i2v-experts"])
def test_a_modular_pipeline_runs_as_the_ordinary_one(tiny, tmp_path, variant):
    settings = SMALL | ({"image": picture(32, 48)} if "i2v" in variant else {})
    folder = save_modular(tiny(variant), tmp_path / "saved").rename(tmp_path / "moved")
    ours, usual = (vcore.Pipeline(x, device="cpu").denoise("a ball", **settings) for x in (folder, tiny(variant)))
    assert ours.equal(usual)


def test_it_trains_and_its_export_gives_diffusers_the_trained_weights(tiny, tmp_path):
    folder = save_modular(tiny(), tmp_path / "modular")
    export, usual = runs.train(folder, tmp_path / "a", steps=1), runs.train(tiny(), tmp_path / "b", steps=1)
    assert (
        vcore.Pipeline(export, device="cpu")
        .denoise("a", **SMALL)
        .equal(vcore.Pipeline(usual, device="cpu").denoise("a", **SMALL))
    )
    theirs = ModularPipeline.from_pretrained(str(export))
    theirs.load_components(["transformer"])
    assert runs.same(theirs.transformer.state_dict(), runs.weights(export))

    shutil.rmtree(export / "vae")
    with pytest.raises(vcore.VcoreError, match="takes its vae from"):
        vcore.Pipeline(export)

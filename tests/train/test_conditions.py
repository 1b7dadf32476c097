"""Dropout of captions and pictures, the share of uniform timesteps, and the check of stored latents."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import vcore
from tests.train import runs
from tests.train.sets import SIZE_FLAGS, fastvideo_row, floats, open_set, write_folder, write_rows
from tests.train.test_finetune import drawn


@pytest.mark.parametrize("variant", ["i2v", "ti2v"])
def test_the_three_cases_of_dropout_exclude_each_other(tiny, tmp_path, variant):
    latents = floats(12 if variant == "ti2v" else 4, 2, 4, 6)
    columns = {"vae_latent": latents, "first_frame_latent": latents, "clip_feature": floats(17, 16)}
    write_rows(tmp_path / "set/rows.parquet", [fastvideo_row(**columns)])
    shares = {"caption_dropout": 0.1, "image_dropout": 0.2, "joint_dropout": 0.3}
    trainer = runs.trainer_of(tiny(variant), tmp_path, batch_size=500, **shares)
    rows = runs.first_batch(trainer).condition
    kinds = [
        (len(row["text_embedding"]) == 3, bool(row.get("first_frame_latent", torch.zeros(1)).any())) for row in rows
    ]
    expected = {(False, True): 50, (True, False): 100, (False, False): 150, (True, True): 200}
    assert Counter(kinds) == pytest.approx(expected, abs=25)
    if variant == "i2v":
        seen, mixed = [], [rows[kinds.index((True, pictured))] for pictured in (True, False)]
        trainer.networks["student"].dit.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        trainer.networks["student"](torch.ones(2, 4, 2, 4, 6), torch.ones(2), mixed)
        assert seen[0][0, 4:8, 0].all() and not seen[0][1, 4:].any() and not mixed[1]["clip_feature"].any()


def test_dropout_that_cannot_be_is_refused(tiny, tmp_path):
    with pytest.raises(vcore.VcoreError, match="needs a model that reads a picture"):
        runs.trainer_of(tiny(), tmp_path, joint_dropout=0.1)
    with pytest.raises(vcore.VcoreError, match="add up to 1 at most"):
        runs.trainer_of(tiny(), tmp_path, caption_dropout=0.6, image_dropout=0.6)


def test_a_share_of_timesteps_is_uniform():
    timesteps, _ = drawn({"density": "logit_normal", "logit_std": 0.01, "uniform_share": 0.3})
    shares = torch.histc(timesteps, 5, 0, 1000) / len(timesteps)
    assert shares.tolist() == pytest.approx([0.06, 0.06, 0.76, 0.06, 0.06], abs=0.02)


def test_stored_latents_are_decoded_under_their_clips(tiny, tmp_path, cli):
    write_folder(tmp_path / "clips")
    assert cli("prepare", tmp_path / "clips", "-m", tiny(), "-o", tmp_path / "set", *SIZE_FLAGS)[0] == 0
    runs.train(tiny(), tmp_path, steps=1, check_latents=5)
    _, picture = (np.asarray(Image.open(file)) for file in sorted(tmp_path.glob("out/previews/*/*.png")))
    row, pipe = open_set(tiny(), tmp_path / "set").row(1).tensors, vcore.Pipeline(tiny(), device="cpu")
    frames = np.concatenate(list(pipe.decode(pipe.model.trainable().normalise(row["vae_latent"][None]))))
    assert np.array_equal(picture, np.vstack([np.hstack(row["thumbnails"].numpy()), np.hstack(frames[::2])]))

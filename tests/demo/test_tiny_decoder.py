import subprocess
import sys
from pathlib import Path

import numpy as np

import vcore
from vcore_demo import DECODER
from vcore_demo.judge import judge
from vcore_enhance.taehv.files import read_decoder


def test_it_shows_what_the_vae_does():
    video = vcore.load("demo").generate("a red ball bouncing in the snow", seed=100, num_inference_steps=6)
    frames = np.concatenate(list(vcore.Pipeline("demo", decoder=DECODER).decode(video.latents)))
    assert 10 * np.log10(255**2 / np.mean((frames.astype(float) - video.frames) ** 2)) > 28
    assert tuple(judge(frames).values()) == ("red", "bouncing", "snow")
    assert DECODER.stat().st_size < 1_000_000


def test_the_recipe_trains_another_of_its_layout(tmp_path):
    recipe, output = Path(__file__).parents[2] / "recipes/demo_taehv.py", tmp_path / "again.safetensors"
    subprocess.run([sys.executable, recipe, output, "--clips", "1", "--steps", "2", "--no-bfloat16"], check=True)
    assert read_decoder(output)[0] == read_decoder(DECODER)[0]

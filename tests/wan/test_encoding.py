"""The VAE's encoder keeps its precision beside a 16-bit DiT."""

import pytest
import torch

import vcore
from tests.helpers import DEVICE, error
from vcore.trainable import Encoders
from vcore_demo import FOLDER


def encoded(folder, pixels, dtype):
    pipe = vcore.Pipeline(folder, device=DEVICE, dtype=dtype)
    with torch.device("meta"):
        part = pipe.model.trainable().parts(pipe.runtime)["vae_encoder"]
    encoders = Encoders({"vae_encoder": part.load(pipe.checkpoint, pipe.runtime)}, pipe.runtime)
    with torch.no_grad():
        return pipe.model.trainable().normalise(pipe.model.trainable().encode_video(pixels, encoders))


@pytest.mark.parametrize("family", ["demo", "hunyuan", "stepvideo"])
def test_latents_are_within_three_thousandths_of_float32(family, request):
    folder = FOLDER if family == "demo" else request.getfixturevalue(family)
    coarse = torch.rand(1, 3, 3, 6, 6, generator=torch.Generator().manual_seed(0)) * 2 - 1
    pixels = torch.nn.functional.interpolate(coarse, (17, 32, 32), mode="trilinear")[0]
    assert error(encoded(folder, pixels, "bfloat16"), encoded(folder, pixels, "float32")) < 3e-3


def test_an_image_is_encoded_in_float32_too(tiny):
    assert vcore.load(tiny("i2v"), dtype="bfloat16").part("vae_encoder").dtype == torch.float32

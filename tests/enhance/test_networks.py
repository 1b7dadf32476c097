import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnxruntime
from onnx import TensorProto

import vcore
from tests.enhance.networks import interpolator, upscaler
from tests.helpers import SMALL, levels_apart
from tests.tasks.media import click, frames
from vcore import VcoreError
from vcore.media.inputs import Clip
from vcore.testing import check_stage
from vcore_enhance.network import Network
from vcore_enhance.upscale import enlarged


@pytest.fixture(scope="module")
def plain(tiny):
    return vcore.Pipeline(tiny(), device="cpu").generate("a", **SMALL).frames


@pytest.fixture(scope="module")
def doubling(tmp_path_factory):
    return upscaler(tmp_path_factory.mktemp("networks") / "2x.onnx")


def whole(file, planes):
    return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]).run(None, {"input": planes})[0]


@pytest.mark.parametrize(
    "form",
    [{}, {"time": ()}, {"time": (1, 1, "height", "width")}, {"time": None}, {"kind": TensorProto.FLOAT16}],
    ids=["number", "scalar", "plane", "channels", "float16"],
)
def test_new_frames_lie_between_the_old(tiny, plain, tmp_path, form):
    stages = {"interpolate": {"file": interpolator(tmp_path / "a.onnx", **form)}}
    video = vcore.Pipeline(tiny(), device="cpu", stages=stages).generate("a", **SMALL, interpolate_by=3)
    assert (len(video.frames), video.settings["fps"]) == (13, 48)
    assert np.array_equal(video.frames[::3], plain)
    assert levels_apart(video.frames[1::3], (plain[:-1] * (2 / 3) + plain[1:] / 3).round()) <= 1


def test_upscaling_is_the_networks_own_result_or_that_scaled_down(tiny, plain, doubling):
    pipe = vcore.Pipeline(tiny(), device="cpu", stages={"upscale": {"file": doubling}})
    expected = whole(doubling, plain[-1:].transpose(0, 3, 1, 2).astype(np.float32) / 255)[0].transpose(1, 2, 0)
    assert levels_apart(pipe.generate("a", **SMALL).frames[-1], (255 * expected.clip(0, 1)).round()) <= 1
    smaller = pipe.generate("a", **SMALL, upscale_by=1.5, bit_depth=10).frames
    assert smaller.shape == (5, 48, 72, 3) and smaller[-1].mean() / 65535 == pytest.approx(expected.mean(), abs=0.01)
    with pytest.raises(VcoreError, match="at most the 2 of 2x"):
        pipe.request("a", upscale_by=3)


@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([None, 24, 64]))
def test_tiles_leave_no_seams(doubling, height, width, fixed):
    file = upscaler(doubling.with_name("fixed.onnx"), shape=[1, 3, fixed, fixed]) if fixed else doubling
    planes = np.random.default_rng(0).random((1, 3, height, width), np.float32)
    assert np.allclose(enlarged(Network(file), planes, 2, 64), whole(doubling, planes), atol=1e-5)


def test_they_work_once_on_all_the_shots_and_keep_the_sound(tiny, doubling, tmp_path):
    stages = {"interpolate": {"file": interpolator(tmp_path / "a.onnx")}, "upscale": {"file": doubling}}
    pipe, clip = vcore.Pipeline(tiny("i2v-experts"), device="cpu", stages=stages), Clip(frames(4), 16, click(1, 0.1))
    video = pipe.generate(["a", "b"], extend=clip, num_frames=5, num_inference_steps=1)
    assert (video.frames.shape, video.settings["fps"], video.audio.shape) == ((23, 64, 96, 3), 32, (1, 12000))


@pytest.mark.parametrize("name", ["interpolate", "upscale"])
def test_they_conform(tiny, doubling, tmp_path, name):
    file, factor = (doubling, 1.5) if name == "upscale" else (interpolator(tmp_path / "a.onnx"), 3)
    check_stage(name, {"file": file}, varies={f"{name}_by": factor}, checkpoint=tiny())


def test_a_wrong_file_is_refused_before_any_work(tiny, doubling, tmp_path, monkeypatch):
    (tmp_path / "a.pth").write_bytes(b"PK\3\4")
    (tmp_path / "cut.onnx").write_bytes(doubling.read_bytes()[:500])
    for name, file, message in (
        ("upscale", tmp_path / "absent.onnx", "cannot read"),
        ("upscale", tmp_path / "a.pth", "export a .pth to ONNX"),
        ("upscale", tmp_path / "cut.onnx", "not a whole ONNX network"),
        ("upscale", interpolator(tmp_path / "a.onnx"), "To upscale"),
        ("interpolate", doubling, "two pictures and a time"),
    ):
        with pytest.raises(VcoreError, match=message):
            vcore.Pipeline(tiny(), stages={name: {"file": file}})
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(VcoreError, match="needs onnxruntime"):
        vcore.Pipeline(tiny(), stages={"upscale": {"file": doubling}})

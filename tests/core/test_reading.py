"""Files are read as players and viewers show them."""

import io
import json
import subprocess
import sys
import tracemalloc

import av
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.helpers import levels_apart
from vcore import VcoreError
from vcore.media import metrics
from vcore.media.image import is_still, read_image
from vcore.media.read import read_frames, timed_frames
from vcore.media.truncation import is_truncated

GREEN = (20, 200, 60)
# Kr and Kb of BT.601, BT.709 and BT.2020.
BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)


def encode(path, frames, codec, pixels, options=None, **tags):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 10)
        stream.height, stream.width, stream.pix_fmt = frames[0].height, frames[0].width, pixels
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        for frame in frames:
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def flat_video(path, signal, matrix, size=(32, 48), **tags):
    """One 10-bit frame of an R'G'B' signal from 0 to 1, made without FFmpeg's conversions."""
    (red, green, blue), (kr, kb) = signal, matrix
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    codes = 64 + 876 * luma, 512 + 448 * (blue - luma) / (1 - kb), 512 + 448 * (red - luma) / (1 - kr)
    frame = av.VideoFrame(*size[::-1], "yuv420p10le")
    for plane, code in zip(frame.planes, codes, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(code), "<u2"))
    return encode(path, [frame], "ffv1", "yuv420p10le", **tags)


def colour(path):
    return next(read_frames(path))[8, 8]


@pytest.mark.parametrize(
    ("size", "matrix", "tags"),
    [
        ((720, 1280), BT709, {}),
        ((536, 1280), BT709, {}),
        ((1280, 720), BT709, {}),
        ((576, 720), BT601, {}),
        ((720, 1280), BT601, {"colorspace": 6}),
    ],
)
def test_untagged_hd_is_bt709(tmp_path, size, matrix, tags):
    path = flat_video(tmp_path / "a.mkv", np.divide(GREEN, 255), matrix, size, **tags)
    assert levels_apart(colour(path), np.array(GREEN)) <= 2


def pq(nits):
    power = (nits / 10000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(nits):
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000) ** (-0.2 / 1.2)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(abs(12 * scene - 0.28466892)) + 0.55991073)


def in_bt2020(sdr):
    """An SDR colour's light, as a share of white, by BT.2087."""
    return [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]] @ np.divide(sdr, 255) ** 2.4


@pytest.mark.parametrize(("curve", "transfer"), [(pq, 16), (hlg, 18)])
@pytest.mark.parametrize("tags", [{"colorspace": 9, "color_primaries": 9}, {}])
def test_hdr_keeps_midtones_and_compresses_highlights(tmp_path, curve, transfer, tags):
    def shown(nits):
        return colour(flat_video(tmp_path / "a.mkv", curve(nits), BT2020, color_trc=transfer, **tags))

    for sdr in ((128, 128, 128), (180, 110, 80), (70, 160, 90)):
        assert levels_apart(shown(203 * in_bt2020(sdr)), np.array(sdr)) <= 3
    highlights = np.stack([shown(np.full(3, nits)) for nits in (203, 400, 1000)])
    assert levels_apart(highlights, np.array([[226] * 3, [241] * 3, [250] * 3])) <= 2


def test_a_wide_gamut_is_converted(tmp_path):
    signal = in_bt2020((180, 110, 80)) ** (1 / 2.4)
    path = flat_video(tmp_path / "a.mkv", signal, BT2020, colorspace=9, color_primaries=9)
    assert levels_apart(colour(path), np.array((180, 110, 80))) <= 2


def test_an_hdr_photo_is_tone_mapped(tmp_path):
    signal = tuple(round(255 * value) for value in hlg(203 * in_bt2020((180, 110, 80))))
    tags = {"color_primaries": 9, "transfer_characteristics": 18, "matrix_coefficients": 9, "full_range_flag": 1}
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), signal)).save(tmp_path / "a.hif", quality=95, **tags)
    assert levels_apart(np.array(read_image(tmp_path / "a.hif"))[8, 8], np.array((180, 110, 80))) <= 5


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("a.mov", "qtrle", "argb"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("a.mkv", "ffv1", "bgra"),
    ],
)
def test_a_transparent_video_lies_over_white(tmp_path, name, codec, pixels):
    rgba = np.full((32, 48, 4), (*GREEN, 255), np.uint8)
    rgba[:, :24, 3] = 0
    frames = [av.VideoFrame.from_ndarray(rgba, "rgba") for _ in range(3)]
    read = np.stack(list(read_frames(encode(tmp_path / name, frames, codec, pixels))))
    assert len(read) == 3
    assert levels_apart(read[:, 8, [8, 40]], np.array([[(255, 255, 255), GREEN]] * 3)) <= 4


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.gif", "a.avif"])
def test_an_animation_has_all_its_frames_at_their_times(tmp_path, name):
    first, *rest = frames = [Image.new("RGBA", (48, 32), (level, level, level, 255)) for level in (0, 100, 200)]
    for frame in frames:
        frame.paste((*GREEN, 0), (0, 0, 16, 16))
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=[50, 200, 100])
    path = (tmp_path / name).rename(tmp_path / "misnamed.jpg")
    assert not is_still(path)
    assert [frame.time for frame in timed_frames(path)] == pytest.approx([0, 0.05, 0.25])
    levels = np.stack(list(read_frames(path)))[:, 8, [4, 40], 0]
    assert levels_apart(levels, np.array([[255, 0], [255, 100], [255, 200]])) <= 4


def test_previews_and_fallback_pictures_are_not_frames(tmp_path):
    first, *rest = (Image.new("RGB", (48, 32), (level,) * 3) for level in (0, 100, 200))
    first.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=rest)
    first.save(tmp_path / "a.png", save_all=True, append_images=rest, default_image=True)
    assert [frame[0, 0, 0] for frame in read_frames(tmp_path / "a.jpg")] == [0]
    assert [frame[0, 0, 0] for frame in read_frames(tmp_path / "a.png")] == [100, 200]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("form", ["jpeg", "png", "webp", "avif", "tiff", "grey tiff", "RGBA tiff", "lzw tiff", "heic"])
def test_orientation_holds_in_every_format(tmp_path, form, orientation):
    stored = Image.fromarray(np.array([[0, 80], [160, 240]], np.uint8).repeat(32, 0).repeat(48, 1))
    stored = stored.convert({"grey tiff": "L", "RGBA tiff": "RGBA"}.get(form, "RGB"))
    stored.getexif()[0x0112] = orientation
    path, exif = tmp_path / f"a.{form.split()[-1]}", stored.getexif().tobytes()
    if form == "heic":
        pillow_heif.from_pillow(stored.copy()).save(path, exif=exif)
    else:
        stored.copy().save(path, exif=exif, **({"compression": "tiff_lzw"} if form == "lzw tiff" else {}))
    expected = np.array(ImageOps.exif_transpose(stored).convert("RGB"))
    for found in (np.array(read_image(path)), *read_frames(path)):
        assert found.shape == expected.shape
        assert levels_apart(found[8::16, 8::16], expected[8::16, 8::16]) <= 6


def test_a_heic_photo_starts_a_video_and_a_cut_one_is_refused(cli, tiny, tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), GREEN)).save(photo := tmp_path / "IMG.HEIC")
    flags = "-m", tiny("i2v"), "--height", 32, "--width", 32, "--num-frames", 5, "--steps", 1, "--device", "cpu"
    assert cli("run", "a ball", "--image", photo, *flags, "-o", "a.mp4")[0] == 0
    whole = photo.read_bytes()
    for length in (40, len(whole) - 20):
        photo.write_bytes(whole[:length])
        with pytest.raises(VcoreError, match="cannot read"):
            read_image(photo)


def test_images_need_neither_pyav_nor_the_heic_library(tmp_path):
    Image.new("RGB", (16, 16)).save(
        tmp_path / "a.gif", save_all=True, append_images=[Image.new("RGB", (16, 16), "red")]
    )
    script = "import sys, vcore.cli; sys.modules.update(av=None, pillow_heif=None); vcore.cli.main(sys.argv[1:])"
    command = [sys.executable, "-c", script, "compare", tmp_path / "a.gif", tmp_path / "a.gif"]
    assert b"2 frames" in subprocess.run(command, capture_output=True, check=True).stdout


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"movflags": "+faststart"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mov", {}),
        ("a.mkv", {}),
        ("a.avi", {}),
    ],
)
def test_a_truncated_video_is_an_error(tmp_path, name, options):
    noise = np.random.default_rng(0).integers(0, 256, (20, 32, 48, 3), np.uint8)
    frames = [av.VideoFrame.from_ndarray(pixels, "rgb24") for pixels in noise]
    whole = (path := encode(tmp_path / name, frames, "libx264", "yuv420p", options)).read_bytes()
    path.write_bytes(whole + b"a camera's own notes")
    assert len(list(read_frames(path))) == 20
    path.write_bytes(whole[: len(whole) * 2 // 3])
    with pytest.raises(VcoreError, match="is truncated"):
        list(read_frames(path))


class InMemory(bytes):
    def open(self, mode):
        return io.BytesIO(self)


@given(st.sampled_from([b"\0\0\0\x01mdat", b"\0\0\0\x08free", b"\x1a\x45\xdf\xa3", b"RIFF"]), st.binary(max_size=40))
def test_a_file_that_is_long_enough_stays_so_when_it_grows(head, rest):
    if not is_truncated(InMemory(start := head + rest + bytes(300))):
        assert not is_truncated(InMemory(start + bytes(300)))


@pytest.mark.parametrize("hidden", [GREEN, (255, 255, 255)])
def test_compare_sees_transparency_and_not_the_colour_under_it(cli, hidden):
    def equal(first, second):
        return json.loads(cli("compare", first, second, "--json")[1])["psnr"] is None

    Image.new("RGBA", (16, 16), (*hidden, 0)).save("clear.png")
    Image.new("RGBA", (16, 16), (9, 9, 9, 0)).save("also clear.png")
    Image.new("RGBA", (16, 16), (*hidden, 255)).save("opaque.png")
    Image.new("RGB", (16, 16), hidden).save("plain.png")
    assert not equal("clear.png", "opaque.png")
    assert not equal("plain.png", "clear.png")
    assert equal("clear.png", "also clear.png")
    assert equal("opaque.png", "plain.png")


@pytest.mark.parametrize("tile", [7, 16, 45])
def test_tiles_do_not_change_the_measures(monkeypatch, tile):
    a, b = np.random.default_rng(0).integers(0, 256, (2, 1, 37, 50, 3), np.uint8)
    whole = metrics.similarity(a, b)
    monkeypatch.setattr(metrics, "_TILE", tile)
    assert vars(metrics.similarity(a, b)) == pytest.approx(vars(whole))


def test_measuring_takes_less_memory_than_one_float64_frame():
    frames = np.zeros((1, 1000, 1200, 3), np.uint8)
    tracemalloc.start()
    metrics.similarity(frames, frames)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.size * 8

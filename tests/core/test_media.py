import json
import threading

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from tests.helpers import levels_apart, picture
from vcore import VcoreError
from vcore.media import image as image_module
from vcore.media import write
from vcore.media.image import read_image
from vcore.media.metrics import similarity
from vcore.media.read import read_frames
from vcore.media.write import write_video

COLOURS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [128, 128, 128], [255, 255, 255], [0, 0, 0]], np.uint8)
CLIP = np.broadcast_to(COLOURS[:, None, None], (6, 32, 48, 3))
SETTINGS = {"num_frames": 6, "fps": 16, "prompt": 'a "fox"\n=;#\\ 狐 \x1b[31m'}


@pytest.mark.parametrize("fps", [16, 30000 / 1001])
def test_an_mp4_is_tagged_h264_that_starts_fast_and_keeps_its_colours(tmp_path, fps):
    path = write_video(tmp_path / "new/a:b.MP4", [CLIP[:1], CLIP[1:]], SETTINGS | {"fps": fps})
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        assert (codec.name, codec.pix_fmt, stream.frames, float(stream.average_rate)) == ("h264", "yuv420p", 6, fps)
        assert (codec.colorspace, codec.color_primaries, codec.color_trc, codec.color_range) == (1, 1, 1, 1)
        assert json.loads(container.metadata["comment"]) == {"vcore": 2, **SETTINGS, "fps": fps}
        # BT.709 puts pure red at luma 63; BT.601, which FFmpeg uses unless told, at 81.
        assert abs(int(next(container.decode(stream)).to_ndarray()[0, 0]) - 63) <= 1
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    assert levels_apart(np.stack(list(read_frames(path))), CLIP) <= 3


def test_a_gif_keeps_the_clips_length(tmp_path):
    with Image.open(write_video(tmp_path / "a.gif", [CLIP], SETTINGS)) as gif:
        assert json.loads(gif.info["comment"])["prompt"] == SETTINGS["prompt"]
        assert sum(gif.seek(number) or gif.info["duration"] for number in range(gif.n_frames)) == 380
    assert np.array_equal(np.stack(list(read_frames(tmp_path / "a.gif"))), CLIP)


def test_a_png_is_exact(tmp_path):
    frame = np.array(picture())
    with Image.open(write_video(tmp_path / "a.png", [frame[None]], SETTINGS | {"num_frames": 1})) as png:
        assert np.array_equal(png, frame)
        assert json.loads(png.info["comment"])["prompt"] == SETTINGS["prompt"]


def test_encoding_overlaps_decoding(tmp_path, monkeypatch):
    encoded, encoder = threading.Event(), write.write_movie
    spy = lambda path, frames, *rest: encoder(path, (encoded.set() or frame for frame in frames), *rest)  # noqa: E731
    monkeypatch.setattr(write, "write_movie", spy)

    def chunks():
        yield CLIP[:1]
        assert encoded.wait(60)
        yield CLIP[1:]

    assert len(list(read_frames(write_video(tmp_path / "a.mp4", chunks(), SETTINGS)))) == 6


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
def test_an_interruption_leaves_the_old_file_and_nothing_else(tmp_path, name):
    def chunks():
        yield CLIP
        raise KeyboardInterrupt

    (tmp_path / name).write_text("mine")
    with pytest.raises(VcoreError, match="already exists"):
        write_video(tmp_path / name, [CLIP], SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        write_video(tmp_path / name, chunks(), SETTINGS, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_full_disk_is_a_plain_error(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(write, "write_movie", full)
    with pytest.raises(VcoreError, match="No space left"):
        write_video(tmp_path / "a.mp4", [CLIP] * 100, SETTINGS)
    assert not list(tmp_path.iterdir())


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_video(tmp_path):
    def chunks():
        (tmp_path / "a.mp4").write_text("mine")
        yield CLIP

    with pytest.raises(VcoreError, match="The new file is"):
        write_video(tmp_path / "a.mp4", chunks(), SETTINGS)
    assert (tmp_path / "a.mp4").read_text() == "mine"
    assert len(list(read_frames(next(tmp_path.glob("a-*.mp4"))))) == 6


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png"), np.rot90(picture(), -1))


@pytest.mark.parametrize(
    ("mode", "value", "name", "shown"),
    [
        ("RGBA", (255, 0, 0, 0), "a.png", (255, 255, 255)),
        ("RGBA", (0, 0, 0, 128), "a.png", (127, 127, 127)),
        ("LA", (0, 0), "a.png", (255, 255, 255)),
        ("L", 90, "a.jpg", (90, 90, 90)),
        ("1", 1, "a.bmp", (255, 255, 255)),
        ("I;16", 32896, "a.png", (128, 128, 128)),
        ("CMYK", (0, 255, 255, 0), "a.jpg", (255, 0, 0)),
        ("P", (0, 0, 255), "a.gif", (0, 0, 255)),
    ],
)
def test_every_mode_reads_as_a_viewer_shows_it(tmp_path, mode, value, name, shown):
    Image.new(mode, (8, 8), value).save(tmp_path / name)
    assert levels_apart(np.array(read_image(tmp_path / name))[0, 0], np.array(shown)) <= 1


def test_a_colour_profile_is_applied_and_a_damaged_one_ignored(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    for profile, shown in ((swapped, (0, 0, 255)), (b"rubbish", (255, 0, 0))):
        Image.new("RGB", (8, 8), "red").save(tmp_path / "a.png", icc_profile=profile)
        assert levels_apart(np.array(read_image(tmp_path / "a.png"))[0, 0], np.array(shown)) <= 2
        assert np.array_equal(read_image(read_image(tmp_path / "a.png")), read_image(tmp_path / "a.png"))


def test_bad_images_are_refused(tmp_path, monkeypatch):
    picture().save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:500])
    (tmp_path / "text.png").write_text("hello")
    for name, message in (("cut.png", "truncated"), ("text.png", "not an image"), ("none.png", "No such file")):
        with pytest.raises(VcoreError, match=message):
            read_image(tmp_path / name)
    monkeypatch.setattr(image_module, "MAX_PIXELS", 100)
    with pytest.raises(VcoreError, match="the limit is 100 pixels"):
        read_image(tmp_path / "whole.png")


def test_psnr_and_ssim_have_their_textbook_values():
    grey = np.full((2, 16, 16, 3), 100, np.uint8)
    result = similarity(grey, grey + 10)
    assert result.psnr == pytest.approx(20 * np.log10(25.5))
    assert result.ssim == pytest.approx((2 * 100 * 110 + 2.55**2) / (100**2 + 110**2 + 2.55**2))
    noise = np.array(picture())[None]
    assert similarity(noise, 255 - noise).ssim < -0.9
    with pytest.raises(VcoreError, match="2 and 1 frames"):
        similarity(grey, grey[:1])
    with pytest.raises(VcoreError, match="sizes differ"):
        similarity(grey, noise)

import gc
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.helpers import levels_apart
from tests.train.sets import noise, numbered, write_clip
from vcore.errors import VcoreError
from vcore.media.write import write_video
from vcore.model import SizeRule
from vcore_train.prepare import clips
from vcore_train.prepare.clips import read_clips, resample
from vcore_train.prepare.segments import WHOLE, Segment
from vcore_train.prepare.sizes import Sizes, bucket_sizes


def read(path, lengths=(5, 9), fps=16, count=1, buckets=((32, 48), (48, 32), (32, 32)), segment=WHOLE):
    return list(read_clips(path, Sizes(buckets, lengths, fps, count), segment))


@pytest.fixture
def seen(monkeypatch):
    """The times of the frames that were decoded."""
    times, timed = [], clips.timed_frames
    monkeypatch.setattr(clips, "timed_frames", lambda *given: (times.append(f.time) or f for f in timed(*given)))
    return times


def levels(clip):
    return clip[:, 0, 0, 0].tolist()


@given(st.floats(1, 120), st.integers(1, 4), st.integers(1, 200), st.floats(-5, 5000))
def test_a_whole_ratio_takes_every_nth_frame_despite_rounded_times(fps, step, count, start):
    rate = fps * step
    frames = [(start + k / rate + (-1) ** k * 0.04 / rate, 1 / rate, k) for k in range(count)]
    assert list(resample(frames, fps)) == list(range(0, count, step))


@given(st.lists(st.floats(0.001, 1), min_size=1, max_size=40), st.floats(1, 60))
def test_each_chosen_frame_is_on_screen_at_its_time(gaps, fps):
    times = np.cumsum([0, *gaps])
    chosen = list(resample(zip(times, gaps, range(len(gaps)), strict=False), fps))
    assert chosen[0] == 0
    assert chosen == sorted(chosen)
    assert abs(len(chosen) - times[-1] * fps) <= 1
    assert all(times[k] - 0.5 / fps <= tick / fps < times[k + 1] for tick, k in enumerate(chosen))


@given(st.sampled_from([16, 32]), st.integers(1, 60), st.integers(1, 60))
def test_buckets_keep_the_rule_and_the_target(side, height, width):
    sizes = bucket_sizes(target := (height * side, width * side), SizeRule(side, 4))
    assert sizes[0] == target
    assert len(sizes) == len(set(sizes)) <= 9
    assert all(h > 0 and h % side == 0 and (w, h) in sizes for h, w in sizes)


def test_wan_buckets():
    lying = {(480, 832), (544, 736), (416, 960)}
    assert set(bucket_sizes((480, 832), SizeRule(16, 4))) == {*lying, *((w, h) for h, w in lying), (624, 624)}


@pytest.mark.parametrize(
    ("rate", "fps", "expected"),
    [
        (Fraction(30000, 1001), 30, list(range(9))),
        (Fraction(30000, 1001), 15, list(range(0, 18, 2))),
        (24, 16, [0, 1, 3, 4, 6, 7, 9, 10, 12]),
        (8, 16, [0, 0, 1, 1, 2, 2, 3, 3, 4]),
    ],
)
def test_frame_rates(tmp_path, rate, fps, expected):
    assert levels(*read(write_clip(tmp_path / "a.mkv", numbered(20), rate), fps=fps)) == expected


def test_a_variable_rate_holds_frames_as_a_player_does(tmp_path):
    path = write_clip(tmp_path / "a.mkv", numbered(7), times=[5000, 5020, 5040, 5100, 5600, 5700, 5800])
    assert levels(*read(path, fps=10)) == [0, 3, 3, 3, 3, 3, 4, 5, 6]


def test_lengths_and_several_clips(tmp_path):
    assert levels(*read(write_clip(tmp_path / "a.mkv", numbered(8)))) == [0, 1, 2, 3, 4]
    long = write_clip(tmp_path / "b.mkv", numbered(24))
    assert [levels(clip) for clip in read(long, count=5)] == [list(range(9)), list(range(9, 18))]
    with pytest.raises(VcoreError, match="too short: 4 frames at 16 fps, under 5"):
        read(write_clip(tmp_path / "c.mkv", numbered(4)))


def test_only_the_head_is_decoded_and_no_frame_lingers(tmp_path, seen):
    path = write_clip(tmp_path / "a.mkv", numbered(200))
    gc.freeze()  # Leaves only the objects that are made from here on to search.
    gc.disable()
    try:
        read(path)
        assert not [item for item in gc.get_objects() if type(item) is av.VideoFrame]
    finally:
        gc.enable()
        gc.unfreeze()
    assert len(seen) == 10


@pytest.mark.parametrize(
    ("name", "form", "codec"),
    [
        ("a.MP4", "mp4", "libx264"),
        ("a.WebM", "webm", "libvpx"),
        ("a.avi", "avi", "mpeg4"),
        ("a.ts", "mpegts", "libx264"),
        ("a.h264", "h264", "libx264"),
        ("misnamed.mov", "matroska", "libx264"),
    ],
)
def test_containers(tmp_path, name, form, codec):
    path = write_clip(tmp_path / name, numbered(12) * 20, 25, codec=codec, pixels="yuv420p", form=form)
    assert levels_apart(*read(path, fps=25), numbered(9) * 20) <= 6


@pytest.mark.parametrize(
    ("degrees", "mirror", "shown"),
    [
        (90, False, np.rot90),
        (-90, False, lambda x: np.rot90(x, -1)),
        (180, False, lambda x: x[::-1, ::-1]),
        (0, True, np.fliplr),
        (90, True, lambda x: np.fliplr(np.rot90(x))),
    ],
)
def test_rotation_flags(tmp_path, degrees, mirror, shown):
    if not hasattr(av.VideoStream, "set_display_rotation"):
        pytest.skip("this PyAV cannot write a rotation")
    turn = {"change": lambda stream: stream.set_display_rotation(degrees, hflip=mirror)}
    [clip] = read(write_clip(tmp_path / "a.mov", noise(), codec="png", pixels="rgb24", **turn))
    assert np.array_equal(clip[3], shown(noise()[3]))


def test_pixels_that_are_not_square(tmp_path):
    frames = np.zeros((5, 32, 32, 3), np.uint8)
    frames[:, :, 8:24] = 255  # A square, when the pixels are twice as wide as they are high.
    wide = {"change": lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(2))}
    [clip] = read(write_clip(tmp_path / "a.mp4", frames, codec="libx264", pixels="yuv420p", **wide))
    assert clip.shape == (5, 32, 48, 3)
    assert np.flatnonzero(clip[0, 16, :, 0] > 127).tolist() == list(range(8, 40))


def test_colour_tags(tmp_path):
    colour = np.full((5, 32, 48, 3), (20, 200, 60), np.uint8)
    bt709 = write_video(tmp_path / "a.mp4", [colour], {"fps": 16, "num_frames": 5})
    untagged = write_clip(tmp_path / "b.mkv", colour, pixels="yuv420p")
    full = write_clip(tmp_path / "c.avi", colour, codec="mjpeg", pixels="yuvj420p")
    assert max(levels_apart(*read(path), colour) for path in (bt709, untagged, full)) <= 3


def test_images_are_cropped_at_the_centre_and_gifs_may_move(tmp_path):
    picture = noise(1, 32, 64)[0]
    Image.fromarray(picture).save(tmp_path / "a.PNG")
    assert np.array_equal(*read(tmp_path / "a.PNG"), picture[None, :, 8:56])
    first, *rest = map(Image.fromarray, numbered(5) * 50)
    first.save(tmp_path / "still.gif")
    first.save(tmp_path / "moving.gif", save_all=True, append_images=rest, duration=100)
    assert levels(*read(tmp_path / "still.gif")) == [0]
    assert levels(*read(tmp_path / "moving.gif", fps=10)) == [0, 50, 100, 150, 200]


def test_a_playlist_leads_nowhere(tmp_path):
    write_clip(tmp_path / "a.mkv", noise())
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mkv\n")
    with pytest.raises(VcoreError, match="cannot read"):
        read(tmp_path / "list.mp4")


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.avif"])
def test_animated_images_are_clips(tmp_path, name):
    first, *rest = map(Image.fromarray, numbered(5) * 50)
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=100)
    assert levels_apart(*read(tmp_path / name, fps=10), numbered(5) * 50) <= 3
    assert levels(*read(tmp_path / name, (2,), fps=10, segment=Segment(0.2))) == pytest.approx([100, 150], abs=3)


@pytest.mark.parametrize(
    ("segment", "first", "count"),
    [
        (Segment(0, 0.5), 0, 5),
        (Segment(5, 5.7), 50, 7),
        (Segment(4.999, 5.701), 50, 7),
        (Segment(7.4), 74, 6),
        (Segment(7.4, 100), 74, 6),
        (Segment(33, 39, in_frames=True), 33, 6),
    ],
)
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_segment_is_cut_to_the_frame(tmp_path, name, segment, first, count):
    keys = {"change": lambda stream: stream.codec_context.options.update(g="12", crf="5")}
    path = write_clip(tmp_path / name, numbered(80) * 3, 10, codec="libx264", pixels="yuv420p", **keys)
    [clip] = read(path, range(2, 10), fps=10, segment=segment)
    assert [round(level / 3) for level in levels(clip)] == list(range(first, first + count))


def test_a_late_segment_is_sought_and_one_past_the_end_is_refused(tmp_path, seen):
    path = write_clip(tmp_path / "a.mkv", numbered(200), 10)
    assert levels(*read(path, fps=10, segment=Segment(18))) == list(range(180, 189))
    assert min(seen) > 15
    with pytest.raises(VcoreError, match="ends before this start"):
        read(path, segment=Segment(60))


def test_a_truncated_video_gives_what_it_has_and_says_so(tmp_path, caplog):
    whole = (path := write_clip(tmp_path / "a.mkv", noise(20))).read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    found = read_clips(path, Sizes(((32, 48),), (5, 17), 16))
    assert np.array_equal(next(found), noise(20)[:5])
    with pytest.raises(VcoreError, match="is truncated"):
        next(found)
    with pytest.raises(VcoreError, match="is truncated"):
        read(path, (17,))
    assert len(read(path, (5,))) == 1
    assert "truncated, but only after the part that is used" in caplog.text

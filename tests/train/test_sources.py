import csv
import io
import json
import os
import unicodedata
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vcore.errors import VcoreError
from vcore_train.prepare.layouts import list_inputs
from vcore_train.prepare.segments import WHOLE, Segment, read_segment

PAIRS = [("videos/a.1.MP4", "a fox, running"), ("videos/b.mov", "un café")]
META = [{"path": name[7:], "cap": [text], "fps": 30, "resolution": {"width": 1, "height": 1}} for name, text in PAIRS]
NAMES, CAPTIONS = ("\n".join(column) for column in zip(*PAIRS, strict=True))
LAYOUTS = {
    "sidecars": {"videos/a.1.txt": "a fox, running\n", "videos/B.mov.TXT": "\ufeffun café\r\n", "videos/._b.mov": ""},
    "csv": {"metadata.csv": 'file_name,text\nvideos/a.1.MP4,"a fox, running"\nvideos/b.mov,un café\n'},
    "excel": {"Metadata.CSV": "Video;Prompt;Image\r\nvideos\\a.1.MP4;a fox, running;a.png\r\nb.mov;un café;\r\n;;\r\n"},
    "jsonl": {"metadata.jsonl": "\n".join(json.dumps({"video_path": n, "caption": c}) for n, c in PAIRS)},
    "other heading": {"metadata.jsonl": "\n".join(json.dumps({"clip": n, "text": c}) for n, c in PAIRS)},
    "padded": {"metadata.jsonl": "\n".join(json.dumps({"video": n, "text": c + "\0"}) for n, c in PAIRS)},
    "split": {"videos/metadata.csv": 'file_name,caption\na.1.MP4,"a fox, running"\nb.mov,un café'},
    "finetrainers": {"videos.txt": NAMES + "\n\n", "prompt.txt": CAPTIONS.replace("\n", "\n\n"), "images.txt": "a.png"},
    "workflow": {"videos2caption.json": json.dumps(META)},
    "merge": {"merge.txt": "data/mine/videos,data/mine/all.json\n", "all.json": json.dumps(META)},
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, {name: "" for name, _ in PAIRS})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(folder, layout):
    write(folder, LAYOUTS[layout])
    sources = [folder, *([] if layout == "sidecars" else [folder / next(iter(LAYOUTS[layout]))])]
    for source in sources:
        found = [(item.file, item.caption, item.problem) for item in list_inputs(source)]
        assert found == [(folder / name, caption, None) for name, caption in PAIRS]


def test_every_file_of_a_folder_is_accounted_for(tmp_path):
    files = {"2.mp4": "", "10.xyz": "", "10.txt": "ten", "lost.txt": "x", "notes.md": "", "video.mp4": ""}
    write(tmp_path, files | {"video.txt": "a clip", "3.png": "", "3.txt": b"\xc4\xe3\xba\xc3\xca\xc0"})
    os.mkfifo(tmp_path / "pipe.mp4")
    (tmp_path / "loop").symlink_to(tmp_path)
    found = {item.name: item.problem or item.caption for item in list_inputs(tmp_path)}
    expected = {"2.mp4": "no caption", "3.png": "not UTF-8", "10.xyz": "ten", "notes.md": "not a video"}
    expected |= {"pipe.mp4": "not a regular file", "video.mp4": "a clip", "lost.txt": "a caption without"}
    assert list(found) == list(expected)
    assert all(expected[name] in found[name] for name in found)
    assert list_inputs(tmp_path, caption="sks")[0].caption == "sks"
    assert [item.caption for item in list_inputs(tmp_path / "video.mp4")] == ["a clip"]


def test_bad_rows_are_skips(folder):
    rows = [{"path": "gone.mp4", "cap": "x"}, {"cap": "x"}, {"path": "b.mov", "cap": []}]
    write(folder, {"videos2caption.json": json.dumps([*rows, {"path": "b.mov", "cap": "\ud800"}])})
    problems = [item.problem[:12] for item in list_inputs(folder)]
    assert problems == ["no such file", "no file's na", "no caption (", "the caption ", "not named in"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_choosing_the_caption_column(folder, name):
    row = {"video": "b.mov", "caption": "short", "text": "other", "Long One": "long"}
    write(folder, {"a.csv": f"{','.join(row)}\n{','.join(row.values())}", "a.jsonl": json.dumps(row)})
    with pytest.raises(VcoreError, match=r"more than one .*--caption-column"):
        list_inputs(folder / name)
    for column in ("text", "Long One"):
        assert list_inputs(folder / name, caption_column=column)[0].caption == row[column]
    with pytest.raises(VcoreError, match="typo"):
        list_inputs(folder / name, caption_column="typo")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"videos.txt": NAMES, "prompts.txt": "one"}, "2 files and prompts.txt has 1 captions"),
        ({"videos.txt": NAMES, "prompts.txt": CAPTIONS, "caption.txt": CAPTIONS}, "exactly one"),
        ({"videos.txt": NAMES}, "has none"),
        ({"metadata.csv": "", "metadata.jsonl": ""}, "several lists"),
        ({"metadata.csv": "My clips\nvideo,caption\nb.mov,x"}, "no title above it"),
        ({"metadata.csv": "caption\nx"}, "needs a column named file_name"),
        ({"metadata.jsonl": '{"video": "b.mov", "cap": "x"}\n{'}, "line 2: not valid JSON"),
        ({"merge.txt": "videos"}, "line 1: expected a folder"),
        ({"merge.txt": "videos,gone.json"}, "cannot read gone.json"),
    ],
)
def test_unclear_layouts_are_refused(folder, files, message):
    with pytest.raises(VcoreError, match=message):
        list_inputs(write(folder, files))


def test_prompts_alone(folder):
    write(folder, {"a.txt": "one, two\n\nthree\n", "a.json": '{"data": ["one, two", {"caption": "three", "seed": 1}]}'})
    for name in ("a.txt", "a.json"):
        assert [(item.caption, item.file) for item in list_inputs(folder / name)] == [
            ("one, two", None),
            ("three", None),
        ]
    write(folder, {"metadata.csv": "video,prompt\ngone.mp4,x"})
    assert [(item.caption, item.file, item.problem) for item in list_inputs(folder, text_only=True)] == [
        ("x", None, None)
    ]


def test_the_limit_on_inputs(folder, monkeypatch):
    monkeypatch.setattr("vcore_train.prepare.layouts.MAX_INPUTS", 1)
    with pytest.raises(VcoreError, match="more than 1 inputs"):
        list_inputs(folder)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return write(tmp_path_factory.mktemp("sources"), {"a.mp4": ""})


@given(st.lists(st.text('ab ,;"\n\t\\{}%é猫', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_captions_survive_a_table(scratch, captions, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(
        [("video", "text"), *(("a.mp4", c) for c in captions)]
    )
    write(scratch, {"t.csv": text.getvalue(), "t.json": json.dumps([{"path": "a.mp4", "cap": c} for c in captions])})
    for name in ("t.csv", "t.json"):
        assert [item.caption for item in list_inputs(scratch / name)] == [caption.strip() for caption in captions]


_WORDS = st.sampled_from(["path", "cap", "data", "a.mp4", "\0.mp4", "x" * 300 + ".mp4", "~x/a.mp4", "\ud800.mp4", ""])
_VALUES = st.recursive(
    st.none() | st.integers() | _WORDS, lambda x: st.lists(x) | st.dictionaries(_WORDS, x), max_leaves=6
)


@given(st.lists(st.dictionaries(st.sampled_from(["path", "cap"]), _WORDS | _VALUES), min_size=1) | _VALUES)
def test_any_json_gives_inputs_or_a_message(scratch, value):
    with suppress(VcoreError):
        for item in list_inputs(write(scratch, {"any.json": json.dumps(value)}) / "any.json"):
            assert item.problem or (item.caption.encode() and item.file in (None, scratch / "a.mp4"))


@pytest.mark.parametrize(
    ("headings", "cells", "segment"),
    [
        ("start;end", "1.5;3", Segment(1.5, 3)),
        ("Start (s);End (s)", "1,5;3 s", Segment(1.5, 3)),
        ("start_time;end_time", "1:02.5;01:00:00,250", Segment(62.5, 3600.25)),
        ("start;end", "2;", Segment(2)),
        ("start;end", "5E-01;\uff13", Segment(0.5, 3)),
        ("start;end", ";2", Segment(0, 2)),
        ("start;end", "NaN;", WHOLE),
        ("start;duration", "2;3", Segment(2, 5)),
        ("fps;duration", "2;3", WHOLE),
        ("start_ms;end_ms", "500;2500", Segment(0.5, 2.5)),
        ("start_frame;end_frame", "8;40.0", Segment(8, 40, in_frames=True)),
        ("start;end", "3;2", "its end must come after its start"),
        ("start;end", "-1;2", "its start must be seconds"),
        ("start;end", "0;soon", "its end must be seconds"),
        ("start_frame;end_frame", "1.5;9", "a frame's number"),
    ],
)
def test_a_row_may_name_a_segment(folder, headings, cells, segment):
    item = list_inputs(write(folder, {"metadata.csv": f"video;caption;{headings}\nb.mov;x;{cells}"}))[0]
    assert segment in item.problem if isinstance(segment, str) else (item.segment, item.problem) == (segment, None)


@given(st.integers(0, 10**8), st.integers(1, 10**6))
def test_a_time_reads_alike_in_seconds_and_on_a_clock(start, length):
    def clock(ms):
        return f"{ms // 3600000}:{ms // 60000 % 60:02}:{ms % 60000 / 1000:06.3f}"

    for spelling in (clock, lambda ms: ms / 1000, lambda ms: str(ms / 1000)):
        found = read_segment({"start": spelling(start), "end": spelling(start + length)})
        assert (found.start, found.end) == pytest.approx((start / 1000, (start + length) / 1000), abs=1e-6)


@given(st.dictionaries(st.sampled_from(["start", "end", "end_frame"]), st.text("019:.,-es") | st.floats() | _VALUES))
def test_any_cells_give_a_segment_or_a_message(row):
    with suppress(VcoreError):
        segment = read_segment(row)
        assert 0 <= segment.start < segment.end


def test_clips_that_a_list_omits_are_reported(folder):
    write(folder, {"metadata.csv": "video,caption\nb.mov,x", "more/c.mp4": "", "videos/first frame.png": ""})

    def omitted(source):
        return [(item.name, item.problem) for item in list_inputs(source)[1:]]

    assert omitted(folder) == [(name, "not named in metadata.csv") for name in ("more/c.mp4", "videos/a.1.MP4")]
    assert omitted(folder / "metadata.csv") == [("videos/a.1.MP4", "not named in metadata.csv")]


@pytest.mark.parametrize(("stored", "written"), [("NFD", "NFC"), ("NFC", "NFD")])
@pytest.mark.parametrize("layout", ["sidecar", "table", "lists"])
def test_names_match_across_systems(tmp_path, layout, stored, written):
    name, stem = unicodedata.normalize(stored, "Café が한.MP4"), unicodedata.normalize(written, "CAFÉ が한")
    lists = {
        "sidecar": {f"été/{stem}.txt": "x"},
        "table": {"metadata.csv": f"video,caption\nété\\{stem}.mp4,x"},
        "lists": {"videos.txt": f"été/{stem}.mp4", "prompts.txt": "x"},
    }
    [item] = list_inputs(write(tmp_path, {f"été/{name}": "", **lists[layout]}))
    assert (item.file.samefile(tmp_path / "été" / name), item.caption, item.problem) == (True, "x", None)
    assert unicodedata.is_normalized("NFC", item.name)

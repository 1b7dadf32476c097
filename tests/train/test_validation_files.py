import json

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import vcore
from tests.train.sets import fastvideo_row, noise, write_clip, write_rows
from vcore.errors import VcoreError
from vcore_train.data.validation import validation_requests

SETTINGS = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 2, "seed": None}
OWN = {"height": 64, "width": 16, "num_frames": 9, "num_inference_steps": 7, "seed": 3}
FILES = {"image_path": None, "video_path": "gone.mp4", "ref_video": "gone.mp4", "control_image_path": None}
ROWS = [{"caption": "a fox, running", **OWN, **FILES}, {"caption": "a cat", **dict.fromkeys(OWN), **FILES}]


def requests(model, path, rows=None, settings=SETTINGS, **options):
    if rows:
        path.write_text(json.dumps({"data": rows}))
    return validation_requests(path, vcore.Pipeline(model, device="cpu", **options), settings)


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet", "frame.parquet", "file.arrow", "stream.ARROW"])
def test_formats(tiny, tmp_path, name, caplog):
    path, table = tmp_path / name, pa.Table.from_pylist(ROWS)
    if name == "a.csv":
        path.write_text(f'caption,{",".join(OWN)},video_path\n"a fox, running",64,16,9,7,3,gone.mp4\na cat,,,,,,\n')
    elif name == "frame.parquet":
        write_rows(path, [row | {key: float(row[key] or "nan") for key in OWN} for row in ROWS])
    elif name == "a.parquet":
        write_rows(path, ROWS)
    elif name != "a.json":
        with (pa.ipc.new_file if name == "file.arrow" else pa.ipc.new_stream)(str(path), table.schema) as writer:
            writer.write_table(table)
    found = requests(tiny(), path, ROWS if name == "a.json" else None)
    expected = [{"prompt": "a fox, running", **OWN}, {"prompt": "a cat", **SETTINGS, "seed": 0}]
    assert [request.model_dump(include={"prompt", *OWN}) for request in found] == expected
    assert "not used" not in caplog.text


def test_prompts_files_and_encoded_validation_sets(tiny, tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    assert [request.prompt for request in requests(tiny(), tmp_path / "a.txt")] == ["one", "two"]
    [request] = requests(tiny(), write_rows(tmp_path / "a.parquet", [fastvideo_row(0), fastvideo_row(1, height=0)]))
    assert (request.prompt, request.negative_prompt, request.height) == ("caption 1", "caption 0", 32)


def test_first_frames(tiny, tmp_path, caplog):
    Image.fromarray(noise()[1]).save(tmp_path / "a.png")
    write_clip(tmp_path / "clips/a.mkv", noise())
    rows = [{"caption": "a", "image_path": "a.png", "video_path": "x"}, {"caption": "b", "video_path": "clips\\a.mkv"}]
    images = [request.image for request in requests(tiny("i2v"), tmp_path / "a.json", rows)]
    assert np.array_equal(images, noise()[[1, 0]])
    assert [request.image for request in requests(tiny(), tmp_path / "a.json")] == [None, None]
    assert "images are not used" in caplog.text
    rows.append({"caption": "c", "image_path": "gone.png"})
    found = requests(tiny("ti2v"), tmp_path / "a.json", rows, SETTINGS | {"width": 32})
    assert [request.image is not None for request in found] == [True, False, False]
    assert "gone.png is missing" in caplog.text


def test_a_student_keeps_its_own_steps(tiny, tmp_path, caplog):
    found = requests(tiny(), tmp_path / "a.json", ROWS, {"timesteps": [1000, 500]}, model_options={"sampler": "dmd"})
    assert [request.num_inference_steps for request in found] == [2, 2]
    assert "steps are not used" in caplog.text


def test_all_bad_rows_are_reported_together(tiny, tmp_path):
    Image.fromarray(noise()[0]).save(tmp_path / "a.png")
    good = {"caption": "a", "image_path": "a.png"}
    rows = [good | {"height": 33}, good, {"image_path": "a.png"}, {"caption": "a", "video_path": "gone.mp4"}]
    with pytest.raises(VcoreError) as error:
        requests(tiny("i2v"), tmp_path / "a.json", [*rows, {"caption": "a"}, good | {"heigth": 32}])
    lines = str(error.value).splitlines()
    expected = {1: "height: expected", 3: "no text", 4: "gone.mp4", 5: "a first frame", 6: "Did you mean 'height'"}
    assert all(f"row {row}" in line and expected[row] in line for row, line in zip(expected, lines, strict=True))


@pytest.mark.parametrize("name", ["a.arrow", "a.parquet", "a.json", "a.xlsx"])
def test_unreadable_files(tiny, tmp_path, name):
    (tmp_path / name).write_text("not a table")
    with pytest.raises(VcoreError, match=name):
        requests(tiny(), tmp_path / name)

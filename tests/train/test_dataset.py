import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import vcore
from tests.train.sets import fastvideo_row, floats, open_set, write_rows
from vcore.errors import VcoreError
from vcore_train.data import shards

TEXT = floats(3, 24)
PADDED = np.concatenate([TEXT, floats(5, 24, seed=1)])
T2V = {"vae_latent": floats(4, 2, 4, 6), "text_embedding": TEXT}
I2V = {"clip_feature": floats(17, 16), "first_frame_latent": floats(4, 2, 4, 6, seed=2)}
TRAJECTORY = {"trajectory_latents": floats(3, 4, 2, 4, 6), "trajectory_timesteps": np.float32([1000, 600, 300])}
QUIRKS = {
    "t2v": ({}, T2V),
    "mask": ({"text_embedding": PADDED, "text_attention_mask": np.uint8([1] * 3 + [0] * 5)}, T2V),
    "longer mask": ({"text_attention_mask": np.uint8([1] * 3 + [0] * 509)}, T2V),
    "wrong label": ({"vae_latent_dtype": "torch.bfloat16"}, T2V),
    "float16": ({"text_embedding": TEXT.astype("f2")}, T2V | {"text_embedding": TEXT.astype("f2")}),
    "absent": ({"clip_feature": None, "first_frame_latent": None}, T2V),
    "i2v": (I2V | {"pil_image": np.zeros((32, 48, 3), np.uint8)}, T2V | I2V),
    "text": ({"vae_latent": None, "text_embedding": np.pad(TEXT, ((0, 509), (0, 0)))}, {"text_embedding": TEXT}),
    "ode": (
        {"vae_latent": None, **TRAJECTORY, "trajectory_latents": TRAJECTORY["trajectory_latents"][None]},
        {"text_embedding": TEXT, **TRAJECTORY, "trajectory_timesteps": [600, 300, 0]},
    ),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_fastvideo_schemas(tiny, tmp_path, quirk):
    changes, expected = QUIRKS[quirk]
    write_rows(tmp_path / "worker_0/data_chunk_0.parquet", [fastvideo_row(**changes)])
    data = open_set(tiny("i2v" if quirk == "i2v" else "t2v"), tmp_path)
    row = data.row(0)
    assert (row.id, row.caption, row.tensors.keys()) == ("clip0", "caption 0", expected.keys())
    assert all(np.array_equal(row.tensors[name], expected[name]) for name in expected)
    assert data.shapes == [None if quirk == "text" else (4, 2, 4, 6)]
    assert data.fps == (None if quirk == "text" else 16)


def test_hunyuan_rows_keep_the_pooled_vector_in_their_text(hunyuan, tmp_path):
    pipe = vcore.Pipeline(hunyuan)
    shape = pipe.model.latent_shape(pipe.defaults(height=32, width=48, num_frames=5))[1:]
    row = fastvideo_row(vae_latent=floats(*shape), text_embedding=floats(4, pipe.model.spec.dit.text_embed_dim))
    assert len(open_set(hunyuan, write_rows(tmp_path / "a.parquet", [row])).row(0).tensors["text_embedding"]) == 4


def test_several_sets_in_order_without_their_extras(tiny, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for chunk in (10, 2):
        write_rows(first / f"combined_parquet_dataset/worker_0/data_chunk_{chunk}.parquet", [fastvideo_row(chunk)] * 2)
    write_rows(first / "validation_parquet_dataset/worker_0/data_chunk_0.parquet", [fastvideo_row(99)])
    (first / "map_style_cache").mkdir()
    (first / "map_style_cache/file_info.pkl").write_text("not to be opened")
    narrow = {"fps": pa.array([24.0], pa.float32()), "width": pa.array([1], pa.int32()), "prompt": ["under prompt"]}
    row = fastvideo_row(7, vae_latent=floats(4, 1, 6, 4))
    second.mkdir()
    pq.write_table(pa.table({k: [v] for k, v in row.items() if k != "caption"} | narrow), second / "a.parquet")

    data = open_set(tiny(), first, second)
    assert [data.row(index).id for index in range(len(data))] == ["clip2", "clip2", "clip10", "clip10", "clip7"]
    assert (data.row(4).caption, data.shapes[4], data.fps) == ("under prompt", (4, 1, 6, 4), 16)
    assert data.fingerprint == open_set(tiny(), shutil.move(first, tmp_path / "moved"), second).fingerprint
    assert data.fingerprint != open_set(tiny(), second, tmp_path / "moved").fingerprint
    before = open_set(tiny(), write_rows(tmp_path / "b.parquet", [row])).fingerprint
    changed = fastvideo_row(7, vae_latent=floats(4, 1, 6, 4, seed=1))
    assert before != open_set(tiny(), write_rows(tmp_path / "b.parquet", [changed])).fingerprint


@pytest.mark.parametrize("labels", [{}, {"digest": "as it was prepared"}])
def test_the_fingerprint_sees_one_changed_value(tiny, tmp_path, labels):
    latent, found = floats(4, 16, 32, 32), set()
    for _ in range(2):
        rows = [fastvideo_row(vae_latent=latent, **labels)]
        file = write_rows(tmp_path / "a.parquet", rows, compression="none", write_statistics=False)
        found.add(open_set(tiny(), file).fingerprint)
        latent[1, 3, 5, 7] += 1
    assert len(found) == 2


@pytest.mark.parametrize("budget", [1000, 8000, 1 << 30])
def test_threads_read_at_random_within_a_budget(tiny, tmp_path, monkeypatch, budget):
    monkeypatch.setattr(shards, "CACHE_BYTES", budget)
    data = open_set(tiny(), write_rows(tmp_path / "a.parquet", list(map(fastvideo_row, range(31))), row_group_size=3))
    order = np.random.default_rng(0).integers(0, 31, 100).tolist()
    with ThreadPoolExecutor(4) as pool:
        for index, row in zip(order, pool.map(data.row, order), strict=True):
            assert np.array_equal(row.tensors["vae_latent"], floats(4, 2, 4, 6, seed=index))
    assert sum(size for _, size in data._reader._kept.values()) <= budget


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("t2v", {"vae_latent": floats(16, 2, 4, 6)}, r"latents are floats of \[1, 4,"),
        ("t2v", {"vae_latent": floats(4, 2, 5, 6)}, "no video of this model"),
        ("t2v", {"text_embedding": floats(3, 25)}, r"text_embedding: expected the shape \[any, 24\]"),
        ("t2v", {"vae_latent_shape": [4, 2, 40000, 60000]}, "the limit for a row"),
        ("i2v", {"clip_feature": I2V["clip_feature"]}, "first_frame_latent: expected"),
    ],
)
def test_rows_that_do_not_fit_are_refused_on_opening(tiny, tmp_path, variant, changes, message):
    write_rows(tmp_path / "a.parquet", [fastvideo_row(**I2V)])
    write_rows(tmp_path / "b.parquet", [fastvideo_row(5, **changes)])
    with pytest.raises(VcoreError, match=f"b.parquet, row 'clip5'.*{message}"):
        open_set(tiny(variant), tmp_path)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, None])
def test_bad_values_name_their_row(tiny, tmp_path, value):
    latent = floats(4, 2, 4, 6)
    latent[2, 1, 3, 3] = value or 0
    bad = fastvideo_row(1, vae_latent=latent) | ({} if value else {"vae_latent_bytes": b"short"})
    data = open_set(tiny(), write_rows(tmp_path / "a.parquet", [fastvideo_row(), bad]))
    assert data.row(0).id == "clip0"
    with pytest.raises(VcoreError, match=f"row 'clip1': vae_latent {'holds values that' if value else 'has 5 bytes'}"):
        data.row(1)


def test_empty_and_damaged_sets(tiny, tmp_path):
    def refused(path, message):
        with pytest.raises(VcoreError, match=message):
            open_set(tiny(), path)

    refused(tmp_path, "holds no training rows")
    refused(tmp_path / "gone", "is missing")
    refused(write_rows(file := tmp_path / "a.parquet", [{"caption": "x"}]), "holds no tensors")
    file.write_bytes(write_rows(file, [fastvideo_row()]).read_bytes()[:-20])
    refused(tmp_path, "a.parquet is damaged")
    file.write_text("version https://git-lfs.github.com/spec/v1")
    refused(tmp_path, "Git LFS")

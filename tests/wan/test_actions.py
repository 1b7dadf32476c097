import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from vcore import VcoreError
from vcore_wan.matrix.actions import read_actions
from vcore_wan.matrix.controls import Controls
from vcore_wan.matrix.spec import ActionConfig

BASE, TEMPLE = Controls.of(ActionConfig()), Controls.of(ActionConfig(keyboard_dim_in=7, enable_mouse=False))
ROWS = torch.tensor([[1, 0, 0, 1, 0, 0]] * 2 + [[0, 0, 0, 0, 0, -0.1]])


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    def read(text, controls=BASE, encoding="utf-8"):
        file.write_text(text, encoding)
        return read_actions(file, controls, 10)

    file = tmp_path_factory.mktemp("actions") / "keys"
    return read


@pytest.mark.parametrize(
    "text",
    [
        "# A stroll\nforward right 2\n\nlook-left 1  # turn",
        "W+D 0.2s\r\nmouse 0 -0.1 0.1 seconds\r\n",
        "w, d, 2 frames\nLook_Left: 1",
        "w d,2\nlook-left,1\n",
        "1,0,0,1,0,0\n1,0,0,1,0,0\n0,0,0,0,0,-0.1",
        "1 0 0 1 0 0\n1 0 0 1 0 0\n0 0 0 0 0 -1e-1",
        "Yaw;Right;Forward\n0;1;1\n0;1;1\n-0,1;0;0\n;;\n",
        ',w,d,"yaw"\n0,True,True,0\n1,True,True,\n2,False,False,-0.1',
        "# Right Forward yaw\n1 1 0\n1 1 0\n0 0 -0.1",
        "# w,a,s,d,pitch,yaw\n1,0,0,1,0,0\n1,0,0,1,0,0\n0,0,0,0,0,-0.1",
        "# back and forth, then a turn\n1,0,0,1,0,0\n1,0,0,1,0,0\n0,0,0,0,0,-0.1",
        "0,1,2,3,4,5\n1,0,0,1,0,0\n1,0,0,1,0,0\n0,0,0,0,0,-0.1",
        ",0,1,2,3,4,5\n0,1,0,0,1,0,0\n1,1,0,0,1,0,0\n2,0,0,0,0,0,-0.1",
        "sep=;\nw;d;yaw\n1;1;0\n1;1;0\n0;0;\N{MINUS SIGN}0,1",
        "frame\tforward\tright\tyaw\n1\t1\t1\t0\n2\t1\t1\t0\n3\t\t\t-0.1",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_scripts_and_tables_as_people_save_them(read, text, encoding):
    assert torch.equal(read(text, encoding=encoding), ROWS)


def test_a_row_of_blanks_is_a_frame_where_blanks_stand_for_zeros(read):
    assert read("w,s\n1,\n,\n,1\n,\n")[:, :2].tolist() == [[1, 0], [0, 0], [0, 1]]
    assert len(read("w,s\n1,0\n,\n0,1")) == 2


def test_arrays(tmp_path):
    parts = {"keyboard": ROWS[:, :4].numpy().astype(bool), "mouse": ROWS[None, :, 4:].numpy()}
    np.save(tmp_path / "a.npy", ROWS.numpy()), np.savez(tmp_path / "a.npz", **parts)
    save_file({"actions": ROWS}, tmp_path / "a.safetensors")
    save_file({"keyboard": ROWS[:, :4].clone(), "mouse": ROWS[:, 4:].clone()}, tmp_path / "b.safetensors")
    for source in (*tmp_path.iterdir(), parts, ROWS.tolist(), ROWS.double()):
        assert torch.equal(read_actions(source, BASE, 25), ROWS)
    assert torch.equal(read_actions(ROWS[:2, :4], BASE, 25), ROWS[:2])
    np.save(tmp_path / "pickled.npy", np.array(parts))
    with pytest.raises(VcoreError, match="pickled"):
        read_actions(tmp_path / "pickled.npy", BASE, 25)


def test_other_archives_and_damaged_ones_are_named(tmp_path):
    torch.save(ROWS, tmp_path / "a.pt")
    with pytest.raises(VcoreError, match=r"or a tensor with np\.save"):
        read_actions(tmp_path / "a.pt", BASE, 25)
    np.savez_compressed(file := tmp_path / "a.npz", keyboard=np.random.default_rng(0).random((400, 4)))
    file.write_bytes((data := file.read_bytes())[:70] + b"\xff" * 20 + data[90:])
    with pytest.raises(VcoreError, match="of plain arrays"):
        read_actions(file, BASE, 25)


def test_templerun_always_holds_one_key(read):
    assert read("wait 1\nspace 1\nturn_left 1", TEMPLE).tolist() == torch.eye(7)[[0, 1, 3]].tolist()
    assert read("slide\n1\n0", TEMPLE).tolist() == torch.eye(7)[[2, 0]].tolist()
    assert TEMPLE.row(["jump", "slide"]) == torch.eye(7)[2].tolist()
    with pytest.raises(VcoreError, match="one key at a time"):
        read("jump slide 3", TEMPLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no actions"),
        ("w 2\nfoward 3", "line 2: this model has no key 'foward'.*forward"),
        ("forward\nleft 2", "line 1: a line ends with how long"),
        ("forward", "each line ends with how long"),
        ("w 1,5s", "with a point"),
        ("w 1.5", "whole number of frames"),
        ("w -2", "whole number of frames"),
        ("w 999999s", "the limit"),
        ("w,a\n1,0\n1", "line 3: a row of this table is 2 numbers"),
        ("frame,w\n0,1\n10,0", "line 3: frame 10 follows 0"),
        ("w,frame\n1,2\n0,1", "line 3: frame 1 follows 2"),
        ("w,yaw\n1,#DIV/0!", "line 2: a row of this table"),
        ("w,yaw\n1,0\n#N/A,0", "line 3: a row of this table"),
        ("w,forward\n1,0", "same key"),
        ("1,0,0", "3 columns, and this model's are forward"),
        ("1,0,0,1e99", "between"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(VcoreError, match=message):
        read(text)


@given(st.lists(st.tuples(st.sets(st.sampled_from(BASE.keys)), st.integers(1, 9)), min_size=1, max_size=5))
def test_a_script_holds_its_keys_for_as_long_as_it_says(read, steps):
    rows = read("\n".join(f"{' '.join(sorted(keys)) or 'wait'} {frames}" for keys, frames in steps))
    held = [{key for key, down in zip(BASE.keys, row, strict=False) if down} for row in rows]
    assert held == [keys for keys, frames in steps for _ in range(frames)]


@given(st.lists(st.sampled_from([*'w19.,;e-+s#"\n\t ', "mouse", "yaw", "frame", "1e999"]), max_size=12))
def test_any_text_gives_rows_or_a_message(read, pieces):
    try:
        rows = read("".join(pieces))
    except VcoreError:
        return
    assert len(rows) and rows.shape[1] == 6 and rows.isfinite().all()

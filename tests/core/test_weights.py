import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import vcore
from tests.helpers import edit_json
from vcore import weights
from vcore.checkpoint import read_weights
from vcore.namemap import NameMap, Rule
from vcore.tensorfile import read_header

sizes = st.lists(st.integers(1, 4), min_size=2, max_size=4)


@given(sizes, sizes, st.integers(1, 3), st.sampled_from([torch.float32, torch.float16, torch.bfloat16]))
def test_renames_fusions_and_splits_work_in_both_directions(tmp_path_factory, shares, splits, unit, dtype):
    fused, split = [f"f{i}" for i in range(len(shares))], [f"s{i}" for i in range(len(splits))]
    names = NameMap(
        Rule("layers.{n}.fused", tuple(f"old.{{n}}.{name}" for name in fused), tuple(shares)),
        Rule(tuple(f"layers.{{n}}.{name}" for name in split), "old.{n}.whole"),
        Rule("layers.{n}.s", "old.{n}.renamed"),
    )
    rows = {"fused": unit * sum(shares), "s": 2, "kept": 1, **dict(zip(split, splits, strict=True))}
    module = torch.nn.Module()
    module.layers = torch.nn.ModuleList([torch.nn.ModuleDict({n: torch.nn.Linear(3, r) for n, r in rows.items()})])
    module.scalar = torch.nn.Parameter(torch.tensor(0.5))
    ours = module.to(dtype).state_dict()

    stored = names.to_stored(ours)
    assert torch.equal(torch.cat([stored[f"old.0.{name}.weight"] for name in fused]), ours["layers.0.fused.weight"])
    assert [len(stored[f"old.0.{name}.bias"]) for name in fused] == [unit * share for share in shares]
    assert torch.equal(stored["old.0.whole.bias"], torch.cat([ours[f"layers.0.{name}.bias"] for name in split]))
    assert {"old.0.renamed.bias", "layers.0.kept.bias", "scalar"} < stored.keys()
    torch.testing.assert_close(names.from_stored(stored, ours), ours, rtol=0, atol=0)

    path = tmp_path_factory.getbasetemp() / "property.safetensors"
    save_file({name: tensor.clone() for name, tensor in stored.items()}, path)
    header, module = read_header(path), module.to("meta")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "_BUFFER_BYTES", 8)
        pieces = weights.check_tensors(module, names, header, "")
        weights.load_weights(module, pieces, header, torch.device("cpu"), lambda name: torch.float32)
    torch.testing.assert_close(dict(module.state_dict()), {name: x.float() for name, x in ours.items()}, rtol=0, atol=0)


@given(st.data())
def test_a_cut_or_scrambled_file_never_gives_a_raw_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    save_file({"a": torch.ones(2, 3), "b": torch.ones(4)}, path)
    whole = path.read_bytes()
    at = data.draw(st.integers(0, len(whole) - 1))
    path.write_bytes(whole[:at])
    with pytest.raises(vcore.VcoreError, match="truncated"):
        read_header(path)
    path.write_bytes(whole[:at] + data.draw(st.binary(min_size=1, max_size=1)) + whole[at + 1 :])
    try:
        assert len(read_header(path)) == 2
    except vcore.VcoreError as failure:
        assert path.name in str(failure)


def last_shard(checkpoint, part):
    return max((checkpoint / part).glob("*.safetensors"))


@pytest.mark.parametrize("part", ["transformer", "vae", "text_encoder"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "is truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), "is a Git LFS pointer"),
        (lambda path: path.write_text("<html>Not found</html>"), "is not a safetensors file"),
        (lambda path: path.unlink(), ""),
    ],
)
def test_a_damaged_file_is_named(checkpoint, part, damage, message):
    shard = last_shard(checkpoint, part)
    damage(shard)
    with pytest.raises(vcore.VcoreError, match=f"{part}.*{shard.name}.*{message}"):
        vcore.load(checkpoint)


def test_every_misfit_tensor_is_named(checkpoint):
    shard = last_shard(checkpoint, "transformer")
    tensors = load_file(shard)
    missing, misshapen, quantised = sorted(tensors)[:3]
    del tensors[missing]
    tensors |= {misshapen: torch.ones(7), quantised: tensors[quantised].to(torch.int8), "extra": torch.ones(1)}
    save_file(tensors, shard)
    with pytest.raises(vcore.VcoreError) as failure:
        vcore.load(checkpoint)
    for line in (f"missing tensors: {missing}", "surplus tensors: extra", f"{misshapen} is [7]", f"{quantised} is I8"):
        assert line in str(failure.value)


def test_pickled_weights_are_never_opened(checkpoint):
    last_shard(checkpoint, "text_encoder").rename(checkpoint / "text_encoder/pytorch_model.bin")
    with pytest.raises(vcore.VcoreError, match=r"does not open pickled weights \(pytorch_model.bin\)"):
        vcore.load(checkpoint)


def test_an_index_cannot_point_outside_its_folder(checkpoint):
    edit_json(next((checkpoint / "transformer").glob("*.index.json")), weight_map={"a": "../vae/x.safetensors"})
    with pytest.raises(vcore.VcoreError, match="its own folder"):
        vcore.load(checkpoint)


def test_one_file_beside_a_stale_index_loads(checkpoint, tiny):
    tensors = {}
    for shard in list((checkpoint / "transformer").glob("*.safetensors")):
        tensors |= {name: tensor.clone() for name, tensor in load_file(shard).items()}
        shard.unlink()
    save_file(tensors, checkpoint / "transformer/model.safetensors")
    torch.testing.assert_close(*(vcore.load(folder).part("dit").state_dict() for folder in (checkpoint, tiny())))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("model_index.json", "has no model_index.json"),
        ("vae/config.json", "cannot read .*vae/config.json"),
        ("tokenizer/tokenizer.json", "tokenizer"),
        ("scheduler/scheduler_config.json", "scheduler_config.json"),
    ],
)
def test_a_missing_file_is_named(checkpoint, file, message):
    (checkpoint / file).unlink()
    with pytest.raises(vcore.VcoreError, match=message):
        vcore.load(checkpoint)


def test_a_checkpoints_own_code_is_never_run(checkpoint):
    (checkpoint / "tokenizer/own.py").write_text("raise SystemExit('it ran')")
    edit_json(checkpoint / "tokenizer/tokenizer_config.json", auto_map={"AutoTokenizer": ["own.It", "own.It"]})
    index = json.loads((checkpoint / "model_index.json").read_text())
    edit_json(checkpoint / "model_index.json", tokenizer=["own", index["tokenizer"][1]])
    assert vcore.load(checkpoint).part("tokenizer").encode("a ball").ids


def test_a_broken_weight_format_stops_no_file_that_needs_none_of_it(install, tmp_path, caplog):
    install("broken", "@hookimpl\ndef vcore_weight_formats(): return [Component('gone', 'nowhere:read')]")
    save_file({"weight": torch.ones(2), "position_ids": torch.arange(2)}, file := tmp_path / "model.safetensors")
    assert read_weights([file]).keys() == {"weight", "position_ids"}
    assert "skipping a weight format: the weight format 'gone' of broken failed to load" in caplog.text

"""The tokenizers' rules, and CLIP's weights."""

import hashlib
import os

import pytest
import torch
from safetensors.torch import save_file
from transformers import BertConfig, BertModel

import vcore
from tests.helpers import DEVICE, error
from tests.stepvideo.tiny import CLIP, CLIP_FOLDER, SMALL
from vcore_stepvideo.conditioning import TEXT_PARTS
from vcore_stepvideo.encoders import clip_inputs, encode_texts, llm_ids
from vcore_stepvideo.presets import NEGATIVE_MAGIC, POSITIVE_MAGIC

PICKLE = f"{CLIP_FOLDER}/pytorch_model.bin"


def encode(pipe, *prompts):
    return encode_texts([(prompt, "") for prompt in prompts], *map(pipe.part, TEXT_PARTS))


def test_the_magic_texts_are_the_published_ones():
    found = [(len(text), hashlib.sha256(text.encode()).hexdigest()[:16]) for text in (POSITIVE_MAGIC, NEGATIVE_MAGIC)]
    assert found == [(62, "c170c00acbcbe007"), (51, "43bc50a6f8ed12b4")]


def test_the_positive_magic_is_appended_directly_and_can_be_emptied(pipe):
    default = pipe.denoise("a cat", **SMALL)
    assert torch.equal(default, pipe.denoise("a cat" + POSITIVE_MAGIC, positive_magic="", **SMALL))
    assert error(pipe.denoise("a cat", positive_magic="", **SMALL), default) > 1e-3


def test_step_llm_reads_318_pieces_between_its_marks(pipe, caplog):
    tokenizer = pipe.part("tokenizer")
    assert llm_ids("", tokenizer) == [1, 2]
    assert llm_ids("a cat", tokenizer) == [1, *tokenizer.encode("a cat"), 2] and not caplog.text
    assert llm_ids("a cat " * 400, tokenizer) == [1, *tokenizer.encode("a cat " * 400)[:318], 2]
    assert "cut to Step-LLM's 318" in caplog.text


def test_clip_reads_77_lower_cased_tokens_and_warns_only_if_the_prompt_itself_is_cut(pipe, caplog):
    tokenizer = pipe.part("clip_tokenizer")
    short = clip_inputs("Red BALLs", "清晰", tokenizer)
    tokens = ["[CLS]", "red", "ball", "##s", "清", "晰", "[SEP]"]
    assert tokenizer.convert_ids_to_tokens(short["input_ids"][0]) == tokens + ["[PAD]"] * 70
    assert short["attention_mask"].tolist() == [[1] * 7 + [0] * 70]
    full = clip_inputs("cat " * 75, POSITIVE_MAGIC, tokenizer)["input_ids"]
    assert full[0, [0, -1]].tolist() == [101, 102] and not caplog.text
    assert torch.equal(clip_inputs("cat " * 76, "", tokenizer)["input_ids"], full)
    assert "76 tokens and was cut to CLIP's 75" in caplog.text


def test_texts_that_are_encoded_together_do_not_see_each_other(pipe):
    assert error(encode(pipe, "a red ball", "snow")[1].llm, encode(pipe, "snow")[0].llm) < 1e-5


@pytest.mark.parametrize("form", ["published", "before zip", "no prefix", "safetensors"])
def test_clip_matches_transformers_from_each_form_of_file(folder, form):
    stored = torch.load(folder / PICKLE, weights_only=True)
    bare = {name.removeprefix("bert."): x for name, x in stored.items() if name.startswith("bert.")}
    if form == "safetensors":
        save_file(stored, folder / CLIP_FOLDER / "model.safetensors")
        (folder / PICKLE).write_text("never opened")
    elif form != "published":
        content, zipped = (bare, True) if form == "no prefix" else (stored, False)
        torch.save(content, folder / PICKLE, _use_new_zipfile_serialization=zipped)
    pipe, oracle = vcore.load(folder, device=DEVICE, dtype="float32"), BertModel(BertConfig(**CLIP)).eval()
    oracle.load_state_dict(bare)
    inputs = pipe.part("clip_tokenizer")("a cat", padding="max_length", max_length=77, return_tensors="pt")
    assert error(encode(pipe, "a cat")[0].clip, oracle(**inputs).last_hidden_state) < 1e-5


def test_a_pickle_that_would_run_code_is_refused(folder, tmp_path):
    class Hostile:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"bert.weight": Hostile()}, folder / PICKLE)
    with pytest.raises(vcore.VcoreError, match="objects other than tensors") as refusal:
        vcore.load(folder)
    assert not (tmp_path / "ran").exists() and "weights_only" not in str(refusal.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged or truncated"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda path: path.unlink(), "cannot read .*pytorch_model.bin"),
        (lambda path: torch.save([torch.ones(1)], path), "by name, not a list"),
        (lambda path: torch.save({"bert.embeddings.LayerNorm.bias": torch.ones(3)}, path), r"(?s)missing.*\[3\], not"),
    ],
)
def test_a_damaged_pickle_is_refused(folder, damage, message):
    damage(folder / PICKLE)
    with pytest.raises(vcore.VcoreError, match=message):
        vcore.load(folder)


@pytest.mark.parametrize("file", ["step_llm/step1_chat_tokenizer.model", "hunyuan_clip/tokenizer/vocab.txt"])
def test_a_tokenizer_without_its_vocabulary_is_refused(folder, file):
    (folder / file).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(vcore.VcoreError, match="Git LFS pointer"):
        vcore.load(folder)
    (folder / file).unlink()
    with pytest.raises(vcore.VcoreError, match=file.rpartition("/")[2]):
        vcore.load(folder)


def test_a_pickle_that_changed_between_turns_is_refused(folder):
    pipe, file = vcore.load(folder, placement="turns"), folder / CLIP_FOLDER / "pytorch_model.bin"
    torch.save({name: 2 * x for name, x in torch.load(file).items()}, file)
    with pytest.raises(vcore.VcoreError, match="changed or gone"):
        pipe.denoise("a cat", **SMALL)

"""Every family's token ids are those of its tokenizer.json."""

import json
import shutil

import pytest
import sentencepiece
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import BertTokenizer, CLIPTokenizer, T5Tokenizer

import vcore
from vcore.tokens import read_tokenizer

SPECIAL = ["<pad>", "</s>", "<s>", "<unk>"]


def like_umt5(folder):
    """Its unknown token is the fourth, where T5's is the third."""
    pieces = [(piece, -1.0) for piece in [*SPECIAL, "▁", *"abcdelr", "▁red"]]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace("x", "a"), pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


@pytest.mark.parametrize("kind", [T5Tokenizer, CLIPTokenizer, BertTokenizer])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(text=st.text("ared x🦊語É", max_size=12))
def test_no_class_imposes_its_rules_on_the_file(kind, text, tmp_path):
    expected = like_umt5(tmp_path).encode(text).ids
    assert read_tokenizer(kind, str(tmp_path), "")(text).input_ids == expected


def test_each_family_reads_the_file(tiny, hunyuan, stepvideo, tmp_path):
    cases = [
        (tiny(), "tokenizer", "tokenizer"),
        (hunyuan, "tokenizer", "tokenizer"),
        (hunyuan, "tokenizer_2", "tokenizer_2"),
        (stepvideo, "clip_tokenizer", "hunyuan_clip/tokenizer"),
    ]
    for number, (source, part, folder) in enumerate(cases):
        pipe = vcore.Pipeline(shutil.copytree(source, tmp_path / str(number)))
        expected = like_umt5(pipe.checkpoint.folder / folder).encode("a red 🦊").ids
        tokenizer = pipe.model.parts(pipe.runtime)[part].load(pipe.checkpoint, pipe.runtime)
        ids = tokenizer("a red 🦊").input_ids if number else tokenizer.encode("a red 🦊").ids
        assert ids == expected and expected[-2] == 3


def test_a_sentencepiece_model_keeps_its_unknown_token(tmp_path):
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a red ball"]), model_prefix=tmp_path / "spiece", vocab_size=11, minloglevel=2, **ids
    )
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"extra_ids": 0}))
    assert read_tokenizer(T5Tokenizer, str(tmp_path), "")("a 🦊").input_ids[-2:] == [3, 1]

import subprocess
import sys

import pytest
import torch
import transformers

from tests.wan.tiny import randomised
from vcore_wan.umt5 import UMT5, UMT5Config


@pytest.mark.parametrize(("tokens", "buckets", "distance"), [(1, 32, 128), (512, 32, 128), (70, 12, 40)])
@torch.no_grad()
def test_it_equals_transformers_at_every_distance(tokens, buckets, distance):
    torch.manual_seed(0)
    config = {"vocab_size": 50, "d_model": 24, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config |= {"relative_attention_num_buckets": buckets, "relative_attention_max_distance": distance}
    theirs = randomised(transformers.UMT5EncoderModel(transformers.UMT5Config(**config)))
    ours, ids = UMT5(UMT5Config(**config)), torch.randint(50, (2, tokens))
    ours.load_state_dict({name: x for name, x in theirs.state_dict().items() if "embed_tokens" not in name})
    torch.testing.assert_close(ours(ids), theirs(ids).last_hidden_state, atol=1e-5, rtol=1e-5)


def test_its_defaults_are_those_of_transformers():
    assert UMT5Config().model_dump().items() <= transformers.UMT5Config().to_dict().items()


def test_a_video_from_text_needs_none_of_the_slow_imports(tiny):
    script = "import sys, vcore; vcore.load(sys.argv[1]).generate('a ball', height=32, width=32, num_frames=5, "
    script += "num_inference_steps=2); print({'diffusers', 'transformers', 'torch._dynamo'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script, tiny()], text=True).strip() == "set()"

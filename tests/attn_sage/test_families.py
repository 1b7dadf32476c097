"""Each family with heads of 128, as published, which the kernels take."""

import pytest

import vcore
from tests.helpers import DEVICE, error
from vcore_attn_sage.backend import Sage, SageOptions

pytestmark = pytest.mark.gpu
SIZE = {"height": 64, "width": 96, "num_inference_steps": 1, "seed": 0}


def hunyuan(folder, patch):
    from tests.hunyuan import tiny

    patch.setattr(tiny, "DIT", tiny.DIT | {"attention_head_dim": 128, "rope_axes_dim": (16, 56, 56)})
    return tiny.save_pipeline(folder), {"num_frames": 5}


def minimax(folder, patch):
    from tests.minimax import tiny

    patch.setattr(tiny, "DIT", tiny.DIT | {"attention_head_dim": 128, "rope_freq_dim": 16})
    tiny.save_pipeline(folder)
    return folder, {"num_frames": 22}


def ltx2(folder, patch):
    from tests.ltx2 import tiny

    patch.setitem(tiny.DITS, "2", tiny.DITS["2"] | {"attention_head_dim": 128, "cross_attention_dim": 256})
    tiny.save_pipeline(folder, "2", distilled=False)
    return folder, {"num_frames": 17, "max_sequence_length": 32, "refine": False, "guidance_scale": 1}


def stepvideo(folder, patch):
    from tests.stepvideo import tiny

    return tiny.save_pipeline(folder), {"num_frames": 17, "guidance_scale": 1}


@pytest.mark.parametrize("family", [hunyuan, minimax, ltx2, stepvideo])
def test_a_norm_in_the_quantising_kernel_gives_what_its_own_kernel_does(family, tmp_path, monkeypatch):
    class Apart(Sage):
        pass

    (folder, settings), due, real = family(tmp_path / "model", monkeypatch), [], Sage.norm_and_attend
    monkeypatch.setattr(Sage, "norm_and_attend", lambda *inputs: due.append(1) or real(*inputs))

    def latents(backend):
        pipe = vcore.load(folder, device=DEVICE, dtype="float16", kernels="triton", attention=backend)
        found = pipe.denoise("a red ball", **SIZE | settings)
        return found["video"] if hasattr(found, "map") else found

    for kernel in ("auto", "triton"):
        due.clear()
        apart = latents(Apart(options := SageOptions(kernel=kernel)))
        assert not due and error(latents(Sage(options)), apart) < 0.004 and due

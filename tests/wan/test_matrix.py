import gc
import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import vcore
from tests.helpers import DEVICE, KERNEL_DTYPES, error, picture
from tests.wan.games import ACTIONS, CONFIG, SIZE, save_game
from tests.wan.masked import handle
from vcore.dense import Dense
from vcore.embeddings import rope_table
from vcore.layers import fuse
from vcore.media.read import read_frames
from vcore.replay import Replay
from vcore.testing import check_model
from vcore_wan.causal.attention import Causal, CausalOptions
from vcore_wan.matrix.conditioning import with_grey
from vcore_wan.matrix.dit import AlongTime
from vcore_wan.vae.encoder import WanEncoder

START = {"image": picture(), "seed": 3, **SIZE}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_game(tmp_path_factory.mktemp("game"))


@pytest.fixture(scope="module")
def pipe(folder):
    return vcore.load(folder, device="cpu")


def block(stream):
    return np.concatenate([next(stream) for _ in range(3)])


@pytest.mark.parametrize("causal", [True, False])
def test_conformance(causal, tmp_path):
    passed = check_model(save_game(tmp_path, causal=causal), settings={"num_frames": 17, "actions": torch.ones(17, 6)})
    assert passed == ["causal"] if causal else {"dense", "sta", "vsa"} <= {*passed}


def test_the_defaults_are_skyworks_whatever_the_pictures_shape(pipe):
    request = pipe.request(image=picture(90, 30))
    assert (request.num_frames, request.height, request.width, request.fps) == (57, 352, 640, 25)
    assert (request.timesteps, request.flow_shift, request.sampler) == ((1000, 666, 333), 5, "causal")


def test_the_picture_is_cropped_to_its_centre(pipe):
    wide = np.asarray(picture(32, 96))
    one, other = (START | {"image": Image.fromarray(x), "num_frames": 5} for x in (wide, wide[:, 24:72]))
    assert torch.equal(pipe.denoise(**one), pipe.denoise(**other))


def test_a_steered_game_is_replayed_exactly_by_its_actions(pipe):
    stream = pipe.stream(**START, endless=True)
    frames = [block(stream), next(stream)]
    sender = threading.Thread(target=stream.send, kwargs={"keys": "w+d", "mouse": (0, 0.25)})
    sender.start(), sender.join()
    frames += [next(stream), next(stream), block(stream)]
    stream.send(keys=["back"])
    frames = np.concatenate([*frames, block(stream)])
    actions = np.asarray(stream.outputs["actions"])
    assert actions.tolist() == [[0] * 6] * 21 + [[1, 0, 0, 1, 0, 0.25]] * 12 + [[0, 1, 0, 0, 0, 0.25]] * 12
    assert stream.settings["noise"] == "block"
    assert np.array_equal(pipe.generate(**START, actions=actions, noise="block").frames, frames)
    idle = pipe.generate(**START, num_frames=33, noise="block").frames
    assert np.array_equal(idle[:21], frames[:21]) and not np.array_equal(idle[21:], frames[21:33])


def test_what_is_sent_takes_over_from_a_script(pipe):
    stream = pipe.stream(**START, actions=np.eye(4)[[2] * 40], endless=True)
    block(stream)
    stream.send(keys="right")
    next(stream)
    assert np.asarray(stream.outputs["actions"])[:, :4].argmax(1).tolist() == [2] * 9 + [3] * 12


def test_a_game_holds_no_more_as_it_goes_on_and_nothing_once_closed(folder):
    def held():
        gc.collect()
        return sum(x.nbytes for x in gc.get_objects() if type(x) is torch.Tensor and not x.is_meta)

    pipe = vcore.load(folder, device="cpu", attention_options={"frames_per_block": 6})
    with pipe.stream(**START | {"height": 16, "width": 16}, timesteps=[1000], endless=True) as stream:
        sizes = [held() for number, _ in enumerate(itertools.islice(stream, 61)) if number in (42, 60)]
    assert sizes[0] == sizes[1] > held() and not list(stream)


def test_positions_go_on_past_a_thousand_latent_frames(pipe):
    dit, latents, actions = pipe.part("dit"), torch.randn(1, 36, 3, 4, 6), torch.randn(1, 3, 12, 6)
    with torch.no_grad():
        context = dit.context(torch.randn(1, 5, 24))
        early, late = (
            dit(latents, torch.tensor([500.0]), context, handle(Dense(), 3, first), None, actions)
            for first in (0, 10**6)
        )
    assert error(late, early) < 1e-5


def test_the_grey_frames_are_encoded_as_they_are_needed_and_only_until_they_settle(pipe, monkeypatch):
    encoder, pixels = pipe.part("vae_encoder"), with_grey(torch.rand(3, 16, 16))
    settling, whole = torch.stack(list(encoder.settling(pixels)), 1), encoder.encode(pixels, 121)
    assert settling.shape[1] < 28 and torch.equal(whole[:, : settling.shape[1]], settling)
    assert (whole[:, settling.shape[1] :] == settling[:, -1:]).all()
    made, usual = [], WanEncoder._latents
    monkeypatch.setattr(WanEncoder, "_latents", lambda *inputs: (made.append(x) or x for x in usual(*inputs)))
    next(pipe.stream(**START, num_frames=401))
    assert len(made) == 3


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ({"keys": ["jump"]}, "no key 'jump'"),
        ({"mouse": (1, float("nan"))}, "finite"),
        ({"mouse": 1}, "mouse"),
        ({"prompt": "snow"}, "unknown option 'prompt'"),
    ],
)
def test_the_sender_learns_of_its_mistake(pipe, sent, message):
    with pytest.raises(vcore.VcoreError, match=message):
        pipe.stream(**START, endless=True).send(**sent)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"guidance_scale": 3}, "no prompt to follow"),
        ({"image": None}, "a first frame"),
        ({"endless": True, "num_frames": 9}, "leave out num_frames"),
        ({"noise": "block", "latents": torch.zeros(1, 16, 15, 4, 6)}, "beside latents"),
    ],
)
def test_bad_requests(pipe, settings, message):
    with pytest.raises(vcore.VcoreError, match=message):
        pipe.stream(**START | settings)


def test_the_bidirectional_model_follows_later_actions_too(tmp_path):
    pipe = vcore.load(save_game(tmp_path, CONFIG | {"local_attn_size": -1}, causal=False), device="cpu")
    settings = START | {"num_inference_steps": 2, "sampler": "euler"}
    one, other = (pipe.denoise(**settings, actions=np.eye(4)[[0] * 12 + [key] * 5]) for key in (0, 1))
    assert one.shape == (1, 16, 5, 4, 6) and not torch.equal(one[:, :, 0], other[:, :, 0])
    with pytest.raises(vcore.VcoreError, match="in one piece"):
        pipe.stream(**START, endless=True)


def test_templerun_has_its_own_steps_and_no_mouse(tmp_path):
    config = CONFIG | {"action_config": ACTIONS | {"keyboard_dim_in": 7, "enable_mouse": False}}
    pipe = vcore.Pipeline(save_game(tmp_path, config), device="cpu")
    assert pipe.defaults().timesteps == (1000, 750, 500, 250)
    with pytest.raises(vcore.VcoreError, match="no mouse"):
        pipe.model.live().parse({"mouse": (0, 0.1)})


def test_the_command_needs_no_prompt_and_its_video_is_made_again(cli, folder):
    picture().save("start.png")
    Path("keys.txt").write_text("w 0.2s\nd look-left 3\n")
    size = "--height", 32, "--width", 48
    assert cli("run", "-m", folder, "--image", "start.png", "--actions", "keys.txt", *size, "-o", "a.mp4")[0] == 0
    assert cli("run", "-m", folder, "--config", "a.mp4", "-o", "b.mp4")[0] == 0
    first, second = (np.stack(list(read_frames(Path(x)))) for x in ("a.mp4", "b.mp4"))
    assert len(first) == 9 and np.array_equal(first, second)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES, ids=str)
@pytest.mark.parametrize("places", [2, 1])
@torch.no_grad()
def test_the_kernels_along_time(dtype, places):
    q, k, v = torch.randn(2, 3, 2, 3, 3, 24, device=DEVICE).to(dtype).unbind(3)
    layer, backend = AlongTime(("mouse", 0)), Causal(CausalOptions(frames_per_block=2))
    inputs = (
        q,
        k[:, :, :places],
        v[:, :, :places],
        rope_table((3, 1, 1), 7, (4, 0, 0), 256, q.device),
        handle(backend, 3),
    )
    expected = layer(*inputs)
    fuse(layer)
    assert error(layer(*inputs), expected) < 2 * torch.finfo(dtype).eps + 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("window", [4, 6])
def test_recorded_passes_read_each_blocks_own_actions(folder, window, monkeypatch):
    replayed, usual = [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *inputs: replayed.append(1) or usual(*inputs))
    pipe = vcore.load(folder, kernels="triton", attention_options={"window": window})
    settings = START | {"actions": torch.randn(69, 6, generator=torch.Generator().manual_seed(0))}
    recorded, count = pipe.denoise(**settings), len(replayed)
    pipe.part("dit")  # A part that has been lent is not recorded.
    assert torch.equal(pipe.denoise(**settings), recorded) and len(replayed) == count > 0
    assert error(recorded, vcore.load(folder, kernels="torch").denoise(**settings)) < 0.05

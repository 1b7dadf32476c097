"""Lists in all their forms, and which default outranks which."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vcore
from tests.helpers import edit_json

FALLING = st.lists(st.floats(1e-6, 1), min_size=1, max_size=6, unique=True).map(lambda x: sorted(x, reverse=True))
FORMS = [list, tuple, np.array, lambda x: torch.tensor(x, dtype=torch.float64), json.dumps]
BARE = [lambda x: ",".join(map(str, x)), lambda x: " " + ", ".join(map(str, x))]


@given(FALLING, st.sampled_from(FORMS + BARE), st.sampled_from([[], [0], [0.0]]))
def test_sigmas_read_alike_in_every_form_and_count_the_steps(model, sigmas, form, zero):
    request = model().pipe.request("", sigmas=form(sigmas + zero))
    assert (request.sigmas, request.num_inference_steps) == (tuple(sigmas), len(sigmas))


@given(st.lists(st.floats(0, 30), min_size=1, max_size=6), st.sampled_from(FORMS))
def test_scales_read_alike_in_every_form(model, scales, form):
    request = model().pipe.request("", guidance_scale=form(scales), num_inference_steps=len(scales))
    assert request.guidance_scale == tuple(scales) and request.guided == (max(scales) > 1)


@given(
    st.sampled_from(["sigmas", "timesteps", "guidance_scale"]),
    st.recursive(st.text("01.,[] -enaif", max_size=8) | st.floats() | st.booleans(), st.lists, max_leaves=4),
)
def test_anything_else_is_read_or_refused_clearly(model, name, value):
    try:
        request = model().pipe.request("", sampler="dmd", **{name: value})
    except vcore.VcoreError as error:
        assert name in str(error)
    else:
        assert np.isfinite(getattr(request, name)).all()


@pytest.mark.parametrize(
    "settings",
    [{"sigmas": [0.5, 0.9]}, {"sigmas": [1, 1]}, {"sigmas": "1000,500"}, {"sigmas": [0]}, {"guidance_scale": "4,5"}],
)
def test_a_bad_list_is_refused(model, settings):
    with pytest.raises(vcore.VcoreError, match=next(iter(settings))):
        model().pipe.request("", **settings)


@pytest.fixture(scope="module")
def configs(tiny, tmp_path_factory):
    return shutil.copytree(tiny(), tmp_path_factory.mktemp("layers") / "configs")


NAMES = st.sampled_from([None, "euler", "lcm", "dmd"])
VALUES = st.fixed_dictionaries({}, optional={"guidance_scale": st.integers(2, 4), "flow_shift": st.integers(9, 12)})


@given(st.booleans(), NAMES, VALUES, NAMES, NAMES, VALUES)
def test_a_samplers_defaults_rank_with_whoever_changed_to_it(configs, few_steps, trained, stored, loaded, asked, own):
    edit_json(configs / "model_index.json", _class_name="WanDMDPipeline" if few_steps else "WanPipeline")
    named = {"sampler": trained} if trained else {}
    (configs / "vcore.json").write_text(json.dumps({"version": 1, **stored, **named}))
    request = vcore.Pipeline(configs, sampler=loaded).request("", sampler=asked, **own)

    expected = {"sampler": "scheduler", "guidance_scale": 5, "flow_shift": 3}
    for sampler, values in (("dmd" if few_steps else None, {}), (trained, stored), (loaded, {}), (asked, own)):
        if sampler not in (None, expected["sampler"]):
            expected |= {"sampler": sampler} | ({"guidance_scale": 1, "flow_shift": 8} if sampler == "dmd" else {})
        expected |= values
    assert {name: getattr(request, name) for name in expected} == expected
    assert request.timesteps == ((1000, 757, 522) if expected["sampler"] == "dmd" else None)


def test_stored_lists_and_options_yield_to_a_requests_choice(checkpoint):
    stored = {"sampler": "dmd", "timesteps": [1000, 400], "guidance": "nag", "guidance_options": {"scale": 3}}
    (checkpoint / "vcore.json").write_text(json.dumps({"version": 1, "negative_prompt": "dark", **stored}))
    pipe = vcore.Pipeline(checkpoint, sampler="dmd")
    assert (pipe.request("").timesteps, pipe.request("", guidance="nag").guidance_options) == (
        (1000, 400),
        {"scale": 3},
    )
    request = pipe.request("", sigmas="1,0.6,0.3", guidance="cfg")
    assert (request.timesteps, request.num_inference_steps, request.guidance_options) == (None, 3, None)

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import vcore
from tests.helpers import SMALL, SMALL_FLAGS, edit_json, error
from tests.sampling.cases import PROMPT, WANS, Tiny, diffusers_wan, latents_of
from vcore.few_steps import DMD
from vcore.latents import VIDEO
from vcore.media.comment import read_settings
from vcore.sampling import Guidance, Sampler
from vcore.sampling.sampler import Euler

SAMPLERS = ("euler", "unipc", "dpm++", "lcm")
SIGMAS = [1.0, 0.8125, 0.57, 0.2]
FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


def scheduler(name, shift, sigmas=None):
    """diffusers' own. Its first-order ones get evenly spaced noise levels, as the publishers' code has them."""
    if name in ("unipc", "dpm++"):
        kind = diffusers.UniPCMultistepScheduler if name == "unipc" else diffusers.DPMSolverMultistepScheduler
        return kind(**FLOW, flow_shift=shift)
    made = (diffusers.FlowMatchEulerDiscreteScheduler if name == "euler" else diffusers.FlowMatchLCMScheduler)(
        shift=shift
    )
    choose = made.set_timesteps
    made.set_timesteps = lambda steps, **_: choose(sigmas=sigmas or np.linspace(1, 0, steps + 1)[:-1])
    return made


class ByDiffusers(Sampler):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def steps(self, x, sigmas, velocity, noise):
        own = scheduler(self.name, self.request.flow_shift)
        own.set_timesteps(self.request.num_inference_steps)
        for step, timestep in enumerate(own.timesteps):
            prediction = velocity(x, x.map(lambda _, timestep=timestep: float(timestep) / 1000), step)
            extra = {"generator": self.generator} if self.name == "lcm" else {}
            x = type(x)({VIDEO: own.step(prediction[VIDEO], timestep, x[VIDEO], **extra).prev_sample})
            yield x


@pytest.mark.parametrize("kind", WANS)
@pytest.mark.parametrize("name", ["euler", "unipc", "dpm++"])
def test_wan_equals_diffusers_pipeline_under_the_same_scheduler(model, monkeypatch, kind, name):
    ours, settings = model(kind), {"negative_prompt": "blurred", "guidance_scale": 3}
    theirs = diffusers_wan(ours.options["model"], "i2v" in kind)
    monkeypatch.setattr(theirs, "scheduler", scheduler(name, 5))
    assert error(ours(sampler=name, flow_shift=5, **settings), latents_of(theirs, ours.settings, **settings)) < 1e-4


@pytest.mark.parametrize("kind", ["t2v-experts", "causal", "hunyuan", "stepvideo"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_each_family_steps_as_diffusers_scheduler_does(model, kind, name):
    if name == "lcm" and kind in ("causal", "stepvideo"):  # These draw their noise in another order.
        assert error(model(kind)(sampler=name), model(kind)(sampler="euler")) > 0.1
    else:
        assert error(model(kind)(sampler=name), model(kind)(sampler=ByDiffusers(name))) < 1e-4


@pytest.mark.parametrize("kind", ["t2v", "causal", "hunyuan", "stepvideo"])
def test_the_network_is_told_the_sigmas_exactly(model, monkeypatch, kind):
    for sampler in (None, *SAMPLERS, "dmd"):
        calls = model(kind).calls(monkeypatch, sampler=sampler, sigmas=SIGMAS)
        assert [(call.step, call.sigma) for call in calls[:4]] == list(enumerate(SIGMAS)), sampler


@pytest.mark.parametrize("sampler", ["scheduler", *SAMPLERS, "dmd"])
@pytest.mark.parametrize("sigmas", [SIGMAS, [1.0], [0.9, 0.3]])
def test_every_sampler_follows_a_straight_flow_through_the_sigmas_to_its_end(model, sampler, sigmas):
    clean, seen = torch.full((1, 4, 2, 4, 4), 0.5), []

    class Straight(Guidance):
        def combine(self, predictions, x, step):
            seen.append((x - (1 - step.sigma) * clean) / step.sigma)
            return (x - clean) / step.sigma

    latents = model()(2, sampler=sampler, sigmas=sigmas, num_inference_steps=None, guidance=Straight())
    assert error(latents, clean) < 1e-4 and len(seen) == len(sigmas)
    if sampler not in ("lcm", "dmd"):
        assert all(error(noise, seen[0]) < 1e-4 for noise in seen)


def test_given_sigmas_equal_those_given_to_diffusers(model, monkeypatch):
    ours = model()
    theirs = diffusers_wan(ours.options["model"], False)
    monkeypatch.setattr(theirs, "scheduler", scheduler("euler", 1, SIGMAS))
    assert error(ours(sampler="euler", sigmas=SIGMAS), latents_of(theirs, ours.settings, guidance_scale=1)) < 1e-4


@pytest.mark.parametrize("sampler", ["unipc", "dpm++"])
def test_a_solver_takes_the_same_steps_through_its_own_levels_given_as_sigmas(model, sampler):
    class Curved(Guidance):
        """Unlike the network, it cannot tell that the solver's own timesteps are rounded."""

        def combine(self, predictions, x, step):
            return (x + step.number).sin()

    (own := scheduler(sampler, 3)).set_timesteps(4)
    given, usual = (
        model()(2, sampler=sampler, guidance=Curved(), **x) for x in ({"sigmas": own.sigmas}, {"flow_shift": 3})
    )
    assert error(given, usual) < 1e-6


def test_a_second_order_scheduler_refuses_sigmas_and_another_sampler_takes_them(checkpoint, model):
    diffusers.FlowMatchHeunDiscreteScheduler(shift=2.0).save_pretrained(checkpoint / "scheduler")
    heun = Tiny("t2v", {"model": checkpoint, "device": "cpu"}, model().settings)
    with pytest.raises(vcore.VcoreError, match="chooses its own noise levels"):
        heun(sigmas=SIGMAS)
    assert heun(sigmas=SIGMAS, sampler="euler").equal(model()(sigmas=SIGMAS, sampler="euler"))


@pytest.mark.parametrize("kind", ["i2v-experts", "causal", "hunyuan", "stepvideo"])
def test_a_list_gives_each_step_its_scale(model, monkeypatch, kind):
    ours = model(kind)
    assert ours([3, 3, 3, 3]).equal(ours(3))
    calls = ours.calls(monkeypatch, scale=[3, 1, 0, 2])[:6]
    assert [call.step for call in calls if call.negative] == [0, 3]
    with pytest.raises(vcore.VcoreError, match="a number for each of the 4 steps, found 2"):
        ours([3, 2])


def test_a_list_equals_the_scales_applied_by_hand(model):
    scales = [4, 1, 2.5, 6]

    class ByHand(Guidance):
        def combine(self, predictions, x, step):
            return predictions[1] + scales[step.number] * (predictions[0] - predictions[1])

    assert error(model()(scales), model()(2, guidance=ByHand())) < 1e-5


def test_hunyuans_embedded_guidance_takes_a_list(model):
    ours, seen = model("hunyuan"), []
    hook = ours.pipe.part("dit").register_forward_pre_hook(lambda _, inputs: seen.append(float(inputs[4])))
    ours(guidance_scale="[6,5,0.5,1]")
    hook.remove()
    assert seen == [6000, 5000, 500, 1000]


@pytest.mark.parametrize("sampler", ["euler", "unipc"])
@pytest.mark.parametrize(
    ("settings", "experts"),
    [
        ({}, [0, 0, 1, 1]),
        ({"boundary_ratio": 0.57}, [0, 0, 0, 1]),
        ({"boundary_ratio": 0}, [0, 0, 0, 0]),
        ({"switch_step": 1}, [0, 1, 1, 1]),
        ({"switch_step": 0}, [1, 1, 1, 1]),
    ],
)
def test_the_second_expert_takes_over_where_it_is_asked_to(model, monkeypatch, sampler, settings, experts):
    calls = model("t2v-experts").calls(monkeypatch, sampler=sampler, sigmas=SIGMAS, **settings)
    assert [call.expert for call in calls] == experts


def test_switch_step_moves_the_second_guidance_scale_and_a_causal_models_hand_over(model, monkeypatch):
    calls = model("t2v-experts").calls(monkeypatch, switch_step=3, guidance_scale_2=2)
    assert [(call.step, call.expert) for call in calls if call.negative] == [(3, 1)]
    calls = model("causal-experts").calls(monkeypatch, switch_step=2)
    assert [call.expert for call in calls if call.sigma][:8] == [0, 0, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("t2v", {"switch_step": 1}, "one expert"),
        ("t2v", {"boundary_ratio": 0.5}, "one expert"),
        ("t2v-experts", {"boundary_ratio": 0.5, "switch_step": 1}, "none beside boundary_ratio"),
        ("t2v-experts", {"switch_step": 5}, "at most the 4 steps"),
        ("hunyuan", {"switch_step": 1}, "unknown option 'switch_step'"),
        ("hunyuan", {"sampler": "dmd"}, "distilled for"),
        ("t2v", {"sampler": "eular"}, "Did you mean 'euler'"),
        ("t2v", {"sampler": "causal"}, "loaded with sampler='causal'"),
        ("t2v", {"sampler": Guidance()}, "vcore.sampling.Sampler, found Guidance"),
        ("t2v", {"guidance": Euler()}, "vcore.sampling.Guidance, found Euler"),
        ("t2v", {"sampler": "euler", "sampler_options": {"order": 2}}, "unknown option 'order'"),
        ("t2v", {"sampler": "euler", "timesteps": [1000, 700, 400, 100]}, "only few-step samplers"),
        ("t2v", {"sampler": "dmd", "timesteps": [1000, 700, 400, 100], "sigmas": SIGMAS}, "none beside sigmas"),
        ("t2v", {"sigmas": [1, 0.5]}, "a number for each of the 4 steps"),
    ],
)
def test_what_would_be_ignored_is_refused(model, kind, settings, message):
    with pytest.raises(vcore.VcoreError, match=message):
        model(kind).pipe.request(PROMPT, **model(kind).settings | settings)


def test_a_misspelt_sampler_is_refused_before_the_weights_load(tiny):
    with pytest.raises(vcore.VcoreError, match="Did you mean 'euler'"):
        vcore.Pipeline(tiny(), sampler="eular")


def test_the_lightning_recipe_is_one_command_and_equals_diffusers(tiny, cli, monkeypatch, model):
    folder, layer, generator = tiny("t2v-experts"), "blocks.0.attn1.to_v", torch.Generator().manual_seed(0)
    theirs = diffusers.WanPipeline.from_pretrained(folder, scheduler=scheduler("euler", 5))
    for name, dit in (("high", theirs.transformer), ("low", theirs.transformer_2)):
        down, up = torch.randn(2, 48, generator=generator) / 4, torch.randn(48, 2, generator=generator) / 4
        save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, f"{name}.safetensors")
        dit.get_submodule(layer).weight.data += up @ down
    loras = ["--lora", "high.safetensors@1", "--lora", "low.safetensors@2"]
    recipe = ["--sampler", "euler", "--steps", 4, "--flow-shift", 5, "--guidance-scale", 1, "--boundary-ratio", 0.875]
    status, out, err = cli("run", PROMPT, "-m", folder, *loras, *recipe, "--dry-run")
    assert status == 0, err
    plan = json.loads(out)
    settings = {name: plan[name] for name in ("sampler", "flow_shift", "guidance_scale", "boundary_ratio")}
    ours = Tiny("t2v", {"model": folder, "device": "cpu", "lora": loras[1::2]}, model().settings | settings)
    told = [(round(1000 * call.sigma, 1), call.expert) for call in ours.calls(monkeypatch)]
    assert told == [(1000, 0), (937.5, 0), (833.3, 1), (625, 1)]
    theirs.register_to_config(boundary_ratio=0.875)
    assert error(ours(), latents_of(theirs, model().settings, guidance_scale=1)) < 1e-4


@pytest.mark.parametrize("pipeline", ["WanDMDPipeline", "WanCausalDMDPipeline"])
def test_a_few_step_checkpoint_keeps_its_steps_under_another_sampler(tiny, tmp_path, pipeline):
    edit_json(shutil.copytree(tiny(), tmp_path / "few") / "model_index.json", _class_name=pipeline)
    pipe, size = vcore.Pipeline(tmp_path / "few", device="cpu"), SMALL | {"num_inference_steps": None}
    usual, other = pipe.request(PROMPT, **size), pipe.request(PROMPT, sampler="euler", **size)
    assert usual.timesteps and not other.timesteps and not other.guided
    assert (other.num_inference_steps, other.flow_shift) == (usual.num_inference_steps, usual.flow_shift)
    at_load = vcore.Pipeline(tmp_path / "few", device="cpu", sampler="euler")
    assert at_load.denoise(PROMPT, **size).equal(pipe.denoise(other))
    assert at_load.denoise(PROMPT, sampler=usual.sampler, **size).equal(pipe.denoise(usual))


@pytest.mark.parametrize(
    ("flags", "timesteps", "attention"),
    [
        (["--set", "model.sampler=causal"], [1000, 750, 500, 250], "causal"),
        (["--sampler", "causal"], [1000, 750, 500, 250], "causal"),
        (["--set", "model.sampler=dmd"], [1000, 757, 522], "dense"),
        (["--sampler", "dmd"], [1000, 757, 522], "dense"),
        (["--sampler", "dmd", "--timesteps", "1000,500"], [1000, 500], "dense"),
    ],
)
def test_the_demo_takes_a_few_step_sampler(cli, flags, timesteps, attention):
    status, _, err = cli("run", PROMPT, *SMALL_FLAGS[:6], "--device", "cpu", *flags, "-o", "a.mp4")
    assert status == 0, err
    made = read_settings(Path("a.mp4"))
    assert (made["timesteps"], made["guidance_scale"], made["attention"]) == (timesteps, 1, attention)


def test_an_object_is_as_its_name(model):
    ours = model()
    for name, sampler in (("euler", Euler()), ("dmd", DMD())):
        by_name, by_object = (
            ours.pipe.request(PROMPT, sampler=x, **SMALL | {"num_inference_steps": None}) for x in (name, sampler)
        )
        assert ours.pipe.describe(by_name) == ours.pipe.describe(by_object)
        assert ours(sampler=name, sigmas=SIGMAS).equal(ours(sampler=sampler, sigmas=SIGMAS))
        assert not hasattr(sampler, "request")


def test_a_subclass_of_a_few_step_sampler_draws_the_same_noise(model):
    class Mine(DMD):
        pass

    assert model()(sampler=Mine(), sigmas=SIGMAS).equal(model()(sampler="dmd", sigmas=SIGMAS))

"""Every kind of tiny checkpoint, and ways to watch a run."""

import functools

import torch

import vcore
from tests.helpers import picture
from vcore.sampling import Guidance

PROMPT, NEGATIVE = "a red ball", "a cube in the dark"
WANS = ("t2v", "i2v", "t2v-experts", "i2v-experts", "ti2v")
KINDS = (*WANS, "causal", "causal-experts", "hunyuan", "stepvideo")
CAUSAL = {"model_options": {"sampler": "causal"}}


def case(kind, tiny, hunyuan, stepvideo):
    """The options that load it, and a small request's settings. A causal clip ends in a short block."""
    settings = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 4, "seed": 0}
    if kind in ("hunyuan", "stepvideo"):
        return {"model": hunyuan if kind == "hunyuan" else stepvideo, "device": "cpu"}, settings | {"num_frames": 1}
    if kind.startswith("causal"):
        options = {"model": tiny(kind.replace("causal", "t2v")), "device": "cpu", **CAUSAL}
        del settings["num_inference_steps"]
        return options, settings | {"num_frames": 17} | ({"image": picture(32, 32)} if "experts" in kind else {})
    return {"model": tiny(kind), "device": "cpu"}, settings | ({"image": picture(32, 32)} if "i2v" in kind else {})


def guided(kind, scale):
    return {"true_cfg_scale" if kind == "hunyuan" else "guidance_scale": scale}


class Tiny:
    """`denoise` of a small request, which has no guidance unless it is given a `scale`."""

    def __init__(self, kind, options, settings):
        self.kind, self.options, self.settings, self.pipe = kind, options, settings, vcore.Pipeline(**options)

    def __call__(self, scale=1, **settings):
        settings = {"prompt": PROMPT, **self.settings, **guided(self.kind, scale), **settings}
        return self.pipe.denoise(**settings)

    def calls(self, monkeypatch, **settings):
        """What the first layer's attention is told in each pass."""
        seen, kind = [], type(self.pipe.attention[1])
        attend = kind.attend

        def spy(backend, q, k, v, call):
            seen.extend([call] if call.layer == 0 else [])
            return attend(backend, q, k, v, call)

        with monkeypatch.context() as patch:
            patch.setattr(kind, "attend", spy)
            self(**settings)
        return seen


class Only(Guidance):
    """One branch's prediction as it is."""

    reads_negative = True

    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def check(self):
        return ()

    def branches(self, step):
        return [self.branch]

    def combine(self, predictions, x, step):
        return predictions[0]


@functools.cache
def diffusers_wan(folder, image=False):
    from diffusers import WanImageToVideoPipeline, WanPipeline

    pipe = (WanImageToVideoPipeline if image else WanPipeline).from_pretrained(folder, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def latents_of(pipe, settings, **changes):
    """From a diffusers pipeline."""
    settings = {"prompt": PROMPT, **settings, **changes}
    generator = torch.Generator().manual_seed(settings.pop("seed"))
    return pipe(**settings, generator=generator, output_type="latent").frames

from tests.helpers import error
from tests.parallel import work
from tests.parallel.ranks import on_ranks
from tests.sampling.cases import NEGATIVE, guided

SKIP = {"guidance": "skip-layer", "guidance_options": {"stop": 0.5}}
CASES = {
    "two branches": ("i2v-experts", {}, [1, 3, 3, 1], {"guidance": "apg", "sampler": "dpm++"}),
    "three branches": ("t2v-experts", {}, [3, 1, 3, 1], SKIP),
    "three with text tokens": ("hunyuan", {}, 3, SKIP | {"sampler": "lcm"}),
    "nag on shared tokens": ("t2v", {}, 1, {"guidance": "nag"}),
    "causal with three": ("causal-experts", {}, 3, SKIP),
    "causal nag": ("causal", {}, 2, {"guidance": "nag"}),
    "cached tokens": ("t2v", {"cache": "first-block", "cache_options": {"threshold": 9}}, 1, {}),
}


def test_two_ranks_make_what_one_does(model):
    cases = {
        name: (
            model(kind).options | options,
            model(kind).settings | guided(kind, scale) | own | {"negative_prompt": NEGATIVE},
        )
        for name, (kind, options, scale, own) in CASES.items()
    }
    alone = work.generate({name: (options | {"sp_size": None}, own) for name, (options, own) in cases.items()})
    for found in on_ranks(2, work.generate, cases):
        for name, (latents, *_) in found.items():
            assert error(latents, alone[name][0]) < 1e-4, name
        assert (found["three branches"][2]["cfg_size"], found["causal with three"][2]["cfg_size"]) == (2, 2)

"""One forward of VACE 1.3B at 81 x 480 x 832 with a reference picture, beside diffusers."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from diffusers import WanVACETransformer3DModel

from benchmarks.full_size import DEVICE
from benchmarks.harness import Bench, Row, race, relative_error
from benchmarks.random_wan import DIT, randomised
from vcore.attention import Attention, Case, Geometry
from vcore.dense import Dense
from vcore.layers import fuse
from vcore.parts import Weights
from vcore.runtime import Runtime
from vcore_wan import names
from vcore_wan.dit import FLOAT32
from vcore_wan.spec import DiTConfig
from vcore_wan.vace.dit import ControlContext, VaceDiT

VACE = {**DIT, "vace_layers": list(range(0, 30, 2))}
GRID = 22, 30, 52
TEXT_TOKENS = 128


def measure(bench: Bench) -> Iterator[Row]:
    torch.manual_seed(0)
    config, runtime = DiTConfig(**VACE), Runtime.choose(DEVICE, "bfloat16")
    with torch.device(DEVICE):
        peer = randomised(WanVACETransformer3DModel(**VACE))
        latents, control = (torch.randn(1, n, GRID[0], 2 * GRID[1], 2 * GRID[2]) for n in (16, 96))
        text, timestep = torch.randn(1, TEXT_TOKENS, config.text_dim), torch.tensor([700.0])
    with torch.device("meta"):
        part = Weights("transformer", dit := VaceDiT(config), float32=FLOAT32)
    state = names.DIT.from_stored(peer.state_dict(), dict(dit.named_parameters()))
    dit.load_state_dict({name: x.to(part.dtype_of(name, runtime), copy=True) for name, x in state.items()}, assign=True)
    fuse(dit, DEVICE == "cuda")
    geometry = Geometry(GRID, config.num_layers, config.num_attention_heads, config.attention_head_dim)
    attention = Attention(Dense(), Dense().plan(Case(geometry, runtime.device, runtime.dtype)))
    context = ControlContext(**vars(dit.context(text)), control=control, scales=[1] * len(config.vace_layers))

    def theirs(dtype: torch.dtype) -> torch.Tensor:
        padded = F.pad(text, (0, 0, 0, 512 - TEXT_TOKENS)).to(dtype)
        return peer(latents.to(dtype), timestep, padded, control_hidden_states=control.to(dtype)).sample

    exact = theirs(torch.float32)
    for name, parameter in peer.named_parameters():
        if not set(peer._keep_in_fp32_modules) & set(name.split(".")):
            parameter.data = parameter.data.bfloat16()
    contenders = [lambda: dit(latents, timestep, context, attention), lambda: theirs(torch.bfloat16)]
    yield Row("VACE's forward, beside diffusers eager", "s", *race(*contenders, rounds=2))
    errors = (relative_error(contender(), exact) for contender in contenders)
    yield Row("VACE's error against float32, beside diffusers eager", "", *errors)

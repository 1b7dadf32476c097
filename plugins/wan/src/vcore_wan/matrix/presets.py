"""What Skywork recommends. Source: `configs/inference_yaml/` of SkyworkAI/Matrix-Game (MIT)."""

from vcore.model import Preset
from vcore_wan.matrix.spec import GameSpec
from vcore_wan.presets import CAUSAL_WINDOW

_SETTINGS = {"height": 352, "width": 640, "num_frames": 57, "fps": 25, "flow_shift": 5, "num_inference_steps": 40}
# By the number of keys.
_NAMES = {2: "GTA", 7: "TempleRun"}


def timesteps(spec: GameSpec) -> tuple[int, ...]:
    return (1000, 750, 500, 250) if _NAMES.get(spec.actions.keyboard_dim_in) == "TempleRun" else (1000, 666, 333)


def preset(spec: GameSpec) -> Preset:
    dit, name = spec.dit, _NAMES.get(spec.actions.keyboard_dim_in, "Base")
    window = dit.local_attn_size if dit.local_attn_size > 0 else CAUSAL_WINDOW if spec.sampler == "causal" else None
    blocks = {"frames_per_block": dit.num_frames_per_block, "window": window, "sink": dit.sink_size}
    hub_ids = tuple(f"FastVideo/Matrix-Game-2.0-{name}{kind}-Diffusers" for kind in ("-Distilled", ""))
    return Preset(f"matrix-game-2.0-{name.lower()}", _SETTINGS, hub_ids, {"causal": blocks})

"""The model family: which checkpoints it takes, and their parts and stages."""

from collections.abc import Mapping, Sequence

from vcore.attention import Geometry
from vcore.checkpoint import Checkpoint
from vcore.decoding import Decode
from vcore.model import Model, Preset, SizeRule
from vcore.namemap import NameMap, Rule
from vcore.options import Options
from vcore.parts import Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.sampling import Noise
from vcore.stage import Stage

from .dit import CHANNELS, DiTConfig, ToyDiT
from .stages import STRIDE, Denoise, EncodeText, Upscaler

PIPELINE = "released_model.ToyPipeline"
"""What a checkpoint's model_index.json has as its `_class_name`."""
NAMES = NameMap(
    Rule("blocks.{n}.qkv", ("blocks.{n}.attn.to_q", "blocks.{n}.attn.to_k", "blocks.{n}.attn.to_v")),
    Rule("blocks.{n}.out", "blocks.{n}.attn.to_out"),
    Rule("head", "proj_out"),
)
"""From the DiT's names to the checkpoint's. Other tensors have the same name in both."""
DEFAULTS = {"height": 64, "width": 96, "num_frames": 9, "fps": 8, "num_inference_steps": 4, "guidance_scale": 2}


def make_parts(config: DiTConfig) -> dict[str, Weights]:
    return {"dit": Weights("transformer", ToyDiT(config), NAMES), "decoder": Weights("vae", Upscaler())}


class Toy(Model):
    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.index.get("_class_name") == PIPELINE

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None) -> None:
        super().__init__(checkpoint, options)
        self.config = DiTConfig.read(checkpoint, "transformer/config.json")

    @property
    def size_rule(self) -> SizeRule:
        return SizeRule(side=STRIDE, frames=1)

    def presets(self) -> Sequence[Preset]:
        return [Preset("base", DEFAULTS)]

    def latent_shape(self, request: Request) -> tuple[int, ...]:
        return 1, CHANNELS, *self.geometry(request).grid

    def geometry(self, request: Request) -> Geometry:
        grid = request.num_frames, request.height // STRIDE, request.width // STRIDE
        return Geometry(grid, self.config.layers, self.config.heads, self.config.head_dim)

    def parts(self, runtime: Runtime) -> Mapping[str, Weights]:
        return make_parts(self.config)

    def stages(self) -> list[Stage]:
        return [EncodeText(), Noise(), Denoise(), Decode()]

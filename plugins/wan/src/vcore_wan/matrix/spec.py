"""What a Matrix-Game checkpoint is, by its configuration files, and what it can be asked for."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from vcore.checkpoint import Checkpoint
from vcore.configs import Config
from vcore.errors import VcoreError
from vcore.few_steps import FewStepRequest
from vcore.request import Media
from vcore_wan.spec import DiTConfig, Spec, VAEConfig, WanOptions

SAMPLERS = {
    "MatrixGame2CausalDMDPipeline": "causal",
    "MatrixGameCausalDMDPipeline": "causal",
    "MatrixGame2I2VPipeline": "unipc",
    "MatrixGameI2VPipeline": "unipc",
}
MOUSE = 2
"""The mouse's columns are the pitch and the yaw."""


class GameOptions(WanOptions):
    """`game` chooses among the models in Skywork's repository."""

    game: Literal["base", "gta", "templerun", "foundation"] | None = None
    sampler: Literal["unipc", "dmd", "causal"] | None = None  # type: ignore[assignment]


class GameRequest(FewStepRequest):
    """`actions` has a row for each frame: the keys, and then the mouse. After its end nothing is held.

    `noise` is drawn for the whole clip first, or for each block in turn as in an endless game.
    """

    prompt: str = pydantic.Field("", max_length=100_000)
    actions: Annotated[Tensor | None, Media("array")] = None
    noise: Literal["clip", "block"] = "clip"


class ActionConfig(Config):
    """The defaults are the base model's. `key_names` is vcore's own, and names the keyboard's columns."""

    blocks: tuple[NonNegativeInt, ...] = tuple(range(15))
    enable_keyboard: Literal[True] = True
    enable_mouse: bool = True
    heads_num: PositiveInt = 16
    hidden_size: PositiveInt = 128
    keyboard_dim_in: PositiveInt = 4
    keyboard_hidden_dim: PositiveInt = 1024
    mouse_dim_in: Literal[2] = 2
    mouse_hidden_dim: PositiveInt = 1024
    mouse_qk_dim_list: tuple[PositiveInt, ...] | None = pydantic.Field(default=None, min_length=1)
    rope_dim_list: tuple[PositiveInt, ...] = pydantic.Field(default=(8, 28, 28), min_length=1)
    qk_norm: Literal[True] = True
    qkv_bias: bool = False
    rope_theta: pydantic.PositiveFloat = 256
    vae_time_compression_ratio: PositiveInt = 4
    windows_size: PositiveInt = 3
    key_names: tuple[Annotated[str, pydantic.Field(pattern=r"^[a-z][a-z0-9-]*$")], ...] | None = None

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        for width in (self.keyboard_hidden_dim, *[self.mouse_hidden_dim] * self.enable_mouse):
            if width % (2 * self.heads_num) or self.turned % 2 or self.turned > width // self.heads_num:
                raise ValueError("the heads must be of an even size, and hold the channels that RoPE turns")
        if self.key_names and (len(self.key_names), len(set(self.key_names))) != (self.keyboard_dim_in,) * 2:
            raise ValueError("key_names must have a name of its own for each of keyboard_dim_in")
        return self

    @property
    def rows(self) -> int:
        """How many a latent frame reads."""
        return self.vae_time_compression_ratio * self.windows_size

    @property
    def turned(self) -> int:
        """The channels of a head that RoPE turns."""
        return (self.mouse_qk_dim_list or self.rope_dim_list)[0]


class GameConfig(DiTConfig):
    """FastVideo's names are diffusers'. Skywork's, which are Wan's original ones, are translated."""

    text_dim: PositiveInt = 1
    image_dim: PositiveInt = 1280
    action_config: ActionConfig = ActionConfig()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _translated(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = {name: x for name, x in values.items() if name != "text_dim"}
        if isinstance(width := values.get("dim"), int) and isinstance(heads := values.get("num_heads"), int) and heads:
            channels = {"in_channels": values.get("in_dim"), "out_channels": values.get("out_dim")}
            return {**values, **channels, "num_attention_heads": heads, "attention_head_dim": width // heads}
        return values

    @pydantic.model_validator(mode="after")
    def _has_its_blocks(self) -> Self:
        if not 0 <= max(self.action_config.blocks, default=-1) < self.num_layers:
            raise ValueError(f"action_config.blocks must name some of the {self.num_layers} layers")
        return self


def _keys(checkpoint: Checkpoint, dit: GameConfig) -> int:
    """The foundation model's config says 4 where its weights have 6, so the weights decide once they are here."""
    try:
        stored = checkpoint.tensors("transformer")
    except VcoreError:
        is_foundation = (dit.width, len(dit.action_config.blocks)) == (1536, 30)
        return 6 if is_foundation else dit.action_config.keyboard_dim_in
    sizes = (x.shape[-1] for name, x in stored.items() if name.endswith("keyboard_embed.0.weight"))
    return next(sizes, dit.action_config.keyboard_dim_in)


@dataclass(frozen=True, kw_only=True)
class GameSpec(Spec):
    actions: ActionConfig

    @classmethod
    def read(cls, checkpoint: Checkpoint, options: WanOptions) -> Self:
        dit, vae = GameConfig.read(checkpoint, "transformer/config.json"), VAEConfig.read(checkpoint, "vae/config.json")
        found = dit.in_channels, dit.out_channels, dit.action_config.vae_time_compression_ratio
        if found != (2 * vae.z_dim + vae.time_stride, vae.z_dim, vae.time_stride):
            raise VcoreError(f"{checkpoint.name}: the transformer's channels or frame rate do not fit the VAE")
        actions = ActionConfig.parse(
            {**dict(dit.action_config), "keyboard_dim_in": _keys(checkpoint, dit)}, f"{checkpoint.name}, by its weights"
        )
        sampler = options.sampler or SAMPLERS[checkpoint.index["_class_name"]]
        return cls(options, dit, vae, "i2v", {"dit": "transformer"}, None, sampler, actions=actions)


def spec_of(model: Any) -> GameSpec:
    return model.spec

"""Matrix-Game as a vcore model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, cast

from vcore.checkpoint import Checkpoint
from vcore.decoding import Decode
from vcore.errors import Problem
from vcore.live import Live
from vcore.model import Model, Preset
from vcore.namemap import Piece
from vcore.options import Options
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.sampling import Denoise, Noise
from vcore.stage import NOISE, Stage
from vcore.tensorfile import StoredTensor
from vcore_wan import encoders
from vcore_wan.causal.noise import CausalNoise, StartNoise
from vcore_wan.denoiser import draw
from vcore_wan.dit import FLOAT32
from vcore_wan.matrix import names, presets, skywork
from vcore_wan.matrix.actions import read_actions
from vcore_wan.matrix.conditioning import PICTURE, SEEN, START, EncodePicture, SeePicture
from vcore_wan.matrix.controls import Controls
from vcore_wan.matrix.denoiser import CausalGameDenoiser, GameDenoiser
from vcore_wan.matrix.dit import GameDiT
from vcore_wan.matrix.live import GameLive
from vcore_wan.matrix.spec import SAMPLERS, GameOptions, GameRequest, GameSpec
from vcore_wan.matrix.training import GameTrainable
from vcore_wan.model import Wan
from vcore_wan.spec import WanRequest
from vcore_wan.vae.decoder import vae_decoder
from vcore_wan.vae.encoder import vae_encoder


class _AnyNames(Weights):
    """FastVideo's folders have diffusers' names or its own. Skywork's distilled files begin each with `model.`."""

    def stored(self, checkpoint: Checkpoint) -> Mapping[str, StoredTensor]:
        return {name.removeprefix("model."): tensor for name, tensor in super().stored(checkpoint).items()}

    def pieces(self, checkpoint: Checkpoint) -> tuple[list[Piece], Mapping[str, StoredTensor]]:
        usual, self.names = self.names, self.naming(self.stored(checkpoint))
        try:
            return super().pieces(checkpoint)
        finally:
            self.names = usual


class MatrixGame(Wan):
    options_type = GameOptions  # type: ignore[assignment]
    options: GameOptions
    request_type = GameRequest  # type: ignore[assignment]
    trainable_type = GameTrainable  # type: ignore[assignment]
    crops_image = True
    spec: GameSpec

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return str(checkpoint.index.get("_class_name")) in SAMPLERS

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None) -> None:
        Model.__init__(self, checkpoint, options)
        present = skywork.games(checkpoint)
        if game := self.options.game or (present[0] if present else None):
            self.checkpoint = skywork.opened(checkpoint, game)
        self.spec = GameSpec.read(self.checkpoint, self.options)
        self.options = self.options.model_copy(update={"sampler": self.spec.sampler, "game": game})
        self._controls = Controls.of(self.spec.actions)

    @property
    def takes_image(self) -> Literal["optionally", "always"]:
        return "optionally" if self.checkpoint.has(START) else "always"

    def live(self) -> Live | None:
        return GameLive(self.spec) if self.spec.blocks else None

    def presets(self) -> Sequence[Preset]:
        return [presets.preset(self.spec)]

    def checkpoint_settings(self) -> Mapping[str, Any]:
        return {}

    def sampler_settings(self, sampler: str) -> Mapping[str, Any]:
        return {"timesteps": presets.timesteps(self.spec)} if sampler == "causal" else {}

    def merge_settings(self, layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Actions are read here, where the keys and the frame rate are known. They give the video its length."""
        values = Model.merge_settings(self, layers)
        if values.get("actions") is None:
            return values
        fps = GameRequest.parse({**values, "actions": None, "image": None}, "request").fps
        rows, stride = read_actions(values["actions"], self._controls, fps), self.spec.vae.time_stride
        length = (
            {} if layers[-1].get("num_frames") else {"num_frames": 1 + stride * math.ceil((len(rows) - 1) / stride)}
        )
        return {**values, "actions": rows, **length}

    def check(self, request: Request) -> Iterator[Problem]:
        request, columns = cast(GameRequest, request), self._controls.columns
        if request.actions is not None and request.actions.shape[1:] != (len(columns),):
            yield Problem("actions", f"rows of {', '.join(columns)}", f"the shape {list(request.actions.shape)}")
        if request.guided:
            yield Problem("guidance_scale", "1, since this model has no prompt to follow", f"{request.guidance_scale}")
        if request.then:
            yield Problem("then", "none, since this model has no prompt to follow", "further shots")
        if request.noise == "block" and (request.latents is not None or not self.spec.blocks):
            yield Problem("noise", "clip, beside latents or with a model that is not causal", "block")

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        sizes = dict(super().working_memory(WanRequest.model_construct(**dict(request)), runtime))
        if blocks := self.spec.blocks:  # The mouse's caches, and the encoder, which works beside the first blocks.
            (frames, *size), actions = self.geometry(request).grid, self.spec.actions
            kept = 2 * len(actions.blocks) * blocks.cached_frames(frames) * math.prod(size) * actions.mouse_hidden_dim
            sizes["dit"] += actions.enable_mouse * kept * runtime.dtype.itemsize + sizes["vae_encoder"]
        return sizes

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        dit = GameDiT(self.spec.dit, self.spec.actions)
        return {
            "image_encoder": encoders.image_encoder(self.checkpoint),
            "vae_encoder": vae_encoder(self.spec, runtime),
            "dit": _AnyNames("transformer", dit, names.DIT, float32=FLOAT32, other_names=names.OTHER_NAMES),
            "decoder": vae_decoder(self.spec, runtime),
        }

    def stages(self) -> list[Stage]:
        needs = NOISE, SEEN, PICTURE
        if not self.spec.blocks:
            return [SeePicture(), EncodePicture(False), Noise(draw=draw), Denoise(GameDenoiser, needs), Decode()]
        denoise = Denoise(CausalGameDenoiser, needs, overlaps=True)
        return [StartNoise(), SeePicture(), CausalNoise(), EncodePicture(True), denoise, Decode()]

"""The text encoder, transformers' Qwen3-VL, which also looks at the pictures. Its slow import waits for its use."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.configs import build_from
from vcore.errors import VcoreError
from vcore.namemap import NameMap, Rule
from vcore.parallel.tensor import decoder_plan, feed_forward
from vcore.parts import Files, Part, Weights
from vcore.tokens import token_batch

LAYERS = 50
_START, _END, _PICTURE, _CLIP = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"


@dataclass(frozen=True)
class Sight:
    """What the vision tower sees at once: a picture, or two frames of a clip. `grid` counts its patches."""

    patches: Tensor
    grid: tuple[int, int]
    in_clip: bool


@dataclass(frozen=True)
class Prompt:
    """`text` is [1, tokens, text_dim]. `in_picture`, on the host, marks the tokens that stand for what was seen."""

    text: Tensor
    in_picture: Tensor


class Processor:
    """Cuts frames into patches. transformers' processor for clips needs torchvision, so that for pictures does both."""

    def __init__(self, folder: str) -> None:
        from transformers import Qwen2VLImageProcessorPil

        self._pictures = Qwen2VLImageProcessorPil.from_pretrained(folder)
        if (joint := Path(folder, "processor_config.json")).is_file() and (
            clips := json.loads(joint.read_text()).get("video_processor")
        ):
            self._clip_pixels = clips["size"]
        else:
            self._clip_pixels = json.loads(Path(folder, "video_preprocessor_config.json").read_text())["size"]

    def _patches(self, frame: NDArray[np.uint8], **options: Any) -> tuple[Tensor, tuple[int, int]]:
        found = self._pictures(images=[frame], input_data_format="channels_last", return_tensors="pt", **options)
        _, height, width = found["image_grid_thw"][0].tolist()
        return found["pixel_values"], (height, width)

    def picture(self, frame: NDArray[np.uint8]) -> Sight:
        return Sight(*self._patches(frame), in_clip=False)

    def clip(self, frames: Sequence[NDArray[np.uint8]]) -> list[Sight]:
        """An even number of frames, which share the clip's budget of pixels."""
        size = {edge: max(self._clip_pixels[edge] // len(frames), 1) for edge in ("shortest_edge", "longest_edge")}
        patches, grids = zip(*(self._patches(frame, size=size) for frame in frames), strict=True)
        # A picture's patch holds its one frame twice.
        single = torch.stack(patches).unflatten(2, (3, 2, -1))[:, :, :, 0]
        return [Sight(pair.permute(1, 2, 0, 3).flatten(1), grids[0], in_clip=True) for pair in single.split(2)]


def tokenizer() -> Part:
    def read(folder: str) -> Any:
        from transformers import Qwen2Tokenizer

        # tokenizer.json alone would not do: tokens such as <d>, for dialogue, are declared in the files beside it.
        loaded = Qwen2Tokenizer.from_pretrained(folder)
        if len(loaded) <= len(loaded.get_added_vocab()) + 1:
            raise ValueError("it has no vocabulary (tokenizer.json, or vocab.json and merges.txt)")
        return loaded

    return Files("tokenizer", read)


def _make_frequencies(model: Any) -> None:
    device = model.language_model.embed_tokens.weight.device
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "inv_freq"):
            # Older releases of transformers build the vision tower's from two numbers.
            arguments = [layer.config] if hasattr(layer, "config") else [layer.dim, layer.theta]
            model.set_submodule(name, type(layer)(*arguments).to(device))


def qwen(checkpoint: Checkpoint, width: int) -> Part:
    """Up to the layer that the DiT reads. The later ones, the final norm and the head are never loaded."""
    from transformers import Qwen3VLConfig, Qwen3VLModel

    module = build_from(checkpoint, "text_encoder", lambda config: Qwen3VLModel(Qwen3VLConfig.from_dict(config)))
    language, folder = module.language_model, checkpoint.folder / "text_encoder"
    if language.config.hidden_size != width or len(language.layers) < LAYERS:
        raise VcoreError(
            f"{folder} has {len(language.layers)} layers of {language.config.hidden_size} features, "
            f"and the transformer reads layer {LAYERS} and takes {width}"
        )
    unused = [*(f"*model.layers.{n}.*" for n in range(LAYERS, len(language.layers))), "*model.norm.*", "lm_head.*"]
    language.layers, language.norm = language.layers[:LAYERS], nn.Identity()
    names = NameMap(Rule("{tower}", "model.{tower}"), unused=unused)
    others = {"comfyui": NameMap(Rule("language_model", "model"), unused=unused)}
    blocks, plan = list(language.layers), decoder_plan(module, "language_model.")
    for number in range(len(module.visual.blocks)):
        plan |= feed_forward(module, *(f"visual.blocks.{number}.mlp.linear_fc{layer}" for layer in (1, 2)))
    loading: dict[str, Any] = {"finish": _make_frequencies, "blocks": blocks, "tensor_plan": plan}
    return Weights("text_encoder", module, names, other_names=others, encodes_text=True, **loading)


def encode(pieces: Sequence[str | Sight], tokenizer: Any, encoder: Any, device: torch.device) -> Prompt:
    """Each text is tokenised alone, and there is no chat template."""
    ids: list[int] = []
    kinds: list[int] = []  # transformers': 0 for text, 1 for a picture and 2 for a clip.
    in_picture: list[bool] = []
    for piece in pieces:
        if isinstance(piece, str):
            own = tokenizer(piece, add_special_tokens=False, verbose=False).input_ids
            if {encoder.config.image_token_id, encoder.config.video_token_id}.intersection(own):
                raise VcoreError(f"a prompt cannot hold {_PICTURE} or {_CLIP}, which stand for pictures")
            kinds += [0] * len(own)
        else:
            count = len(piece.patches) // encoder.config.vision_config.spatial_merge_size**2
            own = tokenizer.convert_tokens_to_ids([_START, *[_CLIP if piece.in_clip else _PICTURE] * count, _END])
            kinds += [0, *[1 + piece.in_clip] * count, 0]
        ids += own
        in_picture += [not isinstance(piece, str)] * len(own)
    marks = torch.tensor(in_picture, dtype=torch.bool)
    if not ids:
        return Prompt(torch.zeros(1, 0, encoder.config.text_config.hidden_size, device=device), marks)
    inputs = {"mm_token_type_ids": torch.tensor([kinds], device=device)}
    for in_clip, pixels, grids in ((False, "pixel_values", "image"), (True, "pixel_values_videos", "video")):
        if sights := [piece for piece in pieces if isinstance(piece, Sight) and piece.in_clip == in_clip]:
            inputs[pixels] = torch.cat([sight.patches for sight in sights]).to(device)
            inputs[f"{grids}_grid_thw"] = torch.tensor([(1, *sight.grid) for sight in sights], device=device)
    batch = token_batch(ids, encoder.language_model, device)
    return Prompt(encoder(input_ids=batch, use_cache=False, **inputs).last_hidden_state, marks)

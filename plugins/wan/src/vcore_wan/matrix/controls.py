"""A model's keys and mouse, and the rows of numbers that stand for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from vcore.errors import VcoreError, suggest
from vcore_wan.matrix.spec import MOUSE, ActionConfig

TURN = 0.1
"""How far the published models' cameras turn in a frame."""
NONE = "none"
# By their number. Source: `utils/conditions.py` of SkyworkAI/Matrix-Game.
_PUBLISHED = {
    4: ("forward", "back", "left", "right"),
    2: ("forward", "back"),
    7: (NONE, "jump", "slide", "turn-left", "turn-right", "move-left", "move-right"),
}
_KEYBOARD = {
    **dict.fromkeys(("forward", "up"), ("w", "arrowup")),
    **dict.fromkeys(("back", "down", "slide"), ("s", "arrowdown")),
    "left": ("a", "arrowleft"),
    "right": ("d", "arrowright"),
    "jump": ("space", "w", "arrowup"),
    "turn-left": ("q", "arrowleft"),
    "turn-right": ("e", "arrowright"),
    "move-left": ("a",),
    "move-right": ("d",),
}


def plain(word: str) -> str:
    return word.strip().lower().replace("_", "-").replace(" ", "-")


@dataclass(frozen=True)
class Controls:
    """A row holds `keys`, and then any mouse. If one key is named `none`, exactly one is held at a time."""

    keys: tuple[str, ...]
    has_mouse: bool

    @classmethod
    def of(cls, config: ActionConfig) -> Self:
        numbered = tuple(f"key{number + 1}" for number in range(config.keyboard_dim_in))
        return cls(config.key_names or _PUBLISHED.get(len(numbered), numbered), config.enable_mouse)

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.keys, *("pitch", "yaw") * self.has_mouse)

    @property
    def keyboard(self) -> dict[str, tuple[str, ...]]:
        """The keyboard's keys for each of ours. One without a usual place takes its number."""
        return {key: _KEYBOARD.get(key, (str(at),)) for at, key in enumerate(self.keys, 1) if key != NONE}

    def key(self, word: str) -> str:
        """From its name, or a key of the keyboard."""
        names = {typed: key for key, keys in self.keyboard.items() for typed in keys if not typed.isdigit()}
        if not (key := (names | {key: key for key in self.keys}).get(plain(word))):
            raise VcoreError(f"this model has no key {word[:40]!r}. {suggest(plain(word), self.keys)}")
        return key

    def row(self, keys: Sequence[str] = (), mouse: Sequence[float] = (0, 0)) -> list[float]:
        """Where only one key can be held, it is the last."""
        if any(mouse) and not self.has_mouse:
            raise VcoreError("this model has no mouse")
        held = [NONE, *keys][-1:] if NONE in self.keys else keys
        return [*(float(key in held) for key in self.keys), *mouse[: MOUSE * self.has_mouse]]

    def padded(self, rows: Tensor | None, frames: range) -> Tensor:
        """The rows of some frames. After their end, nothing is held."""
        given = torch.empty(0, len(self.columns)) if rows is None else rows[frames.start : frames.stop]
        return torch.cat([given, torch.tensor(self.row()).expand(len(frames) - len(given), -1)])


def windows(rows: Tensor, frames: range, config: ActionConfig, first_row: int = 0) -> Tensor:
    """From [..., rows, columns] to those that some latent frames read, [..., frames, `config.rows`, columns]."""
    ends = config.vae_time_compression_ratio * torch.arange(frames.start, frames.stop, device=rows.device)
    return rows[..., (ends[:, None] + torch.arange(-config.rows, 0, device=rows.device)).clamp_min(0) - first_row, :]

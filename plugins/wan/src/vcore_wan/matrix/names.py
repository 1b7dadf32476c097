"""Our tensor names against Skywork's, FastVideo's and diffusers', which all name the action modules alike."""

from collections.abc import Mapping

from torch import Tensor

from vcore.namemap import NameMap, Piece, Rule
from vcore_wan import names

_STORED = {
    "mouse.mlp.up": "mouse_mlp.0",
    "mouse.mlp.down": "mouse_mlp.2",
    "mouse.norm": "mouse_mlp.3",
    "mouse.qkv": "t_qkv",
    "mouse.out": "proj_mouse",
    "keyboard.embed": "keyboard_embed",
    "keyboard.q": "mouse_attn_q",
    "keyboard.kv": "keyboard_attn_kv",
    "keyboard.out": "proj_keyboard",
}
# The files hold gains for the modules' norms, which Skywork's code never reads.
_ACTIONS = NameMap(
    *(Rule(f"blocks.{{i}}.{ours}", f"blocks.{{i}}.action_model.{stored}") for ours, stored in _STORED.items()),
    unused=["blocks.*.action_model.*_attn_[qk]_norm.weight"],
)


class _WithActions(NameMap):
    def __init__(self, wan: NameMap) -> None:
        super().__init__()
        self._wan = wan

    def is_unused(self, stored: str) -> bool:
        return _ACTIONS.is_unused(stored)

    def pieces(self, ours: Mapping[str, Tensor]) -> list[Piece]:
        own = {name: x for name, x in ours.items() if ".mouse." in name or ".keyboard." in name}
        return self._wan.pieces({name: x for name, x in ours.items() if name not in own}) + _ACTIONS.pieces(own)


DIT = _WithActions(names.DIT)
OTHER_NAMES = {dialect: _WithActions(wan) for dialect, wan in names.OTHER_NAMES.items()}

"""Measures how far each candidate window is from dense attention, in every head, while a video is made densely."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vcore.attention import AttentionBackend, Call, Case, Plan
from vcore.dense import dense_attention
from vcore.files import atomic_write
from vcore_attn_sta.attention import Window, attend_in_tile_order
from vcore_block_sparse import Tiling, kernel_name, obstacle, tile_video

VERSION = 1


@dataclass(frozen=True)
class Losses:
    """Mean squares for one prompt, each [CFG branch, step, layer, head]. They are NaN where a branch did not run."""

    dense: NDArray[np.float32]
    """Of the dense output."""
    windows: dict[Window, NDArray[np.float32]]
    """Of a window's output less the dense one: upstream's `L2_loss`."""

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """None for a file that is absent, damaged or of another version, since searching again replaces it."""
        try:
            with np.load(path, allow_pickle=False) as file:
                if file["version"] != VERSION:
                    return None
                windows = [(t, h, w) for t, h, w in file["windows"].tolist()]
                return cls(file["dense"], dict(zip(windows, file["losses"], strict=True)))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None

    def write(self, path: Path) -> None:
        with atomic_write(path, overwrite=True) as partial, partial.open("wb") as file:
            windows, losses = np.array(list(self.windows)), np.stack(list(self.windows.values()))
            np.savez(file, version=VERSION, dense=self.dense, windows=windows, losses=losses)


def _mean_square(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=(1, 3), dtype=torch.float32).square().mean(0) / (x.shape[1] * x.shape[3])


def _tiling(case: Case, tile: Window) -> Tiling:
    return tile_video(case.geometry.grid, tile, case.device, case.geometry.text_length)


class Search(AttentionBackend):
    """Dense attention that also tries `candidates`. It serves one request at a time, from `begin` to `end`."""

    def __init__(self, tile: Window) -> None:
        super().__init__()
        self.tile = tile

    def unsupported(self, case: Case) -> str | None:
        return obstacle(case, self.tile, "auto")

    def kernel(self, case: Case) -> str:
        return kernel_name(case, "auto")

    def plan(self, case: Case) -> Plan:
        tiling = _tiling(case, self.tile)
        return Plan(case, tiling.order[: tiling.video_tokens])

    def begin(self, candidates: Sequence[Window], steps: int, layers: int, heads: int, device: torch.device) -> None:
        self._candidates = candidates
        self._squares = torch.full((1 + len(candidates), 2, steps, layers, heads), torch.nan, device=device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        dense, tiling = dense_attention(q, k, v), _tiling(call.plan.case, self.tile)
        squares = self._squares[:, int(call.negative), call.step, call.layer].narrow(1, call.head_offset, q.shape[2])
        squares[0] = _mean_square(dense)
        for number, window in enumerate(self._candidates, 1):
            squares[number] = _mean_square(attend_in_tile_order(q, k, v, tiling, [window], None, "auto") - dense)
        return dense

    def end(self) -> Losses:
        dense, *losses = self._squares.cpu().numpy()
        return Losses(dense, dict(zip(self._candidates, losses, strict=True)))

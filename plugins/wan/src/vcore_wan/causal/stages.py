"""The stages of a causal Wan."""

from collections.abc import Sequence
from typing import Any

from vcore.decoding import Decode
from vcore.sampling import Denoise
from vcore.stage import Field, Stage
from vcore_wan.causal.denoiser import CausalDenoiser
from vcore_wan.causal.live import SENT, ReceivePrompts, WanLive
from vcore_wan.causal.noise import CausalNoise, StartNoise

__all__ = ["WanLive", "causal_stages"]


def causal_stages(encoding: Sequence[Stage], needs: Sequence[Field[Any]], experts: Sequence[str]) -> list[Stage]:
    denoise = Denoise(CausalDenoiser, (*needs, SENT), experts, overlaps=True)
    return [StartNoise(), *encoding, ReceivePrompts(), CausalNoise(), denoise, Decode()]

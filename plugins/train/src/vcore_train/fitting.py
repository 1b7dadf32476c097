"""Chooses, from estimates, what to recompute and what to keep on the host so that a run fits its device."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from vcore import memory
from vcore.attention import SelfAttention
from vcore.errors import VcoreError
from vcore_train.config import Config
from vcore_train.copies import spread
from vcore_train.ranks import Sizes
from vcore_train.roles import RoleModel

# One block's backward pass holds about this many times what its linear layers read and write.
_WORKING_COMPILED, _WORKING = 2, 3
# The rest of the device's memory is for fragmentation.
_DEVICE_SHARE = 0.92
# The rest of the host's memory is for the data, for checkpoints and for other programs.
_HOST_SHARE = 0.8


@dataclass(frozen=True)
class Fit:
    """`streamed_blocks` counts those of each frozen DiT. The bytes are estimates, for one rank."""

    checkpointing: str
    streamed_blocks: int
    on_demand_on_host: bool
    sharded: bool
    """Whether frozen DiTs are."""
    device_bytes: int
    host_bytes: int
    block_bytes: int
    """What one block takes to work in."""


@dataclass(frozen=True)
class Room:
    """The bytes that a run may take on its device, and on the host."""

    device: float
    host: float

    @classmethod
    def of(cls, device: torch.device, config: Config) -> "Room":
        return cls(memory.room(device, config.memory_cap, 0), _HOST_SHARE * memory.host_room())

    def holds(self, fit: Fit) -> bool:
        return fit.device_bytes <= _DEVICE_SHARE * self.device and fit.host_bytes <= self.host


def _trained_count(role: RoleModel, config: Config) -> int:
    dit = role.part.module
    with torch.device("meta"):
        layers = [x for x in dit.modules() if isinstance(x, SelfAttention)]
        own = filter(None, (role.backend.layer_weights(x.heads, x.head_dim) for x in layers))
        count = sum(x.numel() for weights in own for x in weights.parameters())
    if config.lora:
        return count + config.lora.rank * sum(sum(piece.stored_shape) for piece in role.targets)
    return count + sum(x.numel() for x in dit.parameters())


class Needs:
    """What some roles take, once their files have been checked."""

    def __init__(self, roles: Sequence[RoleModel], config: Config, sizes: Sizes) -> None:
        self._config, self._sizes, self._trained = config, sizes, [role for role in roles if role.trainable]
        ranks, frozen = sizes.copies * sizes.shards * sizes.tensor, [role for role in roles if not role.in_full]
        in_place = config.streamed_blocks or any(role.packers for role in frozen)
        self._sharded = (ranks > 1 or bool(config.shard_size)) and not in_place
        self._shares = sizes.shards * sizes.tensor
        self._bases = frozen if self._sharded else list({role.base: role for role in frozen}.values())
        self._footprints = [memory.footprint(x.part, x.pipe.runtime, x.packers) for x in self._bases]
        self._on_demand = sum(
            x.numel() * role.part.dtype_of(name, role.pipe.runtime).itemsize
            for role in self._bases
            for name, x in role.part.left_in_files().items()
        )

    @functools.cached_property
    def _state_bytes(self) -> int:
        """Of the trained weights, their gradients, the optimiser and the average."""
        config, total = self._config, 0
        for role in self._trained:
            each = 8 + role.optimizer.bits // 4 + (4 if config.ema and role.exported else 0)
            total += each * _trained_count(role, config) // (1 if config.lora else self._shares)
        return total

    def _activations(self, role: RoleModel, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The bytes that one block works in, and of all blocks' inputs and attentions' results."""
        config, sizes, case = self._config, self._sizes, role.case(shape, None, True)
        geometry, share = case.geometry, config.batch_size // sizes.samples
        samples = min(config.micro_batch_size or share, share)
        tokens = samples * (math.prod(geometry.grid) + geometry.text_length) // sizes.tokens
        linears = (
            [x for x in block.modules() if isinstance(x, nn.Linear)] for block in role.part.named_blocks().values()
        )
        features = max((sum(x.in_features + x.out_features for x in own) for own in linears), default=0)
        stream = tokens * geometry.layers * geometry.heads * geometry.head_dim
        working = (_WORKING_COMPILED if role.compiles else _WORKING) * tokens * features
        return working * case.dtype.itemsize, 4 * stream, case.dtype.itemsize * stream

    def _candidates(self, shapes: Iterable[tuple[int, ...]]) -> Iterator[Fit]:
        """The quickest first. Copies hide behind the computing, and recomputation does not."""
        config, asked = self._config, self._config.activation_checkpointing
        block, inputs, results = max(self._activations(role, shape) for shape in shapes for role in self._trained)
        blocks = max((len(footprint.blocks) for footprint in self._footprints), default=0)
        layers = max(len(role.part.named_blocks()) for role in self._trained)
        kept = {"none": block * layers // 2, "selective": inputs + results, "full": inputs}
        kept["offload"] = 3 * inputs // max(layers, 1)
        counts: Iterable[int] = [0] if self._sharded or asked == "none" else range(blocks + 1)
        if config.streamed_blocks is not None:
            counts = [min(config.streamed_blocks, blocks)]
        weights = [(False, 0)] if 0 in counts else []
        weights += [(True, count) for count in counts]
        modes = ("selective", "full", "offload") if asked == "auto" else (asked,)
        for mode, (on_host, count) in itertools.product(modes, weights):
            streamed = [
                x.blocks[at] for x in self._footprints for at in spread(min(count, len(x.blocks)), len(x.blocks))
            ]
            frozen = sum(x.total for x in self._footprints) - sum(streamed) + 2 * max(streamed, default=0)
            frozen = frozen // (self._shares if self._sharded else self._sizes.tensor) + (
                0 if on_host else self._on_demand
            )
            host = sum(streamed) + (self._on_demand if on_host else 0) + (inputs if mode == "offload" else 0)
            yield Fit(mode, count, on_host, self._sharded, frozen + self._state_bytes + block + kept[mode], host, block)

    def fits(self, shape: tuple[int, ...], room: Room) -> bool:
        return any(map(room.holds, self._candidates([shape])))

    def fit(self, shapes: Iterable[tuple[int, ...]], room: Room) -> Fit:
        """The quickest that there is room for, or else the smallest that the host can hold."""
        candidates = list(self._candidates(shapes))
        if not (possible := [fit for fit in candidates if fit.host_bytes <= room.host]):
            needed = memory.gib(min(fit.host_bytes for fit in candidates))
            raise VcoreError(
                f"streamed_blocks and offloading would take {needed} of the host's memory, and "
                f"{memory.gib(room.host)} can be spared. Try quantize_base=int8 or smaller clips"
            )
        return next(filter(room.holds, possible), None) or min(possible, key=lambda fit: fit.device_bytes)

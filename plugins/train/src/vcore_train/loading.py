"""Loads each role's DiT: in float32 to train in full, or frozen. Roles with one frozen base share its tensors."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from vcore.attention import SelfAttention
from vcore.parallel import sharding
from vcore.parallel.cuts import cut_of, with_cut
from vcore.parts import DiT
from vcore.runtime import Runtime
from vcore.transform import Adaptable, Transform, load_transformed, merged
from vcore.weights import load_weights
from vcore_train.copies import StreamedBlocks
from vcore_train.roles import RoleModel
from vcore_train.seeds import generator_for

if TYPE_CHECKING:
    from vcore_train.job import Job


class _EachBlock(Transform):
    def __init__(self, work: Callable[[nn.Module, str], None]) -> None:
        super().__init__()
        self._work = work

    def apply(self, block: nn.Module, name: str) -> None:
        self._work(block, name)


class _OnHost(Transform):
    """For the parameters that a DiT moves to the device itself, as it needs them."""

    def __init__(self, role: RoleModel) -> None:
        super().__init__()
        self._role, self.reads = role, role.part.left_in_files()
        self._pieces = role.part.pieces(role.pipe.checkpoint)  # Before a quantiser changes the blocks.

    def finish(self, dit: nn.Module) -> None:
        part, pipe = self._role.part, self._role.pipe
        pieces, stored = self._pieces
        own = [piece for piece in pieces if piece.ours in self.reads]
        load_weights(dit, own, stored, torch.device("cpu"), lambda name: part.dtype_of(name, pipe.runtime))


@dataclass(frozen=True)
class Loaded:
    """`dtypes` are those in which the parameters are computed with."""

    dit: DiT
    dtypes: dict[str, torch.dtype]
    streamed: StreamedBlocks | None = None


class Loader:
    def __init__(self, job: "Job") -> None:
        self._job, self._runtime = job, job.runtime
        self._bases: dict[Hashable, Loaded] = {}

    def load(self, role: RoleModel) -> Loaded:
        """The parameters that are to be trained require gradients."""
        dtypes = {name: role.part.dtype_of(name, self._runtime) for name, _ in role.part.module.named_parameters()}
        if role.in_full or self._job.fit.sharded:
            return self._alone(role, dtypes)
        if role.base not in self._bases:
            self._bases[role.base] = self._frozen(role, dtypes)
        base = self._bases[role.base]
        cuts = [cut_of(layer) for layer in base.dit.modules()]
        dit = copy.deepcopy(base.dit, {id(x): x for x in (*base.dit.parameters(), *base.dit.buffers(), *cuts)})
        self._own_weights(role, dit, "", dtypes)
        return replace(base, dit=dit, dtypes=dtypes)

    def _frozen(self, role: RoleModel, dtypes: dict[str, torch.dtype]) -> Loaded:
        fit, blocks, streamed = self._job.fit, list(role.part.named_blocks()), None
        transforms = [*role.packers, *([_OnHost(role)] if fit.on_demand_on_host and role.part.on_demand else [])]
        if fit.streamed_blocks:
            transforms += [
                streamed := StreamedBlocks(blocks, min(fit.streamed_blocks, len(blocks)), self._runtime.device)
            ]
        self._job.ranks.split(role.part)
        cuts = {name.removesuffix(".weight"): cut_of(x) for name, x in role.part.module.named_parameters()}
        dit = load_transformed(role.part, role.pipe.checkpoint, self._runtime, transforms)
        for name, layer in dit.named_modules():  # A low-bit layer has no weight left to carry the mark.
            with_cut(layer, cuts.get(name) if isinstance(layer, Adaptable) else None)
        return Loaded(cast(DiT, dit.requires_grad_(False)), dtypes, streamed)

    def _alone(self, role: RoleModel, dtypes: dict[str, torch.dtype]) -> Loaded:
        runtime, mesh, full = self._runtime, self._job.ranks.mesh, role.in_full

        def finish(block: nn.Module, prefix: str) -> None:
            block.requires_grad_(full)
            self._own_weights(role, block, prefix, dtypes)
            usual = [p for name, p in block.named_parameters(prefix) if dtypes[name] == runtime.dtype]
            if mesh:  # FSDP takes parameters of one kind. The others are small, and stay on every rank.
                sharding.shard(block, [p for p in usual if p.requires_grad == full], mesh, runtime.dtype)

        self._job.ranks.split(role.part)
        on_host = [_OnHost(role)] if self._job.fit.on_demand_on_host and role.part.on_demand and not full else []
        stored_as = Runtime(runtime.device, torch.float32) if full else runtime
        dit = load_transformed(role.part, role.pipe.checkpoint, stored_as, [*on_host, _EachBlock(finish)])
        self._own_weights(role, dit.requires_grad_() if full else dit, "", dtypes)
        if mesh:
            sharding.join_shards(dit, mesh, runtime.dtype)
        return Loaded(cast(DiT, dit), dtypes)

    def _own_weights(self, role: RoleModel, module: nn.Module, prefix: str, dtypes: dict[str, torch.dtype]) -> None:
        """Give a trained role float32 copies of its own of the backend's weights, and of what goes beside a LoRA.

        A backend's weights start afresh if the checkpoint has none.
        """
        if not role.trainable:
            return
        patterns = list(role.model.trained_beside_lora)
        for place, layer in list(module.named_modules(prefix=prefix)):
            if isinstance(layer, SelfAttention):
                patterns.append(f"{place}.*")
                if layer.weights is None:
                    with torch.random.fork_rng(devices=[]):
                        torch.set_rng_state(generator_for(self._job.config.seed, "backend", layer.layer).get_state())
                        layer.weights = role.backend.layer_weights(layer.heads, layer.head_dim)
                    self._job.ranks.cut(layer.weights)
                    layer.requires_grad_(False)
        for name, parameter in list(module.named_parameters(prefix)):
            if not parameter.requires_grad and any(fnmatchcase(name, pattern) for pattern in patterns):
                dtypes.setdefault(name, self._runtime.dtype)
                value = parameter.to(self._runtime.device, torch.float32, copy=True)
                owner, _, attribute = name.removeprefix(prefix).lstrip(".").rpartition(".")
                cut, changes = cut_of(parameter), [change for change in role.start_changes if change.name == name]
                started = cut.take(merged(cut.gather(value), changes)) if cut and changes else merged(value, changes)
                setattr(module.get_submodule(owner), attribute, with_cut(nn.Parameter(started), cut))

"""How generation uses its ranks: replicas that make different videos, and in each the branches, tokens and heads."""

import math
from dataclasses import dataclass
from typing import Self

from torch.distributed.device_mesh import DeviceMesh

from vcore.errors import VcoreError
from vcore.parallel import world_size
from vcore.parallel.groups import Group, make_groups, make_mesh


@dataclass(frozen=True)
class ParallelDims:
    """Sizes, and this rank's groups. All ranks must ask for a group for the first time together."""

    dp_size: int = 1
    cfg_size: int = 1
    sp_size: int = 1
    device_type: str = "cpu"
    tp_size: int = 1

    @classmethod
    def choose(
        cls, ranks: int, dp_size: int, sp_size: int | None, device_type: str, branches: bool = False, tp_size: int = 1
    ) -> Self:
        """Two `branches` exchange one velocity a step, far less than tokens do, so they are split first."""
        fixed = dp_size * tp_size
        if ranks % fixed or (sp_size and ranks not in (fixed * sp_size, 2 * fixed * sp_size)):
            sizes = f"dp_size ({dp_size})" + (f" times tp_size ({tp_size})" if tp_size > 1 else "")
            sizes += f" times sp_size ({sp_size}), or twice that for CFG," if sp_size else ""
            raise VcoreError(f"{sizes} must {'equal' if sp_size else 'divide'} the number of ranks ({ranks})")
        replica = ranks // fixed
        tokens = sp_size or replica // (math.gcd(replica, 2) if branches else 1)
        return cls(dp_size, replica // tokens, tokens, device_type, tp_size)

    @property
    def size(self) -> int:
        return self.dp_size * self.cfg_size * self.sp_size * self.tp_size

    def _groups(self, *sizes: int) -> list[Group]:
        if self.size not in (1, world_size()):
            raise VcoreError(
                f"num_gpus is {self.size}, and the ranks that run number {world_size()}. Start a script with "
                f"`torchrun --nproc-per-node {self.size}`"
            )
        return make_groups(self.device_type, self.dp_size, *sizes)

    @property
    def replicas(self) -> Group:
        """The ranks in this one's place in each replica."""
        return self._groups(self.size // self.dp_size)[0]

    @property
    def everyone(self) -> Group:
        """The ranks that make one video."""
        return self._groups(self.size // self.dp_size)[1]

    @property
    def branches(self) -> Group:
        return self._groups(self.cfg_size, self.sp_size * self.tp_size)[1]

    @property
    def branch(self) -> Group:
        """The ranks that make one pass of the DiT together."""
        return self._groups(self.cfg_size, self.sp_size * self.tp_size)[2]

    @property
    def tokens(self) -> Group:
        return self._groups(self.cfg_size, self.sp_size, self.tp_size)[2]

    @property
    def tensor(self) -> Group:
        """The ranks that share each layer. They talk the most, so they are neighbours."""
        return self._groups(self.cfg_size, self.sp_size, self.tp_size)[3]

    def shard_mesh(self) -> DeviceMesh:
        """The ranks that share tokens share the weights, since a step cache may skip one branch and not the other."""
        if self.size != world_size():
            raise VcoreError(f"sharded weights need all {world_size()} ranks that run, so leave out num_gpus")
        sizes = self.size // (self.sp_size * self.tp_size), self.sp_size, self.tp_size
        return make_mesh(self.device_type, *sizes)["1"]

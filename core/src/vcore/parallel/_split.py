"""How generation uses its ranks: replicas that make different videos, and in each the CFG branches and the tokens."""

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from vcore.errors import VcoreError
from vcore.parallel import world_size
from vcore.parallel.groups import ALONE, Group, make_groups, make_mesh

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Team:
    """The ranks that make one video: all of them, those that differ in CFG branch, and those that share tokens."""

    everyone: Group = ALONE
    branches: Group = ALONE
    tokens: Group = ALONE


def replicas_for(videos: int, ranks: int) -> int:
    """The most replicas that all have a video to make. They exchange nothing, so nothing is faster."""
    return max(count for count in range(1, max(min(videos, ranks), 1) + 1) if ranks % count == 0)


@dataclass(frozen=True)
class Split:
    """`sp_size` None leaves it to each request whether two halves of a replica take a CFG branch each."""

    num_gpus: int
    dp_size: int
    sp_size: int | None
    device_type: str

    @classmethod
    def choose(cls, num_gpus: int | None, dp_size: int, sp_size: int | None, device_type: str) -> Self:
        ranks = world_size() if num_gpus is None else num_gpus
        for name, value in (("num_gpus", ranks), ("dp_size", dp_size), ("sp_size", 1 if sp_size is None else sp_size)):
            if type(value) is not int or value < 1:
                raise VcoreError(f"{name} must be a whole number from 1 up, not {value!r:.40}")
        if ranks % dp_size or (sp_size and ranks not in (dp_size * sp_size, 2 * dp_size * sp_size)):
            sizes = f"dp_size ({dp_size})" + (f" times sp_size ({sp_size}), or twice that for CFG," if sp_size else "")
            raise VcoreError(f"{sizes} must {'equal' if sp_size else 'divide'} the number of ranks ({ranks})")
        return cls(ranks, dp_size, sp_size, device_type)

    @property
    def team_size(self) -> int:
        return self.num_gpus // self.dp_size

    def sizes(self, guided: bool, sharded: bool) -> dict[str, int]:
        """Two branches exchange one velocity a step, far less than tokens do. Sharding prefers one large group."""
        tokens = self.sp_size or self.team_size // (math.gcd(self.team_size, 2) if guided and not sharded else 1)
        return {"dp_size": self.dp_size, "cfg_size": self.team_size // tokens, "sp_size": tokens}

    def _started(self) -> None:
        if self.num_gpus not in (1, world_size()):
            raise VcoreError(
                f"num_gpus is {self.num_gpus}, and the ranks that run number {world_size()}. Start a script with "
                f"`torchrun --nproc-per-node {self.num_gpus}`"
            )

    @functools.cached_property
    def replicas(self) -> tuple[Group, Group]:
        """The ranks in this one's place in each replica, and the ranks of this replica."""
        self._started()
        across, within = make_groups(self.device_type, self.dp_size, self.team_size)
        return across, within

    @functools.cached_property
    def _teams(self) -> dict[int, Team]:
        """Made together, since every rank must make every group, whatever its replica is asked for."""
        choices = sorted({self.sizes(guided, False)["sp_size"] for guided in (False, True)})
        groups = {n: make_groups(self.device_type, self.dp_size, self.team_size // n, n)[1:] for n in choices}
        return {size: Team(self.replicas[1], *pair) for size, pair in groups.items()}

    def team(self, guided: bool, sharded: bool) -> Team:
        self._started()
        return self._teams[self.sizes(guided, sharded)["sp_size"]]

    def shard_mesh(self) -> "DeviceMesh":
        """The ranks that share tokens share the weights, since TeaCache may skip one CFG branch and not the other."""
        self._started()
        if self.num_gpus < world_size():
            raise VcoreError("sharded weights need all ranks, so leave out num_gpus")
        size = self.sizes(False, True)["sp_size"]
        return make_mesh(self.device_type, self.num_gpus // size, size)["1"]

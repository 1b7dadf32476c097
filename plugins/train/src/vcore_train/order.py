"""Which rows are held out, and which each step takes."""

import functools
import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore_train.config import Config
from vcore_train.seeds import generator_for

MAX_EPOCH_ROWS = 100_000_000


class Order:
    """An epoch shuffles each bucket of equal shapes into batches, and then the batches.

    A bucket's last batch is filled up from its first, so that no row is left out. `sets` holds each set's rows and how
    often an epoch takes them. A fraction is drawn anew in each epoch.
    """

    def __init__(
        self, keys: Sequence[Hashable], batch_size: int, seed: int, sets: Sequence[tuple[Sequence[int], float]] = ()
    ) -> None:
        self._buckets: dict[Hashable, list[tuple[Tensor, int]]] = {}
        for rows, repeats in sets or [(range(len(keys)), 1)]:
            own: dict[Hashable, list[int]] = {}
            for index in rows:
                own.setdefault(keys[index], []).append(index)
            for key, alike in own.items():
                self._buckets.setdefault(key, []).append((torch.tensor(alike), max(round(len(alike) * repeats), 1)))
        counts = [sum(count for _, count in bucket) for bucket in self._buckets.values()]
        if sum(counts) > MAX_EPOCH_ROWS:
            raise VcoreError(f"with these repeats an epoch has more than {MAX_EPOCH_ROWS:,} rows, which is the limit")
        self._size, self._seed = batch_size, seed
        self.steps_an_epoch = sum(math.ceil(count / batch_size) for count in counts)
        self._epoch = functools.lru_cache(maxsize=1)(self._shuffled)

    def _shuffled(self, epoch: int) -> Tensor:
        generator, batches = generator_for(self._seed, "order", epoch), []

        def taken(rows: Tensor, count: int) -> Tensor:
            times, rest = divmod(count, len(rows))
            drawn = torch.randperm(len(rows), generator=generator)[:rest] if rest else slice(0)
            return torch.cat([rows.repeat(times), rows[drawn]])

        for bucket in self._buckets.values():
            rows = torch.cat([taken(*own) for own in bucket])
            places = torch.arange(math.ceil(len(rows) / self._size) * self._size) % len(rows)
            batches.append(rows[torch.randperm(len(rows), generator=generator)[places]].view(-1, self._size))
        return torch.cat(batches)[torch.randperm(self.steps_an_epoch, generator=generator)]

    def rows(self, step: int) -> list[int]:
        epoch, place = divmod(step - 1, self.steps_an_epoch)
        return self._epoch(epoch)[place].tolist()


def held_out_rows(config: Config, sets: Sequence[range]) -> list[int]:
    """`sets` are those of the config's `data`, and then any of `held_out.data`."""
    if not (wanted := config.held_out):
        return []
    if wanted.data:
        return [index for rows in sets[len(config.data) :] for index in rows]
    total = sets[-1].stop
    count = min(total // 10, 4) if wanted.rows is None else wanted.rows
    if count > total - len(sets):
        raise VcoreError(f"held_out.rows ({count}) would leave a set with nothing to train on. There are {total} rows")
    drawn = torch.randperm(total, generator=generator_for(config.seed, "held out")).tolist()
    firsts = {rows.start for rows in sets}  # So that each set keeps a row.
    return sorted([index for index in drawn[: count + len(sets)] if index not in firsts][:count])


def order_of(config: Config, keys: Sequence[Hashable], sets: Sequence[range], held_out: Sequence[int]) -> Order:
    """With `weights` an epoch is as long as without, and each set has its share of it."""
    absent = set(held_out)
    own = [[index for index in rows if index not in absent] for rows in sets[: len(config.data)]]
    repeats = config.repeats or [1.0] * len(own)
    if weights := config.weights:
        total = sum(map(len, own))
        repeats = [total * weight / sum(weights) / len(rows) for weight, rows in zip(weights, own, strict=True)]
    return Order(keys, config.batch_size, config.seed, list(zip(own, repeats, strict=True)))

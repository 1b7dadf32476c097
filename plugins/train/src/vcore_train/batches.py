"""The way of each step's rows to the device."""

import dataclasses
import functools
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import torch

from vcore.latents import VIDEO
from vcore.trainable import LATENT, STATE_TIMESTEPS, STATES, THUMBNAILS, Row
from vcore.training import Batch
from vcore_train.dropout import after_dropout
from vcore_train.seeds import generator_for

if TYPE_CHECKING:
    from vcore_train.job import Job

_STEPS_AHEAD = 2
_CACHE_BYTES = 1 << 30


class Batches:
    """Reads a few steps ahead on a thread. `empty` and `negative` are those prompts' columns, on the device."""

    def __init__(self, job: "Job", empty: Row | None, negative: Row | None) -> None:
        self._job, self._empty, self._negative, self._device = job, empty, negative, job.runtime.device
        self._share = job.config.batch_size // job.ranks.samples.size
        self._first = self._share * job.ranks.samples.rank
        self._cache: dict[int, Row] = {}
        self._cached_bytes = 0
        self._other_shapes = functools.cache(self._shapes_beside)

    def _shapes_beside(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Those of the other streams, where there are no clips."""
        model = self._job.pipe.model
        shapes = model.latent_shapes(model.request_for((1, *shape), self._job.defaults))
        return {name: own[1:] for name, own in shapes.items() if name != VIDEO}

    def _row(self, index: int) -> Row:
        if index in self._cache:
            return self._cache[index]
        row = dict(self._job.dataset.row(index).tensors)
        method, clip = self._job.method, [LATENT, *self._job.trainable.stream_columns.values()]
        for name in {STATES, STATE_TIMESTEPS, THUMBNAILS, *(() if method.needs_clips else clip)} - {*method.columns}:
            row.pop(name, None)
        self._cached_bytes += sum(tensor.nbytes for tensor in row.values())
        if self._device.type == "cuda":
            row = {name: tensor.pin_memory() for name, tensor in row.items()}
        if self._cached_bytes <= _CACHE_BYTES:
            self._cache[index] = row
        return row

    def _read(self, step: int) -> tuple[tuple[int, ...], list[Row]]:
        indices = self._job.order.rows(step)[self._first :][: self._share]
        with self._job.runtime.current():
            return self._job.shapes[indices[0]], [self._row(index) for index in indices]

    def _batch(
        self, step: int, shape: tuple[int, ...], stored: Sequence[Row], first: int, dropout: bool = True
    ) -> Batch:
        config, places = self._job.config, range(first, first + len(stored))
        own, trainable = self._job.method.columns, self._job.trainable
        rows = [{n: x.to(self._device, non_blocking=True) for n, x in row.items() if n not in own} for row in stored]
        latents, others = None, {}
        if self._job.method.needs_clips:
            latents = trainable.normalise(torch.stack([row.pop(LATENT) for row in rows]).float())
            for name, column in trainable.stream_columns.items():
                others[name] = trainable.normalise_stream(name, torch.stack([row.pop(column) for row in rows]).float())
        placed = zip(rows, places, strict=True)
        if dropout:
            rows = [dict(after_dropout(row, self._empty, trainable, config, step, place)) for row, place in placed]
        return Batch(
            step,
            latents,
            rows,
            tuple(generator_for(config.seed, "sample", step, place) for place in places),
            generator_for(config.seed, "step", step),
            [{**row, **self._negative} for row in rows] if self._negative else None,
            shape,
            self._device,
            [{name: row[name] for name in own} for row in stored],
            others,
            {name: x.shape[1:] for name, x in others.items()} or self._other_shapes(shape),
        )

    def fixed(self, index: int, draw: int) -> Batch:
        """A row by itself and without dropout. Its noise depends on `draw`, and on no step of the run."""
        batch = self._batch(1, self._job.shapes[index], [self._row(index)], 0, dropout=False)
        own, shared = (generator_for(self._job.config.seed, "held out", index, draw, x) for x in ("sample", "shared"))
        return dataclasses.replace(batch, generators=(own,), shared=shared)

    def of(self, steps: range) -> Generator[list[Batch], None, None]:
        """For each step, this rank's parts of its batch."""
        share, most = self._share, self._job.config.micro_batch_size
        size = max(size for size in range(1, (most or share) + 1) if share % size == 0)
        with ThreadPoolExecutor(1) as pool:
            ahead: deque[Future[tuple[tuple[int, ...], list[Row]]]]
            ahead = deque(pool.submit(self._read, step) for step in steps[:_STEPS_AHEAD])
            for step in steps:
                if step + _STEPS_AHEAD in steps:
                    ahead.append(pool.submit(self._read, step + _STEPS_AHEAD))
                shape, rows = ahead.popleft().result()
                yield [
                    self._batch(step, shape, rows[at : at + size], self._first + at) for at in range(0, len(rows), size)
                ]

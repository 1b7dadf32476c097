"""Turns inputs into shards. One thread decodes the next clips while the encoders work."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from vcore.errors import OutOfMemory, VcoreError
from vcore.media.sound import Sound
from vcore.trainable import LATENT, THUMBNAILS, Encoders, Row, Trainable
from vcore_train.data.manifest import Manifest
from vcore_train.data.sounds import Soundtrack
from vcore_train.latent_check import thumbnails
from vcore_train.prepare.clips import Pixels, Shown, read_clips
from vcore_train.prepare.folder import Notes, ShardWriter, writing_shard
from vcore_train.prepare.sizes import Sizes
from vcore_train.prepare.sources import Input
from vcore_train.prepare.trajectories import Teacher

_CLIPS_AHEAD = 2

T = TypeVar("T")
Decoded = tuple[Pixels, Row, Sound | None] | str | None


def ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items, made on another thread. Closing this stops it."""
    waiting: queue.Queue[T] = queue.Queue(_CLIPS_AHEAD)
    stop = threading.Event()

    def make() -> None:
        with closing(items):
            for item in items:
                while not stop.is_set():
                    with suppress(queue.Full):
                        waiting.put(item, timeout=0.05)
                        break
                if stop.is_set():
                    return

    with ThreadPoolExecutor(1, "vcore-decode") as pool:
        making = pool.submit(make)
        try:
            while not (making.done() and waiting.empty()):
                with suppress(queue.Empty):
                    yield waiting.get(timeout=0.05)
            making.result()
        finally:
            stop.set()


def _clips(item: Input, file: Path, sizes: Sizes, trainable: Trainable) -> Iterator[Decoded]:
    shown: Shown = []
    track = Soundtrack(file) if trainable.takes_sound else None
    for clip in read_clips(file, sizes, item.segment, shown if item.actions or track else None):
        actions: Row = {}
        (numbers, times), shown[:] = zip(*shown[: len(clip)] or [(0, 0.0)], strict=True), []
        if item.actions:
            actions = trainable.encode_actions(
                item.actions, numbers, numbers[-1] / times[-1] if times[-1] else sizes.fps
            )
        yield clip, actions, track.during(times[0], len(clip) / sizes.fps) if track else None


def _reason(error: VcoreError, item: Input) -> str:
    return str(error).replace(f" {item.file}", " it").replace(str(item.file), "it", 1)


def _decoded(inputs: Sequence[Input], sizes: Sizes | None, trainable: Trainable) -> Generator[Decoded, None, None]:
    """For each input its clips with their actions, then the reason if it failed, then None."""
    for item in inputs:
        try:
            if item.file and sizes:
                yield from _clips(item, item.file, sizes, trainable)
        except VcoreError as error:
            yield _reason(error, item)
        yield None


@dataclass(frozen=True)
class Encoder:
    """`sizes` is None for prompts alone. A `teacher` adds a trajectory to each prompt or clip."""

    trainable: Trainable
    encoders: Encoders
    sizes: Sizes | None
    i2v: bool
    teacher: Teacher | None = None

    def _add(self, writer: ShardWriter, size: str, labels: dict[str, Any], row: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in row.items():
            # This comes of the weights or the precision. Skipping the input would hide that.
            if not tensor.isfinite().all():
                raise VcoreError(f"the {name} of {labels['id']} is not finite. Try --dtype float32")
        writer.add(size, labels, row)

    def _add_input(self, writer: ShardWriter, item: Input, place: int, decoded: Iterator[Decoded]) -> None:
        text = None
        if not self.sizes:
            text = self.trainable.encode_text(item.caption, self.encoders)
            self._add(writer, "prompt", {"id": item.id, "caption": item.caption}, text)
        number = 0
        while (found := next(decoded)) is not None:
            if isinstance(found, str):
                writer.notes.skips.append((f"the rest of {item.id}" if number else item.id, found))
                continue
            clip, actions, sound = found
            name, number = f"{item.id}#{number + 1}" if number else item.id, number + 1
            assert self.sizes
            text = text or self.trainable.encode_text(item.caption, self.encoders)
            pixels = torch.from_numpy(clip).to(self.encoders.runtime.device).movedim(-1, 0).float()
            pixels = pixels.div_(255).mul_(2).sub_(1).contiguous()
            latent = self.trainable.encode_video(pixels, self.encoders)
            image = self.trainable.encode_image(pixels, self.encoders) if self.i2v else {}
            (frames, height, width, _), fps = clip.shape, float(self.sizes.fps)
            labels = {
                "id": name,
                "file_name": item.name,
                "caption": item.caption,
                "media_type": "video" if frames > 1 else "image",
                "width": width,
                "height": height,
                "num_frames": latent.shape[1],  # Latent frames, as in FastVideo.
                "duration_sec": frames / fps,
                "fps": fps,
            }
            heard = self.trainable.encode_sound(sound, frames, fps, self.encoders) if sound else {}
            row: Row = {**text, **image, **actions, **heard}
            if self.teacher:
                labels["seed"] = seed = self.teacher.request.seed + place * self.sizes.clips + number - 1
                [row] = self.teacher.rows([row], [seed], latent.shape)
            self._add(
                writer, f"{frames}x{height}x{width}", labels, {LATENT: latent, THUMBNAILS: thumbnails(clip), **row}
            )

    def _add_asset(self, writer: ShardWriter, item: Input, sizes: Sizes) -> None:
        assert item.file
        size = sizes.lengths[0], *sizes.buckets[0]
        try:
            row = self.trainable.encode_asset(item.file, size, self.encoders)
        except VcoreError as error:
            return writer.notes.skips.append((item.id, _reason(error, item)))
        labels = {"id": item.id, "file_name": item.name, "caption": item.caption, "media_type": "asset"}
        text = self.trainable.encode_text(item.caption, self.encoders)
        return self._add(writer, "x".join(map(str, size)), labels, {**row, **text})

    def _add_trajectories(self, writer: ShardWriter, items: Sequence[Input], first: int, teacher: Teacher) -> None:
        request, seeds = teacher.request, range(teacher.request.seed + first, teacher.request.seed + first + len(items))
        texts = [self.trainable.encode_text(item.caption, self.encoders) for item in items]
        for item, seed, row in zip(items, seeds, teacher.rows(texts, seeds), strict=True):
            labels = {"id": item.id, "caption": item.caption, "seed": seed}
            self._add(writer, f"{request.num_frames}x{request.height}x{request.width}", labels, row)

    def write(
        self, folder: Path, plan: Manifest, shards: Mapping[int, Sequence[Input]], tick: Callable[[], None]
    ) -> dict[int, Notes]:
        """Writes any of a set's shards, given each one's inputs by its number. `tick` is called after each input."""
        notes, inputs = {}, [item for items in shards.values() for item in items]
        decoded = ahead(_decoded([] if self.trainable.asset_suffixes else inputs, self.sizes, self.trainable))
        with closing(decoded), torch.no_grad(), self.encoders.runtime.current():
            for number, items in shards.items():
                with writing_shard(folder, number, plan.stamp) as writer:
                    for place, item in enumerate(items):
                        first = number * plan.inputs_per_shard + place
                        try:
                            if self.sizes and self.trainable.asset_suffixes:
                                self._add_asset(writer, item, self.sizes)
                            elif self.sizes or not (teacher := self.teacher):
                                self._add_input(writer, item, first, decoded)
                            elif place % teacher.batch == 0:
                                self._add_trajectories(writer, items[place:][: teacher.batch], first, teacher)
                        except torch.OutOfMemoryError:
                            advice = "Free the device and run this again to resume, or choose a smaller size"
                            raise OutOfMemory(f"out of memory while encoding {item.name}. {advice}") from None
                        tick()
                notes[number] = writer.notes
        return notes

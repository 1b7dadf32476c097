"""The stage that turns latents into frames on the host, as they come."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from vcore._engine.memory import is_shortage
from vcore.decoding._tiles import LEAST_SIDE, decode_in_tiles
from vcore.errors import OutOfMemory
from vcore.parallel.groups import ALONE
from vcore.runtime import Runtime
from vcore.stage import FRAMES, LATENTS, Frames, Run, Stage, State, T

__all__ = ["ALONE", "Decode", "Decoder", "Share", "encoding_convolutions", "exact_convolutions", "to_uint8"]

log = logging.getLogger("vcore")


class Share(Protocol):
    @property
    def size(self) -> int:
        """How many pieces can be worked on at once."""

    def map(self, work: Callable[[T], Tensor], items: Sequence[T]) -> Iterator[Tensor]:
        """As Python's `map`. Items in the same place of two calls are worked on with the same `cache`."""


class Decoder(Protocol):
    """One whose result depends mostly on nearby latents sets `tileable = True`, and is retried in tiles if need be.

    One that can cut its work into independent pieces sets `shareable = True`. Its `decode` then takes a third argument,
    a `Share`, and has the pieces done through it.
    """

    def decode(self, latents: Tensor, cache: dict[Any, Any]) -> Iterator[Tensor]:
        """Normalised latents [1, channels, frames, h, w] to chunks of [frames, height, width, 3] near -1..1.

        `cache` starts empty and is passed again with the clip's later latents.
        """


def exact_convolutions() -> AbstractContextManager[Any]:
    """cuDNN would otherwise do float32 convolutions with ten bits of precision."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def encoding_convolutions(runtime: Runtime) -> AbstractContextManager[Any]:
    """For a VAE's float32 encoder. Beside a 16-bit DiT, ten bits in each product keep the latents within 0.3%."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=runtime.dtype != torch.float32)


def to_uint8(pixels: Tensor) -> Tensor:
    return pixels.float().mul(127.5).add_(127.5).clamp_(0, 255).round_().to(torch.uint8)


def _to_uint16(pixels: Tensor) -> Tensor:
    return pixels.float().mul(32767.5).add_(32767.5).clamp_(0, 65535).round_().to(torch.uint16)


def _send_to_host(frames: Tensor) -> Callable[[], Frames]:
    """Start a copy, and return the function that waits for it."""
    if not frames.is_cuda:
        return frames.contiguous().cpu().numpy
    host = torch.empty(frames.shape, dtype=frames.dtype, pin_memory=True).copy_(frames, non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> Frames:
        copied.synchronize()
        # Pinned memory is slow to allocate, so it goes back to the pool rather than to the caller.
        return host.numpy().copy()

    return wait


class Decode(Stage):
    """Runs the part that `decoder_part` names, one chunk ahead of its consumer so that the device never waits.

    If memory runs out, it starts again with the other weights dropped, and then in ever smaller tiles.
    """

    name = "decode"
    needs = (LATENTS,)
    provides = (FRAMES,)
    uses: Sequence[str] = ("decoder",)
    decoder_part = "decoder"
    overlaps = True

    def run(self, state: State, run: Run) -> None:
        state[FRAMES] = self._frames(state[LATENTS], run)

    def _frames(self, chunks: Iterator[Tensor], run: Run) -> Iterator[Frames]:
        seen: list[Tensor] = []

        def kept() -> Iterator[Tensor]:
            for index in itertools.count():
                if index == len(seen):
                    seen.extend(itertools.islice(chunks, 1))
                if index == len(seen):
                    return
                if index:  # Kept for a retry, and not on the device, where a long stream would pile up.
                    seen[index - 1] = seen[index - 1].cpu()
                yield seen[index]

        def whole() -> Iterator[Iterator[Tensor]]:
            cache: dict[Any, Any] = {}
            for latents in chunks if run.endless else kept():
                decoder = self._decoder(run)
                share = [run.ranks.everyone] if getattr(decoder, "shareable", False) else []
                yield decoder.decode(latents.to(run.runtime.device), cache, *share)

        def tiled(side: int) -> Iterator[Iterator[Tensor]]:
            latents = torch.cat([chunk.to(run.runtime.device) for chunk in seen], 2)
            yield decode_in_tiles(lambda tile: self._decoder(run).decode(tile, {}), latents, side)

        done, side = 0, None
        while True:
            try:
                for frames in self._send(whole() if side is None else tiled(side), done, run):
                    done += len(frames)
                    yield frames
                return
            except (RuntimeError, MemoryError) as error:
                if run.endless or not is_shortage(error):
                    raise
            seen.extend(chunks)
            alone = run.ranks.everyone.size == 1  # One rank of several cannot start again by itself.
            if alone and run.make_room():
                continue
            side = (side or max(seen[0].shape[-2:])) // 2
            if not alone or side < LEAST_SIDE or not self._tileable(run):
                failure = OutOfMemory("out of memory in the stage decode")
                failure.latents = torch.cat([latents.cpu() for latents in seen], 2)
                raise failure
            log.warning(f"out of memory in decoding. Trying tiles of {side} latents, which changes the frames slightly")

    def _send(self, groups: Iterator[Iterator[Tensor]], skip: int, run: Run) -> Iterator[Frames]:
        """All frames but the first `skip`, which an earlier attempt has delivered."""
        done, rounded = 0, _to_uint16 if run.request.bit_depth == 10 else to_uint8
        for group in groups:
            waiting: Callable[[], Frames] | None = None
            for pixels in group:
                done += len(pixels)
                if done > skip:
                    run.step(done, 0 if run.endless else run.request.num_frames, "pixels", pixels)
                    ready, waiting = waiting, _send_to_host(rounded(pixels[skip - done :]))
                    if ready:
                        yield ready()
            if waiting:
                yield waiting()

    def _decoder(self, run: Run) -> Decoder:
        try:
            return run.part(self.decoder_part)
        except OutOfMemory as error:  # Not even its weights fit, and the latents deserve saving all the more.
            raise MemoryError from error

    def _tileable(self, run: Run) -> bool:
        try:
            return getattr(self._decoder(run), "tileable", False)
        except MemoryError:
            return False

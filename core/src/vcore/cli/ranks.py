"""A command as one rank of several: joining the others, ending with them, and saying why it failed."""

import json
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from vcore import cli, parallel
from vcore.cli.launch import ARGUMENTS, FOLDER, launch
from vcore.cli.terminal import drop_unwritable_output, plain_message, try_to_say
from vcore.errors import VcoreError
from vcore.files import atomic_write

if TYPE_CHECKING:
    from vcore.parallel.groups import Group

# For a rank to end by itself, and remove its partial files, once another has gone.
_SECONDS_OF_GRACE = 3


def _watch(world: "Group") -> Callable[[], None]:
    """End this process soon after the rank before it has gone without a farewell. Returns the farewell.

    A rank that waits for a GPU's collective would otherwise hang, and neither signals nor other machines reach it.
    """
    import torch
    import torch.distributed as dist

    ring = dist.new_group(backend="gloo", timeout=timedelta(days=3650))

    def listen() -> None:
        try:
            dist.recv(torch.zeros(1), (world.rank - 1) % world.size, ring)
        except RuntimeError:
            time.sleep(_SECONDS_OF_GRACE)
            os._exit(1)

    (thread := threading.Thread(target=listen, daemon=True)).start()

    def farewell() -> None:
        world.collect(None)
        dist.send(torch.zeros(1), (world.rank + 1) % world.size, ring)
        thread.join()
        world.collect(None)

    return farewell


def _report(error: Exception) -> None:
    """Leave the error for the launcher, which shows only the first. Without one, or on a full disk, show it here."""
    plain, rank = plain_message(error), parallel.rank()
    message = plain or "".join(traceback.format_exception(error)).strip()
    if folder := os.environ.get(FOLDER):
        with suppress(VcoreError), atomic_write(Path(folder, f"rank-{rank}.json")) as partial:
            partial.write_text(json.dumps([time.time(), rank, message, plain is not None]))
    if not folder or not Path(folder, f"rank-{rank}.json").exists():
        try_to_say(f"error: rank {rank}: {message}", on_every_rank=True)


@contextmanager
def _as_rank(device: str | None) -> Iterator["Group"]:
    from vcore.parallel.groups import join

    code = 0
    try:
        # Python runs no signal handler while this rank waits for the others to join, so let SIGTERM kill it.
        handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
        farewell = _watch(world := join(device))
        signal.signal(signal.SIGTERM, handler)
        yield world
        print(end="", flush=True)  # A plugin's `print` may still be in the buffer.
        farewell()
    except BrokenPipeError:
        code = 1
    except Exception as error:
        _report(error)
        code = 1
    except (SystemExit, KeyboardInterrupt) as end:
        code = int(end.code or 0) if isinstance(end, SystemExit) else 130
    drop_unwritable_output()
    # Tearing down process groups can hang while another rank is in a collective.
    os._exit(code)


def on_ranks(work: Callable[["Group"], object], num_gpus: int | None, device: str | None) -> None:
    """Do a command's work, given the group of all ranks: here, or on `num_gpus` new ranks that run the same command.

    Under torchrun, this process is one of the ranks already, and it ends with the work.
    """
    if (started := parallel.world_size()) > 1:
        with _as_rank(device) as world:
            if num_gpus not in (None, started):
                raise VcoreError(f"torchrun started {started} ranks, so leave out --num-gpus {num_gpus}")
            work(world)
    elif num_gpus not in (None, 1):
        launch(cli.running, num_gpus or 0, device)
    else:
        from vcore.parallel.groups import ALONE

        work(ALONE)


def _end_with_launcher(launcher: int) -> None:
    """A launcher that is killed cannot stop its ranks, which would go on holding the GPUs and writing output."""
    while os.getppid() == launcher:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_end_with_launcher, args=(os.getppid(),), daemon=True).start()
    cli.main(json.loads(Path(os.environ[FOLDER], ARGUMENTS).read_text()))

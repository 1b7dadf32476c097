"""Starts a command's ranks through torch's elastic launcher, and reports how they ended."""

import json
import logging
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from vcore.errors import VcoreError

# Names the folder that holds the command's arguments, and gets each rank's error.
FOLDER = "VCORE_LAUNCH_FOLDER"
ARGUMENTS = "arguments.json"
MAX_RANKS = 256
# Time for training to save after a signal. Ranks do not wait for it once one of them has failed.
_SECONDS_TO_STOP = 600


def _check_devices(ranks: int, device: str | None) -> None:
    import torch

    if not 1 <= ranks <= MAX_RANKS:
        raise VcoreError(f"--num-gpus must be from 1 to {MAX_RANKS}, not {ranks}")
    if device not in (None, "auto", "cuda", "cpu"):
        raise VcoreError(f"with --num-gpus the device is cuda or cpu, not {device}. CUDA_VISIBLE_DEVICES picks cards")
    if device != "cpu" and (found := torch.cuda.device_count()) < ranks:
        raise VcoreError(f"--num-gpus is {ranks}, and torch sees {found}. With --device cpu, ranks are CPU processes")
    if not torch.distributed.is_available() or (device != "cpu" and not torch.distributed.is_nccl_available()):
        raise VcoreError("--num-gpus needs a torch with torch.distributed, and on GPUs with NCCL. On Windows, use WSL")


@contextmanager
def _environment(folder: str, ranks: int) -> Iterator[None]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    usual = {"OMP_NUM_THREADS": str(max(cores // ranks, 1)), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(_SECONDS_TO_STOP)}
    for loopback in {"lo", "lo0"} & {name for _, name in socket.if_nameindex()}:
        usual |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if sys.platform == "win32":
        usual["USE_LIBUV"] = "0"  # torch's builds for Windows lack it.
    before = dict(os.environ)
    os.environ.update({**usual, **before, FOLDER: folder})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def _signals_to_pass_on() -> Iterator[str]:
    """Yields their names, and afterwards restores the handlers that torch's launcher replaces."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]
    handlers = {number: signal.getsignal(number) for number in numbers}
    # nohup ignores SIGHUP, and that must hold.
    passed = [number for number in numbers if handlers[number] != signal.SIG_IGN]
    if sys.platform == "win32":  # The console sends Ctrl-C to the ranks itself, and the launcher only waits for them.
        signal.signal(signal.SIGINT, lambda number, frame: None)
        passed = [signal.SIGTERM]
    try:
        yield ",".join(number.name for number in passed)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _first_error(folder: Path, plain_only: bool = False) -> VcoreError | None:
    errors = sorted(json.loads(path.read_text()) for path in folder.glob("rank-*.json"))
    messages = [f"rank {rank}: {message}" for _, rank, message, plain in errors if plain or not plain_only]
    return VcoreError(messages[0]) if messages else None


def _cause(folder: Path, codes: Mapping[int, int]) -> BaseException:
    """A rank that was killed, or else the first to leave an error. The others only noticed."""
    for rank, code in codes.items():
        if code > 255:  # Windows reports a crash as a large exit code.
            return VcoreError(f"rank {rank} crashed with the code 0x{code:X}")
        if code < 0 and code != -signal.SIGTERM:
            name = next((number.name for number in signal.Signals if number == -code), f"signal {-code}")
            advice = ". The machine may have run out of memory" if name == "SIGKILL" else ""
            return VcoreError(f"rank {rank} was killed by {name}{advice}")
    return _first_error(folder) or SystemExit(max(128 - code if code < 0 else code for code in codes.values()))


def launch(arguments: Sequence[str], ranks: int, device: str | None) -> None:
    """Run `vcore ARGUMENTS` on ranks of this machine, which meet on a free loopback port."""
    _check_devices(ranks, device)
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    for name in [name for name in logging.root.manager.loggerDict if name.startswith("torch.distributed.elastic")]:
        logging.getLogger(name).setLevel(logging.CRITICAL)  # Each has a level of its own.
    with tempfile.TemporaryDirectory() as folder, _environment(folder, ranks), _signals_to_pass_on() as signals:
        # The launcher would take a $ in a prompt for one of its macros.
        Path(folder, ARGUMENTS).write_text(json.dumps(list(arguments)))
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            logs_specs=DefaultLogsSpecs(folder),
            run_id=Path(folder).name,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            rdzv_configs={"is_host": True},
            local_addr="127.0.0.1",
            max_restarts=0,
            signals_to_handle=signals,
        )
        try:
            elastic_launch(config, sys.executable)("-P", "-m", "vcore.cli.ranks")
        except ChildFailedError as error:
            raise _cause(Path(folder), {rank: failure.exitcode for rank, failure in error.failures.items()}) from None
        except SignalException as error:
            # A failure to save must be told. A traceback only shows that one rank stopped before another.
            raise _first_error(Path(folder), plain_only=True) or SystemExit(128 + error.sigval) from None

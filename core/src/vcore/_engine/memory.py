"""How much of the device's memory a pipeline may use, and what happens when it runs out."""

import math
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from vcore.errors import OutOfMemory, VcoreError

GIB = 2**30
# CUDA's context and the libraries' kernels lie outside PyTorch's allocator. Part of them loads at first use.
_OUTSIDE, _STILL_TO_LOAD = GIB, GIB // 2
# For cgroups v2 and v1: the limit, the use, and the part of that which is cached files and can be given up.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "(?:in)?active_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
}
_SIZE = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*(([KMGT])(I?B)?|B)?\s*", re.IGNORECASE)


def parse_size(size: object) -> int:
    """Bytes, from a number of GiB or a text such as 16GiB. GB means GiB too, as on a graphics card's box."""
    number, power = size, 3
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, power = float(match[1]), "BKMGT".index((match[2] or "G")[0].upper())
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number * 1024**power < 2**50:
        raise VcoreError(f"max_memory is a number of GiB, or a size such as 16GiB or 500MiB, not {size!r:.40}")
    return math.ceil(number * 1024**power)


def gib(size: float) -> str:
    return f"{size / GIB:.3g} GiB"


def overhead(device: torch.device) -> int:
    return _OUTSIDE if device.type == "cuda" else 0


def room(device: torch.device, cap: int | None, held: int) -> float:
    """The bytes that a pipeline's tensors may take, if it holds `held` of them already."""
    allowed = math.inf if cap is None else cap - overhead(device)
    if device.type != "cuda":
        return allowed
    (free, total), allocated = torch.cuda.mem_get_info(device), torch.cuda.memory_allocated(device)
    usable = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return min(allowed, usable - allocated + held - _STILL_TO_LOAD)


def capacity(device: torch.device, cap: int | None) -> float:
    """The most that a pipeline could have. On a GPU it ignores what is free, so that each run decides alike."""
    whole = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_room()
    return min(whole, cap or math.inf)


def _counter(file: Path, name: str) -> int:
    return sum(map(int, re.findall(rf"(?m)^{name}:? +([0-9]+)", file.read_text())))


def host_room(root: Path = Path("/")) -> float:
    """The bytes that are free on the host, and in each control group around this process, such as a container's."""
    rooms = [math.inf]
    with suppress(OSError):
        rooms.append(1024 * _counter(root / "proc/meminfo", "MemAvailable") or math.inf)
        groups = re.findall(r"(?m)^[0-9]+:(|memory):(/.*)", (root / "proc/self/cgroup").read_text())
        for controller, group in groups:
            limit, used, cache = _CGROUP_FILES[controller]
            for level in (Path(group), *Path(group).parents):
                folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
                with suppress(OSError, ValueError):  # A group without a limit has no such file, or "max" in it.
                    free = int((folder / limit).read_text()) - int((folder / used).read_text())
                    rooms.append(free + _counter(folder / "memory.stat", cache))
    return min(rooms)


@contextmanager
def limited(device: torch.device, limit: int | None) -> Iterator[None]:
    """Have PyTorch's allocator refuse to grow past `limit` bytes."""
    if limit is None or device.type != "cuda":
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(max(limit / total, 0.0), before), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


def is_shortage(error: BaseException) -> bool:
    signs = ("can't allocate memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    told = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return told or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def explain_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_shortage(error):
            raise
        traceback.clear_frames(error.__traceback__)  # Or whoever handles the error would keep its tensors.
        detail = ". ".join(str(error).split(". ")[:3])
        advice = "Try a smaller video or model, or --placement streamed"
        raise OutOfMemory(f"out of memory in {doing}. {advice}. {detail}") from error

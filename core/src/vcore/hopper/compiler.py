"""CUDA source to machine code for sm_90a, cached on disk."""

import contextlib
import ctypes
import functools
import hashlib
import re
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path

import torch

from vcore.errors import VcoreError
from vcore.files import atomic_write, cache_folder

_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_FLAGS = (b"--gpu-architecture=sm_90a", b"--std=c++17", b"--use_fast_math")


@functools.cache
def nvrtc() -> ctypes.CDLL | None:
    """The library of torch's own CUDA version, from NVIDIA's wheel or else from the system."""
    major = (torch.version.cuda or "*").partition(".")[0]
    wheels = spec.submodule_search_locations or () if (spec := find_spec("nvidia")) else ()
    for path in [*(path for root in wheels for path in Path(root).glob(f"*/lib/libnvrtc.so.{major}")), None]:
        with contextlib.suppress(OSError):
            # NVRTC opens its companion by name, which finds it only if it is loaded already.
            for companion in path.parent.glob("libnvrtc-builtins.so.*") if path else ():
                ctypes.CDLL(str(companion))
            return ctypes.CDLL(str(path or f"libnvrtc.so.{major}"))
    return None


def _matrix_instructions(columns: int) -> Iterator[str]:
    """wgmma names every register of its accumulator, so each width and type needs its own wrappers."""
    count = columns // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    a, b, c, d, e, f, g = (f"%{count + i}" for i in range(7))
    for name, kind, types, scales in (
        ("mma", "float", 'k16.f32." TYPE "." TYPE "', ", 1, 1"),
        ("mma8", "float", "k32.f32.e4m3.e4m3", ", 1, 1"),
        ("mma8", "int", "k32.s32.s8.s8", ""),
        ("mma8_unsigned", "int", "k32.s32.u8.u8", ""),
    ):
        accumulators = ", ".join(f'"+{"r" if kind == "int" else "f"}"(d[{i}])' for i in range(count))
        instruction = f"wgmma.mma_async.sync.aligned.m64n{columns}{types} {{{registers}}}"
        layouts, layout = (", 0, 0", f", {g}") if name == "mma" else ("", "")
        yield f"""
DEVICE void {name}({kind} (&d)[{count}], u64 a, u64 b, int accumulate) {{
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, {c}, 0; {instruction}, {a}, {b}, p{scales}{layouts}; }}"
               : {accumulators} : "l"(a), "l"(b), "r"(accumulate));
}}
template <int N_INNERMOST = 0> DEVICE void {name}({kind} (&d)[{count}], const u32 (&a)[4], u64 b, int accumulate) {{
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, {f}, 0; {instruction}, {{{a}, {b}, {c}, {d}}}, {e}, p{scales}{layout}; }}"
               : {accumulators}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulate), "n"(N_INNERMOST));
}}"""  # noqa: E501


def _run_nvrtc(library: ctypes.CDLL, source: str, name: str) -> bytes:
    program, size = ctypes.c_void_p(), ctypes.c_size_t()

    def result(kind: str) -> bytes:
        getattr(library, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw

    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), name.encode(), 0, None, None)
    try:
        if library.nvrtcCompileProgram(program, len(_FLAGS), (ctypes.c_char_p * len(_FLAGS))(*_FLAGS)):
            raise RuntimeError(f"{name} did not compile:\n{result('ProgramLog').decode(errors='replace')}")
        return result("CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _with_includes(path: Path) -> str:
    """Included files are written out so that the cache's key covers them."""
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if match := re.fullmatch(r'#include "(.+)"', line):
            included = beside if (beside := path.with_name(match[1])).exists() else Path(__file__).with_name(match[1])
            line = f'{_with_includes(included)}\n#line {number + 1} "{path.name}"'
        lines.append(line)
    return "\n".join(lines)


def full_source(path: Path, dtype: torch.dtype, constants: Mapping[str, int]) -> str:
    return "\n".join(
        [
            f'#define TYPE "{_TYPES[dtype]}"\n#define IS_BF16 {int(dtype == torch.bfloat16)}',
            *(f"constexpr int {name} = {int(value)};" for name, value in constants.items()),
            Path(__file__).with_name("prelude.cuh").read_text(encoding="utf-8"),
            *(text for columns in (32, 64, 96, 128, 192, 256) for text in _matrix_instructions(columns)),
            _with_includes(path),
        ]
    )


def compile_kernel(path: Path, dtype: torch.dtype, constants: Mapping[str, int]) -> bytes:
    """The cubin of one file for a 16-bit type, with `constants` defined. It needs no GPU."""
    if (library := nvrtc()) is None:
        raise RuntimeError("the NVRTC library, which CUDA builds of torch install, was not found")
    source, major, minor = full_source(path, dtype, constants), ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    key = hashlib.sha256(f"{major.value}.{minor.value} {_FLAGS} {source}".encode()).hexdigest()[:32]
    cached = cache_folder() / f"{path.stem}-{key}.cubin"
    with contextlib.suppress(OSError):
        # The file ends in a checksum, because the driver may crash on a damaged one.
        if hashlib.sha256((stored := cached.read_bytes())[:-32]).digest() == stored[-32:]:
            return stored[:-32]
    cubin = _run_nvrtc(library, source, path.name)
    with contextlib.suppress(VcoreError), atomic_write(cached, overwrite=True) as partial:
        partial.write_bytes(cubin + hashlib.sha256(cubin).digest())
    return cubin

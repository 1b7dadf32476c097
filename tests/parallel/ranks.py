"""Runs a function on real ranks. They fork from a server that has done the slow imports once."""

import gc
import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from pathlib import Path

import torch

# Those imports look for a GPU, after which a fork cannot use it.
CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
CONTEXT.set_forkserver_preload(
    [
        *(f"vcore_{family}.model" for family in ("wan", "hunyuan", "stepvideo", "minimax", "ltx2")),
        *(
            f"transformers.models.{name}.modeling_{name}"
            for name in ("llama", "clip", "bert", "qwen3_vl", "gemma4_unified")
        ),
        "diffusers.models.autoencoders",
        "diffusers.pipelines.ltx2",
        "pytest",
        "torch.distributed.fsdp",
        "torch.distributed.run",
        "vcore_train.trainer",
        "tests.parallel.work",
    ]
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _be_rank(environment, folder, function, arguments):
    gc.freeze()  # Or each collection would walk, and so copy, all that the server has imported.
    os.environ.update(environment)
    os.environ.pop("TRITON_INTERPRET", None)
    torch.set_num_threads(1)
    try:
        torch.save(function(*arguments), Path(folder, environment["RANK"]))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    if torch.distributed.is_initialized():
        torch.distributed.all_gather_object([None] * torch.distributed.get_world_size(), None)
    sys.stdout.flush()
    os._exit(0)


def start(function, *arguments):
    (process := CONTEXT.Process(target=function, args=arguments)).start()
    return process


def on_ranks(count, function, *arguments, check=True, seconds=300, gpu=False):
    """What each rank returns, or without `check`, their exit codes."""
    shared = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as folder:
        environments = [
            {name: str(x) for name, x in (shared | {"RANK": n, "LOCAL_RANK": n}).items()} for n in range(count)
        ]
        ranks = [CONTEXT.Process(target=_be_rank, args=(each, folder, function, arguments)) for each in environments]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(seconds)
            rank.kill()
        codes = [rank.exitcode for rank in ranks]
        if not check:
            return codes
        assert codes == [0] * count
        return [torch.load(Path(folder, str(number)), weights_only=False) for number in range(count)]

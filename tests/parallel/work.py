"""What the ranks do. With one rank, the same functions give the expected results."""

import importlib
import os
import signal
import sys
from unittest import mock

import torch

import vcore
from tests import interpreter
from tests.train import runs
from vcore import parallel
from vcore.attention import AttentionBackend
from vcore.dense import dense_attention
from vcore.parallel import _ulysses
from vcore.parallel.groups import _Exchange, make_mesh
from vcore_train import checkpoints
from vcore_train.ranks import local, whole


class Stranger(AttentionBackend):
    """A backend that knows nothing of ranks, and reads the block's input and its heads' numbers."""

    def kernel(self, case):
        return "PyTorch"

    def attend(self, q, k, v, call):
        heads = call.head_offset + torch.arange(1, q.shape[2] + 1)
        return dense_attention(q * heads[:, None], k, v) + call.hidden[..., :1, None]


def each(jobs):
    """Several functions and their arguments by name, in one launch."""
    return {name: function(*arguments) for name, (function, *arguments) in jobs.items()}


def generate(cases):
    found = {}
    for name, (options, settings) in cases.items():
        pipe = vcore.load(**{"device": "cpu"} | options | ({"attention": Stranger()} if "stranger" in name else {}))
        request = pipe.request("a red ball", **settings)
        video = pipe.generate(request) if "decoded" in name else None
        latents = video.latents if video else pipe.denoise(request)
        own = sum(getattr(p, "_local_tensor", p).numel() for p in pipe.part("dit").parameters())
        found[name] = latents, video and video.frames, pipe.memory(request), own
    return found


def held(module):
    """The bytes of its weights on this rank."""
    own = [getattr(x, "_local_tensor", x) for x in module.parameters() if not x.is_meta]
    return sum(x.nbytes for x in own)


def denoise(cases):
    """Each case's streams end to end, its memory plan, this rank's bytes of each part, and what it sent meanwhile.

    A case is a model's options, the settings of a request, and its split, which one rank leaves out.
    """
    found, least = {}, _ulysses.LEAST_WORK
    _ulysses.LEAST_WORK = 1  # So that even these few tokens' heads travel in rounds.
    for name, (options, settings, split) in cases.items():
        if options.get("kernels") == "triton" and not torch.cuda.is_available():
            interpreter.enable()
        stranger = {"attention": Stranger()} if "stranger" in name else {}
        pipe = vcore.Pipeline(**{"device": "cpu"} | options | stranger | (split if parallel.world_size() > 1 else {}))
        request = pipe.request(**{"prompt": "a red ball"} | settings)
        with mock.patch("torch.distributed.all_to_all_single", wraps=torch.distributed.all_to_all_single) as exchange:
            for _ in range(1 + ("twice" in name)):
                latents = pipe.denoise(request)
        overlapped = [call.args[1].dtype for call in exchange.call_args_list if call.kwargs.get("async_op")]
        flat = torch.cat([x.flatten() for x in ([latents] if torch.is_tensor(latents) else latents.values())])
        parts = {part: held(pipe.part(part)) for part in ("dit", "text_encoder") if "weighed" in name}
        found[name] = flat, pipe.memory(request), parts, overlapped
    _ulysses.LEAST_WORK = least
    return found


def misuse(model, folder):
    pipe, size, seen = (
        vcore.load(model, device="cpu"),
        {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2},
        [],
    )
    for keywords in ({"seed": parallel.rank()}, {"callback": lambda progress: parallel.rank() == 0}):
        try:
            pipe.generate("a ball", **size, **keywords)
        except vcore.VcoreError as error:
            seen.append(str(error))
    video = pipe.generate("a ball", **size)
    video.save(folder / f"{parallel.rank()}.mp4")
    alone = vcore.load(model, device="cpu", num_gpus=1).denoise("a ball", seed=parallel.rank(), **size)
    return seen, video.settings["seed"], alone


def state_of(trainer):
    if trainer.job.runtime.device.type == "cuda":  # With Gloo standing in for NCCL, gathering it ends the process.
        return {}
    return {name: whole(tensor).clone() for name, tensor in trainer.state().items()}


def train(cases):
    """Each case's figures and last state, and how much of the state this rank holds."""
    found = {}
    for name, (model, folder, options) in cases.items():
        trainer = runs.trainer_of(model, folder, **options)
        figures = [trainer.step(parts) for parts in trainer.batches.of(range(1, options["steps"] + 1))]
        own = sum(local(getattr(x, "own", x)).numel() for x in trainer.state().values())
        found[name] = figures, state_of(trainer), own
    return found


def train_and_export(model, folder, options):
    return runs.train(model, folder, **options)


def resume(model, folder, path, options):
    trainer = runs.trainer_of(model, folder, **options)
    checkpoints.load(path, trainer.state())
    return state_of(trainer), trainer.step(runs.first_parts(trainer, options["steps"]))


def sharing_one_gpu(function, *arguments):
    """NCCL refuses two ranks on a card, but Gloo carries its tensors through the host."""
    os.environ["LOCAL_RANK"] = "0"
    torch.cuda.init()
    torch.distributed.init_process_group("cpu:gloo,cuda:gloo")
    return function(*arguments)


def exchange_on_nccl():
    group, x = make_mesh("cuda", 1).get_group(), torch.arange(4.0, device="cuda", requires_grad=True)
    (_Exchange.apply(x, [4], [4], group) ** 2).sum().backward()
    return x.grad.tolist(), type(group._get_backend(x.device)).__name__


def launcher(folder, environment, heard, module, *arguments):
    """The `main` of a module that starts ranks, which writes its errors to a file in `folder`."""
    os.chdir(folder)
    os.environ.update(environment)
    sys.path[:0] = environment.get("PYTHONPATH", "").split(os.pathsep)
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    signal.signal(heard, signal.SIG_DFL)  # A background job inherits SIG_IGN.
    importlib.import_module(module).main(list(map(str, arguments)))


def command(*arguments):
    """It ends the process."""
    from vcore.cli import main

    os.environ["HF_HUB_OFFLINE"] = "1"
    main(list(map(str, arguments)))

"""The one training loop. It knows nothing of any model or method."""

import gc
import logging
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from vcore.commands import say
from vcore.errors import OutOfMemory, VcoreError
from vcore.runtime import Runtime, choose_dtype
from vcore.training import Batch, Loss
from vcore_train import callbacks, checkpoints
from vcore_train.batches import Batches
from vcore_train.config_file import save_config
from vcore_train.encoders import encode_prompts
from vcore_train.export import write_export
from vcore_train.job import Job
from vcore_train.latent_check import check_latents
from vcore_train.logs import logging_to
from vcore_train.network import DiTNetwork
from vcore_train.optimiser import Optimiser
from vcore_train.stopping import Stop, Stops, stopping_on_error, surviving_lost_output

log = logging.getLogger("vcore")


def _peak_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    if sys.platform == "win32":
        return 0.0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job, config = job, job.config
        prompts = ["" if config.caption_dropout or config.joint_dropout else None, job.method.negative_prompt]
        self.batches = Batches(job, *encode_prompts(job.trainable, job.runtime, prompts))
        self.networks = {name: DiTNetwork(role_model, job) for name, role_model in job.models.items()}
        self.optimisers = {
            name: Optimiser(
                name, self.networks[name].trained, x.optimizer, config.ema if x.exported else None, job.ranks
            )
            for name, x in job.models.items()
            if x.trainable
        }
        self.previews: dict[str, Tensor] = {}

    def state(self) -> dict[str, Tensor]:
        return {name: tensor for optimiser in self.optimisers.values() for name, tensor in optimiser.state().items()}

    def _backward(self, losses: Sequence[Iterator[Loss]]) -> tuple[str, dict[str, Tensor]] | None:
        """Accumulate the next loss of each part of a batch, and return its role and means."""
        roles, means = [], dict[str, Tensor]()
        for number, loss in enumerate(next(each, None) for each in losses):
            roles.append(loss and loss.role)
            if loss is None:
                continue
            if loss.role not in self.optimisers:
                raise VcoreError(f"the method gave a loss for {loss.role!r}, which is not a role that it trains")
            (loss.value / len(losses)).backward()
            for name, value in {**loss.metrics, "loss": loss.value}.items():
                means[name] = means.get(name, 0) + value.detach().to(loss.value.device, torch.float32) / len(losses)
            if number == 0:
                self.previews |= {f"{loss.role}-{name}": x[:1].detach() for name, x in loss.previews.items()}
        if len(set(roles)) > 1:
            raise VcoreError("the method must give the same losses, in the same order, for every part of a batch")
        return (roles[0], means) if roles[0] else None

    def step(self, parts: Sequence[Batch]) -> dict[str, float]:
        """The parts move in step, so that each loss sees the updates before it, however the batch is split."""
        step, figures = parts[0].step, dict[str, float]()
        for network in self.networks.values():
            network.set_step(step)
        losses = [iter(self.job.method.losses(self.networks, part)) for part in parts]
        while found := self._backward(losses):
            role, means = found
            own = self.optimisers[role].update(means, step, self.job.config.steps)
            figures |= {f"{role}/{name}": value for name, value in own.items()}
            for optimiser in self.optimisers.values():  # A loss may have passed through other roles too.
                optimiser.discard_gradients()
        if self.job.lead.schedule:
            figures["sparsity"] = self.job.lead.sparsity_at(step)
        return figures

    def save(self, step: int) -> Path:
        job, settings = self.job, self.job.config.training_settings()
        path = checkpoints.save(job.output.checkpoints, step, self.state(), job.identity, settings, job.world)
        job.world.by_first(lambda: job.output.saved(path))
        return path

    def export(self, path: Path, step: int, temporary: bool = False) -> None:
        job = self.job
        runtime = Runtime(job.runtime.device, choose_dtype(job.config.export_dtype or job.runtime.dtype))
        first, *later = ((self.networks[x.name], self.optimisers[x.name].result) for x in job.exported)
        write_export(path, *first, job.files, job.description(step), runtime, temporary, dict(later))
        job.world.collect(None)  # No rank reads it before it is whole.


@contextmanager
def _stop_requests(launched: bool) -> Iterator[Stops]:
    """A SIGTERM, SIGHUP or Ctrl-C is noted in the list, for the loop to act on. A second Ctrl-C acts at once."""
    received: Stops = []

    def note(number: int, frame: object) -> None:
        # torch's launcher passes a second Ctrl-C on as a SIGTERM.
        if signal.SIGINT in received and (number == signal.SIGINT or (launched and number == signal.SIGTERM)):
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGTERM, signal.SIGINT]
    # Windows has no SIGHUP, and nohup ignores it.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _due(step: int, every: int | None) -> bool:
    return bool(every and step % every == 0)


def _agreed(job: Job, stops: Stops) -> Stop | None:
    """The first reason to stop that any rank has."""
    return next((stop for own in job.world.collect(stops[:1]) for stop in own), None)


def _end(stop: Stop, message: str) -> NoReturn:
    if isinstance(stop, VcoreError):
        raise VcoreError(f"{stop}. Training {message}")
    say(message)
    sys.exit(128 + stop)


def _validate(trainer: Trainer, step: int, stops: Stops) -> None:
    job = trainer.job
    temporary = job.output.folder / ".vcore-validation.partial"
    try:
        # One rank of several cannot give up by itself.
        with stopping_on_error(stops) if job.world.size == 1 else nullcontext():
            trainer.export(temporary, step, temporary=True)
            callbacks.validate(job, temporary, step, stops)
    finally:
        if job.world.first:
            shutil.rmtree(temporary, ignore_errors=True)


def _loop(trainer: Trainer, first: int, stops: Stops) -> None:
    job, config, output = trainer.job, trainer.job.config, trainer.job.output
    steps = range(first, config.steps + 1)
    with logging_to(config, output, first, stops) as record, closing(trainer.batches.of(steps)) as batches:
        for step in steps:
            start = time.perf_counter()
            parts = next(batches)
            figures: Mapping[str, float] = {"data_seconds": time.perf_counter() - start, **trainer.step(parts)}
            job.runtime.synchronize()
            peak = _peak_gib(job.runtime.device)
            record(step, {**figures, "step_seconds": time.perf_counter() - start, "peak_memory_gib": peak})
            if step == first and job.world.first:  # A resumed run's new settings hold only from here on.
                with stopping_on_error(stops):
                    save_config(config, output.config)

            last, every = step == config.steps, config.checkpoints.every
            saved = trainer.save(step) if every and (last or _due(step, every)) else None
            if not stops and job.world.first and _due(step, config.preview_every):
                with stopping_on_error(stops):
                    callbacks.preview(job, trainer.previews, step)
            stop = _agreed(job, stops)
            if not stop and not last and config.validation and _due(step, config.validation.every):
                _validate(trainer, step, stops)
                stop = _agreed(job, stops)
            if stop:
                saved = saved or trainer.save(step)
                _end(stop, f"stopped after step {step}, and saved {saved}. Go on with resume=latest")


def run(job: Job) -> Path:
    """Train, and return the export's folder."""
    config, output, world = job.config, job.output, job.world
    with output.locked() if world.first else nullcontext(), job.runtime.current(), torch.enable_grad():
        first = world.by_first(job.first_step)
        if world.size > 1:
            say(str(job.sizes))
        try:
            trainer = Trainer(job)
            if job.resumed:
                checkpoints.load(job.resumed.path, trainer.state())
                say(f"resuming from {job.resumed.path}")
            world.collect(None)
            if world.first:
                output.begin(job.export_names)
                if not output.config.exists():
                    save_config(config, output.config)
            world.by_first(lambda: check_latents(job, config.check_latents if first == 1 else 0))
            with _stop_requests(world.size > 1) as stops, surviving_lost_output(stops):
                _loop(trainer, first, stops)
                # There may be no checkpoint, so a signal must not cut this short.
                trainer.export(output.export, config.steps)
                world.by_first(output.exported)
        except torch.OutOfMemoryError as error:
            advice = "Try micro_batch_size=1, activation_checkpointing=offload, a LoRA or smaller clips"
            raise OutOfMemory(f"out of memory in training. {advice}. {'. '.join(str(error).split('. ')[:3])}") from None
        for name in [x.name for x in job.exported if not trainer.optimisers[x.name].updated]:
            log.warning(f"the method never updated the {name}, so the export is untrained. Raise steps")
        if stop := _agreed(job, stops):
            _end(stop, f"stopped after writing {output.export}")
        del trainer
        if job.validation:
            gc.collect()
            callbacks.validate(job, output.export, config.steps)
    return output.export

"""The one training loop. It knows nothing of any model or method."""

import gc
import logging
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from vcore.commands import say
from vcore.errors import OutOfMemory, VcoreError
from vcore.runtime import Runtime, choose_dtype
from vcore.training import Batch, Loss
from vcore_train import callbacks, checkpoints, report
from vcore_train.batches import Batches
from vcore_train.config_file import save_config
from vcore_train.encoders import encode_prompts
from vcore_train.export import Experts, write_export, write_loras
from vcore_train.finetune import Finetune
from vcore_train.held_out import held_out_losses
from vcore_train.job import MEMORY_ADVICE, Job
from vcore_train.latent_check import check_latents
from vcore_train.loading import Loader
from vcore_train.logs import Record, logging_to
from vcore_train.network import DiTNetwork
from vcore_train.optimiser import Optimiser, scaled
from vcore_train.recomputation import Recomputation
from vcore_train.roles import RoleModel
from vcore_train.stopping import Stop, Stops, stopping_on_error, surviving_lost_output

log = logging.getLogger("vcore")


def _peak_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**30
    if sys.platform == "win32":
        return 0.0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)


def _free_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch._C._host_emptyCache()  # The pinned memory of offloaded inputs.


def _recomputation(job: Job) -> Recomputation:
    """Spare memory is used where one step takes what the next does, and no other rank must decide alike."""
    fit, device = job.fit, job.runtime.device
    steady = isinstance(job.method, Finetune) and job.world.size == 1 and not job.config.shard_size
    free = job.config.activation_checkpointing == "auto" and steady and device.type == "cuda"
    spare = fit.checkpointing == "selective" and fit.device_bytes + 4 * fit.block_bytes < job.room.device
    return Recomputation(fit.checkpointing, device, job.room.device if free and spare else None)


class Trainer:
    def __init__(self, job: Job) -> None:
        self.job, config = job, job.config
        prompts = ["" if config.caption_dropout or config.joint_dropout else None, job.method.negative_prompt]
        self.batches = Batches(job, *encode_prompts(job.trainable, job.runtime, prompts))
        self.recomputation, self.previews = _recomputation(job), dict[str, Tensor]()
        self._load()

    def _network(self, role: RoleModel, loader: Loader) -> DiTNetwork:
        with role.loading():
            loaded = loader.load(role)
        return DiTNetwork(role, self.job, loaded, self.recomputation)

    def _load(self) -> None:
        job, config, loader = self.job, self.job.config, Loader(self.job)
        self.networks = {name: self._network(role, loader) for name, role in job.models.items()}
        [(shape, _)] = Counter(job.shapes).most_common(1)
        self.optimisers = {
            name: Optimiser(
                name,
                self.networks[name].trained,
                scaled(role.optimizer, config.batch_size, shape[1]),
                config.ema if role.exported else None,
                job.ranks,
            )
            for name, role in job.models.items()
            if role.trainable
        }

    @contextmanager
    def making_room(self) -> Iterator[None]:
        """A base that is streamed leaves for a while, since a host that must stream one seldom has room for two."""
        if not self.job.fit.streamed_blocks or any(role.in_full for role in self.job.models.values()):
            yield
            return
        state = {name: tensor.cpu() for name, tensor in self.state().items()}
        del self.networks, self.optimisers
        _free_memory(self.job.runtime.device)
        try:
            yield
        finally:
            self._load()
            for name, tensor in self.state().items():
                tensor.copy_(state[name])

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
        with self.recomputation.step(parts[0].shape):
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
        self.save_loras(step)
        return path

    @property
    def _exported(self) -> Experts:
        return {self.networks[x.name]: self.optimisers[x.name].result for x in self.job.exported}

    def save_loras(self, step: int) -> None:
        if self.job.config.lora:
            write_loras(self.job.output.lora(step), self._exported, self.job.description(step))

    def export(self, path: Path, step: int, temporary: bool = False) -> None:
        """A temporary one of a LoRA is not merged."""
        job = self.job
        runtime = Runtime(job.runtime.device, choose_dtype(job.config.export_dtype or job.runtime.dtype))
        files = None if temporary and job.config.lora else job.files
        write_export(path, self._exported, files, job.description(step), runtime, temporary)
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


def _validate(trainer: Trainer, step: int, record: Record, stops: Stops) -> None:
    job, temporary = trainer.job, trainer.job.output.folder / ".vcore-validation.partial"
    kept = bool(step and job.config.validation and job.config.validation.keep_exports)
    export = job.output.exports / f"step-{step:06d}" if kept else temporary
    merged = bool(job.files) if kept else not job.config.lora
    try:
        # One rank of several cannot give up by itself.
        with stopping_on_error(stops) if job.world.size == 1 else nullcontext():
            trainer.export(export, step, temporary=not kept)
            with trainer.making_room():
                figures = callbacks.validate(job, export, merged, step, stops)
            if figures:
                record(step, figures)
    finally:
        if job.world.first:
            shutil.rmtree(temporary, ignore_errors=True)


def _report(job: Job, stops: Stops) -> None:
    if job.world.first:
        with stopping_on_error(stops):
            report.write(job.output, job.config, [str(video["prompt"]) for video in job.validation])


def _held_out(trainer: Trainer) -> dict[str, float]:
    return held_out_losses(trainer.job, trainer.networks, trainer.batches) if trainer.job.held_out else {}


def _before_training(trainer: Trainer, record: Record, stops: Stops) -> None:
    """Step 0, against which all others are judged."""
    job, config = trainer.job, trainer.job.config
    for network in trainer.networks.values():
        network.set_step(0)
    if config.checkpoints.every:
        trainer.save_loras(0)
    if figures := _held_out(trainer):
        record(0, figures)
    usual = bool(config.lora and config.checkpoints.every)
    if config.validation and (usual if config.validation.at_start is None else config.validation.at_start):
        _validate(trainer, 0, record, stops)
        _report(job, stops)


def _loop(trainer: Trainer, first: int, stops: Stops) -> None:
    job, config, output = trainer.job, trainer.job.config, trainer.job.output
    steps, every, begun = range(first, config.steps + 1), config.checkpoints.every, 0.0
    held_out_every = config.held_out.every or every if config.held_out else None
    validate_every = config.validation.every or (every if config.lora else None) if config.validation else None
    with logging_to(config, output, first, stops) as record, closing(trainer.batches.of(steps)) as batches:
        if first == 1:
            _before_training(trainer, record, stops)
        for step in steps:
            start, last = time.perf_counter(), step == config.steps
            parts = next(batches)
            figures = {"data_seconds": time.perf_counter() - start, **trainer.step(parts)}
            job.runtime.synchronize()
            figures["step_seconds"] = (now := time.perf_counter()) - start
            figures["peak_memory_gib"] = max(_peak_gib(job.runtime.device), trainer.recomputation.earlier_peak / 2**30)
            if step == first:  # It may have compiled, so its time says nothing of the others'.
                begun = now
            else:
                figures["seconds_left"] = (now - begun) / (step - first) * (config.steps - step)
            record(step, figures | (_held_out(trainer) if last or _due(step, held_out_every) else {}))
            if step == first and job.world.first:  # A resumed run's new settings hold only from here on.
                with stopping_on_error(stops):
                    save_config(config, output.config)

            saved = trainer.save(step) if every and (last or _due(step, every)) else None
            if not stops and job.world.first and _due(step, config.preview_every):
                with stopping_on_error(stops):
                    callbacks.preview(job, trainer.previews, step)
            stop = _agreed(job, stops)
            if validates := not stop and not last and _due(step, validate_every):
                _validate(trainer, step, record, stops)
                stop = _agreed(job, stops)
            if stop:
                saved = saved or trainer.save(step)
            if saved or validates or last:
                _report(job, stops)
            if stop:
                _end(stop, f"stopped after step {step}, and saved {saved}. Go on with resume=latest")


def _last_validation(job: Job) -> None:
    config, stops = job.config, Stops()
    _free_memory(job.runtime.device)
    if figures := callbacks.validate(job, job.output.export, bool(job.files), config.steps):
        with logging_to(config, job.output, config.steps + 1, stops) as record:
            record(config.steps, figures)
    _report(job, stops)
    if stop := _agreed(job, stops):
        _end(stop, f"stopped after writing {job.output.export}")


def run(job: Job) -> Path:
    """Train, and return the export's folder."""
    config, output, world = job.config, job.output, job.world
    with (
        output.locked() if world.first else nullcontext(),
        job.runtime.current(),
        torch.enable_grad(),
        job.within_cap(),
    ):
        first = world.by_first(job.first_step)
        if world.size > 1:
            say(str(job.sizes))
        if job.fit.streamed_blocks or job.fit.checkpointing not in ("selective", config.activation_checkpointing):
            say(f"to fit: activation_checkpointing={job.fit.checkpointing} streamed_blocks={job.fit.streamed_blocks}")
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
            detail = ". ".join(str(error).split(". ")[:3])
            raise OutOfMemory(f"out of memory in training: {MEMORY_ADVICE}. {detail}") from None
        for name in [x.name for x in job.exported if not trainer.optimisers[x.name].updated]:
            log.warning(f"the method never updated the {name}, so the export is untrained. Raise steps")
        if stop := _agreed(job, stops):
            _end(stop, f"stopped after writing {output.export}")
        del trainer
        if job.validation:
            _last_validation(job)
    return output.export

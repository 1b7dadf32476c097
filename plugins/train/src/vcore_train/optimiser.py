"""One role's optimiser, schedule and moving average."""

import math
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore_train.config import EMA, Optimizer
from vcore_train.ranks import Ranks, Sizes, local, placed_like


def learning_rate(options: Optimizer, step: int, steps: int) -> float:
    """Steps count from 1, whether or not the role is updated in them."""
    if step <= options.warmup_steps:
        return options.lr * step / options.warmup_steps
    done = (step - 1 - options.warmup_steps) / (steps - options.warmup_steps)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[options.schedule]
    return options.lr * (options.final_lr_ratio + (1 - options.final_lr_ratio) * left)


def scaled(options: Optimizer, batch_size: int, frames: int) -> Optimizer:
    """With the rate of a whole step."""
    factor = {"step": 1, "sample": batch_size, "frame": batch_size * frames}[options.lr_per]
    return options.model_copy(update={"lr": options.lr * factor, "lr_per": "step"})


def check_optimizer(options: Optimizer, sizes: Sizes, shards_trained: bool) -> None:
    if options.bits == 8 and (shards_trained or sizes.tensor > 1):
        raise VcoreError("optimizer.bits=8 does not go with sharded weights, whose optimiser is shared out already")
    if options.bits == 8 and not find_spec("bitsandbytes"):
        raise VcoreError("optimizer.bits=8 needs bitsandbytes: pip install bitsandbytes")


def _adam(parameters: list[Tensor], options: Optimizer) -> Any:
    """Its state is made now, so that a checkpoint has tensors to be read into, and a lack of memory shows at once."""
    settings = options.lr, options.betas, options.eps, options.weight_decay
    if options.bits == 8:
        from bitsandbytes.optim import AdamW8bit

        adam = AdamW8bit(parameters, *settings)
        for number, x in enumerate(parameters):
            adam.init_state(adam.param_groups[0], x, 0, number)
            adam.state[x]["step"] = torch.zeros(())
        return adam
    adam = torch.optim.AdamW(parameters, *settings, fused=True)
    for x in parameters:
        moments = {name: torch.zeros_like(x) for name in ("exp_avg", "exp_avg_sq")}
        adam.state[x] = {"step": torch.zeros((), device=x.device), **moments}
    return adam


class Optimiser:
    """It works on this rank's part of each parameter."""

    def __init__(
        self, role: str, trained: Mapping[str, Tensor], options: Optimizer, ema: EMA | None, ranks: Ranks
    ) -> None:
        self._role, self._trained, self._options, self._ema, self._ranks = role, trained, options, ema, ranks
        self._own = {name: local(parameter) for name, parameter in trained.items()}
        self._adam = _adam(list(self._own.values()), options)
        self._average = {name: own.clone() for name, own in self._own.items()} if ema else {}

    @property
    def result(self) -> Mapping[str, Tensor]:
        """The weights to export: the moving average if there is one."""
        return {name: placed_like(own, self._trained[name]) for name, own in (self._average or self._own).items()}

    @property
    def updated(self) -> bool:
        return any(state["step"] > 0 for state in self._adam.state.values())

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a resumed run needs, to be saved or read into."""
        tensors: dict[str, Tensor] = {}
        for name, own in self._own.items():
            kinds = {"weight": own, **self._adam.state[own], **({"ema": self._average[name]} if self._average else {})}
            for kind, x in kinds.items():
                if kind.startswith("qmap"):  # The 8-bit code's table, which never changes.
                    continue
                tensors[f"{self._role}/{kind}/{name}"] = x if kind == "step" else placed_like(x, self._trained[name])
        return tensors

    def discard_gradients(self) -> None:
        for tensor in (*self._trained.values(), *self._own.values()):
            tensor.grad = None

    def _take_gradients(self, device: torch.device) -> tuple[list[Tensor], Tensor]:
        """This rank's gradients of the mean loss, and its share of their squared norm."""
        pairs: list[tuple[Tensor, Tensor]] = []
        for name, parameter in self._trained.items():
            if parameter.grad is not None:
                self._own[name].grad = gradient = local(parameter.grad)
                pairs.append((parameter, gradient))
        if not pairs:
            raise VcoreError(f"the method's loss for the {self._role} does not depend on that network")
        return [gradient for _, gradient in pairs], self._ranks.average(pairs, device)

    def _step(self) -> None:
        """bitsandbytes counts steps in numbers, and a checkpoint holds only tensors."""
        counts = [(x, x["step"]) for x in self._adam.state.values()] if self._options.bits == 8 else []
        for state, count in counts:
            state["step"] = int(count)
        self._adam.step()
        for state, count in counts:
            state["step"] = count.fill_(state["step"])

    @torch.no_grad()
    def update(self, means: Mapping[str, Tensor], step: int, steps: int) -> dict[str, float]:
        """Apply the accumulated gradients, unless they or the loss are not finite. `means` are this rank's figures."""
        options, world = self._options, self._ranks.world
        gradients, squared = self._take_gradients(means["loss"].device)
        *values, squared_norm = world.add_up(torch.stack([*(x / world.size for x in means.values()), squared])).tolist()
        figures = {**dict(zip(means, values, strict=True)), "grad_norm": math.sqrt(squared_norm)}
        if not math.isfinite(figures["loss"] + figures["grad_norm"]):
            raise VcoreError(
                f"in step {step} the {self._role}'s loss is {figures['loss']:g} and its gradient's norm "
                f"{figures['grad_norm']:g}. Training has stopped, and no checkpoint holds this step. Try a lower lr"
            )
        if options.clip and figures["grad_norm"] > options.clip:
            torch._foreach_mul_(gradients, options.clip / (figures["grad_norm"] + 1e-6))
        self._adam.param_groups[0]["lr"] = figures["lr"] = learning_rate(options, step, steps)
        self._step()
        if self._ema:
            share = 1.0 if step <= self._ema.start else 1 - self._ema.decay
            torch._foreach_lerp_(list(self._average.values()), list(self._own.values()), share)
        return figures

"""One role's optimiser, schedule and moving average."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore_train.config import EMA, Optimizer


def learning_rate(options: Optimizer, step: int, steps: int) -> float:
    """Steps count from 1, whether or not the role is updated in them."""
    if step <= options.warmup_steps:
        return options.lr * step / options.warmup_steps
    done = (step - 1 - options.warmup_steps) / (steps - options.warmup_steps)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[options.schedule]
    return options.lr * (options.final_lr_ratio + (1 - options.final_lr_ratio) * left)


class Optimiser:
    def __init__(self, role: str, parameters: Mapping[str, nn.Parameter], options: Optimizer, ema: EMA | None) -> None:
        self._role, self._parameters, self._options, self._ema = role, parameters, options, ema
        self._adam = torch.optim.AdamW(
            parameters.values(), options.lr, options.betas, options.eps, options.weight_decay, fused=True
        )
        # Made now, so that a checkpoint has tensors to be read into, and a lack of memory shows at once.
        for parameter in parameters.values():
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}
        self._average = {name: parameter.detach().clone() for name, parameter in parameters.items()} if ema else {}

    @property
    def result(self) -> Mapping[str, Tensor]:
        """The weights to export: the moving average if there is one."""
        return self._average or self._parameters

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a resumed run needs, to be saved or read into."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            own = {"weight": parameter.detach(), **self._adam.state[parameter]}
            own |= {"ema": self._average[name]} if self._average else {}
            tensors |= {f"{self._role}/{kind}/{name}": tensor for kind, tensor in own.items()}
        return tensors

    @torch.no_grad()
    def update(self, loss: Tensor, step: int, steps: int) -> dict[str, float]:
        """Apply the accumulated gradients, unless they or the loss are not finite."""
        options, parameters = self._options, list(self._parameters.values())
        if not (gradients := [parameter.grad for parameter in parameters if parameter.grad is not None]):
            raise VcoreError(f"the method's loss for the {self._role} does not depend on that network")
        norm = nn.utils.get_total_norm(gradients)
        figures = dict(zip(("loss", "grad_norm"), torch.stack([loss, norm]).tolist(), strict=True))
        if not all(map(math.isfinite, figures.values())):
            raise VcoreError(
                f"in step {step} the {self._role}'s loss is {figures['loss']:g} and its gradient's norm "
                f"{figures['grad_norm']:g}. Training has stopped, and no checkpoint holds this step. Try a lower lr"
            )
        if options.clip and figures["grad_norm"] > options.clip:
            torch._foreach_mul_(gradients, options.clip / (figures["grad_norm"] + 1e-6))
        self._adam.param_groups[0]["lr"] = figures["lr"] = learning_rate(options, step, steps)
        self._adam.step()
        self._adam.zero_grad()
        if self._ema:
            share = 1.0 if step <= self._ema.start else 1 - self._ema.decay
            torch._foreach_lerp_(list(self._average.values()), parameters, share)  # type: ignore[arg-type]
        return figures

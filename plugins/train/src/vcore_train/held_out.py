"""The loss on rows that are never trained on. Each time it meets the same noise, so only the weights move it."""

from collections.abc import Mapping

import torch

from vcore.training import Network
from vcore_train.batches import Batches
from vcore_train.job import Job


@torch.no_grad()
def held_out_losses(job: Job, networks: Mapping[str, Network], batches: Batches) -> dict[str, float]:
    """Every rank takes every row."""
    assert job.config.held_out
    losses: dict[str, list[torch.Tensor]] = {}
    for index in job.held_out:
        for draw in range(job.config.held_out.draws):
            for loss in job.method.losses(networks, batches.fixed(index, draw)):
                losses.setdefault(f"{loss.role}/held_out_loss", []).append(loss.value.float())
    return {name: float(torch.stack(own).mean()) for name, own in losses.items()}

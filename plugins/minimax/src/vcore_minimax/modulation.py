"""AdaLN for all blocks. It depends on the noise levels alone, so a schedule needs its 13 billion weights only once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.embeddings import timestep_features
from vcore.latents import VIDEO, Sigmas
from vcore.parallel.tensor import Colwise, TensorPlan
from vcore_minimax.spec import AUDIO, DiTConfig

# The network's time runs from 0 at noise to 1. Given frames get a trace of noise, and given sound gets none.
GIVEN_TIME = 0.999


class Row(IntEnum):
    """The kinds of token, each of which has a row in a step's tables."""

    VIDEO = 0
    TEXT = 1
    AUDIO = 2
    GIVEN_VIDEO = 3
    GIVEN_AUDIO = 4


# A layer has outputs for video, text and audio, in that order. These are the ones that each row takes.
_MODALITIES = (0, 1, 2, 0, 2)


def _times(sigmas: Sigmas) -> tuple[float, ...]:
    """Each row's time. They are rounded as the network will see them, so that equal steps are found again."""
    video, audio = (1 - torch.tensor([sigmas[VIDEO], sigmas[AUDIO]], dtype=torch.float32)).tolist()
    return video, video, audio, max(video, GIVEN_TIME), 1.0


@dataclass(frozen=True)
class Tables:
    """One step's float32 modulation.

    `blocks` is [layers, 6, rows, width]: the shift, scale and gate of attention, then those of the feed-forward layer.
    `head` is [2, rows, width]: a shift and a scale.
    """

    blocks: Tensor
    head: Tensor


class Modulation(nn.Module):
    """With a `curve`, a table of a few features for each time stands in for the time embedder."""

    def __init__(self, config: DiTConfig, curve: Sequence[int] | None = None) -> None:
        super().__init__()
        self.config, width = config, config.hidden_size
        self.curve = nn.Parameter(torch.zeros(*curve)) if curve else None
        if not curve:
            self.time_up = nn.Linear(config.freq_dim, config.time_embed_hidden_dim)
            self.time_down = nn.Linear(config.time_embed_hidden_dim, config.time_embed_dim)
        features = curve[1] if curve else config.time_embed_dim
        self.layers = nn.ModuleList(nn.Linear(features, 3 * 6 * width) for _ in range(config.num_layers))
        self.head = nn.Linear(features, 2 * width)
        self._known: dict[tuple[float, ...], tuple[Tensor, Tensor]] = {}

    def tensor_plan(self) -> TensorPlan:
        return {f"layers.{number}": Colwise.gathered(layer) for number, layer in enumerate(self.layers)}

    def _features(self, times: Tensor, read: Callable[[str], Tensor]) -> Tensor:
        if self.curve is None:
            hidden = F.silu(_linear(timestep_features(times, self.config.freq_dim), "time_up", read))
            return F.silu(_linear(hidden, "time_down", read))
        curve = read("curve")
        place = times * (len(curve) - 1)
        below = place.long().clamp(0, len(curve) - 2)
        return curve[below].lerp(curve[below + 1], (place - below)[..., None])

    def prepare(self, schedule: Sequence[Sigmas], read: Callable[[str], Tensor], device: torch.device) -> None:
        """Work out the tables of any new steps, with one layer's weights at a time. They wait on the host."""
        steps = list(dict.fromkeys(map(_times, schedule)))
        if all(step in self._known for step in steps):
            return
        features = self._features(torch.tensor(steps, device=device), read)
        rows, modalities = list(range(len(Row))), list(_MODALITIES)

        def table(layer: int) -> Tensor:
            # Through the layer itself, since under tensor parallelism that gathers the ranks' outputs.
            own = {name: read(f"layers.{layer}.{name}") for name in ("weight", "bias")}
            outputs = torch.func.functional_call(self.layers[layer], own, features.to(own["weight"].dtype))
            outputs = outputs.unflatten(-1, (3, 6, -1))
            return outputs[:, rows, modalities].transpose(1, 2).cpu()

        blocks = torch.stack([table(layer) for layer in range(len(self.layers))], 1)
        head = _linear(features, "head", read).unflatten(-1, (2, -1)).transpose(1, 2).cpu()
        # A step that a sampler adds joins its schedule, and a new schedule replaces the last.
        kept = self._known if len(steps) == 1 and len(self._known) < 100 else {}
        self._known = kept | dict(zip(steps, zip(blocks, head, strict=True), strict=True))

    def forget(self) -> None:
        """Drop the prepared steps, as training must once the weights have changed."""
        self._known = {}

    def tables(self, sigmas: Sigmas, device: torch.device) -> Tables:
        """Those of a prepared step."""
        return Tables(*(x.to(device).float().contiguous() for x in self._known[_times(sigmas)]))


def _linear(x: Tensor, name: str, read: Callable[[str], Tensor]) -> Tensor:
    weight = read(f"{name}.weight")
    return F.linear(x.to(weight.dtype), weight, read(f"{name}.bias"))

"""The toy game: keys fly an object through one of the demo's landscapes. Its clips, and a judge of its frames."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vcore_demo.scenes import Scene, photograph
from vcore_demo.words import COLOURS

__all__ = ["KEYS", "World", "obeyed"]

HEIGHT, WIDTH, FPS, BLOCK = 64, 96, 16, 4
KEYS = {"up": (0, 1), "down": (0, -1), "left": (-1, 0), "right": (1, 0)}
# The object's centre stays in this box, and moves so far in a frame.
LOW, HIGH, SPEED = np.array([-1.9, 0.8]), np.array([1.9, 2.2]), 0.06
# Past the length of its own clips, the demo's VAE turns the desert into a meadow.
PLACES = ("meadow", "snow", "night")
RADIUS, DEPTH = 0.68, -0.4
_WAYS = np.array(list(KEYS.values()))

Rows = NDArray[np.float32]


@dataclass(frozen=True)
class World:
    """Actions are [frames, keys], and a row moves the object between its frame and the next."""

    scene: Scene
    start: tuple[float, float]
    turn: float

    @classmethod
    def draw(cls, rng: random.Random) -> Self:
        x, y = map(rng.uniform, LOW, HIGH)
        return cls(replace(Scene.draw(rng), place=rng.choice(PLACES)), (x, y), rng.uniform(0, 1.57))

    def path(self, actions: Rows) -> NDArray[np.float64]:
        places = [np.array(self.start)]
        for way in actions[:-1] @ _WAYS:
            places.append(np.clip(places[-1] + SPEED * way, LOW, HIGH))
        return np.stack(places)

    def play(self, rng: random.Random, frames: int) -> Rows:
        """Random keys, each held for some whole blocks. They seldom push against a wall."""
        actions = np.zeros((1, len(KEYS)), np.float32)
        while len(actions) < frames:
            held = rng.sample(range(len(KEYS)), rng.choices((0, 1, 2), (2, 6, 2))[0])
            rows = np.tile(np.isin(range(len(KEYS)), held).astype(np.float32), (BLOCK * rng.randint(1, 3), 1))
            end = self.path(longer := np.concatenate([actions, rows]))[-1]
            actions = longer if ((end > LOW) & (end < HIGH)).all() or rng.random() < 0.25 else actions
        return actions[:frames]

    def render(self, actions: Rows, device: str | torch.device = "cpu") -> NDArray[np.uint8]:
        centre = F.pad(torch.from_numpy(self.path(actions)).float(), (0, 1), value=DEPTH)
        turns = torch.full((len(centre),), self.turn)
        return photograph(self.scene, centre, RADIUS, turns, (HEIGHT, WIDTH), device).cpu().numpy()


def _places(frames: NDArray[np.uint8], colour: str) -> Tensor:
    """The object's centre in each frame, in pixels rightwards and upwards. It is NaN where none is seen."""
    clip = torch.as_tensor(frames).float() / 255
    likeness = F.normalize(clip, dim=-1) @ F.normalize(torch.tensor(COLOURS[colour]), dim=0)
    mask = ((likeness > 0.96) & (clip.amax(-1) - clip.amin(-1) > 0.25)).float()
    area = mask.sum((1, 2))
    centres = torch.stack([mask.sum(1) @ torch.arange(WIDTH).float(), -mask.sum(2) @ torch.arange(HEIGHT).float()], 1)
    return centres / area.where(area >= 40, torch.nan)[:, None]


def obeyed(frames: NDArray[np.uint8], actions: Rows, world: World) -> Sequence[bool]:
    """For each block in which a key is held, whether the object moves a pixel or more, within 45 degrees of its way.

    A block is left out if, by the game's own rules, a wall or the keys before it leave less than half a move.
    """
    seen, true = (
        _places(frames, world.scene.colour)[::BLOCK].diff(dim=0).numpy(),
        np.diff(world.path(actions)[::BLOCK], axis=0),
    )
    verdicts = []
    for moved, possible, way in zip(seen, true, actions[1::BLOCK] @ _WAYS, strict=True):
        if way.any() and (possible * way >= (BLOCK / 2 - 0.01) * SPEED * way**2).all():
            along = moved @ way / np.linalg.norm(way)
            verdicts.append(bool(along >= max(1, np.linalg.norm(moved) / 2**0.5)))
    return verdicts

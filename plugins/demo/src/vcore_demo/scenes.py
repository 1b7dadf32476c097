"""Ray-traced clips of one object in a landscape, and their captions: the demo model's training data."""

import itertools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vcore_demo.words import COLOURS, MOTIONS, NEW_PLACES, PLACES, SHAPES

__all__ = ["Scene", "render"]

FRAMES, HEIGHT, WIDTH, FPS = 33, 128, 192, 16

# Ground, horizon and zenith colours of each place.
PALETTES = {
    "meadow": ((0.36, 0.52, 0.30), (0.80, 0.88, 0.94), (0.45, 0.64, 0.88)),
    "desert": ((0.80, 0.64, 0.44), (0.98, 0.84, 0.68), (0.80, 0.60, 0.56)),
    "snow": ((0.92, 0.94, 0.97), (0.84, 0.87, 0.91), (0.58, 0.64, 0.74)),
    "night": ((0.14, 0.15, 0.21), (0.20, 0.20, 0.33), (0.03, 0.03, 0.10)),
}
# The demo's VAE paints only colours that it has seen, so a new place is a new pairing of ground and sky.
PALETTES["moon"] = (PALETTES["snow"][0], *PALETTES["night"][1:])
EYE, PITCH, LIGHT = (0.0, 2.0, -5.0), -0.20, (-0.45, 0.75, -0.48)
# A cube is where three slabs meet and a diamond four; the cube repeats one.
SLABS = {
    "cube": (((1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 1)), 0.78),
    "diamond": (((1, 0.8, 1), (-1, 0.8, 1), (1, 0.8, -1), (-1, 0.8, -1)), 0.62),
}
REST_HEIGHT = {"ball": 1.0, "cube": 0.78, "diamond": 1.26}


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    motion: str
    place: str

    @classmethod
    def draw(cls, rng: random.Random) -> "Scene":
        return cls(*(rng.choice(list(options)) for options in (COLOURS, SHAPES, MOTIONS, PLACES)))

    def caption(self, rng: random.Random) -> str:
        motion, place = rng.choice(MOTIONS[self.motion]), rng.choice((PLACES | NEW_PLACES)[self.place])
        return f"a {self.colour} {self.shape} {motion} {place}"


def shuffled_scenes(places: Iterable[str], seed: int = 0) -> list[Scene]:
    """Every scene in these places once."""
    scenes = [Scene(*words) for words in itertools.product(COLOURS, SHAPES, MOTIONS, places)]
    return random.Random(seed).sample(scenes, len(scenes))


def _path(scene: Scene, radius: float, rng: random.Random) -> Tensor:
    """Centre of the object in each frame, [FRAMES, 3]."""
    s = torch.linspace(0, 1, FRAMES)
    x = torch.full_like(s, rng.uniform(-1.0, 1.0))
    y = torch.full_like(s, radius * REST_HEIGHT[scene.shape])
    z = torch.full_like(s, rng.uniform(0.0, 1.2))
    if scene.motion in ("left", "right"):
        x = torch.lerp(torch.tensor(-rng.uniform(1.4, 2.2)), torch.tensor(rng.uniform(1.4, 2.2)), s)
        x = x.flip(0) if scene.motion == "left" else x
    elif scene.motion in ("closer", "away"):
        z = torch.lerp(torch.tensor(rng.uniform(-1.2, -0.6)), torch.tensor(rng.uniform(3.5, 5.0)), s)
        z = z.flip(0) if scene.motion == "closer" else z
    else:
        phase = (2 * s) % 1
        y = y + rng.uniform(0.8, 1.2) * 4 * phase * (1 - phase)
    return torch.stack([x, y, z], -1)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 0] + a[..., 1] * b[..., 1] + a[..., 2] * b[..., 2]


def _hit(
    origin: Tensor, ray: Tensor, radius: Tensor, normals: Tensor, half: Tensor, is_ball: Tensor
) -> tuple[Tensor, Tensor]:
    """Distance along each ray to the object at the origin (inf on a miss), and the normal there."""
    along = _dot(origin, ray)
    discriminant = along**2 - _dot(origin, origin) + radius**2
    to_ball = torch.where(discriminant > 0, -along - discriminant.clamp_min(0).sqrt(), -1.0)
    enter, leave = torch.full_like(along, -1e9), torch.full_like(along, 1e9)
    face = torch.zeros_like(along)[..., None]
    for normal in normals.unbind(-2):
        speed = _dot(ray, normal) + 1e-9
        middle, reach = -_dot(origin, normal) / speed, half / speed.abs()
        face = torch.where((middle - reach > enter)[..., None], -normal * speed.sign()[..., None], face)
        enter, leave = torch.maximum(enter, middle - reach), torch.minimum(leave, middle + reach)
    distance = torch.where(is_ball, to_ball, torch.where(enter < leave, enter, -1.0))
    normal = torch.where(is_ball, (origin + ray * to_ball[..., None]) / radius, face)
    return torch.where(distance > 0, distance, torch.inf), normal


def trace(
    ray: Tensor,
    eye: Tensor,
    light: Tensor,
    centre: Tensor,
    radius: Tensor,
    normals: Tensor,
    half: Tensor,
    is_ball: Tensor,
    colour: Tensor,
    palette: Tensor,
) -> Tensor:
    """Colour of every ray in every frame, [FRAMES, h, w, 3] in 0..1."""
    ground, horizon, zenith = palette.unbind(0)
    to_ground = (eye[1] / (-ray[..., 1]).clamp_min(1e-3)).clamp_max(80)
    point = eye + ray * to_ground[..., None]
    checks = (torch.sin(point[..., 0] * 1.6) * torch.sin(point[..., 2] * 1.6) * 6).tanh()
    lit = torch.where(_hit(point - centre, light, radius, normals, half, is_ball)[0].isfinite(), 0.66, 1.0)
    floor = ground * (lit * (0.95 + 0.05 * checks * (-to_ground / 14).exp()))[..., None]
    floor = torch.lerp(floor, horizon, (1 - (-((to_ground / 34) ** 2)).exp())[..., None])
    sky = torch.lerp(horizon, zenith, (ray[..., 1:2] * 5).clamp(0, 1))
    distance, normal = _hit(eye - centre, ray, radius, normals, half, is_ball)
    shine = _dot(normal, F.normalize(light - ray, dim=-1)).clamp(0, 1) ** 48 * is_ball
    body = colour * (0.42 + 0.58 * _dot(normal, light).clamp_min(0))[..., None] + 0.6 * shine[..., None]
    return torch.where(distance.isfinite()[..., None], body, torch.where(ray[..., 1:2] < 0, floor, sky)).clamp(0, 1)


def _rays(height: int, width: int, device: str | torch.device) -> Tensor:
    down = (torch.arange(height, device=device) + 0.5) / height - 0.5
    across = ((torch.arange(width, device=device) + 0.5) / width - 0.5) * width / height
    y, x = torch.meshgrid(PITCH - 0.8 * down, 0.8 * across, indexing="ij")
    return F.normalize(torch.stack([x, y, torch.ones_like(x)], -1), dim=-1)


def render(
    scene: Scene,
    rng: random.Random,
    device: str | torch.device = "cpu",
    samples: int = 2,
    empty: bool = False,
    tracer: Callable[..., Tensor] = trace,
) -> Tensor:
    """A clip as uint8 [FRAMES, HEIGHT, WIDTH, 3], with `samples` squared rays a pixel; one bare frame if `empty`."""
    radius = rng.uniform(0.8, 0.95)
    centre = _path(scene, radius, rng)
    turns = rng.uniform(0, 1.57) + torch.linspace(0, 1.4, FRAMES)
    if empty:
        centre, turns = torch.tensor([[0.0, -50.0, 0.0]]), turns[:1]
    return photograph(scene, centre, radius, turns, (HEIGHT, WIDTH), device, samples, tracer)


def photograph(
    scene: Scene,
    centre: Tensor,
    radius: float,
    turns: Tensor,
    size: tuple[int, int],
    device: str | torch.device = "cpu",
    samples: int = 2,
    tracer: Callable[..., Tensor] = trace,
) -> Tensor:
    """Uint8 [frames, *size, 3] of the scene's object at each `centre`, turned about its upright axis."""
    (slabs, half), (height, width) = SLABS.get(scene.shape, SLABS["cube"]), size
    x, y, z = F.normalize(torch.tensor(slabs, dtype=torch.float32), dim=-1).unbind(-1)
    cos, sin = turns.cos()[:, None], turns.sin()[:, None]
    normals = torch.stack([x * cos + z * sin, y.expand(len(turns), 4), z * cos - x * sin], -1)
    inputs = (
        EYE,
        F.normalize(torch.tensor(LIGHT), dim=0),
        centre[:, None, None],
        radius,
        normals[:, None, None],
        half * radius,
        scene.shape == "ball",
        COLOURS[scene.colour],
        PALETTES[scene.place],
    )
    rays = _rays(height * samples, width * samples, device)
    clip = tracer(rays, *(torch.as_tensor(value, device=device) for value in inputs))
    clip = clip.view(-1, height, samples, width, samples, 3).mean((2, 4))
    return (clip * 255).round().to(torch.uint8)

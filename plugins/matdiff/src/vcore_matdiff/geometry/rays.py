"""Parallel rays against triangles, by Embree."""

from dataclasses import dataclass

import numpy as np

from vcore_matdiff.geometry.mesh import Array


@dataclass(frozen=True)
class Hits:
    """For each ray its triangle or -1, the weights of that one's corners, and a distance that is huge for a miss."""

    face: Array
    weights: Array
    distance: Array

    def blend(self, by_corner: Array) -> Array:
        """From [triangles, 3, width] to [rays, width], with zeros for a miss."""
        values, hit = np.zeros((len(self.face), by_corner.shape[-1]), np.float32), self.face >= 0
        values[hit] = np.einsum("nc,ncw->nw", self.weights[hit], by_corner[self.face[hit]])
        return values


class Caster:
    def __init__(self, corners: Array) -> None:
        from embreex import mesh_construction, rtcore_scene

        self._scene = rtcore_scene.EmbreeScene(robust=True)
        mesh_construction.TriangleMesh(self._scene, np.ascontiguousarray(corners, np.float32))

    def cast(self, origins: Array, direction: Array) -> Hits:
        origins = np.ascontiguousarray(origins, np.float32)
        found = self._scene.run(origins, np.tile(direction.astype(np.float32), (len(origins), 1)), output=1)
        u, v = found["u"], found["v"]
        return Hits(found["primID"], np.stack([1 - u - v, u, v], 1), found["tfar"])


def pixel_centres(size: int) -> Array:
    """[size * size, 2] of x and y from 0 to 1, row by row."""
    steps = (np.arange(size, dtype=np.float32) + 0.5) / size
    return np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)

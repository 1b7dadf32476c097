"""A mesh as a ring of orthographic cameras sees it."""

import numpy as np

from vcore_matdiff.geometry.mesh import Array, Mesh, unit
from vcore_matdiff.geometry.rays import Caster, Hits, pixel_centres

_RADIUS, _DISTANCE, _SAME_DEPTH = 0.98, 2, 1e-3


def cameras(count: int) -> Array:
    """[count, 3, 3]: each one's right, down and backward. The first looks at the front, which in glTF faces +Z.

    They look from above and below in turn, at the angle that spreads four or six evenly over the sphere.
    """
    azimuth, height = 2 * np.pi * np.arange(count) / count, (-1.0) ** np.arange(count) / np.sqrt(2)
    backward = unit(np.stack([np.sin(azimuth), height, np.cos(azimuth)], 1))
    right = unit(np.cross([0, 1, 0], backward))
    return np.stack([right, np.cross(right, backward), backward], 1).astype(np.float32)


class Views:
    """The mesh is centred and scaled into the unit sphere, which fills each view.

    `positions` and `normals` are [views, size, size, 3], with zeros where `covered` is false. Normals face the camera.
    """

    def __init__(self, mesh: Mesh, count: int, size: int) -> None:
        self.mesh, self.size, self.cameras = mesh, size, cameras(count)
        centred = mesh.corners - (mesh.corners.min((0, 1)) + mesh.corners.max((0, 1))) / 2
        self.corners = (centred * (_RADIUS / np.linalg.norm(centred, axis=-1).max())).astype(np.float32)
        self._caster, plane = Caster(self.corners), 2 * pixel_centres(size) - 1
        self.hits = [self._cast(plane, camera) for camera in self.cameras]
        self.covered = np.stack([hits.face >= 0 for hits in self.hits]).reshape(count, size, size)
        self.positions, normals = (
            np.stack([hits.blend(values) for hits in self.hits]).reshape(count, size, size, 3)
            for values in (self.corners, mesh.normals)
        )
        facing = np.einsum("vhwc,vc->vhw", normals, self.cameras[:, 2])[..., None]
        self.normals = unit(np.where(facing < 0, -normals, normals))

    def __len__(self) -> int:
        return len(self.cameras)

    def _cast(self, plane: Array, camera: Array) -> Hits:
        return self._caster.cast(plane @ camera[:2] + _DISTANCE * camera[2], -camera[2])

    def project(self, points: Array, view: int) -> tuple[Array, Array]:
        """Where [n, 3] points of the surface lie in a view, as x and y in pixels, and whether nothing hides them."""
        local = points @ (camera := self.cameras[view]).T
        seen = self._cast(local[:, :2], camera).distance > _DISTANCE - local[:, 2] - _SAME_DEPTH
        return (local[:, :2] + 1) * (self.size / 2), seen

    def shows(self, points: Array, view: int, x: Array, y: Array) -> Array:
        """Whether those pixels show surface near the points, and not the background or something across an outline."""
        near = np.linalg.norm(self.positions[view, y, x] - points, axis=-1) < 3 * (2 / self.size)
        return near & self.covered[view, y, x]

"""Gives each triangle a place of its own in a texture."""

import logging

import numpy as np

from vcore.errors import VcoreError
from vcore_matdiff.geometry.mesh import Array, Mesh, face_normals
from vcore_matdiff.geometry.rays import Caster, Hits, pixel_centres

log = logging.getLogger("vcore")

_UP = np.array([0, 0, 1])
# Artists' atlases often have a few slivers that overlap or have collapsed.
_NEGLIGIBLE = 0.002
# A mesh that was cut out of a scene may have only a corner of the scene's atlas.
_LEAST_SHARE = 0.05
# xatlas takes time by nearly the square of a mesh's triangles, so it gets pieces of at most this many.
_PIECE = 4096


def rasterise(uv: Array, size: int, from_above: bool = True) -> Hits:
    """What lies under each texel's centre, row by row: the last triangle there, or else the first."""
    heights = np.broadcast_to(np.linspace(0, 1, len(uv))[:, None, None], (len(uv), 3, 1))
    origins = np.pad(pixel_centres(size), ((0, 0), (0, 1)), constant_values=2 if from_above else -1)
    return Caster(np.concatenate([uv, heights], -1)).cast(origins, -_UP if from_above else _UP)


def _fault(uv: Array, corners: Array) -> str | None:
    if uv.min() < -1e-3 or uv.max() > 1 + 1e-3:
        return "leave the texture"
    areas = np.linalg.norm(face_normals(corners), axis=1)
    if areas[np.linalg.det(uv[:, 1:] - uv[:, :1]) == 0].sum() > _NEGLIGIBLE * areas.sum():
        return "give some triangles no area"
    top, bottom = (rasterise(uv, 509, from_above) for from_above in (True, False))
    inside = (top.face >= 0) & (top.weights.min(1) > 1e-3)  # Neighbours share their edges.
    if (top.face != bottom.face)[inside].sum() > _NEGLIGIBLE * inside.sum():
        return "overlap"
    return f"cover under {_LEAST_SHARE:.0%} of the texture" if (top.face >= 0).mean() < _LEAST_SHARE else None


def welded(rows: Array) -> tuple[Array, Array]:
    """The different rows of [n, width] as float32, and the number of each row among them."""
    rows = np.ascontiguousarray(rows, np.float32) + 0  # Adding makes -0 into 0.
    _, first, numbers = np.unique(rows.view(f"V{4 * rows.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    return rows[first], numbers


def _pieces(centres: Array, triangles: Array) -> list[Array]:
    """Halves of halves, across their longest sides."""
    if len(triangles) <= _PIECE:
        return [triangles]
    own = centres[triangles]
    halves = np.array_split(triangles[own[:, np.ptp(own, 0).argmax()].argsort(kind="stable")], 2)
    return [piece for half in halves for piece in _pieces(centres, half)]


def unwrapped(corners: Array, size: int) -> Array:
    import xatlas

    atlas, packing, pieces = xatlas.Atlas(), xatlas.PackOptions(), _pieces(corners.mean(1), np.arange(len(corners)))
    packing.resolution, packing.padding = size, 2
    for piece in pieces:
        # xatlas leaves out triangles whose area is small in absolute terms.
        vertices, numbers = welded(corners[piece].reshape(-1, 3) * 1000)
        atlas.add_mesh(vertices, numbers.reshape(-1, 3).astype(np.uint32))
    atlas.generate(pack_options=packing)
    if atlas.atlas_count != 1:
        raise VcoreError("the mesh could not be unwrapped into one texture. Give it UVs in a modelling program")
    uv = np.empty((len(corners), 3, 2), np.float32)
    for number, piece in enumerate(pieces):
        _, faces, own = atlas[number]
        uv[piece] = own[faces]
    return uv


def atlas_of(mesh: Mesh, corners: Array, size: int) -> Array:
    """UVs of [triangles, 3, 2]: the mesh's own if they can hold a texture. `corners` lie within the unit sphere."""
    if (uv := mesh.uv) is not None:
        if not (fault := _fault(uv, corners)):
            return uv
        log.warning(f"the UVs of {mesh.document.path.name} {fault}, so it gets new ones")
    return unwrapped(corners, size)

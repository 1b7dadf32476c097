"""From views of a material to its texture."""

import itertools

import numpy as np

from vcore.errors import VcoreError
from vcore_matdiff.geometry.atlas import rasterise
from vcore_matdiff.geometry.materials import bilinear_taps
from vcore_matdiff.geometry.mesh import Array, unit
from vcore_matdiff.geometry.rays import Hits
from vcore_matdiff.geometry.views import Views

_GUTTER, _CUBES = 4, (128, 64, 32)


def _texels(uv: Array, size: int) -> Hits:
    """What each texel shows. Triangles that slip between the centres also get the free texels along their length."""
    hits, sides = rasterise(uv, size), size * np.linalg.norm(uv[:, [1, 2, 0]] - uv[:, [2, 0, 1]], axis=-1)
    lengths = np.ceil(sides.max(1)).astype(np.int64)
    thin = np.flatnonzero(np.bincount(hits.face[hits.face >= 0], minlength=len(uv)) < lengths)
    counts = lengths[thin]
    faces = thin.repeat(counts)
    along = ((np.arange(len(faces)) - (counts.cumsum() - counts).repeat(counts) + 0.5) / lengths[faces])[:, None]
    # From the middle of the shortest side to the opposite corner.
    weights = np.where(np.arange(3) == sides.argmin(1)[faces, None], along, (1 - along) / 2)
    texels = (size * np.einsum("nc,ncw->nw", weights, uv[faces])).astype(np.int64).clip(0, size - 1) @ [1, size]
    free = hits.face[texels] < 0
    hits.face[texels[free]], hits.weights[texels[free]] = faces[free], weights[free]
    return hits


def _projected(views: Views, maps: Array, points: Array, normals: Array) -> tuple[Array, Array]:
    """The views' values at the points, blended by the cosine to each camera, and whether any view had one."""
    total, weights = np.zeros((len(points), maps.shape[-1]), np.float32), np.zeros(len(points), np.float32)
    for view in range(len(views)):
        xy, seen = views.project(points, view)
        own, cosine = points[seen], np.abs(normals[seen] @ views.cameras[view, 2])
        for x, y, share in bilinear_taps(xy[seen]):
            x, y = x.clip(0, views.size - 1), y.clip(0, views.size - 1)
            weight = cosine * share * views.shows(own, view, x, y)
            total[seen] += weight[:, None] * maps[view, y, x]
            weights[seen] += weight
    return total / np.maximum(weights, 1e-6)[:, None], weights > 1e-6


def _fill_unseen(values: Array, seen: Array, points: Array) -> None:
    """From the seen points in a small cube around each, or in the nearest. Neighbours in the atlas may be far apart."""
    missing = np.flatnonzero(~seen)
    for across in _CUBES:
        cubes = ((points + 1) * (across / 2)).astype(np.int64) @ [across**2, across, 1]
        known, members, counts = np.unique(cubes[seen], return_inverse=True, return_counts=True)
        means = np.stack([np.bincount(members, channel) / counts for channel in values[seen].T], 1)
        found = np.isin(cubes[missing], known)
        values[missing[found]], missing = means[known.searchsorted(cubes[missing[found]])], missing[~found]
        if not len(missing):
            return
    empty, members = np.unique(cubes[missing], return_inverse=True)
    wanted, places = (np.stack(np.unravel_index(own, (across,) * 3), 1) for own in (empty, known))
    nearest = np.array([np.square(places - place).sum(1).argmin() for place in wanted])
    values[missing] = means[nearest[members]]


def _spread(texture: Array, filled: Array) -> Array:
    """Into the gaps between charts, where filtering reads too."""
    size, mean = len(texture), texture[filled].mean(0)
    for _ in range(_GUTTER):
        padded, edged = np.pad(texture, ((1, 1), (1, 1), (0, 0))), np.pad(filled, 1)
        shifts = [np.s_[y : y + size, x : x + size] for y, x in itertools.product(range(3), repeat=2)]
        counts = np.asarray(sum(edged[shift].view(np.uint8) for shift in shifts))
        new = ~filled & (counts > 0)
        texture[new] = sum(padded[shift][new] for shift in shifts) / counts[new, None]
        filled = filled | new
    texture[~filled] = mean
    return texture


def bake(views: Views, maps: Array, uv: Array, size: int) -> tuple[Array, Array]:
    """From [views, height, width, channels] to a texture of [size, size, channels], and the texels that a view saw."""
    hits = _texels(uv, size)
    used = hits.face >= 0
    points = hits.blend(views.corners)[used]
    values, seen = _projected(views, maps, points, unit(hits.blend(views.mesh.normals)[used]))
    if not seen.any():
        raise VcoreError("no texel of the mesh shows in any view. Raise texture_size, or the views' height and width")
    _fill_unseen(values, seen, points)
    texture, visible = np.zeros((size * size, maps.shape[-1]), np.float32), np.zeros(size * size, bool)
    texture[used], visible[used] = values, seen
    return _spread(texture.reshape(size, size, -1), used.reshape(size, size)), visible.reshape(size, size)

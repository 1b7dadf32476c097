"""A glTF scene as one list of triangles."""

import hashlib
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vcore.errors import VcoreError
from vcore.files import user_path
from vcore_matdiff.geometry.gltf import Document
from vcore_matdiff.geometry.scene import Placed, placed_primitives

Array = NDArray[Any]
MAX_TRIANGLES, MAX_PRIMITIVES = 1_000_000, 20_000
_TRIANGLES, _STRIP, _FAN = 4, 5, 6


@dataclass(frozen=True)
class Primitive:
    """Triangles with one material. `attributes` holds its UV sets and colours by corner, [triangles, 3, width]."""

    corners: Array
    normals: Array
    material: int | None
    attributes: dict[str, Array]


@dataclass(frozen=True, eq=False)
class Mesh:
    """`corners` and `normals` are [triangles, 3, 3], in the scene's own space, and follow `primitives` in order."""

    document: Document = field(repr=False)
    primitives: list[Primitive] = field(repr=False)
    corners: Array = field(repr=False)
    normals: Array = field(repr=False)

    @property
    def uv(self) -> Array | None:
        """[triangles, 3, 2], from the texture's top left, if every triangle has them."""
        sets = [own.attributes["TEXCOORD_0"] for own in self.primitives if "TEXCOORD_0" in own.attributes]
        return np.concatenate(sets) if len(sets) == len(self.primitives) else None

    def digest(self) -> str:
        arrays = (x for x in (self.corners, self.normals, self.uv) if x is not None)
        return hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest()


def unit(vectors: Array) -> Array:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)


def face_normals(corners: Array) -> Array:
    """Twice as long as each triangle's area."""
    return np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])


def _faces(indices: Array, mode: int) -> Array:
    if mode == _TRIANGLES:
        if len(indices) % 3:
            raise ValueError(f"a list of triangles has {len(indices):,} corners, which is no multiple of 3")
        return indices.reshape(-1, 3)
    first = np.arange(len(indices) - 2)
    odd = first % 2
    return indices[
        np.stack((first, first + 1 + odd, first + 2 - odd) if mode == _STRIP else (first + 1, first + 2, 0 * first), 1)
    ]


def _primitive(placed: Placed) -> Primitive:
    """Without the triangles that have no area."""
    document, own, transforms = placed.document, placed.primitive, placed.transforms()
    names, linear = own["attributes"], transforms[:, :3, :3]
    positions = np.einsum("...ab,...b->...a", linear, placed.morphed("POSITION")) + transforms[:, :3, 3]
    indices = document.array(own["indices"])[:, 0] if "indices" in own else np.arange(len(positions))
    if len(indices) and not 0 <= indices.min() <= indices.max() < len(positions):
        raise ValueError(f"a triangle refers to a vertex that is not among its {len(positions):,}")
    faces = _faces(indices, own.get("mode", _TRIANGLES))
    signs = np.sign(np.linalg.det(linear))
    faces = faces[:, ::-1] if signs.sum() < 0 else faces  # A mirror turns triangles inside out.
    corners = positions[faces]
    if not np.isfinite(corners.astype(np.float32)).all():
        raise ValueError("some of its positions are not finite")
    kept = face_normals(corners).any(1)
    faces, corners = faces[kept], corners[kept]
    normals = np.repeat(unit(face_normals(corners))[:, None], 3, 1)
    if "NORMAL" in names and len(faces):
        # The inverse's transpose but for its scale, which a flattened mesh has too.
        cofactors = np.cross(linear[:, [1, 2, 0]], linear[:, [2, 0, 1]]) * np.where(signs < 0, -1, 1)[:, None, None]
        given = unit(np.einsum("...ab,...b->...a", cofactors, placed.morphed("NORMAL")))[faces]
        normals = np.where(np.linalg.norm(given, axis=-1, keepdims=True) > 0.5, given, normals)
    widths = {"TEXCOORD_0": 2, "TEXCOORD_1": 2, "TEXCOORD_2": 2, "TEXCOORD_3": 2, "COLOR_0": 3}
    attributes = {
        name: np.nan_to_num(document.array(names[name])[faces][..., range(width)].astype(np.float32))
        for name, width in widths.items()
        if name in names
    }
    return Primitive(corners, normals.astype(np.float32), own.get("material"), attributes)


def read_mesh(source: Any) -> Mesh:
    if isinstance(source, Mesh):
        return source
    if not isinstance(source, str | os.PathLike):
        raise VcoreError(f"a mesh is the path of a .glb or .gltf file, not {type(source).__name__}")
    document, primitives, triangles = Document(user_path(source)), list[Primitive](), 0
    with document.reading(), np.errstate(all="ignore"):
        for placed in placed_primitives(document):
            if (own := placed.primitive).get("mode", _TRIANGLES) < _TRIANGLES or "POSITION" not in own["attributes"]:
                continue
            count = document.item("accessors", own.get("indices", own["attributes"]["POSITION"]))["count"]
            triangles += count // 3 if own.get("mode", _TRIANGLES) == _TRIANGLES else count - 2
            if triangles > MAX_TRIANGLES or len(primitives) == MAX_PRIMITIVES:
                limits = f"{MAX_TRIANGLES:,} triangles or {MAX_PRIMITIVES:,} primitives"
                raise VcoreError(f"{source} has more than {limits}, the limit. Decimate it first")
            primitives.append(_primitive(placed))
    if not (primitives := [own for own in primitives if len(own.corners)]):
        raise VcoreError(f"{source} has no surface: its scene holds no triangles with an area")
    corners, normals = (np.concatenate([getattr(own, name) for own in primitives]) for name in ("corners", "normals"))
    return Mesh(document, primitives, corners, normals)

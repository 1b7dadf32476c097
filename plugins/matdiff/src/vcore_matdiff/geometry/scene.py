"""Where a glTF scene puts its vertices, by nodes, skins and morph targets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vcore_matdiff.geometry.gltf import Document

Array = NDArray[Any]


@dataclass(frozen=True)
class Placed:
    """A primitive with its node's transform, its morph targets' weights, and any skin's [joints, 4, 4]."""

    document: Document
    primitive: dict[str, Any]
    matrix: Array
    weights: list[float]
    joints: Array | None = None

    def morphed(self, name: str) -> Array:
        values = self.document.array(self.primitive["attributes"][name])
        for weight, target in zip(self.weights, self.primitive.get("targets", ()), strict=False):
            if weight and name in target:
                values = values + float(weight) * self.document.array(target[name])
        return values

    def transforms(self) -> Array:
        """[1 or vertices, 4, 4]. A skin takes the place of the node's transform."""
        names = self.primitive["attributes"]
        if self.joints is None or "JOINTS_0" not in names:
            return self.matrix[None]
        joints, weights = (
            np.hstack([self.document.array(names[name]) for name in sorted(names) if name.startswith(kind)])
            for kind in ("JOINTS_", "WEIGHTS_")
        )
        blend = np.zeros((len(joints), 4, 4))
        for joint, weight in zip(joints.T, weights.T, strict=True):
            blend += weight[:, None, None] * self.joints[np.where(weight, joint, 0)]
        total = weights.sum(1)[:, None, None]
        return np.where(total > 0, blend / total, self.matrix)


def _matrix(node: dict[str, Any]) -> Array:
    from trimesh.transformations import quaternion_matrix

    if "matrix" in node:
        return np.array(node["matrix"], float).reshape(4, 4).T
    x, y, z, w = node.get("rotation", (0, 0, 0, 1))
    matrix = quaternion_matrix([w, x, y, z]) @ np.diag([*node.get("scale", (1, 1, 1)), 1])
    matrix[:3, 3] = node.get("translation", (0, 0, 0))
    return matrix


def _transforms(document: Document, roots: list[int]) -> dict[int, Array]:
    """Of these nodes and all below them."""
    waiting, found = [(index, np.eye(4)) for index in reversed(roots)], dict[int, Array]()
    while waiting:
        index, parent = waiting.pop()
        if index in found:
            raise ValueError(f"its node {index} is in the scene twice, or inside itself")
        found[index] = parent @ _matrix(node := document.item("nodes", index))
        waiting += [(child, found[index]) for child in reversed(node.get("children", ()))]
    return found


def _joints(document: Document, skin: dict[str, Any], transforms: dict[int, Array]) -> Array:
    if not transforms.keys() >= {*skin["joints"]}:
        raise ValueError("some joints of its skin are not in the scene")
    posed = np.stack([transforms[joint] for joint in skin["joints"]])
    if "inverseBindMatrices" not in skin:
        return posed
    return posed @ document.array(skin["inverseBindMatrices"])[: len(posed)].reshape(-1, 4, 4).swapaxes(1, 2)


def placed_primitives(document: Document) -> Iterator[Placed]:
    """Those of the default scene, or in a file with no scene those of every mesh."""
    if not document.tree.get("scenes"):
        for mesh in document.tree.get("meshes", ()):
            yield from (Placed(document, own, np.eye(4), mesh.get("weights", [])) for own in mesh["primitives"])
        return
    transforms = _transforms(document, document.item("scenes", document.tree.get("scene", 0)).get("nodes", []))
    for index, matrix in transforms.items():
        if "mesh" in (node := document.item("nodes", index)):
            mesh = document.item("meshes", node["mesh"])
            joints = _joints(document, document.item("skins", node["skin"]), transforms) if "skin" in node else None
            weights = node.get("weights", mesh.get("weights", []))
            yield from (Placed(document, own, matrix, weights, joints) for own in mesh["primitives"])

"""Renders the material that an asset came with.

A material is five channels from 0 to 1: base colour in sRGB, roughness and metallic.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from vcore.errors import VcoreError
from vcore_matdiff.geometry.gltf import Document
from vcore_matdiff.geometry.mesh import Array, Primitive, face_normals
from vcore_matdiff.geometry.views import Views

BACKGROUND = 0.5
CLAMP, _MIRROR, _NEAREST = 33071, 33648, 9728


def to_frames(material: Array) -> Array:
    """From [..., h, w, 5] to uint8 [..., h, 2 * w, 3]: base colour, beside the rest as glTF packs it."""
    packed = np.concatenate([np.zeros_like(material[..., :1]), material[..., 3:]], -1)
    return (np.concatenate([material[..., :3], packed], -2).clip(0, 1) * 255).round().astype(np.uint8)


def from_frames(frames: Array) -> Array:
    colour, packed = np.split(frames.astype(np.float32) / 255, 2, -2)
    return np.concatenate([colour, packed[..., 1:]], -1)


def bilinear_taps(xy: Array) -> Iterator[tuple[Array, Array, Array]]:
    """The x, y and weight of the four pixels around each of [n, 2] places. The first pixel's centre is at 0.5."""
    corner = np.floor(xy - 0.5)
    share = xy - 0.5 - corner
    for step in itertools.product((0, 1), repeat=2):
        x, y = (corner + step).astype(np.int64).T
        yield x, y, np.where(step, share, 1 - share).prod(1)


def _linear(srgb: Array) -> Array:
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def _srgb(linear: Array) -> Array:
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


def _wrapped(index: Array, size: int, mode: int | None) -> Array:
    if mode == _MIRROR:
        return np.minimum(index % (2 * size), ~index % (2 * size))
    return index.clip(0, size - 1) if mode == CLAMP else index % size


def _coordinates(primitive: Primitive, reference: dict[str, Any]) -> Array:
    transform = reference.get("extensions", {}).get("KHR_texture_transform", {})
    uv = primitive.attributes[f"TEXCOORD_{transform.get('texCoord', reference.get('texCoord', 0))}"]
    cos, sin = np.cos(angle := transform.get("rotation", 0)), np.sin(angle)
    return (uv * transform.get("scale", 1)) @ np.array([[cos, -sin], [sin, cos]]) + transform.get("offset", 0)


class _Shader:
    """`scale` turns the scene's lengths into pixels."""

    def __init__(self, document: Document, scale: float) -> None:
        self._document, self._scale, self._image = document, scale, functools.lru_cache(4)(document.image)

    def _sample(self, reference: dict[str, Any], primitive: Primitive, blend: Callable[[Array], Array]) -> Array:
        texture, uv = self._document.item("textures", reference["index"]), _coordinates(primitive, reference)
        sampler = self._document.item("samplers", texture["sampler"]) if "sampler" in texture else {}
        image = self._image(texture.get("extensions", {}).get("EXT_texture_webp", texture)["source"])
        # A texture that is much finer than the pixels would alias.
        texels = np.abs(np.linalg.det(uv[:, 1:] - uv[:, :1])).sum() * image.width * image.height
        pixels = np.linalg.norm(face_normals(primitive.corners), axis=1).sum() * self._scale**2
        if (finer := np.sqrt(texels / pixels)) >= 2:
            image = image.resize(
                (max(int(image.width / finer), 1), max(int(image.height / finer), 1)), Image.Resampling.BOX
            )
        values, total, xy = np.asarray(image), np.zeros((1, 3)), blend(uv) * image.size
        if sampler.get("magFilter") == _NEAREST and finer < 1:  # Palettes and pixel art.
            xy = np.floor(xy) + 0.5
        for x, y, weight in bilinear_taps(xy):
            x, y = _wrapped(x, image.width, sampler.get("wrapS")), _wrapped(y, image.height, sampler.get("wrapT"))
            total = total + weight[:, None] * values[y, x]
        return total / 255

    def __call__(self, primitive: Primitive, faces: Array, weights: Array) -> Array:
        def blend(by_corner: Array) -> Array:
            return np.einsum("nc,ncw->nw", weights, by_corner[faces])

        material = {} if primitive.material is None else self._document.item("materials", primitive.material)
        own = material.get("pbrMetallicRoughness", {})
        if not own and "KHR_materials_pbrSpecularGlossiness" in material.get("extensions", {}):
            raise VcoreError(
                f"{self._document.path} has a specular-glossiness material. Convert it to metallic-roughness"
            )
        factors = [
            *own.get("baseColorFactor", (1, 1, 1))[:3],
            own.get("roughnessFactor", 1),
            own.get("metallicFactor", 1),
        ]
        values = np.tile(np.array(factors, float).reshape(5), (len(faces), 1))
        if "COLOR_0" in primitive.attributes:
            values[:, :3] *= blend(primitive.attributes["COLOR_0"])
        if reference := own.get("baseColorTexture"):
            values[:, :3] *= _linear(self._sample(reference, primitive, blend))
        if reference := own.get("metallicRoughnessTexture"):
            values[:, 3:] *= self._sample(reference, primitive, blend)[:, 1:]
        values = np.nan_to_num(values).clip(0, 1)
        return np.concatenate([_srgb(values[:, :3]), values[:, 3:]], 1)


def has_material(views: Views) -> bool:
    return any(own.material is not None or "COLOR_0" in own.attributes for own in views.mesh.primitives)


def render_material(views: Views) -> Array:
    """[views, size, size, 5]."""
    mesh, faces = views.mesh, np.concatenate([hits.face for hits in views.hits])
    weights, order = np.concatenate([hits.weights for hits in views.hits]), faces.argsort()
    starts = np.cumsum([0, *(len(own.corners) for own in mesh.primitives)])
    shader = _Shader(
        mesh.document, np.ptp(views.corners, (0, 1)).max() / np.ptp(mesh.corners, (0, 1)).max() * views.size / 2
    )
    material = np.full((len(faces), 5), BACKGROUND, np.float32)
    runs = np.split(order, faces[order].searchsorted(starts[:-1]))[1:]
    with mesh.document.reading(), np.errstate(all="ignore"):
        for primitive, start, pixels in zip(mesh.primitives, starts, runs, strict=False):
            if len(pixels):
                material[pixels] = shader(primitive, faces[pixels] - start, weights[pixels])
    return material.reshape(*views.covered.shape, 5)

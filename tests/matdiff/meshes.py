"""glTF files, written without the plugin."""

import io
import json
import struct

import numpy as np
import trimesh
import xatlas
from PIL import Image


def textures(size=128):
    """Smooth, and different in every channel and direction."""
    y, x = np.mgrid[:size, :size] / size
    waves = [np.sin(7 * x + 3 * y), np.cos(9 * y), np.sin(5 * x - 6 * y), 0 * x - 1.25, np.cos(8 * x), np.sin(4 * y)]
    return np.split((127.5 + 102 * np.stack(waves, -1)).round().astype(np.uint8), 2, -1)


def save_textured(path, shape=None):
    """Written by trimesh."""
    shape = trimesh.creation.torus(1, 0.4, 16, 8) if shape is None else shape
    kept, faces, uv = xatlas.parametrize(shape.vertices, shape.faces)
    colour, packed = map(Image.fromarray, textures())
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=colour, metallicRoughnessTexture=packed)
    visual = trimesh.visual.TextureVisuals(uv, material)
    trimesh.Trimesh(shape.vertices[kept], faces, visual=visual, process=False).export(path)
    return path


def save_assets(folder, count=2):
    folder.mkdir()
    for number in range(count):
        save_textured(folder / f"{number}.glb", trimesh.creation.box((1, 1 + number, 1)))
        (folder / f"{number}.txt").write_text(["red iron", "oak"][number % 2])
    return folder


def square():
    """The tree and the files of a textured square that faces +Z."""
    corners = np.float32([[-1, 1, 0], [-1, -1, 0], [1, -1, 0], [1, 1, 0]])
    data = corners.tobytes() + np.float32([[0, 0], [0, 1], [1, 1], [1, 0]]).tobytes() + bytes([0, 1, 2, 0, 2, 3, 0, 0])
    Image.fromarray(textures()[0]).save(picture := io.BytesIO(), "PNG")
    tree = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0, "TEXCOORD_0": 1}, "indices": 2, "material": 0}]}],
        "materials": [{"pbrMetallicRoughness": {"baseColorTexture": {"index": 0}, "roughnessFactor": 0.25}}],
        "textures": [{"source": 0}],
        "images": [{"uri": "base%20colour.png"}],
        "buffers": [{"uri": "data.bin", "byteLength": len(data)}],
        "bufferViews": [{"buffer": 0, "byteLength": len(data)}],
        "accessors": [
            {"bufferView": 0, "componentType": 5126, "type": "VEC3", "count": 4},
            {"bufferView": 0, "byteOffset": 48, "componentType": 5126, "type": "VEC2", "count": 4},
            {"bufferView": 0, "byteOffset": 80, "componentType": 5121, "type": "SCALAR", "count": 6},
        ],
    }
    return tree, {"data.bin": data, "base colour.png": picture.getvalue()}


def save_square(folder, changes=None):
    """`changes` are values by their dotted place in the tree."""
    tree, files = square()
    for place, value in (changes or {}).items():
        *outer, last = (int(key) if key.isdigit() else key for key in place.split("."))
        inner = tree
        for key in outer:
            inner = inner[key]
        inner[last] = value
    folder.mkdir(exist_ok=True)
    for name, data in {**files, "square.gltf": json.dumps(tree).encode()}.items():
        (folder / name).write_bytes(data)
    return folder / "square.gltf"


def glb_tree(path):
    data = path.read_bytes()
    return json.loads(data[20 : 20 + struct.unpack_from("<I", data, 12)[0]])

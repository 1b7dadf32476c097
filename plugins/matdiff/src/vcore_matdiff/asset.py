"""The textured mesh that a request makes."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vcore.errors import VcoreError
from vcore.files import atomic_write
from vcore.media.product import Product
from vcore_matdiff.geometry.atlas import welded
from vcore_matdiff.geometry.correspondences import correspondence_psnr, pixel_pairs
from vcore_matdiff.geometry.gltf import Document
from vcore_matdiff.geometry.materials import CLAMP, from_frames, has_material, render_material, to_frames
from vcore_matdiff.geometry.mesh import Array, Mesh
from vcore_matdiff.geometry.views import Views

_MESH = "mesh.glb"


@dataclass
class Asset(Product):
    """The textures are uint8 [size, size, 3], as glTF has them. `frames` are the views that they were baked from."""

    suffix = ".glb"
    folder_files = (_MESH, "base_color.png", "metallic_roughness.png", "roughness.png", "metallic.png")

    mesh: Mesh
    uv: Array = field(repr=False)
    base_color: Array = field(repr=False)
    metallic_roughness: Array = field(repr=False)
    frames: Array = field(repr=False)

    def write(self, file: Path, comment: str) -> None:
        import trimesh

        corners = self.mesh.corners
        # Far from the origin, as on a map, float32 would lose the shape. Then a node holds the distance.
        far = np.abs(centre := corners.mean((0, 1))).max() > 100 * np.ptp(corners, (0, 1)).max()
        rows, numbers = welded(np.concatenate([corners - far * centre, self.mesh.normals, self.uv], -1).reshape(-1, 8))
        material = trimesh.visual.material.PBRMaterial(
            baseColorTexture=Image.fromarray(self.base_color),
            metallicRoughnessTexture=Image.fromarray(self.metallic_roughness),
            doubleSided=True,
        )
        visual = trimesh.visual.TextureVisuals(rows[:, 6:] * [1, -1] + [0, 1], material)  # trimesh's V runs upwards.
        faces = numbers.reshape(-1, 3)
        mesh = trimesh.Trimesh(rows[:, :3], faces, vertex_normals=rows[:, 3:6], visual=visual, process=False)

        def finish(tree: dict[str, Any]) -> None:
            tree["asset"] |= {"generator": "vcore", "extras": json.loads(comment)}
            tree["samplers"] = [{"wrapS": CLAMP, "wrapT": CLAMP}]  # By default each edge blends with the opposite one.
            for texture in tree["textures"]:
                texture["sampler"] = 0
            if far:
                next(node for node in tree["nodes"] if "mesh" in node)["translation"] = centre.tolist()

        file.write_bytes(trimesh.exchange.gltf.export_glb(mesh, include_normals=True, tree_postprocessor=finish))

    def write_folder(self, folder: Path, comment: str) -> None:
        self.write(folder / _MESH, comment)
        packed = self.metallic_roughness
        maps = self.base_color, packed, packed[..., 1], packed[..., 2]
        for name, pixels in zip(self.folder_files[1:], maps, strict=True):
            Image.fromarray(pixels).save(folder / name)

    @classmethod
    def read_settings(cls, path: Path) -> dict[str, Any] | None:
        with suppress(VcoreError):
            stored = Document(path / _MESH if path.is_dir() else path).tree["asset"].get("extras")
            return stored if isinstance(stored, dict) and "vcore" in stored else None
        return None

    def report(self, stem: Path) -> Mapping[str, float]:
        """The picture has a column for each view, and rows of position, normal, base colour, roughness and metallic."""
        views, made = Views(self.mesh, *self.frames.shape[:2]), from_frames(self.frames)
        rows = [
            views.positions / 2 + 0.5,
            views.normals / 2 + 0.5,
            made[..., :3],
            made[..., [3] * 3],
            made[..., [4] * 3],
        ]
        grid = (np.concatenate([np.concatenate(row, 1) for row in rows]) * 255).round().astype(np.uint8)
        with atomic_write(stem.with_name(f"{stem.name}.png"), overwrite=True) as partial:
            Image.fromarray(grid).save(partial, "PNG")
        with atomic_write(stem.with_name(stem.name + self.suffix), overwrite=True) as partial:
            self.write(partial, "{}")
        maps = {"albedo": made[..., :3], "roughness_metallic": made[..., 3:]}
        with suppress(VcoreError):  # The mesh's own textures are not needed, and so may be missing.
            if has_material(views):
                maps["ground_truth"] = from_frames(to_frames(render_material(views)))[..., :3]
        pairs = pixel_pairs(views)
        return {f"correspondence_psnr/{name}": correspondence_psnr(x, pairs) for name, x in maps.items() if pairs.size}

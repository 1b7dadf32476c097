import base64
import json

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.matdiff import meshes
from vcore.errors import VcoreError
from vcore_matdiff.asset import Asset
from vcore_matdiff.correspondence import key_lists
from vcore_matdiff.geometry.atlas import atlas_of, rasterise
from vcore_matdiff.geometry.baking import bake
from vcore_matdiff.geometry.correspondences import correspondence_psnr, pixel_pairs, token_matches
from vcore_matdiff.geometry.materials import from_frames, render_material, to_frames
from vcore_matdiff.geometry.mesh import face_normals, read_mesh
from vcore_matdiff.geometry.views import Views, cameras
from vcore_matdiff.spec import Additions

PBR, PRIMITIVE = "materials.0.pbrMetallicRoughness", "meshes.0.primitives.0"


def mesh_of(shape, folder):
    shape.export(folder / "shape.glb")
    return read_mesh(folder / "shape.glb")


def rendered(folder, changes=None):
    views = Views(read_mesh(meshes.save_square(folder, changes)), 1, 96)
    return render_material(views)[0][views.covered[0]]


def test_six_cameras_are_upright_and_at_right_angles():
    own = cameras(6)
    assert np.allclose(own @ own.swapaxes(1, 2), np.eye(3), atol=1e-6) and (own[:, 1, 1] < 0).all()
    assert np.allclose(np.abs(own[:, 2] @ own[:, 2].T), np.tile(np.eye(3), (2, 2)), atol=1e-6)
    assert own[0, 0].tolist() == pytest.approx([1, 0, 0]) and own[0, 2, 2] > 0


def test_a_spheres_matches_are_those_of_its_equation(tmp_path):
    views = Views(mesh_of(trimesh.creation.icosphere(4).apply_translation([5, 6, 7]), tmp_path), 6, 60)
    matches, centres = token_matches(views, 5), (np.arange(12) + 0.5) / 6 - 1
    checked = 0
    for first, row, column in np.ndindex(6, 12, 12):
        if (depth := 0.98**2 - centres[column] ** 2 - centres[row] ** 2) < 0.1:
            continue
        point = np.array([centres[column], centres[row], depth**0.5]) @ views.cameras[first]
        assert np.allclose(views.positions[first, 5 * row + 2, 5 * column + 2], point, atol=0.01)
        for second, (x, y, z) in enumerate(views.cameras @ point):
            place = (np.array([x, y]) + 1) * 6
            if abs(z) > 0.1 and np.abs(place - place.round()).min() > 0.03:  # Not on the outline or between tokens.
                assert matches[first, row, column, second] == (int(place[1]) * 12 + int(place[0]) if z > 0 else -1)
                checked += 1
    assert checked > 2000 and (matches[:, 0, 0] == -1).all()


def test_a_point_behind_another_body_has_no_match(tmp_path):
    towards = cameras(6)[1, 2]
    balls = [trimesh.creation.icosphere(2, size).apply_translation(at * towards) for size, at in ((1, -2), (1.2, 2))]
    views = Views(mesh_of(trimesh.util.concatenate(balls), tmp_path), 6, 48)
    matches, along = token_matches(views, 1)[0, ..., 1], views.positions[0] @ towards
    facing = views.normals[0] @ towards > 0.3
    assert (facing & (along < 0)).sum() > 20 and (matches[facing & (along < 0)] == -1).all()
    assert (matches[facing & (along > 0)] >= 0).all()


def test_the_correspondence_psnr_measures_disagreement(tmp_path):
    views = Views(mesh_of(trimesh.creation.icosphere(2), tmp_path), 6, 32)
    pairs, maps = pixel_pairs(views), np.zeros((6, 32, 32, 1))
    maps[0] = 0.3  # A third of the pairs have this view in them.
    assert correspondence_psnr(maps, pairs) == pytest.approx(-10 * np.log10(0.09 / 3), abs=0.2)
    assert correspondence_psnr(views.positions / 2, pairs) > 33


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.integers(0, 2), st.integers(1, 30), st.booleans(), st.integers(0, 99))
def test_key_lists_hold_the_nearest_tokens_of_the_other_images(views, dilation, most, dual, seed):
    own = Additions(dilation=dilation, max_matches=most, dual_branch=dual)
    matches = torch.randint(-3, 9, (2, views, 3, 3, views), generator=torch.Generator().manual_seed(seed)).clamp_min(-1)
    images = own.branches * views
    keys = key_lists(matches, own).view(2, images, 9, -1).tolist()
    for sample, image, token in np.ndindex(2, images, 9):
        distances = {}
        for other, near in np.ndindex(images, 9):
            match = int(matches[sample, image % views, token // 3, token % 3, other % views])
            steps = abs(near // 3 - match // 3), abs(near % 3 - match % 3)
            if other != image and match >= 0 and max(steps) <= dilation:
                distances[(sample * images + other) * 9 + near] = steps[0] ** 2 + steps[1] ** 2
        listed = [key for key in keys[sample][image][token] if key >= 0]
        assert len(set(listed)) == len(listed)
        assert [distances[key] for key in listed] == sorted(distances.values())[:most]


def test_baking_rendered_views_returns_the_texture(torus):
    views = Views(read_mesh(torus), 6, 128)
    uv = atlas_of(views.mesh, views.corners, 128)
    texture, seen = bake(views, from_frames(to_frames(render_material(views))), uv, 128)
    original = from_frames(np.concatenate(meshes.textures(), 1))
    assert np.array_equal(uv, views.mesh.uv) and seen.sum() > 0.95 * (rasterise(uv, 128).face >= 0).sum()
    assert -10 * np.log10(np.square(texture - original)[seen].mean()) > 30


def test_what_no_view_sees_takes_after_its_neighbours_in_space(tmp_path):
    views = Views(mesh_of(trimesh.creation.icosphere(2), tmp_path), 1, 64)
    uv = atlas_of(views.mesh, views.corners, 64)
    texture, seen = bake(views, (views.positions[..., :1] > 0).astype(np.float32), uv, 64)
    x = rasterise(uv, 64).blend(views.corners)[:, 0].reshape(64, 64)
    hidden = ~seen & (np.abs(x) > 0.6)
    assert hidden.sum() > 200 and np.mean(texture[hidden, 0].round() == (x[hidden] > 0)) > 0.95


@pytest.mark.parametrize(
    "nodes", [[{"mesh": 0}], [{"mesh": 0, "children": [1]}, {"mesh": 0, "translation": [3, 0, 0]}]]
)
def test_uvs_are_replaced_only_if_they_overlap(nodes, tmp_path, caplog):
    views = Views(read_mesh(meshes.save_square(tmp_path, {"nodes": nodes})), 1, 8)
    uv = atlas_of(views.mesh, views.corners, 64)
    assert np.array_equal(uv, views.mesh.uv) == (len(nodes) == 1) == ("overlap" not in caplog.text)
    assert set(rasterise(uv, 64).face) >= set(range(2 * len(nodes)))


def test_uvs_in_a_corner_of_the_texture_are_replaced(tmp_path, caplog):
    mesh = read_mesh(meshes.save_square(tmp_path))
    mesh.primitives[0].attributes["TEXCOORD_0"] /= 8
    assert np.ptp(atlas_of(mesh, mesh.corners / 2, 64)) > 0.8 and "cover under 5%" in caplog.text


def test_a_chart_that_is_thinner_than_a_texel_gets_its_own_colour(tmp_path):
    views = Views(read_mesh(meshes.save_square(tmp_path)), 1, 32)
    uv = np.float32([[[0, 0], [0, 8], [8, 8]], [[16, 24.1], [32, 24.1], [32, 24.2]]]) / 32
    texture, seen = bake(views, views.positions, uv, 32)
    assert seen[24, 17:31].all() and texture[24, 18, 0] < -0.4 and texture[24, 30, 0] > 0.4


@pytest.mark.parametrize("distance", [0, 6e6])
def test_a_written_mesh_keeps_its_shape_and_its_textures_edges(distance, tmp_path):
    mesh = read_mesh(meshes.save_square(tmp_path, {"nodes.0.translation": [distance + 0.1, 0, 0]}))
    texture = np.uint8([[[0] * 3, [255] * 3]])
    Asset(mesh, mesh.uv, texture, texture, None).write(tmp_path / "out.glb", "{}")
    views = Views(read_mesh(tmp_path / "out.glb"), 1, 32)
    assert np.abs(views.mesh.corners - mesh.corners).max() < 1e-6
    assert not render_material(views)[views.positions[..., 0] < -0.4].any()


def test_a_mesh_that_is_unwrapped_in_pieces_has_one_even_atlas(tmp_path, monkeypatch):
    monkeypatch.setattr("vcore_matdiff.geometry.atlas._PIECE", 50)
    views = Views(mesh_of(trimesh.creation.icosphere(2), tmp_path), 1, 8)
    uv = atlas_of(views.mesh, views.corners, 256)
    density = np.abs(np.linalg.det(uv[:, 1:] - uv[:, :1])) / np.linalg.norm(face_normals(views.corners), axis=1)
    assert density.max() < 2 * density.min()
    assert np.array_equal(*(rasterise(uv, 97, from_above).face for from_above in (True, False)))


def test_a_scene_is_placed_as_trimesh_places_it(tmp_path):
    scene, turn = trimesh.Scene(), trimesh.transformations.rotation_matrix(1, [1, 2, 3], [1, 0, 0])
    scene.add_geometry(trimesh.creation.box(), "a", transform=turn)
    scene.add_geometry(trimesh.creation.cone(1, 2, 5), "b", parent_node_name="a", transform=np.diag([-1, 2, 3, 1.0]))
    ours, theirs = mesh_of(scene, tmp_path), scene.to_mesh()
    assert np.allclose(ours.corners.mean((0, 1)), theirs.triangles.mean((0, 1)), atol=1e-5)
    assert np.einsum("nc,nc", ours.corners[:, 0], face_normals(ours.corners)) / 6 == pytest.approx(theirs.volume)


def test_nodes_rotate_after_scaling_and_accessors_may_be_sparse(tmp_path):
    node = {"mesh": 0, "scale": [2, 1, 1], "rotation": [0, 0, 0.5**0.5, 0.5**0.5], "translation": [0, 0, 5]}
    indices = {"bufferView": 0, "byteOffset": 80, "componentType": 5121}
    sparse = {"count": 3, "indices": indices, "values": {"bufferView": 0}}
    accessor = {"componentType": 5126, "type": "VEC3", "count": 4, "sparse": sparse}
    mesh = read_mesh(meshes.save_square(tmp_path, {"nodes.0": node, "accessors.0": accessor}))
    assert np.allclose(mesh.corners[0], [[-1, -2, 5], [1, -2, 5], [1, 2, 5]])


def test_a_skin_is_posed_by_its_joints_and_not_by_its_node(tmp_path):
    tree, files = meshes.square()
    bind = np.eye(4, dtype=np.float32)
    bind[3, 2] = -1  # glTF stores columns.
    extra = bytes([0, 1, 0, 0] * 4) + bytes([255, 0, 0, 0] * 3 + [0, 255, 0, 0]) + 2 * bind.tobytes()
    data = files["data.bin"] + extra
    quads = {"bufferView": 0, "componentType": 5121, "type": "VEC4", "count": 4}
    matrices = {"bufferView": 0, "byteOffset": 120, "componentType": 5126, "type": "MAT4", "count": 2}
    accessors = [{**quads, "byteOffset": 88}, {**quads, "byteOffset": 104, "normalized": True}, matrices]
    armature = {"scale": [0.01] * 3, "rotation": [-(0.5**0.5), 0, 0, 0.5**0.5], "children": [2]}
    changes = {
        "buffers.0.uri": f"data:;base64,{base64.b64encode(data).decode()}",
        "bufferViews.0.byteLength": len(data),
        "accessors": tree["accessors"] + accessors,
        f"{PRIMITIVE}.attributes": {"POSITION": 0, "JOINTS_0": 3, "WEIGHTS_0": 4},
        "nodes": [{"mesh": 0, "skin": 0, "translation": [9, 9, 9]}, armature, {"translation": [5, 0, 0]}],
        "scenes.0.nodes": [0, 1],
        "skins": [{"joints": [1, 2], "inverseBindMatrices": 5}],
    }
    mesh = read_mesh(meshes.save_square(tmp_path, changes))
    assert np.allclose(100 * mesh.corners[1], [[-1, -1, -1], [1, -1, 1], [6, -1, -1]])


def test_morph_targets_count_and_a_primitive_without_positions_does_not(tmp_path):
    own = {"attributes": {"POSITION": 0}, "indices": 2, "targets": [{"POSITION": 0}]}
    mesh = {"primitives": [{"attributes": {"TEXCOORD_0": 1}}, own], "weights": [0.5]}
    assert read_mesh(meshes.save_square(tmp_path, {"meshes.0": mesh})).corners.max() == 1.5


def test_normals_follow_an_uneven_mirror(tmp_path):
    node = {"mesh": 0, "scale": [-2, 1, 1], "rotation": [0, 0, 0.5**0.5, 0.5**0.5]}
    mesh = read_mesh(meshes.save_square(tmp_path, {"nodes.0": node, f"{PRIMITIVE}.attributes.NORMAL": 0}))
    assert np.allclose(mesh.normals[0, -1], np.array([-1, 0.5, 0]) / 1.25**0.5, atol=1e-6)


def test_a_palette_is_not_blurred(tmp_path):
    corner = {"KHR_texture_transform": {"scale": [2 / 128] * 2}}
    changes = {f"{PBR}.baseColorTexture.extensions": corner, "samplers": [{"magFilter": 9728}], "textures.0.sampler": 0}
    colours = (255 * rendered(tmp_path, changes)[:, :3]).round()
    assert {*map(tuple, colours)} == {*map(tuple, meshes.textures()[0][:2, :2].reshape(4, 3))}


@pytest.mark.parametrize(("mode", "signs"), [(5, [1, -1]), (6, [1, 1])])
def test_strips_and_fans(mode, signs, tmp_path):
    mesh = read_mesh(meshes.save_square(tmp_path, {PRIMITIVE: {"attributes": {"POSITION": 0}, "mode": mode}}))
    assert mesh.normals[:, 0, 2].tolist() == signs


def test_factors_are_linear_and_textures_are_srgb(tmp_path):
    plain = rendered(tmp_path, {PBR: {"baseColorFactor": [0.2159, 0.001, 1, 1], "metallicFactor": 0.5}})
    assert np.allclose(plain, [128 / 255, 0.01292, 1, 1, 0.5], atol=1e-3)
    textured = rendered(tmp_path)
    assert np.allclose(textured[0], [*meshes.textures()[0][1, 1] / 255, 0.25, 1], atol=0.04)
    halved = rendered(tmp_path, {f"{PBR}.baseColorFactor": [0.5, 1, 1, 1]})
    assert np.median(halved[:, 0] / textured[:, 0]) == pytest.approx(0.5 ** (1 / 2.2), abs=0.02)


def test_texture_transforms_and_wrapping(tmp_path):
    def moved(wrap, **transform):
        changes = {f"{PBR}.baseColorTexture.extensions": {"KHR_texture_transform": transform}}
        return rendered(tmp_path, {**changes, "samplers": [{"wrapS": wrap}], "textures.0.sampler": 0})

    assert np.allclose(moved(10497, offset=[2, 0]), rendered(tmp_path), atol=1e-4)
    assert np.allclose(moved(33648, offset=[1, 0]), moved(33071, offset=[1, 0], scale=[-1, 1]), atol=1e-4)
    # A quarter turn about the origin brings the top left corner, moved down by 1, to the bottom left.
    assert np.allclose(
        moved(33071, rotation=np.pi / 2, offset=[0, 1])[0, :3], meshes.textures()[0][-2, 1] / 255, atol=0.04
    )


def test_a_gltf_reads_alike_with_a_byte_order_mark_embedded_data_and_decimal_points(tmp_path):
    data = base64.b64encode(meshes.square()[1]["data.bin"]).decode()
    usual, path = (
        rendered(tmp_path),
        meshes.save_square(tmp_path, {"buffers.0.uri": f"data:application/x;base64,{data}"}),
    )
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(json.loads(path.read_text(), parse_int=float)).encode())
    views = Views(read_mesh(path), 1, 96)
    assert np.array_equal(render_material(views)[0][views.covered[0]], usual)


@pytest.mark.parametrize("place", ["buffers.0.uri", "images.0.uri"])
@pytest.mark.parametrize("uri", ["../data.bin", "%2e%2e/data.bin", "..\\data.bin", "{}/data.bin", "file://{}", "link"])
def test_links_are_followed_only_inside_the_folder(place, uri, tmp_path):
    meshes.save_square(tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/link").symlink_to(tmp_path / "data.bin")
    with pytest.raises(VcoreError, match="only inside its own folder"):
        rendered(tmp_path / "inner", {place: uri.format(tmp_path)})


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("scenes.0.nodes", [], "no surface"),
        (f"{PRIMITIVE}.mode", 0, "no surface"),
        ("nodes.0.scale", [0, 0, 0], "no surface"),
        ("nodes.0.scale", [1e300, 1, 1], "not finite"),
        ("nodes.0.children", [0], "inside itself"),
        ("accessors.0.count", 3, "not among its 3"),
        ("accessors.2.count", 5, "no multiple of 3"),
        ("accessors.0.count", 10**12, "the limit is"),
        ("accessors.2.count", 3_000_003, "more than 1,000,000 triangles"),
        ("bufferViews.0.byteLength", 999, "cut short"),
        ("buffers.0.uri", "gone.bin", "cannot read .*gone.bin"),
        ("images.0.uri", "data.bin", "not a whole PNG"),
        ("extensionsRequired", ["KHR_draco_mesh_compression"], "without compression"),
        ("asset.version", "1.0", "version '1.0'"),
    ],
)
def test_bad_meshes_are_refused(place, value, message, tmp_path):
    with pytest.raises(VcoreError, match=message):
        rendered(tmp_path, {place: value})


@pytest.mark.parametrize(("keep", "message"), [(0, "is empty"), (3, "does not begin as a GLB"), (999, "cut short")])
def test_a_cut_glb_is_refused(keep, message, torus, tmp_path):
    (tmp_path / "cut.glb").write_bytes(torus.read_bytes()[:keep])
    with pytest.raises(VcoreError, match=message):
        read_mesh(tmp_path / "cut.glb")


def _places(value, prefix=""):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield f"{prefix}{key}"
        yield from _places(inner, f"{prefix}{key}.")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(_places(meshes.square()[0]))),
    st.sampled_from([None, -1, 0, 1, 2, 1.5, 10**30, "x", "\0", "VEC4", "SCALAR", 5121, [], [[0]], {}, True]),
)
def test_any_wrong_value_renders_or_is_refused(tmp_path_factory, place, value):
    try:
        views = Views(read_mesh(meshes.save_square(tmp_path_factory.getbasetemp() / "wrong", {place: value})), 1, 8)
        assert np.isfinite(render_material(views)).all()
    except VcoreError as error:
        assert "wrong" in str(error), json.dumps(value)

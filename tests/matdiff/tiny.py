"""A tiny Stable Diffusion 3 that diffusers itself saves, and glTF files written without the plugin."""

import io
import json
import string
import struct

import numpy as np
import torch
import trimesh
from PIL import Image

SIZE = {"height": 16, "width": 16, "num_frames": 3}


def save_sd3(folder, t5=True):
    """With T5 it is laid out as 3.5 Medium, with norms of queries and keys and a second attention. Without, as 3."""
    import diffusers
    import transformers

    torch.manual_seed(0)
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocab = {token: number for number, token in enumerate(["!", *letters, "<|startoftext|>", "<|endoftext|>"])}
    parts = {"text_encoder_3": None, "tokenizer_3": None}
    for suffix, width, pad in (("", 8, "<|endoftext|>"), ("_2", 12, "!")):
        config = transformers.CLIPTextConfig(
            vocab_size=55, hidden_size=width, intermediate_size=16, projection_dim=width, num_hidden_layers=2,
            num_attention_heads=2, max_position_embeddings=12, bos_token_id=53, eos_token_id=54,
        )  # fmt: skip
        parts[f"text_encoder{suffix}"] = transformers.CLIPTextModelWithProjection(config)
        parts[f"tokenizer{suffix}"] = transformers.CLIPTokenizer(vocab, [], pad_token=pad, model_max_length=12)
    if t5:
        pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)]
        config = transformers.T5Config(
            vocab_size=30, d_model=24, d_kv=4, d_ff=16, num_layers=1, num_heads=2, feed_forward_proj="gated-gelu"
        )
        parts |= {"text_encoder_3": transformers.T5EncoderModel(config)}
        parts |= {"tokenizer_3": transformers.T5Tokenizer(pieces, extra_ids=0)}
    parts["transformer"] = diffusers.SD3Transformer2DModel(
        sample_size=8, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=24, caption_projection_dim=32, pooled_projection_dim=20, pos_embed_max_size=16,
        **({"dual_attention_layers": (0,), "qk_norm": "rms_norm"} if t5 else {}),
    )  # fmt: skip
    parts["vae"] = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8), latent_channels=4, norm_num_groups=2, scaling_factor=1.5305, shift_factor=0.0609,
        use_quant_conv=False, use_post_quant_conv=False,
    )  # fmt: skip
    for module in filter(lambda part: isinstance(part, torch.nn.Module), parts.values()):
        for parameter in (x for x in module.parameters() if x.ndim == 1):
            parameter.data += 0.1 * torch.randn_like(parameter)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    diffusers.StableDiffusion3Pipeline(scheduler=scheduler, **parts).save_pretrained(folder)
    return folder


def save_model(base, folder, **additions):
    from vcore_matdiff.initial import write_initial
    from vcore_matdiff.spec import Additions

    write_initial(base, folder, Additions(**{"rank": 32, "max_sequence_length": 12, **additions}))
    return folder


def textures(size=128):
    """Smooth, and different in every channel and direction."""
    y, x = np.mgrid[:size, :size] / size
    waves = [np.sin(7 * x + 3 * y), np.cos(9 * y), np.sin(5 * x - 6 * y), 0 * x - 1.25, np.cos(8 * x), np.sin(4 * y)]
    return np.split((127.5 + 102 * np.stack(waves, -1)).round().astype(np.uint8), 2, -1)


def save_textured(path, shape=None):
    """Written by trimesh."""
    import xatlas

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

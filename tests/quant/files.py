"""Quantised files as the formats' own libraries write them, each with the weights that it stands for."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import vcore
from tests.lora.files import base_weights
from vcore_demo import FOLDER

# Where each block holds its float16 factors.
FACTORS = {"Q2_K": (80, 84), "Q3_K": (108, 110), "Q4_K": (0, 4), "Q5_K": (0, 4), "Q6_K": (208, 210)}


def demo_weights(naming="original"):
    target = vcore.Pipeline("demo", device="cpu")._engine.store.targets["dit"]
    ours = target.namings["diffusers"].from_stored(base_weights(FOLDER), target.parameters)
    return {name: x.float().clone() for name, x in target.namings[naming].to_stored(ours).items()}


def kitchen():
    return pytest.importorskip("comfy_kitchen.backends.eager.quantization")


def mark(**values):
    return torch.tensor([*json.dumps(values).encode(), 0, 0], dtype=torch.uint8)


def comfy_layer(weight, kind):
    """A layer's tensors by their endings, its mark, and its dequantised weight."""
    eager = kitchen()
    if kind == "fp8":
        codes = eager.quantize_per_tensor_fp8(weight, scale := weight.abs().max() / 448)
        tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(())}
        return tensors, {"format": "float8_e4m3fn"}, eager.dequantize_per_tensor_fp8(codes, scale, torch.float32)
    if kind == "int8":
        codes, scale = eager.quantize_int8_tensorwise(weight)
        tensors = {"weight": codes, "weight_scale": scale}
        return tensors, {"format": "int8_tensorwise"}, eager.dequantize_int8_simple(codes, scale)
    if kind.startswith("convrot"):
        codes, scale = eager.quantize_int8_convrot_weight(weight, group := int(kind[7:]))
        own = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": group}
        return {"weight": codes, "weight_scale": scale}, own, eager.dequantize_int8_convrot_weight(codes, scale, group)
    scale, high_first = weight.abs().max() / (6 * 448), kind == "nvfp4"
    codes, scales = eager.quantize_nvfp4(weight, scale, hi_first=high_first)
    values = eager.dequantize_nvfp4(codes, scale, scales, torch.float32, high_first)
    if kind == "modelopt":
        scales = eager.from_blocked(scales, len(weight), weight.shape[1] // 16).contiguous()
    return {"weight": codes, "weight_scale": scales, "weight_scale_2": scale}, {"format": "nvfp4"}, values


def matrices(weights):
    return [name for name, x in weights.items() if x.ndim == 2 and x.shape[1] % 256 == 0]


def save_comfy(path, weights, kinds, marks="tensors", prefix=""):
    """Layers take `kinds` in turn, so that the pieces of fused projections differ. None leaves one as it is."""
    tensors, values, listed = dict(weights), dict(weights), {}
    for number, name in enumerate(matrices(weights)):
        if kind := kinds[number % len(kinds)]:
            layer = name.removesuffix(".weight")
            own, listed[layer], values[name] = comfy_layer(weights[name], kind)
            own |= {"comfy_quant": mark(**listed[layer])} if marks == "tensors" else {}
            tensors |= {f"{layer}.{ending}": x for ending, x in own.items()}
    header = {"_quantization_metadata": json.dumps({"layers": listed})} if marks == "header" else None
    save_file({prefix + name: x for name, x in tensors.items()}, path, header)
    return values


def ggml_blocks(weight, kind):
    """The package cannot quantise to the K formats, so those get random bytes with small factors."""
    import gguf

    if kind not in FACTORS:
        return gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[kind])
    size, (start, end) = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1], FACTORS[kind]
    data = torch.randint(256, (weight.numel() // 256, size), dtype=torch.uint8)
    data[:, start:end] = (torch.rand(len(data), (end - start) // 2) * 5e-5).half().view(torch.uint8)
    return data.view(len(weight), -1).numpy()


def save_gguf(path, weights, kinds, reshaped=()):
    import gguf

    writer, values, low_bit = gguf.GGUFWriter(path, "wan"), dict(weights), [*matrices(weights), *reshaped]
    for name, weight in weights.items():
        if name not in low_bit:
            writer.add_tensor(name, weight.numpy())
            continue
        if name in reshaped:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(weight.shape))
        kind = gguf.GGMLQuantizationType[kinds[low_bit.index(name) % len(kinds)]]
        data = ggml_blocks(weight.reshape(-1, 256) if name in reshaped else weight, kind.name)
        writer.add_tensor(name, data, raw_dtype=kind)
        values[name] = torch.from_numpy(np.array(gguf.dequantize(data, kind))).float().view(weight.shape)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return values

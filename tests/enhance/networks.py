"""ONNX files with the inputs of the published ones, and with results that can be worked out."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ANY = [1, 3, "height", "width"]


def _save(path, nodes, inputs, kind=TensorProto.FLOAT, **constants):
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info("output", kind, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def upscaler(path, factor=2, shape=ANY):
    """A random convolution of 5 x 5, whose channels become pixels."""
    weight = np.random.default_rng(0).random((3 * factor**2, 3, 5, 5), np.float32) / 38
    nodes = [
        helper.make_node("Pad", ["input", "pads"], ["padded"], mode="edge"),
        helper.make_node("Conv", ["padded", "weight"], ["cells"]),
        helper.make_node("DepthToSpace", ["cells"], ["output"], blocksize=factor, mode="CRD"),
    ]
    return _save(path, nodes, {"input": shape}, weight=weight, pads=np.array([0, 0, 2, 2] * 2))


def interpolator(path, time=(1,), kind=TensorProto.FLOAT):
    """A cross-fade. Without a shape for `time`, it takes one input of seven channels."""
    nodes = [
        helper.make_node("Sub", ["img1", "img0"], ["change"]),
        helper.make_node("Mul", ["change", "timestep"], ["share"]),
        helper.make_node("Add", ["img0", "share"], ["output"]),
    ]
    if time is not None:
        return _save(path, nodes, {"img0": ANY, "img1": ANY, "timestep": time}, kind)
    split = helper.make_node("Split", ["input", "sizes"], ["img0", "img1", "timestep"], axis=1)
    return _save(path, [split, *nodes], {"input": [1, 7, "height", "width"]}, sizes=np.array([3, 3, 1]))

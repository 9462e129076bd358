"""A graph in INT8 for TensorRT, which fuses the quantising nodes around a layer into an integer kernel."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from whitecap.engines.int8 import DOMAIN, LEVELS, OUTPUT_AXIS, Layer, Replacement, rewrite_layers

OPSET = 19  # the first that quantises fp16
HEADER = f'<domain: "{DOMAIN}", opset_import: ["": {OPSET}]>'

# TensorRT's steps must be constants. So each row is scaled into -1..1, and the layer's result is scaled back.
# Rows are tokens or whole feature maps, and no sample's rounding depends on the others in its batch.
# The margin keeps the peak above zero. It also carries any NaN past the rounding, which would turn it into a number.
ROWS = f"""{HEADER} Int8Rows <axes> (x, step, zero) => (rounded, peak) {{
    axes = Constant <value_ints: ints = @axes> ()
    magnitude = Abs(x)
    largest = ReduceMax(magnitude, axes)
    wide = Cast <to = 1> (magnitude)
    mean = ReduceMean(wide, axes)
    little = Constant <value_float = 0.0001> ()
    share = Mul(mean, little)
    margin_32 = Add(share, little)
    margin = CastLike(margin_32, x)
    peak = Add(largest, margin)
    unit = Div(x, peak)
    levels = QuantizeLinear(unit, step, zero)
    rounded = DequantizeLinear(levels, step, zero)
}}"""

WEIGHTS = f"""{HEADER} Int8Weights <axis> (weight, steps, zeros) => (rounded) {{
    levels = QuantizeLinear <axis: int = @axis> (weight, steps, zeros)
    rounded = DequantizeLinear <axis: int = @axis> (levels, steps, zeros)
}}"""


def in_int8(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """Changes `model`. The weights stay in their file, and the builder rounds them."""
    for opset in (opset for part in (model, *model.functions) for opset in part.opset_import if not opset.domain):
        opset.version = OPSET
    return rewrite_layers(model, folder, _rewrite, [ROWS, WEIGHTS])


def _rewrite(layer: Layer) -> Replacement:
    kind, dtype, steps = layer.node.op_type, layer.weight.dtype, layer.steps().ravel()
    (x, weight, *_), (y,) = layer.node.input, layer.node.output
    arrays = {
        "step": np.array(1 / LEVELS, dtype),
        "zero": np.int8(0),
        "steps": steps.astype(dtype),
        "zeros": np.zeros(len(steps), np.int8),
        "bias": layer.bias if kind == "MatMul" else layer.bias[:, None, None],
    }
    constants = [layer.constant(role, np.asarray(array)) for role, array in arrays.items()]
    step, zero, weight_steps, zeros, bias = (one.name for one in constants)
    rows, peak, rounded, product, scaled = (f"{y}.{role}" for role in ("rows", "peak", "rounded", "product", "scaled"))
    axes = [-1] if kind == "MatMul" else [1, 2, 3]
    nodes = [
        helper.make_node("Int8Rows", [x, step, zero], [rows, peak], domain=DOMAIN, axes=axes),
        helper.make_node(
            "Int8Weights", [weight, weight_steps, zeros], [rounded], domain=DOMAIN, axis=OUTPUT_AXIS[kind]
        ),
        helper.make_node(kind, [rows, rounded], [product], **layer.attributes),
        helper.make_node("Mul", [product, peak], [scaled]),
        helper.make_node("Add", [scaled, bias], [y]),
    ]
    return nodes, constants

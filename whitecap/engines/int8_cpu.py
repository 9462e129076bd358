"""A graph in INT8 for ONNX Runtime's CPU engine, where only integer matrix products are fast."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from whitecap.engines.int8 import DOMAIN, Layer, Replacement, rewrite_layers

HEADER = f'<domain: "{DOMAIN}", opset_import: ["": 18, "{DOMAIN}": 1]>'

# ONNX Runtime fuses this, and a bias after it, into one kernel.
PRODUCT = """
    sums = MatMulInteger(rows, weight, zero)
    wide = Cast <to = 1> (sums)
    steps = Mul(step, weight_steps)
    product = Mul(wide, steps)"""

MATMUL = f"""{HEADER} Int8MatMul (x, weight, weight_steps) => (product) {{
    rows, step, zero = DynamicQuantizeLinear(x)
    {PRODUCT}
}}"""

# A convolution is a matrix product whose rows are the patches under the kernel (im2col).
CONV = f"""{HEADER} Int8Conv <pads, strides, margins, tap_rows, tap_columns> (x, weight, weight_steps, bias) => (y) {{
    bytes, step, zero = DynamicQuantizeLinear(x)
    by_pixel = Transpose <perm = [0, 2, 3, 1]> (bytes)
    listed_pads = Constant <value_ints: ints = @pads> ()
    pads = Identity(listed_pads)  # ONNX Runtime 1.22 infers a scalar for a list that Pad reads directly
    padded = Pad(by_pixel, pads, zero)

    sides = Shape <start = 1, end = 3> (padded)
    width = Shape <start = 2, end = 3> (padded)
    count = ReduceProd <keepdims = 0> (sides)
    first = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    numbers = Range(first, count, one)
    grid = Reshape(numbers, sides)
    origin = Constant <value_ints = [0, 0]> ()
    axes = Constant <value_ints = [0, 1]> ()
    strides = Constant <value_ints: ints = @strides> ()
    margins = Constant <value_ints: ints = @margins> ()
    ends = Sub(sides, margins)
    corners = Slice(grid, origin, ends, axes, strides)
    last = Constant <value_ints = [-1]> ()
    corner_of_tap = Unsqueeze(corners, last)
    tap_rows = Constant <value_ints: ints = @tap_rows> ()
    tap_columns = Constant <value_ints: ints = @tap_columns> ()
    row_offsets = Mul(tap_rows, width)
    offsets = Add(row_offsets, tap_columns)
    taps = Add(corner_of_tap, offsets)

    flat_shape = Constant <value_ints = [0, 1, -1, 0]> ()
    flat = Reshape(padded, flat_shape)
    patches = Gather <axis = 2> (flat, taps)
    second = Constant <value_ints = [1]> ()
    squeezed = Squeeze(patches, second)
    row_shape = Constant <value_ints = [0, 0, 0, -1]> ()
    rows = Reshape(squeezed, row_shape)
    {PRODUCT}
    biased = Add(product, bias)
    y = Transpose <perm = [0, 3, 1, 2]> (biased)
}}"""

POINTWISE = f"""{HEADER} Int8Pointwise (x, weight, weight_steps, bias) => (y) {{
    by_pixel = Transpose <perm = [0, 2, 3, 1]> (x)
    rows, step, zero = DynamicQuantizeLinear(by_pixel)
    {PRODUCT}
    biased = Add(product, bias)
    y = Transpose <perm = [0, 3, 1, 2]> (biased)
}}"""

# A 4x4 transposed convolution of stride 2 is a 2x2 convolution for each of its four phases, interleaved.
DOUBLING = f"""{HEADER} Int8Doubling (x, weight, weight_steps, bias) => (y) {{
    phases = {DOMAIN}.Int8Conv <
        pads = [0, 1, 1, 0, 0, 1, 1, 0], strides = [1, 1], margins = [1, 1],
        tap_rows = [0, 0, 1, 1], tap_columns = [0, 1, 0, 1]
    > (x, weight, weight_steps, bias)
    doubled = DepthToSpace <blocksize = 2> (phases)
    starts = Constant <value_ints = [1, 1]> ()
    ends = Constant <value_ints = [-1, -1]> ()
    axes = Constant <value_ints = [2, 3]> ()
    y = Slice(doubled, starts, ends, axes)
}}"""


def in_int8(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """Changes `model`. It still has to be widened to fp32."""
    return rewrite_layers(model, folder, _rewrite, [MATMUL, CONV, POINTWISE, DOUBLING])


def _rewrite(layer: Layer) -> Replacement:
    node, steps = layer.node, layer.steps()
    levels, phases, attributes = np.rint(layer.weight / steps).astype(np.int8), 1, {}
    if node.op_type == "MatMul":
        function = "Int8MatMul"
    elif node.op_type == "ConvTranspose":
        # (in, out, 4, 4) to (2, 2, in, phases, out): the tap (a, b) of phase (p, q) is (2 - 2a + p, 2 - 2b + q).
        levels = levels.reshape(*levels.shape[:2], 2, 2, 2, 2)[:, :, ::-1, :, ::-1].transpose(2, 4, 0, 3, 5, 1)
        function, phases = "Int8Doubling", 4
    else:
        levels, side, own = levels.transpose(2, 3, 1, 0), levels.shape[-1], layer.attributes
        function = "Int8Conv" if side > 1 else "Int8Pointwise"
        attributes = _geometry(side, own["pads"], own["strides"]) if side > 1 else {}
    arrays = {"levels": levels.reshape(-1, phases * steps.size), "steps": np.tile(steps.ravel(), phases)}
    arrays |= {} if node.op_type == "MatMul" else {"bias": np.tile(layer.bias.astype(np.float32), phases)}
    constants = [layer.constant(role, array) for role, array in arrays.items()]
    inputs = [node.input[0], *(one.name for one in constants)]
    return [helper.make_node(function, inputs, node.output, domain=DOMAIN, **attributes)], constants


def _geometry(side: int, pads: list[int], strides: list[int]) -> dict[str, Any]:
    rows, columns = np.indices((side, side)).reshape(2, -1).tolist()
    taps = {"tap_rows": rows, "tap_columns": columns}
    return {"pads": [0, *pads[:2], 0, 0, *pads[2:], 0], "strides": strides, "margins": [side - 1] * 2, **taps}
